"""The helpers of `shardkeep.backend`, used as a plugin would use them."""

import logging
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import shardkeep as sk
from shardkeep.backend import (
    BackendError,
    Backoff,
    Catalog,
    CheckpointError,
    CheckpointExistsError,
    CorruptCheckpointError,
    Entry,
    ObjectExistsError,
    ObjectInfo,
    ObjectNotFoundError,
    ObjectNotStoredError,
    ObjectTooShortError,
    Store,
    commit_by_put,
    decode_checked_json,
    encode_checked_json,
    missing_as_corrupt,
    read_ranges,
)

WORKERS = SimpleNamespace(slab=64, run=lambda tasks: [task() for task in tasks])


class DictStore(Store):
    uri = "dict://test"

    def __init__(self, failure=None, **objects):
        self.objects, self.failure, self.reads = objects, failure, []

    def put(self, key, data, *, size=None, exclusive=False):
        content = b"".join(data)
        if self.failure:
            raise self.failure
        if exclusive and key in self.objects:
            raise ObjectExistsError(key)
        self.objects[key] = content

    def read_into(self, key, offset, buffers):
        (buffer,) = buffers
        if key not in self.objects:
            raise ObjectNotFoundError(f"{key} does not exist.")
        if offset + len(buffer) > len(self.objects[key]):
            raise ObjectTooShortError(f"{key} is truncated.")
        self.reads.append((key, offset, len(buffer)))
        buffer[:] = self.objects[key][offset : offset + len(buffer)]

    def stat(self, key):
        return ObjectInfo(key, len(self.objects[key]), 0) if key in self.objects else None

    def list(self, folder="", *, recursive=True):
        return [self.stat(key) for key in self.objects]

    def delete(self, keys):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("store", "overwrite", "error", "might_be_committed"),
    [
        (DictStore(), False, None, True),
        (DictStore(index=b"theirs"), True, None, True),
        (DictStore(index=b"ours"), False, None, True),
        (DictStore(index=b"theirs"), False, CheckpointExistsError, False),
        (DictStore(ObjectNotStoredError("full")), False, ObjectNotStoredError, False),
        (DictStore(BackendError("timed out")), False, BackendError, True),
    ],
)
@pytest.mark.parametrize("initially", [False, True])
def test_a_commit_records_whether_it_may_have_taken_effect(
    store, overwrite, error, might_be_committed, initially
):
    store = DictStore(store.failure, **store.objects)
    writer = SimpleNamespace(might_be_committed=initially)

    def is_ours():
        return store.objects["index"] == b"ours"

    if error:
        with pytest.raises(error):
            commit_by_put(writer, store, "index", b"ours", overwrite=overwrite, is_ours=is_ours)
    else:
        commit_by_put(writer, store, "index", b"ours", overwrite=overwrite, is_ours=is_ours)
        assert is_ours()
    assert writer.might_be_committed is might_be_committed


def test_checked_json_is_what_the_native_manifest_uses(tmp_path):
    sk.save(tmp_path / "run", {"weight": torch.ones(2)})
    data = (tmp_path / "run/shardkeep.json").read_bytes()
    body = decode_checked_json(data, dict, version=1, where="manifest", format="shardkeep")
    assert encode_checked_json(body, version=1, format="shardkeep") == data


def test_checked_json_tells_damage_from_a_later_version():
    def decode(data, type=list[int], format=None):
        return decode_checked_json(data, type, version=1, where="my.json", field="items", format=format)

    data = encode_checked_json([123456], version=1, field="items")
    assert decode(data) == [123456]
    for damaged in (data.replace(b"123456]", b"123457]"), data.replace(b'"version":1', b'"version":3')):
        with pytest.raises(ValueError, match="fails its checksum"):
            decode(damaged)
    for arguments in [(data[:-5],), (data, list[str]), (data, list[int], "other")]:
        with pytest.raises(ValueError):
            decode(*arguments)
    with pytest.raises(CheckpointError, match=r"my\.json has format version 2") as raised:
        decode(encode_checked_json([1], version=2, field="items"))
    assert type(raised.value) is CheckpointError


