"""Geometry between a weight and the grids that it is stored as."""

from shardkeep.backend import Box, QuantizedWeight, Shape, StoredPart


def cells(box: Box, cell: Shape) -> Box:
    """The cells of that size which `box` touches, counted in cells."""
    first = tuple(offset // size for offset, size in zip(box.offsets, cell, strict=True))
    ends = (-(-(offset + n) // size) for offset, n, size in zip(box.offsets, box.sizes, cell, strict=True))
    return Box(first, tuple(end - start for start, end in zip(first, ends, strict=True)))


def region(box: Box, cell: Shape, shape: Shape) -> Box:
    """The elements of a tensor of `shape` that lie in a box of cells."""
    first = tuple(offset * size for offset, size in zip(box.offsets, cell, strict=True))
    sides = zip(box.sizes, cell, shape, first, strict=True)
    return Box(first, tuple(min(count * size, edge - start) for count, size, edge, start in sides))


def swapped(box: Box) -> Box:
    """The box with its last two dimensions exchanged."""
    return Box(*((*side[:-2], side[-1], side[-2]) for side in (box.offsets, box.sizes)))


def stored_box(weight: QuantizedWeight, part: StoredPart, box: Box) -> Box:
    """What a box of the weight needs of a part's grid."""
    needed = cells(box, part.covers)
    return swapped(needed) if weight.transposed else needed


def grid_shape(weight: QuantizedWeight, part: StoredPart) -> Shape:
    return stored_box(weight, part, Box.whole(weight.shape)).sizes


def reshaped(box: Box, old: Shape, new: Shape) -> Box | None:
    """The same elements once their tensor is reshaped, or None if they are then not a box."""
    start, stop = box.span(Box.whole(old))
    first, last = (next(Box.whole(new).run(at, at + 1)).offsets for at in (start, stop - 1))
    result = Box(first, tuple(max(b - a + 1, 0) for a, b in zip(first, last, strict=True)))
    return result if result.numel == box.numel else None
