"""Layouts: which ranks hold which boxes of a tensor. Ranks are numbered within the group."""

from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, ClassVar

from msgspec import Struct

from shardkeep.planner import ranks
from shardkeep.planner.boxes import Box, Shape, even_part, whole
from shardkeep.planner.limits import MAX_PIECES
from shardkeep.planner.ranks import Runs

Range = tuple[int, int]
Held = tuple[Box, Sequence[int]]
"""A box, and the ranks that each have a copy of it."""


class Cut(Struct, frozen=True, array_like=True, gc=False):
    """One mesh dimension sharding one tensor dimension.

    The range left by earlier cuts is split into `stride` parts, and each part is split among the ranks.
    """

    mesh_dim: int
    tensor_dim: int
    stride: int = 1


class Mesh(Struct, frozen=True, tag="mesh", cache_hash=True):
    """A regular layout, like a DTensor's. The tensor is replicated along mesh dimensions that have no cut."""

    shape: Shape
    ranks: Runs
    """The rank at each coordinate, in row-major order."""
    cuts: tuple[Cut, ...] = ()
    """The cuts, in the order in which they apply."""

    @property
    def copies(self) -> int:
        return prod(self.shape) // prod(self.shape[cut.mesh_dim] for cut in self.cuts)

    @property
    def sole_holder(self) -> int | None:
        """The rank of a mesh that has only one, or else None."""
        return self.ranks[0][0] if prod(self.shape) == 1 else None

    def shard_of(self, rank: int) -> Hashable:
        """Return a key that is equal for ranks that hold the same boxes, or None for a rank outside."""
        coordinate = _coordinate(self, rank)
        return None if coordinate is None else tuple(coordinate[cut.mesh_dim] for cut in self.cuts)

    def held_by(self, shape: Shape, rank: int) -> Sequence[Held]:
        """The non-empty boxes that `rank` holds."""
        return _held_by(self, shape, rank)

    def touching(self, shape: Shape, box: Box) -> Iterator[Held]:
        """Yield the boxes that overlap `box`, with their holders.

        Binary search avoids visiting the others.
        """
        choices = []
        for dim, size in enumerate(shape):
            starts, rows = _dimension_table(size, self.shape, _cuts_on(self.cuts, dim))
            first = max(bisect_right(starts, box.offsets[dim]) - 1, 0)
            choices.append(rows[first : bisect_right(starts, box.offsets[dim] + box.sizes[dim] - 1)])
        for rows_by_dim in product(*choices):
            found = Box(tuple(row[0] for row in rows_by_dim), tuple(row[1] - row[0] for row in rows_by_dim))
            yield found, _Replicas(self, sum(row[2] for row in rows_by_dim))


class Boxes(Struct, frozen=True, tag="boxes", cache_hash=True):
    """An irregular layout: disjoint boxes, each listed with the ranks that hold it."""

    boxes: tuple[tuple[Box, Runs], ...]
    sole_holder: ClassVar[None] = None

    @property
    def copies(self) -> int:
        return max((ranks.count(holders) for _, holders in self.boxes), default=1)

    def shard_of(self, rank: int) -> Hashable:
        """Return a key that is equal for ranks that hold the same boxes, or None for a rank with no box."""
        return tuple(box for box, _ in _boxes_by_rank(self).get(rank, ())) or None

    def held_by(self, shape: Shape, rank: int) -> Sequence[Held]:
        """The non-empty boxes that `rank` holds."""
        return _boxes_by_rank(self).get(rank, ())

    def touching(self, shape: Shape, box: Box) -> Iterator[Held]:
        """The boxes that share an element with `box`."""
        return ((held, ranks.Listed(holders)) for held, holders in self.boxes if held.intersect(box))


Layout = Mesh | Boxes


def replicated(holders: Runs) -> Mesh:
    """The layout in which each of `holders` has the whole tensor."""
    return Mesh((ranks.count(holders),), holders)


@lru_cache(maxsize=4096)
def local_boxes(
    shape: Shape, mesh_shape: Shape, cuts: tuple[Cut, ...], coordinate: Shape
) -> tuple[Shape, tuple[tuple[Box, Box], ...]]:
    """Return the shape of the local tensor at a mesh coordinate, and its boxes.

    Each box is given as a pair: its place in the global tensor, and its place in the local tensor.
    """
    by_dim = []
    for dim, size in enumerate(shape):
        ranges = [(0, size)]
        for cut in _cuts_on(cuts, dim):
            ranges = _apply(ranges, cut, mesh_shape[cut.mesh_dim], coordinate[cut.mesh_dim])
        placed, local = [], 0
        for start, stop in ranges:
            if stop > start:
                placed.append((start, local, stop - start))
                local += stop - start
        by_dim.append(placed)
    boxes = []
    for rows in product(*by_dim):
        sizes = tuple(row[2] for row in rows)
        boxes.append((Box(tuple(row[0] for row in rows), sizes), Box(tuple(row[1] for row in rows), sizes)))
    return tuple(sum(row[2] for row in placed) for placed in by_dim), tuple(boxes)


