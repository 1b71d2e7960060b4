"""Overlapped staging stores the state of the moment of the call, or fails."""

import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardkeep as sk
from coordinator.test_failures import fails
from shardkeep.background.saver import default_saver
from shardkeep.engine.staging import Stage
from support.logs import logged
from support.models import assert_same

OVERLAPPED = {"staging": "overlapped"}


@contextmanager
def held(seconds=None):
    """The copy in the background starts after the block, or after `seconds`."""
    released, copy = threading.Event(), Stage.copy

    def late(*arguments):
        if threading.current_thread().name == "shardkeep-save":
            released.wait(seconds)
        copy(*arguments)

    with mock.patch.object(Stage, "copy", late):
        try:
            yield released
        finally:
            released.set()


@pytest.fixture(autouse=True)
def _forget_earlier_changes():
    yield
    default_saver.cache_clear()


def trained(shard=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 8, max_norm=0.5), nn.Linear(8, 8), nn.BatchNorm1d(8))
    if shard:
        fully_shard(model[1])
    state = {
        "model": model,
        "optim": torch.optim.AdamW(model[1].parameters() if shard else model.parameters()),
    }
    backward(state, 0)
    state["optim"].step()
    return state


def backward(state, step):
    state["model"](torch.arange(3) + 3 * step).pow(3).sum().backward()


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_training_goes_on_and_only_the_step_waits(tmp_path, executor):
    sk.save(tmp_path / "expected", state := trained())
    with held(0.5):
        saving = sk.async_save(tmp_path / "found", state, options=OVERLAPPED | {"executor": executor})
        backward(state, 1)
        assert not saving.staged.done()
        state["optim"].step()
        assert saving.staged.done()
    saving.result()
    assert_same(sk.read(tmp_path / "found"), sk.read(tmp_path / "expected"))
    default_saver().close()


def test_a_closure_runs_before_the_wait(tmp_path):
    sk.save(tmp_path / "expected", state := trained())
    seen = []
    with held(20) as released:
        saving = sk.async_save(tmp_path / "found", state, options=OVERLAPPED)
        state["optim"].step(lambda: (backward(state, 1), seen.append(saving.staged.done()), released.set()))
    saving.result()
    assert seen == [False]
    assert_same(sk.read(tmp_path / "found"), sk.read(tmp_path / "expected"))


def test_another_hook_runs_after_the_wait_even_with_a_closure(tmp_path):
    state, seen = trained(), []
    state["optim"].register_step_pre_hook(lambda *_: seen.append(saving.staged.done()))
    with held(0.3):
        saving = sk.async_save(tmp_path, state, options=OVERLAPPED)
        state["optim"].step(lambda: None)
    assert saving.result().committed and seen == [True]


def test_a_compiled_step_waits(tmp_path):
    state = trained()
    (step := torch.compile(lambda: state["optim"].step(), backend="eager"))()
    sk.save(tmp_path / "expected", state)
    with held(0.5):
        saving = sk.async_save(tmp_path / "found", state, options=OVERLAPPED)
        step()
    saving.result()
    assert_same(sk.read(tmp_path / "found"), sk.read(tmp_path / "expected"))


@pytest.mark.parametrize(
    "change", [lambda weight: weight.detach()[3, 5].zero_(), lambda weight: weight.data.mul_(0.99)]
)
def test_an_early_change_fails_that_save_and_not_the_next(tmp_path, change):
    state, durable = trained(), sk.Tier(tmp_path / "durable", every_steps=1)
    with sk.Checkpointer(tmp_path / "main", durable=durable, options=OVERLAPPED) as run:
        with held():
            run.save(1, state)
            change(state["model"][1].weight)
        fails(sk.CheckpointError, r"(?s)(would mix two steps.*- model.1.weight.*){2}", run.wait)
        expected = state["model"][1].weight.detach().clone()
        with held():
            run.save(2, state)
            change(state["model"][1].weight)
            assert not run.staged.done()
        run.staged.result(20)
        run.wait()
        assert run.steps() == [2]
    assert_same(sk.read(tmp_path / "durable/step-2")["model"]["1.weight"], expected)


def test_a_change_on_one_rank_fails_the_save_on_all(ranks, tmp_path):
    def body(rank):
        state = trained(shard=True)
        with held(), torch.no_grad():
            saving = sk.async_save(tmp_path, state, options=OVERLAPPED)
            if rank == 1:
                # This increments no version counter of a DTensor.
                torch._foreach_mul_([state["model"][1].weight], 2)
        fails(sk.CheckpointError, "model.1.weight", saving.result)
        default_saver.cache_clear()

    ranks.run(2, body)
    with pytest.raises(sk.CheckpointNotFoundError):
        sk.inspect(tmp_path)


def test_what_no_step_owns_is_copied_during_the_call(tmp_path):
    class ScheduleFree(torch.optim.SGD):
        def train(self):
            self.param_groups[0]["params"][0].data.add_(1)

    state = trained() | {"average": nn.Linear(2, 2).requires_grad_(False), "loose": torch.ones(2)}
    state |= {"head": (head := nn.Linear(2, 2, bias=False)), "free": ScheduleFree(head.parameters())}
    sk.save(tmp_path / "expected", state)
    with held():
        saving = sk.async_save(tmp_path / "found", state, options=OVERLAPPED)
        state["average"].weight.data.add_(1)
        state["loose"].add_(1)
        state["free"].train()
        # Assigning leaves the old memory as it is.
        state["model"][1].bias.data = torch.zeros(8)
    saving.result()
    assert_same(sk.read(tmp_path / "found"), sk.read(tmp_path / "expected"))


def test_a_load_waits_for_the_copy(tmp_path):
    sk.save(tmp_path / "old", state := trained())
    state["optim"].step()
    sk.save(tmp_path / "expected", state)
    with held(0.3):
        saving = sk.async_save(tmp_path / "found", state, options=OVERLAPPED)
        sk.load(tmp_path / "old", state)
    saving.result()
    assert_same(sk.read(tmp_path / "found"), sk.read(tmp_path / "expected"))


def test_a_failed_copy_lets_the_step_go_on(tmp_path):
    state = trained()
    with held() as released:
        saving = sk.async_save(tmp_path, state, options=OVERLAPPED)
        with mock.patch("shardkeep.engine.staging.copy", side_effect=RuntimeError("out of memory")):
            released.set()
            state["optim"].step()
    fails(sk.CheckpointError, "out of memory", saving.result)


def test_state_dicts_are_copied_at_once_with_one_warning(tmp_path):
    with logged() as messages:
        for name in "ab":
            assert sk.async_save(tmp_path / name, {"w": torch.ones(2)}, options=OVERLAPPED).staged.done()
    sk.wait()
    assert ["not their state dicts" in message for message in messages] == [True]
