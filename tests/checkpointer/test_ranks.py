"""A Checkpointer on several ranks: agreement on steps, on time, and on pre-emption."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import shardkeep as sk
from shardkeep.coordinator.group import coordinator_of
from support import gated
from support.steps import corrupt, fill, folders, resume, state_at
from support.versions import needs_torch


def test_damage_that_one_rank_meets_sends_all_back_with_their_objects_untouched(ranks, tmp_path):
    def body(rank):
        with sk.Checkpointer(tmp_path) as ckpt:
            for step in (1, 2):
                mine = sk.PerRank(torch.full((500,), step + rank / 10))
                ckpt.save(step, {"averages": [torch.ones(1)] * step, "mine": mine})
        dist.barrier()
        if rank == 0:
            corrupt(tmp_path, 2)
        dist.barrier()
        state = {"averages": [], "mine": sk.PerRank(torch.zeros(500))}
        with sk.Checkpointer(tmp_path) as ckpt:
            step = ckpt.restore(state)
            # Alone, since the root is shared.
            assert rank or ckpt.steps() == [1, 2]
        assert torch.equal(state["mine"].value, torch.full((500,), 1 + rank / 10))
        return step, len(state["averages"])

    assert ranks.run(3, body) == [(1, 1)] * 3


def test_a_root_that_looks_empty_only_to_rank_0_is_an_error(ranks, tmp_path):
    fill(tmp_path, [1])

    def body(rank):
        with gated.installed(tmp_path) as gate, pytest.MonkeyPatch.context() as patch:
            if rank == 0:
                patch.setattr(gated.GatedStore, "local_path", lambda _, key: f"{tmp_path}/unmounted/{key}")
            with pytest.raises(sk.BackendError, match=r"Rank 0 finds no checkpoint.*one on rank 1"):
                sk.Checkpointer(gate.uri("")).restore(state_at(0))

    ranks.run(2, body)


def test_bad_input_on_one_rank_is_raised_on_all(ranks, tmp_path):
    def body(rank):
        with sk.Checkpointer(tmp_path, timeout=20) as ckpt:
            with pytest.raises(sk.CheckpointError, match="metrics must"):
                ckpt.save(1, state_at(1), {"loss": "low" if rank else 1.0})
            with pytest.raises(sk.CoordinationError, match=r"(?s)step-2.*step-3"):
                ckpt.save(2 + rank, state_at(2))
            ckpt.save(4, state_at(4))
        return ckpt.steps()

    assert ranks.run(2, body) == [[4], [4]]


@needs_torch("2.10", "a store cannot list its keys")
def test_ranks_with_different_clocks_save_the_same_steps_and_leave_no_verdicts(ranks, tmp_path):
    def body(rank):
        time.sleep(0.1 * rank)
        saved = []
        with sk.Checkpointer(tmp_path, every_seconds=0.15, timeout=20) as ckpt:
            for step in range(60):
                time.sleep(0.004 * (rank + 1))
                if ckpt.save(step, state_at(step), force=step == 59):
                    saved.append(step)
        assert rank or not [key for key in coordinator_of(None).kv.store.list_keys() if "verdict" in key]
        return saved

    saved = ranks.run(3, body)
    assert saved[0] == saved[1] == saved[2] == folders(tmp_path) and 1 < len(saved[0]) < 60


def test_a_call_that_saves_nothing_waits_for_no_other_rank(ranks, tmp_path):
    def body(rank):
        with sk.Checkpointer(tmp_path, every_steps=100, save_on_sigterm=True, timeout=20) as ckpt:
            ckpt.restore(state_at(0))
            for turn in range(2):
                if turn == rank:
                    assert not any(ckpt.save(step, state_at(step)) for step in range(1, 20))
                dist.barrier()

    ranks.run(2, body)


@pytest.mark.parametrize(("victims", "lockstep"), [([2], True), ([0, 1, 2], True), ([2], False)])
def test_sigterm_to_any_rank_makes_all_save_one_step_and_stop(ranks, tmp_path, victims, lockstep):
    def body(rank):
        durable = sk.Tier(tmp_path / "far", every_steps=10**6)
        with sk.Checkpointer(
            tmp_path / "near", every_steps=10**6, durable=durable, save_on_sigterm=True
        ) as ckpt:
            for step in range(1, 10**6):
                dist.barrier() if lockstep else time.sleep(0.002 * (1 + 4 * rank))
                if step == 5 and rank in victims:
                    os.kill(os.getpid(), signal.SIGTERM)
                assert ckpt.save(step, state_at(step)) == ckpt.should_stop
                if ckpt.should_stop:
                    break
            # Committed already, so the loop may end the process in any way it likes.
            assert ckpt.steps() == [step]
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        return step

    [step] = set(ranks.run(3, body))
    assert step in (5, 6) if lockstep else step >= 5
    assert resume(tmp_path / "near") == resume(tmp_path / "far") == (step, 0)


def test_sigterm_is_left_alone_unless_asked_for_and_is_handed_back(tmp_path):
    heard = []
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
    try:
        with sk.Checkpointer(tmp_path / "plain"):
            signal.raise_signal(signal.SIGTERM)
        first, second = (sk.Checkpointer(tmp_path / n, every_steps=9, save_on_sigterm=True) for n in "ab")
        signal.raise_signal(signal.SIGTERM)
        assert heard == [1]
        for ckpt in (first, second):
            assert not ckpt.should_stop and ckpt.save(1, state_at(1)) and ckpt.should_stop
            ckpt.close()
        signal.raise_signal(signal.SIGTERM)
        assert heard == [1, 1]
    finally:
        signal.signal(signal.SIGTERM, before)


def test_the_last_save_is_made_even_if_the_one_before_failed(gate):
    with gate.failing("put", "step-1"), sk.Checkpointer(gate.uri("run"), save_on_sigterm=True) as ckpt:
        ckpt.save(1, state_at(1))
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(sk.BackendError, match="step-1 failed"):
            ckpt.save(2, state_at(2))
        assert ckpt.should_stop and ckpt.steps() == [2]


def test_a_forked_worker_still_dies_of_sigterm(ranks, tmp_path):
    def body(rank):
        with sk.Checkpointer(tmp_path, save_on_sigterm=True):
            if not (worker := os.fork()):
                signal.raise_signal(signal.SIGTERM)
                os._exit(0)
            return os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])

    assert ranks.run(1, body) == [-signal.SIGTERM]


def test_only_the_main_thread_can_ask_for_sigterm(tmp_path):
    errors = []

    def make():
        with pytest.raises(sk.CheckpointError, match="main thread") as caught:
            sk.Checkpointer(tmp_path, save_on_sigterm=True)
        errors.append(caught.value)

    thread = threading.Thread(target=make)
    thread.start()
    thread.join()
    assert errors