def _cuts_on(cuts: tuple[Cut, ...], dim: int) -> tuple[Cut, ...]:
    return tuple(cut for cut in cuts if cut.tensor_dim == dim)


def _apply(ranges: list[Range], cut: Cut, parts: int, index: int) -> list[Range]:
    """Apply `cut` to the concatenated `ranges`, and return the ranges of part `index` of `parts`."""
    total = sum(stop - start for start, stop in ranges)
    kept: list[Range] = []
    for outer in range(min(cut.stride, total)):
        base, end = even_part(total, cut.stride, outer)
        low, high = (base + edge for edge in even_part(end - base, parts, index))
        for start, stop in ranges:
            first, last = max(start, start + low), min(stop, start + high)
            if first < last:
                if kept and kept[-1][1] == first:
                    first = kept.pop()[0]
                kept.append((first, last))
            low -= stop - start
            high -= stop - start
    return kept


_Table = tuple[list[int], list[tuple[int, int, int]]]
_tables: dict[tuple[int, Shape, tuple[Cut, ...]], _Table] = {}


def _dimension_table(size: int, mesh_shape: Shape, cuts: tuple[Cut, ...]) -> _Table:
    """Return the shard ranges of one tensor dimension, cached: their starts for bisection, and their rows.

    The rows are sorted. Each is (start, stop, this dimension's share of the holder's flat mesh position).
    """
    if (table := _tables.get((size, mesh_shape, cuts))) is None:
        # Bound the total rows as well as the tables, because a checkpoint can describe a very large table.
        if len(_tables) >= 256 or sum(len(rows) for _, rows in list(_tables.values())) > MAX_PIECES:
            _tables.clear()
        table = _tables[size, mesh_shape, cuts] = _new_table(size, mesh_shape, cuts)
    return table


def _new_table(size: int, mesh_shape: Shape, cuts: tuple[Cut, ...]) -> _Table:
    owners = [([(0, size)], 0)] if size else []
    for cut in cuts:
        parts, step = mesh_shape[cut.mesh_dim], prod(mesh_shape[cut.mesh_dim + 1 :])
        owners = [
            (kept, offset + index * step)
            for ranges, offset in owners
            for index in range(min(parts, size))
            if (kept := _apply(ranges, cut, parts, index))
        ]
    rows = sorted((start, stop, offset) for ranges, offset in owners for start, stop in ranges)
    return [row[0] for row in rows], rows


def _coordinate(mesh: Mesh, rank: int) -> Shape | None:
    position = _positions(mesh).get(rank)
    if position is None:
        return None
    coordinate = []
    for size in reversed(mesh.shape):
        position, index = divmod(position, size)
        coordinate.append(index)
    return tuple(reversed(coordinate))


@lru_cache(maxsize=64)
def _positions(mesh: Mesh) -> dict[int, int]:
    return {rank: position for position, rank in enumerate(ranks.unpack(mesh.ranks))}


class _Replicas(Sequence[int]):
    """The ranks that hold one shard, whose first holder is at the flat mesh position `offset`.

    Ranks are computed on access, because a reader needs only one and a checkpoint can claim very many.
    """

    def __init__(self, mesh: Mesh, offset: int) -> None:
        self._members, self._axes, self._length = _replication(mesh)
        self._offset = offset

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        index, position = range(self._length)[index], self._offset
        for size, step in self._axes:
            index, coordinate = divmod(index, size)
            position += coordinate * step
        return self._members[position]


@lru_cache(maxsize=256)
def _replication(mesh: Mesh) -> tuple[Sequence[int], list[tuple[int, int]], int]:
    """Return the mesh's ranks, each replicated dimension's (size, stride) in reverse, and `copies`."""
    sharded = {cut.mesh_dim for cut in mesh.cuts}
    axes = [(size, prod(mesh.shape[d + 1 :])) for d, size in enumerate(mesh.shape) if d not in sharded]
    return ranks.Listed(mesh.ranks), axes[::-1], mesh.copies


@lru_cache(maxsize=4096)
def _replicas(mesh: Mesh, offset: int) -> tuple[int, ...]:
    return tuple(_Replicas(mesh, offset))


@lru_cache(maxsize=4096)
def _held_by(mesh: Mesh, shape: Shape, rank: int) -> tuple[Held, ...]:
    coordinate = _coordinate(mesh, rank)
    if coordinate is None or not whole(shape).numel:
        return ()
    offset = sum(coordinate[cut.mesh_dim] * prod(mesh.shape[cut.mesh_dim + 1 :]) for cut in mesh.cuts)
    _, boxes = local_boxes(shape, mesh.shape, mesh.cuts, coordinate)
    return tuple((box, _replicas(mesh, offset)) for box, _ in boxes)


@lru_cache(maxsize=256)
def _boxes_by_rank(layout: Boxes) -> dict[int, list[Held]]:
    by_rank: dict[int, list[Held]] = {}
    for box, holders in layout.boxes:
        members = ranks.unpack(holders)
        for rank in members:
            by_rank.setdefault(rank, []).append((box, members))
    return by_rank
