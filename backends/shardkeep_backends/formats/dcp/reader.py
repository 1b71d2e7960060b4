"""Reading a DCP folder: through the extended index if Shardkeep wrote it, or else through its archives."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from shardkeep.backend import (
    Box,
    CheckpointChangedError,
    Chunk,
    Entry,
    FormatContext,
    RawChunk,
    Reader,
    dotted,
    from_dcp_keys,
)
from shardkeep_backends.formats.dcp.extended_index import ExtendedIndex
from shardkeep_backends.formats.dcp.metadata import KEY, StockIndex, damaged
from shardkeep_backends.formats.dcp.subclasses import find_subclasses

if TYPE_CHECKING:
    from shardkeep_backends.formats.dcp.archives import Archives, Request


class _DcpReader(Reader):
    def __init__(self, context: FormatContext, index: StockIndex) -> None:
        self._context = context
        self._index = index

    @cached_property
    def _archives(self) -> "Archives":
        from shardkeep_backends.formats.dcp.archives import Archives

        return Archives(self._context)

    def check(self) -> list[str]:
        extents = {extent for pairs in self._index.extents.values() for _, extent in pairs}
        return self._archives.damage(extents, max((entry.nbytes for entry in self._index.entries), default=0))

    def details(self) -> Mapping[str, Any]:
        return {"version": self._index.version, "id": self._index.save_id}


class ExtendedReader(_DcpReader):
    def __init__(self, context: FormatContext, index: StockIndex, extended: ExtendedIndex) -> None:
        super().__init__(context, index)
        self.catalog = extended.catalog
        self._extended = extended
        self._chunks = {e.path: found for e, found in zip(self.catalog.entries, extended.chunks, strict=True)}

    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        return [[c for c in self._chunks[entry.path] if c.box.intersect(box)] for entry, box in wanted]

    def values(self, entries: Sequence[Entry]) -> list[RawChunk | bytes]:
        return [self._chunks[entry.path][0] for entry in entries]

    def details(self) -> Mapping[str, Any]:
        return {**super().details(), "created": self._extended.created, "notes": self._extended.notes}


class StockReader(_DcpReader):
    def __init__(self, context: FormatContext, index: StockIndex) -> None:
        super().__init__(context, index)
        self._seen = context.store.stat(KEY)
        self._disjoint: set[str] = set()
        catalog = from_dcp_keys(index.entries, index.planner_data)
        subclasses = find_subclasses(context, index, lambda: self._archives)
        self._parts: dict[object, tuple[str, Any]] = {}
        """For each entry that is part of a tensor subclass: the subclass's flat key, and the part's data."""
        entries = []
        for entry in catalog.entries:
            for part, data in subclasses.get(key := dotted(entry.path), {}).items():
                entries.append(replace(part, path=(*entry.path, *part.path[1:])))
                self._parts[entries[-1].path] = key, data
            if key not in subclasses:
                entries.append(entry)
        self.catalog = replace(catalog, entries=entries)

    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        requests = [self._requests(entry, box) for entry, box in wanted]
        chunks = iter(
            self._archives.chunks([request for its_requests in requests for request in its_requests])
        )
        return [[next(chunks) for _ in its_requests] for its_requests in requests]

    def _requests(self, entry: Entry, box: Box) -> "list[Request]":
        key, pieces = self._parts.get(entry.path) or (dotted(entry.path), None)
        extents = self._index.extents[key]
        if key not in self._disjoint and Box.any_overlap(held for held, _ in extents):
            raise damaged(self._context.store.where(KEY), f"the chunks of {key} overlap")
        self._disjoint.add(key)
        if pieces is None:
            return [(entry, held, extent, None) for held, extent in extents if held.intersect(box)]
        return [(entry, held, extents[shard][1], find) for held, shard, find in pieces if held.intersect(box)]

    def values(self, entries: Sequence[Entry]) -> list[RawChunk | bytes]:
        stored = [
            (e, self._index.extents[dotted(e.path)][0][1]) for e in entries if e.path not in self._parts
        ]
        read = iter(self._archives.values(stored))
        return [self._parts[entry.path][1] if entry.path in self._parts else next(read) for entry in entries]

    def confirm(self) -> None:
        store = self._context.store
        if store.stat(KEY) != self._seen:
            raise CheckpointChangedError(
                f"{store.uri} was replaced or removed during the read, and DCP overwrites its files in "
                "place. Load it again."
            )

    def attachments(self) -> Mapping[str, Any]:
        return {"stock_planner_data": self._index.planner_data}
