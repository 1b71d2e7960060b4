"""Helpers with which the built-in dequantizers describe a weight's layout, without importing torch."""

from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from math import prod
from typing import Any

from shardkeep.backend import (
    Box,
    CorruptCheckpointError,
    DequantizerContext,
    QuantizedWeight,
    Shape,
    StoredPart,
)

FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
FLOATS = ("float32", "bfloat16", "float16")
EXPONENTS = ("uint8", "float8_e8m0fnu")
_NVFP4_GROUP = 16
_WIDEST = 1 << 40
"""The cap on a cell's side: larger than any real weight, and small enough that strides do not overflow."""


def kernel(name: str, *settings: object) -> Callable[[Box, Sequence[Any], Any], None]:
    """Return a decode function that lazily imports `arithmetic.<name>`, and passes it `settings` first."""

    def decode(tile: Box, parts: Sequence[Any], out: Any) -> None:
        getattr(import_module("shardkeep_backends.formats.quantized.arithmetic"), name)(
            *settings, tile, parts, out
        )

    return decode


def matrix_cell(shape: Shape, rows: int, columns: int) -> Shape:
    """Return a cell of `rows` x `columns` in the last two dimensions, and 1 in leading (expert) ones."""
    return (*(1,) * (len(shape) - 2), *(min(max(side, 1), _WIDEST) for side in (rows, columns)))


def per_tensor_cell(context: DequantizerContext, shape: Shape, scale: str) -> Shape:
    """Return the cell for a per-tensor scale: the whole weight, or one matrix if each expert has a scale."""
    if (entry := context.tensors.get(scale)) and prod(entry.shape) > 1:
        return matrix_cell(shape, *shape[-2:])
    return tuple(max(size, 1) for size in shape)


def matrix_shape(context: DequantizerContext, name: str) -> Shape:
    """Return the shape of a tensor of codes. Raises if it has fewer than two dimensions."""
    shape = context.tensors[name].shape
    if len(shape) < 2:
        raise CorruptCheckpointError(f"{name} holds codes, but has the shape {shape}, which is no matrix.")
    return shape


def packed_matrices(context: DequantizerContext) -> Iterator[tuple[str, Shape]]:
    """Yield each module that has a `qweight`, as GPTQ and AWQ call their codes, with the shape of that."""
    for name, entry in context.tensors.items():
        if name.endswith(".qweight"):
            if len(entry.shape) != 2 or not all(entry.shape):
                raise CorruptCheckpointError(f"{name} has the shape {entry.shape}, which is no matrix.")
            yield name.removesuffix(".qweight"), entry.shape


def nvfp4(
    context: DequantizerContext, name: str, codes: str, global_scale: str, *, divide: bool
) -> QuantizedWeight:
    """Describe an NVFP4 weight: two FP4 codes per byte, an FP8 scale per 16 columns, and a global scale."""
    *rows, pairs = matrix_shape(context, codes)
    shape = (*rows, 2 * pairs)
    pair, group = matrix_cell(shape, 1, 2), matrix_cell(shape, 1, _NVFP4_GROUP)
    parts = [
        StoredPart(codes, ["uint8"], pair),
        StoredPart(f"{name}_scale", ["float8_e4m3fn", *FLOATS], group),
        StoredPart(global_scale, FLOATS, per_tensor_cell(context, shape, global_scale)),
    ]
    return QuantizedWeight(name, shape, "nvfp4", parts, kernel("nvfp4", divide, group), block=pair)
