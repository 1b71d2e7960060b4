"""Optimizers and schedulers resume as their own `load_state_dict` resumes them."""

import copy
import random

import pytest
import torch
from torch import nn, optim
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import lr_scheduler as schedulers

import shardkeep as sk
from support.differential import assert_resumes, observed, resume_both_ways, save_both_ways, trained
from support.models import Net, assert_same, parallelize
from support.optimizers import OPTIMIZERS, SCHEDULERS, two_groups
from support.versions import needs_torch

BOTH = ("native", "0.pt")


def step(state, number):
    model, optimizer = state["model"], state["optim"]
    batch = torch.randn(4, 7).to(next(model.parameters()).dtype)

    def closure():
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        for parameter in model.parameters() if isinstance(optimizer, optim.SparseAdam) else ():
            parameter.grad = parameter.grad.to_sparse()
        return loss

    if isinstance(optimizer, optim.LBFGS):
        optimizer.step(closure)
    else:
        closure()
        optimizer.step()
    if scheduler := state.get("sched"):
        scheduler.step(*([-number] if isinstance(scheduler, schedulers.ReduceLROnPlateau) else []))


def job(make, dtype=torch.float32):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 3)).to(dtype)
        return {"model": model, "optim": make(model)}

    return build


def test_the_lists_have_every_optimizer_and_scheduler_in_torch():
    classes = {n for n, v in vars(optim).items() if isinstance(v, type) and issubclass(v, optim.Optimizer)}
    assert classes - {"Optimizer"} <= OPTIMIZERS.keys()
    assert set(schedulers.__all__) - {"LRScheduler"} <= SCHEDULERS.keys()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer(ranks, tmp_path, name):
    assert_resumes(ranks, tmp_path, job(lambda m: OPTIMIZERS[name](two_groups(m))), step, sources=BOTH)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler(ranks, tmp_path, name):
    def build(seed):
        state = job(lambda model: OPTIMIZERS["SGD"](two_groups(model)))(seed)
        return state | {"sched": SCHEDULERS[name](state["optim"])}

    if any(map(callable, build(0)["sched"].state_dict().values())) and name == "SWALR":
        pytest.skip("on this torch, SWALR's state holds a function, which needs allow_pickle")
    assert_resumes(ranks, tmp_path, build, step, sources=BOTH)


class Scaled(optim.Optimizer):
    """Keeps float16 codes and a scale, saves float32, and encodes again when it loads."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.scales = {}

    def encode(self, p, value):
        self.scales[p] = 2.0 ** (torch.frexp(value.abs().max()).exponent.item() - 10)
        self.state[p]["exp_avg"] = (value.float() / self.scales[p]).half()

    def decode(self, p):
        return self.state[p]["exp_avg"].float() * self.scales[p] if p in self.scales else 0

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            self.encode(p, 0.9 * self.decode(p) + p.grad)
            p -= 0.1 * self.decode(p)

    def state_dict(self):
        saved, params = super().state_dict(), self.param_groups[0]["params"]
        return saved | {"state": {i: {"exp_avg": self.decode(params[i])} for i in saved["state"]}}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        for p in list(self.state):
            self.encode(p, self.state[p]["exp_avg"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_optimizer_that_encodes_its_state_when_it_loads(ranks, tmp_path, dtype):
    build = job(lambda model: Scaled(model.parameters()), dtype)
    assert_resumes(ranks, tmp_path, build, step, sources=BOTH, unbroken=dtype is torch.float32)


class Momentum(optim.Optimizer):
    """Works with momentum of any dtype, and keeps the dtype that it finds."""

    def __init__(self, params, dtype=None):
        super().__init__(params, {"lr": 0.1})
        self.dtype = dtype

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            momentum = self.state[p].setdefault("m", torch.zeros_like(p, dtype=self.dtype))
            p -= 0.1 * momentum.mul_(0.9).add_(p.grad.to(momentum.dtype))


def mapped(state_dict, change):
    states = {key: {"m": change(state["m"])} for key, state in state_dict["state"].items()}
    return state_dict | {"state": states}


def generated(seed):
    """A `Momentum` with random hooks and overrides, each of which scales or converts the state."""
    choose = random.Random(seed)
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    changes = [torch.clone, lambda m: m * 2, *(lambda m, dtype=dtype: m.to(dtype) for dtype in dtypes)]
    places = ["save hook", "save override", "before", "pre-hook", "setstate", "post-hook", "after"]
    chosen = {place: choose.choice(changes) for place in choose.sample(places, choose.randint(1, 4))}

    def given(place, state_dict):
        return mapped(state_dict, chosen[place]) if place in chosen else state_dict

    def held(place, optimizer):
        for state in optimizer.state.values() if place in chosen else ():
            state["m"] = chosen[place](state["m"])

    class Generated(Momentum):
        def state_dict(self):
            return given("save override", super().state_dict())

        def load_state_dict(self, state_dict):
            super().load_state_dict(given("before", state_dict))
            held("after", self)

        def __setstate__(self, state):
            super().__setstate__(state)
            held("setstate", self)

    def make(model):
        optimizer = Generated(model.parameters())
        optimizer.register_state_dict_post_hook(lambda _, saved: given("save hook", saved))
        optimizer.register_load_state_dict_pre_hook(lambda _, saved: given("pre-hook", saved))
        optimizer.register_load_state_dict_post_hook(lambda loaded: held("post-hook", loaded))
        return optimizer

    return job(make, choose.choice(dtypes[1:]))


@pytest.mark.parametrize("seed", range(30))
def test_generated_hooks_and_overrides(tmp_path, seed):
    save_both_ways(tmp_path, generated(seed), step, steps=1)
    resume_both_ways(tmp_path, generated(seed), step, steps=1, sources=BOTH)


class Wrapper(optim.Optimizer):
    """Delegates to another optimizer without calling `Optimizer.__init__`, as Accelerate's wrapper does."""

    def __init__(self, inner):
        self.inner = inner
        self.step, self.zero_grad = inner.step, inner.zero_grad

    state = property(lambda self: self.inner.state)
    param_groups = property(lambda self: self.inner.param_groups)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state_dict):
        self.inner.load_state_dict(state_dict)


