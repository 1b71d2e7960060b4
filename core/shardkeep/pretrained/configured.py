"""Builds the model that a folder's config.json describes, on the meta device."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch
from torch import nn

from shardkeep.errors import CheckpointError


def model_of(config: Mapping[str, Any], uri: str) -> nn.Module:
    """Raises `CheckpointError` unless an installed library has the class. No code is downloaded."""
    try:
        return _build({name: value for name, value in config.items() if name != "quantization_config"})
    except Exception as error:
        raise CheckpointError(
            f"The config.json of {uri} names no model that the installed transformers or diffusers can build "
            f"({type(error).__name__}: {error})."
        ) from None


def _build(config: dict[str, Any]) -> nn.Module:
    library, name = (
        ("diffusers", config["_class_name"])
        if "_diffusers_version" in config
        else ("transformers", config["architectures"][0])
    )
    kind = getattr(import_module(library), name)
    with torch.device("meta"), torch.random.fork_rng([]):
        model: nn.Module = (
            kind.from_config(config) if library == "diffusers" else kind(kind.config_class.from_dict(config))
        )
    return model
