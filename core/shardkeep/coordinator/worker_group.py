"""Coordination among the background processes of a group's ranks, on the group's own key-value store.

The processes need no rendezvous, because each gets its rank, the launch name and each save's number from its
training process. So a process that replaces a dead one can join the next save at once.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from shardkeep.coordinator.group import Coordinator
from shardkeep.coordinator.member import Call
from shardkeep.coordinator.operation import Operation
from shardkeep.coordinator.tree import Tree, TreeSpec
from shardkeep.errors import CheckpointError, CoordinationError
from shardkeep.tensors.torch_private import group_store, innermost_store


@dataclass(frozen=True)
class RankSpec:
    """What a background process needs to reach the key-value store and act as one rank of a group."""

    address: tuple[str, int] | str
    """The host and port of a `TCPStore`, or the path of a `FileStore`."""
    launch: str
    rank: int
    size: int
    tree: TreeSpec | None
    """The background processes use the stores that the training processes host."""


def store_host() -> object:
    """Return the world's underlying store. On rank 0, a reference to it keeps the store's server running."""
    dist: Any = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return None
    return innermost_store(group_store(dist.group.WORLD))


def rank_spec_of(coordinator: Coordinator) -> RankSpec:
    """Return this rank's `RankSpec`. Raises `CheckpointError` if another process cannot reach the store."""
    import torch.distributed as dist

    store = innermost_store(coordinator.kv.store)
    if not issubclass(type(store), dist.TCPStore | dist.FileStore):
        raise CheckpointError(
            f"The process group was made with a {type(store).__name__}, which a background process cannot "
            'reach. Make it with a TCPStore or a FileStore, or use options={"executor": "thread"}.'
        )
    address = (store.host, store.port) if isinstance(store, dist.TCPStore) else store.path
    tree = coordinator.tree.spec if coordinator.tree else None
    return RankSpec(address, coordinator.launch.name, coordinator.rank, coordinator.size, tree)


class WorkerCoordinator(Coordinator):
    """The coordinator of a background process. `first` is the number of the first save that it joins."""

    tree_prefix = "workers/"

    def __init__(self, spec: RankSpec, store: Any, first: int) -> None:
        import torch.distributed as dist

        store = dist.PrefixStore(f"shardkeep/{spec.launch}/workers", store)
        super().__init__(store, spec.rank, range(spec.size), spec.launch)
        self.use_tree(Tree(spec.tree) if spec.tree else None)
        # Force new links, because the other ranks may still have links to a process that this one replaces.
        self.link_generation = 2 * first

    def resume(self, number: int, action: str, timeout: float) -> Operation:
        """Return the operation that writes the save which the training processes staged as `number`."""
        from shardkeep.coordinator.rounds import GroupOperation

        self.kv.timeout = timeout
        return GroupOperation(self, Call(number), 0, action, timeout)


def connect(spec: RankSpec, first: int, timeout: float) -> WorkerCoordinator:
    """Connect a background process to the key-value store, and return the process's coordinator."""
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
    """Post `error` for save `number` on behalf of this rank's dead background process.

    The training process calls this, so that the other ranks' background processes stop waiting.
    """
    operation = WorkerCoordinator(spec, innermost_store(coordinator.kv.store), number).resume(
        number, action, 1
    )
    operation.fail(error)
    operation.close()
