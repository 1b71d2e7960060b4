"""Wraps the private torch API that Shardkeep uses, so that a torch upgrade needs fixes only here.

Classes are looked up only in modules that are already imported. An object cannot be an instance of a class
that was never imported, and importing FSDP or DTensor takes about a second.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

WRAPPER_ATTRIBUTES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
"""Where torch.compile, activation checkpointing and FSDP1 keep the module that they wrap."""
EXTRA_STATE = "_extra_state"
_SAVING = ("state_dict", "_save_to_state_dict")
_LOADING = ("load_state_dict", "_load_from_state_dict", "get_extra_state", "set_extra_state")


def _is_instance(value: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def is_dtensor(value: object) -> bool:
    return _is_instance(value, "torch.distributed.tensor", "DTensor")


def is_sharded_tensor(value: object) -> bool:
    return _is_instance(value, "torch.distributed._shard.sharded_tensor", "ShardedTensor")


def is_fsdp1(module: object) -> bool:
    return _is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel")


def is_zero_redundancy(optimizer: object) -> bool:
    return _is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer")


def shard_stride(placement: Any) -> int | None:
    """The split factor of a strided shard, 1 for an ordinary shard, and None for other placements."""
    if _is_instance(placement, "torch.distributed.tensor.placement_types", "_StridedShard"):
        return int(placement.split_factor)
    return 1 if _is_instance(placement, "torch.distributed.tensor", "Shard") else None


def flat_parameter_names(parameter: Tensor) -> tuple[str, ...] | None:
    """Return the names of the parameters inside an FSDP1 flat parameter, or None for any other parameter."""
    return getattr(parameter, "_fqns", None)


def is_managed_by_fsdp1(parameter: Tensor) -> bool:
    return getattr(parameter, "_fsdp_flattened", False) or flat_parameter_names(parameter) is not None


def fsdp1_replicas(wrapper: Any) -> int:
    """Return the number of HSDP replicas of an FSDP1 module, which is 1 without HSDP."""
    across = getattr(wrapper, "_inter_node_pg", None)
    return 1 if across is None else int(across.size())


def sharded_tensor_like(template: Any, dtype: torch.dtype) -> Tensor:
    """An uninitialised ShardedTensor with the template's shards. Runs no collective."""
    import copy

    from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor

    metadata = copy.copy(template.metadata())
    metadata.tensor_properties = copy.copy(metadata.tensor_properties)
    metadata.tensor_properties.dtype = dtype
    metadata.tensor_properties.requires_grad = False
    shards = [Shard(torch.empty_like(s.tensor, dtype=dtype), s.metadata) for s in template.local_shards()]
    return ShardedTensor._init_from_local_shards_and_global_metadata(
        shards, metadata, process_group=template._process_group
    )


def storage_identity(tensor: Tensor) -> int:
    """Return an id that is equal for views of one storage, even an empty storage, which has no address."""
    return int(tensor.untyped_storage()._cdata)


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether several elements share one place in memory, as after `expand`."""
    return not tensor.is_contiguous() and bool(torch._debug_has_internal_overlap(tensor) == 1)


def has_default_state_dict(parts: Sequence[nn.Module]) -> bool:
    """Whether none of these modules hooks or overrides `state_dict`."""
    return not any(part._state_dict_hooks for part in parts) and _inherit(parts, _SAVING)


def has_default_load_state_dict(parts: Sequence[nn.Module]) -> bool:
    """Whether none of these modules hooks or overrides `load_state_dict`, or has extra state."""
    hooked = any(part._load_state_dict_pre_hooks or part._load_state_dict_post_hooks for part in parts)
    return not hooked and _inherit(parts, _LOADING)


def _inherit(parts: Sequence[nn.Module], methods: Sequence[str]) -> bool:
    """Whether all modules use `nn.Module`'s own `methods`, overridden neither by class nor by instance."""
    kinds = set(map(type, parts))
    return all(getattr(kind, name) is getattr(nn.Module, name) for kind in kinds for name in methods) and all(
        vars(part).keys().isdisjoint(methods) for part in parts
    )
