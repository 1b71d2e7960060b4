"""Validates an untrusted catalog, in time and memory proportional to its encoded size."""

from __future__ import annotations

from math import prod
from typing import Protocol

from shardkeep.planner import limits, ranks
from shardkeep.planner.boxes import Shape
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.planner.entries import Container, Entry
from shardkeep.planner.keys import Path, dotted
from shardkeep.planner.layouts import Boxes, Layout, Mesh
from shardkeep.planner.ranks import Runs

_SHOWN = 200


class _CatalogFields(Protocol):
    """The fields of a `Catalog`, which imports this module."""

    @property
    def entries(self) -> list[Entry]: ...
    @property
    def containers(self) -> list[Container]: ...
    @property
    def layouts(self) -> list[Layout]: ...
    @property
    def rank_sets(self) -> list[Runs]: ...
    @property
    def world_size(self) -> int: ...


class _Invalid(Exception):
    pass


def problem_of(catalog: _CatalogFields) -> str | None:
    """Return a phrase that names what is invalid in the catalog, such as "an impossible mesh", or None."""
    try:
        _check_counts(catalog)
        by_path = {entry.path: entry for entry in catalog.entries}
        _check_paths(catalog, by_path)
        _check_entries(catalog, by_path)
    except _Invalid as problem:
        return str(problem)
    return None


def _shown(path: Path) -> str:
    return dotted(path[: limits.MAX_DEPTH])[:_SHOWN]


