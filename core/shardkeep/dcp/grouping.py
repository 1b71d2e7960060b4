"""Finds the ranks of a save. DCP does not tell a storage writer its process group."""

import os
import secrets
import weakref
from dataclasses import dataclass, replace

import torch.distributed as dist
import xxhash
from torch.distributed.checkpoint import SavePlan

from shardkeep.coordinator import adhoc_group
from shardkeep.coordinator.group import Coordinator, alone, coordinator_of
from shardkeep.errors import CheckpointError, CoordinationError
from shardkeep.planner.ranks import describe
from shardkeep.registry.target import Target

_NONCE = secrets.token_hex(8)
_destinations: set[str] = set()
"""Digests of the URIs that this process has coordinated a save to."""
_worlds: weakref.WeakKeyDictionary[Coordinator, Coordinator] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _Proposal:
    """The `storage_data` of a rank's local plan."""

    destination: str
    is_coordinator: bool


@dataclass(frozen=True)
class _Position:
    """A rank's position in a save. It does not identify the save, since a planner may cache and reuse it."""

    host: str
    """Identifies the process that coordinates the save."""
    rank: int
    size: int


def propose(plan: SavePlan, target: Target, is_coordinator: bool) -> SavePlan:
    """On every rank: add to the local plan what `assign` needs."""
    return replace(plan, storage_data=_Proposal(_digest(target), is_coordinator))


def assign(plans: list[SavePlan], target: Target, own_rank: int | None) -> list[SavePlan]:
    """On DCP's coordinator: check that all ranks have one URI, and add each rank's position to its plan."""
    host, size, ours = f"{_NONCE}-{os.getpid()}", len(plans), _digest(target)
    # The plan of a rank has no proposal if the planner's cached plan is still valid.
    proposals = {r: p.storage_data for r, p in enumerate(plans) if isinstance(p.storage_data, _Proposal)}
    # A cached plan carries the URI digest of an earlier save, so only an unknown digest is a mismatch.
    known = _destinations | {ours}
    if others := [rank for rank, proposal in proposals.items() if proposal.destination not in known]:
        uri = f"{target.scheme}://{target.location}"
        raise CoordinationError(f"Every rank must save to {uri}, unlike {describe(others)}.")
    _destinations.add(ours)
    if size > 1:
        adhoc_group.announce(f"{host}/{ours}")
    if own_rank is None:
        own_rank = next((rank for rank, proposal in proposals.items() if proposal.is_coordinator), 0)
    # Ranks are renumbered so that DCP's coordinator, which may be any rank, is rank 0.
    return [
        replace(plan, storage_data=_Position(host, (rank - own_rank) % size, size))
        for rank, plan in enumerate(plans)
    ]


def join(plan: SavePlan, target: Target) -> tuple[Coordinator, str | None]:
    """Return this rank's coordinator, and on rank 0 the name to pass to `adhoc_group.remove` at the end."""
    position = plan.storage_data
    if not isinstance(position, _Position):
        raise CheckpointError(
            "The planner's finish_plan must keep the plan's storage_data. With enable_plan_caching, "
            "it may have cached a plan for another kind of storage_writer."
        )
    if position.size == 1:
        return alone(), None
    name = f"{position.host}/{_digest(target)}"
    return adhoc_group.join(name, position.rank, position.size), name if position.rank == 0 else None


def whole_world() -> Coordinator:
    """Return the coordinator for `use_collectives=False`, where no plan tells the group's size.

    It numbers its calls separately from `shardkeep.save`, which may run in another thread meanwhile.
    """
    world = coordinator_of(None)
    if world.size == 1:
        return alone()
    if world not in _worlds:
        store = dist.PrefixStore("shardkeep/dcp", world.kv.store)
        _worlds[world] = Coordinator(store, world.rank, range(world.size))
    return _worlds[world]


def _digest(target: Target) -> str:
    names = (target.format and target.format.name, target.scheme, target.location.rstrip("/"))
    return xxhash.xxh3_128_hexdigest(ascii(names).encode())
