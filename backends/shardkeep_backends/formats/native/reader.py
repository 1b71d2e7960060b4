"""Reading a native checkpoint. The manifest says which rank wrote a box; that rank's headers say where."""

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
    ObjectNotFoundError,
    ObjectTooShortError,
    RawChunk,
    Reader,
    dotted,
)
from shardkeep_backends.formats.native.manifest import KEY, VERSION, DataObject, Manifest, damaged
from shardkeep_backends.formats.native.objects import Contents, read_contents
from shardkeep_backends.formats.native.positions import Positions

Source = tuple[Box | None, int]
"""A box and the rank that wrote it. None is all that the rank wrote of an entry."""

_STRETCH = 32
"""Entries whose objects are listed together."""
_WIDE = -1
"""Lists the objects that span many stretches."""
_BATCH = 1 << 16


class NativeReader(Reader):
    def __init__(self, context: FormatContext, manifest: Manifest) -> None:
        self.catalog = manifest.catalog
        self._store = context.store
        self._workers = context.workers
        self._manifest = manifest
        self._positions = Positions(self.catalog)
        self._objects: dict[int, list[tuple[str, DataObject]]] = {}
        for key, record in manifest.keyed():
            self._objects.setdefault(record.rank, []).append((key, record))
        self._contents: dict[str, Contents | CorruptCheckpointError] = {}
        self._own: dict[int, Reader] = {}
        self._nearby: dict[int, dict[int, list[tuple[str, DataObject]]]] = {}
        self._disjoint: set[tuple[Box, ...]] = set()

    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        catalog = self.catalog
        # One rank with the whole of each tensor is common, and worth sparing the geometry.
        sole: dict[int, Sequence[Source] | None] = {
            index: None if (rank := catalog.layouts[index].sole_holder) is None else [(None, rank)]
            for index in {entry.layout for entry, _ in wanted}
        }
        return [*self.find([(e, sole[e.layout] or catalog.pieces(e, box)) for e, box in wanted])]

    def values(self, entries: Sequence[Entry]) -> list[RawChunk | bytes]:
        return self.one_each([(entry, self.catalog.writer(entry)) for entry in entries])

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

        findings = self._workers.run([partial(check_one, *pair) for pair in self._manifest.keyed()])
        return [finding for finding in findings if finding]

    def details(self) -> Mapping[str, Any]:
        manifest = self._manifest
        stored = sum(record.size for record in manifest.objects)
        return {
            "version": VERSION,
            "id": manifest.id,
            "created": manifest.created,
            "stored_bytes": stored,
            "notes": manifest.notes,
        }

    def one_each(self, asks: Sequence[tuple[Entry, int]]) -> list[RawChunk | bytes]:
        """The chunk of each value, given the rank that wrote it."""
        found = self.find([(entry, [(None, rank)]) for entry, rank in asks])
        for (entry, _), chunks in zip(asks, found, strict=True):
            if len(chunks) != 1:
                raise CorruptCheckpointError(f"{self._store.uri} lacks the value of {dotted(entry.path)}.")
        return [chunks[0] for chunks in found]

    def find(self, asks: Sequence[tuple[Entry, Iterable[Source]]]) -> list[list[RawChunk]]:
        """The chunks of each entry that come from its sources. They are disjoint, and lie within it."""
        results: list[list[RawChunk]] = [[] for _ in asks]
        places: list[tuple[int, str, Box | None]] = []
        needed: dict[str, DataObject] = {}

        def settle() -> int:
            contents, found = self._load(needed), 0
            for number, key, box in places:
                entry = asks[number][0]
                for chunk, size in contents[key].get(entry.path, ()):
                    if box is None or chunk.box == box:
                        if not _fits(entry, chunk.box, size):
                            raise damaged(self._store, key, f"it has the wrong size for {dotted(entry.path)}")
                        results[number].append(chunk)
                        found += 1
            places.clear()
            needed.clear()
            return found

        pieces = 0
        for number, (entry, sources) in enumerate(asks):
            position = self._positions[entry.path]
            for box, rank in sources:
                for key, record in self._near(rank, position, entry):
                    if record.first <= position <= record.last:
                        places.append((number, key, box))
                        needed[key] = record
                pieces += box is not None
                # A few bytes of layout can stand for millions of pieces, so the headers must keep up.
                if pieces >= _BATCH or len(places) >= _BATCH:
                    if settle() < pieces:
                        raise damaged(self._store, KEY, f"pieces near {dotted(entry.path)} are absent")
                    pieces = 0
        settle()
        for (entry, _), chunks in zip(asks, results, strict=True):
            if len(chunks) > 1:
                self._require_disjoint(entry, tuple(chunk.box for chunk in chunks))
        return results

    def _near(self, rank: int, position: int, entry: Entry) -> Sequence[tuple[str, DataObject]]:
        """Those of a rank's objects that may hold the entry at `position`."""
        objects = self._objects.get(rank)
        if objects is None:
            raise damaged(self._store, KEY, f"rank {rank} has no object to hold {dotted(entry.path)}")
        if len(objects) <= _STRETCH:
            return objects
        if rank not in self._nearby:
            # A state with thousands of top-level subtrees has as many objects.
            stretches: dict[int, list[tuple[str, DataObject]]] = {}
            for key, record in objects:
                first, last = record.first // _STRETCH, record.last // _STRETCH
                for stretch in range(first, last + 1) if last - first < _STRETCH else [_WIDE]:
                    stretches.setdefault(stretch, []).append((key, record))
            self._nearby[rank] = stretches
        nearby = self._nearby[rank]
        return [*nearby.get(_WIDE, ()), *(nearby.get(position // _STRETCH, ()) if position >= 0 else ())]

    def _require_disjoint(self, entry: Entry, boxes: tuple[Box, ...]) -> None:
        """Pieces that overlap could add up to the tensor's size, and leave a part of it unread."""
        if boxes not in self._disjoint:
            if Box.any_overlap(boxes):
                raise damaged(self._store, KEY, f"the pieces of {dotted(entry.path)} overlap")
            self._disjoint.add(boxes)

    def _read(self, key: str, record: DataObject) -> Contents | CorruptCheckpointError:
        if key not in self._contents:
            try:
                self._contents[key] = read_contents(self._store, key, record)
            except CheckpointChangedError:
                raise
            except CorruptCheckpointError as error:
                self._contents[key] = error
        return self._contents[key]

    def _load(self, objects: Mapping[str, DataObject]) -> dict[str, Contents]:
        self._workers.run(
            [partial(self._read, *pair) for pair in objects.items() if pair[0] not in self._contents]
        )
        loaded = {}
        for key in objects:
            if isinstance(contents := self._contents[key], CorruptCheckpointError):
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
            data = self._store.read_range(chunk.key, chunk.offset, size)
            blocks = (data[start : start + chunk.block] for start in range(0, size, chunk.block))
            if tuple(map(xxhash.xxh3_64_intdigest, blocks)) != chunk.checksums:
                raise ValueError("a failed checksum")
            catalog = msgspec.json.decode(data, type=Catalog)
            if problem := catalog.problem():
                raise ValueError(problem)
            if any(entry.kind == "own" for entry in catalog.entries):
                raise ValueError("per-rank state within per-rank state")
        except (ObjectNotFoundError, ObjectTooShortError) as error:
            raise CorruptCheckpointError(
                f"{error} The checkpoint is damaged, or was replaced or removed during the read."
            ) from None
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise damaged(self._store, chunk.key, f"the catalog of rank {rank} gives {error}") from None
        return _OwnReader(self, rank, catalog)


def _fits(entry: Entry, box: Box, size: int) -> bool:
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
        return self._parent.one_each([(entry, self._rank) for entry in entries])
