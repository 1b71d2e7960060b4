"""The replica exchange of a load: one replica reads each piece from storage and sends it to the others."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest

from torch import Tensor

from shardkeep.coordinator.operation import POLL, Operation
from shardkeep.coordinator.peers import Peers
from shardkeep.engine import transfer
from shardkeep.engine.items import view_of
from shardkeep.engine.reading import Fill, Loader
from shardkeep.engine.workers import Pool
from shardkeep.interfaces.format import Reader
from shardkeep.interfaces.store import Buffer
from shardkeep.planner.boxes import Box
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path
from shardkeep.tensors.shards import Shard

_MIN_EXCHANGE_BYTES = 16 << 10
"""Replicas that share fewer bytes each read them from storage, since connecting would cost more."""
_REQUEST_THREADS = 2
MAX_SUBGROUP_SIZE = 64
"""Larger sets of replicas are split, because a rank has a connection and threads for each rank it serves."""

Subgroup = tuple[int, ...]
"""Ranks that hold the same boxes and exchange them with each other."""


class Exchange:
    """Fills one rank's tensors in a load. `plan` says which ranks want each box, and which rank reads it."""

    def __init__(self, operation: Operation, workers: Pool, loader: Loader, plan: Catalog | None) -> None:
        self._operation = operation
        self._workers = workers
        self._loader = loader
        self._plan = plan
        self._indexes = {entry.path: index for index, entry in enumerate(plan.entries)} if plan else {}
        self._fills: dict[int, tuple[Reader, list[Fill]]] = {}
        self._shared: dict[Subgroup, list[tuple[int, int, Reader, Fill]]] = {}
        self._subgroups: dict[int, tuple[Sequence[int], Subgroup, dict[int, int]]] = {}
        self._served: dict[int, list[Fill]] = {}
        self._ready = threading.Condition()

    def add(
        self, reader: Reader, entry: Entry, shards: Sequence[Shard], path: Path | None, keeps_gaps: bool
    ) -> None:
        """Register `shards` to be filled from the saved `entry`.

        `path` is the tensor's path in the plan, or None if this rank must read the shards itself.
        """
        index = self._indexes.get(path) if path else None
        if self._plan is None or index is None or self._plan.entries[index].kind == "own":
            fills = self._fills_of(reader)
            for shard in shards:
                fills.append(Fill(entry, shard.box, shard.tensor, 0, keeps_gaps))
            return
        for box, rank, holders in self._plan.pieces_held(self._plan.entries[index], self._operation.rank):
            if id(holders) not in self._subgroups:
                self._subgroups[id(holders)] = holders, *_subgroup_of(self._operation.rank, holders)
            _, subgroup, substitutes = self._subgroups[id(holders)]
            fill = Fill(entry, box, view_of(shards, box), 0, keeps_gaps)
            self._shared.setdefault(subgroup, []).append((index, substitutes.get(rank, rank), reader, fill))

    def prepare(self) -> Callable[[], None]:
        """Find the stored chunks of all registered shards, and change no tensor yet.

        Return the function that fills the shards, from storage or from replicas. That function is collective
        over each subgroup.
        """
        pulls: dict[Subgroup, dict[int, list[transfer.Pull]]] = {}
        for subgroup, pieces in self._shared.items():
            together = (
                len(subgroup) > 1 and sum(fill.tensor.nbytes for *_, fill in pieces) >= _MIN_EXCHANGE_BYTES
            )
            by_rank = pulls.setdefault(subgroup, {}) if together else {}
            for index, rank, reader, fill in pieces:
                if together and rank != self._operation.rank:
                    by_rank.setdefault(rank, []).append((index, fill.box, fill.tensor))
                else:
                    self._fills_of(reader).append(fill)
                    self._served.setdefault(index, []).append(fill)
        reads = self._operation.watch(partial(self._read_tasks, self._mark_read if pulls else None))
        return partial(self._run, reads, pulls)

    def _run(
        self, reads: list[Callable[[], None]], pulls: dict[Subgroup, dict[int, list[transfer.Pull]]]
    ) -> None:
        if not pulls:
            self._workers.run(reads)
            return
        with ExitStack() as stack:
            # Connecting blocks, so all ranks connect their subgroups in sorted order to avoid a deadlock.
            peers = {
                subgroup: stack.enter_context(self._operation.serve(subgroup, self._answer))
                for subgroup in sorted(pulls)
            }
            asks = self._request_tasks(peers, pulls)
            self._workers.side_by_side(
                [partial(self._workers.run, reads), partial(self._workers.run, asks, _REQUEST_THREADS)]
            )

    def _fills_of(self, reader: Reader) -> list[Fill]:
        if id(reader) not in self._fills:
            self._fills[id(reader)] = reader, []
        return self._fills[id(reader)][1]

    def _read_tasks(self, done: Callable[[Sequence[Fill]], None] | None) -> list[Callable[[], None]]:
        return [
            task
            for reader, fills in self._fills.values()
            for task in self._loader.tasks(fills, reader.locate([(f.entry, f.box) for f in fills]), done)
        ]

    def _request_tasks(
        self, peers: dict[Subgroup, Peers], pulls: dict[Subgroup, dict[int, list[transfer.Pull]]]
    ) -> list[Callable[[], None]]:
        """Return a task for each request, alternating between the ranks because they all read in parallel."""
        queues = [
            [
                partial(transfer.pull, peers[subgroup], rank, batch)
                for batch in transfer.batches(wanted, self._workers.slab)
            ]
            for subgroup, by_rank in pulls.items()
            for rank, wanted in sorted(
                by_rank.items(), key=lambda item: (item[0] < self._operation.rank, item[0])
            )
        ]
        return [ask for turn in zip_longest(*queues) for ask in turn if ask is not None]

    def _mark_read(self, fills: Sequence[Fill]) -> None:
        with self._ready:
            for fill in fills:
                fill.pending -= 1
            self._ready.notify_all()

    def _answer(self, rank: int, request: bytes) -> Buffer:
        return transfer.answer(request, lambda wanted: (self._await_box(w.index, w.box) for w in wanted))

    def _await_box(self, index: int, box: Box) -> Tensor:
        """Wait until this rank has read `box` from storage, and return a view of the loaded data."""
        fill = next(fill for fill in self._served[index] if fill.box.intersect(box))
        with self._ready:
            while fill.pending:
                self._ready.wait(POLL)
                self._operation.raise_if_failed()
        return view_of([Shard(fill.box, fill.tensor)], box)


def _subgroup_of(rank: int, holders: Sequence[int]) -> tuple[Subgroup, dict[int, int]]:
    """Return the subgroup of `holders` that includes `rank`, and the substitute readers in that subgroup.

    When `holders` is split, every subgroup reads all pieces. The mapping then gives, for each holder, the
    rank of this subgroup that reads the pieces planned for that holder. Otherwise the mapping is empty.
    """
    everyone = tuple(sorted(holders))
    if len(everyone) <= MAX_SUBGROUP_SIZE:
        return everyone, {}
    count = -(-len(everyone) // MAX_SUBGROUP_SIZE)
    subgroups = (
        everyone[n * len(everyone) // count : (n + 1) * len(everyone) // count] for n in range(count)
    )
    subgroup = next(subgroup for subgroup in subgroups if rank in subgroup)
    return subgroup, {holder: subgroup[position % len(subgroup)] for position, holder in enumerate(everyone)}
