"""What one rank keeps of its group between operations: its call numbers, its launch and its links."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import xxhash

from shardkeep.coordinator.kv import KeyValueStore
from shardkeep.coordinator.launch import Launch
from shardkeep.coordinator.operation import Operation

if TYPE_CHECKING:
    from shardkeep.coordinator.link import Link

OPERATIONS_PER_CALL = 2
"""A save to two tiers is one call with two operations."""


@dataclass
class Call:
    """One collective call of the program. Its identity is the launch's name and `number`.

    Every rank numbers its own calls, so the n-th call of one rank meets only the n-th call of the others.
    """

    number: int
    collectives: int = 0
    """How many collectives this rank had issued on the job's own process group. 0 if that is unknown."""


class Member:
    """One rank of a group. `store` is a `torch.distributed.Store` that only this group uses.

    `launch` is a name that the ranks already share, if they do.
    """

    def __init__(self, store: Any, rank: int, size: int, launch: str) -> None:
        self.rank = rank
        self.size = size
        self.kv = KeyValueStore(store, rank)
        self.launch = Launch(self.kv, rank, size, launch)
        self.link_generation = 0
        """Links of a lower generation were used by an operation that failed, and may be broken."""
        self._numbers = itertools.count(0, OPERATIONS_PER_CALL)
        self._parts: Counter[str] = Counter()
        self._links: dict[tuple[int, str], tuple[threading.Lock, list[Link]]] = {}
        self._lock = threading.Lock()

    def next_number(self) -> int:
        return next(self._numbers)

    def next_part(self, name: str) -> int:
        """Counts this rank's saves with `collective=False` under one name."""
        with self._lock:
            self._parts[name] += 1
            return self._parts[name]

    def retire_links(self, generation: int) -> None:
        self.link_generation = max(self.link_generation, generation + 1)

    def link(self, ranks: tuple[int, ...], generation: int, operation: Operation, purpose: str = "") -> Link:
        """The link among `ranks`, made on first use and again after a failure. Collective over them."""
        from shardkeep.coordinator.link import Link

        name = purpose + xxhash.xxh3_64_hexdigest(repr(ranks).encode())
        with self._lock:
            # A background save may still be using the links from before the last failure.
            live = sorted({generation, *(known for known, _ in self._links)})[-2:]
            self._links = {key: slot for key, slot in self._links.items() if key[0] in (generation, *live)}
            building, built = self._links.setdefault((generation, name), (threading.Lock(), []))
        with building:
            if not built:
                prefix = f"shardkeep/{self.launch.name}/link/{generation}/{name}"
                built.append(Link(self.kv.store, prefix, ranks, self.rank, operation))
        return built[0]
