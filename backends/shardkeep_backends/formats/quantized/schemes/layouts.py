"""What the built-in schemes share in describing a weight. Torch is imported only once one is decoded."""

from collections.abc import Callable, Sequence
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
"""A wider cell covers no more of any weight, and its strides would overflow."""


def kernel(name: str, *settings: object) -> Callable[[Box, Sequence[Any], Any], None]:
    """A function of the module `arithmetic`, given its first arguments."""

    def decode(tile: Box, parts: Sequence[Any], out: Any) -> None:
        getattr(import_module("shardkeep_backends.formats.quantized.arithmetic"), name)(
            *settings, tile, parts, out
        )

    return decode


def in_matrix(shape: Shape, rows: int, columns: int) -> Shape:
    """A cell in the last two dimensions. Those before them count experts, each with cells of its own."""
    return (*(1,) * (len(shape) - 2), *(min(max(side, 1), _WIDEST) for side in (rows, columns)))


def per_tensor(context: DequantizerContext, shape: Shape, scale: str) -> Shape:
    """The cell of a scale that is one number, or one for each expert."""
    if (entry := context.tensors.get(scale)) and prod(entry.shape) > 1:
        return in_matrix(shape, *shape[-2:])
    return tuple(max(size, 1) for size in shape)


def matrix_shape(context: DequantizerContext, name: str) -> Shape:
    """The shape of a tensor of codes."""
    shape = context.tensors[name].shape
    if len(shape) < 2:
        raise CorruptCheckpointError(f"{name} holds codes, but has the shape {shape}, which is no matrix.")
    return shape


def nvfp4(
    context: DequantizerContext, name: str, codes: str, overall: str, *, divide: bool
) -> QuantizedWeight:
    """FP4 pairs, an FP8 scale for each 16 of a row, and a scale for those scales."""
    *rows, pairs = matrix_shape(context, codes)
    shape = (*rows, 2 * pairs)
    pair, group = in_matrix(shape, 1, 2), in_matrix(shape, 1, _NVFP4_GROUP)
    parts = [
        StoredPart(codes, ["uint8"], pair),
        StoredPart(f"{name}_scale", ["float8_e4m3fn", *FLOATS], group),
        StoredPart(overall, FLOATS, per_tensor(context, shape, overall)),
    ]
    return QuantizedWeight(name, shape, "nvfp4", parts, kernel("nvfp4", divide, group), block=pair)
