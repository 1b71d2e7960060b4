"""A resumed run is the unbroken run, bit for bit."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

import shardkeep as sk
from support.models import Net, adamw, assert_same, gathered, parallelize, train
from support.optimizers import OPTIMIZERS, SCHEDULERS, two_groups


def run(uri, optimizer_name, scheduler_name, *, resume):
    """Seven steps with a save after the third, or the last four from that save."""
    model = Net(seed=int(resume))
    optimizer = OPTIMIZERS[optimizer_name](two_groups(model))
    scheduler = SCHEDULERS[scheduler_name](optimizer)
    state = {"model": model, "optim": optimizer, "sched": scheduler, "rng": sk.RNG(), "step": 0}
    if resume:
        sk.load(uri, state)
    while state["step"] < 7:
        loss = model(torch.randn(4, 7) * random.random() + np.random.rand()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step(*([-state["step"]] if scheduler_name == "ReduceLROnPlateau" else []))
        state["step"] += 1
        if state["step"] == 3:
            sk.save(uri, state)
    return model.state_dict(), optimizer.state_dict()


@pytest.fixture
def one_thread():
    """As in the pool's ranks: the number of threads changes the order of torch's sums."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(("optimizer", "scheduler"), [("AdamW", "OneCycleLR"), ("SGD", "SequentialLR")])
def test_another_process_goes_on_bit_for_bit(one_thread, ranks, tmp_path, optimizer, scheduler):
    unbroken = run(tmp_path, optimizer, scheduler, resume=False)
    assert_same(ranks.run(1, lambda rank: run(tmp_path, optimizer, scheduler, resume=True))[0], unbroken)


@pytest.mark.parametrize("layout", ["fsdp2", "ddp", "fsdp1"])
def test_ranks_resume_their_own_data_and_generators(ranks, tmp_path, layout):
    def body(rank, resume):
        from torchdata.stateful_dataloader import StatefulDataLoader

        model = parallelize(Net(seed=int(resume)), layout)
        optimizer = optim.AdamW(two_groups(model) if layout != "fsdp1" else model.parameters())
        data = torch.randn(40, 7, generator=torch.Generator().manual_seed(rank))
        loader = StatefulDataLoader(
            data, 2 + rank, shuffle=True, generator=torch.Generator().manual_seed(rank)
        )
        torch.manual_seed(rank + 10 * resume)
        state = {"model": model, "optim": optimizer, "data": sk.PerRank(loader), "rng": sk.RNG(), "step": 0}
        if resume:
            sk.load(tmp_path, state)
        for batch in loader:
            model(nn.functional.dropout(batch)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            state["step"] += 1
            if state["step"] == 3:
                sk.save(tmp_path, state)
            if state["step"] == 6:
                return gathered(model, optimizer)
        return None

    unbroken = ranks.run(2, body, False)
    assert_same(ranks.run(2, body, True), unbroken)


def test_lbfgs_with_its_lists_of_tensors(tmp_path):
    def start(seed):
        model = Net(seed)
        return {"model": model, "optim": optim.LBFGS(model.parameters(), max_iter=3)}

    def step(state):
        def closure():
            state["optim"].zero_grad()
            (loss := state["model"](torch.ones(2, 7)).square().mean()).backward()
            return loss

        state["optim"].step(closure)
        return state["model"].state_dict()

    first, second = start(0), start(1)
    step(first)
    sk.save(tmp_path, first)
    sk.load(tmp_path, second)
    assert_same(step(second), step(first))


@pytest.mark.parametrize("layout", ["plain", "fsdp2", "fsdp1", "fsdp1_orig"])
def test_saving_before_the_first_step_changes_nothing(ranks, tmp_path, layout):
    def body(rank):
        model = parallelize(Net(), layout)
        optimizer = adamw(model)
        state = {"model": model, "optim": optimizer}
        sk.save(tmp_path / "fresh", state)
        model(torch.ones(2, 7)).sum().backward()
        gradients = [None if p.grad is None else p.grad.clone() for p in model.parameters()]
        sk.save(tmp_path / "gradients", state)
        assert not optimizer.state
        assert_same([p.grad for p in model.parameters()], gradients)
        optimizer.step()
        sk.load(tmp_path / "fresh", state)
        assert not optimizer.state

    ranks.run(2, body)


def test_a_parameter_without_gradients_never_gets_state(tmp_path):
    model = Net()
    model.unused = nn.Parameter(torch.ones(2))
    optimizer, fresh = adamw(model), adamw(model)
    train(model, optimizer, 1)
    sk.save(tmp_path, {"model": model, "optim": optimizer})
    sk.load(tmp_path, {"model": model, "optim": fresh})
    assert model.unused not in optimizer.state and model.unused not in fresh.state
    assert_same(fresh.state_dict(), optimizer.state_dict())


def test_a_field_that_a_newer_torch_added_keeps_its_default(tmp_path):
    model = Net()
    sk.save(tmp_path, {"model": model, "optim": optim.SGD(model.parameters(), lr=0.5)})
    newer = optim.SGD([{"params": model.parameters(), "cautious": True}], lr=0.1)
    assert sk.load(tmp_path, {"model": model, "optim": newer}).missing == ("optim.param_groups.0.cautious",)
    assert (newer.param_groups[0]["cautious"], newer.param_groups[0]["lr"]) == (True, 0.5)


def test_stages_with_differently_ordered_groups_get_their_own(ranks, tmp_path):
    def body(rank):
        def stage(rates):
            model = nn.ModuleDict({f"layer{rank}": nn.Linear(2, 2)})
            groups = [{"params": [p], "lr": lr} for p, lr in zip(model.parameters(), rates, strict=True)]
            optimizer = optim.AdamW(groups[::-1] if rank else groups)
            return {"model": model, "optim": optimizer, "sched": schedulers.StepLR(optimizer, 1)}

        saved, fresh = stage([0.1 + rank, 0.2 + rank]), stage([9, 9])
        saved["model"][f"layer{rank}"](torch.ones(2)).sum().backward()
        saved["optim"].step()
        sk.save(tmp_path, saved)
        sk.load(tmp_path, fresh)
        for key in saved:
            assert_same(fresh[key].state_dict(), saved[key].state_dict())

    ranks.run(2, body)


def test_hyperparameters_follow_the_names(tmp_path):
    model = Net()
    sk.save(tmp_path, {"model": model, "optim": optim.AdamW(two_groups(model), lr=0.5)})
    reordered = optim.AdamW(two_groups(model)[::-1])
    sk.load(tmp_path, {"model": model, "optim": reordered})
    assert [group["lr"] for group in reordered.param_groups] == [0.003, 0.5]
    with pytest.raises(sk.StateMismatchError, match="in one group, but they were saved with different lr"):
        sk.load(tmp_path, {"model": model, "optim": optim.AdamW(model.parameters())})


def test_state_keeps_its_own_dtypes_and_types(tmp_path):
    model = nn.Linear(2, 2).to(torch.bfloat16)
    optimizer, fresh = adamw(model), adamw(model)
    exact = {"master": torch.randn(2, 2), "codes": torch.arange(3, dtype=torch.uint8), "mode": "8bit"}
    optimizer.state[model.weight] = exact | {"step": torch.tensor(1.0)}
    sk.save(tmp_path, {"model": model, "optim": optimizer})
    sk.load(tmp_path, {"model": model, "optim": fresh})
    assert_same(fresh.state[model.weight], optimizer.state[model.weight])


def trained_pair(names, top="model", seed=0):
    torch.manual_seed(seed)
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})
    optimizer = adamw(model)
    sum(layer(torch.randn(2)).square().sum() for layer in model.values()).backward()
    optimizer.step()
    return {top: model, "optim": optimizer}


