"""Gets and sets the state of FSDP1 modules and their optimizers, through torch calls that run collectives."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from shardkeep.errors import CheckpointError
from shardkeep.tensors import torch_private


def _uses_fsdp1(module: nn.Module) -> bool:
    return any(map(torch_private.is_fsdp1, module.modules()))


def refers_to_fsdp1(holder: object, depth: int = 2) -> bool:
    """Whether `holder` is or refers to an FSDP1 module, so that its `state_dict` may run collectives."""
    if isinstance(holder, nn.Module):
        return _uses_fsdp1(holder)
    if isinstance(holder, list | tuple):
        return any(isinstance(item, nn.Module) and _uses_fsdp1(item) for item in holder[:64])
    attributes = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    return (
        depth > 0
        and len(attributes) <= 256
        and any(refers_to_fsdp1(a, depth - 1) for a in attributes.values())
    )


@contextmanager
def sharded(module: nn.Module) -> Iterator[Any]:
    """Switch the module to sharded state dicts for this block, and yield the FSDP class."""
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        with FullyShardedDataParallel.state_dict_type(module, StateDictType.SHARDED_STATE_DICT):
            yield FullyShardedDataParallel


def _group_for_optimizer(module: nn.Module, members: Collection[int]) -> Any:
    """Return the process group for `FSDP.optim_state_dict`, when the global ranks `members` save.

    None is torch's default, the world. With flat parameters torch also broadcasts from global rank 0,
    whatever the group, so this raises for a group that cannot work.
    """
    import torch.distributed as dist

    wrapper: Any = next(filter(torch_private.is_fsdp1, module.modules()))
    if not any(map(torch_private.flat_parameter_names, module.parameters())):
        return wrapper.process_group
    sharding, replicas = (
        dist.get_process_group_ranks(wrapper.process_group),
        torch_private.fsdp1_replicas(wrapper),
    )
    if len(members) == len(sharding) * replicas == dist.get_world_size():
        return None
    if 0 in sharding and (replicas == 1 or len(members) == len(sharding)):
        return wrapper.process_group
    raise CheckpointError(
        "torch cannot gather the optimizer of an FSDP1 module with flat parameters on a part of the world. "
        "Wrap the module with use_orig_params=True, or save on every rank of a module that spans the world."
    )


def optimizer_state(module: nn.Module, optimizer: Any, members: Collection[int]) -> dict[str, Any]:
    """Return the optimizer's state dict keyed by parameter name, and sharded like the module's."""
    with sharded(module) as fsdp:
        state: dict[str, Any] = fsdp.optim_state_dict(
            module, optimizer, group=_group_for_optimizer(module, members)
        )
    return state


def flatten_optimizer_state(module: nn.Module, optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Convert a state dict in the form of `optimizer_state` to what `optimizer.load_state_dict` takes."""
    with sharded(module) as fsdp:
        flat: dict[str, Any] = fsdp.optim_state_dict_to_load(module, optimizer, state)
    return flat
