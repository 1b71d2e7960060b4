"""The process executor. Starting its process takes seconds, so each test tells a longer story."""

import errno
import os
import signal
import threading
import time
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem

import shardkeep as sk
from shardkeep.backend import StoreBackend, hookimpl
from shardkeep.background import process
from shardkeep.background.saver import default_saver
from shardkeep.registry.plugins import registry
from shardkeep_backends.stores.filesystem import FileStore
from support import gated
from support.gated import eventually
from support.models import Net, assert_same, parallelize
from support.processes import background_processes, is_running

PROCESS = {"executor": "process"}


def shared_memory():
    """What this process has open or mapped in /dev/shm."""
    opened = [str(path.resolve()) for path in Path("/proc/self/fd").iterdir()]
    return [
        line for line in (*opened, *Path("/proc/self/maps").read_text().splitlines()) if "/dev/shm/#" in line
    ]


def test_one_process_serves_save_after_save_whatever_happens_to_them(gate, monkeypatch, caplog, s3):
    state = {"x": torch.randn(1000), "t": torch.randn(3, 5).t(), "none": torch.empty(0), "n": [1]}
    expected = {"x": state["x"].clone(), "t": state["t"].clone(), "none": torch.empty(0), "n": [1]}
    with gate.holding("put"):
        future = sk.async_save(gate.uri("a"), state, options=PROCESS | {"on_resize": lambda *_: None})
        writer = gate.await_arrival()
        state["x"].zero_()
        state["n"].append(2)
        assert background_processes() == [writer] and shared_memory()
    assert future.result().bytes > 4000
    assert_same(sk.read(gate.uri("a")), expected)

    with pytest.raises(sk.CheckpointExistsError):
        sk.async_save(gate.uri("a"), state, options=PROCESS).result()
    with gate.holding("put"), pytest.raises(sk.BackendError, match="no progress"):
        sk.async_save(gate.uri("hung"), state, timeout=1, options=PROCESS).result()
    with gate.failing("delete"):
        sk.async_save(gate.uri("a"), {"n": 2}, overwrite=True, options=PROCESS).result()
    assert "could not all be removed" in caplog.text

    fsspec.register_implementation("onlyhere", type("OnlyHere", (LocalFileSystem,), {}), clobber=True)
    with pytest.raises(sk.BackendError, match="exists only in the trainer's process"):
        sk.async_save(f"onlyhere://{gate.folder}/b", state, options=PROCESS).result()

    # It follows the trainer's folder and environment, and takes a larger state.
    monkeypatch.chdir(gate.folder)
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    state, uri = {"x": torch.randn(1 << 20)}, s3.uri()
    for place in ("relative", uri):
        sk.async_save(place, state, options=PROCESS).result()
        assert_same(sk.read(place), state)
    assert background_processes() == [writer]

    start = time.monotonic()
    default_saver().close()
    assert time.monotonic() - start < 2 and not is_running(writer) and not shared_memory()


def test_a_process_that_dies_or_hangs_fails_its_save_and_is_replaced(gate, monkeypatch):
    state = {"x": torch.ones(9)}
    with gate.holding("put"):
        future = sk.async_save(gate.uri("a"), state, options=PROCESS)
        os.kill(first := gate.await_arrival(), signal.SIGKILL)
        with pytest.raises(sk.CheckpointError, match=f"process {first} was ended by signal 9"):
            future.result(timeout=10)
    with gate.holding("put"):
        future = sk.async_save(gate.uri("a"), state, timeout=1, options=PROCESS)
        os.kill(second := gate.await_arrival(), signal.SIGSTOP)
        with pytest.raises(sk.CheckpointError, match=f"process {second} gave no sign of life for 1 s"):
            future.result(timeout=10)
    assert not background_processes()
    sk.async_save(gate.uri("a"), state, options=PROCESS).result()

    # At shutdown, one that hangs gets its grace, then SIGTERM, then SIGKILL.
    [third] = background_processes()
    os.kill(third, signal.SIGSTOP)
    assert process.GRACE == 5
    monkeypatch.setattr(process, "GRACE", 0.3)
    signals, kill, start = [], os.kill, time.monotonic()
    monkeypatch.setattr(os, "kill", lambda *call: signals.append((call[1], time.monotonic())) or kill(*call))
    default_saver().close()
    assert [number for number, _ in signals] == [signal.SIGTERM, signal.SIGKILL]
    assert signals[0][1] - start >= 0.3 and not is_running(third)


def test_a_process_that_does_not_start_in_time_is_ended(tmp_path):
    with pytest.raises(sk.CheckpointError, match="raise the start_timeout option"):
        sk.async_save(tmp_path, {"n": 1}, options=PROCESS | {"start_timeout": 0.05}).result()
    assert not background_processes()


def test_what_exists_only_in_this_process_is_refused_at_the_call(gate):
    class Local:
        @hookimpl
        def shardkeep_backends(self):
            return [StoreBackend(["mine"], FileStore)]

    registry().register(Local(), "local")
    for uri, options, message in [
        ("memory://a", {}, "exists only in this process"),
        (f"mine://{gate.folder}", {}, "mine backend is registered only in this process"),
        (gate.folder, {"storage_options": {"lock": threading.Lock()}}, "cannot be sent"),
    ]:
        with pytest.raises(sk.CheckpointError, match=f'{message}.*"executor": "thread"'):
            sk.async_save(uri, {"n": 1}, options=PROCESS | options)
    assert not background_processes()


def test_too_little_shared_memory_is_a_clear_error(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(sk.CheckpointError, match=r"needs 4.0 MiB of /dev/shm, which has .* free.*--shm-size"):
        sk.async_save(tmp_path, {"x": torch.ones(1 << 20)}, options=PROCESS)
    assert not shared_memory()


def test_a_group_loses_one_of_its_processes_and_goes_on(ranks, tmp_path):
    def body(rank):
        state = {"model": parallelize(Net(), "fsdp2")}
        with gated.installed(tmp_path) as gate:
            hurried = PROCESS | {"start_timeout": 0.05 if rank else 600}
            with pytest.raises(sk.CheckpointError, match="start_timeout"):
                sk.async_save(gate.uri("a"), state, options=hurried).result(timeout=30)
            assert not background_processes()

            # This format gathers, so the processes connect to each other, and must do so again later.
            sk.async_save(f"torch+{gate.uri('before.pt')}", state, options=PROCESS).result()
            [before] = background_processes()
            dist.barrier()
            if rank == 1:
                with gate.holding("put", "00001-"):
                    future = sk.async_save(gate.uri("a"), state, options=PROCESS)
                    os.kill(gate.await_arrival(), signal.SIGKILL)
            else:
                future = sk.async_save(gate.uri("a"), state, options=PROCESS)
            with pytest.raises(sk.CheckpointError, match="was ended by signal 9"):
                future.result(timeout=30)
            sk.async_save(f"torch+{gate.uri('after.pt')}", state, options=PROCESS).result()
            sk.async_save(gate.uri("parts"), state, collective=False, options=PROCESS).result()
            assert (background_processes() == [before]) == (rank == 0)
        default_saver().close()
        eventually(lambda: not background_processes())

    ranks.run(2, body)
    assert not list((tmp_path / "a").glob("**/*.safetensors"))
    for name in ("before.pt", "after.pt", "parts"):
        assert_same(dict(sk.read(tmp_path / name)["model"]), dict(Net().state_dict()))
