"""Assembles whole tensors, or any boxes of them, from the ranks that hold the shards, during a save."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

from torch import Tensor

from shardkeep.coordinator.peers import Handler, Peers
from shardkeep.engine import transfer
from shardkeep.engine.items import view_of
from shardkeep.interfaces.store import Buffer
from shardkeep.planner.boxes import Box
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path
from shardkeep.tensors.memory import DTYPES, allocate_temporary, copy, to_host
from shardkeep.tensors.shards import Leaf, Shard


class Gatherer:
    """The `job.Source` of a save: takes data from this rank's `leaves`, or requests it from other ranks.

    `leaves` must include every piece that `catalog` assigns to this rank.
    """

    def __init__(self, catalog: Catalog, leaves: Mapping[Path, Leaf], rank: int, slab: int) -> None:
        self._catalog = catalog
        self._leaves = leaves
        self._rank = rank
        self._slab = slab

    @property
    def handler(self) -> Handler | None:
        # Storing the bound method would make a reference cycle, which keeps the tensors alive until a GC run.
        return self._answer

    def fetch(self, peers: Peers | None, wanted: Sequence[tuple[Entry, Box]]) -> list[Tensor]:
        results = []
        pulls: dict[int, list[transfer.Pull]] = {}
        for asked, box in wanted:
            index = self._indexes[asked.alias or asked.path]
            entry = self._catalog.entries[index]
            dtype = DTYPES[entry.dtype]
            shards = self._shards(entry)
            if any(shard.box.intersect(box) == box for shard in shards):
                results.append(to_host(view_of(shards, box), dtype))
                continue
            results.append(result := allocate_temporary(box.sizes, dtype))
            for piece, rank in self._catalog.pieces(entry, box) if box.numel else ():
                shared = piece.intersect(box)
                assert shared is not None
                target = result[shared.within(box)]
                if rank == self._rank or any(shard.box.intersect(shared) == shared for shard in shards):
                    copy(target, view_of(shards, shared))
                else:
                    pulls.setdefault(rank, []).append((index, shared, target))
        # Each rank starts with the next higher rank, so that the ranks do not all ask rank 0 first.
        for rank in sorted(pulls, key=lambda rank: (rank < self._rank, rank)):
            assert peers is not None, "the format must set Format.gathers"
            for batch in transfer.batches(pulls[rank], self._slab):
                transfer.pull(peers, rank, batch)
        return results

    def fetch_value(self, peers: Peers | None, entry: Entry) -> bytes:
        if (leaf := self._leaves.get(entry.path)) and isinstance(leaf.data, bytes):
            return leaf.data
        assert peers is not None, "the format must set Format.gathers"
        ask = partial(peers.ask, self._catalog.writer(entry))
        return transfer.pull_values(ask, [self._indexes[entry.path]])[0]

    def _answer(self, rank: int, request: bytes) -> Buffer:
        entries = self._catalog.entries
        return transfer.answer(
            request,
            lambda wanted: (view_of(self._shards(entries[w.index]), w.box) for w in wanted),
            lambda indexes: [self.fetch_value(None, entries[index]) for index in indexes],
        )

    def _shards(self, entry: Entry) -> Sequence[Shard]:
        leaf = self._leaves.get(entry.path)
        if leaf is None or isinstance(leaf.data, bytes):
            return ()
        # A module buffer may differ between replicas, so only the copy of its assigned writer is used.
        return () if entry.buffer and not self._is_writer(entry) else leaf.data

    def _is_writer(self, entry: Entry) -> bool:
        return any(rank == self._rank for _, rank, _ in self._catalog.pieces_held(entry, self._rank))

    @cached_property
    def _indexes(self) -> dict[Path, int]:
        return {entry.path: index for index, entry in enumerate(self._catalog.entries)}
