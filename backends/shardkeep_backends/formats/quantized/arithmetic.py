"""The dequantization kernels of the built-in schemes. Each fills one float32 tile.

Torch converts FP8 one element at a time, and cannot convert FP4. These kernels instead shift a code's sign,
exponent and mantissa bits into float16 positions, which gives its value divided by a fixed power of two,
subnormals included. That takes a few vector instructions, and the power of two is folded into the scale, so
that each product is rounded only once.
"""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from shardkeep.backend import Box, CorruptCheckpointError, Shape

_E4M3_FACTOR, _E4M3_MASK = 2.0**8, 0xBF80 - 0x10000
_E2M1_FACTOR, _E2M1_MASK = 2.0**14, 0x8E00 - 0x10000
_FLOAT32_MAX = torch.finfo(torch.float32).max

_TOP_BITS = torch.tensor(0x80008000 - (1 << 32), dtype=torch.int32, device="cpu")
"""The top bit of both halves of an int32. Adding it flips them, and carries only into garbage."""
_BYTES = torch.arange(256, dtype=torch.uint8, device="cpu")
_HALF_POWERS = np.ldexp(np.float32(1), np.arange(256, dtype=np.int32) - 128)
"""2^(byte - 127) / 2 for each exponent byte. Halved because 2^128 would overflow float32."""
_TABLES = {dtype: _BYTES.view(dtype).float().numpy() for dtype in (torch.float8_e4m3fn, torch.float8_e8m0fnu)}
_TABLES[torch.uint8] = np.append(_HALF_POWERS[:-1] * 2, np.float32("inf"))


def scaled(cell: Shape, tile: Box, parts: Sequence[Tensor], out: Tensor) -> None:
    """Compute (code - zero point) * scale for FP8 or INT8 codes. The zero points are optional."""
    codes, scales, *zeros = parts
    if codes.dtype == torch.float8_e4m3fn and not zeros and not _has_nan(codes):
        bits = codes.view(torch.int8).to(torch.int16).mul_(1 << 7).bitwise_and_(_E4M3_MASK)
        out.copy_(bits.view(torch.float16))
        _multiply(out, _floats(scales), cell, tile, _E4M3_FACTOR)
    else:
        out.copy_(codes)
        _affine(out, scales, zeros, cell, tile)


def packed_integers(bits: int, cell: Shape, tile: Box, parts: Sequence[Tensor], out: Tensor) -> None:
    """Compute (code - zero point) * scale for 4-bit or 8-bit codes packed into int32 words.

    Zero points of dtype int32 are packed too, but with consecutive rows sharing a word.
    """
    words, scales, *zeros = parts
    out.copy_(_integers(words, bits)[..., : tile.sizes[-1]])
    if zeros and zeros[0].dtype == torch.int32:
        zeros = [_integers(zeros[0].mT, bits).mT[..., : scales.shape[-2], :]]
    _affine(out, scales, zeros, cell, tile)


def nvfp4(divide: bool, cell: Shape, tile: Box, parts: Sequence[Tensor], out: Tensor) -> None:
    """Compute FP4 code * group scale, after dividing or multiplying the group scale by the global scale."""
    codes, scales, global_scale = parts
    _fill_with_fp4(out, _nibbles(codes))
    groups = _floats(scales) / global_scale.float() if divide else _floats(scales) * global_scale.float()
    _multiply(out, groups, cell, tile, _E2M1_FACTOR)


def transposed_mxfp4(cell: Shape, tile: Box, parts: Sequence[Tensor], out: Tensor) -> None:
    """Compute FP4 code * 2^(exponent byte - 127), and transpose the last two dimensions."""
    codes, exponents = parts
    # Transposing is the slow step, so do it before unpacking, while one int16 holds four codes.
    quads = _transposed(codes.view(torch.int16))
    shifts = torch.tensor([[1 << 12], [1 << 8], [1 << 4], [1]], dtype=torch.int16, device="cpu")
    _fill_with_fp4(out, (quads.unsqueeze(-2) * shifts).flatten(-3, -2))
    halves = _look_up(_HALF_POWERS, _transposed(exponents.view(torch.uint8)))
    _multiply(out, halves, cell, tile, 2 * _E2M1_FACTOR)


