"""The coordinator of each process group, which starts the group's operations and agrees on their plans."""

from __future__ import annotations

import math
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Protocol

import msgspec
import xxhash

from shardkeep.coordinator.member import OPERATIONS_PER_CALL, Call, Member
from shardkeep.coordinator.operation import Operation
from shardkeep.errors import CheckpointError
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.merge import Purpose, merge
from shardkeep.planner.negotiation import Negotiation, PlanCache
from shardkeep.planner.replicas import Fingerprints

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Piggyback(Protocol):
    """A second question that the first round of a plan carries, which saves a round."""

    def message(self, expected: Catalog | None) -> bytes:
        """Return this rank's message. `expected` is the cached plan for its state, if there is one."""

    def decide(self, messages: list[bytes], as_expected: bool) -> bytes:
        """On rank 0. `as_expected` says whether the plan is agreed, and is what all ranks expected."""

    def accept(self, reply: bytes) -> None: ...


_decode_pair = msgspec.msgpack.Decoder(tuple[bytes, bytes]).decode


class Coordinator(Member):
    """Starts this rank's operations in one group. Every rank of the group has its own instance.

    `collectives` returns how many collectives this rank has issued on the process group so far.
    """

    def __init__(
        self,
        store: Any,
        rank: int,
        global_ranks: Sequence[int],
        launch: str = "",
        collectives: Callable[[], int] = int,
    ) -> None:
        super().__init__(store, rank, len(global_ranks), launch)
        self.group_ranks = {global_rank: rank for rank, global_rank in enumerate(global_ranks)}
        """Maps each member's global rank to its rank in the group."""
        self._collectives = collectives
        self._plans = PlanCache()
        self._subgroups: dict[tuple[int, ...], Coordinator] = {}

    def among(self, ranks: tuple[int, ...]) -> Coordinator:
        """Return the coordinator for `ranks` only, which include this one. Its rank 0 is the first of them.

        It numbers its calls separately, so the group's call numbers stay equal on all ranks.
        """
        import torch.distributed as dist

        with self._lock:
            if ranks not in self._subgroups:
                name = xxhash.xxh3_128_hexdigest(repr(ranks).encode())
                store = dist.PrefixStore(f"shardkeep/among/{name}", self.kv.store)
                global_ranks = [*self.group_ranks]
                self._subgroups[ranks] = Coordinator(
                    store,
                    ranks.index(self.rank),
                    [global_ranks[rank] for rank in ranks],
                    "",
                    self._collectives,
                )
            return self._subgroups[ranks]

    def begin(self, action: str, timeout: float, *, collective: bool = True) -> Operation:
        """Start a call that has one operation. All ranks must start collective calls in the same order."""
        return self.begin_several(1, action, timeout, collective=collective)[0]

    def begin_several(
        self, count: int, action: str, timeout: float, *, collective: bool = True
    ) -> list[Operation]:
        """Start a call that has `count` operations, which may run concurrently.

        The first operation must run a round before the others do, because that round may renumber the call.
        """
        assert count <= OPERATIONS_PER_CALL
        # The number is taken before anything can fail, so that every rank counts the call.
        call = Call(self.next_number(), self._collectives()) if collective and self.size > 1 else None
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise CheckpointError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        self.kv.timeout = timeout
        if call is None:
            return [Operation(action, timeout) for _ in range(count)]
        # `rounds` imports torch, which a single-process operation may never need.
        from shardkeep.coordinator.rounds import GroupOperation

        self.launch.join(action, timeout)
        return [GroupOperation(self, call, index, action, timeout) for index in range(count)]

    def plan(
        self,
        operation: Operation,
        catalog: Callable[[], Catalog],
        purpose: Purpose,
        fingerprint: Fingerprints | None = None,
        steps: deque[Callable[[], None]] | None = None,
        piggyback: Piggyback | None = None,
    ) -> Catalog:
        """Collective: run `steps`, then merge every rank's `catalog()` and return the group's catalog.

        A single rank has no round to save, and ignores `piggyback`.
        """
        steps = steps or deque()
        if self.size == 1:
            operation.barrier(steps)
            return merge([(catalog(), [0])], 1, purpose).catalog
        negotiation = cache(lambda: Negotiation(catalog(), self.rank, self._plans, purpose, fingerprint))

        def message() -> bytes:
            extra = piggyback.message(negotiation().expected) if piggyback else b""
            return msgspec.msgpack.encode((negotiation().proposal(), extra))

        def decide(messages: list[bytes]) -> bytes:
            pairs = [*map(cache(_decode_pair), messages)]
            reply, answer = negotiation().decide([proposal for proposal, _ in pairs]), b""
            if piggyback:
                answer = piggyback.decide([extra for _, extra in pairs], negotiation().confirms(reply))
            return msgspec.msgpack.encode((reply, answer))

        while True:
            reply, answer = _decode_pair(operation.agree_after(steps, message, decide))
            if piggyback:
                piggyback.accept(answer)
                piggyback = None
            if (agreed := negotiation().accept(reply)) is not None:
                return agreed


class _Alone(Enum):
    ALONE = "alone"


ALONE: Any = _Alone.ALONE
"""As the `group` of a call: this process alone, whatever process groups exist."""

_coordinators: weakref.WeakKeyDictionary[Any, Coordinator] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def alone(global_rank: int = 0) -> Coordinator:
    """Return a coordinator whose only rank is this process."""
    return Coordinator(None, 0, [global_rank])


def coordinator_of(group: ProcessGroup | None) -> Coordinator:
    """Return `group`'s coordinator. None means the world, or this process if there is no process group."""
    dist: Any = sys.modules.get("torch.distributed")
    if group is ALONE:
        return alone(dist.get_rank() if dist and dist.is_available() and dist.is_initialized() else 0)
    if group is None and not (dist and dist.is_available() and dist.is_initialized()):
        return alone()
    from shardkeep.tensors.torch_private import group_store

    group = dist.group.WORLD if group is None else _require_group(group)
    with _lock:
        if group not in _coordinators:
            assert group is not None
            _coordinators[group] = Coordinator(
                group_store(group),
                group.rank(),
                dist.get_process_group_ranks(group),
                collectives=partial(_collectives_on, weakref.ref(group)),
            )
            _coordinators[group].kv.clones = True
        return _coordinators[group]


def _collectives_on(reference: Callable[[], Any]) -> int:
    from shardkeep.tensors.torch_private import collectives_issued

    try:
        return collectives_issued(reference())
    except (AttributeError, RuntimeError):
        # The group is destroyed, or its backend does not count collectives.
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
