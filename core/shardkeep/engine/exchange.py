"""The replica exchange of a load: one replica reads each piece from storage and sends it to the others."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from enum import IntFlag, auto
from functools import partial, reduce
from itertools import zip_longest
from operator import or_

from torch import Tensor

from shardkeep.coordinator.operation import POLL, Operation
from shardkeep.coordinator.peers import Peers
from shardkeep.engine import transfer
from shardkeep.engine.items import view_of
from shardkeep.engine.reading import Fill, Loader, Reads
from shardkeep.engine.shared_blocks import SharedBlocks
from shardkeep.engine.workers import Pool
from shardkeep.interfaces.format import Reader
from shardkeep.interfaces.store import Buffer
from shardkeep.planner.boxes import Box
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path
from shardkeep.tensors.shards import Shard

logger = logging.getLogger("shardkeep")

_MIN_EXCHANGE_BYTES = 16 << 10
"""Replicas that share fewer bytes each read them from storage, since connecting would cost more."""
_REQUEST_THREADS = 2
_FILLS_AT_ONCE = 4_000
"""Reads are planned in batches, which bounds the memory for locating them."""
MAX_SUBGROUP_SIZE = 64
"""Larger sets of replicas are split, because a rank has a connection and threads for each rank it serves."""

Subgroup = tuple[int, ...]
"""Ranks that hold the same boxes and exchange them with each other."""


class _Needs(IntFlag):
    """What a rank reports before the reads. The group acts on the union."""

    SHARED_BLOCKS = auto()
    NO_SHARED_BLOCKS = auto()
    LINK_FOR_BLOCKS = auto()
    LINK_FOR_REPLICAS = auto()


class Exchange:
    """Fills one rank's tensors in a load. `plan` says which ranks want each box, and which rank reads it.

    Call `add` for each tensor, then `locate`, and then `agree`. `blocks` is None if this rank cannot share.
    """

    def __init__(
        self,
        operation: Operation,
        workers: Pool,
        loader: Loader,
        plan: Catalog | None,
        blocks: SharedBlocks | None,
    ) -> None:
        self._operation = operation
        self._blocks = blocks
        self._pulls: dict[Subgroup, dict[int, list[transfer.Pull]]] = {}
        self._pulled: list[tuple[Reader, Fill]] = []
        self._reads: list[Reads] = []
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

    def locate(self) -> None:
        """Find the stored chunks of the shards that this rank reads, and change no tensor yet."""
        for subgroup, pieces in self._shared.items():
            together = (
                len(subgroup) > 1 and sum(fill.tensor.nbytes for *_, fill in pieces) >= _MIN_EXCHANGE_BYTES
            )
            by_rank = self._pulls.setdefault(subgroup, {}) if together else {}
            for index, rank, reader, fill in pieces:
                if together and rank != self._operation.rank:
                    by_rank.setdefault(rank, []).append((index, fill.box, fill.tensor))
                    self._pulled.append((reader, fill))
                else:
                    self._fills_of(reader).append(fill)
                    self._served.setdefault(index, []).append(fill)
        self._reads = self._operation.watch(self._plan_reads)

    def agree(self) -> Callable[[], None]:
        """Collective: once every rank has located its shards, decide what the ranks send each other.

        Return the function that fills the shards. That function is collective over each subgroup.
        """
        operation, blocks = self._operation, self._blocks
        needs = _Needs(operation.agree(bytes([self._needs()]), _union)[0])
        if _Needs.SHARED_BLOCKS not in needs or _Needs.NO_SHARED_BLOCKS in needs:
            blocks = None
        if _Needs.LINK_FOR_REPLICAS in needs or (blocks and _Needs.LINK_FOR_BLOCKS in needs):
            subgroups = {*self._pulls, *([blocks.subgroup] if blocks and len(blocks.subgroup) > 1 else [])}
            if problem := operation.try_to_connect(subgroups):
                blocks = None
                self._read_everything(problem)
        if blocks:
            blocks.take(self._reads)
        done = self._mark_read if self._pulls else None
        tasks = [task for reads in self._reads for task in self._loader.tasks_of(reads, done)]
        return partial(self._run, blocks, tasks, self._pulls)

    def _needs(self) -> _Needs:
        operation, blocks, needs = self._operation, self._blocks, _Needs(0)
        if not all(map(operation.is_connected, self._pulls)):
            needs |= _Needs.LINK_FOR_REPLICAS
        if blocks is None:
            return needs | _Needs.NO_SHARED_BLOCKS
        if len(blocks.subgroup) > 1 and not operation.is_connected(blocks.subgroup):
            needs |= _Needs.LINK_FOR_BLOCKS
        return needs | _Needs.SHARED_BLOCKS if blocks.is_worthwhile(self._reads) else needs

    def _read_everything(self, problem: str) -> None:
        """Collective: plan to read from the store what other ranks would have sent."""
        if self._operation.rank == 0:
            logger.warning(
                "Each rank reads all of its data from the store, which is slower. To skip the attempt to "
                'connect, pass options={"exchange": False}. %s',
                problem,
            )
        self._fills, self._pulls = {}, {}
        for reader, fill in self._pulled:
            self._fills_of(reader).append(fill)
        self._reads += self._operation.watch(self._plan_reads)
        self._operation.barrier()

    def _run(
        self,
        blocks: SharedBlocks | None,
        reads: list[Callable[[], None]],
        pulls: dict[Subgroup, dict[int, list[transfer.Pull]]],
    ) -> None:
        if blocks:
            blocks.run(self._loader)
        if not pulls:
            self._workers.run(reads)
            return
        with ExitStack() as stack:
            # Leaving a subgroup's block waits for its other ranks, so all ranks use the same order.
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

    def _plan_reads(self) -> list[Reads]:
        batches = (
            (reader, fills[start : start + _FILLS_AT_ONCE])
            for reader, fills in self._fills.values()
            for start in range(0, len(fills), _FILLS_AT_ONCE)
        )
        return [
            self._loader.plan(
                fills, reader.locate([(f.entry, f.box) for f in fills]), sharing=bool(self._blocks)
            )
            for reader, fills in batches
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


def _union(messages: list[bytes]) -> bytes:
    return bytes([reduce(or_, (message[0] for message in set(messages)))])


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