def test_nearby_ranges_share_a_request_and_keep_their_order():
    store = DictStore(a=bytes(range(200)), b=b"xyz")
    ranges = [("a", 10, 5), ("b", 1, 2), ("a", 0, 8), ("a", 100, 60), ("a", 160, 20), ("a", 12, 1)]
    found = read_ranges(store, WORKERS, ranges, max_gap=2)
    assert found == [store.objects[key][offset : offset + size] for key, offset, size in ranges]
    assert store.reads == [("a", 0, 15), ("a", 12, 1), ("a", 100, 60), ("a", 160, 20), ("b", 1, 2)]
    assert read_ranges(store, WORKERS, []) == []


@pytest.mark.parametrize("wanted", [("gone", 0, 1), ("a", 2, 5), ("a", 0, 1 << 60)])
def test_a_range_that_is_not_there_is_corruption(wanted):
    with pytest.raises(CorruptCheckpointError, match=r"It holds bias\. The checkpoint is damaged"):
        read_ranges(DictStore(a=b"abc"), WORKERS, [wanted], names=["bias"])


def test_only_a_missing_object_becomes_corruption():
    with pytest.raises(CorruptCheckpointError, match=r"exist\. The checkpoint"), missing_as_corrupt():
        DictStore().read_range("gone", 0, 1)
    with pytest.raises(BackendError), missing_as_corrupt():
        raise BackendError("down")


def test_backoff_warns_once_and_gives_up_before_the_timeout(monkeypatch, caplog):
    now = [0.0]
    monkeypatch.setattr("shardkeep.backend.retry.time", SimpleNamespace(monotonic=lambda: now[0]))
    backoff, pauses = Backoff(60, "A request", logger=logging.getLogger("plugin")), []
    while (pause := backoff.next_pause()) is not None:
        pauses.append(pause)
        now[0] += pause + 0.001
    assert 55 < now[0] < 60 and pauses[0] <= 0.05 and 5 <= max(pauses) <= 10
    assert backoff.attempts == len(pauses) + 1
    assert [record.name for record in caplog.records] == ["plugin"]
    backoff.reset()
    assert backoff.next_pause() <= 0.05
    backoff.failing_since = now[0] - 2
    assert backoff.next_pause(timeout=1) is None


def test_a_catalog_of_one_rank_has_a_sole_holder():
    entry = Entry(("weight",), "float32", (2,))
    assert Catalog([entry]).sole_holder(entry) == 0


FORKING = """
import ctypes, mmap, os, sys
from shardkeep.backend import FileDescriptor, keep_mapping_from_forks

assert "torch" not in sys.modules
with FileDescriptor(lambda: os.open(sys.argv[1], os.O_RDWR)) as number:
    mapping = mmap.mmap(number, 0)
    keep_mapping_from_forks(mapping, ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
    if os.fork() == 0:
        os._exit(os.pread(number, 4, 0) != b"" or sys.argv[1] in open("/proc/self/maps").read())
    assert os.wait()[1] == 0
    assert os.pread(number, 4, 0) == mapping[:4] == b"data"
"""


def test_a_forked_child_gets_neither_the_file_nor_the_mapping(tmp_path):
    (tmp_path / "object").write_bytes(b"data")
    subprocess.run([sys.executable, "-c", FORKING, tmp_path / "object"], check=True)


@pytest.mark.parametrize("stored", [1, 2])
def test_checked_json_of_several_versions(stored):
    def decode(data):
        return decode_checked_json(data, list[int], version=(1, 2), where="my.json")

    data = encode_checked_json([7], version=stored)
    assert decode(data) == [7]
    for other in {0, 1, 2, 3} - {stored}:
        with pytest.raises(ValueError, match="fails its checksum"):
            decode(data.replace(b'"version":%d' % stored, b'"version":%d' % other))
    with pytest.raises(CheckpointError, match="format version 3, and this release reads up to version 2"):
        decode(encode_checked_json([7], version=3))
