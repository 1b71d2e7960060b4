"""Finds the buffers that describe one rank's part of a module, and so are no replicas of other ranks'."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import Tensor, nn

from shardkeep.tensors import torch_private
from shardkeep.tensors.shards import is_sharded


def buffers_of_split_layers(module: nn.Module) -> set[int]:
    """Return the `id` of each buffer of a layer that tensor or expert parallelism splits between ranks.

    A submodule without parameters, such as a quantizer, counts as part of the layer that contains it.
    """
    gathered = {id(parameter) for part in module.modules() for parameter in _fsdp2_parameters(part)}
    found: set[int] = set()

    def is_split(tensor: Any) -> bool:
        if not torch_private.is_dtensor(tensor):
            return is_sharded(tensor)
        # FSDP2 gathers along one mesh dimension before each forward pass, so that one splits no work.
        sharded = sum(torch_private.shard_stride(placement) is not None for placement in tensor.placements)
        return sharded > (id(tensor) in gathered)

    def visit(part: nn.Module, inherited: bool) -> None:
        split = inherited and next(part.parameters(), None) is None
        split = split or any(map(is_split, chain(part.parameters(), part.buffers(recurse=False))))
        if split:
            found.update(map(id, part.buffers(recurse=False)))
        for child in part.children():
            if next(child.buffers(), None) is not None:
                visit(child, split)

    visit(module, False)
    return found


def _fsdp2_parameters(module: Any) -> Iterator[Tensor]:
    """Yield the parameters that `fully_shard(module)` manages, which excludes its `ignored_params`."""
    if hasattr(type(module), "_get_fsdp_state"):
        state = module._get_fsdp_state()
        groups = (
            state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        )
        yield from (parameter.sharded_param for group in groups if group for parameter in group.fsdp_params)
