"""`sk.Run`: annotating, holding and following the steps of a job that trains."""

import multiprocessing
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardkeep as sk
from shardkeep.backend import ObjectNotStoredError
from support.faults import faulty, files, flip
from support.steps import fill, folders, state_at

BEST = {"keep_last": 1, "keep_best": 1, "metric": "val"}


def save(ckpt, *steps):
    for step in steps:
        ckpt.save(step, state_at(step))
        ckpt.wait()


def numbers(run):
    return [info.step for info in run.steps()]


@pytest.fixture(params=["native", "dcp", "memory", "s3", "gcs", "azure"])
def place(request, tmp_path):
    """A root, and the options that reach it."""
    if request.param in ("native", "dcp"):
        return f"{request.param}+file://{tmp_path}", None
    if request.param == "memory":
        return f"memory://{tmp_path.name}", None
    server = request.getfixturevalue(request.param)
    return server.uri(), server.options


def test_a_running_job_keeps_what_another_process_marks(place):
    root, options = place
    run = sk.Run(root, options=options)
    with sk.Checkpointer(root, **BEST, options=options) as ckpt:
        for step, loss in [(1, 0.9), (2, 0.2), (3, 0.5)]:
            save(ckpt, step)
            run.annotate(step, {"val": loss})
        save(ckpt, 4)
        assert run.annotate(4, pin=True) == sk.StepInfo(step=4, uri=f"{root}/step-4", metrics={}, pinned=True)
        save(ckpt, 5)
        with run.hold(5) as held:
            save(ckpt, 6, 7)
            assert sk.read(held.uri, options=options)["step"] == 5
        save(ckpt, 8)
    assert numbers(run) == [2, 4, 8]
    assert sk.read(f"{root}/min:val", options=options)["step"] == 2
    fill(root, [9], **BEST, options=options)
    assert numbers(run) == [2, 4, 9]


def test_marks_go_with_their_step(tmp_path):
    fill(tmp_path / "run", [1, 2, 3])
    run = sk.Run(tmp_path / "run")
    for step in (1, 2, 3):
        run.annotate(step, {"val": step}, pin=step == 1)
    shutil.copytree(tmp_path / "run/step-1", tmp_path / "copied/step-1")
    sk.convert(tmp_path / "run/step-1", tmp_path / "converted/step-1")
    for name in ("copied", "converted"):
        [info] = sk.Run(tmp_path / name).steps()
        assert (info.metrics, info.pinned) == ({"val": 1.0}, True)
    sk.delete(tmp_path / "run/step-2")
    fill(tmp_path / "run", [4], keep_last=1)
    assert folders(tmp_path / "run") == [1, 4]


@pytest.mark.parametrize("prefix", ["", "dcp+", "zstd+"])
def test_a_half_written_mark_goes_with_its_step(tmp_path, prefix):
    root = f"{prefix}file://{tmp_path}"
    fill(root, [1])
    sk.Run(root).annotate(1, {"val": 1})
    [mark] = (tmp_path / "step-1").glob(".mark-*")
    mark.rename(mark.with_name(f".{mark.name}.0123456789abcdef.tmp"))
    fill(root, [2], keep_last=1)
    assert not (tmp_path / "step-1").exists()


def test_a_step_that_is_saved_again_keeps_its_marks_only_if_it_was_restored(tmp_path):
    fill(tmp_path, [1, 2])
    for step in (1, 2):
        sk.Run(tmp_path).annotate(step, {"val": step})
    with sk.Checkpointer(tmp_path) as ckpt:
        ckpt.restore(state_at(0), 1)
        save(ckpt, 1, 2)
    assert [info.metrics for info in sk.Run(tmp_path).steps()] == [{"val": 1.0}, {}]
    fill(tmp_path, [3, 4], keep_last=1)
    assert folders(tmp_path) == [4]


def test_a_metric_keeps_its_first_value(tmp_path, caplog):
    with sk.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, state_at(1), {"loss": 3})
    run = sk.Run(tmp_path)
    run.annotate(1, {"val": 2, "odd": float("nan")})
    assert not caplog.text
    assert run.annotate(1, {"val": 1, "loss": 3}).metrics == {"loss": 3, "val": 2, "odd": None}
    assert "keeps val=2.0" in caplog.text and "loss" not in caplog.messages[0].rpartition("/")[2]


def test_annotations_from_many_threads_are_all_kept(tmp_path):
    fill(tmp_path, [1])
    with ThreadPoolExecutor(6) as pool:
        [*pool.map(lambda n: sk.Run(tmp_path).annotate(1, {f"task{n}": n}), range(12))]
    assert sk.Run(tmp_path).steps()[0].metrics == {f"task{n}": n for n in range(12)}


def test_a_pin_is_refused_once_a_prune_has_begun(store, tmp_path):
    root = f"held://{tmp_path}"
    with sk.Checkpointer(root, keep_last=1) as ckpt:
        save(ckpt, 1)
        with store.holding("delete", "step-1/shardkeep.json") as request:
            ckpt.save(2, state_at(2))
            request.await_arrival()
            with pytest.raises(sk.CheckpointNotFoundError, match="A prune has begun"):
                sk.Run(root).annotate(1, pin=True)
    assert folders(tmp_path) == [2]


