"""The coordinator of a process group: what lasts from one operation to the next."""

from __future__ import annotations

import itertools
import math
import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import xxhash

from shardkeep.coordinator.board import Board
from shardkeep.coordinator.launch import Launch
from shardkeep.coordinator.operation import Operation
from shardkeep.errors import CheckpointError
from shardkeep.planner.catalog import Catalog, Entry
from shardkeep.planner.merge import Purpose, merge
from shardkeep.planner.negotiation import Negotiation, PlanCache

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from shardkeep.coordinator.link import Link

OPERATIONS_PER_CALL = 2
"""A save to two tiers is one call with two operations."""


@dataclass
class Call:
    """One collective call of the program. Its identity is the launch's name and `number`.

    Every rank numbers its own calls, so the n-th call of one rank meets only the n-th call of the others.
    """

    number: int
    collectives: int = 0
    """How many collectives this rank had issued on the job's own process group. 0 if that is unknown."""


class Coordinator:
    """One rank's end of a group. `store` is a `torch.distributed.Store` that only this group uses.

    `launch` is a name that the ranks already share, if they do. `collectives` gives `Call.collectives`.
    """

    def __init__(
        self,
        store: Any,
        rank: int,
        global_ranks: Sequence[int],
        launch: str = "",
        collectives: Callable[[], int] = int,
    ) -> None:
        self.rank = rank
        self.size = len(global_ranks)
        self.group_ranks = {global_rank: rank for rank, global_rank in enumerate(global_ranks)}
        """The group's number for each of its members' global ranks."""
        self.board = Board(store, rank)
        self.launch = Launch(self.board, rank, self.size, launch)
        self.link_generation = 0
        """Links of a lower generation were used by an operation that failed, and may be broken."""
        self._collectives = collectives
        self._numbers = itertools.count(0, OPERATIONS_PER_CALL)
        self._parts: Counter[str] = Counter()
        self._plans = PlanCache()
        self._links: dict[tuple[int, str], tuple[threading.Lock, list[Link]]] = {}
        self._lock = threading.Lock()

    def begin(self, action: str, timeout: float, *, collective: bool = True) -> Operation:
        """Start a call of one operation. Ranks must start their collective calls in the same order."""
        return self.begin_several(1, action, timeout, collective=collective)[0]

    def begin_several(
        self, count: int, action: str, timeout: float, *, collective: bool = True
    ) -> list[Operation]:
        """Start a call whose operations run side by side. The first must be the first to hold a round."""
        assert count <= OPERATIONS_PER_CALL
        # The number is taken before anything can fail, so that every rank counts the call.
        call = Call(self.next_number(), self._collectives()) if collective and self.size > 1 else None
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise CheckpointError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        self.board.patience = timeout
        if call is None:
            return [Operation(action, timeout) for _ in range(count)]
        from shardkeep.coordinator.rounds import GroupOperation

        self.launch.join(action, timeout)
        return [GroupOperation(self, call, index, action, timeout) for index in range(count)]

    def plan(
        self,
        operation: Operation,
        catalog: Callable[[], Catalog],
        purpose: Purpose,
        fingerprint: Callable[[Entry], bytes] | None = None,
        steps: deque[Callable[[], None]] | None = None,
    ) -> Catalog:
        """Collective: the group's catalog, from the one that each rank has once it has run its `steps`."""
        steps = steps or deque()
        if self.size == 1:
            operation.barrier(steps)
            return merge([(catalog(), [0])], 1, purpose).catalog
        negotiation = cache(lambda: Negotiation(catalog(), self.rank, self._plans, purpose, fingerprint))
        while True:
            reply = operation.agree_after(
                steps, lambda: negotiation().proposal(), lambda m: negotiation().decide(m)
            )
            if (agreed := negotiation().accept(reply)) is not None:
                return agreed

    def next_number(self) -> int:
        return next(self._numbers)

    def next_part(self, name: str) -> int:
        """Counts this rank's saves with `collective=False` under one name."""
        with self._lock:
            self._parts[name] += 1
            return self._parts[name]

    def retire_links(self, generation: int) -> None:
        self.link_generation = max(self.link_generation, generation + 1)

    def link(self, ranks: tuple[int, ...], generation: int, operation: Operation, purpose: str = "") -> Link:
        """The link among `ranks`, made on first use and again after a failure. Collective over them."""
        from shardkeep.coordinator.link import Link

        name = purpose + xxhash.xxh3_64_hexdigest(repr(ranks).encode())
        with self._lock:
            # A background save may still be using the links from before the last failure.
            live = sorted({generation, *(known for known, _ in self._links)})[-2:]
            self._links = {key: slot for key, slot in self._links.items() if key[0] in (generation, *live)}
            building, built = self._links.setdefault((generation, name), (threading.Lock(), []))
        with building:
            if not built:
                prefix = f"shardkeep/{self.launch.name}/link/{generation}/{name}"
                built.append(Link(self.board.store, prefix, ranks, self.rank, operation))
        return built[0]


_coordinators: weakref.WeakKeyDictionary[Any, Coordinator] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def alone() -> Coordinator:
    """The coordinator for work of this process alone."""
    return Coordinator(None, 0, [0])


def coordinator_of(group: ProcessGroup | None) -> Coordinator:
    """The coordinator of `group`: by default the world, or this process alone when there is none."""
    dist: Any = sys.modules.get("torch.distributed")
    if group is None and not (dist and dist.is_available() and dist.is_initialized()):
        return alone()
    group = dist.group.WORLD if group is None else _require_group(group)
    with _lock:
        if group not in _coordinators:
            assert group is not None
            # A client of our own: training may block the group's client for as long as it likes.
            store: Any = group.get_group_store()
            _coordinators[group] = Coordinator(
                store.clone(),
                group.rank(),
                dist.get_process_group_ranks(group),
                collectives=partial(_collectives_on, weakref.ref(group)),
            )
        return _coordinators[group]


def _collectives_on(reference: Callable[[], Any]) -> int:
    try:
        return int(reference()._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        # The group is destroyed, or its backend does not count.
        return 0


def _require_group(group: Any) -> ProcessGroup:
    import torch.distributed as dist

    if isinstance(group, dist.DeviceMesh):
        if group.ndim > 1:
            raise CheckpointError(
                f"group is a mesh of {group.ndim} dimensions, which has no one process group. Pass "
                "mesh.get_group(name) for one dimension, or leave group out to use every rank."
            )
        group = group.get_group()
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise CheckpointError(
            f"Global rank {dist.get_rank()} is not in the group. Only its members make this call."
        )
    if not isinstance(group, dist.ProcessGroup):
        raise CheckpointError(f"group must be one process group, not {type(group).__name__}.")
    return group
