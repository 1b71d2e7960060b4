"""After a failure, the job still gets its checkpoints."""

import os
import shutil
import signal
import subprocess
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardkeep as sk
from shardkeep.backend import ObjectNotStoredError, StoreBackend
from shardkeep_backends.stores.filesystem import FileStore
from support.faults import faulty, plugin
from support.held import held_store
from support.logs import logged
from support.steps import fill, folders, resume, state_at


def test_a_call_that_raised_an_earlier_error_saves_when_it_is_repeated(gate):
    durable = sk.Tier(gate.uri("far"), every_steps=20)
    with sk.Checkpointer(gate.uri("run"), every_steps=10, durable=durable) as ckpt:
        with gate.failing("put", "step-10"):
            assert ckpt.save(10, state_at(10))
            ckpt._saver.drain()
        with pytest.raises(sk.BackendError, match="Step 20 was not saved"):
            ckpt.save(20, state_at(20))
        assert [ckpt.save(step, state_at(step)) for step in (20, 20, 21)] == [True, False, False]
    assert folders(gate.folder / "run") == folders(gate.folder / "far") == [20]


@pytest.mark.parametrize("failing", ["run/step-20", "far/step-20"])
def test_a_step_that_failed_in_one_root_can_be_saved_again_with_its_pin(gate, failing):
    durable = sk.Tier(gate.uri("far"), every_steps=100, keep_last=1)
    with sk.Checkpointer(gate.uri("run"), every_steps=100, keep_last=1, durable=durable) as ckpt:
        with gate.failing("put", failing), pytest.raises(sk.BackendError):
            ckpt.save(20, state_at(20), pin=True)
            ckpt.wait()
        assert ckpt.save(20, state_at(20, run=1))
        ckpt.save(100, state_at(100))
    assert [sk.read(gate.folder / name / "step-20")["run"] for name in ("run", "far")] == [1, 1]


def test_a_step_whose_commit_lost_its_reply_can_be_saved_again(tmp_path):
    replies = iter([OSError("The reply was lost.")])

    def lose_reply(operation, key):
        if (operation, key) == ("done", "shardkeep.json") and (error := next(replies, None)):
            raise error

    with faulty(lose_reply), sk.Checkpointer(f"faulty://{tmp_path}", every_steps=10) as ckpt:
        with pytest.raises(sk.BackendError, match="may have been committed"):
            ckpt.save(10, state_at(10))
            ckpt.wait()
        assert ckpt.save(10, state_at(10, run=1))
    assert resume(tmp_path) == (10, 1)


def test_a_refused_second_call_is_no_failure_to_retry(tmp_path):
    with sk.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, state_at(1))
        for _ in range(2):
            with pytest.raises(sk.CheckpointExistsError):
                ckpt.save(1, state_at(1, run=1))
    assert resume(tmp_path) == (1, 0)


def large(step):
    return {"w": torch.full((100_000,), float(step))}


def small_disk(folder, capacity):
    """The store `small://`, which refuses a put that would take `folder` past `capacity` bytes."""

    class Small(FileStore):
        def put(self, key, data, *, size=None, exclusive=False):
            if sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) + size > capacity:
                raise ObjectNotStoredError("No space left on device.")
            super().put(key, data, size=size, exclusive=exclusive)

    return plugin(StoreBackend(["small"], Small))


