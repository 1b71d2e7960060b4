"""The file store's listing, as a subclass sees it."""

import os

import pytest

from shardkeep.backend import StoreContext
from shardkeep_backends.stores.filesystem import FileStore


@pytest.mark.parametrize(
    ("recursive", "expected"),
    [
        (True, [("a", 1), ("b/c/d", 3), ("file-link", 1)]),
        (False, [("a", 1), ("b/", 0), ("file-link", 1), ("folder-link/", 0)]),
    ],
)
def test_a_listing_is_one_call(tmp_path, recursive, expected):
    calls = []

    class Counting(FileStore):
        def list(self, *arguments, **keywords):
            calls.append("list")
            return super().list(*arguments, **keywords)

        def stat(self, key):
            calls.append("stat")
            return super().stat(key)

    store = Counting(StoreContext("file", str(tmp_path), {}, 10, 1 << 20))
    store.put("a", [b"1"])
    store.put("b/c/d", [b"123"])
    os.mkfifo(tmp_path / "pipe")
    for name, target in [("file-link", "a"), ("folder-link", "b"), ("dangling", "absent")]:
        (tmp_path / name).symlink_to(target)
    assert [(info.key, info.size) for info in store.list(recursive=recursive)] == expected
    assert calls == ["list"]
