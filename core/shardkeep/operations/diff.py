"""Comparing two checkpoints of any formats and shardings, within the memory budget."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from shardkeep.engine.reading import Loader
from shardkeep.errors import StateMismatchError, nearest
from shardkeep.interfaces.format import Reader
from shardkeep.operations import scan
from shardkeep.operations.inspect import opened
from shardkeep.operations.progress import Progress
from shardkeep.operations.scan import StoredLeaf
from shardkeep.operations.session import Session
from shardkeep.planner.boxes import Box, whole
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.planner.keys import dotted, matcher
from shardkeep.registry.uri import UriLike
from shardkeep.reports import TensorInfo

_INTEGERS = {"bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
_SHOWN = 60

What = Literal["only_first", "only_second", "kind", "shape", "shards", "dtype", "elements", "value"]
Name = tuple[str, int | None]
"""A key, and for per-rank state its rank."""


@dataclass(frozen=True)
class DiffInput:
    """One of the two checkpoints to compare, optionally narrowed to a subtree."""

    uri: UriLike
    options: Mapping[str, Any] | None = None
    subtree: str | None = None


@dataclass(frozen=True)
class Difference:
    key: str
    rank: int | None
    what: What
    """The kind of difference. For "dtype", the elements are compared too if both dtypes are numeric."""
    first: TensorInfo | str | None
    """The first checkpoint's tensor, or the start of its encoded value, or None if it lacks the key."""
    second: TensorInfo | str | None
    elements: int | None = None
    """The number of elements that differ by more than the tolerance."""
    largest: float | None = None
    """The largest absolute difference: NaN if only one side has a NaN, and None for non-numeric dtypes."""


@dataclass(frozen=True)
class Comparison:
    first: str
    second: str
    keys: int
    differences: Sequence[Difference]
    largest: float
    """The largest absolute difference of any elements, including those within the tolerance."""


@dataclass(frozen=True)
class _Side:
    session: Session
    reader: Reader
    loader: Loader
    leaves: dict[Name, StoredLeaf]

    def is_implied(self, name: Name) -> bool:
        leaf = self.leaves[name]
        return leaf.path != leaf.entry.path and leaf.reader.tied(leaf.path)

    def values(self, names: Sequence[Name]) -> dict[Name, bytes]:
        """Read the value entries among `names`, still encoded.

        Equal values have equal encodings, so comparing them needs no decoding or unpickling.
        """
        found: dict[Name, bytes] = {}
        wanted = ((self.leaves[n].reader, n) for n in names if n in self.leaves)
        for reader, some in scan.by_reader(wanted):
            some = [name for name in some if self.leaves[name].entry.kind == "value"]
            data = self.loader.read_values(reader, [self.leaves[name].entry for name in some])
            found.update(zip(some, data, strict=True))
        return found


def diff(
    first: DiffInput, second: DiffInput, *, keys: Sequence[str], tolerance: float, progress: Progress
) -> Comparison:
    """Compare two checkpoints key by key and element by element.

    NaN equals NaN, and -0 equals 0. `keys` are globs, matched against the keys below each subtree.
    """
    with _side(first) as one, _side(second) as other:
        names = _selected(list(one.leaves | other.leaves), keys)
        # Skip a key that neither checkpoint stores, and that is only implied as an alias of a tied tensor.
        names = [n for n in names if not all(s.is_implied(n) for s in (one, other) if n in s.leaves)]
        values = [side.session.operation.watch(partial(side.values, names)) for side in (one, other)]
        found = {}
        for name in names:
            a, b = (
                _shown(s.leaves.get(name), v.get(name)) for s, v in zip((one, other), values, strict=True)
            )
            found[name] = Difference(*name, _what(a, b), a, b)
        found = {n: d for n, d in found.items() if d.what != "value" or values[0][n] != values[1][n]}
        tensors = [name for name, difference in found.items() if _can_compare(difference)]
        measures = _measure(one, other, tensors, tolerance, progress)
        for name in tensors:
            if (measure := measures[name]) is None:
                found[name] = replace(found[name], what="shards")
            elif measure[0] or found[name].what == "dtype":
                found[name] = replace(found[name], elements=measure[0], largest=measure[1])
            else:
                del found[name]
        for side in (one, other):
            side.session.operation.watch(side.reader.confirm)
        largest = _largest([measure[1] for measure in measures.values() if measure]) or 0.0
        return Comparison(
            one.session.store.uri, other.session.store.uri, len(names), [*found.values()], largest
        )


@contextmanager
def _side(source: DiffInput) -> Iterator[_Side]:
    with opened("compare", source.uri, source.options) as (session, reader):
        prefix = f"{source.subtree}." if source.subtree else ""
        entries = [entry for entry in reader.catalog.entries if f"{dotted(entry.path)}.".startswith(prefix)]
        leaves = session.operation.watch(partial(scan.leaves_of, reader, entries))
        below = {(f.key.removeprefix(prefix), f.rank): f for f in leaves if f.key.startswith(prefix)}
        if prefix and not below:
            tops = ", ".join(sorted({str(entry.path[0]) for entry in reader.catalog.entries})[:20])
            raise StateMismatchError(
                f"{session.store.uri} has nothing below {source.subtree!r}. Its top level is: {tops}."
            )
        yield _Side(
            session, reader, Loader(session.store, session.workers, verify=session.options["verify"]), below
        )


