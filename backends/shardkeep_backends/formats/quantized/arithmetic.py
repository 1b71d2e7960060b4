"""The built-in schemes' work on one tile. Each product is taken once, in float32.

Torch converts FP8 one element at a time, and FP4 not at all. But moving a code's sign, exponent and
mantissa to their places in a float16 gives its value divided by a fixed power of two, subnormals
included. That takes a few vector instructions, and the power of two goes into the scale.
"""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from shardkeep.backend import Box, Shape

_E4M3_FACTOR, _E4M3_MASK = 2.0**8, 0xBF80 - 0x10000
_E2M1_FACTOR, _E2M1_MASK = 2.0**14, 0x8E00 - 0x10000
_FLOAT32_MAX = torch.finfo(torch.float32).max

_BYTES = torch.arange(256, dtype=torch.uint8, device="cpu")
_HALF_POWERS = np.ldexp(np.float32(1), np.arange(256, dtype=np.int32) - 128)
"""Half of 2^(byte - 127), which unlike the whole is a float32 for every byte."""
_TABLES = {dtype: _BYTES.view(dtype).float().numpy() for dtype in (torch.float8_e4m3fn, torch.float8_e8m0fnu)}
_TABLES[torch.uint8] = np.append(_HALF_POWERS[:-1] * 2, np.float32("inf"))


def scaled(cell: Shape, tile: Box, parts: Sequence[Tensor], out: Tensor) -> None:
    """(code - zero) * scale, for FP8 or INT8 codes. The zero points may be absent."""
    codes, scales, *zeros = parts
    if codes.dtype == torch.float8_e4m3fn and not zeros and not _has_nan(codes):
        bits = codes.view(torch.int8).to(torch.int16).mul_(1 << 7).bitwise_and_(_E4M3_MASK)
        out.copy_(bits.view(torch.float16))
        _multiply(out, _floats(scales), cell, tile, _E4M3_FACTOR)
    else:
        out.copy_(codes)
        _affine(out, scales, zeros, cell, tile)


def packed_integers(bits: int, cell: Shape, tile: Box, parts: Sequence[Tensor], out: Tensor) -> None:
    """The same for 4-bit or 8-bit integers in int32 words. Zero points in words are packed along the rows."""
    words, scales, *zeros = parts
    out.copy_(_integers(words, bits)[..., : tile.sizes[-1]])
    if zeros and zeros[0].dtype == torch.int32:
        zeros = [_integers(zeros[0].mT, bits).mT[..., : scales.shape[-2], :]]
    _affine(out, scales, zeros, cell, tile)


def nvfp4(divide: bool, cell: Shape, tile: Box, parts: Sequence[Tensor], out: Tensor) -> None:
    """FP4 codes times their group's scale, once that is divided or multiplied by the tensor's."""
    codes, scales, overall = parts
    _fill_with_fp4(out, _nibbles(codes))
    groups = _floats(scales) / overall.float() if divide else _floats(scales) * overall.float()
    _multiply(out, groups, cell, tile, _E2M1_FACTOR)


def transposed_mxfp4(cell: Shape, tile: Box, parts: Sequence[Tensor], out: Tensor) -> None:
    """FP4 codes times 2^(byte - 127), with the stored rows as columns."""
    codes, exponents = parts
    # Transposing is the slow step, so it is done while four codes still share an element.
    quads = _transposed(codes.view(torch.int16))
    shifts = torch.tensor([[1 << 12], [1 << 8], [1 << 4], [1]], dtype=torch.int16, device="cpu")
    _fill_with_fp4(out, (quads.unsqueeze(-2) * shifts).flatten(-3, -2))
    halves = _look_up(_HALF_POWERS, _transposed(exponents.view(torch.uint8)))
    _multiply(out, halves, cell, tile, 2 * _E2M1_FACTOR)


