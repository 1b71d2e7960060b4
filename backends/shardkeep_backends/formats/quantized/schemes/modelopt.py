"""The `modelopt` dequantizer: NVFP4 from NVIDIA's Model Optimizer, whose global scale is a multiplier."""

from collections.abc import Iterator

from shardkeep.backend import BackendError, DequantizerContext, QuantizedWeight
from shardkeep_backends.formats.quantized.schemes.layouts import nvfp4


def weights(context: DequantizerContext) -> Iterator[QuantizedWeight]:
    algorithm = context.config.get("quant_algo")
    # A missing quant_algo means that only the KV cache is quantized.
    if algorithm is not None and str(algorithm).upper() not in ("NVFP4", "W4A16_NVFP4"):
        raise BackendError(f"The modelopt dequantizer reads NVFP4, and not the quant_algo {algorithm!r}.")
    for name, entry in context.tensors.items():
        if name.endswith("pre_quant_scale"):
            raise BackendError(
                f"Its weights are right only for inputs that are first scaled by {name} (AWQ)."
            )
        if entry.dtype == "uint8" and (name.endswith("weight") or f"{name}_scale" in context.tensors):
            yield nvfp4(context, name, name, f"{name}_scale_2", divide=False)
