"""Ranks commit together only within one call of one launch."""

import logging
import os
import time
from contextlib import suppress

import pytest
import torch.distributed as dist

import shardkeep as sk
from support.faults import faulty, files
from support.gated import eventually
from support.held import held_store
from support.logs import logged


def attempt(uri, value, **keywords):
    with suppress(sk.CoordinationError):
        return sk.save(uri, {"step": sk.PerRank(value)}, overwrite=True, **keywords).committed
    return False


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("training_between", [False, True])
def test_a_late_rank_fails_its_own_call_and_joins_the_next(ranks, tmp_path, late, training_between):
    def body(rank):
        outcomes = []
        for step in (1, 2, 3):
            if training_between:
                dist.barrier()
            if (step, rank) == (2, late):
                # Until the other rank has given up, and has had the time to begin its next call.
                eventually((tmp_path / "gave up").exists)
                time.sleep(0.2)
            outcomes.append(attempt(tmp_path / "latest", step, timeout=1 if step == 2 else 20))
            if step == 2:
                (tmp_path / "gave up").touch()
        return outcomes

    assert ranks.run(2, body) == [[True, False, True]] * 2
    assert sk.read(tmp_path / "latest") == {"step": {0: 3, 1: 3}}


def test_a_rank_that_left_out_two_calls_joins_the_one_that_follows_the_same_collectives(ranks, tmp_path):
    def body(rank):
        for step in (1, 2):
            dist.barrier()
            assert rank or not attempt(tmp_path, step, timeout=0.5)
        dist.barrier()
        return attempt(tmp_path, 3, timeout=20)

    assert ranks.run(2, body) == [True, True]
    assert sk.read(tmp_path) == {"step": {0: 3, 1: 3}}


@pytest.fixture
def launch(ranks):
    """Runs launches of new processes, on one key-value store that outlives them as torchrun's does.

    A launch has a function for each rank that starts. The results are theirs, or the errors that they raise.
    """

    def launcher(_, launches):
        import multiprocessing

        import torch.testing._internal.distributed.fake_pg  # noqa: F401

        context, outcomes = multiprocessing.get_context("fork"), []
        for bodies in launches:
            results, started = context.SimpleQueue(), context.Barrier(len(bodies))

            def be_rank(rank, body, results=results, started=started):
                logging.disable(logging.CRITICAL)
                # Each agent of torchrun keeps its own count.
                os.environ["TORCHELASTIC_RESTART_COUNT"] = str(1 - rank)
                store = dist.TCPStore("127.0.0.1", port, is_master=False)
                dist.init_process_group("fake", store=store, rank=rank, world_size=2)
                # A real backend connects its ranks here. The fake one waits for nobody.
                started.wait()
                try:
                    results.put((rank, body()))
                except sk.CheckpointError as error:
                    results.put((rank, str(error)))
                os._exit(0)

            if dist.is_initialized():
                dist.destroy_process_group()
            processes = [context.Process(target=be_rank, args=pair) for pair in bodies.items()]
            for process in processes:
                process.start()
            outcomes.append(dict(results.get() for _ in processes))
            for process in processes:
                process.join()
            # A process's start is known to a hundredth of a second.
            time.sleep(0.05)
        return outcomes

    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = server.port
    yield lambda *launches: ranks.run(1, launcher, launches)[0]
    del server


def saving(uri, value, after=0.0, **keywords):
    def body():
        time.sleep(after)
        return sk.save(uri, {"step": sk.PerRank(value)}, **{"timeout": 20, **keywords}).committed

    return body


@pytest.mark.parametrize("first", [0, 1])
def test_parts_commit_whatever_the_restart_counts_even_if_the_first_rank_has_exited(launch, tmp_path, first):
    bodies = {rank: saving(tmp_path, 7, 0.5 * (rank != first), collective=False) for rank in (0, 1)}
    assert launch(bodies) == [{first: False, 1 - first: True}]
    assert sk.read(tmp_path) == {"step": {0: 7, 1: 7}}


@pytest.mark.parametrize("lead", [0.5, 3])
def test_a_restart_does_not_raise_the_error_of_the_dead_launch(launch, tmp_path, lead):
    dead, healthy = launch(
        {0: saving(tmp_path, 1, timeout=0.5)}, {0: saving(tmp_path, 2, lead), 1: saving(tmp_path, 2)}
    )
    assert "no response from rank 1" in dead[0] and healthy == {0: True, 1: True}


def test_a_restart_does_not_complete_the_part_of_the_dead_launch(launch, tmp_path):
    def part(value, after=0.0):
        return saving(tmp_path, value, after, collective=False)

    assert launch({0: part(1)}, {1: part(2), 0: part(2, after=3)}) == [{0: False}, {1: False, 0: True}]
    assert sk.read(tmp_path) == {"step": {0: 2, 1: 2}}


def test_parts_commit_although_listings_lag(ranks, tmp_path):
    def body(rank):
        with held_store() as store:
            store.unlisted = lambda path: True
            return attempt(f"held://{tmp_path}", 1, collective=False)

    assert any(ranks.run(3, body)) and sk.read(tmp_path) == {"step": {0: 1, 1: 1, 2: 1}}


def test_of_ranks_that_all_see_every_part_one_puts_the_manifest(ranks, tmp_path):
    def body(rank):
        def line_up(operation, key):
            if operation == "done" and "-of-" in key:
                dist.barrier()
            keys.append((operation, key))

        keys = []
        with faulty(line_up):
            attempt(f"faulty://{tmp_path}", 1, collective=False)
        return keys.count(("put", "shardkeep.json"))

    assert sorted(ranks.run(3, body)) == [0, 0, 1]
    assert len(files(tmp_path)) == 4 and sk.read(tmp_path) == {"step": {0: 1, 1: 1, 2: 1}}


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("save_id", [None, "given"])
def test_the_last_rank_raises_if_no_rank_could_commit(ranks, save_id, background):
    def body(rank):
        call = sk.async_save if background else sk.save
        try:
            # Each process has a memory store of its own, so no rank sees another's part.
            uri, options = f"memory://apart/{save_id}/{background}", {"save_id": save_id}
            report = call(uri, {"n": 1}, collective=False, options=options)
            return (report.result() if background else report).committed
        except sk.BackendError as error:
            return str(error)

    outcomes = ranks.run(3, body)
    assert outcomes.count(False) == 2 and "nothing was committed" in max(outcomes, key=bool)


def test_parts_that_only_one_rank_saves_are_reported(ranks, tmp_path):
    def body(rank):
        with logged() as messages:
            if rank == 0:
                assert not attempt(tmp_path / "a/model", 1, collective=False, timeout=0.3)
                assert "every one of the group's 2 ranks must call save" in eventually(lambda: messages)[0]
            dist.barrier()
            return attempt(tmp_path / "b/model", 2, collective=False)

    assert any(ranks.run(2, body)) and sk.read(tmp_path / "b/model") == {"step": {0: 2, 1: 2}}
