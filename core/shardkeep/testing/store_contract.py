"""The conformance suite for store plugins."""

import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import pytest

from shardkeep.backend import (
    CorruptCheckpointError,
    ObjectExistsError,
    ObjectNotFoundError,
    ObjectTooShortError,
    Store,
)
from shardkeep.registry.target import resolve

_MIB = 1 << 20
_SMALLEST_BUDGET = 16 * _MIB
_LARGE = 11 * _MIB + 17
"""A size above two of S3's smallest parts, and above what a store may buffer at the smallest budget."""

OpenStore = Callable[..., Store]


def _noise(size: int) -> bytes:
    return random.Random(size).randbytes(size)


def _recycled(data: bytes, step: int) -> Iterator[memoryview]:
    """Yield `data` through one reused buffer, to catch a store that keeps a reference to a piece."""
    buffer = memoryview(bytearray(step))
    for start in range(0, len(data), step):
        piece = data[start : start + step]
        buffer[: len(piece)] = piece
        yield buffer[: len(piece)]
    buffer[:] = bytes(step)


def _content(store: Store, key: str) -> bytes:
    return bytes(store.read(key, limit=2 * _LARGE))


def _keys(store: Store, folder: str = "", *, recursive: bool = True) -> list[str]:
    return sorted(info.key for info in store.list(folder, recursive=recursive))


