"""Building objects in a local directory, and uploading them."""

import os
import shutil
import uuid

import pytest

from shardkeep.backend import BackendError
from support.dict_fs import DictFileSystem


def open_files_in(folder):
    """Spool files have no name, so they are found by their descriptors."""
    links = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
    return [link for link in links if link.startswith(f"{folder}/")]


@pytest.fixture
def store(connect):
    return connect(f"memory://{uuid.uuid4().hex}")


def test_the_file_is_in_spool_dir_and_is_gone_afterwards(store, tmp_path):
    with store.put_at("a", 4, spool_dir=str(tmp_path)) as write:
        assert len(open_files_in(tmp_path)) == 1
        write(2, b"cd")
        write(0, b"ab")
    assert store.read("a", limit=4) == b"abcd"
    assert open_files_in(tmp_path) == os.listdir(tmp_path) == []


def test_the_file_is_gone_after_a_failed_upload(connect, remote, proxy, tmp_path):
    store = connect(remote.uri(), remote.at(proxy.endpoint).options)
    proxy.inject(403, times=100)
    with pytest.raises(BackendError, match="denied"), store.put_at("a", 4, spool_dir=str(tmp_path)):
        pass
    assert open_files_in(tmp_path) == os.listdir(tmp_path) == []


def test_a_disk_writes_at_offsets_itself(connect, tmp_path):
    with connect(tmp_path / "run").put_at("a", 2, spool_dir=str(tmp_path / "spool")) as write:
        write(1, b"b")
    assert (tmp_path / "run/a").read_bytes() == b"\0b"
    assert not (tmp_path / "spool").exists()


@pytest.mark.parametrize("scheme", ["file", "memory"])
def test_a_write_outside_the_object_is_refused(connect, tmp_path, scheme):
    store = connect(f"{scheme}://{tmp_path}")
    for offset in (-1, 3):
        with pytest.raises(BackendError, match="lies outside"), store.put_at("a", 4) as write:
            write(offset, b"ab")
    assert list(store.list()) == []


def test_too_little_space_is_an_error_before_the_work(connect, store, tmp_path):
    size = 2 * shutil.disk_usage(tmp_path).total
    message = rf"in {tmp_path} .*needs {size:,} bytes, and [\d,]+ are free.*spool_dir"
    with pytest.raises(BackendError, match=message), store.put_at("a", size, spool_dir=str(tmp_path)):
        pytest.fail("The work started.")
    with pytest.raises(BackendError, match=message):
        connect(store.uri, spool=True, spool_dir=tmp_path).put("a", iter(pytest.fail, None), size=size)


def test_the_space_is_reserved_against_other_writers(store, tmp_path):
    with store.put_at("a", 8 << 20, spool_dir=str(tmp_path)):
        paths = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
        (path,) = [path for path in paths if os.path.realpath(path).startswith(f"{tmp_path}/")]
        assert os.stat(path).st_blocks * 512 >= 8 << 20


def test_a_spool_dir_that_is_no_folder_is_named(store, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BackendError, match="spool_dir"), store.put_at("a", 1, spool_dir=f"{tmp_path}/file"):
        pass


def test_the_option_serves_a_remote_that_cannot_stream(connect, dict_uri, monkeypatch, tmp_path):
    def put_file(fs, local, remote, **_):
        with open(local, "rb") as file:
            fs.objects[remote] = file.read()

    def no_streams(*_, **__):
        raise NotImplementedError("whole files only")

    monkeypatch.setattr(DictFileSystem, "put_file", put_file)
    monkeypatch.setattr(DictFileSystem, "_open", no_streams)
    data = bytes(range(256)) * (1 << 14)
    with pytest.raises(BackendError, match=r"whole files only.*spool=True"):
        connect(dict_uri, memory_budget="16MiB").put("a", [data])
    connect(dict_uri, memory_budget="16MiB", spool=True, spool_dir=tmp_path).put("a", [data])
    assert list(DictFileSystem.objects.values()) == [data]
    assert open_files_in(tmp_path) == []


def test_the_upload_of_a_spooled_file_counts_as_progress(connect, store):
    beats = []
    connect(store.uri, spool=True, progress=lambda: beats.append(1)).put("a", [bytes(4 << 20)])
    assert len(beats) >= 4