def _require_within(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise _Invalid(f"{count if count < 1 << 128 else 'too many'} {what}, where the limit is {limit}")


def _check_counts(catalog: _CatalogFields) -> None:
    _require_within(len(catalog.entries), limits.MAX_ENTRIES, "entries")
    _require_within(catalog.world_size, limits.MAX_WORLD_SIZE, "ranks")
    if catalog.world_size < 1:
        raise _Invalid(f"a world size of {catalog.world_size}")
    if not all(ranks.is_valid(runs, catalog.world_size) for runs in catalog.rank_sets):
        raise _Invalid("an impossible set of ranks")
    _require_within(sum(map(ranks.count, catalog.rank_sets)), limits.MAX_LISTED_RANKS, "ranks in its sets")


def _check_paths(catalog: _CatalogFields, by_path: dict[Path, Entry]) -> None:
    if len(by_path) < len(catalog.entries) or () in by_path:
        raise _Invalid("a repeated or empty key")
    deepest = max(by_path, key=len, default=())
    _require_within(len(deepest), limits.MAX_DEPTH, f"levels of nesting at {_shown(deepest)}")
    level = set(by_path)
    inner: set[Path] = set()
    while level:
        if any(type(path[-1]) is int and not -(1 << 63) <= path[-1] < 1 << 63 for path in level):
            raise _Invalid("a key that is an integer of more than 64 bits")
        level = {path[:-1] for path in level} - inner - {()}
        inner |= level
    if both := inner.intersection(by_path):
        raise _Invalid(f"an entry for {min(map(_shown, both))}, and others below it")
    for container in catalog.containers:
        fits = container.limit is None or container.length <= container.limit < 1 << 63
        fits = fits and all(0 <= size <= limits.MAX_ENTRIES for size in container.groups)
        if not (fits and 0 <= container.length < 1 << 63 and 0 < len(container.path) <= limits.MAX_DEPTH):
            raise _Invalid(f"an impossible {container.kind} at {_shown(container.path)}")


def _check_entries(catalog: _CatalogFields, by_path: dict[Path, Entry]) -> None:
    for entry in catalog.entries:
        if entry.placements and not all(-1 <= dim < len(entry.shape) for dim in entry.placements):
            raise _Invalid(f"impossible placements for {_shown(entry.path)}")
        if (form := entry.form) and form.strides is not None and entry.kind == "tensor":
            reach = sum((size - 1) * step for size, step in zip(entry.shape, form.strides, strict=False))
            fits = len(form.strides) == len(entry.shape) and min(form.offset, 0, *form.strides) == 0
            if not (fits and form.offset + reach < form.extent <= limits.MAX_BYTES):
                raise _Invalid(f"impossible strides for {_shown(entry.path)}")
    layouts = [(_dimensions(layout), layout.copies) for layout in catalog.layouts]
    # Check one entry of each distinct form, since most entries share theirs with many others.
    forms = {(e.kind, e.dtype, e.shape, e.layout, e.parts, e.holders): e for e in catalog.entries}
    for entry in forms.values():
        key = _shown(entry.path)
        if entry.dtype and entry.dtype not in ITEMSIZE:
            raise _Invalid(f"the unknown dtype {entry.dtype[:_SHOWN]!r} for {key}")
        _check_shape(entry.shape, ITEMSIZE.get(entry.dtype, 1), key)
        if not (bool(entry.dtype) == (entry.kind == "tensor") or entry.kind == "own"):
            raise _Invalid(f"a {entry.kind} {'with' if entry.dtype else 'without'} a dtype at {key}")
        if not 0 <= entry.layout < len(layouts) or (entry.shape and not entry.dtype):
            raise _Invalid(f"an impossible layout for {key}")
        dimensions, copies = layouts[entry.layout]
        if not (entry.kind == "own" or len(entry.shape) in dimensions) or not 1 <= entry.parts <= copies:
            raise _Invalid(f"a layout that does not fit {key}")
        if entry.holders is not None and not 0 <= entry.holders < len(catalog.rank_sets):
            raise _Invalid(f"an impossible set of ranks for {key}")
        layout = catalog.layouts[entry.layout]
        if entry.kind == "value" and isinstance(layout, Boxes) and len(layout.boxes) != 1:
            raise _Invalid(f"a layout that does not fit {key}")
    for entry in catalog.entries:
        if entry.alias is not None:
            tied_to = by_path.get(entry.alias)
            tensors = tied_to is not None and tied_to.alias is None and tied_to.kind == entry.kind == "tensor"
            if not (tensors and tied_to and (tied_to.dtype, tied_to.shape) == (entry.dtype, entry.shape)):
                raise _Invalid(f"a tie of {_shown(entry.path)} to what is not a tensor like it")


def _check_shape(shape: Shape, itemsize: int, key: str) -> None:
    _require_within(len(shape), limits.MAX_DIMENSIONS, f"dimensions in {key}")
    if not all(0 <= size <= limits.MAX_BYTES for size in shape):
        raise _Invalid(f"an impossible shape for {key}")
    _require_within(prod(size or 1 for size in shape) * itemsize, limits.MAX_BYTES, f"bytes in {key}")


def _dimensions(layout: Layout) -> range:
    """Validate a layout, and return the range of tensor `ndim`s that it can apply to."""
    if isinstance(layout, Mesh):
        _check_mesh(layout)
        return range(max((cut.tensor_dim + 1 for cut in layout.cuts), default=0), limits.MAX_DIMENSIONS + 1)
    counts = {len(side) for box, _ in layout.boxes for side in (box.offsets, box.sizes)}
    if len(counts) > 1 or not all(ranks.is_valid(held, limits.MAX_WORLD_SIZE) for _, held in layout.boxes):
        raise _Invalid("an impossible list of boxes")
    return range(min(counts), min(counts) + 1) if counts else range(limits.MAX_DIMENSIONS + 1)


def _check_mesh(mesh: Mesh) -> None:
    _require_within(len(mesh.shape), limits.MAX_DIMENSIONS, "dimensions in a mesh")
    _require_within(ranks.count(mesh.ranks), limits.MAX_WORLD_SIZE, "ranks in a mesh")
    valid = (
        ranks.is_valid(mesh.ranks, limits.MAX_WORLD_SIZE)
        and min(mesh.shape, default=0) > 0
        and prod(mesh.shape) == ranks.count(mesh.ranks)
        and len({cut.mesh_dim for cut in mesh.cuts}) == len(mesh.cuts)
        and all(0 <= c.mesh_dim < len(mesh.shape) and c.tensor_dim >= 0 and c.stride > 0 for c in mesh.cuts)
    )
    if not valid:
        raise _Invalid("an impossible mesh")
    pieces = prod(mesh.shape[cut.mesh_dim] * cut.stride for cut in mesh.cuts)
    _require_within(pieces, limits.MAX_PIECES, "pieces of one tensor")
