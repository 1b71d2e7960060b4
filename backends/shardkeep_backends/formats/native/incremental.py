"""Planning an incremental save: which of a rank's items are unchanged since the base, and can be reused.

Items that equal the base's go into objects of their own, whose manifest rows get a 128-bit digest. A later
save reuses such an object if its items still have that digest. The block checksums only choose what is
grouped, so a false match of theirs costs a rewrite, and never data.

Comparing an item before it is written takes one more pass over it. So that is done only for the entries that
the base's manifest lists as unchanged, or for all if it has no list. The others are compared once written.
"""

import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import xxhash
from msgspec import UNSET

from shardkeep.backend import (
    Box,
    CheckpointError,
    CorruptCheckpointError,
    FormatContext,
    KeyPath,
    RawChunk,
    SaveJob,
    Store,
    WriteItem,
)
from shardkeep_backends.formats.native import commit
from shardkeep_backends.formats.native.bundles import bundle
from shardkeep_backends.formats.native.manifest import DataObject, Manifest
from shardkeep_backends.formats.native.objects import BLOCK, header_of, read_contents

logger = logging.getLogger("shardkeep")

_GROUPS = 16
"""Unchanged items are spread over about this many objects, since one change rewrites a whole object."""
_SMALL = 256 << 10
"""Smaller items are grouped apart. A value such as a learning rate may be unchanged only by chance."""
_REMEMBERED = 32

Place = tuple[KeyPath, Box]


