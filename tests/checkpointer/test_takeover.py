"""A job that is believed dead wakes up after another has taken over its root."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import torch.distributed as dist

import shardkeep as sk
from shardkeep.backend import StoreBackend, StoreWrapper
from shardkeep.checkpointer import root as root_module
from shardkeep.cli import main
from shardkeep.registry.target import resolve
from shardkeep_backends.formats.native.removal import stored_objects
from shardkeep_backends.stores.filesystem import FileStore
from support.faults import faulty, plugin
from support.steps import contents, corrupt, fill, folders, resume, state_at

OLD, NEW = 1, 2


def resumed(root, step=None, **keywords):
    ckpt = sk.Checkpointer(root, **keywords)
    ckpt.restore(state_at(0), step)
    return ckpt


def replacement(root, steps, back_to=None, **keywords):
    with resumed(root, back_to, **keywords) as ckpt:
        for step in steps:
            ckpt.save(step, state_at(step, NEW))


@pytest.mark.parametrize("where", ["file", "dcp", "process", "memory", "s3", "gcs"])
def test_an_older_writer_is_told_why_and_changes_nothing(request, tmp_path, where):
    root, options = (
        {"dcp": f"dcp+file://{tmp_path}", "memory": f"memory://{tmp_path}"}.get(where, tmp_path),
        {},
    )
    if where in ("s3", "gcs"):
        server = request.getfixturevalue(where)
        root, options = server.uri("run"), server.options
    rules = {"keep_last": 1, "options": options}
    old = sk.Checkpointer(
        root, keep_last=1, options={"executor": "process"} if where == "process" else options
    )
    old.save(10, state_at(10, OLD))
    old.wait()
    replacement(root, [15], **rules)
    for step in (20, 30):
        with pytest.raises(sk.RootTakenOverError, match=rf"process {os.getpid()} on .* has taken over"):
            old.save(step, state_at(step, OLD))
            old.wait()
    old.close()
    assert old.steps() == [15] and resume(root, options=options) == (15, NEW)


@pytest.mark.parametrize("exclusive", [True, False], ids=["exclusive put", "no exclusive put"])
@pytest.mark.parametrize("key", [".safetensors", "shardkeep.json"])
@pytest.mark.parametrize(("frozen_at", "next_step"), [(10, 10), (10, 12), (20, 20), (20, 15), (20, 25)])
def test_a_put_that_lands_after_the_takeover_undoes_nothing(
    store, tmp_path, frozen_at, next_step, key, exclusive
):
    root, store.exclusive = f"held://{tmp_path}", exclusive
    fill(root, [10])
    old = resumed(root, keep_last=1)
    with store.holding("put", key) as request:
        old.save(frozen_at, state_at(frozen_at, OLD))
        request.await_arrival()
        replacement(root, [next_step], keep_last=2)
    with pytest.raises(sk.RootTakenOverError):
        old.close()
    assert resume(root) == (next_step, NEW) and old.steps() == sorted({10, next_step})
    # Each step is whole for a reader that knows nothing of the root, too.
    runs = {step: sk.read(tmp_path / f"step-{step}")["run"] for step in old.steps()}
    assert runs == {10: 0, next_step: NEW}
    fill(root, [30], keep_last=1)
    assert folders(tmp_path) == [30]


def test_a_late_manifest_does_not_replace_the_only_step_before_the_successor_commits(store, tmp_path):
    root = f"held://{tmp_path}"
    fill(root, [10])
    old, new = resumed(root), resumed(root)
    with store.holding("put", "shardkeep.json") as late:
        old.save(10, state_at(10, OLD))
        late.await_arrival()
        new.restore(state_at(0))
        with store.holding("put", ".safetensors") as slow:
            new.save(11, state_at(11, NEW))
            slow.await_arrival()
            late.released.set()
            with pytest.raises(sk.CheckpointError):
                old.close()
            assert resume(root) == (10, 0)
    new.close()


def test_a_commit_that_lands_in_the_middle_of_the_takeover_is_superseded(store, tmp_path):
    root = f"held://{tmp_path}"
    fill(root, [10])
    old, new = resumed(root), sk.Checkpointer(root)
    with store.holding("put", "shardkeep.json") as commit:
        old.save(20, state_at(20, OLD))
        commit.await_arrival()
        new.restore(state_at(0))
        with store.holding("put", "index-") as after_the_listing:
            new.save(15, state_at(15, NEW))
            after_the_listing.await_arrival()
            commit.released.set()
            assert commit.landed.wait(30)
    new.close()
    with suppress(sk.RootTakenOverError):
        old.close()
    assert resume(root) == (15, NEW)


def test_a_delete_that_lands_after_the_takeover_spares_the_successors_step(store, tmp_path):
    root = f"held://{tmp_path}"
    fill(root, [10, 20])
    old = resumed(root, 10, keep_last=1)
    with store.holding("delete", "step-20/shardkeep.json") as request:
        old.save(15, state_at(15, OLD))
        request.await_arrival()
        replacement(root, [20], keep_last=1)
    old.close()
    assert resume(root) == (20, NEW) and sk.read(tmp_path / "step-20")["run"] == NEW
    fill(root, [30], keep_last=1)
    assert folders(tmp_path) == [30]


def test_a_job_that_wakes_before_its_pruning_deletes_nothing(store, tmp_path, caplog):
    root = f"held://{tmp_path}"
    old = sk.Checkpointer(root, keep_last=1)
    old.save(10, state_at(10, OLD))
    old.wait()
    with store.holding("read", "step-10/shardkeep.json") as pruning:
        old.save(20, state_at(20, OLD))
        pruning.await_arrival()
        replacement(root, [30, 40], pinned=[10], keep_last=3)
        before = contents(tmp_path)
    old.close()
    assert contents(tmp_path) == before and folders(tmp_path) == [10, 20, 30, 40]
    assert "has taken over" in caplog.text


def test_a_job_that_slept_through_a_takeover_cannot_take_the_root_back(tmp_path):
    fill(tmp_path, [10])
    old = resumed(tmp_path, keep_last=1)
    replacement(tmp_path, [20, 30])
    with pytest.raises(sk.RootTakenOverError):
        old.save(11, state_at(11, OLD))
        old.wait()
    assert folders(tmp_path) == [10, 20, 30]
    # Once it has restored the other job's work, it may go on from there.
    assert old.restore(state_at(0)) == 30 and old.save(31, state_at(31, OLD))
    old.close()
    assert resume(tmp_path) == (31, OLD)


def test_steps_that_the_old_job_saved_after_the_restore_are_superseded(tmp_path):
    with sk.Checkpointer(tmp_path) as old:
        old.save(10, state_at(10, OLD))
        old.wait()
        new = resumed(tmp_path)
        for step in (20, 30):
            old.save(step, state_at(step, OLD))
    with new:
        new.save(25, state_at(25, NEW))
        new.wait()
        assert resume(tmp_path) == (25, NEW)
        new.save(30, state_at(30, NEW))
    assert new.steps() == [10, 25, 30] and resume(tmp_path) == (30, NEW)


def test_an_old_job_that_recovers_from_a_failure_does_not_evict_its_replacement(gate):
    old = sk.Checkpointer(gate.uri("run"))
    old.save(10, state_at(10, OLD))
    old.wait()
    new = resumed(gate.uri("run"))
    with gate.failing("put", "step-20"), pytest.raises(sk.BackendError):
        old.save(20, state_at(20, OLD))
        old.wait()
    old.save(20, state_at(20, OLD))
    old.wait()
    with new:
        new.save(15, state_at(15, NEW))
    with pytest.raises(sk.RootTakenOverError), old:
        old.save(30, state_at(30, OLD))
    assert resume(gate.uri("run")) == (15, NEW)


def test_readers_take_over_nothing(tmp_path):
    with sk.Checkpointer(tmp_path, keep_last=1) as trainer:
        trainer.save(1, state_at(1))
        trainer.wait()
        before = sorted(tmp_path.rglob("*"))
        with resumed(tmp_path, every_steps=100) as reader:
            assert reader.steps() == [1] and not reader.save(2, state_at(2))
        assert main(["ls", str(tmp_path)]) == main(["prune", str(tmp_path), "--keep-last=1", "--yes"]) == 0
        assert sorted(tmp_path.rglob("*")) == before
        trainer.save(2, state_at(2))
    assert folders(tmp_path) == [2]


def test_of_jobs_that_start_at_once_one_gets_the_root(tmp_path):
    jobs = [resumed(tmp_path) for _ in range(4)]

    def saves(run):
        try:
            with jobs[run] as ckpt:
                return ckpt.save(run + 1, state_at(run + 1, run))
        except sk.RootTakenOverError:
            return False

    with ThreadPoolExecutor(4) as pool:
        [winner] = [run for run, saved in enumerate(pool.map(saves, range(4))) if saved]
    assert folders(tmp_path) == [winner + 1]


def test_a_late_commit_in_a_durable_root_that_the_successor_has_not_saved_to_does_not_count(store, tmp_path):
    durable = sk.Tier(f"held://{tmp_path}/far", every_steps=10)
    fill(tmp_path / "old node", [10], durable=durable)
    old = resumed(tmp_path / "old node", durable=durable)
    with store.holding("put", "step-20/shardkeep.json") as request:
        old.save(20, state_at(20, OLD))
        request.await_arrival()
        replacement(tmp_path / "new node", [11], durable=durable)
    with pytest.raises(sk.RootTakenOverError):
        old.close()
    assert resume(tmp_path / "new node", durable=durable) == (11, NEW)


def test_a_step_that_only_the_durable_root_shows_is_superseded_after_its_takeover(store, tmp_path):
    main, durable = tmp_path / "near", sk.Tier(f"held://{tmp_path}/far", every_steps=20)
    with sk.Checkpointer(main, durable=durable, keep_last=1) as old:
        old.save(10, state_at(10, OLD))
        old.wait()
        new = resumed(main, durable=durable)
        old.save(20, state_at(20, OLD))
        old.restore(state_at(0))
        old.save(20, state_at(20, OLD))
    with new:
        with store.holding("put", "epoch-") as takeover:
            new.save(11, state_at(11, NEW))
            takeover.await_arrival()
            new.wait()
            assert resume(main, durable=durable) == (20, OLD)
        new._tiers[1].await_takeover()
        new.save(12, state_at(12, NEW))
    assert resume(main, durable=durable) == (12, NEW)


def test_the_first_save_takes_over_the_durable_root_too(tmp_path):
    durable = sk.Tier(tmp_path / "far", every_steps=10)
    old = sk.Checkpointer(tmp_path / "old node", durable=durable)
    old.save(10, state_at(10, OLD))
    old.wait()
    replacement(tmp_path / "new node", [11], durable=durable)
    with pytest.raises(sk.RootTakenOverError, match="far"), old:
        old.save(20, state_at(20, OLD))
    assert folders(tmp_path / "far") == [10]


def test_every_rank_of_an_older_job_is_stopped_on_its_own_node(ranks, tmp_path):
    def body(rank):
        disk, options = tmp_path / str(rank), {"node": str(rank)}
        root = f"peer+file://{disk}"
        old = sk.Checkpointer(root, keep_last=1, options=options)
        old.save(10, state_at(10, OLD))
        old.wait()
        dist.barrier()
        replacement(root, [15], keep_last=1, options=options)
        with pytest.raises(sk.RootTakenOverError), old:
            old.save(20, state_at(20, OLD))
        return resume(root, options=options), folders(disk)

    assert ranks.run(2, body) == [((15, NEW), [15])] * 2


def test_a_commit_that_timed_out_and_lands_later_does_not_undo_its_retry(store, tmp_path):
    with sk.Checkpointer(f"held://{tmp_path}", keep_last=1, timeout=1) as ckpt:
        ckpt.save(10, state_at(10))
        ckpt.wait()
        ckpt.restore(state_at(0))
        with store.holding("put", "shardkeep.json"):
            ckpt.save(10, state_at(10, OLD))
            with pytest.raises(sk.BackendError, match="may have been committed"):
                ckpt.wait()
            assert ckpt.save(10, state_at(10, NEW))
            ckpt.wait()
    assert resume(tmp_path) == (10, NEW)


@pytest.mark.parametrize("prefix", ["", "dcp+"])
@pytest.mark.parametrize(
    "moment", [("list", "step-20"), ("put", "step-20/shardkeep.json")], ids=["check", "put"]
)
def test_a_save_whose_objects_were_pruned_beside_it_fails_and_spares_the_last_step(
    store, tmp_path, prefix, moment
):
    root, (verb, text) = f"{prefix}held://{tmp_path}", moment
    with sk.Checkpointer(root, keep_last=1) as ckpt:
        ckpt.save(10, state_at(10))
        ckpt.wait()
        with store.holding("put", ".distcp" if prefix else ".safetensors") as data:
            ckpt.save(20, state_at(20))
            data.await_arrival()
            with store.holding(
                verb, text.replace("shardkeep.json", ".metadata") if prefix else text
            ) as later:
                data.released.set()
                later.await_arrival()
                assert main(["prune", root, "--yes", "-o", "stale_after=0.000001"]) == 0
        with pytest.raises(sk.BackendError, match="deleted during the save"):
            ckpt.wait()
    assert resume(root) == (10, 0)
    assert not (tmp_path / "step-20" / "shardkeep.json").exists()


def test_an_overwrite_whose_objects_vanish_puts_the_old_manifest_back(store, tmp_path):
    sk.save(tmp_path, state_at(1))
    kept = set(tmp_path.iterdir())
    with store.holding("put", "shardkeep.json") as request:
        future = sk.async_save(f"held://{tmp_path}", state_at(2), overwrite=True)
        request.await_arrival()
        shutil.rmtree(*set(tmp_path.iterdir()) - kept)
    with pytest.raises(sk.BackendError, match="commit was withdrawn"):
        future.result()
    assert sk.read(tmp_path)["step"] == 1


def test_a_step_from_a_root_with_more_takeovers_can_be_saved_again(tmp_path):
    fill(tmp_path / "a", [10])
    for _ in range(3):
        replacement(tmp_path / "a", [10])
    shutil.copytree(tmp_path / "a" / "step-10", tmp_path / "b" / "step-10")
    with resumed(tmp_path / "b") as ckpt:
        ckpt.save(10, state_at(10, 7))
    assert resume(tmp_path / "b") == (10, 7)
    sk.save(tmp_path / "b" / "step-10", state_at(10, 8), overwrite=True)
    assert resume(tmp_path / "b") == (10, 8) and len(contents(tmp_path / "b")) == 2


def test_a_step_that_was_moved_away_and_back_is_not_taken_for_a_late_commit(tmp_path):
    fill(tmp_path, [10, 20])
    (tmp_path / "step-20").rename(tmp_path / "aside")
    replacement(tmp_path, [11])
    (tmp_path / "aside").rename(tmp_path / "step-20")
    fill(tmp_path, [30], keep_last=3)
    assert sk.Checkpointer(tmp_path).steps() == [11, 20, 30]


def test_a_step_that_the_first_release_pruned_is_gone_although_its_epoch_copy_stays(tmp_path):
    fill(tmp_path, [10, 20])
    replacement(tmp_path, [20])
    for path in (tmp_path / "step-20").rglob("*"):
        if path.is_file() and path.parent.name != "epochs":
            path.unlink()
    assert list((tmp_path / "step-20").rglob("epochs/*.json"))
    assert sk.Checkpointer(tmp_path).steps() == [10]
    sk.save(tmp_path / "step-20", state_at(20, 3))
    assert resume(tmp_path) == (20, 3)


def test_prune_keeps_the_last_complete_step_when_a_later_manifest_names_missing_objects(tmp_path):
    fill(tmp_path, [10, 20, 30])
    shutil.rmtree(*(tmp_path / "step-30").glob("shardkeep-*"))
    assert main(["prune", str(tmp_path), "--keep-last", "1", "--yes"]) == 0
    assert folders(tmp_path) == [20, 30] and resume(tmp_path) == (20, 0)


def test_prune_spares_a_save_in_progress_at_the_number_of_an_expired_step(store, tmp_path):
    fill(tmp_path, [10, 20])
    with resumed(f"held://{tmp_path}", 10) as ckpt, store.holding("put", "step-10/shardkeep.json") as request:
        ckpt.save(10, state_at(10, NEW))
        request.await_arrival()
        assert main(["prune", str(tmp_path), "--keep-last", "1", "--yes"]) == 0
    assert resume(tmp_path) == (10, NEW)


def test_a_rollback_supersedes_a_step_that_was_committed_after_the_index_listed_it_as_incomplete(tmp_path):
    fill(tmp_path, [10])
    late = tmp_path / "step-20" / "shardkeep.json"
    sk.save(late.parent, state_at(20))
    manifest = late.read_bytes()
    late.unlink()
    for path in late.parent.rglob("*.safetensors"):
        os.utime(path, (2**32, 2**32))  # Recent enough to be a save in progress.
    replacement(tmp_path, [11])
    late.write_bytes(manifest)
    sk.save(tmp_path / "step-30", state_at(30))
    replacement(tmp_path, [12], back_to=10)
    assert resume(tmp_path) == (12, NEW)


def test_a_damaged_manifest_that_the_listing_omits_still_protects_its_data(store, tmp_path):
    fill(tmp_path, [10])
    corrupt(tmp_path, 10, "manifest")
    store.unlisted = lambda path: path.endswith("shardkeep.json")
    with closing(resolve(f"held://{tmp_path}/step-10", None).open_store(30, lambda: None)) as lagging:
        found = stored_objects(lagging)
    assert (found.markers, len(found.data), found.leftovers) == (["shardkeep.json"], 1, [])


def test_a_new_job_spares_a_plain_save_that_began_before_it(store, tmp_path):
    fill(tmp_path, [1])
    with ThreadPoolExecutor() as pool, store.holding("put", "step-2/shardkeep.json") as request:
        saving = pool.submit(sk.save, f"held://{tmp_path}/step-2", state_at(2, OLD))
        request.await_arrival()
        replacement(tmp_path, [3])
    assert saving.result().committed and sk.read(tmp_path / "step-2")["run"] == OLD


def test_a_step_that_commits_while_restore_tries_it_is_restored(tmp_path, caplog):
    fill(tmp_path, [1, 2])
    manifest, hidden = tmp_path / "step-2" / "shardkeep.json", tmp_path / "hidden"
    manifest.rename(hidden)
    listings = []

    class Flaky(StoreWrapper):
        """Step 2 cannot be read in the first listing of the root, and commits just before the second."""

        def list(self, folder="", *, recursive=True):
            if self.where(folder).rstrip("/").endswith(".shardkeep"):
                listings.append(folder)
                if len(listings) == 2:
                    hidden.rename(manifest)
            elif folder == "step-2/" and len(listings) == 1:
                raise OSError("The request failed.")
            return self.inner.list(folder, recursive=recursive)

    with plugin(StoreBackend(["flaky"], lambda context: Flaky(FileStore(context)))):
        assert resume(f"flaky://{tmp_path}") == (2, 0)
    assert len(listings) == 2 and "later or nearer" not in caplog.text


def test_a_save_that_begins_while_its_step_is_read_is_not_taken_for_a_users_files(tmp_path, monkeypatch):
    sk.save(tmp_path / "step-1", state_at(1))
    (tmp_path / "step-1/shardkeep.json").unlink()
    [data] = (tmp_path / "step-1").iterdir()
    data.rename(tmp_path / "aside")
    read = root_module.read_step

    def read_then_write(*arguments):
        step = read(*arguments)
        (tmp_path / "aside").rename(data)
        return step

    monkeypatch.setattr(root_module, "read_step", read_then_write)
    step = root_module.Root(tmp_path, None, 20).examine([1], (), None)[1]
    assert (step.status, step.removable) == ("incomplete", True)


def test_a_restored_step_that_an_older_writer_half_pruned_is_freed_before_the_next_write(tmp_path):
    left = []

    def hook(operation, key):
        if (operation, key) == ("done", "shardkeep.json") and not left:
            left.append("the reply is lost")
            raise sk.BackendError("The reply was lost.")
        if operation == "put" and key.endswith(".safetensors") and left:
            left.append(folders(tmp_path))

    fill(tmp_path, [10])
    with faulty(hook), resumed(f"faulty://{tmp_path}", keep_last=1) as ckpt:
        with pytest.raises(sk.BackendError):
            ckpt.save(20, state_at(20))
            ckpt.wait()
        (tmp_path / "step-10/shardkeep.json").unlink()
        ckpt.save(30, state_at(30))
    assert left[1] == [20]
