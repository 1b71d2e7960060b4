"""Wraps torch's private API and its version differences, so that a torch upgrade needs fixes only here.

Classes are looked up only in modules that are already imported. An object cannot be an instance of a class
that was never imported, and importing FSDP or DTensor takes about a second.
"""

import os
import pickle
import secrets
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

WRAPPER_ATTRIBUTES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
"""Where torch.compile, activation checkpointing and FSDP1 keep the module that they wrap."""
EXTRA_STATE = "_extra_state"
LIBUV_TAKES_A_SOCKET = torch.__version__ >= "2.8"
"""Whether TCPStore's libuv server accepts a socket that is already bound. Its older server always does."""
LIBUV_DROPS_LONG_REQUESTS = torch.__version__ < "2.8"
"""Whether that server may close a connection on which 64 KiB arrive at once (pytorch/pytorch#150987)."""
_SAVING = ("state_dict", "_save_to_state_dict")
_LOADING = ("load_state_dict", "_load_from_state_dict", "get_extra_state", "set_extra_state")
_META_LOAD_SKIPS_DATA = torch.__version__ >= "2.12"
"""Whether `torch.load` to the meta device records offsets. Before 2.11 it reads and discards all data.

The limit is one release later, because a vendor's 2.11 may have branched before the change.
"""
_clone_prefixes: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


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


def step_pre_hooks(optimizer: Any) -> int:
    """Return how many hooks run before this optimizer's step, including those for all optimizers."""
    from torch.optim.optimizer import _global_optimizer_pre_hooks

    return len(_global_optimizer_pre_hooks) + len(optimizer._optimizer_step_pre_hooks)


def version_of(tensor: Tensor) -> int:
    """Return the counter that each in-place operator on a tensor, or on a view of it, increments."""
    return tensor._version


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


def group_store(group: Any) -> Any:
    """Return a process group's key-value store. `get_group_store` is new in torch 2.8."""
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return dist.distributed_c10d._get_process_group_store(group)


def innermost_store(store: Any) -> Any:
    """Return the store under any number of `PrefixStore`s."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def clone_store(store: Any) -> Any:
    """Return a client with its own connection. All clones of one store, on any rank, share their keys."""
    if hasattr(store, "clone"):
        return store.clone()
    # `Store.clone` is new in torch 2.8. Only a TCPStore holds its client's lock while it waits for a key.
    server = innermost_store(store)
    if not isinstance(server, dist.TCPStore):
        return store
    if store not in _clone_prefixes:
        # A PrefixStore does not reveal its prefix, so the ranks agree on a new one by compare-and-set.
        _clone_prefixes[store] = store.compare_set("shardkeep/clones", "", secrets.token_hex(8)).decode()
    client = dist.TCPStore(server.host, server.port, timeout=store.timeout, wait_for_workers=False)
    return dist.PrefixStore(_clone_prefixes[store], client)


def collectives_issued(group: Any) -> int:
    """Return how many collectives this rank has issued on a group. Raises if the backend does not count."""
    return int(group._get_sequence_number_for_group())


def dcp_storage_info(path: str, offset: int, length: int) -> object:
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(path, offset, length)


def archive_offset(tensor: Tensor) -> int | None:
    dense = tensor.layout is torch.strided
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None) if dense else None


def load_to_meta(file: Any, weights_only: bool) -> Any:
    if _META_LOAD_SKIPS_DATA:
        return torch.load(file, "meta", weights_only=weights_only, mmap=False)
    from torch import _weights_only_unpickler

    forced = os.environ.get("TORCH_FORCE_WEIGHTS_ONLY_LOAD") in ("1", "y", "yes", "true")
    base: Any = _weights_only_unpickler.Unpickler if weights_only or forced else pickle.Unpickler

    class Unpickler(base):  # type: ignore[misc]
        def load(self) -> Any:
            # torch has just set this attribute to a function that reads each storage.
            self.persistent_load = lambda saved_id: _meta_storage(archive, *saved_id[1:])
            return super().load()

    with torch.serialization._open_zipfile_reader(file) as archive:
        return torch.serialization._load(
            archive, "meta", SimpleNamespace(Unpickler=Unpickler), encoding="utf-8"
        )


def _meta_storage(archive: Any, kind: Any, key: str, device: str, count: int) -> torch.TypedStorage:
    """Return a storage with no data for a record of `archive`, marked with its offset as newer torch does."""
    dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
    name, size = f"data/{key}", count * dtype.itemsize
    storage: Any = torch.UntypedStorage(size, device="meta")
    if archive.has_record(".storage_alignment"):
        # In such archives the offset follows from the zip's index, which saves a read for each record.
        storage._checkpoint_offset = archive.get_record_offset_no_read(
            archive.get_record_header_offset(name), name, size, int(archive.get_record(".storage_alignment"))
        )
    else:
        storage._checkpoint_offset = archive.get_record_offset(name)
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def sparse_parts(tensor: Tensor) -> dict[str, Tensor]:
    """Return views of the dense tensors that a sparse one consists of, in the order of its constructor."""
    if tensor.layout is torch.sparse_coo:
        return {"indices": tensor._indices(), "values": tensor._values()}
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return {"compressed": tensor.crow_indices(), "plain": tensor.col_indices(), "values": tensor.values()}
    return {"compressed": tensor.ccol_indices(), "plain": tensor.row_indices(), "values": tensor.values()}


def quantized_tensor(
    data: Tensor, dtype: torch.dtype, offset: int, shape: Sequence[int], stride: Sequence[int], quantizer: Any
) -> Tensor:
    """Return a quantized tensor over the memory of `data`. `quantizer` is its scheme and parameters."""
    storage = torch.TypedStorage(wrap_storage=data.untyped_storage(), dtype=dtype, _internal=True)
    built: Tensor = torch._utils._rebuild_qtensor(storage, offset, shape, stride, quantizer, False, {})
    return built


def module_metadata(state_dict: object) -> dict[str, Any]:
    """Return what a module's `state_dict()` notes for each submodule, such as its version, by name."""
    return getattr(state_dict, "__dict__", {}).get("_metadata") or {}