class StoreContract:
    """Subclass it as `Test...`, and define the fixture `store_uri`: a new, empty location for each test.

    class TestMyStore(StoreContract):
        @pytest.fixture
        def store_uri(self, tmp_path):
            return f"mine://{tmp_path}/run"
    """

    atomic_create: bool = True
    """Set it to False for a store that documents that racing exclusive puts may both succeed."""
    many: int = 1050
    """A number of objects that does not fit on one page of a listing."""

    @pytest.fixture
    def store_options(self) -> Mapping[str, Any]:
        """Override this if the store needs options."""
        return {}

    @pytest.fixture
    def open_store(self, store_uri: str, store_options: Mapping[str, Any]) -> Iterator[OpenStore]:
        """Opens the store on a path below `store_uri`, the way a save or a load does."""
        with ExitStack() as stack:

            def open_store(path: str = "", **options: Any) -> Store:
                uri = f"{store_uri}/{path}" if path else store_uri
                target = resolve(uri, {"memory_budget": _SMALLEST_BUDGET, **store_options, **options})
                return stack.enter_context(closing(target.open_store(60)))

            yield open_store

    @pytest.fixture
    def store(self, open_store: OpenStore) -> Store:
        return open_store()

    def test_a_new_location_is_empty(self, store: Store) -> None:
        assert _keys(store) == _keys(store, recursive=False) == _keys(store, "absent/") == []
        assert store.stat("") is None
        assert store.stat("absent") is None
        with pytest.raises(ObjectNotFoundError):
            store.read("absent", limit=10)
        with pytest.raises(ObjectNotFoundError):
            store.read_range("absent/too", 0, 1)

    def test_small_objects_come_back_exactly(self, store: Store) -> None:
        for number, data in enumerate([b"", b"\0", b"a\r", b"\r\n", b"\n--\r\n\x1a", _noise(70_000)]):
            store.put(f"folder/{number}", [b"", bytearray(data[:1]), memoryview(data[1:])], size=len(data))
            assert _content(store, f"folder/{number}") == data

    @pytest.mark.parametrize("known_size", [True, False])
    def test_a_large_stream_may_reuse_its_buffer(self, store: Store, known_size: bool) -> None:
        data = _noise(_LARGE)
        store.put("large", _recycled(data, _MIB + 3), size=len(data) if known_size else None)
        assert store.read_range("large", 0, len(data)) == data
        assert [(info.key, info.size) for info in store.list()] == [("large", len(data))]

    def test_a_range_is_scattered_over_the_buffers(self, store: Store) -> None:
        data = _noise(600_000)
        store.put("a", [data])
        buffers = [bytearray(size) for size in (1, 0, 300_000, 7, 0, 200_000, *[3] * 2000)]
        store.read_into("a", 11, [memoryview(buffer) for buffer in buffers])
        assert b"".join(buffers) == data[11 : 11 + sum(map(len, buffers))]
        assert store.read_range("a", len(data) - 1, 1) == data[-1:]
        assert store.read_range("a", len(data), 0) == b""

    def test_a_range_past_the_end_is_an_error(self, store: Store) -> None:
        store.put("ten", [b"0123456789"])
        store.put("empty", [])
        for key, offset, length in [
            ("ten", 0, 11),
            ("ten", 9, 2),
            ("ten", 10, 1),
            ("ten", 99, 5),
            ("empty", 0, 1),
        ]:
            with pytest.raises(ObjectTooShortError):
                store.read_range(key, offset, length)

    def test_a_whole_read_keeps_to_its_limit(self, store: Store) -> None:
        store.put("ten", [b"0123456789"])
        assert store.read("ten", limit=10) == b"0123456789"
        with pytest.raises(CorruptCheckpointError):
            store.read("ten", limit=9)

    def test_a_put_replaces_the_whole_object(self, store: Store) -> None:
        for data in (b"a long one", b"short", b""):
            store.put("a", [data])
            assert _content(store, "a") == data

    @pytest.mark.parametrize("size", [10, _LARGE])
    def test_a_failed_stream_stores_nothing(self, store: Store, size: int) -> None:
        # A store might mistake this type for its own network failure, and wrongly retry or translate it.
        error = ConnectionResetError("from the stream")

        def failing() -> Iterator[memoryview]:
            yield from _recycled(bytes(size), _MIB)
            raise error

        store.put("old", [b"kept"])
        for key in ("old", "new"):
            with pytest.raises(ConnectionResetError) as raised:
                store.put(key, failing(), size=size)
            assert raised.value is error
        assert _keys(store) == ["old"]
        assert _content(store, "old") == b"kept"

    def test_an_object_is_not_seen_while_it_is_written(self, open_store: OpenStore) -> None:
        other = open_store()

        def watched() -> Iterator[memoryview]:
            yield from _recycled(bytes(_LARGE), _MIB)
            assert other.stat("a") is None

        open_store().put("a", watched())
        assert other.stat("a") is not None

    @pytest.mark.parametrize("size", [0, 5, _LARGE])
    def test_an_exclusive_put_leaves_a_taken_key_alone(self, store: Store, size: int) -> None:
        store.put("a", [b"first"], exclusive=True)
        with pytest.raises(ObjectExistsError):
            store.put("a", _recycled(bytes(size), _MIB), size=size, exclusive=True)
        assert _content(store, "a") == b"first"
        assert _keys(store) == ["a"]

    def test_of_racing_exclusive_puts_exactly_one_wins(self, open_store: OpenStore) -> None:
        stores = [open_store() for _ in range(6)]
        together = threading.Barrier(len(stores), timeout=60)

        def race(key: str, number: int) -> bool:
            together.wait()
            try:
                stores[number].put(key, [b"%d" % number], exclusive=True)
            except ObjectExistsError:
                return False
            return True

        with ThreadPoolExecutor(len(stores)) as pool:
            for key in "abc":
                won = list(pool.map(race, key * len(stores), range(len(stores))))
                assert sum(won) == 1 or not self.atomic_create
                assert won[int(_content(stores[0], key))]

    def test_listings_show_objects_and_folders(self, store: Store) -> None:
        for key in ("top", "a/one", "a/b/two", "ab/three"):
            store.put(key, [key.encode()])
        assert _keys(store) == ["a/b/two", "a/one", "ab/three", "top"]
        assert _keys(store, recursive=False) == ["a/", "ab/", "top"]
        assert _keys(store, "a/") == ["a/b/two", "a/one"]
        assert _keys(store, "a/", recursive=False) == ["a/b/", "a/one"]
        assert store.stat("a") is None
        for listed in store.list():
            for info in (listed, store.stat(listed.key)):
                assert info is not None
                assert (info.key, info.size) == (listed.key, len(listed.key))
                assert abs(info.modified - time.time()) < 900

    def test_another_writers_changes_are_seen_at_once(self, open_store: OpenStore) -> None:
        reader, writer = open_store(), open_store()
        writer.put("a", [b"1"])
        assert (_keys(reader), reader.stat("b"), _content(reader, "a")) == (["a"], None, b"1")
        writer.put("b", [b"2"])
        writer.put("a", [b"longer"])
        assert (_keys(reader), _content(reader, "a"), _content(reader, "b")) == (["a", "b"], b"longer", b"2")
        writer.delete(["a"])
        assert (_keys(reader), reader.stat("a")) == (["b"], None)

    def test_a_long_listing_is_whole(self, store: Store) -> None:
        keys = [f"many/{number:05}" for number in range(self.many)]
        with ThreadPoolExecutor(store.concurrency) as pool:
            list(pool.map(lambda key: store.put(key, [b"x"], size=1), keys))
        assert _keys(store) == _keys(store, "many/", recursive=False) == keys
        store.delete(keys[1:])
        assert _keys(store) == keys[:1]

    def test_a_delete_takes_only_what_it_names(self, store: Store) -> None:
        for key in ("a", "a1", "a*", "a[1]", "f/a"):
            store.put(key, [b"x"])
        store.delete([])
        store.delete(["a*", "a[1]", "absent", "absent/too"])
        assert _keys(store) == ["a", "a1", "f/a"]
        store.delete(["f/a", "a"])
        assert _keys(store, recursive=False) == ["a1"]

    @pytest.mark.parametrize(
        "name", ["my run", "run#1", "a+b", "run*", "run[1]", "größe-模型", "a%20b", "a?b=c&d"]
    )
    def test_odd_characters_are_plain(self, open_store: OpenStore, name: str) -> None:
        # Create the locations that `name` would become if the store truncated, URL-decoded or globbed it.
        twins = ["run", "run1", "a b", "a"]
        for twin in twins:
            open_store(twin).put("twin", [b"twin"])
        store = open_store(name)
        assert _keys(store) == []
        store.put(f"{name}/{name}", [b"odd"], exclusive=True)
        assert _keys(store) == [f"{name}/{name}"]
        assert _keys(store, recursive=False) == [f"{name}/"]
        assert store.read_range(f"{name}/{name}", 1, 2) == b"dd"
        assert f"{name}/" in _keys(open_store(), recursive=False)
        store.delete([f"{name}/{name}"])
        assert _keys(open_store()) == sorted(f"{twin}/twin" for twin in twins)

    def test_step_1_is_not_step_10(self, open_store: OpenStore) -> None:
        one, ten = open_store("step-1"), open_store("step-10")
        ten.put("data", [b"ten"])
        assert (_keys(one), _keys(one, recursive=False), one.stat("")) == ([], [], None)
        one.put("data", [b"one"], exclusive=True)
        assert _keys(open_store(), "step-1/") == ["step-1/data"]
        one.delete(["data"])
        assert _content(ten, "data") == b"ten"

    def test_the_empty_key_is_the_location_itself(self, open_store: OpenStore) -> None:
        file = open_store("model.pt")
        file.put("", [b"whole"], exclusive=True)
        assert _content(file, "") == _content(open_store(), "model.pt") == b"whole"
        assert _keys(file, recursive=False) == []
        file.delete([""])
        assert file.stat("") is None

    def test_a_trailing_slash_names_the_same_location(self, open_store: OpenStore) -> None:
        plain, slashed = open_store("run"), open_store("run/")
        slashed.put("a", [b"x"])
        assert (plain.uri, _keys(plain)) == (slashed.uri, ["a"])

    def test_a_reused_object_is_independent_of_its_original(self, open_store: OpenStore) -> None:
        first, second = open_store("step-1"), open_store("step-2")
        first.put("a/old", [data := _noise(70_000)])
        assert second.reuse_object(first, "a/absent", "b/new") is None
        size = second.reuse_object(first, "a/old", "b/new")
        first.put("a/old", [b"other"])
        first.delete(["a/old"])
        if size is None:
            assert _keys(second) == []
        else:
            assert (size, _keys(second), _content(second, "b/new")) == (len(data), ["b/new"], data)

    def test_threads_share_a_store(self, store: Store) -> None:
        def round_trip(number: int) -> bool:
            data = _noise(300_000 + number)
            store.put(f"shared/{number}", _recycled(data, 70_000), size=len(data))
            return store.read_range(f"shared/{number}", 0, len(data)) == data

        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(round_trip, range(16)))

    def test_an_object_can_be_built_out_of_order(self, store: Store, tmp_path: Path) -> None:
        spool = tmp_path / "spool"
        with store.put_at("a", 10, exclusive=True, spool_dir=str(spool)) as write:
            write(6, b"67")
            write(0, memoryview(b"012"))
            assert store.stat("a") is None
        with pytest.raises(ZeroDivisionError), store.put_at("a", 3, spool_dir=str(spool)) as write:
            write(0, b"new")
            raise ZeroDivisionError
        with pytest.raises(ObjectExistsError), store.put_at("a", 0, exclusive=True, spool_dir=str(spool)):
            pass
        assert _content(store, "a") == b"012" + bytes(3) + b"67" + bytes(2)
        assert _keys(store) == ["a"]
        assert list(spool.glob("*")) == []

    def test_the_spool_option_stores_the_same_bytes(self, open_store: OpenStore, tmp_path: Path) -> None:
        store = open_store(spool=True, spool_dir=tmp_path / "spool")
        for data in (b"", _noise(2 * _MIB + 5)):
            store.put("a", _recycled(data, 100_000))
            assert _content(store, "a") == data
        assert list((tmp_path / "spool").glob("*")) == []
