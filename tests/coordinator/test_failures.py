"""One rank's trouble reaches all, nothing commits, nothing hangs, and the next save works."""

import errno
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import shardkeep as sk
from support.faults import faulty, files, flip
from support.models import Net, assert_same, parallelize

PROMPT = 20
"""Far below the default timeout, and far above what a loaded machine needs."""


def replicated(value=1.0):
    return {f"w{n}": torch.full((1 << 16,), value) for n in range(6)}


def fails(kind, message, call, *arguments, **keywords):
    start = time.monotonic()
    with pytest.raises(kind, match=message) as raised:
        call(*arguments, **keywords)
    assert time.monotonic() - start < PROMPT
    return raised.value


def works(uri):
    sk.save(uri, replicated(), overwrite=True)
    sk.load(uri, state := replicated(0.0))
    assert_same(state, replicated())


class Broken:
    def __init__(self, method):
        self.method = method

    def state_dict(self):
        if self.method == "state_dict":
            raise ValueError("the shard index is gone")
        return {}

    def load_state_dict(self, state):
        if self.method == "load_state_dict":
            raise KeyError("epoch")


def test_an_error_in_any_phase_of_a_save_reaches_every_rank(ranks, tmp_path):
    def body(rank):
        culprit, root = rank == 2, tmp_path / "run"
        prefix = "" if culprit else r"\[rank 2\].*"

        def disk_full(operation, key):
            if culprit and operation == "write":
                raise OSError(errno.ENOSPC, "No space left on device")

        sk.save(root, {"old": 1})
        before = files(root)
        state = {"data": Broken("state_dict" if culprit else None)}
        fails(
            sk.CheckpointError,
            f"{prefix}ValueError: the shard index is gone.*data",
            sk.save,
            root,
            state,
            overwrite=True,
        )
        fails(
            sk.BackendError,
            f"{prefix}store 'nope'",
            sk.save,
            "nope://x" if culprit else root,
            {},
            overwrite=True,
        )
        fails(
            sk.CheckpointError,
            f"{prefix}Unknown option",
            sk.save,
            root,
            {},
            options={"x": 1} if culprit else None,
        )
        fails(sk.CheckpointExistsError, "already holds", sk.save, root, {})
        with faulty(disk_full):
            fails(
                sk.BackendError,
                f"{prefix}No space left",
                sk.save,
                f"faulty://{root}",
                replicated(),
                overwrite=True,
            )
        dist.barrier()
        assert (files(root), sk.read(root)) == (before, {"old": 1})
        works(root)

    ranks.run(3, body)


def test_a_failed_commit_reaches_every_rank(ranks, tmp_path):
    def body(rank):
        def refuse(operation, key):
            if (operation, key) == ("put", "shardkeep.json"):
                raise OSError(errno.EIO, "Input/output error")

        with faulty(refuse):
            fails(sk.BackendError, "Input/output error", sk.save, f"faulty://{tmp_path}", replicated())
        fails(sk.CheckpointNotFoundError, "no committed checkpoint", sk.load, tmp_path, replicated())
        assert files(tmp_path) == []
        dist.barrier()
        works(tmp_path)

    ranks.run(2, body)


def test_data_stays_when_the_commit_happened_but_its_reply_was_lost(ranks, tmp_path):
    def body(rank):
        def lose_reply(operation, key):
            if (operation, key) == ("done", "shardkeep.json"):
                raise OSError(errno.ETIMEDOUT, "timed out")

        with faulty(lose_reply):
            message = "timed out\n.*may have been committed"
            fails(sk.BackendError, message, sk.save, f"faulty://{tmp_path}", replicated())

    ranks.run(2, body)
    assert_same(sk.read(tmp_path), replicated())


def test_an_error_in_a_load_reaches_every_rank(ranks, tmp_path):
    def body(rank):
        works(tmp_path / "a")
        if rank == 0:
            flip(next(tmp_path.glob("a/*/00001-*")), 5000)
        dist.barrier()
        for reader in (None, 2):
            fails(
                sk.CorruptCheckpointError,
                r"(?s)00001-0.*undefined",
                sk.load,
                tmp_path / "a",
                replicated(),
                reader=reader,
            )
        works(tmp_path / "a")
        sk.save(tmp_path / "b", {"data": Broken(None)})
        state = {"data": Broken("load_state_dict" if rank == 1 else None)}
        fails(sk.CheckpointError, "KeyError: 'epoch'", sk.load, tmp_path / "b", state)
        state = replicated(0.0) | ({"w0": torch.zeros(3)} if rank == 1 else {})
        fails(sk.StateMismatchError, r"w0 has shape \(3,\).*\(rank 1\)", sk.load, tmp_path / "a", state)
        assert not any(tensor.any() for tensor in state.values())

    ranks.run(3, body)


def test_no_rank_enters_fsdp1s_collectives_after_another_has_failed(ranks, tmp_path):
    def body(rank):
        class Wrapper(Broken):
            def state_dict(self):
                return self.model.state_dict()

        first, second = parallelize(Net(), "fsdp1"), Wrapper(None)
        second.model = parallelize(Net(), "fsdp1")
        for state in ({"model": first}, {"wrapped": second}):
            broken = {"data": Broken("state_dict" if rank else None)}
            fails(sk.CheckpointError, "the shard index is gone", sk.save, tmp_path, broken | state)

        def fail_after_the_collectives(*_):
            if rank:
                raise ValueError("late")

        with first.register_state_dict_post_hook(fail_after_the_collectives):
            fails(sk.CheckpointError, "late", sk.save, tmp_path, {"first": first, "second": second.model})
        sk.save(tmp_path, {"model": second.model})

    ranks.run(2, body)


