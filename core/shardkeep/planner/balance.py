"""Spreads the writing of replicated tensors evenly, by bytes, over the ranks that hold them."""

import heapq

import xxhash
from msgspec.structs import replace

from shardkeep.planner import ranks
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import dotted

MIN_PART = 4 << 20
"""The smallest part, in bytes, that a box is split into. Each part costs a request, and often a header."""
_TRIVIAL = 64
_FEW_REPLICAS = 8


def balance(catalog: Catalog) -> Catalog:
    """Return the catalog with `replica` and `parts` set so that holders write about equal bytes."""
    copies = [layout.copies for layout in catalog.layouts]
    if max(copies) == 1:
        return catalog
    pools: dict[tuple[int | None, int], list[tuple[int, int]]] = {}
    for index, entry in enumerate(catalog.entries):
        # Values and scalars stay with the first holder, where a reader finds them all in one object.
        shareable = entry.kind == "tensor" and entry.alias is None and not entry.buffer
        if shareable and copies[entry.layout] > 1 and entry.nbytes > _TRIVIAL:
            shards = max(len(ranks.unpack(catalog.holders(entry))) // copies[entry.layout], 1)
            pools.setdefault((entry.holders, copies[entry.layout]), []).append(
                (entry.nbytes // shards, index)
            )
    entries = list(catalog.entries)
    for (_, replicas), sizes in pools.items():
        _share(entries, sorted(sizes, key=lambda pair: -pair[0]), replicas)
    return replace(catalog, entries=entries)


def _share(entries: list[Entry], sizes: list[tuple[int, int]], replicas: int) -> None:
    """Assign `sizes`, (bytes, entry index) pairs from the largest down, to replicas, updating `entries`.

    Large entries are split over consecutive replicas. Each small one goes to the least loaded replica.
    """
    total = sum(size for size, _ in sizes)
    largest_part = max(total // replicas // 4, MIN_PART)
    loads = [0] * replicas
    cursor = 0
    for size, index in sizes:
        if size >= 2 * largest_part:
            parts = min(replicas, size // largest_part)
            entries[index] = replace(entries[index], replica=cursor, parts=parts)
            for _ in range(parts):
                loads[cursor] += size // parts
                cursor = (cursor + 1) % replicas
    used = max(_FEW_REPLICAS, total // MIN_PART)
    heap = [(load, replica) for replica, load in enumerate(loads[:used])]
    heapq.heapify(heap)
    for size, index in sizes:
        if size < 2 * largest_part:
            load, replica = heap[0]
            heapq.heapreplace(heap, (load + size, replica))
            entries[index] = replace(entries[index], replica=replica)


def spread_by_key(entry: Entry, copies: int, shards: int) -> Entry:
    """Return `entry` with `replica` chosen from a hash of its key, and `parts` from its size.

    Every holder computes the same result without communicating, whatever else its state contains.
    """
    parts = min(copies, max(entry.nbytes // shards // MIN_PART, 1))
    replica = xxhash.xxh3_64_intdigest(dotted(entry.path).encode()) % copies
    return replace(entry, replica=replica, parts=parts)
