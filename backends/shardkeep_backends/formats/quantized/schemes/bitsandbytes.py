"""The `bitsandbytes` dequantizer: NF4 or FP4 codes, with a scale for each block of the flattened weight."""

from collections.abc import Iterator
from math import prod
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from shardkeep.backend import (
    ITEMSIZE,
    BackendError,
    CorruptCheckpointError,
    DequantizerContext,
    QuantizedWeight,
    StoredPart,
)
from shardkeep_backends.formats.quantized.schemes.layouts import FLOATS, kernel

_STATE = ".quant_state.bitsandbytes__"
_LONGEST_STATE = 4096
_Size = Annotated[int, Meta(ge=1, le=1 << 40)]


class _State(Struct):
    """The JSON in a weight's `quant_state` tensor."""

    quant_type: str
    blocksize: _Size
    shape: tuple[_Size, _Size]
    nested_blocksize: _Size | None = None
    nested_offset: float = 0.0


def weights(context: DequantizerContext) -> Iterator[QuantizedWeight]:
    if context.config.get("load_in_8bit"):
        raise BackendError("The bitsandbytes dequantizer reads 4-bit weights, and not 8-bit ones.")
    states = [
        name for name, entry in context.tensors.items() if _STATE in name and entry.nbytes <= _LONGEST_STATE
    ]
    for stored, data in zip(states, context.read(states), strict=True):
        try:
            state = msgspec.json.decode(data, type=_State)
        except msgspec.DecodeError as error:
            raise CorruptCheckpointError(f"{stored} does not describe a matrix: {error}.") from None
        context.omit(stored)
        yield _weight(context, stored.partition(_STATE)[0], state)


def _weight(context: DequantizerContext, name: str, state: _State) -> QuantizedWeight:
    shape, size = state.shape, state.blocksize
    # For FSDP, the bytes of the codes are stored as floats.
    per_element = 2 * ITEMSIZE[entry.dtype if (entry := context.tensors.get(name)) else "uint8"]
    if shape[1] % per_element:
        raise BackendError(f"{name} has {shape[1]} columns, so its rows do not start at a stored element.")
    blocks, spans_rows = -(-prod(shape) // size), shape[1] % size != 0
    nested = state.nested_blocksize
    parts = [
        StoredPart(name, ["uint8", *FLOATS], (1, per_element), (prod(shape) // per_element, 1)),
        StoredPart(f"{name}.quant_map", ["float32"], shape, (16,), whole=True),
        StoredPart(f"{name}.absmax", ["uint8" if nested else "float32"], (1, size), (blocks,), spans_rows),
    ]
    if nested:
        parts += [
            StoredPart(f"{name}.nested_quant_map", ["float32"], shape, (256,), whole=True),
            StoredPart(f"{name}.nested_absmax", ["float32"], shape, (-(-blocks // nested),), whole=True),
        ]
    decode = kernel("blockwise", shape[1], size, nested, state.nested_offset)
    scheme = f"{state.quant_type} block {size}{' nested' if nested else ''}"
    return QuantizedWeight(name, shape, scheme, parts, decode, (1, per_element))
