"""FSDP1, whose state can only be reached through calls that run collectives."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardkeep.state import torch_private


def uses_fsdp1(module: nn.Module) -> bool:
    return any(map(torch_private.is_fsdp1, module.modules()))


def refers_to_fsdp1(holder: object, depth: int = 2) -> bool:
    """Whether an object has such a module among its attributes, so its `state_dict` may run collectives."""
    if isinstance(holder, nn.Module):
        return uses_fsdp1(holder)
    if isinstance(holder, list | tuple):
        return any(isinstance(item, nn.Module) and uses_fsdp1(item) for item in holder[:64])
    attributes = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    return (
        depth > 0
        and len(attributes) <= 256
        and any(refers_to_fsdp1(a, depth - 1) for a in attributes.values())
    )


@contextmanager
def sharded(module: nn.Module) -> Iterator[Any]:
    """Make the module's state dicts sharded for a while, whatever the user has chosen. Yields FSDP."""
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        with FullyShardedDataParallel.state_dict_type(module, StateDictType.SHARDED_STATE_DICT):
            yield FullyShardedDataParallel


def optimizer_state(module: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """The optimizer's state dict by parameter name, sharded as the module's is."""
    with sharded(module) as fsdp:
        state: dict[str, Any] = fsdp.optim_state_dict(module, optimizer)
    return state


def flatten_optimizer_state(module: nn.Module, optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `optimizer_state`: what `optimizer.load_state_dict` takes."""
    with sharded(module) as fsdp:
        flat: dict[str, Any] = fsdp.optim_state_dict_to_load(module, optimizer, state)
    return flat
