"""`async_save` in one process, with the thread executor."""

import copy
import errno
import gc
import os
import threading
import time
import traceback
import weakref
from concurrent.futures import Future, wait
from pathlib import Path

import pytest
import torch

import shardkeep as sk
from shardkeep.background.saver import default_saver
from support import gated
from support.models import Net, adamw, assert_same, train


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_nothing_that_changes_after_the_call_reaches_the_checkpoint(gate):
    base = torch.arange(24.0).reshape(4, 6)
    state = {
        "tied": [base, base],
        "view": base.t()[1:],
        "odd": [torch.tensor(True), torch.empty(0, 3), torch.ones(3).to(torch.float8_e4m3fn)],
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "values": {"seen": [1, 2], "buffer": bytearray(b"ab")},
    }
    expected = copy.deepcopy(state)
    own = torch.ones(2)
    with gate.holding("put"):
        future = sk.async_save(gate.uri("a"), state | {"own": sk.PerRank(own)})
        assert isinstance(future, Future) and not future.cancel()
        gate.await_arrival()
        for tensor in (base, state["odd"][0], state["odd"][2], state["conjugate"], own):
            tensor.zero_()
        state["values"]["seen"].append(3)
        state["values"]["buffer"][0] = 0
        assert not future.done()
    report = future.result()
    assert_same(sk.read(gate.uri("a")), expected | {"own": {0: torch.ones(2)}})
    assert report.bytes > 0 and {"plan", "stage", "write", "commit", "total"} <= report.seconds.keys()


@pytest.mark.parametrize("prefix", ["", "torch+file://"])
def test_training_goes_on_during_the_save(tmp_path, prefix):
    model = Net()
    optimizer = adamw(model)
    train(model, optimizer, 1)
    future = sk.async_save(f"{prefix}{tmp_path}/a", {"model": model, "optim": optimizer})
    expected = train(model, optimizer, 3, start=1)
    future.result()
    other = Net(seed=1)
    resumed = adamw(other)
    sk.load(tmp_path / "a", {"model": other, "optim": resumed})
    assert train(other, resumed, 3, start=1) == expected


def test_a_pending_save_keeps_no_live_tensor_alive(gate):
    tensor = torch.ones(1000)
    reference = weakref.ref(tensor)
    with gate.holding("put"):
        future = sk.async_save(gate.uri("a"), {"x": tensor})
        del tensor
        gc.collect()
        assert reference() is None
    future.result()


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_the_error_of_a_failed_save_keeps_no_snapshot_alive(gate, executor):
    size = 64 << 20
    state = {"x": torch.ones(size, dtype=torch.uint8)}
    gc.disable()
    try:
        with gate.failing("put"):
            error = sk.async_save(gate.uri("a"), state, options={"executor": executor}).exception()
        before = resident()
        default_saver().close()
        assert before - resident() > 0.9 * size
    finally:
        gc.enable()
    assert isinstance(error, sk.BackendError) and "The gate refuses" in str(error)


def test_the_error_of_a_failed_save_still_tells_where_its_cause_arose(gate, monkeypatch):
    def broken_put(*arguments, **keywords):
        raise OSError(errno.EIO, "bad sector")

    monkeypatch.setattr(gated.GatedStore, "put", broken_put)
    error = sk.async_save(gate.uri("a"), {"n": 1}).exception()
    assert error.__cause__.errno == errno.EIO
    assert "in broken_put" in "".join(traceback.format_exception(error))


def test_the_dtype_option_converts_into_the_snapshot(tmp_path):
    x = torch.randn(5)
    assert sk.async_save(tmp_path, {"x": x}, options={"dtype": torch.bfloat16}).result().cast == ("x",)
    assert_same(sk.read(tmp_path)["x"], x.bfloat16())


def test_buffers_serve_states_of_other_shapes_and_modes(tmp_path):
    for n, size in enumerate([10, 100_000, 3, 0, 100_000]):
        with torch.inference_mode(n % 2 == 0):
            state = {"x": torch.randn(size), "y": torch.randn(3, dtype=torch.float64)}
            sk.async_save(tmp_path / str(n), state).result()
        assert_same(sk.read(tmp_path / str(n)), state)


def test_the_snapshot_is_outside_the_memory_budget(tmp_path):
    state = {"x": torch.randn(5 << 20)}
    sk.async_save(tmp_path, state, options={"memory_budget": "16MiB"}).result()
    assert_same(sk.read(tmp_path), state)


@pytest.mark.parametrize(("threads", "objects"), [(None, 1), (2, 2)])
def test_a_core_is_left_to_training_unless_threads_is_set(tmp_path, monkeypatch, threads, objects):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    state = {name: torch.zeros(8 << 20) for name in "ab"}
    sk.async_save(tmp_path, state, options={"threads": threads}).result()
    # There is an object for each thread.
    assert len(list(tmp_path.rglob("*.safetensors"))) == objects


def test_the_store_is_opened_once_and_the_caller_never_waits_for_it(gate):
    with gate.holding("list"):
        future = sk.async_save(gate.uri("a"), {"x": torch.ones(2)})
    future.result()
    assert len(gated.opened) == 1


def test_a_relative_path_means_the_folder_at_the_call(gate, monkeypatch):
    options = {"max_in_flight": 2}
    monkeypatch.chdir(gate.folder)
    with gate.holding("put"):
        sk.async_save(gate.uri("first"), {"n": 1}, options=options)
        future = sk.async_save("second", {"n": 2}, options=options)
        monkeypatch.chdir("/")
    future.result()
    assert sk.read(gate.folder / "second") == {"n": 2}