def gptq(
    module: str,
    bits: int,
    group: int,
    is_v1: bool,
    whole: bool,
    tile: Box,
    parts: Sequence[Tensor],
    out: Tensor,
) -> None:
    """Compute (code - zero point) * scale. With `whole`, the parts have the scales of all groups."""
    words, zeros, scales, *index = parts
    (first, start), (rows, columns) = tile.offsets, tile.sizes
    if whole:
        zeros, scales = (
            zeros[:, first * bits // 32 : -(-(first + rows) * bits // 32)],
            scales[:, first : first + rows],
        )
    if is_v1:
        # Version 1 stores each zero point less one. Adding to whole words also returns a borrowed one.
        zeros = zeros + sum(1 << shift for shift in range(0, 32, bits))
    zeros, scales = _unsigned(zeros, bits)[:, :rows].T.float(), scales.T.float()
    out.copy_(_unsigned(_transposed(words), bits))
    groups = index[0][:, 0] if index else None
    if whole and groups is not None:
        if groups.min() < 0 or groups.max() >= scales.shape[1]:
            raise CorruptCheckpointError(f"{module}.g_idx names a group that has no scale.")
        out.sub_(zeros[:, groups]).mul_(scales[:, groups])
        return
    if (
        groups is not None
        and not groups.eq(torch.arange(start, start + columns, device="cpu") // group).all()
    ):
        raise CorruptCheckpointError(f"{module}.g_idx is in activation order, but desc_act is false.")
    _affine(out, scales, [zeros], (1, group), tile)


def awq(group: int, tile: Box, parts: Sequence[Tensor], out: Tensor) -> None:
    """Compute (code - zero point) * scale. A word holds eight rows: first the even ones, then the odd."""
    words, zeros, scales = parts
    shifts = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28], dtype=torch.int32, device="cpu").view(-1, 1)
    codes, zeros = (
        (_transposed(grid).unsqueeze(1) >> shifts).bitwise_and_(15).flatten(0, 1) for grid in (words, zeros)
    )
    out.copy_(codes)
    _affine(out, scales.T.contiguous(), [zeros], (1, group), tile)