def test_a_pin_just_before_the_prune_wins(store, tmp_path):
    root = f"held://{tmp_path}"
    store.unlisted = lambda path: ".mark-" in path
    with sk.Checkpointer(root, keep_last=1) as ckpt:
        save(ckpt, 1)
        with store.holding("put", "step-1/.mark-") as request:
            ckpt.save(2, state_at(2))
            request.await_arrival()
            sk.Run(root).annotate(1, pin=True)
    assert folders(tmp_path) == [1, 2]


def test_a_pin_that_arrives_after_the_prune_fails_and_is_cleared(store, tmp_path):
    root = f"held://{tmp_path}"
    with sk.Checkpointer(root, keep_last=1) as ckpt, ThreadPoolExecutor() as pool:
        save(ckpt, 1)
        with store.holding("put", "step-1/.mark-") as request:
            pinning = pool.submit(sk.Run(root).annotate, 1, pin=True)
            request.await_arrival()
            save(ckpt, 2)
        assert isinstance(pinning.exception(), sk.CheckpointNotFoundError)
        save(ckpt, 3)
    assert folders(tmp_path) == [3]


def test_a_damaged_mark_counts_as_a_pin(tmp_path, caplog):
    fill(tmp_path, [1])
    for name in ("a", "b"):
        sk.Run(tmp_path).annotate(1, {name: 1})
    flip(max(tmp_path.glob("step-1/.mark-*")), -5)
    fill(tmp_path, [2], keep_last=1)
    first, _ = sk.Run(tmp_path).steps()
    assert first.pinned and first.metrics == {"a": 1} and "is damaged" in caplog.text


def test_a_prune_needs_no_free_space(tmp_path):
    def full(operation, key):
        if operation == "put" and ".mark-" in key:
            raise ObjectNotStoredError("No space left.")

    fill(tmp_path, [1, 2])
    sk.Run(tmp_path).annotate(1, pin=True)
    with faulty(full):
        fill(f"faulty://{tmp_path}", [3], keep_last=1)
    assert folders(tmp_path) == [1, 3]


def hold_forever(root, ready):
    with sk.Run(root).hold(1, lease=1.5):
        ready.set()
        time.sleep(60)


def test_a_hold_is_renewed_and_ends_with_its_process(tmp_path):
    context = multiprocessing.get_context("fork")
    fill(tmp_path, [1])
    reader = context.Process(target=hold_forever, args=(tmp_path, ready := context.Event()))
    reader.start()
    assert ready.wait(30)
    with sk.Checkpointer(tmp_path, keep_last=1) as ckpt:
        time.sleep(2)
        save(ckpt, 2)
        assert folders(tmp_path) == [1, 2]
        os.kill(reader.pid, signal.SIGKILL)
        reader.join()
        time.sleep(1.6)
        save(ckpt, 3)
    assert folders(tmp_path) == [3]


def test_follow_yields_each_step_once_and_holds_it(tmp_path):
    seen = []
    with sk.Checkpointer(tmp_path, keep_last=1) as ckpt:
        save(ckpt, 1)
        for info in sk.Run(tmp_path).follow(poll=0.01, idle=0.05):
            if info.step < 3:
                save(ckpt, info.step + 1)
            seen.append(sk.read(info.uri)["step"])
        save(ckpt, 4)
    assert seen == [1, 2, 3] and folders(tmp_path) == [4]


def test_follow_waits_for_a_job_to_start(tmp_path):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(next, sk.Run(tmp_path / "run").follow(poll=0.01, idle=30, hold=False))
        fill(tmp_path / "run", [5])
    assert first.result().step == 5 and not any(".mark" in name for name in files(tmp_path))


def test_follow_goes_on_through_a_prune_and_a_rollback(tmp_path, caplog):
    fill(tmp_path, [1, 2, 3, 4, 5])
    steps = sk.Run(tmp_path).follow(after=2, poll=0.01, idle=0.05)
    assert next(steps).step == 3
    sk.delete(tmp_path / "step-4")
    assert next(steps).step == 5 and "Step 4 was pruned" in caplog.text
    with sk.Checkpointer(tmp_path) as ckpt:
        ckpt.restore(state_at(0), 1)
        save(ckpt, 2)
    assert [info.step for info in steps] == [2]


def test_refusals(tmp_path):
    fill(tmp_path, [1])
    sk.save(f"hf+file://{tmp_path}/step-2", {"w": state_at(2)["w"]})
    run = sk.Run(tmp_path)
    with pytest.raises(sk.CheckpointNotFoundError, match="no step 7"):
        run.annotate(7, pin=True)
    with pytest.raises(sk.CheckpointError, match="hf format"):
        run.annotate(2, pin=True)
    with pytest.raises(sk.CheckpointError, match="single numbers"):
        run.annotate(1, {"val": "low"})
    with pytest.raises(sk.CheckpointError, match="lease must be"), run.hold(1, lease=0):
        pass
    with pytest.raises(sk.CheckpointError, match="durable tier"):
        sk.Run(f"peer+file://{tmp_path}")
