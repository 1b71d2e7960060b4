"""How often folders are synced, and file systems that cannot rename."""

import errno
import os
import stat
from collections import Counter

import pytest
import torch

import shardkeep as sk

STATE = {name: {"w": torch.ones(1000)} for name in "abcde"}


@pytest.fixture
def events(monkeypatch):
    """The paths of the folders synced, and the names that files are given, in order."""
    events, fsync = [], os.fsync

    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            events.append(("sync", os.readlink(f"/proc/self/fd/{descriptor}")))
        fsync(descriptor)

    def naming(real):
        return lambda old, new: (real(old, new), events.append(("name", new)))

    monkeypatch.setattr(os, "fsync", sync)
    monkeypatch.setattr(os, "link", naming(os.link))
    monkeypatch.setattr(os, "replace", naming(os.replace))
    return events


@pytest.mark.parametrize("format", ["native", "dcp"])
def test_each_folder_is_synced_once_between_the_data_and_the_commit(tmp_path, events, format):
    root = tmp_path / "run"
    sk.save(f"{format}+file://{root}", STATE)
    *data, commit = [index for index, (kind, _) in enumerate(events) if kind == "name"]
    folders = {str(path) for path in (tmp_path, *tmp_path.rglob("*")) if path.is_dir()}
    assert data == list(range(len(data))) and data
    assert Counter(events[len(data) : commit]) == {("sync", folder): 1 for folder in folders}
    assert events[commit + 1 :] == [("sync", str(root))]


def test_a_put_on_its_own_is_synced_when_it_returns(connect, tmp_path, events):
    connect(tmp_path / "run").put("a/b", [b"x"])
    assert events[1:] == [("sync", str(tmp_path / path)) for path in ("run/a", "run", "")]


def test_deferred_puts_are_synced_before_a_delete(connect, tmp_path, events):
    store = connect(tmp_path)
    (tmp_path / "old").touch()
    with store.deferring_sync():
        store.put("new/a", [b"x"])
        store.delete(["old"])
        assert events[1] == ("sync", str(tmp_path / "new"))


def test_a_folder_that_cannot_be_synced_fails_the_save(tmp_path, monkeypatch):
    def sync(descriptor):
        if "shardkeep-" in os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}")) and not failed:
            failed.append(descriptor)
            raise OSError(errno.EIO, "Input/output error")

    failed = []
    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(sk.BackendError, match="Input/output error"):
        sk.save(tmp_path, STATE)
    assert list(tmp_path.iterdir()) == []


def test_a_mount_without_rename_is_refused_before_any_data_is_written(tmp_path, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.ENOSYS, "Function not implemented")

    sk.save(tmp_path / "old", STATE)
    monkeypatch.setattr("shardkeep_backends.stores.filesystem._devices_that_rename", set())
    monkeypatch.setattr(os.path, "ismount", lambda path: path == str(tmp_path))
    for name in ("rename", "replace", "link"):
        monkeypatch.setattr(os, name, refuse)
    monkeypatch.setattr("shardkeep_backends.stores.filesystem.FileStore._write", pytest.fail)
    with pytest.raises(sk.BackendError, match=r"cannot rename a file.* s3://BUCKET/step-1, where"):
        sk.save(tmp_path / "step-1", STATE)
    assert os.listdir(tmp_path) == ["old"]
    assert torch.equal(sk.read(tmp_path / "old")["a"]["w"], STATE["a"]["w"])
