"""Finds the entries whose copies differ between ranks, by comparing as few digests as possible."""

from collections.abc import Callable, Collection, Hashable, Sequence

import xxhash

from shardkeep.planner.entries import Entry
from shardkeep.planner.layouts import Mesh
from shardkeep.planner.merge import Plan

DIGEST_SIZE = 8
Fingerprints = Callable[[Sequence[Entry]], list[bytes]]
"""Returns the checksum of this rank's copy of each entry."""
Slot = tuple[int, ...]
"""The indexes of entries that are checksummed into one digest. They have the same layout and holders."""


def slots(plan: Plan, singles: Collection[int]) -> list[Slot]:
    """Group the entries to compare into slots. Each entry in `singles` gets a slot of its own."""
    groups: dict[Hashable, list[int]] = {}
    for index in (*plan.compare, *(index for index in plan.buffers if index in singles)):
        entry = plan.catalog.entries[index]
        groups.setdefault(index if index in singles else (entry.layout, entry.holders), []).append(index)
    return [tuple(group) for group in groups.values()]


def buffers_to_compare(plan: Plan, differing: Collection[int]) -> list[int]:
    """Return the buffers of the modules that have an `own` entry, or a parameter among `differing`.

    Buffers normally drift between replicas, and the lowest rank's copy is saved. Modules with different
    parameters are not replicas (pipeline stages with the same names, say), so each needs its own buffers
    back.
    """
    if not plan.buffers:
        return []
    entries, buffers = plan.catalog.entries, frozenset(plan.buffers)
    apart = [entries[i] for i in differing if i not in buffers] + [e for e in entries if e.kind == "own"]
    modules = {entry.path[:-1] for entry in apart if not str(entry.path[-1]).endswith("_extra_state")}
    return [index for index in plan.buffers if entries[index].path[:-1] in modules]


def digests(plan: Plan, slots: Sequence[Slot], rank: int, fingerprint: Fingerprints) -> bytes:
    """Return the concatenated digests of the slots that `rank` holds."""
    held = [*_held(plan, slots, rank)]
    prints = iter(fingerprint([plan.catalog.entries[index] for slot in held for index in slot]))
    return b"".join(xxhash.xxh3_64_digest(b"".join(next(prints) for _ in slot)) for slot in held)


def differing(plan: Plan, slots: Sequence[Slot], reports: Sequence[tuple[bytes, bytes]]) -> list[Slot]:
    """Return the slots for which two ranks that hold the same shard sent different digests.

    `reports` has, for each rank, a key that identifies its catalog, and its output of `digests`.
    """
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
