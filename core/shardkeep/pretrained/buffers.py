"""Checks the buffers that a transformers model computes for itself, and that no checkpoint holds."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardkeep.errors import bullets
from shardkeep.pretrained.models import is_transformers, models_in
from shardkeep.state.modules import LiveModule
from shardkeep.tensors import torch_private
from shardkeep.tensors.shards import local_of


def warn_of_stale_buffers(live: LiveModule) -> None:
    """Warn of those that differ from what the model computes, as `to_empty` leaves the rotary frequencies."""
    models = (model for model in models_in(live) if is_transformers(model.base))
    parts = (part for model in models for part in _owned(model.plain, model.plain, model.prefix))
    if stale := [prefix + name for owner, prefix, module in parts for name in _stale(owner, module)]:
        warnings.warn(
            "These buffers are in no checkpoint, and differ from what the model computes for them. "
            "to_empty() leaves them uninitialised: load into the model while it is still on the meta "
            f"device.{bullets(stale[:20])}",
            stacklevel=2,
        )


def _stale(owner: Any, module: nn.Module) -> list[str]:
    if not (buffers := torch_private.unsaved_buffers(module)):
        return []
    # The initialiser runs on a copy, which has its own buffers and no memory for parameters.
    twin = torch_private.without_wrappers(module)
    try:
        for part in twin.modules():
            for name, parameter in list(part.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(part, name, nn.Parameter(torch.empty(parameter.shape, device="meta")))
            for name, buffer in list(part.named_buffers(recurse=False, remove_duplicate=False)):
                setattr(part, name, local_of(buffer).detach().to("cpu", copy=True))
        with torch.no_grad(), torch.random.fork_rng([]):
            owner._init_weights(twin)
    except Exception:
        return []
    return [name for name, buffer in buffers.items() if not _is_close(buffer, getattr(twin, name))]


def _owned(module: nn.Module, owner: Any, prefix: str) -> Iterator[tuple[Any, str, nn.Module]]:
    """Yield each submodule, with the transformers model that initialises it and the prefix of its keys."""
    owner = module if is_transformers(module) else owner
    yield owner, prefix, module
    for name, child in module.named_children():
        yield from _owned(child, owner, f"{prefix}{name}.")


def _is_close(live: Tensor, computed: Tensor) -> bool:
    live = local_of(live)
    if live.is_meta or computed.is_meta or live.shape != computed.shape:
        return True
    # The tolerance allows for a buffer that was once converted to bfloat16.
    return torch.allclose(live.cpu().float(), computed.cpu().float(), rtol=0.02, atol=1e-6, equal_nan=True)
