"""The `mxfp4` dequantizer, for gpt-oss: 32 FP4 codes share a power-of-two scale, stored transposed."""

from collections.abc import Iterator

from shardkeep.backend import CorruptCheckpointError, DequantizerContext, QuantizedWeight, StoredPart
from shardkeep_backends.formats.quantized.schemes.layouts import EXPONENTS, kernel, matrix_cell

_GROUP = 32


def weights(context: DequantizerContext) -> Iterator[QuantizedWeight]:
    for codes, entry in context.tensors.items():
        name = codes.removesuffix("_blocks")
        if name == codes or (entry.dtype != "uint8" and f"{name}_scales" not in context.tensors):
            continue
        if len(entry.shape) < 3:
            raise CorruptCheckpointError(
                f"{codes} has the shape {entry.shape}, and not (..., rows, groups, 16)."
            )
        *experts, rows, groups, _ = entry.shape
        shape = (*experts, groups * _GROUP, rows)
        group = matrix_cell(shape, _GROUP, 1)
        parts = [
            StoredPart(codes, ["uint8"], matrix_cell(shape, 2, 1), shape=(*entry.shape[:-1], _GROUP // 2)),
            StoredPart(f"{name}_scales", EXPONENTS, group),
        ]
        decode = kernel("transposed_mxfp4", group)
        yield QuantizedWeight(name, shape, "mxfp4", parts, decode, block=group, transposed=True)
