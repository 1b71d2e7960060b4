"""Turns the job that writes some tensors into a job that writes views of them."""

import dataclasses
import weakref
from collections.abc import Mapping, Sequence
from functools import partial

from msgspec.structs import replace
from torch import Tensor

from shardkeep.coordinator.peers import Handler, Peers
from shardkeep.engine.items import tensor_item
from shardkeep.engine.job import Job, Source
from shardkeep.engine.view_reader import copy_piece, place_of
from shardkeep.interfaces.format import OwnState, WriteItem
from shardkeep.planner.boxes import Box
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path
from shardkeep.planner.relayout import Relayout
from shardkeep.planner.transforms import Views
from shardkeep.planner.views import Piece
from shardkeep.tensors.memory import DTYPES, allocate_temporary, clear


def rearranged(job: Job, views: Views) -> Job:
    """Return a job that writes `views` in place of the tensors of `job`.

    A tensor that is only renamed keeps its items. The others are fetched piece by piece as they are written.
    """
    relayout = Relayout(job.catalog, views, job.world_size)
    catalog, source = relayout.catalog, _ViewSource(job.source, relayout)
    attachments = {**job.attachments, "made_from": relayout.origins}
    result = dataclasses.replace(job, catalog=catalog, source=source, attachments=attachments)
    indexes = {
        relayout.kept[e.path].path: i for i, e in enumerate(catalog.entries) if e.path in relayout.kept
    }
    items = [
        replace(item, entry=catalog.entries[index], index=index)
        for item in job.items
        if (index := indexes.get(item.entry.path)) is not None
    ]
    # A strong reference would make a cycle, which keeps the tensors alive until a GC run.
    owner = weakref.proxy(result)
    for index, entry in enumerate(catalog.entries):
        if entry.path in relayout.views:
            pieces = catalog.pieces_held(entry, job.rank)
            fetch = partial(_fetch_one, owner, entry)
            items += [tensor_item(entry, box, fetch, index) for box, rank, _ in pieces if rank == job.rank]
    result.items = sorted(items, key=lambda item: item.index)

    def moved(item: WriteItem) -> WriteItem:
        return replace(item, index=indexes[job.catalog.entries[item.index].path])

    result.own = [OwnState(own.rank, own.catalog, list(map(moved, own.items))) for own in job.own]
    return result


def _fetch_one(job: Job, entry: Entry, box: Box) -> Tensor:
    return job.fetch([(entry, box)])[0]


class _ViewSource:
    """The `Source` of a rearranged job, which takes its data from the source of the original job."""

    def __init__(self, inner: Source, relayout: Relayout) -> None:
        self._inner = inner
        self._kept: Mapping[Path, Entry] = relayout.kept
        self._views = relayout.views
        self._sources = relayout.sources

    @property
    def handler(self) -> Handler | None:
        return self._inner.handler

    def fetch_value(self, peers: Peers | None, entry: Entry) -> bytes:
        return self._inner.fetch_value(peers, self._kept[entry.path])

    def fetch(self, peers: Peers | None, wanted: Sequence[tuple[Entry, Box]]) -> list[Tensor]:
        plans: list[list[Piece] | None] = []
        asks: list[tuple[Entry, Box]] = []
        for entry, box in wanted:
            path = entry.alias or entry.path
            plans.append(pieces := self._views[path].within(box) if path in self._views else None)
            if pieces is None:
                asks.append((self._kept[path], box))
            asks += [(self._sources[p.source], p.source_box) for p in pieces or () if _is_dense(p)]
        fetched = iter(self._inner.fetch(peers, asks))
        results = []
        for (entry, box), pieces in zip(wanted, plans, strict=True):
            if pieces is None:
                results.append(next(fetched))
                continue
            dense = [(piece, next(fetched)) for piece in pieces if _is_dense(piece)]
            results.append(self._assemble(peers, entry, box, dense, [p for p in pieces if not _is_dense(p)]))
        return results

    def _assemble(
        self,
        peers: Peers | None,
        entry: Entry,
        box: Box,
        dense: list[tuple[Piece, Tensor]],
        sparse: list[Piece],
    ) -> Tensor:
        result = allocate_temporary(box.sizes, DTYPES[entry.dtype])
        if (
            len(dense) == 1
            and dense[0][0].numel == box.numel
            and place_of(dense[0][0], result, box).is_contiguous()
        ):
            return dense[0][1].view(box.sizes)
        if sum(piece.numel for piece in (*(piece for piece, _ in dense), *sparse)) < box.numel:
            clear(result)
        for piece, tensor in dense:
            copy_piece(piece, tensor, result, box)
        for piece in (part for whole in sparse for part in whole.bounded(box.numel)):
            [tensor] = self._inner.fetch(peers, [(self._sources[piece.source], piece.source_box)])
            copy_piece(piece, tensor, result, box)
        return result


def _is_dense(piece: Piece) -> bool:
    """Whether fetching the piece's `source_box` takes no more memory than the piece itself."""
    return piece.source_box.numel == piece.numel
