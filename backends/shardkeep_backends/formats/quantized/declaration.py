"""Where a folder says how it is quantized."""

from collections.abc import Mapping
from typing import Any

from shardkeep.backend import CorruptCheckpointError, Store
from shardkeep_backends.formats.hf import discovery, names
from shardkeep_backends.formats.hf.discovery import Listing
from shardkeep_backends.formats.hf.documents import damaged, read_document

KEY = "quantization_config"
_KEYS = (KEY, "compression_config")
"""Early versions of compressed-tensors wrote the second."""
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_MODELOPT_FILE = "hf_quant_config.json"
DECLARING_FILES = (names.CONFIG, _MODELOPT_FILE, "quantize_config.json", "quantization_config.json")
"""A copy of these would misdescribe the dequantized model."""


def detect(store: Store, listing: Listing) -> bool:
    """Whether the location holds safetensors weights that are declared to be quantized."""
    if not (names.CONFIG in listing or _MODELOPT_FILE in listing) or not discovery.detect(store, listing):
        return False
    try:
        return _MODELOPT_FILE in listing or bool(_in_config(read_document(store, names.CONFIG)))
    except CorruptCheckpointError:
        # The hf format reports it, and can export over it.
        return False


def declared(store: Store, listing: Listing, config: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """The folder's `quantization_config`, if it has one, with the `quant_method` that old files imply."""
    key, found = names.CONFIG, _in_config(config or {})
    if not found and _MODELOPT_FILE in listing:
        document = read_document(store, _MODELOPT_FILE)
        key, found = _MODELOPT_FILE, document.get("quantization", document)
    elif not found:
        return None
    if not isinstance(found, dict):
        raise damaged(store, key, "its account of the quantization is not a JSON object")
    if found.get("quant_method"):
        return found
    if "quant_algo" in found:
        return found | {"quant_method": "modelopt"}
    if found.get("load_in_4bit") or found.get("load_in_8bit"):
        return found | {"quant_method": "bitsandbytes"}
    return found


def undeclared(config: Mapping[str, Any]) -> dict[str, Any]:
    """The configuration of the dequantized model."""
    return {
        key: undeclared(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _KEYS
    }


def model_dtype(config: Mapping[str, Any] | None) -> str:
    """The dtype that the weights had before they were quantized."""
    stated = (part.get(key) for part in _parts(config or {}) for key in ("dtype", "torch_dtype"))
    return next((dtype for dtype in stated if dtype in _FLOATS), "bfloat16")


def _in_config(config: Mapping[str, Any]) -> Any:
    return next((part[key] for part in _parts(config) for key in _KEYS if part.get(key)), None)


def _parts(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Models that also see or hear may keep their language model's settings apart."""
    text = config.get("text_config")
    return [config, text] if isinstance(text, dict) else [config]