def _transposed(grid: Tensor) -> Tensor:
    # Rows that lie far apart would keep evicting each other from the cache, so they are first moved together.
    return torch.from_numpy(np.ascontiguousarray(np.ascontiguousarray(grid.numpy()).swapaxes(-1, -2)))


def _has_nan(codes: Tensor) -> bool:
    """The two NaN codes are the largest signed and the largest unsigned byte."""
    unsigned = codes.view(torch.uint8).numpy()
    return bool(unsigned.max() == 0xFF or unsigned.view(np.int8).max() == 0x7F)


def _nibbles(pairs: Tensor) -> Tensor:
    """Each half of each byte, the low one first, as the top four bits of an int16. The rest is arbitrary."""
    spread = pairs.to(torch.int32, memory_format=torch.contiguous_format).mul_(1 << 12 | 1 << 24)
    return spread.view(-1).view(torch.int16).view(*pairs.shape[:-1], -1)


def _fill_with_fp4(out: Tensor, nibbles: Tensor) -> None:
    out.copy_(nibbles.bitwise_right_shift_(3).bitwise_and_(_E2M1_MASK).view(torch.float16))


def _integers(words: Tensor, bits: int) -> Tensor:
    """Each field less half of its range, which is the field as a signed number with its top bit flipped."""
    fields = words.unsqueeze(-1).view(torch.uint8).flatten(-2)
    if bits == 8:
        return (fields ^ 0x80).view(torch.int8)
    return _nibbles(fields ^ 0x88).bitwise_right_shift_(12)


def _floats(scales: Tensor) -> Tensor:
    table = _TABLES.get(scales.dtype)
    return scales.float() if table is None else _look_up(table, scales.view(torch.uint8))


def _look_up(table: np.ndarray, indexes: Tensor) -> Tensor:
    return torch.from_numpy(table.take(indexes.numpy(), mode="wrap"))


def _affine(out: Tensor, scales: Tensor, zeros: Sequence[Tensor], cell: Shape, tile: Box) -> None:
    if zeros:
        _by_cell(Tensor.sub_, out, zeros[0].float(), cell, tile)
    _by_cell(Tensor.mul_, out, _floats(scales), cell, tile)


def _multiply(out: Tensor, scales: Tensor, cell: Shape, tile: Box, factor: float) -> None:
    """out * factor * scale. The factor is a power of two, and exact on either side unless it overflows."""
    if np.abs(scales.numpy()).max() <= _FLOAT32_MAX / factor:
        scales = scales * factor
    else:
        out.mul_(factor)
    _by_cell(Tensor.mul_, out, scales, cell, tile)


def _by_cell(
    apply: Callable[[Tensor, Tensor], object], out: Tensor, grid: Tensor, cell: Shape, tile: Box
) -> None:
    """Combine each element with its cell's value, in place, and without spelling the grid out."""
    for runs in product(*map(_runs, tile.offsets, tile.sizes, cell)):
        sizes: list[int] = []
        ours: list[int] = []
        theirs: list[int] = []
        start, first = int(out.storage_offset()), int(grid.storage_offset())
        for (position, index, count, width), step, grid_step in zip(
            runs, out.stride(), grid.stride(), strict=True
        ):
            sizes += count, width
            ours += width * step, step
            theirs += grid_step, 0
            start += position * step
            first += index * grid_step
        apply(out.as_strided(sizes, ours, start), grid.as_strided(sizes, theirs, first))


def _runs(offset: int, size: int, width: int) -> list[tuple[int, int, int, int]]:
    """One side of a tile as the end of a cell, whole cells, and the start of one.

    Each run gives its position in the tile, its first cell, how many cells, and how much of each.
    """
    head = min(-offset % width, size)
    count, tail = divmod(size - head, width)
    first = int(head > 0)
    runs = [(0, 0, 1, head), (head, first, count, width), (size - tail, first + count, 1, tail)]
    return [run for run in runs if run[2] and run[3]]
