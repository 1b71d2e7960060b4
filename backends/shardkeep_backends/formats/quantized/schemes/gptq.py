"""The `gptq` dequantizer: integers packed along the input dimension, with a scale for each group."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from shardkeep.backend import (
    BackendError,
    CorruptCheckpointError,
    DequantizerContext,
    QuantizedWeight,
    StoredPart,
)
from shardkeep_backends.formats.quantized.schemes.layouts import FLOATS, kernel, packed_matrices


class _Config(Struct):
    bits: int
    group_size: int = -1
    desc_act: bool = True
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    dynamic: dict[str, Any] | None = None
    """Other settings for some modules. The shapes of their tensors show them."""


def weights(context: DequantizerContext) -> Iterator[QuantizedWeight]:
    config = msgspec.convert(context.config, _Config)
    format = "marlin" if config.is_marlin_format else (config.checkpoint_format or config.format or "gptq")
    if format.lower() not in ("gptq", "gptq_v2"):
        raise BackendError(f"The gptq dequantizer does not read the checkpoint_format {format!r}.")
    for module, (words, outputs) in packed_matrices(context):
        bits, group = config.bits, config.group_size
        zeros = context.tensors.get(f"{module}.qzeros")
        if config.dynamic and zeros and len(zeros.shape) == 2 and all(zeros.shape):
            bits = 32 * zeros.shape[1] // outputs
            group = -(-words * 32 // max(bits, 1) // zeros.shape[0])
        if bits not in (2, 4, 8):
            raise BackendError(f"The gptq dequantizer reads codes of 2, 4 or 8 bits, and not of {bits}.")
        per_word = 32 // bits
        shape = (outputs, words * per_word)
        group = group if group > 0 else shape[1]
        has_index = f"{module}.g_idx" in context.tensors
        if not has_index and context.config.get("desc_act") and group < shape[1]:
            raise CorruptCheckpointError(f"desc_act is set, but {module}.g_idx is missing.")
        # In activation order, any input may be in any group.
        whole, groups = has_index and config.desc_act, -(-shape[1] // group)
        parts = [
            StoredPart(f"{module}.qweight", ["int32"], (1, per_word)),
            StoredPart(
                f"{module}.qzeros", ["int32"], (per_word, group), (groups, -(-outputs // per_word)), whole
            ),
            StoredPart(f"{module}.scales", FLOATS, (1, group), (groups, outputs), whole),
        ]
        if has_index:
            parts.append(StoredPart(f"{module}.g_idx", ["int32", "int64"], (outputs, 1)))
        decode = kernel("gptq", module, bits, group, format.lower() == "gptq", whole)
        scheme = f"gptq int{bits} group {group}{' in activation order' if whole else ''}"
        yield QuantizedWeight(f"{module}.weight", shape, scheme, parts, decode, (per_word, per_word), True)
