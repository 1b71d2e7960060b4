"""`async_save` on several ranks."""

import time
from concurrent.futures import wait

import pytest
import torch
import torch.distributed as dist

import shardkeep as sk
from shardkeep.background.saver import default_saver
from shardkeep.coordinator.rounds import GroupOperation
from shardkeep.engine import staging
from support import gated
from support.models import Net, adamw, assert_same, gathered, parallelize, train


@pytest.mark.parametrize(("layout", "size"), [("ddp", 2), ("fsdp2", 3), ("fsdp1", 2), ("hsdp", 4)])
def test_saves_run_beside_the_collectives_of_training(ranks, tmp_path, layout, size):
    def body(rank):
        model = parallelize(Net(), layout)
        optimizer = adamw(model)
        expected, futures = [], []
        for step in range(4):
            train(model, optimizer, 1, start=step)
            expected.append(gathered(model, optimizer))
            state = {"model": model, "optim": optimizer, "mine": sk.PerRank((rank, step))}
            futures.append(sk.async_save(tmp_path / str(step), state, options={"max_in_flight": 3}))
        while not all(future.done() for future in futures):
            time.sleep(0.001)
        for step in (0, 2):
            futures[step].result()
            sk.load(tmp_path / str(step), state)
            assert_same(gathered(model, optimizer), expected[step])
            assert state["mine"].value == (rank, step)

    ranks.run(size, body)


def test_a_cached_plan_costs_the_caller_one_round(ranks, tmp_path):
    def body(rank):
        import threading

        state = {"model": parallelize(Net(), "fsdp2"), "step": 0}
        sk.async_save(tmp_path / "a", state).result()
        rounds, exchange = [], GroupOperation._exchange

        def counting(*arguments):
            rounds.append(threading.current_thread() is threading.main_thread())
            return exchange(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(GroupOperation, "_exchange", counting)
            sk.async_save(tmp_path / "b", state | {"step": 1}).result()
        return sum(rounds)

    assert ranks.run(2, body) == [1, 1]


def test_a_format_that_gathers_sees_only_the_snapshot(ranks, tmp_path):
    def body(rank):
        with gated.installed(tmp_path) as gate:
            model = parallelize(Net(), "fsdp2")
            # Every rank has a copy of these, and snapshots only those that it is in charge of.
            copies = {f"c{n}": torch.full((50_000,), float(n + 1)) for n in range(6)}
            hold = gate.holding("list")
            if rank == 0:
                hold.__enter__()
            dist.barrier()
            future = sk.async_save(f"torch+{gate.uri('a.pt')}", {"model": model, **copies, "n": 7})
            with torch.no_grad():
                for tensor in (*model.state_dict().values(), *copies.values()):
                    tensor.zero_()
            dist.barrier()
            if rank == 0:
                hold.__exit__(None, None, None)
            future.result()

    ranks.run(3, body)
    saved = torch.load(tmp_path / "a.pt")
    assert_same(dict(saved.pop("model")), dict(Net().state_dict()))
    assert_same(saved, {f"c{n}": torch.full((50_000,), float(n + 1)) for n in range(6)} | {"n": 7})


def test_without_collectives_and_on_a_subgroup(ranks, tmp_path):
    def body(rank):
        pair = dist.new_group([0, 2])
        state = {"model": parallelize(Net(), "fsdp2")}
        committed = sk.async_save(tmp_path / "parts", state, collective=False).result().committed
        if rank != 1:
            sk.async_save(tmp_path / "pair", {"mine": sk.PerRank(rank)}, group=pair).result()
        return committed

    assert any(ranks.run(3, body))
    assert_same(sk.read(tmp_path / "parts")["model"], dict(Net().state_dict()))
    assert sk.read(tmp_path / "pair") == {"mine": {0: 0, 1: 2}}


def test_an_error_that_one_rank_did_not_collect_stops_the_next_call_on_all_and_only_that(ranks, tmp_path):
    sk.save(tmp_path / "taken", {"n": 0})

    def body(rank):
        future = sk.async_save(tmp_path / "taken", {"n": 1})
        if rank == 0:
            assert isinstance(future.exception(), sk.CheckpointExistsError)
        with pytest.raises(sk.CheckpointExistsError, match=r"background save #\d+ to \S+/taken failed"):
            sk.async_save(tmp_path / "next", {"n": 2})
        sk.async_save(tmp_path / "next", {"n": 3}).result()

    ranks.run(3, body)
    assert sk.read(tmp_path / "next") == {"n": 3}


def test_a_snapshot_that_fails_on_one_rank_fails_the_others_at_once(ranks, tmp_path):
    def body(rank):
        def no_memory(*_):
            raise OSError(12, "Cannot allocate memory")

        default_saver().close()
        state = {"x": sk.PerRank(torch.ones(4))}
        with pytest.MonkeyPatch.context() as patch:
            if rank == 1:
                patch.setattr(staging.mmap, "mmap", no_memory)
            with pytest.raises(sk.CheckpointError, match="no memory for a snapshot"):
                sk.async_save(tmp_path, state).result(timeout=20)
        sk.async_save(tmp_path, state).result()

    ranks.run(2, body)


def test_a_save_that_is_queued_on_one_rank_does_not_time_out_on_the_others(ranks, tmp_path):
    def body(rank):
        alone = dist.new_group([0])
        options = {"max_in_flight": 2}
        with gated.installed(tmp_path) as gate:
            if rank == 1:
                return (
                    sk.async_save(tmp_path / "both", {"n": 2}, timeout=1, options=options).result().committed
                )
            with gate.holding("put"):
                sk.async_save(gate.uri("slow"), {"n": 1}, group=alone, options=options)
                future = sk.async_save(tmp_path / "both", {"n": 2}, timeout=1, options=options)
                assert not wait([future], timeout=2).done
            return future.result().committed

    assert ranks.run(2, body) == [True, True]


def test_a_rank_that_dies_fails_the_others_within_the_timeout(ranks, tmp_path):
    def body(rank):
        import os

        with gated.installed(tmp_path) as gate:
            if rank == 1:
                with gate.holding("put", "00001-"):
                    sk.async_save(gate.uri("a"), {"x": sk.PerRank(torch.ones(2))})
                    gate.await_arrival()
                    os._exit(1)
            with pytest.raises(sk.CoordinationError, match="rank 1"):
                sk.async_save(gate.uri("a"), {"x": sk.PerRank(torch.ones(2))}, timeout=1.5).result(timeout=30)

    ranks.run(2, body, dead=[1])
    assert not (tmp_path / "a" / "shardkeep.json").exists()
