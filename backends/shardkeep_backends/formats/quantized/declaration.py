"""Reads and removes a folder's quantization settings, in config.json or hf_quant_config.json."""

from collections.abc import Mapping
from typing import Any

from shardkeep.backend import CorruptCheckpointError, Store
from shardkeep_backends.formats.hf import discovery, names
from shardkeep_backends.formats.hf.configuration import DTYPE_KEYS, FLOAT_DTYPES, QUANTIZATION_KEYS
from shardkeep_backends.formats.hf.discovery import Listing
from shardkeep_backends.formats.hf.documents import damaged, read_document

KEY = "quantization_config"
DECLARING_FILES = (names.CONFIG, *names.QUANTIZATION_FILES)
"""The files that may declare quantization. They are not copied to a dequantized export."""


def detect(store: Store, listing: Listing) -> bool:
    """Return whether the location holds safetensors weights whose config declares quantization."""
    return _has_config(listing) and discovery.detect(store, listing) and _declares(store, listing)


def detect_pickles(store: Store, listing: Listing) -> bool:
    return _has_config(listing) and discovery.detect_pickles(store, listing) and _declares(store, listing)


def _has_config(listing: Listing) -> bool:
    return names.CONFIG in listing or names.MODELOPT_CONFIG in listing


def _declares(store: Store, listing: Listing) -> bool:
    try:
        return names.MODELOPT_CONFIG in listing or bool(_in_config(read_document(store, names.CONFIG)))
    except CorruptCheckpointError:
        # Leave a damaged config to the hf format, which reports it on load and can overwrite it.
        return False


def read_quantization_config(
    store: Store, listing: Listing, config: Mapping[str, Any] | None
) -> dict[str, Any] | None:
    """Return the folder's quantization config, or None. Infers `quant_method` for old files that lack it."""
    key, found = names.CONFIG, _in_config(config or {})
    if not found and names.MODELOPT_CONFIG in listing:
        document = read_document(store, names.MODELOPT_CONFIG)
        key, found = names.MODELOPT_CONFIG, document.get("quantization", document)
    elif not found and names.GPTQ_CONFIG in listing:
        key, found = names.GPTQ_CONFIG, {"quant_method": "gptq"} | read_document(store, names.GPTQ_CONFIG)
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


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `config` without quantization settings, including those of nested configs."""
    return {
        key: without_quantization(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in QUANTIZATION_KEYS
    }


def model_dtype(config: Mapping[str, Any] | None) -> str:
    """Return the dtype to dequantize to: the one in the config, or else bfloat16."""
    stated = (part.get(key) for part in _parts(config or {}) for key in DTYPE_KEYS)
    return next((dtype for dtype in stated if dtype in FLOAT_DTYPES), "bfloat16")


def _in_config(config: Mapping[str, Any]) -> Any:
    return next((part[key] for part in _parts(config) for key in QUANTIZATION_KEYS if part.get(key)), None)


def _parts(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the config and its `text_config`, where multimodal models keep the language model's settings."""
    text = config.get("text_config")
    return [config, text] if isinstance(text, dict) else [config]
