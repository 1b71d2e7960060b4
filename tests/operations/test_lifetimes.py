"""A call that has returned keeps no tensor alive. Trainers often run with the cycle collector off."""

import gc
import weakref
from contextlib import contextmanager

import pytest
import torch

import shardkeep as sk
from shardkeep.background.saver import default_saver
from support.gated import eventually
from support.models import Net, adamw, parallelize, train


@contextmanager
def collector_off():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def assert_lets_go(call):
    """`call(state)` gets a tensor that nothing else refers to."""
    with collector_off():
        state = {"x": torch.ones(100_000), "n": 1}
        tensor = weakref.ref(state["x"].untyped_storage())
        call(state)
        del state
        eventually(lambda: tensor() is None, 5)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("prefix", ["", "dcp+", "torch+", "hf+", "peer+"])
def test_a_save_and_a_load_let_go_of_the_state(ranks, tmp_path, size, prefix):
    def body(rank):
        uri = f"{prefix}file://{tmp_path}/{rank if prefix == 'peer+' else 'a'}"
        options = {"node": str(rank)} if prefix == "peer+" else {}

        def part(state):
            return {"x": state["x"]} if prefix == "hf+" else state

        assert_lets_go(lambda state: sk.save(uri, part(state), options=options))
        assert_lets_go(lambda state: sk.load(uri, part(state), options=options))
        if prefix != "peer+":
            assert_lets_go(lambda state: sk.load(uri, part(state), reader=0))

    ranks.run(size, body)


def test_recovery_and_the_checkpointer_let_go_of_the_state(ranks, tmp_path):
    def body(rank):
        assert_lets_go(lambda state: sk.recover(state, source=0, target=1))
        with sk.Checkpointer(tmp_path) as checkpointer:
            assert_lets_go(lambda state: checkpointer.save(1, state))
            checkpointer.wait()
            assert_lets_go(checkpointer.restore)

    ranks.run(2, body)


def test_optimizer_state_that_a_load_replaces_is_freed(ranks, tmp_path):
    def body(rank):
        model = parallelize(Net(), "fsdp2")
        optimizer = adamw(model)
        train(model, optimizer, 1)
        with collector_off():
            state = {"model": model, "optim": optimizer}
            sk.save(tmp_path, state)
            sk.load(tmp_path, state)
            moments = [
                weakref.ref(entry["exp_avg"].to_local().untyped_storage())
                for entry in optimizer.state.values()
            ]
            optimizer.state.clear()
            eventually(lambda: moments and not any(moment() is not None for moment in moments), 5)

    ranks.run(2, body)


def test_a_background_save_leaves_nothing_for_the_collector(tmp_path, monkeypatch):
    collections = []
    with collector_off():
        sk.async_save(tmp_path, {"x": torch.ones(1000)}).result()
        monkeypatch.setattr(gc, "collect", lambda: collections.append(1))
        default_saver().close()
    assert not collections
