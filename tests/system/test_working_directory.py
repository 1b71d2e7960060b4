"""With the working directory deleted, absolute paths work, and relative ones say why they don't."""

import os
import subprocess
import sys

import pytest
import torch

import shardkeep as sk
from shardkeep.backend import Defaults, register_plugin
from shardkeep_backends.stores.object_store.failures import RequestFailure
from shardkeep_backends.stores.object_store.parts import BLOCK, BlockPool, cut
from support import gated

GONE = "relative, and the working directory has been deleted"
PROCESS = {"executor": "process"}
STATE = {"w": torch.arange(4.0)}


@pytest.fixture
def doomed(tmp_path, monkeypatch):
    (folder := tmp_path / "doomed").mkdir()
    monkeypatch.chdir(folder)
    return folder


def stored(uri, **keywords):
    return sk.read(uri, **keywords)["w"].tolist()


@pytest.mark.parametrize("scheme", ["file", "torch+file", "dcp+file", "hf+file", "local", "sqlite"])
def test_stores_of_local_paths(tmp_path, doomed, scheme):
    if scheme == "sqlite":
        pytest.importorskip("shardkeep_sqlite")
    doomed.rmdir()
    sk.save(uri := f"{scheme}://{tmp_path}/run.db/a", STATE)
    assert stored(uri) == [0, 1, 2, 3]
    for call in (lambda uri: sk.save(uri, STATE), sk.read, lambda uri: sk.Checkpointer(uri).restore(STATE)):
        with pytest.raises(sk.BackendError, match=GONE):
            call(f"{scheme}://run.db/a")


def test_defaults_for_a_folder(tmp_path, doomed):
    doomed.rmdir()
    with register_plugin(Defaults(str(tmp_path), {"dtype": "float16"})):
        sk.save(tmp_path / "a", STATE)
        with pytest.raises(sk.BackendError, match=GONE):
            sk.save("a", STATE)
    assert sk.read(tmp_path / "a")["w"].dtype == torch.float16


def test_spooling(tmp_path, doomed):
    doomed.rmdir()
    sk.save(tmp_path / "a", STATE, options={"spool": True})
    assert stored(tmp_path / "a") == [0, 1, 2, 3]
    with pytest.raises(sk.BackendError, match=GONE):
        sk.save(tmp_path / "b", STATE, options={"spool": True, "spool_dir": "spool"})
    with pytest.raises(RequestFailure, match=GONE):
        next(cut([b"x"], None, lambda _: 3 * BLOCK, BlockPool(BLOCK), "spool", lambda: None))


def test_a_background_process_that_starts_afterwards(tmp_path, s3, doomed, monkeypatch):
    monkeypatch.setattr(sys, "path", ["", "lib", *sys.path])
    doomed.rmdir()
    for format in ("native", "dcp", "hf", "torch"):
        sk.async_save(f"{format}+file://{tmp_path}/{format}", STATE, options=PROCESS).result()
        assert stored(tmp_path / format) == [0, 1, 2, 3]
    sk.async_save(uri := s3.uri(), STATE, options=PROCESS | s3.options).result()
    assert stored(uri, options=s3.options) == [0, 1, 2, 3]
    with pytest.raises(sk.BackendError, match=GONE):
        sk.async_save(tmp_path / "b", STATE, options=PROCESS | {"spool": True, "spool_dir": "s"}).result()


def test_a_deletion_while_saves_are_queued(tmp_path, doomed):
    options = PROCESS | {"max_in_flight": 3}
    with gated.installed(tmp_path) as gate:
        with gate.holding("put"):
            first = sk.async_save(gate.uri("a"), STATE, options=options)
            gate.await_arrival()
            absolute, relative = (sk.async_save(uri, STATE, options=options) for uri in (tmp_path / "b", "c"))
            doomed.rmdir()
        first.result(), absolute.result()
        assert GONE in str(relative.exception()) and "executor" not in str(relative.exception())
    assert stored(tmp_path / "a") == stored(tmp_path / "b") == [0, 1, 2, 3]


def test_the_command(tmp_path, doomed):
    sk.save(tmp_path / "a", STATE)
    doomed.rmdir()

    def convert(destination):
        command = [sys.executable, "-m", "shardkeep", "convert", tmp_path / "a", destination]
        path = os.pathsep.join(filter(os.path.isabs, sys.path))
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path})

    result = convert(f"dcp+file://{tmp_path}/b")
    assert result.returncode == 0, result.stdout + result.stderr
    assert stored(tmp_path / "b") == [0, 1, 2, 3]
    result = convert("c")
    assert result.returncode != 0 and GONE in result.stderr