def set_module_metadata(state_dict: Any, metadata: dict[str, Any]) -> None:
    state_dict._metadata = metadata


def load_code(part: nn.Module) -> list[Any]:
    """Return the hooks and the method that see a module's items in a load, before its tensors change."""
    hooks = [getattr(hook, "hook", hook) for hook in part._load_state_dict_pre_hooks.values()]
    return [*hooks, type(part)._load_from_state_dict]


def unwrapped(module: nn.Module, attributes: Sequence[str] = ()) -> nn.Module:
    """Return the module inside any wrappers of torch, and any that keep it in one of `attributes`."""
    parallel = ["module"] if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel) else []
    for name in (*WRAPPER_ATTRIBUTES, *parallel, *attributes):
        if (inner := module._modules.get(name)) is not None:
            return unwrapped(inner, attributes)
    return module


def without_wrappers(module: nn.Module, attributes: Sequence[str] = ()) -> nn.Module:
    """Return a copy of a tree of modules in which each is `unwrapped`, and has its class from before FSDP2.

    The copies share their parameters and other attributes with the originals.
    """
    module = unwrapped(module, attributes)
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    twin: nn.Module = object.__new__(
        next(kind for kind in type(module).__mro__ if not issubclass(kind, fsdp))
    )
    children = {
        name: without_wrappers(child, attributes)
        for name, child in module._modules.items()
        if child is not None
    }
    vars(twin).update(vars(module), _modules=children, _parameters={**module._parameters})
    vars(twin).update(_buffers={**module._buffers})
    return twin


def unsaved_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's own buffers that are not in its state dict."""
    named = module.named_buffers(recurse=False, remove_duplicate=False)
    return {name: buffer for name, buffer in named if name in module._non_persistent_buffers_set}


def wrapper_tensor(kind: type[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Any:
    """Return a tensor with no storage, of a subclass that defines `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=torch.device("cpu"))


@contextmanager
def swappable(layers: Sequence[nn.RNNBase]) -> Iterator[None]:
    """Drop recurrent layers' weak references to their weights in this block, as `swap_tensors` requires."""
    for layer in layers:
        layer._flat_weight_refs = []
    try:
        yield
    finally:
        for layer in layers:
            layer._init_flat_weights()