def _selected(names: list[Name], patterns: Sequence[str]) -> list[Name]:
    keys = [key for key, _ in names]
    for pattern in patterns:
        if not any(map(matcher(pattern), keys)):
            raise StateMismatchError(
                f"No key of either matches {pattern!r}. {nearest(pattern, keys)}".rstrip()
            )
    wanted = matcher(patterns or "*")
    return [name for name in names if wanted(name[0])]


def _shown(leaf: StoredLeaf | None, value: bytes | None) -> TensorInfo | str | None:
    if value is not None:
        return value[:_SHOWN].decode(errors="replace") + ("..." if len(value) > _SHOWN else "")
    return TensorInfo(leaf.entry.shape, leaf.entry.dtype) if leaf else None


def _what(first: TensorInfo | str | None, second: TensorInfo | str | None) -> What:
    """Return the kind of difference. For "elements" and "value", the data has yet to be compared."""
    if first is None or second is None:
        return "only_first" if second is None else "only_second"
    if isinstance(first, str) or isinstance(second, str):
        return "value" if type(first) is type(second) else "kind"
    if first.shape != second.shape:
        return "shape"
    return "elements" if first.dtype == second.dtype else "dtype"


def _can_compare(difference: Difference) -> bool:
    sides = [side for side in (difference.first, difference.second) if isinstance(side, TensorInfo)]
    return difference.what == "elements" or (
        difference.what == "dtype" and all(_is_number(side.dtype) for side in sides)
    )


def _is_number(dtype: str) -> bool:
    return dtype in _INTEGERS or scan.is_floating(dtype)


def _measure(
    one: _Side, other: _Side, names: Sequence[Name], tolerance: float, progress: Progress
) -> dict[Name, tuple[int, float | None] | None]:
    """Return, for each tensor, the number of differing elements and the largest difference.

    The result is None for a per-rank tensor of which the two checkpoints store different boxes.
    """
    ours, theirs = (
        side.session.operation.watch(partial(scan.stored_boxes, [side.leaves[name] for name in names]))
        for side in (one, other)
    )
    results: dict[Name, list[tuple[int, float | None]]] = {}
    pieces = []
    for name, boxes, other_boxes in zip(names, ours, theirs, strict=True):
        entry = one.leaves[name].entry
        if name[1] is None and sum(box.numel for box in boxes) != whole(entry.shape).numel:
            boxes = [whole(entry.shape)]  # The read then names what is missing.
        if name[1] is None or boxes == other_boxes:
            results[name] = []
            itemsize = ITEMSIZE[entry.dtype] + ITEMSIZE[other.leaves[name].entry.dtype]
            pieces += [(one.leaves[name].reader, (name, box, itemsize)) for box in boxes]

    def read(side: _Side, batch: list[tuple[Name, Box]]) -> list[Tensor]:
        wanted = [(side.leaves[name].entry, box, side.leaves[name].entry.dtype) for name, box in batch]
        return side.loader.read_boxes(side.leaves[batch[0][0]].reader, wanted)

    def compare(batch: list[tuple[Name, Box]]) -> None:
        for (name, box), a, b in zip(batch, read(one, batch), read(other, batch), strict=True):
            results[name].append(_compare(a, b, tolerance, _is_number(one.leaves[name].entry.dtype)))
            progress.advance(box.numel)

    progress.expect(sum(box.numel for _, (_, box, _) in pieces))
    slab = min(one.session.workers.slab, other.session.workers.slab)
    tasks = [partial(compare, b) for _, some in scan.by_reader(pieces) for b in scan.batches(some, slab)]
    one.session.workers.run(tasks)
    measures = {
        n: (sum(c for c, _ in found), _largest([d for _, d in found])) for n, found in results.items()
    }
    return {name: measures.get(name) for name in names}


def _compare(a: Tensor, b: Tensor, tolerance: float, numbers: bool) -> tuple[int, float | None]:
    if a.dtype == b.dtype:
        left, right = (tensor.view(-1).view(torch.uint8).numpy() for tensor in (a, b))
        if np.array_equal(left, right):
            return 0, 0.0 if numbers else None
        if not numbers:
            return int((left != right).reshape(a.numel(), -1).any(axis=1).sum()), None
    count, largest = 0, []
    for x, y in zip(scan.tiles(a), scan.tiles(b), strict=True):
        distance = _distance(x, y)
        count += int((~(distance <= tolerance)).sum())
        largest.append(float(distance.max()))
    return count, _largest(largest)


def _distance(x: Tensor, y: Tensor) -> Tensor:
    if not any(tile.is_floating_point() or tile.is_complex() for tile in (x, y)):
        # Subtract the high and low 32 bits separately, because float64 cannot hold every 64-bit integer.
        (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
        return torch.from_numpy(np.abs((x_high - y_high) * 2.0**32 + (x_low - y_low)))
    x, y = scan.widened(x), scan.widened(y)
    if x.is_complex() or y.is_complex():
        x, y = x.to(torch.complex128), y.to(torch.complex128)
        return torch.hypot(_distance(x.real, y.real), _distance(x.imag, y.imag))
    return (x - y).abs_().masked_fill_((x == y) | (x.isnan() & y.isnan()), 0)


def _halves(tile: Tensor) -> tuple[Any, Any]:
    numbers = tile.numpy() if tile.dtype == torch.uint64 else tile.to(torch.int64).numpy()
    return (numbers >> 32).astype(np.float64), (numbers & 0xFFFFFFFF).astype(np.float64)


def _largest(distances: Sequence[float | None]) -> float | None:
    known = [distance for distance in distances if distance is not None]
    return math.nan if any(map(math.isnan, known)) else max(known, default=None)
