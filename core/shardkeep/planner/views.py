"""Views: tensors that are defined as rearranged elements of other tensors, without any data.

Slicing, joining, transposing and reshaping a view only change its list of pieces. A load or an export then
asks which pieces lie in the box that it needs, and reads those alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from math import gcd, prod

from msgspec import Struct
from msgspec.structs import replace

from shardkeep.planner.boxes import Box, Shape


class Axis(Struct, frozen=True, array_like=True, gc=False):
    """One loop of a strided copy. Each of its `size` turns advances in the source and in the view."""

    size: int
    source_dim: int
    source_step: int
    dim: int
    step: int


class Piece(Struct, frozen=True, array_like=True, gc=False):
    """Nested loops that copy elements of the tensor `source`, from `source_offsets` to `offsets`."""

    source: str
    source_offsets: Shape
    offsets: Shape
    axes: tuple[Axis, ...]
    """In the source's row-major order. No axis has size 1."""

    @property
    def sizes(self) -> Shape:
        return tuple(axis.size for axis in self.axes)

    @property
    def numel(self) -> int:
        return prod(self.sizes)

    @property
    def source_box(self) -> Box:
        """The smallest box of the source that holds all elements of this piece."""
        sizes = [1] * len(self.source_offsets)
        for axis in self.axes:
            sizes[axis.source_dim] += (axis.size - 1) * axis.source_step
        return Box(self.source_offsets, tuple(sizes))

    @property
    def is_box(self) -> bool:
        """Whether the piece is all of `source_box`, with one loop for each dimension."""
        dims = {axis.source_dim for axis in self.axes if axis.source_step == 1}
        return len(dims) == len(self.axes)

    def part(self, index: int, start: int, stop: int) -> "Piece":
        """Return the turns `start` to `stop` of the loop at `index`."""
        axis = self.axes[index]
        shorter = (replace(axis, size=stop - start),) if stop - start != 1 else ()
        return Piece(
            self.source,
            _moved(self.source_offsets, axis.source_dim, start * axis.source_step),
            _moved(self.offsets, axis.dim, start * axis.step),
            (*self.axes[:index], *shorter, *self.axes[index + 1 :]),
        )

    def bounded(self, max_numel: int) -> Iterator["Piece"]:
        """Cut into pieces whose `source_box` has at most `max_numel` elements."""
        if not self.axes or self.source_box.numel <= max_numel:
            yield self
            return
        size = self.axes[0].size
        for start, stop in ((0, size // 2), (size // 2, size)):
            yield from self.part(0, start, stop).bounded(max_numel)


class View(Struct, frozen=True, array_like=True):
    """A tensor made of disjoint pieces of other tensors. Elements that no piece covers are *gaps*."""

    dtype: str
    shape: Shape
    pieces: tuple[Piece, ...]
    sources: tuple[str, ...]
    """The keys of the tensors that the view was made from."""

    @staticmethod
    def of(key: str, dtype: str, shape: Shape) -> "View":
        """Return the view that is the whole tensor `key`."""
        origin = (0,) * len(shape)
        axes = tuple(Axis(size, dim, 1, dim, 1) for dim, size in enumerate(shape) if size != 1)
        return View(dtype, shape, (Piece(key, origin, origin, axes),) if all(shape) else (), (key,))

    @property
    def has_gaps(self) -> bool:
        return sum(piece.numel for piece in self.pieces) < prod(self.shape)

    def within(self, box: Box) -> list[Piece]:
        """Return the pieces of the elements in `box`."""
        pieces = list(self.pieces)
        for dim, (start, size) in enumerate(zip(box.offsets, box.sizes, strict=True)):
            if size != self.shape[dim]:
                pieces = [part for piece in pieces for part in _restricted(piece, dim, start, start + size)]
        return pieces

    def with_sources(self, names: Mapping[str, str]) -> "View":
        """Return this view with each source in `names` replaced."""
        if not any(source in names for source in self.sources):
            return self
        pieces = tuple(replace(piece, source=names.get(piece.source, piece.source)) for piece in self.pieces)
        return replace(self, pieces=pieces, sources=tuple(names.get(key, key) for key in self.sources))

    def narrow(self, dim: int, start: int, stop: int) -> "View":
        """Return the range `start` to `stop` of `dim`. A range past the end gives gaps."""
        kept = (part for piece in self.pieces for part in _restricted(piece, dim, start, stop))
        pieces = tuple(replace(piece, offsets=_moved(piece.offsets, dim, -start)) for piece in kept)
        return replace(self, shape=_moved(self.shape, dim, stop - start - self.shape[dim]), pieces=pieces)

    def select(self, dim: int, index: int) -> "View":
        return self.narrow(dim, index, index + 1).reshape((*self.shape[:dim], *self.shape[dim + 1 :]))

    def permute(self, order: Sequence[int]) -> "View":
        """Reorder the dimensions, as `torch.permute` does."""
        pieces = tuple(
            replace(
                piece,
                offsets=tuple(piece.offsets[dim] for dim in order),
                axes=tuple(replace(axis, dim=order.index(axis.dim)) for axis in piece.axes),
            )
            for piece in self.pieces
        )
        return replace(self, shape=tuple(self.shape[dim] for dim in order), pieces=pieces)

    def reshape(self, shape: Shape) -> "View":
        """Give the elements, in row-major order, another shape with as many elements."""
        if shape == self.shape:
            return self
        # The pieces are flattened into one dimension, from which the new ones are then split off in turn.
        pieces = [_flattened(piece, self.shape) for piece in self.pieces]
        for dim in range(1, len(shape)):
            inner = prod(shape[dim:])
            pieces = [part for piece in pieces for part in _unflattened(piece, inner)]
        merged = (replace(p, offsets=p.offsets[: len(shape)], axes=_merged(p.axes)) for p in pieces)
        return replace(self, shape=shape, pieces=tuple(merged))


def concatenate(views: Sequence[View], dim: int) -> View:
    """Join views along `dim`. Raises `ValueError` if their dtypes or other dimensions differ."""
    forms = {(view.dtype, view.shape[:dim], view.shape[dim + 1 :], len(view.shape)) for view in views}
    if len(forms) > 1:
        listed = ", ".join(dict.fromkeys(f"{view.dtype} {view.shape}" for view in views))
        raise ValueError(f"the dtypes or shapes do not fit each other: {listed}")
    pieces: list[Piece] = []
    size = 0
    for view in views:
        pieces += [replace(piece, offsets=_moved(piece.offsets, dim, size)) for piece in view.pieces]
        size += view.shape[dim]
    first = views[0]
    sources = tuple(dict.fromkeys(key for view in views for key in view.sources))
    return View(first.dtype, _moved(first.shape, dim, size - first.shape[dim]), tuple(pieces), sources)


def stack(views: Sequence[View], dim: int) -> View:
    """Join views along a new dimension `dim`."""
    return concatenate([view.reshape((*view.shape[:dim], 1, *view.shape[dim:])) for view in views], dim)


def _moved(offsets: Shape, dim: int, by: int) -> Shape:
    return (*offsets[:dim], offsets[dim] + by, *offsets[dim + 1 :])


def _reach(piece: Piece, indexes: Sequence[int]) -> int:
    """Return how far the loops at `indexes` advance in the view, from their first turn to their last."""
    return sum((piece.axes[index].size - 1) * piece.axes[index].step for index in indexes)


def _restricted(piece: Piece, dim: int, low: int, high: int) -> Iterator[Piece]:
    """Yield the parts of `piece` whose position along `dim` is at least `low` and below `high`."""
    loops = [index for index, axis in enumerate(piece.axes) if axis.dim == dim]
    first, reach = piece.offsets[dim], _reach(piece, loops)
    if first + reach < low or first >= high or low >= high:
        return
    if low <= first and first + reach < high:
        yield piece
        return
    # The turns of the outermost loop that lie wholly in the range make one piece. Those at its edges are
    # cut further.
    outer = max(loops, key=lambda index: piece.axes[index].step)
    size, step = piece.axes[outer].size, piece.axes[outer].step
    inner = reach - _reach(piece, [outer])
    begin, end = max(-((first + inner - low) // step), 0), min((high - 1 - first) // step + 1, size)
    start, stop = max(-((first - low) // step), 0), min((high - 1 - first - inner) // step + 1, size)
    if start < stop:
        yield piece.part(outer, start, stop)
    for turn in chain(range(begin, start), range(stop, end)) if start < stop else range(begin, end):
        yield from _restricted(piece.part(outer, turn, turn + 1), dim, low, high)


def _flattened(piece: Piece, shape: Shape) -> Piece:
    strides = [prod(shape[dim + 1 :]) for dim in range(len(shape))]
    offset = sum(position * stride for position, stride in zip(piece.offsets, strides, strict=True))
    axes = tuple(replace(axis, dim=0, step=axis.step * strides[axis.dim]) for axis in piece.axes)
    return replace(piece, offsets=(offset,), axes=_merged(axes))


def _unflattened(piece: Piece, inner: int) -> Iterator[Piece]:
    """Split the last dimension of the view into rows of `inner` elements, and yield the piece's parts."""
    last = len(piece.offsets) - 1
    pending = [piece]
    while pending:
        piece = pending.pop()
        row, column = divmod(piece.offsets[last], inner)
        # A loop whose step is a whole number of rows moves between rows. The others must stay in one row.
        in_row = [i for i, axis in enumerate(piece.axes) if axis.dim == last and axis.step % inner]
        if column + _reach(piece, in_row) < inner:
            axes = (
                replace(axis, dim=last + 1)
                if index in in_row
                else replace(axis, step=axis.step // inner if axis.dim == last else axis.step)
                for index, axis in enumerate(piece.axes)
            )
            yield replace(piece, offsets=(*piece.offsets[:last], row, column), axes=tuple(axes))
            continue
        index = max(in_row, key=lambda index: piece.axes[index].step)
        axis = piece.axes[index]
        period = inner // gcd(inner, axis.step)
        if (repeats := axis.size // period) > 1:
            # The loop is back in its first column after `period` turns, so it becomes two nested loops.
            outer = Axis(repeats, axis.source_dim, axis.source_step * period, last, axis.step * period)
            nested = (*piece.axes[:index], outer, replace(axis, size=period), *piece.axes[index + 1 :])
            pending.append(replace(piece, axes=nested))
            cut = repeats * period
        else:
            others = _reach(piece, in_row) - _reach(piece, [index])
            cut = max((inner - 1 - column - others) // axis.step + 1, 1)
            pending.append(piece.part(index, 0, cut))
        if cut < axis.size:
            pending.append(piece.part(index, cut, axis.size))


def _merged(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """Join each loop with the next one, where the two advance as a single loop does."""
    merged: list[Axis] = []
    for axis in axes:
        size = axis.size
        if merged and merged[-1] == replace(
            axis, size=merged[-1].size, source_step=axis.source_step * size, step=axis.step * size
        ):
            size *= merged.pop().size
        merged.append(replace(axis, size=size))
    return tuple(merged)
