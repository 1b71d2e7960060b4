"""A digest of a tensor that does not depend on its sharding: the digests of its boxes add up to its own.

It is a linear function of the tensor's bits, with fixed pseudo-random coefficients, which docs/format.md
specifies. It detects accidental differences, and is no defence against deliberate ones.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from shardkeep.planner.boxes import Box, Shape
from shardkeep.tensors.memory import copy

SUMS = 4
Sums = tuple[int, ...]
"""`SUMS` independent sums, each modulo 2^64."""

_MASK = (1 << 64) - 1
_COLUMN_BITS = 22
_MAX_COLUMNS = 1 << 12
"""With at most 8 words of 16 bits for each, a row's sum stays below 2^53 and so is exact in float64."""
_CPU_TILE, _DEVICE_TILE = 1 << 18, 1 << 24


def box_digest(tensor: Tensor, box: Box, shape: Shape) -> Sums:
    """Return the digest of `tensor`, which holds `box` of a tensor of `shape`. Its device computes it."""
    if not shape:
        return box_digest(tensor.reshape(1), Box((0,), (1,)), (1,))
    device, last = tensor.device, len(shape) - 1
    word = torch.uint8 if tensor.element_size() == 1 else torch.int16
    words = tensor.element_size() // word.itemsize
    total = torch.zeros(SUMS, dtype=torch.int64, device=device)
    for start in range(0, box.sizes[last], _MAX_COLUMNS):
        band = box.narrow(last, start, min(start + _MAX_COLUMNS, box.sizes[last]))
        width = band.sizes[last] * words
        columns = _column_weights(band.offsets[last] * words, width, device)
        for tile in band.slabs((_CPU_TILE if tensor.is_cpu else _DEVICE_TILE) // words):
            part = tensor.detach()[tile.within(box)]
            if part.stride(last) != 1 or part.is_conj() or part.is_neg():
                copy(dense := torch.empty(part.shape, dtype=part.dtype, device=device), part)
                part = dense
            rows = (part.view(word).to(torch.float64).reshape(-1, width) @ columns).to(torch.int64)
            total += (rows * (_mixed(_row_numbers(tile, shape, device), 1) | 1)).sum(0)
    return tuple(value & _MASK for value in total.tolist())


def added(digests: Iterable[Sequence[int]]) -> Sums:
    return tuple(sum(values) & _MASK for values in zip((0,) * SUMS, *digests, strict=True))


@lru_cache(maxsize=64)
def _column_weights(first: int, count: int, device: torch.device) -> Tensor:
    numbers = torch.arange(first, first + count, device=device)
    return ((_mixed(numbers, 0) & ((1 << _COLUMN_BITS) - 1)) + 1).to(torch.float64)


def _row_numbers(box: Box, shape: Shape, device: torch.device) -> Tensor:
    """Return the row-major number of each of a box's rows, where a row runs along the last dimension."""
    numbers = torch.zeros(1, dtype=torch.int64, device=device)
    for offset, size, length in zip(box.offsets[:-1], box.sizes, shape, strict=False):
        numbers = (numbers[:, None] * length + torch.arange(offset, offset + size, device=device)).view(-1)
    return numbers


def _mixed(numbers: Tensor, kind: int) -> Tensor:
    """Return `SUMS` pseudo-random integers for each number: outputs of SplitMix64 with seed 0."""
    positions = (2 * numbers[:, None] + kind) * SUMS + torch.arange(1, SUMS + 1, device=numbers.device)
    state = positions * _signed(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ ((state >> shift) & (_MASK >> shift))) * _signed(factor)
    return state


def _signed(number: int) -> int:
    return number - (1 << 64) if number >> 63 else number
