"""Splits any kind of tensor (plain, DTensor, ShardedTensor, custom) into the boxes that this rank holds."""

from collections.abc import Hashable, Mapping
from math import prod
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn

from shardkeep.errors import CheckpointError
from shardkeep.planner import ranks
from shardkeep.planner.boxes import Box, Shape, whole
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path, dotted
from shardkeep.planner.layouts import Boxes, Cut, Layout, Mesh, local_boxes
from shardkeep.tensors import torch_private
from shardkeep.tensors.memory import DTYPE_NAMES

_ORDINARY = (Tensor, nn.Parameter)
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class Shard(Struct, gc=False):
    """A box of a global tensor, and a view of the memory that holds it."""

    box: Box
    tensor: Tensor


class LocalPart(Struct, gc=False):
    """The shards that this rank holds of one tensor, with the tensor's global shape and layout."""

    dtype: str
    shape: Shape
    device: str
    layout: Layout | None
    """None for a tensor that is not sharded."""
    shards: tuple[Shard, ...]
    """The non-empty shards."""
    memory: Hashable
    """A key that is equal for tied tensors (see `memory_of`), or None for an empty tensor."""


class CompositeTensorError(CheckpointError):
    """`Sharder.split` was given a composite tensor (see `is_composite`), which must be taken apart first."""


