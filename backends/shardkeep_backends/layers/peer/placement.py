"""Chooses the nodes that store each copy. Deterministic, so every rank computes the same placement."""

import heapq
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import count

from msgspec import Struct

from shardkeep_backends.layers.peer.index import ObjectRecord


class NodeLocation(Struct, array_like=True, frozen=True):
    """One storage path on one node, and the ranks that use it."""

    node: str
    ranks: tuple[int, ...]

    @property
    def leader(self) -> int:
        return self.ranks[0]


def partners(nodes: Sequence[str], replicas: int) -> list[list[int]]:
    """Return, for each rank, the ranks that store its copies, each on a different other node.

    `nodes` gives the node of each rank.
    """
    members: dict[str, list[int]] = {}
    for rank, node in enumerate(nodes):
        members.setdefault(node, []).append(rank)
    replicas = min(replicas, len(members) - 1)
    groups = sorted(members.values(), key=len, reverse=True)
    order = [rank for group in groups for rank in group]
    stride = len(groups[0])
    chosen: list[list[int]] = [[] for _ in nodes]
    if (replicas + 1) * stride <= len(nodes):
        # With ranks ordered by node, a stride of the largest node's size always reaches another node, and
        # gives every rank the same number of copies.
        for position, rank in enumerate(order):
            chosen[rank] = [order[(position + n * stride) % len(order)] for n in range(1, replicas + 1)]
        return chosen
    # The largest node has too many ranks for an even spread. Assign each rank the least loaded nodes,
    # starting with the largest node's ranks, which have the fewest choices.
    loads = _Loads({node: len(ranks) for node, ranks in members.items()})
    turns = {node: count() for node in members}
    for rank in order:
        for node in loads.take(replicas, {nodes[rank]}, 1):
            chosen[rank].append(members[node][next(turns[node]) % len(members[node])])
    return chosen


def repairs(
    records: Sequence[ObjectRecord],
    holders: Mapping[str, Collection[int]],
    damaged: Mapping[str, Collection[int]],
    locations: Sequence[NodeLocation],
    replicas: int,
) -> list[tuple[ObjectRecord, int]]:
    """Plan the copies that restore full replication, as (object, location number) pairs.

    `holders` and `damaged` map an object's name to the locations with a full-size or a damaged copy.
    """
    by_node: dict[str, list[int]] = {}
    for number, location in enumerate(locations):
        by_node.setdefault(location.node, []).append(number)
    location_of = {rank: number for number, location in enumerate(locations) for rank in location.ranks}
    wanted = min(replicas + 1, len(by_node))
    made: list[tuple[ObjectRecord, int]] = []
    under_replicated: list[tuple[ObjectRecord, set[str]]] = []
    held: Counter[str] = Counter()
    for record in records:
        new = set(damaged.get(record.name, ()))
        if record.everywhere:
            new |= set(range(len(locations))).difference(holders[record.name])
        nodes = {locations[number].node for number in (*holders[record.name], *new)}
        # Prefer the node of the rank that wrote the object, so that the job's next load reads it locally.
        writer_location = location_of.get(record.writer)
        if (
            len(nodes) < wanted
            and writer_location is not None
            and locations[writer_location].node not in nodes
        ):
            new.add(writer_location)
            nodes.add(locations[writer_location].node)
        made += [(record, number) for number in sorted(new)]
        held.update(dict.fromkeys(nodes, record.size))
        if len(nodes) < wanted:
            under_replicated.append((record, nodes))
    loads = _Loads(
        {node: sum(len(locations[n].ranks) for n in found) for node, found in by_node.items()}, held
    )
    for record, nodes in sorted(under_replicated, key=lambda pair: -pair[0].size):
        for node in loads.take(wanted - len(nodes), nodes, record.size):
            made.append((record, by_node[node][len(made) % len(by_node[node])]))
    return made


class _Loads:
    """A min-heap of nodes, ordered by load divided by number of ranks."""

    def __init__(self, ranks: Mapping[str, int], loads: Mapping[str, int] | None = None) -> None:
        self._ranks = ranks
        self._loads = Counter(loads)
        self._heap = [self._item(node) for node in ranks]
        heapq.heapify(self._heap)

    def take(self, number: int, excluded: Collection[str], weight: int) -> list[str]:
        """Return the `number` least loaded nodes outside `excluded`, and add `weight` to the load of each."""
        popped = [heapq.heappop(self._heap)[-1] for _ in range(min(number + len(excluded), len(self._heap)))]
        taken = [node for node in popped if node not in excluded][:number]
        self._loads.update(dict.fromkeys(taken, weight))
        for node in popped:
            heapq.heappush(self._heap, self._item(node))
        return taken

    def _item(self, node: str) -> tuple[float, int, str]:
        return self._loads[node] / self._ranks[node], -self._ranks[node], node
