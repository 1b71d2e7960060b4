"""Where copies go. Pure functions, which every rank runs to the same result."""

import heapq
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import count

from msgspec import Struct

from shardkeep_backends.layers.peer.index import ObjectRecord


class NodeLocation(Struct, array_like=True, frozen=True):
    """One location on one node, and the ranks that use it. The first of them looks after it."""

    node: str
    ranks: tuple[int, ...]


def partners(nodes: Sequence[str], replicas: int) -> list[list[int]]:
    """For each rank, given its node, the ranks that keep its copies: each on another node."""
    members: dict[str, list[int]] = {}
    for rank, node in enumerate(nodes):
        members.setdefault(node, []).append(rank)
    replicas = min(replicas, len(members) - 1)
    groups = sorted(members.values(), key=len, reverse=True)
    order = [rank for group in groups for rank in group]
    stride = len(groups[0])
    chosen: list[list[int]] = [[] for _ in nodes]
    if (replicas + 1) * stride <= len(nodes):
        # A step the size of the largest node always leaves a node, and every rank gets the same load.
        for position, rank in enumerate(order):
            chosen[rank] = [order[(position + n * stride) % len(order)] for n in range(1, replicas + 1)]
        return chosen
    # One node is too large to get its share. Its ranks have the least choice, so they choose first.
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
    places: Sequence[NodeLocation],
    replicas: int,
) -> list[tuple[ObjectRecord, int]]:
    """The copies to make, each with its place. `holders` and `damaged` give places by an object's name."""
    by_node: dict[str, list[int]] = {}
    for number, place in enumerate(places):
        by_node.setdefault(place.node, []).append(number)
    homes = {rank: number for number, place in enumerate(places) for rank in place.ranks}
    wanted = min(replicas + 1, len(by_node))
    made: list[tuple[ObjectRecord, int]] = []
    short: list[tuple[ObjectRecord, set[str]]] = []
    held: Counter[str] = Counter()
    for record in records:
        new = set(damaged.get(record.name, ()))
        if record.everywhere:
            new |= set(range(len(places))).difference(holders[record.name])
        nodes = {places[number].node for number in (*holders[record.name], *new)}
        # The writer's node comes first, so that the next load of the same job is local.
        home = homes.get(record.writer)
        if len(nodes) < wanted and home is not None and places[home].node not in nodes:
            new.add(home)
            nodes.add(places[home].node)
        made += [(record, number) for number in sorted(new)]
        held.update(dict.fromkeys(nodes, record.size))
        if len(nodes) < wanted:
            short.append((record, nodes))
    loads = _Loads({node: sum(len(places[n].ranks) for n in found) for node, found in by_node.items()}, held)
    for record, nodes in sorted(short, key=lambda pair: -pair[0].size):
        for node in loads.take(wanted - len(nodes), nodes, record.size):
            made.append((record, by_node[node][len(made) % len(by_node[node])]))
    return made


class _Loads:
    """Nodes by their load for each rank."""

    def __init__(self, ranks: Mapping[str, int], loads: Mapping[str, int] | None = None) -> None:
        self._ranks = ranks
        self._loads = Counter(loads)
        self._heap = [self._item(node) for node in ranks]
        heapq.heapify(self._heap)

    def take(self, number: int, barred: Collection[str], weight: int) -> list[str]:
        """The least loaded nodes that are not barred. Each gets `weight` more."""
        popped = [heapq.heappop(self._heap)[-1] for _ in range(min(number + len(barred), len(self._heap)))]
        taken = [node for node in popped if node not in barred][:number]
        self._loads.update(dict.fromkeys(taken, weight))
        for node in popped:
            heapq.heappush(self._heap, self._item(node))
        return taken

    def _item(self, node: str) -> tuple[float, int, str]:
        return self._loads[node] / self._ranks[node], -self._ranks[node], node
