"""The `fp8` dequantizer, for DeepSeek-V3 and Qwen3: each block of FP8 codes is multiplied by one scale."""

from collections.abc import Iterator
from math import prod
from typing import Any

from shardkeep.backend import (
    BackendError,
    CorruptCheckpointError,
    DequantizerContext,
    QuantizedWeight,
    Shape,
    StoredPart,
)
from shardkeep_backends.formats.quantized.schemes.layouts import (
    EXPONENTS,
    FLOATS,
    FP8,
    kernel,
    matrix_cell,
    matrix_shape,
    per_tensor_cell,
)

SCALE_SUFFIX = "_scale_inv"
DEFAULT_BLOCK = (128, 128)


def parse_block(value: Any) -> tuple[int, int]:
    sides = value if isinstance(value, list | tuple) else (value, value)
    if len(sides) != 2 or not all(type(side) is int and side >= 1 for side in sides):
        raise ValueError("a whole number, or one each for rows and columns, such as (128, 128)")
    return sides[0], sides[1]


def weights(context: DequantizerContext) -> Iterator[QuantizedWeight]:
    if (experts := context.config.get("expert_dtype") or "fp8") != "fp8":
        raise BackendError(f"The fp8 dequantizer does not read the expert_dtype {experts!r}.")
    block = _block(context)
    for name, entry in context.tensors.items():
        if entry.dtype in FP8:
            shape, scale = matrix_shape(context, name), _scale_of(context, name)
            scheme, cell = _cell(context, name, scale, block)
            parts = [
                StoredPart(name, FP8, matrix_cell(shape, 1, 1)),
                StoredPart(scale, FLOATS + EXPONENTS, cell),
            ]
            yield QuantizedWeight(name, shape, scheme, parts, kernel("scaled", cell))


def _block(context: DequantizerContext) -> tuple[int, int] | None:
    stated = context.config.get("weight_block_size")
    try:
        return context.options["block_size"] if stated is None else parse_block(stated)
    except ValueError as expected:
        raise CorruptCheckpointError(
            f"Its weight_block_size is {stated!r}, and must be {expected}."
        ) from None


def _scale_of(context: DequantizerContext, name: str) -> str:
    """Return the name of a weight's scale tensor. Publishers use several names, all for a multiplier."""
    candidates = [name + SCALE_SUFFIX, f"{name}_scale"]
    if name.rpartition(".")[2] == "weight":
        candidates += [name.removesuffix("weight") + last for last in ("scale", "qscale_weight")]
    return next((scale for scale in candidates if scale in context.tensors), candidates[0])


def _cell(context: DequantizerContext, name: str, scale: str, block: Shape | None) -> tuple[str, Shape]:
    """Return a label for the scheme, and the shape of the weight region that one scale covers."""
    shape = context.tensors[name].shape
    if block:
        return f"fp8 block {block[0]}x{block[1]}", matrix_cell(shape, *block)
    entry = context.tensors.get(scale)
    if entry is None or prod(entry.shape[len(shape) - 2 :]) == 1:
        return "fp8 tensor", per_tensor_cell(context, shape, scale)
    if entry.shape in (shape[:-1], (*shape[:-1], 1)):
        return "fp8 channel", matrix_cell(shape, 1, shape[-1])
    # Do not infer the block size: edge blocks may be partial, so several sizes fit the same scale shape.
    raise BackendError(
        f"{name} has the shape {shape} and its scales {entry.shape}, but no weight_block_size is "
        'configured. Give it as an option, such as options={"block_size": 128}.'
    )
