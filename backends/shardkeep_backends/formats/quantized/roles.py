"""Classifies stored tensors as codes, weight scales or activation scales, by their names and dtypes."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from shardkeep.backend import Entry

_FOR_WEIGHTS = re.compile(r".*(weight_(scale|scale_2|global_scale|zero_point|g_idx)|_scale_inv)")
_PACKED = re.compile(r".*(weight_packed|qweight)")
_MAY_BE_BYTE_CODES = re.compile(r".*(weight|proj|blocks|_scales)")
_FOR_ACTIVATIONS = re.compile(
    r"(input|output)_(global_scale|scale|zero_point)|qscale_act|.*(activation|_input)_scale"
)
_FOR_ATTENTION = re.compile(r"(q|k|v|kv)_(scale|zero_point)")


def is_codes(name: str, entry: Entry) -> bool:
    if entry.dtype in ("int8", "uint8") and len(entry.shape) > 1 and _MAY_BE_BYTE_CODES.fullmatch(name):
        return True
    return entry.dtype.startswith(("float8", "float4")) or bool(_PACKED.fullmatch(name))


def is_weight_scale(name: str) -> bool:
    return bool(_FOR_WEIGHTS.fullmatch(name))


def activation_scales(
    names: Collection[str], quantized: Collection[str], config: Mapping[str, Any]
) -> set[str]:
    """Return the names of the activation and KV cache scales, which a dequantized model does not need.

    A name counts only if `config` enables that kind of quantization, because a model may have ordinary
    parameters with the same names.
    """
    static = config.get("activation_scheme") != "dynamic"
    modules = {name.rpartition(".")[0] for name in quantized} if static else set()
    attention = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    found = set()
    for name in names:
        module, _, last = name.rpartition(".")
        if (module in modules and _FOR_ACTIVATIONS.fullmatch(last)) or (
            attention and _FOR_ATTENTION.fullmatch(last)
        ):
            found.add(name)
    return found
