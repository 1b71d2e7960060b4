"""A coordinator for one operation, among ranks whose process group is somebody else's secret.

It shares no count of operations with any group's own, so it may run in any thread, beside anything.
"""

import secrets
from typing import Any

import torch.distributed as dist

from shardkeep.coordinator.group import Coordinator
from shardkeep.coordinator.kv import KeyValueStore
from shardkeep.errors import CoordinationError


def announce(name: str) -> None:
    """On the future rank 0, before any rank attends: start a new group_name under `name`."""
    KeyValueStore(_world_store(), 0).put(f"meetings/{name}", secrets.token_hex(16).encode())


def join(name: str, rank: int, size: int) -> Coordinator:
    """This rank's end of the group_name that was last announced under `name`."""
    store = _world_store()
    kv, key = KeyValueStore(store, rank), f"meetings/{name}"
    if not kv.has(key):
        raise CoordinationError(f"Rank {rank} was given another URI than the rank that coordinates the save.")
    return Coordinator(store, rank, range(size), launch=kv.get([key])[0].decode())


def remove(name: str) -> None:
    """On rank 0, once every rank has left: a job saves many times, and its store forgets nothing."""
    KeyValueStore(_world_store(), 0).delete([f"meetings/{name}"])


def _world_store() -> Any:
    world: Any = dist.group.WORLD
    # A client of our own: training may block the group's client for as long as it likes.
    return world.get_group_store().clone()
