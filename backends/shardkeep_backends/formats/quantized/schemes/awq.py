"""The `awq` dequantizer: 4-bit integers packed along the output dimension, in AutoAWQ's gemm layout."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from shardkeep.backend import BackendError, DequantizerContext, QuantizedWeight, StoredPart
from shardkeep_backends.formats.quantized.schemes.layouts import FLOATS, kernel, packed_matrices

_PER_WORD = 8


class _Config(Struct):
    bits: int = 4
    group_size: int = 128
    version: str | None = None
    format: str | None = None
    backend: str | None = None


def weights(context: DequantizerContext) -> Iterator[QuantizedWeight]:
    config = msgspec.convert(context.config, _Config)
    layout = "llm-awq" if config.backend == "llm-awq" else (config.version or config.format or "gemm").lower()
    if (config.bits, layout) != (4, "gemm"):
        raise BackendError(
            f"The awq dequantizer reads 4 bits in the gemm layout, not {config.bits} in {layout}."
        )
    for module, (inputs, words) in packed_matrices(context):
        group = config.group_size if config.group_size > 0 else inputs
        parts = [
            StoredPart(f"{module}.qweight", ["int32"], (_PER_WORD, 1)),
            StoredPart(f"{module}.qzeros", ["int32"], (_PER_WORD, group)),
            StoredPart(f"{module}.scales", FLOATS, (1, group)),
        ]
        shape, scheme = (words * _PER_WORD, inputs), f"awq int4 group {group}"
        yield QuantizedWeight(
            f"{module}.weight", shape, scheme, parts, kernel("awq", group), (_PER_WORD, 1), True
        )
