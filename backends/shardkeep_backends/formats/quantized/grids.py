"""Converts boxes between a weight's coordinates and those of its grids of codes and scales."""

from shardkeep.backend import Box, QuantizedWeight, Shape, StoredPart


def cells(box: Box, cell: Shape) -> Box:
    """Return the box, in grid coordinates, of the cells of shape `cell` that `box` overlaps."""
    first = tuple(offset // size for offset, size in zip(box.offsets, cell, strict=True))
    ends = (-(-(offset + n) // size) for offset, n, size in zip(box.offsets, box.sizes, cell, strict=True))
    return Box(first, tuple(end - start for start, end in zip(first, ends, strict=True)))


def region(box: Box, cell: Shape, shape: Shape) -> Box:
    """Convert a box of cells to element coordinates, clipped to a tensor of `shape`."""
    first = tuple(offset * size for offset, size in zip(box.offsets, cell, strict=True))
    sides = zip(box.sizes, cell, shape, first, strict=True)
    return Box(first, tuple(min(count * size, edge - start) for count, size, edge, start in sides))


def swapped(box: Box) -> Box:
    """Return the box with its last two dimensions exchanged."""
    return Box(*((*side[:-2], side[-1], side[-2]) for side in (box.offsets, box.sizes)))


def stored_box(weight: QuantizedWeight, part: StoredPart, box: Box) -> Box:
    """Return the box of a part's stored grid that is needed to decode `box` of the weight."""
    if part.whole:
        return Box.whole(part.shape or ())
    needed = cells(box, part.covers)
    return swapped(needed) if weight.transposed else needed


def grid_shape(weight: QuantizedWeight, part: StoredPart) -> Shape:
    return stored_box(weight, part, Box.whole(weight.shape)).sizes


def reshaped(box: Box, old: Shape, new: Shape) -> Box | None:
    """Return the box with the same elements after a reshape from `old` to `new`, or None if there is none."""
    start, stop = box.span(Box.whole(old))
    first, last = (next(Box.whole(new).run(at, at + 1)).offsets for at in (start, stop - 1))
    result = Box(first, tuple(max(b - a + 1, 0) for a, b in zip(first, last, strict=True)))
    return result if result.numel == box.numel else None
