"""config.json: taken from a live model, and made to fit the weights that are written."""

import copy
import dataclasses
import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from shardkeep.backend import Entry

logger = logging.getLogger("shardkeep")

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_CODES = ("float8", "float4", "int8", "uint8", "int32", "uint32")
_QUANTIZED_NAME = re.compile(r"(weight|_packed|_blocks|_proj|W_q|codes)$")
_DTYPE_KEYS = ("dtype", "torch_dtype")


def describe(state: object) -> dict[str, Any]:
    """What `save_pretrained` would take from a module, as plain data. The module is not changed."""
    model = _unwrapped(state)
    config = _as_json(getattr(model, "config", None))
    if config is None:
        return {}
    described: dict[str, Any] = {"config": config}
    if hasattr(model, "can_generate"):
        # FSDP2 gives the model a subclass of its own.
        config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
        if generation := model.can_generate() and _as_json(getattr(model, "generation_config", None)):
            generation.pop("compile_config", None)
            described["generation_config"] = generation
    if isinstance(tied := getattr(model, "all_tied_weights_keys", None), Mapping):
        described["tied"] = list(tied)
    return described


def holds_codes(tensors: Collection[Entry]) -> bool:
    """Whether these are quantized weights as they are stored, rather than their values."""
    return any(e.dtype.startswith(_CODES) and _QUANTIZED_NAME.search(str(e.path[-1])) for e in tensors)


def fitted(config: Mapping[str, Any], tensors: Collection[Entry]) -> dict[str, Any]:
    """A copy of `config` that tells the truth about the tensors' dtype, and about their quantization."""
    config = copy.deepcopy(dict(config))
    sizes: Counter[str] = Counter()
    for entry in tensors:
        sizes[entry.dtype] += entry.nbytes
    parts = [
        config,
        *(part for key, part in config.items() if key.endswith("_config") and type(part) is dict),
    ]
    if not holds_codes(tensors):
        for part in parts:
            part.pop("quantization_config", None)
            part.pop("compression_config", None)
    if floats := [dtype for dtype, _ in sizes.most_common() if dtype in _FLOATS]:
        for part in parts if len(floats) == 1 else [config]:
            keys = [key for key in _DTYPE_KEYS if key in part]
            part |= dict.fromkeys(
                keys or (["dtype"] if part is config and "model_type" in part else []), floats[0]
            )
    return config


def _unwrapped(state: object) -> Any:
    """The module that owns the config. Compile, FSDP1 and activation checkpointing pass on their child's."""
    from torch import nn

    while isinstance(state, nn.Module):
        children = list(state.children())
        parallel = isinstance(state, nn.parallel.DistributedDataParallel | nn.DataParallel)
        # Only a wrapper answers for attributes that are not its own.
        forwards = type(state).__getattr__ is not nn.Module.__getattr__ and "config" not in vars(state)
        if len(children) != 1 or not (parallel or forwards):
            return state
        state = children[0]
    return None


def _as_json(config: Any) -> dict[str, Any] | None:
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
