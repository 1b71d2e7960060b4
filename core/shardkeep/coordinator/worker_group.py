"""A group's background processes, as a group of their own on the same key-value store.

They need no rendezvous: each is told its rank, the launch and the number of each save by its trainer.
So one that replaces a dead process is in step with the others at once.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from shardkeep.coordinator.group import Coordinator
from shardkeep.coordinator.member import Call
from shardkeep.coordinator.operation import Operation
from shardkeep.errors import CheckpointError, CoordinationError


@dataclass(frozen=True)
class RankSpec:
    """One rank's place in a group, in a form that another process can take up."""

    address: tuple[str, int] | str
    """The host and port of a `TCPStore`, or the path of a `FileStore`."""
    launch: str
    rank: int
    size: int


def store_host() -> object:
    """The store under every group. On rank 0, its server may live only as long as this does."""
    dist: Any = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return None
    return _innermost(dist.group.WORLD.get_group_store())


def rank_spec_of(coordinator: Coordinator) -> RankSpec:
    """Raises `CheckpointError` when no other process could reach the group's store."""
    import torch.distributed as dist

    store = _innermost(coordinator.kv.store)
    if not issubclass(type(store), dist.TCPStore | dist.FileStore):
        raise CheckpointError(
            f"The process group was made with a {type(store).__name__}, which a background process cannot "
            'reach. Make it with a TCPStore or a FileStore, or use options={"executor": "thread"}.'
        )
    address = (store.host, store.port) if isinstance(store, dist.TCPStore) else store.path
    return RankSpec(address, coordinator.launch.name, coordinator.rank, coordinator.size)


class WorkerCoordinator(Coordinator):
    """The coordinator of a background process. `first` is the number of the first save that it joins."""

    def __init__(self, spec: RankSpec, store: Any, first: int) -> None:
        import torch.distributed as dist

        store = dist.PrefixStore(f"shardkeep/{spec.launch}/workers", store)
        super().__init__(store, spec.rank, range(spec.size), spec.launch)
        # The others may have links to a process that this one replaces.
        self.link_generation = 2 * first

    def resume(self, number: int, action: str, timeout: float) -> Operation:
        """The second half of the trainers' operation `number`."""
        from shardkeep.coordinator.rounds import GroupOperation

        self.kv.patience = timeout
        return GroupOperation(self, Call(number), 0, action, timeout)


def connect(spec: RankSpec, first: int, timeout: float) -> WorkerCoordinator:
    """In the background process."""
    import torch.distributed as dist

    try:
        if isinstance(spec.address, str):
            return WorkerCoordinator(spec, dist.FileStore(spec.address), first)
        host, port = spec.address
        store = dist.TCPStore(host, port, is_master=False, timeout=timedelta(seconds=timeout))
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise CoordinationError(
            f"The background process of rank {spec.rank} cannot reach the job's key-value store ({reason})."
        ) from error
    return WorkerCoordinator(spec, store, first)


def report_loss(coordinator: Coordinator, spec: RankSpec, number: int, action: str, error: Exception) -> None:
    """In the trainer: fail a save in the name of its dead process, so that the others don't wait for it."""
    operation = WorkerCoordinator(spec, _innermost(coordinator.kv.store), number).resume(number, action, 1)
    operation.fail(error)
    operation.close()


def _innermost(store: Any) -> Any:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store