@pytest.mark.parametrize("spare", [200_000, 0], ids=["half a step free", "nothing free"])
@pytest.mark.parametrize(("killed_at", "next_step"), [(6, 6), (9, 6), (6, 9), (5, 5), (5, 6)])
def test_what_a_killed_save_left_goes_before_the_next_write(ranks, tmp_path, killed_at, next_step, spare):
    def killed(rank):
        def die(operation, key):
            if (operation, key) == ("put", "shardkeep.json"):
                os.kill(os.getpid(), signal.SIGKILL)

        if not (child := os.fork()):
            with faulty(die), sk.Checkpointer(f"faulty://{tmp_path}") as ckpt:
                ckpt.restore(large(0))
                ckpt.save(killed_at, large(-1))
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    with sk.Checkpointer(tmp_path) as ckpt:
        ckpt.save(5, large(5))
    assert ranks.run(1, killed) == [-signal.SIGKILL]
    used = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    with small_disk(tmp_path, used + spare), sk.Checkpointer(f"small://{tmp_path}", keep_last=1) as ckpt:
        assert ckpt.restore(large(0)) == 5
        for step in (next_step, 10):
            # A little smaller than the killed save, which leaves room for the new claim and index.
            ckpt.save(step, {"w": torch.ones(98_000)})
            ckpt.wait()
    assert folders(tmp_path) == [10]


def test_a_step_that_a_killed_job_left_unpruned_goes_before_the_next_write(tmp_path):
    with sk.Checkpointer(tmp_path) as ckpt:
        for step in (4, 5):
            ckpt.save(step, large(step))
    (tmp_path / "step-3" / f"shardkeep-{'0' * 32}").mkdir(parents=True)
    with small_disk(tmp_path, 1_000_000), sk.Checkpointer(f"small://{tmp_path}", keep_last=1) as ckpt:
        ckpt.save(ckpt.restore(large(0)) + 1, large(6))
    assert folders(tmp_path) == [6]


def test_an_unpruned_step_in_the_durable_root_goes_although_the_job_restored_from_the_other(tmp_path):
    with sk.Checkpointer(tmp_path / "near", durable=sk.Tier(tmp_path / "far", every_steps=1)) as ckpt:
        for step in (4, 5):
            ckpt.save(step, large(step))
    with small_disk(tmp_path / "far", 1_000_000):
        durable = sk.Tier(f"small://{tmp_path}/far", every_steps=1, keep_last=1)
        with sk.Checkpointer(tmp_path / "near", durable=durable) as ckpt:
            ckpt.save(ckpt.restore(large(0)) + 1, large(6))
    assert folders(tmp_path / "far") == [6]


def test_on_a_nodes_disk_what_a_killed_save_left_at_a_higher_step_goes_too(tmp_path):
    options = {"replicas": 0}
    with sk.Checkpointer(f"peer+file://{tmp_path}", options=options) as ckpt:
        for step in (5, 9):
            ckpt.save(step, large(step))
    next(tmp_path.glob("step-9/peer-*.json")).unlink()
    time.sleep(0.02)
    with (
        small_disk(tmp_path, 1_000_000),
        sk.Checkpointer(f"peer+small://{tmp_path}", keep_last=1, options=options) as ckpt,
    ):
        ckpt.save(ckpt.restore(large(0)) + 1, large(6))
    assert folders(tmp_path) == [6]


def test_what_an_earlier_release_left_goes_before_the_next_write(tmp_path):
    for step in (5, 6):
        sk.save(tmp_path / f"step-{step}", large(step))
    (tmp_path / "step-6" / "shardkeep.json").unlink()
    time.sleep(0.02)
    with small_disk(tmp_path, 1_000_000), sk.Checkpointer(f"small://{tmp_path}", keep_last=1) as ckpt:
        ckpt.save(ckpt.restore(large(0)) + 1, large(6))
    assert folders(tmp_path) == [6]


def save_twice(ckpt, step):
    """The first save finds the disk full, and the second must not."""
    with pytest.raises(sk.BackendError, match="No space"):
        ckpt.save(step, large(step))
        ckpt.wait()
    ckpt.save(step, large(step))


def test_what_a_killed_plain_save_left_goes_once_the_disk_is_full(tmp_path):
    with sk.Checkpointer(tmp_path) as ckpt:
        ckpt.save(5, large(5))
    sk.save(tmp_path / "step-6", large(6))
    (tmp_path / "step-6" / "shardkeep.json").unlink()
    time.sleep(0.02)
    with small_disk(tmp_path, 1_000_000), sk.Checkpointer(f"small://{tmp_path}", keep_last=1) as ckpt:
        ckpt.restore(large(0))
        save_twice(ckpt, 7)
    assert folders(tmp_path) == [7]