@dataclass
class PlannedObject:
    label: str
    items: list[WriteItem]
    digest: str = ""
    """Set if a later save may reuse the object."""
    original: tuple[str, DataObject] | None = None
    """The key and the record of the base's object with the same content."""
    earlier: Mapping[Place, RawChunk] | None = None
    """The base's chunks, if the save has a base."""

    def unchanged(self, checksums: Sequence[int]) -> Iterator[int]:
        """Yield the catalog positions of the items that equal the base's, given the written checksums."""
        used = 0
        for item in self.items if self.earlier is not None else ():
            own = tuple(checksums[used : (used := used + -(-item.nbytes // BLOCK))])
            chunk = self.earlier.get((item.entry.path, item.box)) if self.earlier else None
            if item.entry.path and (self.digest or (chunk and chunk.checksums == own)):
                yield item.index


@cache
def own_saves() -> deque[str]:
    """The ids of this process's latest saves, whose objects it has written or checked."""
    return deque(maxlen=_REMEMBERED)


def plan_objects(context: FormatContext, job: SaveJob, items: Sequence[WriteItem]) -> list[PlannedObject]:
    """Divide a rank's items among objects. Without a usable base, all are written as in any other save."""
    if job.base is not None:
        try:
            base = commit.read(job.base)
        except CheckpointError as error:
            context.workers.tick()
            if job.rank == 0:
                logger.warning(
                    "%s is written in full, since its base cannot be read: %s", context.store.uri, error
                )
        else:
            return _Planner(context, job, job.base, base).plan(items)
    return [PlannedObject(*pair) for pair in bundle(items, context.workers.threads)]


class _Planner:
    def __init__(self, context: FormatContext, job: SaveJob, store: Store, base: Manifest) -> None:
        self._context, self._job, self._store, self._base = context, job, store, base
        self._workers = context.workers

    def plan(self, items: Sequence[WriteItem]) -> list[PlannedObject]:
        records = {key: record for key, record in self._base.keyed() if record.rank == self._job.rank}
        stored = self._workers.run([partial(self._chunks, *pair) for pair in records.items()])
        # The rank's own catalog has the empty path. It must be in object 0, so it is always written.
        live = {(item.entry.path, item.box): item for item in items if item.entry.path and item.nbytes}
        found = self._workers.run(
            [
                partial(self._reusable, key, record, chunks, live)
                for (key, record), chunks in zip(records.items(), stored, strict=True)
            ]
        )
        reused = [planned for planned in found if planned]
        placed = {id(item) for planned in reused for item in planned.items}
        chunks = {place: chunk for its_chunks in stored for place, chunk in its_chunks.items()}
        unchanged = self._unchanged([item for item in live.values() if id(item) not in placed], chunks)
        placed.update(map(id, unchanged))
        groups = [
            PlannedObject(*pair)
            for small in (False, True)
            for pair in bundle([item for item in unchanged if (item.nbytes < _SMALL) == small], _GROUPS)
        ]
        for planned, digest in zip(
            groups, self._workers.run([partial(self._digest, each.items) for each in groups]), strict=True
        ):
            planned.digest = digest
        changed = [item for item in items if id(item) not in placed]
        fresh = [PlannedObject(*pair) for pair in bundle(changed, self._workers.threads)]
        # This order lets an object keep its number, and so its name, to which an encrypting layer binds it.
        return [replace(each, earlier=chunks) for each in (*fresh[:1], *reused, *groups, *fresh[1:])]

    def _chunks(self, key: str, record: DataObject) -> dict[Place, RawChunk]:
        """Return an object's chunks in their stored order, or none if it cannot be read."""
        try:
            contents = read_contents(self._store, key, record)
        except CheckpointError as error:
            self._workers.tick()
            logger.warning("An object of the base is not reused: %s", error)
            return {}
        pairs = (((path, chunk.box), chunk) for path, found in contents.items() for chunk, _ in found)
        return dict(sorted(pairs, key=lambda pair: pair[1].offset))

    def _reusable(
        self, key: str, record: DataObject, chunks: dict[Place, RawChunk], live: dict[Place, WriteItem]
    ) -> PlannedObject | None:
        is_due = record.reuses + 1 >= self._context.options["rewrite_every"]
        if not record.digest or is_due or not chunks or not chunks.keys() <= live.keys():
            return None
        items = [live[place] for place in chunks]
        if self._digest(items) != record.digest:
            return None
        is_sound = self._base.id in own_saves() or self._is_undamaged(key, items, list(chunks.values()))
        return PlannedObject(record.label, items, record.digest, (key, record) if is_sound else None)

    def _is_undamaged(self, key: str, items: list[WriteItem], chunks: list[RawChunk]) -> bool:
        """Read a stored object, and compare it with its checksums."""
        blocks = [
            (min(chunk.block, item.nbytes - number * chunk.block), checksum)
            for item, chunk in zip(items, chunks, strict=True)
            for number, checksum in enumerate(chunk.checksums or ())
        ]
        offset, end, data = chunks[0].offset, chunks[-1].offset + items[-1].nbytes, memoryview(b"")
        try:
            for length, checksum in blocks:
                if len(data) < length:
                    count = min(max(self._workers.slab, length), end - offset)
                    data = memoryview(self._store.read_range(key, offset, count))
                if xxhash.xxh3_64_intdigest(data[:length]) != checksum:
                    raise CorruptCheckpointError(
                        f"{self._store.where(key)} fails its checksum at byte {offset}."
                    )
                offset, data = offset + length, data[length:]
        except CheckpointError as error:
            self._workers.tick()
            logger.warning("%s It is written again. Earlier steps that share it are damaged too.", error)
            return False
        return True

    def _digest(self, items: Sequence[WriteItem]) -> str:
        """The header is included, so equal digests also mean equal keys, boxes and dtypes."""
        digest = xxhash.xxh3_128(header_of(items)[0])
        for buffer in self._job.stream(items):
            self._workers.tick()
            digest.update(buffer)
        return digest.hexdigest()

    def _unchanged(self, items: list[WriteItem], chunks: dict[Place, RawChunk]) -> list[WriteItem]:
        """Return the items whose checksums are those of the base.

        An item that this rank did not write there, as after a change of the world size, counts if the base
        found its entry unchanged. So the next save can already reuse it.
        """
        entries = self._base.catalog.entries
        if listed := self._base.unchanged is not UNSET:
            paths = {entries[n].path for n in self._base.unchanged or () if n < len(entries)}
            # An item of per-rank state is listed by the catalog's entry for its whole subtree.
            items = [item for item in items if self._job.catalog.entries[item.index].path in paths]
        expected = {
            id(item): [*(chunk.checksums or ())]
            for item in items
            if (chunk := chunks.get((item.entry.path, item.box)))
        }
        known = [item for item in items if id(item) in expected]
        tasks = [partial(self._equal_large, i, expected[id(i)]) for i in known if i.nbytes > BLOCK]
        tasks.append(partial(self._equal_small, [item for item in known if item.nbytes <= BLOCK], expected))
        equal = {id(item) for found in self._workers.run(tasks) for item in found}
        return [item for item in items if id(item) in equal or (listed and id(item) not in expected)]

    def _equal_large(self, item: WriteItem, expected: list[int]) -> list[WriteItem]:
        checksums: list[int] = []
        for _ in self._job.stream([item], checksums, BLOCK):
            self._workers.tick()
            # A tensor that trains nearly always differs in its first block, so the rest is not read.
            if checksums and checksums[-1:] != expected[len(checksums) - 1 : len(checksums)]:
                return []
        return [item] if checksums == expected else []

    def _equal_small(self, items: list[WriteItem], expected: dict[int, list[int]]) -> list[WriteItem]:
        checksums: list[int] = []
        for _ in self._job.stream(items, checksums, BLOCK):
            self._workers.tick()
        return [item for item, found in zip(items, checksums, strict=True) if [found] == expected[id(item)]]
