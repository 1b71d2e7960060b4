"""Coordinators for one save each, for ranks whose process group is unknown, as in a DCP storage writer.

Such a coordinator uses the world's key-value store under a random name. It numbers its calls separately
from every process group's coordinator, so its save may run in any thread, concurrently with other calls.
"""

import secrets
from typing import Any

import torch.distributed as dist

from shardkeep.coordinator.group import Coordinator
from shardkeep.coordinator.kv import KeyValueStore
from shardkeep.errors import CoordinationError
from shardkeep.tensors.torch_private import clone_store, group_store


def announce(name: str) -> None:
    """Publish a new group under `name`. The group's rank 0 calls this before any rank calls `join`."""
    KeyValueStore(_world_store(), 0).put(f"adhoc/{name}", secrets.token_hex(16).encode())


def join(name: str, rank: int, size: int) -> Coordinator:
    """Return this rank's coordinator for the group that was last announced under `name`."""
    store = _world_store()
    kv, key = KeyValueStore(store, rank), f"adhoc/{name}"
    if not kv.has(key):
        raise CoordinationError(f"Rank {rank} was given another URI than the rank that coordinates the save.")
    return Coordinator(store, rank, range(size), launch=kv.get([key])[0].decode())


def remove(name: str) -> None:
    """Delete the announcement, so that keys do not pile up. Rank 0 calls this after all ranks have joined."""
    KeyValueStore(_world_store(), 0).delete([f"adhoc/{name}"])


def _world_store() -> Any:
    # Clone the client, because training code may block the group's own client indefinitely.
    return clone_store(group_store(dist.group.WORLD))