def test_a_failed_put_that_arrives_after_its_step_was_saved_again_is_deleted(tmp_path):
    with held_store() as store, store.holding("put", ".safetensors") as request:
        old = sk.Checkpointer(f"held://{tmp_path}")
        old.save(5, large(-1))
        request.await_arrival()
        with sk.Checkpointer(tmp_path) as ckpt:
            for step in (5, 6):
                ckpt.save(step, large(step))
        # The old job cannot clean up after its put, as if it had died.
        with mock.patch.object(FileStore, "delete"), pytest.raises(sk.RootTakenOverError):
            request.released.set()
            old.close()
    with small_disk(tmp_path, 1_400_000), sk.Checkpointer(f"small://{tmp_path}", keep_last=2) as ckpt:
        save_twice(ckpt, ckpt.restore(large(0)) + 1)
    assert folders(tmp_path) == [6, 7]


@pytest.mark.parametrize("hidden", ["step-3", "step-3/", ".shardkeep"])
def test_a_listing_that_lags_hides_no_step_from_a_restore(store, tmp_path, hidden):
    fill(tmp_path, [1, 2])
    fill(tmp_path, [3])
    store.unlisted = lambda path: hidden in path.removeprefix(f"held://{tmp_path}") or "step-3/s" in path
    assert resume(f"held://{tmp_path}") == (3, 0)


@pytest.mark.parametrize("damage", ["flipped", "empty", "absent"])
def test_a_damaged_index_is_only_slower(tmp_path, damage):
    fill(tmp_path, [1, 2, 3])
    [index] = (tmp_path / ".shardkeep").glob("index-*")
    index.write_bytes(index.read_bytes().replace(b'"number":2', b'"number":9') * (damage == "flipped"))
    if damage == "absent":
        index.unlink()
    assert resume(tmp_path) == (3, 0)
    fill(tmp_path, [4], keep_last=2)
    assert folders(tmp_path) == [3, 4]


def test_a_step_that_was_pinned_behind_the_index_stays(tmp_path):
    with sk.Checkpointer(tmp_path / "other") as ckpt:
        ckpt.save(1, state_at(1, run=5), pin=True)
    fill(tmp_path / "run", [1, 2, 3, 4, 5])
    sk.convert(tmp_path / "other/step-1", tmp_path / "run/step-1", overwrite=True)
    fill(tmp_path / "run", [6, 7], keep_last=1)
    assert folders(tmp_path / "run") == [1, 7]


@pytest.mark.parametrize("rules", [{"keep_last": 2000}, {"keep_every": 1, "keep_best": 5, "metric": "loss"}])
def test_bookkeeping_does_not_grow_with_the_kept_steps(store, tmp_path, rules):
    def counted(work):
        store.calls.clear()
        work()
        data = [call for call in store.calls if call[1].endswith(".safetensors")]
        return len(store.calls) - len(data)

    root = f"held://{tmp_path}"
    sk.save(tmp_path / "step-1", state_at(1))
    for step in range(2, 2000):
        shutil.copytree(tmp_path / "step-1", tmp_path / f"step-{step}", copy_function=os.link)
    fill(root, [2000], **rules)
    with sk.Checkpointer(root, **rules) as ckpt:
        assert counted(lambda: ckpt.restore(state_at(0))) <= 30
        assert counted(lambda: sk.Checkpointer(root).restore(state_at(0), 1000)) <= 30
        saves = [counted(lambda n=n: (ckpt.save(n, state_at(n)), ckpt.wait())) for n in range(2001, 2005)]
    # The first save of a job also takes the root over.
    assert saves[0] <= 60 and max(saves[1:]) <= 20
    assert len(folders(tmp_path)) == (2000 if "keep_last" in rules else 2004)


