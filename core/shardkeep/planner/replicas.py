"""Finding the entries whose copies differ between ranks, from as few digests as possible."""

from collections.abc import Callable, Collection, Hashable, Sequence

import xxhash

from shardkeep.planner.entries import Entry
from shardkeep.planner.layouts import Mesh
from shardkeep.planner.merge import Plan

DIGEST_SIZE = 8
Slot = tuple[int, ...]
"""Entries with the same layout and holders, which share one digest."""


def slots(plan: Plan, singles: Collection[int]) -> list[Slot]:
    """Group the entries to compare. Each of `singles` has a slot to itself."""
    groups: dict[Hashable, list[int]] = {}
    for index in (*plan.compare, *(index for index in plan.buffers if index in singles)):
        entry = plan.catalog.entries[index]
        groups.setdefault(index if index in singles else (entry.layout, entry.holders), []).append(index)
    return [tuple(group) for group in groups.values()]


def buffers_to_compare(plan: Plan, differing: Collection[int]) -> list[int]:
    """The buffers of the modules whose parameters differ between ranks, given the entries that differ.

    Replicas' buffers drift apart, and the lowest rank's will do. But these modules are no replicas: they are
    pipeline stages with the same names, say, and each needs its own running statistics back.
    """
    if not plan.buffers:
        return []
    entries, buffers = plan.catalog.entries, frozenset(plan.buffers)
    apart = [entries[i] for i in differing if i not in buffers] + [e for e in entries if e.kind == "own"]
    modules = {entry.path[:-1] for entry in apart if not str(entry.path[-1]).endswith("_extra_state")}
    return [index for index in plan.buffers if entries[index].path[:-1] in modules]


def digests(plan: Plan, slots: Sequence[Slot], rank: int, fingerprint: Callable[[Entry], bytes]) -> bytes:
    """One digest for each slot that `rank` holds."""
    entries = plan.catalog.entries
    return b"".join(
        xxhash.xxh3_64_digest(b"".join(fingerprint(entries[index]) for index in slot))
        for slot in _held(plan, slots, rank)
    )


def differing(plan: Plan, slots: Sequence[Slot], reports: Sequence[tuple[bytes, bytes]]) -> list[Slot]:
    """The slots on which two holders of the same boxes disagree, given each rank's (structure, digests)."""
    layouts = {slot: plan.catalog.layouts[plan.catalog.entries[slot[0]].layout] for slot in slots}
    sharded = {layout for layout in layouts.values() if not isinstance(layout, Mesh) or layout.cuts}
    seen: dict[tuple[int, Hashable], bytes] = {}
    found: dict[int, Slot] = {}
    held: dict[bytes, list[tuple[Slot, bool]]] = {}
    visited = set()
    for rank, report in enumerate(reports):
        if not sharded and report in visited:
            continue
        visited.add(report)
        structure, joined = report
        if structure not in held:
            held[structure] = [(slot, layouts[slot] in sharded) for slot in _held(plan, slots, rank)]
        for position, (slot, is_sharded) in enumerate(held[structure]):
            digest = joined[position * DIGEST_SIZE : (position + 1) * DIGEST_SIZE]
            shard = layouts[slot].shard_of(rank) if is_sharded else None
            if seen.setdefault((slot[0], shard), digest) != digest:
                found[slot[0]] = slot
    return list(found.values())


def _held(plan: Plan, slots: Sequence[Slot], rank: int) -> list[Slot]:
    return [slot for slot in slots if plan.catalog.holds(plan.catalog.entries[slot[0]], rank)]
