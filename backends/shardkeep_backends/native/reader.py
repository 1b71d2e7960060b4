"""Reading a native checkpoint. The manifest says which rank wrote a box; that rank's headers say where."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
import xxhash

from shardkeep.backend import (
    ITEMSIZE,
    Box,
    Catalog,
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
from shardkeep_backends.native.manifest import VERSION, DataObject, Manifest, damaged
from shardkeep_backends.native.objects import Contents, read_contents
from shardkeep_backends.native.positions import Positions

Source = tuple[Box | None, int]
"""A box and the rank that wrote it. None is all that the rank wrote of an entry."""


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

    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        catalog = self.catalog
        # One rank with the whole of each tensor is common, and worth sparing the geometry.
        sole: list[Sequence[Source] | None]
        sole = [
            None if (rank := layout.sole_holder) is None else [(None, rank)] for layout in catalog.layouts
        ]
        return [*self.find([(e, sole[e.layout] or list(catalog.pieces(e, box))) for e, box in wanted])]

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

    def find(self, asks: Sequence[tuple[Entry, Sequence[Source]]]) -> list[list[RawChunk]]:
        """The chunks of each entry that come from its sources."""
        places: list[tuple[int, str, Box | None]] = []
        needed: dict[str, DataObject] = {}
        for number, (entry, sources) in enumerate(asks):
            position = self._positions[entry.path]
            for box, rank in sources:
                for key, record in self._objects.get(rank, ()):
                    if record.first <= position <= record.last:
                        places.append((number, key, box))
                        needed[key] = record
        contents = self._load(needed)
        results: list[list[RawChunk]] = [[] for _ in asks]
        for number, key, box in places:
            entry = asks[number][0]
            for chunk, size in contents[key].get(entry.path, ()):
                dimensions, itemsize = (len(entry.shape), ITEMSIZE[entry.dtype]) if entry.dtype else (1, 1)
                if size != chunk.box.numel * itemsize or len(chunk.box.sizes) != dimensions:
                    raise damaged(self._store, key, f"it has the wrong size for {dotted(entry.path)}")
                if box is None or chunk.box == box:
                    results[number].append(chunk)
        return results

    def _read(self, key: str, record: DataObject) -> Contents | CorruptCheckpointError:
        if key not in self._contents:
            try:
                self._contents[key] = read_contents(self._store, key, record)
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
            if flaw := catalog.flaw():
                raise ValueError(flaw)
        except (ValueError, msgspec.DecodeError, ObjectNotFoundError, ObjectTooShortError) as error:
            raise damaged(self._store, chunk.key, f"the catalog of rank {rank} gives {error}") from None
        return _OwnReader(self, rank, catalog)


class _OwnReader(Reader):
    def __init__(self, parent: NativeReader, rank: int, catalog: Catalog) -> None:
        self._parent = parent
        self._rank = rank
        self.catalog = catalog

    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        return [*self._parent.find([(entry, [(None, self._rank)]) for entry, _ in wanted])]

    def values(self, entries: Sequence[Entry]) -> list[RawChunk | bytes]:
        return self._parent.one_each([(entry, self._rank) for entry in entries])
