"""Helpers for `diff` and `audit`, which read every element of a checkpoint in batches of bounded size."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from shardkeep.interfaces.format import Reader
from shardkeep.planner.boxes import Box, whole
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path
from shardkeep.state.nesting import walk_own

T = TypeVar("T")

_TILE = 1 << 16
"""The number of elements converted to float64 at once: few enough to stay in the CPU cache."""
_MAX_BATCH = 1024


@dataclass(frozen=True, eq=False)
class StoredLeaf:
    """A tensor or a value of a checkpoint. `rank` is None unless it is part of that rank's per-rank state."""

    key: str
    path: Path
    rank: int | None
    reader: Reader
    entry: Entry
    """The entry that has the data. For a tied tensor, this is the entry that it is an alias of."""


def leaves_of(reader: Reader, entries: Sequence[Entry]) -> list[StoredLeaf]:
    """Return the leaves of `entries`, with each `own` entry expanded into the leaves of every rank."""
    found = _leaves(reader, {entry.path for entry in entries}, None)
    for rank, own, below in walk_own(reader, entries):
        found += _leaves(own, {entry.path for entry in below}, rank)
    return found


def _leaves(reader: Reader, paths: set[Path], rank: int | None) -> list[StoredLeaf]:
    catalog = reader.catalog
    by_path = {entry.path: entry for entry in catalog.entries}
    return [
        StoredLeaf(key, entry.path, rank, reader, by_path[entry.alias or entry.path])
        for key, entry in zip(catalog.keys(), catalog.entries, strict=True)
        if entry.path in paths and entry.kind != "own"
    ]


def stored_boxes(leaves: Sequence[StoredLeaf]) -> list[list[Box]]:
    """Return the boxes of each tensor's stored chunks. Reading box by box reads each byte only once."""
    boxes: dict[StoredLeaf, list[Box]] = {}
    for reader, some in by_reader((leaf.reader, leaf) for leaf in leaves if leaf.entry.nbytes):
        located = reader.locate([(leaf.entry, whole(leaf.entry.shape)) for leaf in some])
        for leaf, chunks in zip(some, located, strict=True):
            boxes[leaf] = sorted(chunk.box for chunk in chunks if chunk.box.numel)
    return [boxes.get(leaf, []) for leaf in leaves]


def by_reader(items: Iterable[tuple[Reader, T]]) -> list[tuple[Reader, list[T]]]:
    groups: dict[int, tuple[Reader, list[T]]] = {}
    for reader, item in items:
        groups.setdefault(id(reader), (reader, []))[1].append(item)
    return list(groups.values())


def batches(pieces: Iterable[tuple[T, Box, int]], slab: int) -> Iterator[list[tuple[T, Box]]]:
    """Split and group (subject, box, bytes per element) triples into batches of at most `slab` bytes."""
    batch: list[tuple[T, Box]] = []
    size = 0
    for subject, piece, itemsize in pieces:
        # Cuts at powers of two fall between checksum blocks, so that no block is read twice.
        step = 1 << ((slab // itemsize).bit_length() - 1)
        for start in range(0, piece.numel, step):
            stop = min(start + step, piece.numel)
            if batch and (size + (stop - start) * itemsize > slab or len(batch) >= _MAX_BATCH):
                yield batch
                batch, size = [], 0
            batch += [(subject, box) for box in piece.run(start, stop)]
            size += (stop - start) * itemsize
    if batch:
        yield batch


def tiles(tensor: Tensor) -> Sequence[Tensor]:
    return torch.split(tensor.view(-1), _TILE)


def is_floating(dtype: str) -> bool:
    """Whether a dtype's elements can be NaN. FP4 is excluded, since each byte packs two values."""
    return dtype.startswith(("float", "bfloat", "complex")) and not dtype.startswith("float4")


def widened(tile: Tensor) -> Tensor:
    """Convert to float64 or complex128, which support every operation and hold every float exactly."""
    return tile.to(torch.complex128 if tile.is_complex() else torch.float64)
