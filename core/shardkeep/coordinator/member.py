"""The state that a rank keeps for a group between operations: call numbers, launch name, tree and links."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import xxhash

from shardkeep.coordinator import tree
from shardkeep.coordinator.kv import KeyValueStore
from shardkeep.coordinator.launch import Launch
from shardkeep.coordinator.operation import Operation

if TYPE_CHECKING:
    from shardkeep.coordinator.link import Link

OPERATIONS_PER_CALL = 2
"""A save to two tiers is one call with two operations."""


@dataclass
class Call:
    """One collective call, such as a `save`, identified by the launch's name and `number`.

    Each rank counts its own calls, and exchanges messages only with calls of the same number on other ranks.
    """

    number: int
    collectives: int = 0
    """How many collectives this rank had issued on the process group before the call, or 0 if unknown."""


class Member:
    """One rank of a group. `store` is a `torch.distributed.Store` that only this group uses.

    `launch` is the launch's name if all ranks already know it. If it is empty, they agree on one.
    """

    tree_prefix = ""
    """Starts this member's keys in the tree's stores, which a rank shares with its background process."""

    def __init__(self, store: Any, rank: int, size: int, launch: str) -> None:
        self.rank = rank
        self.size = size
        self.kv = KeyValueStore(store, rank)
        self.launch = Launch(self.kv, rank, size, launch)
        self.tree: tree.Tree | None = None
        self.builds_tree = size > tree.MAX_FLAT and not launch
        """Whether the next call builds a tree. A group with a given `launch` builds none of its own."""
        self.has_timed_out = False
        """Whether this rank has timed out waiting for others, since the last call that all ranks made."""
        self.link_generation = 0
        """The lowest generation of links still usable. A failure raises it, since it may break links."""
        self._numbers = itertools.count(0, OPERATIONS_PER_CALL)
        self._parts: Counter[str] = Counter()
        self._links: dict[tuple[int, str], tuple[threading.Lock, list[Link]]] = {}
        self._lock = threading.Lock()

    def use_tree(self, built: tree.Tree | None) -> None:
        self.tree, self.builds_tree = built, False

    def next_number(self) -> int:
        return next(self._numbers)

    def next_part(self, name: str) -> int:
        """Count one more `collective=False` save to `name` by this rank, and return the count."""
        with self._lock:
            self._parts[name] += 1
            return self._parts[name]

    def retire_links(self, generation: int) -> None:
        self.link_generation = max(self.link_generation, generation + 1)

    def has_link(self, ranks: tuple[int, ...], generation: int) -> bool:
        slot = self._links.get((generation, _link_name(ranks, "")))
        return bool(slot and slot[1])

    def link(self, ranks: tuple[int, ...], generation: int, operation: Operation, purpose: str = "") -> Link:
        """Return the link among `ranks`. The first use in each generation is collective, and connects it."""
        from shardkeep.coordinator.link import Link

        name = _link_name(ranks, purpose)
        with self._lock:
            # Keep the two newest generations: a background save may still use links from before a failure.
            live = sorted({generation, *(known for known, _ in self._links)})[-2:]
            self._links = {key: slot for key, slot in self._links.items() if key[0] in (generation, *live)}
            building, built = self._links.setdefault((generation, name), (threading.Lock(), []))
        with building:
            if not built:
                prefix = f"shardkeep/{self.launch.name}/link/{generation}/{name}"
                built.append(Link(self.kv.store, prefix, ranks, self.rank, operation))
        return built[0]


def _link_name(ranks: tuple[int, ...], purpose: str) -> str:
    return purpose + xxhash.xxh3_64_hexdigest(repr(ranks).encode())