def test_saves_commit_in_order_and_a_queued_one_does_not_time_out(gate):
    options = {"max_in_flight": 3}
    with gate.holding("put", "slow"):
        futures = [sk.async_save(gate.uri("slow"), {"x": torch.zeros(9)}, options=options)]
        for n in (1, 2):
            state = {"x": torch.full((9,), n)}
            futures.append(
                sk.async_save(gate.uri("same"), state, overwrite=True, timeout=0.5, options=options)
            )
        assert not wait(futures, timeout=0.8).done
    futures[-1].result()
    assert all(future.done() and not future.exception() for future in futures)
    assert sk.read(gate.uri("slow"))["x"][0] == 0 and sk.read(gate.uri("same"))["x"][0] == 2


@pytest.mark.parametrize("limit", [None, 2])
def test_a_call_waits_while_too_many_are_in_flight(gate, limit):
    options = {"max_in_flight": limit}
    with gate.holding("put"):
        for n in range(limit or 1):
            sk.async_save(gate.uri(n), {"n": n}, options=options)
        caller = threading.Thread(target=lambda: sk.async_save(gate.uri("last"), {"n": -1}, options=options))
        caller.start()
        caller.join(0.3)
        assert caller.is_alive()
    caller.join()


def test_a_blocking_save_is_not_overtaken_by_an_earlier_one(gate):
    with gate.holding("put", "slow"):
        options = {"max_in_flight": 2}
        sk.async_save(gate.uri("slow"), {"n": 0}, options=options)
        early = sk.async_save(gate.uri("a"), {"n": 1}, overwrite=True, options=options)
        caller = threading.Thread(target=lambda: sk.save(gate.uri("a"), {"n": 2}, overwrite=True))
        caller.start()
        caller.join(0.3)
    caller.join()
    early.result()
    assert sk.read(gate.uri("a")) == {"n": 2}


def test_a_callback_may_save_again(tmp_path, gate):
    done = threading.Event()

    def again(_):
        sk.async_save(tmp_path / "b", {"n": 2}).result()
        sk.save(tmp_path / "c", {"n": 3})
        done.set()

    with gate.holding("put"):
        sk.async_save(gate.uri("a"), {"n": 1}).add_done_callback(again)
    assert done.wait(30)


def test_memory_threads_and_files_are_flat_over_200_saves():
    def usage():
        return resident(), threading.active_count(), len(os.listdir("/proc/self/fd"))

    state = {f"w{n}": torch.randn(1 << 16) for n in range(8)}
    futures = []
    gc.disable()
    try:
        for n in range(220):
            futures.append(sk.async_save("memory://flat", state, overwrite=True))
            if n == 19:
                futures[-1].result()
                before = usage()
        futures[-1].result()
        after = usage()
    finally:
        gc.enable()
    # One leaked snapshot for each save would be 400 MiB.
    assert after[0] - before[0] < 40 << 20
    assert after[1] <= before[1] + 1 and after[2] <= before[2]


def test_bad_arguments_and_unsavable_state_raise_at_the_call(tmp_path):
    with pytest.raises(sk.CheckpointError, match="Cannot save x: it is on the meta device"):
        sk.async_save(tmp_path, {"x": torch.empty(2, device="meta")})
    with pytest.raises(sk.CheckpointError, match='\'executor\' must be "thread" or "process"'):
        sk.async_save(tmp_path, {}, options={"executor": "fork"})
    assert sk.async_save(tmp_path, {"n": 1}).result().committed


def test_an_error_that_was_collected_is_not_raised_again(tmp_path):
    sk.save(tmp_path / "a", {"n": 1})
    with pytest.raises(sk.CheckpointExistsError):
        sk.async_save(tmp_path / "a", {"n": 2}).result()
    assert isinstance(sk.async_save(tmp_path / "a", {"n": 2}).exception(), sk.CheckpointExistsError)
    sk.async_save(tmp_path / "b", {"n": 3}).result()
    assert sk.read(tmp_path / "a") == {"n": 1}


def test_an_error_that_nobody_collected_is_raised_once_by_the_next_call(gate):
    with gate.failing("put", "bad"):
        with gate.holding("put"):
            failing = sk.async_save(gate.uri("bad"), {"x": torch.ones(2)})
            with pytest.raises(TimeoutError):
                failing.result(timeout=0.01)
        with pytest.raises(sk.BackendError, match=r"(?s)save to \S+/bad failed: The gate.*was not started"):
            sk.async_save(gate.uri("good"), {"n": 1})
    assert not (gate.folder / "good").exists() and not (gate.folder / "bad").exists()
    sk.async_save(gate.uri("good"), {"n": 1}).result()


def test_a_store_that_hangs_fails_the_future_and_never_commits(gate):
    with gate.holding("put", "a"):
        start = time.monotonic()
        with pytest.raises(sk.BackendError, match="no progress"):
            sk.async_save(gate.uri("a"), {"x": torch.ones(2)}, timeout=0.3).result()
        assert time.monotonic() - start < 5
    sk.async_save(gate.uri("b"), {"x": torch.zeros(2)}).result()
    with pytest.raises(sk.CheckpointNotFoundError):
        sk.read(gate.uri("a"))


def test_on_object_stores(remote):
    state, uri = {"x": torch.randn(1000), "n": 3}, remote.uri()
    sk.async_save(uri, state, options=remote.options).result()
    assert_same(sk.read(uri, options=remote.options), state)
