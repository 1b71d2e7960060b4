"""The device comes from the tensor. Nothing assumes CUDA."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch

import shardkeep as sk
from coordinator.test_failures import fails
from gpu_check import checks
from shardkeep.background.saver import default_saver
from shardkeep.planner.boxes import whole
from shardkeep.tensors.fingerprint import fingerprints
from shardkeep.tensors.shards import Shard
from support import devices
from support.devices import on_device, to_cpu
from support.logs import logged
from support.models import assert_same
from support.versions import needs_torch

needs_standin = needs_torch("2.10", "a device cannot be defined in Python")


def on_standin(ranks, size, body):
    def with_device(rank):
        devices.install()
        return body(rank)

    try:
        return ranks.run(size, with_device)
    finally:
        ranks.close()


class Average:
    def __init__(self, shadow=None):
        self.shadow = shadow

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


@needs_standin
def test_a_device_that_is_not_cuda(ranks, tmp_path):
    def body(rank):
        torch.manual_seed(0)
        weight, nudged = torch.randn(1024, 2050), torch.zeros(301, dtype=torch.uint8)
        nudged[-1] = rank
        values = {
            "weight": weight,
            "strided": weight[:9, :7].t(),
            "nudged": nudged,
            "swapped": torch.arange(2).roll(rank),
        }
        state = {name: on_device(value) for name, value in values.items()}
        parameter = torch.nn.Parameter(on_device(weight[0]), requires_grad=False)
        optimizer = torch.optim.SGD([parameter], momentum=0.9)
        optimizer.state[parameter] = {"momentum_buffer": on_device(weight[1]), "step": torch.tensor(3.0)}
        fresh = torch.optim.SGD([parameter], momentum=0.9)
        devices.forbid_cuda()

        sk.save(tmp_path, state | {"ema": Average(on_device(weight[2])), "optim": optimizer, "rng": sk.RNG()})
        # Copies are compared where they are: only this rank's share of the writing leaves the device.
        assert devices.calls["bytes to host"] < 0.6 * weight.nbytes
        drawn = torch.rand(3, generator=torch.standin.generator)

        target = {name: on_device(torch.zeros_like(value)) for name, value in values.items()}
        ema = Average()
        sk.load(tmp_path, target | {"ema": ema, "optim": fresh, "rng": sk.RNG()})
        assert_same({name: to_cpu(tensor) for name, tensor in target.items()}, values)
        assert_same(to_cpu(ema.shadow), weight[2])
        assert_same(to_cpu(fresh.state[parameter]["momentum_buffer"]), weight[1])
        assert fresh.state[parameter]["step"].is_cpu
        assert torch.equal(torch.rand(3, generator=torch.standin.generator), drawn)

        # A file records no devices, and its hyperparameters say that the step count belongs on this one.
        optimizer.param_groups[0]["capturable"] = True
        optimizer.state[parameter]["step"] = torch.tensor(4.0)
        sk.save(f"torch+file://{tmp_path}.pt", {"optim": optimizer})
        sk.load(f"{tmp_path}.pt", {"optim": fresh})
        assert to_cpu(fresh.state[parameter]["step"]) == 4

    on_standin(ranks, 2, body)
    assert sk.inspect(tmp_path).per_rank == ("nudged", "swapped", "rng")


class LazyGenerators:
    """Generators that behave as CUDA's do: until the device starts, seeds are queued behind all else."""

    def __init__(self, seed, current):
        self.states, self.queued = {}, []
        self.seeds = [(torch.tensor([seed + index], dtype=torch.uint8), index) for index in range(2)]
        self.current_device, self.device_count = lambda: current, lambda: 2

    def get_rng_state(self, index=None):
        self.states = self.states or {at: state for state, at in self.queued + self.seeds}
        return self.states[self.current_device() if index is None else index]

    def set_rng_state(self, state, index=None):
        index = self.current_device() if index is None else index
        self.states.update({index: state}) if self.states else self.queued.append((state, index))


@pytest.mark.parametrize(("current", "expected"), [(0, [10, 11]), (1, [20, 10])])
def test_generators_of_devices_that_are_idle_or_not_current(tmp_path, monkeypatch, current, expected):
    for call, device in ((sk.save, LazyGenerators(10, 0)), (sk.load, LazyGenerators(20, current))):
        monkeypatch.setattr("shardkeep.state.markers._accelerator", lambda device=device: ("cuda", device))
        call(tmp_path, {"rng": sk.RNG()})
    assert [device.get_rng_state(index).item() for index in range(2)] == expected