def with_idle_hooks(optimizer):
    optimizer.register_state_dict_post_hook(lambda _, saved: copy.deepcopy(saved))
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: dict(saved))
    optimizer.register_load_state_dict_post_hook(lambda _: None)
    return optimizer


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, Wrapper, with_idle_hooks])
def test_float32_state_of_bfloat16_parameters_stays_exact(tmp_path, wrap):
    build = job(lambda model: wrap(Momentum(model.parameters(), torch.float32)), torch.bfloat16)
    unbroken = save_both_ways(tmp_path, build, step)
    sk.load(tmp_path / "native", state := build(1))
    assert_same(trained(state, step, range(3, 6)), unbroken)


def test_factored_state_follows_a_parameter_to_another_dtype(tmp_path):
    save_both_ways(tmp_path, job(lambda model: optim.Adafactor(model.parameters())), step)
    resume_both_ways(tmp_path, job(lambda model: optim.Adafactor(model.parameters()), torch.float64), step)


KINDS = {
    "plain, with the parameter's shape": lambda p, rank: torch.full(p.shape, float(rank)),
    "plain, and equal on all ranks": lambda p, rank: torch.ones(p.shape),
    "plain, with another shape": lambda p, rank: torch.ones(5, 2),
    "the local shard": lambda p, rank: p.to_local() * 2,
    "a sharded row factor": lambda p, rank: p.sum(-1, keepdim=True) if p.ndim > 1 else p * 2,
    "replicated": lambda p, rank: p.redistribute(placements=[Replicate()]) * 2,
    "replicated, with the shard's shape": lambda p, rank: p.new_ones(3, 6),
    "a replicated scalar": lambda p, rank: DTensor.from_local(torch.tensor(2.0), p.device_mesh),
}


def test_state_beside_fsdp2_parameters_keeps_its_kind(ranks, tmp_path):
    def body(rank):
        def build(seed):
            model = parallelize(Net(seed), "fsdp2")
            return {"model": model, "optim": optim.SGD(model.parameters())}

        saved = build(0)
        for p in (*saved["model"].embed.parameters(), *saved["model"].head.parameters()):
            kinds = {name: make(p.detach(), rank) for name, make in KINDS.items()}
            saved["optim"].state[p] = kinds | {f"block_{rank}": {"factor": torch.full(p.shape, 1.0 + rank)}}
        for collective in (True, False):
            sk.save(tmp_path / str(collective), saved, collective=collective)
            torch.distributed.barrier()
            sk.load(tmp_path / str(collective), fresh := build(1))
            assert_same(observed(fresh), observed(saved))

    ranks.run(2, body)


@needs_torch("2.10", "a device cannot be defined in Python")
def test_offloaded_state_stays_on_the_cpu(ranks, tmp_path):
    def body(rank):
        from support.devices import on_device, to_cpu

        weight = nn.Parameter(on_device(torch.ones(4)), requires_grad=False)
        saved, fresh = optim.SGD([weight]), optim.SGD([weight])
        offloaded = {"m": torch.rand(4), "factor": torch.rand(2, 2)}
        saved.state[weight] = offloaded | {"v": on_device(torch.full((4,), 3.0))}
        sk.save(tmp_path, {"weight": weight, "optim": saved})
        sk.load(tmp_path, {"weight": weight, "optim": fresh})
        assert_same(to_cpu(fresh.state[weight].pop("v")), torch.full((4,), 3.0))
        assert all(tensor.is_cpu for tensor in fresh.state[weight].values())
        assert_same(fresh.state[weight], offloaded)

    try:
        ranks.run(1, body)
    finally:
        ranks.close()
