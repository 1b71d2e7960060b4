"""Merging the ranks' own catalogs into the catalog of the whole group."""

from collections.abc import Collection, Sequence
from math import prod
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from shardkeep.errors import CheckpointError
from shardkeep.planner import ranks
from shardkeep.planner.boxes import Box, Shape, any_overlap, whole
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Container, Entry
from shardkeep.planner.keys import Part, Path, dotted
from shardkeep.planner.layouts import Boxes, Cut, Layout, Mesh, replicated
from shardkeep.planner.ranks import Runs

Purpose = Literal["save", "load", "parts"]
"""What a merge is for. "parts" is a save with `collective=False`, merged after the ranks have written."""

Variant = tuple[Catalog, Sequence[int]]
"""One distinct per-rank catalog, and the ranks that have it."""


class Plan(Struct, frozen=True):
    """A merged catalog, and the indexes of the entries whose copies must be compared between ranks."""

    catalog: Catalog
    compare: tuple[int, ...] = ()
    """Entries that several ranks hold, with no DTensor placement to guarantee that the copies are equal."""
    buffers: tuple[int, ...] = ()
    """Like `compare`, for module buffers. `replicas.buffers_to_compare` picks which are compared."""


def merge(variants: Sequence[Variant], world_size: int, purpose: Purpose) -> Plan:
    """Merge the ranks' catalogs into a plan for the group.

    An entry whose kind, dtype, shape or sharding conflicts between ranks becomes an `own` (per-rank) entry.
    For a save, raises `CheckpointError` if the shards of a tensor do not cover it.
    """
    if world_size == 1 and len(variants[0][0].layouts) == 1:
        return Plan(variants[0][0])
    containers, own_roots = _containers_and_conflicts(variants)
    members: dict[Path, list[tuple[int, Entry]]] = {}
    for variant, (catalog, _) in enumerate(variants):
        for entry in catalog.entries:
            if own_roots and (root := root_in(own_roots, entry.path)):
                entry = Entry(root, kind="own")
            members.setdefault(entry.path, []).append((variant, entry))
    # Formats rely on each top-level subtree being one run of entries.
    tops = {top: index for index, top in enumerate(dict.fromkeys(path[0] for path in members))}
    merger = _Merger(variants, world_size, purpose)
    merged = [merger.entry(members[path]) for path in sorted(members, key=lambda path: tops[path[0]])]
    catalog = Catalog([e for e, _ in merged], containers, list(merger.layouts), list(merger.sets), world_size)
    catalog = mark_own(catalog, ())
    copied = [i for i, (_, needed) in enumerate(merged) if needed and catalog.entries[i].kind != "own"]
    buffers = {i for i in copied if _is_plain_buffer(members[catalog.entries[i].path][0][1])}
    return Plan(catalog, tuple(i for i in copied if i not in buffers), tuple(sorted(buffers)))


def _is_plain_buffer(entry: Entry) -> bool:
    return entry.buffer and entry.layout == 0


def mark_own(catalog: Catalog, differing: Collection[int]) -> Catalog:
    """Return the catalog with the entries at `differing`, and all aliases of `own` entries, made `own`."""
    entries = list(catalog.entries)
    for index in differing:
        entries[index] = _own(entries[index])
    own = {entry.path for entry in entries if entry.kind == "own"}
    if not own:
        return catalog
    entries = [_own(e) if e.alias is not None and root_in(own, e.alias) else e for e in entries]
    return replace(catalog, entries=entries)


def root_in(roots: Collection[Path], path: Path) -> Path | None:
    """Return the shortest path in `roots` that is a prefix of `path` or equal to it, or None."""
    return next((path[:n] for n in range(1, len(path) + 1) if path[:n] in roots), None)


def _own(entry: Entry) -> Entry:
    return Entry(entry.path, entry.dtype, entry.shape, "own", holders=entry.holders)


def _containers_and_conflicts(variants: Sequence[Variant]) -> tuple[list[Container], set[Path]]:
    """Return the merged containers, and the paths at which the ranks' states differ in structure."""
    if len(variants) == 1:
        return variants[0][0].containers, set()
    leaves = {entry.path for catalog, _ in variants for entry in catalog.entries}
    conflicts = leaves & {path[:n] for path in leaves for n in range(1, len(path))}
    containers: dict[Path, Container] = {}
    uneven = set()
    for catalog, _ in variants:
        for container in catalog.containers:
            first = containers.setdefault(container.path, container)
            if first != container and first.kind == container.kind == "optimizer":
                # Pipeline stages group their parameters differently, and still merge by name.
                containers[container.path] = replace(first, groups=())
            elif first != container:
                uneven.add(container.path)
                containers[container.path] = max(first, container, key=lambda c: c.length)
    uneven |= _in_other_orders(variants, {c.path for c in containers.values() if c.kind == "ordered_dict"})
    if uneven:
        # A container that holds sharded tensors is no conflict: a list of modules may be longer on one
        # pipeline stage.
        sharded = {entry.path for catalog, _ in variants for entry in catalog.entries if entry.layout}
        conflicts |= uneven - {path[:n] for path in sharded for n in range(1, len(path))}
    return [c for c in containers.values() if not root_in(conflicts, c.path)], conflicts


def _in_other_orders(variants: Sequence[Variant], dicts: Collection[Path]) -> set[Path]:
    """Return the paths in `dicts` of ordered dicts that have the same keys in another order on some rank."""
    orders: dict[tuple[Path, frozenset[Part]], list[Part]] = {}
    found = set()
    for catalog, _ in variants if dicts else ():
        keys: dict[Path, dict[Part, None]] = {}
        for entry in catalog.entries:
            for n in range(1, len(entry.path)):
                if entry.path[:n] in dicts:
                    keys.setdefault(entry.path[:n], {})[entry.path[n]] = None
        for path, order in keys.items():
            if orders.setdefault((path, frozenset(order)), list(order)) != list(order):
                found.add(path)
    return found