@pytest.mark.parametrize(
    ("names", "top", "rename"),
    [
        (["new", "b"], "model", {"model.a": "model.new"}),
        (["new", "b"], "model", {"model.a.weight": "model.new.weight", "model.a.bias": "model.new.bias"}),
        (
            ["b", "a"],
            "model",
            lambda key: key.replace(".a.", ".x.").replace(".b.", ".a.").replace(".x.", ".b."),
        ),
        (["new", "b"], "net", {"model.a": "net.new", "model": "net"}),
    ],
)
def test_a_renamed_parameter_takes_its_optimizer_state_along(tmp_path, names, top, rename):
    saved, target = trained_pair("ab"), trained_pair(names, top, seed=1)
    sk.save(tmp_path, saved)
    sk.load(tmp_path, target, rename=rename)
    assert_same(list(target[top].parameters()), list(saved["model"].parameters()))
    assert_same(target["optim"].state_dict(), saved["optim"].state_dict())


def test_allowing_a_parameter_to_differ_covers_its_optimizer_state(tmp_path):
    sk.save(tmp_path, trained_pair(["a", "old"]))
    target = trained_pair(["a", "new"], seed=1)
    kept = copy.deepcopy(target["optim"].state[target["model"]["new"].weight])
    report = sk.load(tmp_path, target, allow_missing=["model.new"], allow_unexpected=["model.old.*"])
    assert "optim.state.old.weight.exp_avg" in report.unexpected
    assert_same(target["optim"].state[target["model"]["new"].weight], kept)


def test_names_come_from_the_same_state_or_else_positions(tmp_path):
    state = trained_pair("ab")
    model, optimizer = state["model"], state["optim"]
    cases = {
        "tensors": ({"model": model.state_dict()}, "a.weight"),
        "modules": ({"first": model["a"], "second": model["b"]}, "first.weight"),
        "alone": ({}, 0),
    }
    for name, (beside, first_key) in cases.items():
        sk.save(tmp_path / name, beside | {"optim": optimizer})
        assert next(iter(sk.read(tmp_path / name)["optim"]["state"])) == first_key
        sk.load(tmp_path / name, beside | {"optim": (fresh := adamw(model))})
        assert_same(fresh.state_dict(), optimizer.state_dict())