def blockwise(
    width: int,
    size: int,
    nested_size: int | None,
    offset: float,
    tile: Box,
    parts: Sequence[Tensor],
    out: Tensor,
) -> None:
    """Compute table[code] * scale for bitsandbytes, whose blocks of `size` run through rows of `width`.

    With `nested_size`, the scales are quantized in the same way, to bytes, after subtracting `offset`.
    """
    codes, table, scales, *nested = parts
    # One look-up gives both values of a byte. The high nibble comes first.
    pairs = torch.cartesian_prod(table, table).numpy().view(np.int64)[:, 0]
    pairs.take(codes.contiguous().view(torch.uint8).numpy(), out=out.numpy().view(np.int64), mode="wrap")
    rows, columns = (
        torch.arange(at, at + n, device="cpu") for at, n in zip(tile.offsets, tile.sizes, strict=True)
    )
    if spans_rows := width % size != 0:
        scales = scales[blocks := (rows[:, None] * width + columns) // size]
    else:
        blocks = rows[:, None] * (width // size) + (columns // size).unique_consecutive()
    if nested_size:
        scales = nested[0][scales.long()].mul_(nested[1][blocks // nested_size]).add_(offset)
    _by_cell(Tensor.mul_, out, scales, (1, 1 if spans_rows else size), tile)


def _unsigned(words: Tensor, bits: int) -> Tensor:
    """Unpack int32 words along their last dimension, lowest bits first."""
    fields = words.contiguous().view(-1).view(torch.uint8).view(*words.shape[:-1], -1)
    if bits == 4:
        return _nibbles(fields).bitwise_right_shift_(12).bitwise_and_(15)
    return (
        fields if bits == 8 else torch.stack([fields >> shift & 3 for shift in (0, 2, 4, 6)], -1).flatten(-2)
    )


def _transposed(grid: Tensor) -> Tensor:
    # Make the rows contiguous first: transposing widely strided rows causes cache conflicts.
    return torch.from_numpy(np.ascontiguousarray(np.ascontiguousarray(grid.numpy()).swapaxes(-1, -2)))


def _has_nan(codes: Tensor) -> bool:
    """Return whether any E4M3 code is NaN: 0x7F or 0xFF, the largest int8 and the largest uint8."""
    unsigned = codes.view(torch.uint8).numpy()
    return bool(unsigned.max() == 0xFF or unsigned.view(np.int8).max() == 0x7F)


def _nibbles(pairs: Tensor, added: Tensor | None = None) -> Tensor:
    """Unpack each byte into two int16s, low nibble first. The nibble is the top 4 bits, above garbage.

    `added` is added to each int32 that holds the two, in the same pass.
    """
    spread, factor = pairs.to(torch.int32, memory_format=torch.contiguous_format), 1 << 12 | 1 << 24
    spread.mul_(factor) if added is None else torch.add(added, spread, alpha=factor, out=spread)
    return spread.view(-1).view(torch.int16).view(*pairs.shape[:-1], -1)


def _fill_with_fp4(out: Tensor, nibbles: Tensor) -> None:
    out.copy_(nibbles.bitwise_right_shift_(3).bitwise_and_(_E2M1_MASK).view(torch.float16))


def _integers(words: Tensor, bits: int) -> Tensor:
    """Unpack int32 words into signed integers. Flipping a field's top bit removes its 2^(bits-1) offset."""
    fields = words.unsqueeze(-1).view(torch.uint8).flatten(-2)
    if bits == 8:
        return (fields ^ 0x80).view(torch.int8)
    return _nibbles(fields, _TOP_BITS).bitwise_right_shift_(12)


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
    """Multiply `out` in place by `factor`, a power of two, and by each cell's scale.

    The factor is folded into the scales, which saves a pass over `out`, unless the scales would overflow.
    """
    if np.abs(scales.numpy()).max() <= _FLOAT32_MAX / factor:
        scales = scales * factor
    else:
        out.mul_(factor)
    _by_cell(Tensor.mul_, out, scales, cell, tile)


def _by_cell(
    apply: Callable[[Tensor, Tensor], object], out: Tensor, grid: Tensor, cell: Shape, tile: Box
) -> None:
    """Apply an in-place operation between each element of `out` and its cell's value in `grid`.

    Zero-stride views broadcast the grid, so it is never expanded in memory.
    """
    for runs in product(*map(_runs, tile.offsets, tile.sizes, cell)):
        sizes: list[int] = []
        out_strides: list[int] = []
        grid_strides: list[int] = []
        start, first = int(out.storage_offset()), int(grid.storage_offset())
        for (position, index, count, width), step, grid_step in zip(
            runs, out.stride(), grid.stride(), strict=True
        ):
            sizes += count, width
            out_strides += width * step, step
            grid_strides += grid_step, 0
            start += position * step
            first += index * grid_step
        apply(out.as_strided(sizes, out_strides, start), grid.as_strided(sizes, grid_strides, first))


def _runs(offset: int, size: int, width: int) -> list[tuple[int, int, int, int]]:
    """Split one dimension of a tile into up to three runs: a partial cell, whole cells, a partial cell.

    Each run is (offset in the tile, index of its first cell, number of cells, elements in each cell).
    """
    head = min(-offset % width, size)
    count, tail = divmod(size - head, width)
    first = int(head > 0)
    runs = [(0, 0, 1, head), (head, first, count, width), (size - tail, first + count, 1, tail)]
    return [run for run in runs if run[2] and run[3]]
