"""The snapshot that `dcp.async_save` asks its storage writer for."""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.staging import BlockingAsyncStager

from shardkeep.tensors.torch_private import is_dtensor, is_sharded_tensor


class Stager:
    """Copies a state to CPU memory, and can reuse that memory for the next state.

    DCP's `BlockingAsyncStager` copies the tensors, and `deepcopy` everything else. By itself, DCP's stager
    would turn subclasses of tuple into plain tuples, and would not copy an `io.BytesIO` or a scalar DTensor.
    """

    def __init__(self) -> None:
        self._copies: dict[str, Any] = {}
        self._forms: list[object] = []
        self._snapshot: weakref.ref[Any] | None = None

    @torch.no_grad()
    def stage(self, state: Mapping[str, Any], *, cache: bool) -> dict[str, Any]:
        by_id = {id(tensor): tensor for tensor in _tensors(state)}
        tensors = {str(number): tensor for number, tensor in enumerate(by_id.values())}
        forms = [_form(tensor) for tensor in tensors.values()] if cache else []
        # A save holds its snapshot until it ends. Reusing the memory before that would change what it writes.
        reuse = cache and forms == self._forms and self._snapshot is not None and self._snapshot() is None
        # With its cache on, DCP's stager pins new memory, which fails if there is no accelerator.
        stager = BlockingAsyncStager(reuse or (cache and torch.cuda.is_available()))
        stager.state_dict_cache = self._copies if reuse else None
        self._copies, self._forms, self._snapshot = {}, [], None
        copies = stager.stage(tensors)
        # `deepcopy` takes an object's copy from its memo, if the memo has one.
        memo = {id(tensor): copies[key] for key, tensor in tensors.items() if copies[key] is not tensor}
        # Unlike a plain dict, an OrderedDict can have a weak reference.
        snapshot = OrderedDict(copy.deepcopy(dict(state), memo))
        # DCP's stager returns some ShardedTensors uncopied, and a later call must not write into those.
        if cache and all(copies[key] is not tensor for key, tensor in tensors.items()):
            self._copies, self._forms, self._snapshot = copies, forms, weakref.ref(snapshot)
        return snapshot


def _tensors(node: Any) -> Iterator[Tensor]:
    """Yield the tensors that DCP's stager can copy. It would lose the shards that a subclass describes."""
    if isinstance(node, Mapping | list | tuple):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from _tensors(child)
    elif isinstance(node, Tensor) and (
        node.ndim if is_dtensor(node) else not hasattr(node, "__create_write_items__")
    ):
        yield node


def _form(tensor: Any) -> object:
    """Return a value that is equal for two tensors if a copy of one can take the elements of the other."""
    if is_sharded_tensor(tensor):
        return tensor.metadata()
    sharding = (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None
    return type(tensor), tensor.dtype, tensor.shape, sharding
