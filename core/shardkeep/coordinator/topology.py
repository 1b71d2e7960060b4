"""The shape of the tree along which a large group runs its rounds. It needs no I/O.

The first level is the node: its lowest rank, the leader, is the parent of its other ranks. The leaders form a
tree with `FAN_OUT` branches at each level, whose root is rank 0.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

FAN_OUT = 16
MAX_NODE = 32
"""A host with more ranks counts as several nodes."""

Nodes = Sequence[tuple[int, int]]
"""Runs of nodes in rank order, each as the ranks on one node and the number of such nodes."""


@dataclass(frozen=True)
class Place:
    """One rank's place in the tree."""

    leader: int
    """The lowest rank of its node."""
    parent: int | None
    neighbours: int
    """How many of its children are on its own node."""
    children: int


def nodes_of(hosts: Iterable[bytes]) -> Nodes:
    """Return the nodes, given each rank's host. Only consecutive ranks share a node."""
    counts = (len([*ranks]) for _, ranks in groupby(hosts))
    sizes = (min(MAX_NODE, count - start) for count in counts for start in range(0, count, MAX_NODE))
    return [(size, len([*run])) for size, run in groupby(sizes)]


def place_of(rank: int, nodes: Nodes) -> Place:
    node, leader, size = _node_of(rank, nodes)
    if rank != leader:
        return Place(leader, leader, 0, 0)
    # Written in base FAN_OUT, a node's number ends in one zero for each level at which it has children.
    total, children, step = sum(count for _, count in nodes), size - 1, 1
    while step < total and node % (step * FAN_OUT) == 0:
        children += len(range(node + step, min(node + step * FAN_OUT, total), step))
        step *= FAN_OUT
    parent = _leader_of(node - node % (step * FAN_OUT), nodes) if node else None
    return Place(leader, parent, size - 1, children)


def _node_of(rank: int, nodes: Nodes) -> tuple[int, int, int]:
    """Return the number, the leader and the size of a rank's node."""
    before, left = 0, rank
    for size, count in nodes:
        if left < size * count:
            return before + left // size, rank - left % size, size
        before, left = before + count, left - size * count
    raise AssertionError(f"rank {rank} is on no node")


def _leader_of(node: int, nodes: Nodes) -> int:
    leader = 0
    for size, count in nodes:
        passed = min(node, count)
        leader, node = leader + size * passed, node - passed
    return leader
