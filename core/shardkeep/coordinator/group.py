"""The coordinator of a process group: what lasts from one operation to the next."""

from __future__ import annotations

import itertools
import math
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import xxhash

from shardkeep.coordinator.board import Board
from shardkeep.coordinator.operation import Operation
from shardkeep.errors import CheckpointError
from shardkeep.planner.catalog import Catalog, Entry
from shardkeep.planner.merge import Purpose, merge
from shardkeep.planner.negotiation import Negotiation, PlanCache

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from shardkeep.coordinator.link import Link


class Coordinator:
    """One rank's end of a group. `store` is a `torch.distributed.Store` that only this group uses."""

    def __init__(self, store: Any, rank: int, global_ranks: Sequence[int]) -> None:
        self.rank = rank
        self.size = len(global_ranks)
        self.group_ranks = {global_rank: rank for rank, global_rank in enumerate(global_ranks)}
        """The group's number for each of its members' global ranks."""
        self.board = Board(store, rank)
        self.epoch = 0
        """One more than the number of the last operation that failed here. Older links may be broken."""
        self._numbers = itertools.count()
        self._parts = itertools.count()
        self._plans = PlanCache()
        self._links: dict[tuple[int, str], tuple[threading.Lock, list[Link]]] = {}
        self._lock = threading.Lock()

    def begin(self, action: str, timeout: float, *, collective: bool = True) -> Operation:
        """Start an operation. Ranks must start their collective ones in the same order."""
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise CheckpointError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        self.board.patience = timeout
        if self.size == 1 or not collective:
            return Operation(action, timeout)
        from shardkeep.coordinator.rounds import GroupOperation

        return GroupOperation(self, action, timeout)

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

    def next_part(self) -> int:
        """Counts this rank's saves with `collective=False`."""
        return next(self._parts)

    def failed(self, number: int) -> None:
        self.epoch = max(self.epoch, number + 1)

    def link(self, ranks: tuple[int, ...], epoch: int, operation: Operation, purpose: str = "") -> Link:
        """The link among `ranks`, made on first use and again after a failure. Collective over them."""
        from shardkeep.coordinator.link import Link

        name = purpose + xxhash.xxh3_64_hexdigest(repr(ranks).encode())
        with self._lock:
            # A background save may still be using the links from before the last failure.
            live = sorted({epoch, *(known for known, _ in self._links)})[-2:]
            self._links = {key: slot for key, slot in self._links.items() if key[0] in (epoch, *live)}
            building, built = self._links.setdefault((epoch, name), (threading.Lock(), []))
        with building:
            if not built:
                prefix = f"shardkeep/{self.board.launch()}/link/{epoch}/{name}"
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
                store.clone(), group.rank(), dist.get_process_group_ranks(group)
            )
        return _coordinators[group]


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
