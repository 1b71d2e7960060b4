"""Builds an export's config.json: extracts it from a live model, and adjusts it to the exported tensors."""

import copy
import dataclasses
import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from shardkeep.backend import Entry
from shardkeep_backends.formats.hf import names

logger = logging.getLogger("shardkeep")

FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
_QUANTIZED_DTYPES = ("float8", "float4", "int8", "uint8", "int32", "uint32")
_QUANTIZED_NAME = re.compile(r"(weight|_packed|_blocks|_proj|W_q|codes)$")
DTYPE_KEYS = ("dtype", "torch_dtype")
QUANTIZATION_KEYS = ("quantization_config", "compression_config")
"""The config keys that declare quantization. Early versions of compressed-tensors wrote the second."""


def describe(state: object) -> dict[str, Any]:
    """Return a module's config, generation config and tied weight names as plain data.

    These are what `save_pretrained` would use. The module is not modified.
    """
    model = _unwrapped(state)
    config = _diffusers_config(model) or _as_json(getattr(model, "config", None))
    if config is None:
        return {}
    described: dict[str, Any] = {"config": config, "weights_stem": stem_of_config(config)}
    if hasattr(model, "can_generate"):
        # FSDP2 replaces the model's class with a subclass named FSDP<class>.
        config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
        if generation := model.can_generate() and _as_json(getattr(model, "generation_config", None)):
            generation.pop("compile_config", None)
            described["generation_config"] = generation
    if isinstance(tied := getattr(model, "all_tied_weights_keys", None), Mapping):
        described["tied"] = list(tied)
    return described


def stem_of_config(config: Mapping[str, Any]) -> str | None:
    """Return what the library that wrote `config` calls its weight files, or None if it is unknown."""
    if "_diffusers_version" in config:
        return names.DIFFUSERS
    return names.MODEL if "transformers_version" in config else None


def is_quantized(tensors: Collection[Entry]) -> bool:
    """Return whether any tensor looks like a quantized weight, judging by its dtype and name."""
    return any(
        e.dtype.startswith(_QUANTIZED_DTYPES) and _QUANTIZED_NAME.search(str(e.path[-1])) for e in tensors
    )


def adjusted_config(config: Mapping[str, Any], tensors: Collection[Entry]) -> dict[str, Any]:
    """Return a copy of `config` whose dtype and quantization settings match the exported tensors.

    The dtype becomes the float dtype with the most bytes. Quantization settings are removed unless the
    tensors are quantized.
    """
    config = copy.deepcopy(dict(config))
    sizes: Counter[str] = Counter()
    for entry in tensors:
        sizes[entry.dtype] += entry.nbytes
    parts = [
        config,
        *(part for key, part in config.items() if key.endswith("_config") and type(part) is dict),
    ]
    if not is_quantized(tensors):
        for part in parts:
            for key in QUANTIZATION_KEYS:
                part.pop(key, None)
    if floats := [dtype for dtype, _ in sizes.most_common() if dtype in FLOAT_DTYPES]:
        for part in parts if len(floats) == 1 else [config]:
            keys = [key for key in DTYPE_KEYS if key in part]
            part |= dict.fromkeys(
                keys or (["dtype"] if part is config and "model_type" in part else []), floats[0]
            )
    return config


def _diffusers_config(model: Any) -> dict[str, Any] | None:
    if not hasattr(type(model), "register_to_config") or not hasattr(model, "_internal_dict"):
        return None
    # `to_json_string` adds the name of the class to the config, so it runs on a copy.
    twin = object.__new__(type(model))
    vars(twin).update(vars(model), _internal_dict=type(model.config)(model.config))
    return {**json.loads(twin.to_json_string()), "_class_name": type(model).__name__.removeprefix("FSDP")}


def _unwrapped(state: object) -> Any:
    """Return the module inside any DDP, FSDP1, compile or activation checkpointing wrappers.

    Of a `SentenceTransformer`, that is its first stage's model. Returns None if `state` is not a module.
    """
    from torch import nn

    while isinstance(state, nn.Module):
        children = list(state.children())
        if type(state).__module__.startswith("sentence_transformers.") and children:
            state = children[0]
            continue
        parallel = isinstance(state, nn.parallel.DistributedDataParallel | nn.DataParallel)
        # Recognize a wrapper by its own __getattr__, which forwards attributes such as `config` to its child.
        forwards = type(state).__getattr__ is not nn.Module.__getattr__ and "config" not in vars(state)
        if len(children) != 1 or hasattr(type(state), "config") or not (parallel or forwards):
            return state
        state = children[0]
    return None


def _as_json(config: Any) -> dict[str, Any] | None:
    """Convert a config object to a dict of JSON values. Logs a warning and returns None if that fails."""
    if config is None:
        return None
    try:
        if hasattr(config, "to_json_string"):
            text = config.to_json_string()
        elif hasattr(config, "to_dict"):
            text = json.dumps(config.to_dict())
        elif dataclasses.is_dataclass(config) and not isinstance(config, type):
            text = json.dumps(dataclasses.asdict(config))
        else:
            text = json.dumps(dict(config) if isinstance(config, Mapping) else vars(config))
    except (TypeError, ValueError) as error:
        logger.warning("The module's %s is left out of the export: %s", type(config).__name__, error)
        return None
    return dict(json.loads(text))