def test_ranks_with_different_uris_are_told_so(ranks, tmp_path):
    def body(rank):
        uri = tmp_path / ("other" if rank == 2 else "run")
        fails(
            sk.CoordinationError,
            r"(?s)ranks 0, 1: save file://.*/run\n.*rank 2: save file://.*/other",
            sk.save,
            uri,
            {},
        )
        fails(
            sk.CoordinationError,
            r"(?s)rank 0: load.*ranks 1, 2: save",
            sk.save if rank else sk.load,
            tmp_path,
            {},
        )
        sk.save(f"file://{tmp_path}/run/" if rank else tmp_path / "run", {"only": 1} if rank == 1 else {})

    ranks.run(3, body)
    assert sk.read(tmp_path / "run") == {"only": 1}


def test_storage_that_ranks_do_not_share_commits_nothing(ranks):
    def body(rank):
        fails(sk.BackendError, "Rank 1 wrote .* cannot see it", sk.save, "memory://apart", replicated())
        fails(sk.CheckpointNotFoundError, "Nothing is there", sk.read, "memory://apart")

    ranks.run(2, body)


@pytest.mark.parametrize(("absent", "next_name"), [(0, "next"), (2, "next"), (2, "first")])
def test_an_absent_rank_is_named_and_the_next_save_works(ranks, tmp_path, absent, next_name):
    def body(rank):
        if rank != absent:
            fails(
                sk.CoordinationError,
                f"no response from rank {absent} ",
                sk.save,
                tmp_path / "first",
                {},
                timeout=1,
            )
        dist.barrier()
        works(tmp_path / next_name)

    ranks.run(3, body)


def test_a_late_rank_learns_that_the_others_gave_up(ranks, tmp_path):
    def body(rank):
        if rank == 1:
            dist.barrier()
        fails(sk.CoordinationError, "no response from rank 1", sk.save, tmp_path, {}, timeout=1 + 100 * rank)
        if rank == 0:
            dist.barrier()
        dist.barrier()
        works(tmp_path)

    ranks.run(2, body)


@pytest.mark.parametrize(
    ("call", "fate"), [("save", signal.SIGKILL), ("load", signal.SIGKILL), ("load", signal.SIGSTOP)]
)
def test_a_rank_that_dies_or_freezes_midway_is_named(ranks, tmp_path, call, fate):
    def body(rank):
        works(tmp_path)
        keywords = {"overwrite": True} if call == "save" else {}
        calls = []

        def die(operation, key):
            # On a load, after the header and the checksums: the others are waiting for its data.
            calls.append(key)
            if rank == 1 and len(calls) == 3:
                os.kill(os.getpid(), fate)

        with faulty(die):
            fails(
                sk.CoordinationError,
                "rank 1",
                getattr(sk, call),
                f"faulty://{tmp_path}",
                replicated(2.0),
                timeout=2,
                **keywords,
            )

    ranks.run(3, body, dead=[1])
    assert_same(sk.read(tmp_path), replicated())


def test_a_store_that_hangs_ends_in_an_error(ranks, tmp_path):
    def body(rank):
        with faulty(lambda operation, key: rank == 1 and operation == "write" and time.sleep(60)):
            fails(
                sk.CheckpointError,
                "made no progress for 1 s",
                sk.save,
                f"faulty://{tmp_path}",
                replicated(),
                timeout=1,
            )
        works(tmp_path)

    ranks.run(2, body)
    ranks.close()  # The call that hangs is still there.


def test_a_slow_save_that_keeps_moving_outlasts_the_timeout(ranks, tmp_path):
    def body(rank):
        with faulty(lambda operation, key: rank == 1 and operation == "write" and time.sleep(0.25)):
            return sk.save(f"faulty://{tmp_path}", {f"w{rank}": torch.ones(7 << 20)}, timeout=2).seconds[
                "total"
            ]

    assert min(ranks.run(2, body)) > 3


def test_a_relaunch_on_the_same_store_ignores_the_dead_launchs_messages(ranks, tmp_path):
    def body(rank):
        from shardkeep.coordinator import group

        fails(sk.CheckpointError, "Unknown option", sk.save, tmp_path, {}, options={"x": 1} if rank else None)
        if rank == 0:
            fails(sk.CoordinationError, "no response", sk.save, tmp_path, {}, timeout=0.5)
        dist.barrier()
        group._coordinators.clear()
        works(tmp_path)

    ranks.run(2, body)


def test_a_key_value_store_that_stops_answering_ends_in_an_error(ranks, tmp_path):
    def body(rank):
        from shardkeep.coordinator.group import coordinator_of

        class Silent:
            def __getattr__(self, name):
                return lambda *arguments: time.sleep(60)

        coordinator_of(None).kv.store = Silent()
        fails(sk.CoordinationError, "lost the job's key-value store", sk.save, tmp_path, {}, timeout=1)

    ranks.run(2, body)
    ranks.close()  # The call that hangs is still there.


def test_connecting_to_the_key_value_store_has_a_timeout(monkeypatch):
    from shardkeep.coordinator import kv

    class Unreachable:
        def clone(self):
            time.sleep(3)

    monkeypatch.setattr(kv, "_MIN_TIMEOUT", 0.1)
    store = kv.KeyValueStore(Unreachable(), 1)
    store.clones, store.timeout = True, 0.1
    with pytest.raises(sk.CoordinationError, match="Rank 1 lost the job's key-value store"):
        store.has("key")