class _Merger:
    """Merges entries one path at a time, and collects the distinct layouts and rank sets that they use."""

    def __init__(self, variants: Sequence[Variant], world_size: int, purpose: Purpose) -> None:
        self._variants = variants
        self._purpose = purpose
        self.layouts: dict[Layout, int] = {replicated(((0, world_size),)): 0}
        self.sets: dict[Runs, int] = {}
        self._holders: dict[tuple[int, ...], int | None] = {}
        self._regular: dict[tuple[tuple[int, int], ...], tuple[Mesh, bool] | None] = {}
        self._irregular: dict[tuple[tuple[tuple[int, int], ...], Shape], Boxes | None] = {}

    def entry(self, members: list[tuple[int, Entry]]) -> tuple[Entry, bool]:
        """Merge the (variant, entry) pairs of one path. Also return whether its copies must be compared."""
        first = members[0][1]
        holders = self._holder_set(tuple(dict.fromkeys(variant for variant, _ in members)))
        forms = {(entry.kind, entry.dtype, entry.shape) for _, entry in members}
        tied_alike = all(entry.alias == first.alias for _, entry in members)
        if first.kind == "own" or len(forms) > 1:
            return Entry(first.path, kind="own", holders=holders), False
        uses = tuple((variant, entry.layout) for variant, entry in members)
        if uses not in self._regular:
            self._regular[uses] = self._mesh(uses)
        layout: Layout | None
        if regular := self._regular[uses]:
            layout, compare = regular
        else:
            if (uses, first.shape) not in self._irregular:
                self._irregular[uses, first.shape] = self._boxes(uses, first)
            layout = self._irregular[uses, first.shape]
            compare = layout is not None and layout.copies > 1
        if layout is None or (self._purpose == "parts" and not tied_alike):
            return _own(replace(first, holders=holders)), False
        merged = replace(
            first,
            alias=first.alias if tied_alike else None,
            form=first.form if all(entry.form == first.form for _, entry in members) else None,
            layout=self.layouts.setdefault(layout, len(self.layouts)),
            holders=holders,
        )
        return merged, compare and merged.alias is None

    def _ranks(self, variants: Collection[int]) -> list[int]:
        return sorted(rank for variant in variants for rank in self._variants[variant][1])

    def _holder_set(self, variants: tuple[int, ...]) -> int | None:
        if len(variants) == len(self._variants):
            return None
        if variants not in self._holders:
            self._holders[variants] = self.sets.setdefault(ranks.pack(self._ranks(variants)), len(self.sets))
        return self._holders[variants]

    def _mesh(self, uses: tuple[tuple[int, int], ...]) -> tuple[Mesh, bool] | None:
        """Return one `Mesh` for the (variant, layout index) pairs in `uses`, or None if no mesh fits them.

        The flag says whether the mesh treats as replicas some copies that might differ.
        """
        if not any(layout for _, layout in uses):
            mesh = replicated(ranks.pack(self._ranks([variant for variant, _ in uses])))
            return mesh, mesh.copies > 1
        users: dict[Mesh, list[int]] = {}
        for variant, index in uses:
            layout = self._variants[variant][0].layouts[index]
            if index == 0 or not isinstance(layout, Mesh):
                return None
            users.setdefault(layout, []).append(variant)
        first = next(iter(users))
        for mesh, variants in users.items():
            alike = (mesh.shape, mesh.cuts) == (first.shape, first.cuts)
            if not alike or sorted(ranks.unpack(mesh.ranks)) != self._ranks(variants):
                return None
        if len(users) == 1:
            return first, False
        # Equal meshes over different ranks, as with tensor parallelism under DDP, are stacked along a new
        # replica dimension.
        stacked = ranks.pack(rank for mesh in users for rank in ranks.unpack(mesh.ranks))
        cuts = tuple(Cut(cut.mesh_dim + 1, cut.tensor_dim, cut.stride) for cut in first.cuts)
        return Mesh((len(users), *first.shape), stacked, cuts), True

    def _boxes(self, uses: tuple[tuple[int, int], ...], entry: Entry) -> Boxes | None:
        """Return a layout that lists every rank's boxes, or None if ranks with different shards overlap."""
        by_shard: dict[tuple[Box, ...], list[int]] = {}
        for variant, index in uses:
            catalog, members = self._variants[variant]
            layout = catalog.layouts[index]
            for rank in members:
                if index == 0:
                    boxes = [whole(entry.shape)]
                elif isinstance(layout, Boxes):
                    boxes = [box for box, _ in layout.boxes]
                else:
                    boxes = [box for box, _ in layout.held_by(entry.shape, rank)]
                by_shard.setdefault(tuple(sorted(boxes)), []).append(rank)
        listed = [(box, ranks.pack(sorted(held))) for boxes, held in by_shard.items() for box in boxes]
        if any_overlap(box for box, _ in listed):
            return None
        covered = sum(box.numel for box, _ in listed)
        if covered != prod(entry.shape) and self._purpose != "load":
            raise CheckpointError(
                f"Cannot save {dotted(entry.path)}: the shards on "
                f"{ranks.describe(self._ranks([variant for variant, _ in uses]))} hold {covered} of its "
                f"{prod(entry.shape)} elements. Every rank that has a shard must be in the group, "
                "and have this key in its state."
            )
        return Boxes(tuple(sorted(listed)))