@needs_standin
def test_the_checks_of_make_gpu_check_pass_on_the_stand_in(ranks, tmp_path):
    def body(rank):
        for check in checks.WITHOUT_COLLECTIVES:
            check(torch.device(devices.NAME, 0), tmp_path / check.__name__)
        sk.wait()
        default_saver().close()
        return devices.pinned

    assert on_standin(ranks, 2, body) == [{}, {}]


def test_they_pass_on_the_cpu(ranks, tmp_path):
    def body(rank):
        for check in checks.WITH_COLLECTIVES + checks.WITHOUT_COLLECTIVES:
            check(torch.device("cpu"), tmp_path / check.__name__)
        default_saver().close()

    ranks.run(2, body)


@needs_standin
def test_every_large_copy_goes_through_pinned_memory_once(ranks, tmp_path):
    def body(rank):
        whole = torch.randn(3000, 4000)
        state = {"plain": devices.on_device(whole), "strided": devices.on_device(whole).t()}
        calls = [
            partial(sk.save, tmp_path / "a", state, options={"dtype": "bfloat16"}),
            partial(sk.async_save, tmp_path / "b", state, options={"dtype": "bfloat16"}),
            partial(
                sk.async_save, tmp_path / "c", state, options={"dtype": "bfloat16", "executor": "process"}
            ),
            partial(sk.load, tmp_path / "c", state),
        ]
        for call in calls:
            devices.calls.clear()
            call()
            sk.wait()
            assert (devices.calls["pinned"], devices.calls["pageable"]) == (whole.nbytes, 0)
        assert_same(devices.to_cpu(state["strided"]), whole.t().bfloat16().float())
        assert [*devices.pinned.values()] == [whole.nbytes]
        default_saver().close()
        assert not devices.pinned

    on_standin(ranks, 1, body)


@needs_standin
def test_memory_that_cannot_be_pinned_is_used_as_it_is(ranks, tmp_path):
    def body(rank):
        with (
            mock.patch.object(torch.standin.cudart, "cudaHostRegister", return_value=2),
            logged() as messages,
        ):
            sk.async_save(tmp_path, {"w": devices.on_device(torch.ones(9))}).result()
        assert any("Cannot pin" in message for message in messages)

    on_standin(ranks, 1, body)
    assert_same(sk.read(tmp_path), {"w": torch.ones(9)})


@needs_standin
def test_a_stuck_stream_fails_every_call_in_time_and_an_overlapped_save_passes_it(ranks, tmp_path):
    def body(rank):
        model = torch.nn.ParameterDict({"w": devices.on_device(torch.ones(9))})
        sk.save(tmp_path / "before", model)
        with devices.stuck(torch.standin.Stream()) if rank else nullcontext():
            for call in (
                partial(sk.save, tmp_path / "never", model),
                partial(sk.async_save, tmp_path / "never", model),
                partial(sk.load, tmp_path / "before", model),
                partial(sk.transfer, model, senders=[1], receivers=[0]),
                partial(sk.transfer, model, senders=[0], receivers=[1]),
            ):
                fails(
                    sk.CheckpointError, "standin:0 did not finish its queued work in 0.5 s", call, timeout=0.5
                )
            sk.async_save(tmp_path / "urgent", model, options={"staging": "overlapped"}).result(20)

    on_standin(ranks, 2, body)
    assert_same(sk.read(tmp_path / "urgent"), {"w": torch.ones(9)})


@needs_standin
def test_fingerprints_wait_once_and_see_every_element(ranks):
    def body(rank):
        def of(tensors):
            return fingerprints([[Shard(whole(tuple(t.shape)), devices.on_device(t))] for t in tensors])

        signs = torch.tensor([[1.0, 1, 1, 1], [1, -1, 1, 1], [1, -1, 1, -1], [1, 1, 1, -1]])
        tensors = [*signs, *torch.eye(37, dtype=torch.uint8), torch.ones(3, dtype=torch.complex128)]
        assert len(set(first := of(tensors))) == len(tensors) and devices.calls["bytes to host"] == 8 * len(
            tensors
        )
        assert devices.calls["waits"] == 1 and of(tensors) == first

    on_standin(ranks, 1, body)


def test_the_host_weights_of_an_offloading_optimizer_follow_a_load(tmp_path):
    """torchao's `CPUOffloadOptimizer` has this structure, and refuses to run without a GPU."""

    class Offloading(torch.optim.Optimizer):
        def __init__(self, parameters):
            self.param_d2h_map = {weight: weight.detach().clone() for weight in parameters}

        state_dict, load_state_dict = lambda _: {"offloaded": []}, lambda *_: None

    for call in (sk.save, sk.load):
        model = torch.nn.Linear(2, 2)
        call(tmp_path, {"optim": (optimizer := Offloading(model.parameters())), "model": model})
    assert_same(optimizer.param_d2h_map[model.weight], sk.read(tmp_path)["model"]["weight"])