def is_composite(tensor: Any) -> bool:
    """Whether this tensor keeps its elements in another form, such as codes and scales, or is sparse.

    A subclass that only wraps a tensor of its own shape and dtype is not: a copy has all its elements.
    """
    if type(tensor) in _ORDINARY:
        return tensor.layout in _SPARSE or bool(tensor.is_quantized)
    if (
        not hasattr(tensor, "__tensor_flatten__")
        or type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    ):
        return False
    inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return not tensor.is_nested and not any(
        part.dtype == tensor.dtype and part.shape == tensor.shape and not is_composite(part) for part in inner
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether the elements of this tensor are simply those of its storage."""
    return type(tensor) in _ORDINARY and tensor.layout is torch.strided and not tensor.is_nested


def local_of(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, and any other tensor unchanged."""
    return _local_of(tensor) if torch_private.is_dtensor(tensor) else tensor


def sharding_of(tensor: Any) -> tuple[Shape, tuple[Cut, ...], Shape | None]:
    """Return a tensor's mesh shape, its cuts into more than one part, and this rank's coordinate if any."""
    if not torch_private.is_dtensor(tensor):
        return (), (), ()
    shape, coordinate = tuple(tensor.device_mesh.shape), tensor.device_mesh.get_coordinate()
    cuts = tuple(cut for cut in _cuts(tensor.placements, shape, tensor.ndim) if shape[cut.mesh_dim] > 1)
    return shape, cuts, None if coordinate is None else tuple(coordinate)


def is_sharded(tensor: Tensor) -> bool:
    return type(tensor) not in _ORDINARY and (
        torch_private.is_sharded_tensor(tensor) or hasattr(tensor, "__create_write_items__")
    )


def memory_of(tensor: Tensor, shape: Shape | None = None) -> Hashable:
    """Return a key that is equal for tied tensors: those that view the same elements of the same memory."""
    if type(tensor) in _ORDINARY:
        if tensor.layout is not torch.strided or tensor.is_nested:
            return id(tensor)
        place = (not tensor.is_meta and tensor.data_ptr()) or torch_private.storage_identity(tensor)
        simple = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
        view = (
            None
            if simple
            else (tensor.device, tensor.storage_offset(), tensor.stride(), tensor.is_conj(), tensor.is_neg())
        )
        return place, tensor.dtype, shape or tuple(tensor.shape), view
    if torch_private.is_dtensor(tensor):
        distributed: Any = tensor
        return memory_of(_local_of(distributed)), distributed.placements, tensor.shape
    return id(tensor)


class Sharder:
    """Splits tensors into their local shards, caching the layouts of device meshes.

    `group_ranks` maps global ranks to ranks in the group. `action` is "save" or "load into", for error
    messages.
    """

    def __init__(self, group_ranks: Mapping[int, int], action: str) -> None:
        self._group_ranks = group_ranks
        self._action = action
        self._meshes: dict[int, tuple[Any, ranks.Runs | None]] = {}
        self._layouts: dict[Hashable, tuple[tuple[Cut, ...], Mesh | None]] = {}

    def split(self, tensor: Tensor, path: Path) -> LocalPart | None:
        """Return this rank's part of `tensor`, or None if the tensor's mesh does not include this rank.

        Raises `CheckpointError` for a tensor that cannot be stored faithfully, such as a nested or meta
        tensor.
        """
        try:
            if not is_sharded(tensor):
                tensor = _dense(tensor)
                # `whole` is cached, so tensors of one shape share one box and one shape tuple.
                box = whole(tuple(tensor.shape))
                shape = box.sizes
                device = "cpu" if tensor.is_cpu else tensor.device.type
                if 0 in shape:
                    return LocalPart(DTYPE_NAMES[tensor.dtype], shape, device, None, (), None)
                shards = (Shard(box, tensor),)
                return LocalPart(
                    DTYPE_NAMES[tensor.dtype], shape, device, None, shards, memory_of(tensor, shape)
                )
            if torch_private.is_dtensor(tensor):
                return self._dtensor(tensor, path)
            if torch_private.is_sharded_tensor(tensor):
                return _sharded_tensor(tensor)
            return _by_protocol(tensor, path)
        except _UnsupportedTensor as reason:
            composite = isinstance(reason, _Composite) and is_composite(local_of(tensor))
            kind = CompositeTensorError if composite else CheckpointError
            raise kind(f"Cannot {self._action} {dotted(path)}: {reason}") from None

    def split_inner(self, inner: Tensor, path: Path, outer: Any) -> LocalPart | None:
        """Like `split`, for an inner tensor of the composite tensor `outer`.

        If `outer` is a DTensor, the inner tensors of its shards count as one tensor, stacked along a new
        leading dimension for each cut.
        """
        local = self.split(inner, path)
        if local is None or not torch_private.is_dtensor(outer):
            return local
        mesh_shape, cuts, coordinate = sharding_of(outer)
        assert coordinate is not None
        index = tuple(coordinate[cut.mesh_dim] for cut in cuts)
        box = Box(index + (0,) * inner.ndim, (1,) * len(cuts) + local.shape)
        shards = tuple(Shard(box, shard.tensor.detach()[(None,) * len(cuts)]) for shard in local.shards)
        runs = self._ranks_of(outer.device_mesh)
        stacking = tuple(Cut(cut.mesh_dim, dim) for dim, cut in enumerate(cuts))
        layout = _listed(shards) if runs is None else Mesh(mesh_shape, runs, stacking)
        shape = tuple(mesh_shape[cut.mesh_dim] for cut in cuts) + local.shape
        return LocalPart(
            local.dtype, shape, local.device, layout, shards, local.memory and (local.memory, shape)
        )

    def _dtensor(self, tensor: Any, path: Path) -> LocalPart | None:
        mesh = tensor.device_mesh
        key = (id(mesh), tensor.placements, tensor.ndim)
        if key not in self._layouts:
            cuts = _cuts(tensor.placements, tuple(mesh.shape), tensor.ndim)
            runs = self._ranks_of(mesh)
            self._layouts[key] = cuts, None if runs is None else Mesh(tuple(mesh.shape), runs, cuts)
        cuts, layout = self._layouts[key]
        coordinate = mesh.get_coordinate()
        if coordinate is None:
            return None
        local = _local_of(tensor)
        if hasattr(local, "__create_write_items__"):
            return _by_protocol(tensor, path)
        local = _dense(local)
        shape = tuple(tensor.shape)
        expected, boxes = local_boxes(shape, tuple(mesh.shape), cuts, tuple(coordinate))
        if tuple(local.shape) != expected and (local.numel() or prod(expected)):
            raise _UnsupportedTensor(
                f"its local shard has shape {tuple(local.shape)}, but placements {tensor.placements} "
                f"of shape {shape} give {expected} here. For uneven shards, pass shape and stride to "
                "DTensor.from_local."
            )
        origin = whole(expected)
        shards = tuple(
            Shard(box, local if at == origin else local.detach()[at.within(origin)]) for box, at in boxes
        )
        # A mesh with ranks outside the group has no `Mesh` layout, so list this rank's boxes instead.
        known = layout or _listed(shards)
        return LocalPart(DTYPE_NAMES[local.dtype], shape, local.device.type, known, shards, memory_of(tensor))

    def _ranks_of(self, mesh: Any) -> ranks.Runs | None:
        if id(mesh) not in self._meshes:
            members = [self._group_ranks.get(rank, -1) for rank in mesh.mesh.flatten().tolist()]
            self._meshes[id(mesh)] = mesh, None if -1 in members else ranks.pack(members)
        return self._meshes[id(mesh)][1]


class _UnsupportedTensor(Exception):
    pass


class _Composite(_UnsupportedTensor):
    pass


def _local_of(tensor: Any) -> Tensor:
    with torch.no_grad():
        local: Tensor = tensor.to_local()
    return local


def _dense(tensor: Tensor) -> Tensor:
    """Return `tensor` in a form whose elements can be copied, or raise `_UnsupportedTensor`."""
    if type(tensor) not in _ORDINARY:
        if nn.parameter.is_lazy(tensor):
            raise _UnsupportedTensor("it is not initialised yet. Run the lazy module once first.")
        if torch.masked.is_masked_tensor(tensor):
            raise _UnsupportedTensor("a copy would lose its mask. Use get_data() and get_mask().")
        if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
            tensor = tensor.as_subclass(Tensor)
        elif is_composite(tensor):
            raise _Composite(
                f"{type(tensor).__name__} keeps its elements in another form, which a copy would lose. "
                "Use its inner tensors, or implement __create_write_items__."
            )
    if tensor.is_meta:
        raise _UnsupportedTensor(
            "it is on the meta device, and has no memory. Materialise it first, as with to_empty()."
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise _Composite("it is sparse or nested. Use a dense tensor, or the tensors that it is made of.")
    # A freed storage has a null address, so `data_ptr` equals the offset. That test is quicker than
    # `_is_freed`, so it goes first.
    ordinary = type(tensor) in _ORDINARY
    if ordinary and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize and _is_freed(tensor):
        raise _UnsupportedTensor(
            "its memory was freed, as by sharding or offloading. Gather or restore it first."
        )
    if tensor.dtype not in DTYPE_NAMES:
        raise _Composite(
            f"{tensor.dtype} is not supported. For a quantized tensor, use int_repr() and its scales."
        )
    return tensor


def _is_freed(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def _cuts(placements: tuple[Any, ...], mesh_shape: Shape, ndim: int) -> tuple[Cut, ...]:
    """Convert DTensor placements to the cuts that they make, in the order in which they apply."""
    cuts: list[Cut] = []
    for mesh_dim in reversed(range(len(placements))):
        placement = placements[mesh_dim]
        stride = torch_private.shard_stride(placement)
        if stride is None:
            if placement.is_replicate():
                continue
            raise _UnsupportedTensor(
                f"it has the placement {placement!r}, so no rank holds its values. Redistribute it first."
            )
        # FSDP2 over tensor parallelism uses a strided shard to mean "cut after these later mesh dimensions".
        # Reorder the cuts in that case: with uneven sizes, a literal stride would not match the local shards.
        dim = placement.dim % ndim
        position, covered = 0, 1
        for index, later in enumerate(cuts):
            if covered < stride and later.tensor_dim == dim:
                position, covered = index + 1, covered * mesh_shape[later.mesh_dim] * (later.stride == 1)
        if covered == stride:
            cuts.insert(position, Cut(mesh_dim, dim))
        else:
            cuts.insert(0, Cut(mesh_dim, dim, stride))
    return tuple(cuts)


def _listed(shards: tuple[Shard, ...]) -> Boxes:
    return Boxes(tuple((shard.box, ()) for shard in shards))


def _irregular(tensor: Tensor, placed: list[tuple[Box, Tensor]]) -> LocalPart:
    shape = tuple(tensor.size())
    shards = tuple(Shard(box, _dense(part)) for box, part in placed if box.numel)
    for shard in shards:
        box = shard.box
        if (
            tuple(shard.tensor.shape) != box.sizes
            or len(shape) != len(box.sizes)
            or whole(shape).intersect(box) != box
        ):
            raise _UnsupportedTensor(
                f"its shard of shape {tuple(shard.tensor.shape)} does not fit {box} in {shape}."
            )
    if (dtype := shards[0].tensor.dtype if shards else tensor.dtype) not in DTYPE_NAMES:
        raise _UnsupportedTensor(f"{dtype} is not supported.")
    device = placed[0][1].device.type if placed else "cpu"
    return LocalPart(DTYPE_NAMES[dtype], shape, device, _listed(shards), shards, id(tensor))


def _sharded_tensor(tensor: Any) -> LocalPart:
    placed = [
        (Box(tuple(shard.metadata.shard_offsets), tuple(shard.metadata.shard_sizes)), shard.tensor)
        for shard in tensor.local_shards()
    ]
    return _irregular(tensor, placed)


def _by_protocol(tensor: Any, path: Path) -> LocalPart:
    """Split a tensor subclass through DCP's `__create_write_items__` protocol."""
    placed = []
    for item in tensor.__create_write_items__(dotted(path), tensor):
        if item.tensor_data is None:
            raise _UnsupportedTensor("its __create_write_items__ returned an item that is not a tensor.")
        box = Box(tuple(item.tensor_data.chunk.offsets), tuple(item.tensor_data.chunk.sizes))
        if box.numel:
            placed.append((box, tensor.__get_tensor_shard__(item.index)))
    return _irregular(tensor, placed)


class Leaf(Struct, gc=False):
    """A catalog entry together with this rank's data for it."""

    entry: Entry
    data: tuple[Shard, ...] | bytes
    """Views of the live tensor's memory, or an encoded value."""
