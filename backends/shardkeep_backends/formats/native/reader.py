"""Reading a native checkpoint. The manifest names each box's writer, whose headers give the offsets."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
import xxhash

from shardkeep.backend import (
    ITEMSIZE,
    Box,
    Catalog,
    CheckpointChangedError,
    Chunk,
    CorruptCheckpointError,
    Entry,
    FormatContext,
    RawChunk,
    Reader,
    dotted,
    missing_as_corrupt,
)
from shardkeep_backends.formats.native.dropping import read_dropped
from shardkeep_backends.formats.native.manifest import KEY, DataObject, Manifest, Positions, damaged
from shardkeep_backends.formats.native.objects import Contents, read_contents

Source = tuple[Box | None, int]
"""A box and the rank that wrote it. A box of None means everything that the rank wrote of the entry."""

_BUCKET = 32
"""A rank's objects are indexed in buckets of this many consecutive catalog positions."""
_WIDE = -1
"""The bucket for objects that span too many positions to be listed in each of their buckets."""
_BATCH = 1 << 16
_MANY_ENTRIES = 4_000
"""A request for this many entries is a part of one pass over the catalog, so it evicts earlier headers."""


class NativeReader(Reader):
    def __init__(self, context: FormatContext, manifest: Manifest) -> None:
        dropped = read_dropped(context.store, manifest.id)
        self.catalog = catalog = manifest.catalog
        if dropped.keys:
            self.catalog = msgspec.structs.replace(
                catalog,
                entries=[entry for entry in catalog.entries if not dropped.covers(entry.path)],
                containers=[node for node in catalog.containers if not dropped.covers(node.path)],
            )
        self._store = context.store
        self._workers = context.workers
        self._manifest = manifest
        self._positions = Positions(catalog)
        self._objects: dict[int, list[tuple[str, DataObject]]] = {}
        self._stored = [(key, record) for key, record in manifest.keyed() if key not in dropped.objects]
        for key, record in self._stored:
            self._objects.setdefault(record.rank, []).append((key, record))
        self._contents: dict[str, Contents | CorruptCheckpointError] = {}
        self._own: dict[int, Reader] = {}
        self._buckets: dict[int, dict[int, list[tuple[str, DataObject]]]] = {}
        self._disjoint: set[tuple[Box, ...]] = set()

    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        catalog = self.catalog
        # Fast path: if a single rank held the whole tensor, no boxes need to be intersected.
        sole: dict[int, Sequence[Source] | None] = {
            layout: None if (rank := catalog.sole_holder(entry)) is None else [(None, rank)]
            for layout, entry in {entry.layout: entry for entry, _ in wanted}.items()
        }
        return [*self.find([(e, sole[e.layout] or catalog.pieces(e, box)) for e, box in wanted])]

    def values(self, entries: Sequence[Entry]) -> list[RawChunk | bytes]:
        return self.value_chunks([(entry, self.catalog.writer(entry)) for entry in entries])

    def own(self, rank: int) -> Reader:
        if rank not in self._own:
            self._own.setdefault(rank, self._workers.run([partial(self._read_own, rank)])[0])
        return self._own[rank]

    def check(self) -> list[str]:
        def check_one(key: str, record: DataObject) -> str | None:
            if isinstance(contents := self._read(key, record), CorruptCheckpointError):
                return str(contents)
            if (info := self._store.stat(key)) and info.size != record.size:
                return f"{self._store.where(key)} has {info.size} bytes, but was written with {record.size}."
            return None

        findings = self._workers.run([partial(check_one, *pair) for pair in self._stored])
        return [finding for finding in findings if finding]

    def details(self) -> Mapping[str, Any]:
        manifest = self._manifest
        stored = sum(record.size for _, record in self._stored)
        return {
            "version": manifest.version,
            "id": manifest.id,
            "created": manifest.created,
            "stored_bytes": stored,
            "notes": manifest.notes,
        }

    def value_chunks(self, requests: Sequence[tuple[Entry, int]]) -> list[RawChunk | bytes]:
        """Return the chunk of each value entry, given the rank that wrote it."""
        found = self.find([(entry, [(None, rank)]) for entry, rank in requests])
        for (entry, _), chunks in zip(requests, found, strict=True):
            if len(chunks) != 1:
                raise CorruptCheckpointError(f"{self._store.uri} lacks the value of {dotted(entry.path)}.")
        return [chunks[0] for chunks in found]

    def find(self, requests: Sequence[tuple[Entry, Iterable[Source]]]) -> list[list[RawChunk]]:
        """Return the chunks that each entry's sources wrote, verified to be disjoint and inside the entry."""
        results: list[list[RawChunk]] = [[] for _ in requests]
        pending: list[tuple[int, str, Box | None]] = []
        needed: dict[str, DataObject] = {}

        def resolve() -> int:
            if len(requests) >= _MANY_ENTRIES:
                self._contents = {key: self._contents[key] for key in needed if key in self._contents}
            contents, found = self._load(needed), 0
            for number, key, box in pending:
                entry = requests[number][0]
                for chunk, size in contents[key].get(entry.path, ()):
                    if box is None or chunk.box == box:
                        if not _fits(entry, chunk.box, size):
                            raise damaged(self._store, key, f"it has the wrong size for {dotted(entry.path)}")
                        results[number].append(chunk)
                        found += 1
            pending.clear()
            needed.clear()
            return found

        pieces = 0
        for number, (entry, sources) in enumerate(requests):
            position = self._positions[entry.path]
            for box, rank in sources:
                for key, record in self._candidates(rank, position, entry):
                    if record.first <= position <= record.last:
                        pending.append((number, key, box))
                        needed[key] = record
                pieces += box is not None
                # A damaged layout of a few bytes can describe millions of pieces. Checking each batch against
                # the headers detects that before the list fills the memory.
                if pieces >= _BATCH or len(pending) >= _BATCH:
                    if resolve() < pieces:
                        raise damaged(self._store, KEY, f"pieces near {dotted(entry.path)} are absent")
                    pieces = 0
        resolve()
        for (entry, _), chunks in zip(requests, results, strict=True):
            if len(chunks) > 1:
                self._require_disjoint(entry, tuple(chunk.box for chunk in chunks))
        return results

    def _candidates(self, rank: int, position: int, entry: Entry) -> Sequence[tuple[str, DataObject]]:
        """Return those of a rank's objects that may hold the entry at `position`."""
        objects = self._objects.get(rank)
        if objects is None:
            raise damaged(self._store, KEY, f"rank {rank} has no object to hold {dotted(entry.path)}")
        if len(objects) <= _BUCKET:
            return objects
        if rank not in self._buckets:
            # A state with thousands of top-level subtrees has as many objects, too many to scan for each
            # entry.
            buckets: dict[int, list[tuple[str, DataObject]]] = {}
            for key, record in objects:
                first, last = record.first // _BUCKET, record.last // _BUCKET
                for bucket in range(first, last + 1) if last - first < _BUCKET else [_WIDE]:
                    buckets.setdefault(bucket, []).append((key, record))
            self._buckets[rank] = buckets
        buckets = self._buckets[rank]
        return [*buckets.get(_WIDE, ()), *(buckets.get(position // _BUCKET, ()) if position >= 0 else ())]

    def _require_disjoint(self, entry: Entry, boxes: tuple[Box, ...]) -> None:
        """Reject overlapping pieces, whose sizes could add up to the tensor's while leaving a part unread."""
        if boxes not in self._disjoint:
            if Box.any_overlap(boxes):
                raise damaged(self._store, KEY, f"the pieces of {dotted(entry.path)} overlap")
            self._disjoint.add(boxes)

    def _read(self, key: str, record: DataObject) -> Contents | CorruptCheckpointError:
        """Return an object's chunks, or the error if it is damaged. Both results are cached."""
        if (contents := self._contents.get(key)) is None:
            try:
                contents = read_contents(self._store, key, record)
            except CheckpointChangedError:
                raise
            except CorruptCheckpointError as error:
                contents = error
            self._contents[key] = contents
        return contents

    def _load(self, objects: Mapping[str, DataObject]) -> dict[str, Contents]:
        self._workers.run(
            [partial(self._read, *pair) for pair in objects.items() if pair[0] not in self._contents]
        )
        loaded = {}
        for key, record in objects.items():
            if isinstance(contents := self._read(key, record), CorruptCheckpointError):
                raise CorruptCheckpointError(str(contents))
            loaded[key] = contents
        return loaded

    def _read_own(self, rank: int) -> Reader:
        first = self._load(dict(self._objects.get(rank, [])[:1]))
        listed = [found for contents in first.values() for found in contents.get((), ())]
        if not listed:
            raise CorruptCheckpointError(f"{self._store.uri} lacks the per-rank state of rank {rank}.")
        chunk, size = listed[0]
        try:
            with missing_as_corrupt():
                data = self._store.read_range(chunk.key, chunk.offset, size)
            blocks = (data[start : start + chunk.block] for start in range(0, size, chunk.block))
            if tuple(map(xxhash.xxh3_64_intdigest, blocks)) != chunk.checksums:
                raise ValueError("a failed checksum")
            catalog = msgspec.json.decode(data, type=Catalog)
            if problem := catalog.problem():
                raise ValueError(problem)
            if any(entry.kind == "own" for entry in catalog.entries):
                raise ValueError("per-rank state within per-rank state")
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise damaged(self._store, chunk.key, f"the catalog of rank {rank} gives {error}") from None
        return _OwnReader(self, rank, catalog)


def _fits(entry: Entry, box: Box, size: int) -> bool:
    """Return whether a chunk's box lies inside `entry` and matches the chunk's size in bytes."""
    if not entry.dtype:
        return box.sizes == (size,) and box.offsets == (0,)
    if box.sizes == entry.shape:
        return size == entry.nbytes and not any(box.offsets)
    inside = len(box.sizes) == len(entry.shape) and Box.whole(entry.shape).intersect(box) == box
    return inside and size == box.numel * ITEMSIZE[entry.dtype]


class _OwnReader(Reader):
    def __init__(self, parent: NativeReader, rank: int, catalog: Catalog) -> None:
        self._parent = parent
        self._rank = rank
        self.catalog = catalog

    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        return [*self._parent.find([(entry, [(None, self._rank)]) for entry, _ in wanted])]

    def values(self, entries: Sequence[Entry]) -> list[RawChunk | bytes]:
        return self._parent.value_chunks([(entry, self._rank) for entry in entries])
