"""Arithmetic on boxes: rectangular regions of a tensor, whose elements are in row-major order."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from math import prod

from msgspec import Struct

Shape = tuple[int, ...]


class Box(Struct, frozen=True, array_like=True, gc=False, order=True, cache_hash=True):
    """The region that starts at `offsets` and spans `sizes`. A scalar's box has no dimensions."""

    offsets: Shape
    sizes: Shape

    @staticmethod
    def whole(shape: Shape) -> "Box":
        """The box that covers a tensor of this shape."""
        return whole(shape)

    @staticmethod
    def any_overlap(boxes: Iterable["Box"]) -> bool:
        """Whether two of the boxes share an element."""
        return any_overlap(boxes)

    @property
    def numel(self) -> int:
        return prod(self.sizes)

    def intersect(self, other: "Box") -> "Box | None":
        """The region in both boxes, or None when they share no element."""
        offsets, sizes = [], []
        for a, m, b, n in zip(self.offsets, self.sizes, other.offsets, other.sizes, strict=True):
            start, stop = max(a, b), min(a + m, b + n)
            if start >= stop:
                return None
            offsets.append(start)
            sizes.append(stop - start)
        return Box(tuple(offsets), tuple(sizes))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Return the slices that select this box from a tensor that holds the region `outer`."""
        return tuple(
            slice(a - b, a - b + n) for a, n, b in zip(self.offsets, self.sizes, outer.offsets, strict=True)
        )

    def span(self, outer: "Box") -> tuple[int, int]:
        """Return the row-major positions in `outer` of this box's first element, and of one past its last."""
        first = last = 0
        for a, n, b, m in zip(self.offsets, self.sizes, outer.offsets, outer.sizes, strict=True):
            first = first * m + a - b
            last = last * m + a - b + n - 1
        return first, last + 1

    def narrow(self, dim: int, start: int, stop: int) -> "Box":
        """The part from `start` to `stop` along `dim`, counted from this box's own edge."""
        return Box(
            (*self.offsets[:dim], self.offsets[dim] + start, *self.offsets[dim + 1 :]),
            (*self.sizes[:dim], stop - start, *self.sizes[dim + 1 :]),
        )

    def slabs(self, max_numel: int) -> Iterator["Box"]:
        """Cut into boxes of at most `max_numel` elements that follow each other in row-major order."""
        numel = self.numel
        if numel <= max(max_numel, 1):
            if numel:
                yield self
            return
        dim = next(d for d, n in enumerate(self.sizes) if n > 1)
        rows = self.sizes[dim]
        step = max(1, max_numel // (numel // rows))
        for start in range(0, rows, step):
            yield from self.narrow(dim, start, min(start + step, rows)).slabs(max_numel)

    def run(self, start: int, stop: int, dim: int = 0) -> Iterator["Box"]:
        """Yield, in order, the boxes that cover this box's row-major positions `start` to `stop`."""
        if start >= stop:
            return
        if stop - start == self.numel:
            yield self
            return
        row = prod(self.sizes[dim + 1 :])
        while start < stop:
            index, inner = divmod(start, row)
            if inner == 0 and stop - start >= row:
                yield self.narrow(dim, index, stop // row)
                start = stop // row * row
            else:
                end = min(stop, (index + 1) * row)
                yield from self.narrow(dim, index, index + 1).run(inner, end - index * row, dim + 1)
                start = end


@lru_cache(maxsize=4096)
def whole(shape: Shape) -> Box:
    """The box that covers a tensor of this shape."""
    return Box((0,) * len(shape), shape)


def even_part(size: int, parts: int, index: int) -> tuple[int, int]:
    """Return (start, stop) of part `index` when `size` items are split as `torch.chunk` splits them.

    The last parts may be short or empty.
    """
    step = -(-size // parts)
    return min(step * index, size), min(step * (index + 1), size)


def any_overlap(boxes: Iterable[Box]) -> bool:
    """Whether two of the boxes share an element."""
    boxes = [box for box in boxes if box.numel]
    if len(boxes) < 2:
        return False
    if not boxes[0].sizes:
        return True
    # Sweeping along the dimension that is cut most keeps the list of open boxes short.
    dim = max(range(len(boxes[0].sizes)), key=lambda d: len({box.offsets[d] for box in boxes}))
    open_boxes: list[Box] = []
    for box in sorted(boxes, key=lambda box: box.offsets[dim]):
        open_boxes = [b for b in open_boxes if b.offsets[dim] + b.sizes[dim] > box.offsets[dim]]
        if any(box.intersect(other) for other in open_boxes):
            return True
        open_boxes.append(box)
    return False
