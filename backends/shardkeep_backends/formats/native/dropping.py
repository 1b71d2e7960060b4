"""Dropping top-level entries from a committed checkpoint.

The manifest is never rewritten, because a delayed put of it could replace a later save. A record in the
save's own folder names what is dropped. Its put is the atomic step, and the objects are deleted after it.
"""

import itertools
from collections.abc import Collection
from contextlib import suppress
from functools import partial

from msgspec import Struct

from shardkeep.backend import (
    CheckpointError,
    FormatContext,
    KeyPath,
    ObjectExistsError,
    ObjectNotFoundError,
    Store,
    dotted,
)
from shardkeep_backends.formats.native import manifest
from shardkeep_backends.formats.native.manifest import Manifest
from shardkeep_backends.formats.native.objects import read_contents


class Dropped(Struct, frozen=True):
    """All that has been dropped so far."""

    keys: frozenset[str] = frozenset()
    objects: frozenset[str] = frozenset()
    """The objects that held nothing else, by their keys."""
    count: int = 0
    """The number of records, this one included."""

    def covers(self, path: KeyPath) -> bool:
        return bool(self.keys and path) and dotted(path[:1]) in self.keys


def read_dropped(store: Store, save_id: str) -> Dropped:
    dropped = Dropped()
    with suppress(ObjectNotFoundError):
        while True:
            key = _key(save_id, dropped.count)
            found = manifest.unseal(store, key, Dropped)
            if found.count != dropped.count + 1:
                raise manifest.damaged(store, key, "it has the wrong number")
            dropped = found
    return dropped


def record_keys(store: Store, save_id: str) -> list[str]:
    """Return the keys of a save's records, even of damaged ones."""
    return list(itertools.takewhile(store.stat, (_key(save_id, number) for number in itertools.count())))


def drop(context: FormatContext, committed: Manifest, keys: Collection[str]) -> int:
    """Drop these top-level keys, and return the size of the objects that are deleted for it."""
    store, records = context.store, dict(committed.keyed())
    before = dropped = read_dropped(store, committed.id)
    while not dropped.keys.issuperset(keys):
        wanted = Dropped(dropped.keys.union(keys), count=dropped.count + 1)
        _require_droppable(store, committed, wanted)
        left = [key for key in records if key not in dropped.objects]
        contents = context.workers.run([partial(read_contents, store, key, records[key]) for key in left])
        emptied = (key for key, paths in zip(left, contents, strict=True) if all(map(wanted.covers, paths)))
        data = manifest.seal(Dropped(wanted.keys, dropped.objects.union(emptied), wanted.count))
        with suppress(ObjectExistsError):
            store.put(_key(committed.id, dropped.count), [data], size=len(data), exclusive=True)
        count, dropped = dropped.count, read_dropped(store, committed.id)
        if dropped.count == count:
            raise ObjectNotFoundError(f"{store.uri} was removed meanwhile.")
    # All dropped objects are deleted, which also finishes an earlier call that was interrupted.
    store.delete([key for key in records if key in dropped.objects])
    return sum(record.size for key, record in records.items() if key in dropped.objects - before.objects)


def _require_droppable(store: Store, committed: Manifest, wanted: Dropped) -> None:
    entries = committed.catalog.entries
    tops = dict.fromkeys(dotted(entry.path[:1]) for entry in entries)
    if unknown := sorted(wanted.keys - tops.keys()):
        shown = ", ".join(sorted(tops, key=lambda top: "." in top)[:20])
        raise CheckpointError(f"{store.uri} has no top-level key {unknown[0]!r}. It has: {shown}.")
    if wanted.keys.issuperset(tops):
        raise CheckpointError(f"That would leave nothing in {store.uri}. Use delete.")
    for entry in entries:
        if entry.alias and wanted.covers(entry.alias) and not wanted.covers(entry.path):
            raise CheckpointError(
                f"{dotted(entry.path)} is tied to {dotted(entry.alias)}, and is stored under that key. Drop "
                "both or neither."
            )


def _key(save_id: str, number: int) -> str:
    return f"{manifest.folder(save_id)}{number}-dropped.json"