@pytest.mark.parametrize("prefix", ["", "dcp+", "peer+"])
@pytest.mark.parametrize("call", ["load", "read", "verify", "convert"])
def test_a_step_that_is_pruned_during_a_read_is_not_called_damaged(tmp_path, prefix, call):
    options = {"replicas": 0} if prefix == "peer+" else {}
    fill(f"{prefix}file://{tmp_path}/run", [1], options=options)
    pruned = []

    def prune(operation, key):
        if operation == "read" and key.endswith((".safetensors", ".distcp")) and not pruned:
            pruned.append(key)
            fill(f"{prefix}file://{tmp_path}/run", [2], keep_last=1, options=options)

    arguments = {"load": [state_at(0)], "convert": [tmp_path / "copy"]}.get(call, [])
    with faulty(prune), pytest.raises(sk.CorruptCheckpointError, match="replaced or removed") as caught:
        getattr(sk, call)(f"{prefix}faulty://{tmp_path}/run/step-1", *arguments)
    assert caught.type is sk.CheckpointChangedError


def test_a_missing_object_is_still_damage(tmp_path):
    sk.save(tmp_path, state_at(1))
    next(tmp_path.rglob("*.safetensors")).unlink()
    with pytest.raises(sk.CorruptCheckpointError) as caught:
        sk.read(tmp_path)
    assert caught.type is sk.CorruptCheckpointError


def test_every_rank_of_a_reader_follows_the_trainer_and_reports_no_damage(ranks, tmp_path):
    fill(tmp_path, [1, 2], pinned=[1])

    def body(rank):
        alone = dist.new_group([1])

        def prune(operation, key):
            if rank == 1 and key.endswith(".safetensors") and folders(tmp_path) == [1, 2]:
                fill(tmp_path, [3], keep_last=1, pinned=[1], group=alone)

        with faulty(prune), logged() as messages:
            return resume(f"faulty://{tmp_path}"), messages

    assert ranks.run(2, body) == [((3, 0), [])] * 2


@pytest.mark.parametrize("delay", [0, 0.01])
def test_two_tiers_go_on_after_one_rank_was_frozen(ranks, tmp_path, delay):
    def body(rank):
        durable, saved = sk.Tier(tmp_path / "far", every_steps=1), []
        with sk.Checkpointer(tmp_path / "near", durable=durable, timeout=1) as ckpt:
            ckpt.restore(state_at(0))
            for step in range(1, 9):
                dist.barrier()
                if (step, rank) == (2, 1):
                    pid = os.getpid()
                    script = f"sleep {delay}; kill -STOP {pid}; sleep 3; kill -CONT {pid}"
                    freezer = subprocess.Popen(["sh", "-c", script])
                try:
                    saved.append(ckpt.save(step, state_at(step)))
                except sk.CheckpointError:
                    saved.append(False)
                if (step, rank) == (2, 1):
                    freezer.wait()
        return saved[-3:]

    assert ranks.run(2, body) == [[True] * 3] * 2
    assert folders(tmp_path / "near")[-3:] == folders(tmp_path / "far")[-3:] == [6, 7, 8]


@pytest.mark.parametrize("schedule", [{}, {"every_seconds": 1e-6}])
def test_two_tiers_go_on_after_one_rank_left_a_call_out(ranks, tmp_path, schedule):
    def body(rank):
        durable = sk.Tier(tmp_path / "far", every_steps=1)
        with sk.Checkpointer(tmp_path / "near", durable=durable, timeout=1, **schedule) as ckpt:
            for step in range(1, 5):
                dist.barrier()
                if step != 2:
                    ckpt.save(step, state_at(step))
                elif rank == 0:
                    with pytest.raises(sk.CoordinationError, match="no response from rank 1"):
                        ckpt.save(step, state_at(step))

    ranks.run(2, body)
    assert folders(tmp_path / "near") == folders(tmp_path / "far") == [1, 3, 4]
