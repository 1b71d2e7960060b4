"""Selects the pieces of a captured state that the plan assigns to this rank, as `WriteItem`s."""

from collections.abc import Iterable

from shardkeep.engine.items import tensor_item, value_item, view_of
from shardkeep.interfaces.format import OwnState, WriteItem
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path
from shardkeep.planner.merge import root_in
from shardkeep.planner.parts import is_split_among_replicas
from shardkeep.state.capture import Capture
from shardkeep.tensors.shards import Leaf


def items_of(capture: Capture, catalog: Catalog, rank: int) -> tuple[list[WriteItem], list[OwnState]]:
    """Return the items of the group's `catalog` that this rank writes, and its per-rank state."""
    roots: dict[Path, int] = {}
    items: list[WriteItem] = []
    unshared = [layout.copies == 1 for layout in catalog.layouts]
    for index, entry in enumerate(catalog.entries):
        if entry.kind == "own":
            roots[entry.path] = index
        elif entry.alias is None and (leaf := capture.leaves.get(entry.path)):
            items += (
                _all(entry, leaf, index)
                if unshared[entry.layout]
                else _share(catalog, entry, leaf, index, rank)
            )
    mine = ((leaf, roots[root]) for path, leaf in capture.leaves.items() if (root := root_in(roots, path)))
    return items, _own(capture, mine if roots else (), rank)


def items_of_part(capture: Capture, catalog: Catalog, rank: int) -> tuple[list[WriteItem], list[OwnState]]:
    """Like `items_of`, for `collective=False`, where `catalog` is this rank's alone.

    Replicated DTensors are split among their replicas. Everything else is written as per-rank state.
    """
    items: list[WriteItem] = []
    shared = {
        entry.path: (i, entry)
        for i, entry in enumerate(catalog.entries)
        if is_split_among_replicas(catalog, entry)
    }
    for path, (index, entry) in shared.items():
        if entry.alias is None:
            items += _share(catalog, entry, capture.leaves[path], index, rank)
    indexes = {entry.path: index for index, entry in enumerate(catalog.entries)}
    mine = [
        (leaf, indexes[root_in(indexes, p) or p]) for p, leaf in capture.leaves.items() if p not in shared
    ]
    return items, _own(capture, mine, rank)


def _all(entry: Entry, leaf: Leaf, index: int) -> list[WriteItem]:
    if isinstance(leaf.data, bytes):
        return [value_item(entry, leaf.data, index)]
    return [tensor_item(entry, shard.box, shard.tensor, index) for shard in leaf.data]


def _share(catalog: Catalog, entry: Entry, leaf: Leaf, index: int, rank: int) -> list[WriteItem]:
    if isinstance(leaf.data, bytes):
        return _all(entry, leaf, index) if catalog.writer(entry) == rank else []
    pieces = catalog.pieces_held(entry, rank)
    return [
        tensor_item(entry, box, view_of(leaf.data, box), index) for box, writer, _ in pieces if writer == rank
    ]


def _own(capture: Capture, leaves: Iterable[tuple[Leaf, int]], rank: int) -> list[OwnState]:
    ordered = sorted(leaves, key=lambda pair: pair[1])
    if not ordered:
        return []
    catalog = capture.own_catalog([leaf for leaf, _ in ordered])
    pairs = zip(catalog.entries, ordered, strict=True)
    items = [
        item for entry, (leaf, index) in pairs if entry.alias is None for item in _all(entry, leaf, index)
    ]
    return [OwnState(rank, catalog, items)]
