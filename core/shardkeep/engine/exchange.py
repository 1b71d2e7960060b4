"""Loading replicated tensors: each piece is read by one of its holders, and sent to the others."""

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

_WORTH_A_LINK = 16 << 10
"""Replicas that share less than this each read it: step counts alone should not connect every rank."""
_ASKING_THREADS = 2
MAX_TEAM = 64
"""Each rank has a connection and a thread for each other in its team, so more replicas form several teams."""

Team = tuple[int, ...]


class Exchange:
    """One rank's reads. `plan` says which ranks want the same boxes, and which of them reads each."""

    def __init__(self, operation: Operation, workers: Pool, loader: Loader, plan: Catalog | None) -> None:
        self._operation = operation
        self._workers = workers
        self._loader = loader
        self._plan = plan
        self._indexes = {entry.path: index for index, entry in enumerate(plan.entries)} if plan else {}
        self._fills: dict[int, tuple[Reader, list[Fill]]] = {}
        self._shared: dict[Team, list[tuple[int, int, Reader, Fill]]] = {}
        self._teams: dict[int, tuple[Sequence[int], Team, dict[int, int]]] = {}
        self._served: dict[int, list[Fill]] = {}
        self._ready = threading.Condition()

    def add(self, reader: Reader, entry: Entry, shards: Sequence[Shard], path: Path | None) -> None:
        """Fill `shards` from a saved entry. `path` is what the plan calls them, if it has them."""
        index = self._indexes.get(path) if path else None
        if self._plan is None or index is None or self._plan.entries[index].kind == "own":
            fills = self._fills_of(reader)
            for shard in shards:
                fills.append(Fill(entry, shard.box, shard.tensor))
            return
        for box, rank, holders in self._plan.pieces_held(self._plan.entries[index], self._operation.rank):
            if id(holders) not in self._teams:
                self._teams[id(holders)] = holders, *_team_of(self._operation.rank, holders)
            _, team, stand_ins = self._teams[id(holders)]
            fill = Fill(entry, box, view_of(shards, box))
            self._shared.setdefault(team, []).append((index, stand_ins.get(rank, rank), reader, fill))

    def run(self) -> None:
        """Collective over each set of replicas."""
        pulls: dict[Team, dict[int, list[transfer.Pull]]] = {}
        for team, pieces in self._shared.items():
            together = len(team) > 1 and sum(fill.tensor.nbytes for *_, fill in pieces) >= _WORTH_A_LINK
            by_rank = pulls.setdefault(team, {}) if together else {}
            for index, rank, reader, fill in pieces:
                if together and rank != self._operation.rank:
                    by_rank.setdefault(rank, []).append((index, fill.box, fill.tensor))
                else:
                    self._fills_of(reader).append(fill)
                    self._served.setdefault(index, []).append(fill)
        reads = self._operation.watch(partial(self._reads, self._done if pulls else None))
        if not pulls:
            self._workers.run(reads)
            return
        with ExitStack() as stack:
            # Every rank joins its teams in the same order, so none waits for a rank that waits for it.
            peers = {
                team: stack.enter_context(self._operation.serve(team, self._answer)) for team in sorted(pulls)
            }
            asks = self._asks(peers, pulls)
            self._workers.side_by_side(
                [partial(self._workers.run, reads), partial(self._workers.run, asks, _ASKING_THREADS)]
            )

    def _fills_of(self, reader: Reader) -> list[Fill]:
        if id(reader) not in self._fills:
            self._fills[id(reader)] = reader, []
        return self._fills[id(reader)][1]

    def _reads(self, done: Callable[[Sequence[Fill]], None] | None) -> list[Callable[[], None]]:
        return [
            task
            for reader, fills in self._fills.values()
            for task in self._loader.tasks(fills, reader.locate([(f.entry, f.box) for f in fills]), done)
        ]

    def _asks(
        self, peers: dict[Team, Peers], pulls: dict[Team, dict[int, list[transfer.Pull]]]
    ) -> list[Callable[[], None]]:
        """One request to each rank in turn, since they all read at the same time."""
        queues = [
            [
                partial(transfer.pull, peers[team], rank, batch)
                for batch in transfer.batches(wanted, self._workers.slab)
            ]
            for team, by_rank in pulls.items()
            for rank, wanted in sorted(
                by_rank.items(), key=lambda item: (item[0] < self._operation.rank, item[0])
            )
        ]
        return [ask for turn in zip_longest(*queues) for ask in turn if ask is not None]

    def _done(self, fills: Sequence[Fill]) -> None:
        with self._ready:
            for fill in fills:
                fill.pending -= 1
            self._ready.notify_all()

    def _answer(self, rank: int, request: bytes) -> Buffer:
        return transfer.answer(request, lambda asks: (self._once_read(ask.index, ask.box) for ask in asks))

    def _once_read(self, index: int, box: Box) -> Tensor:
        fill = next(fill for fill in self._served[index] if fill.box.intersect(box))
        with self._ready:
            while fill.pending:
                self._ready.wait(POLL)
                self._operation.raise_if_failed()
        return view_of([Shard(fill.box, fill.tensor)], box)


def _team_of(rank: int, holders: Sequence[int]) -> tuple[Team, dict[int, int]]:
    """The replicas that `rank` exchanges with and, if that is not all, who of them reads for each replica."""
    everyone = tuple(sorted(holders))
    if len(everyone) <= MAX_TEAM:
        return everyone, {}
    count = -(-len(everyone) // MAX_TEAM)
    teams = (everyone[n * len(everyone) // count : (n + 1) * len(everyone) // count] for n in range(count))
    team = next(team for team in teams if rank in team)
    return team, {holder: team[position % len(team)] for position, holder in enumerate(everyone)}
