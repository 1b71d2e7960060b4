"""Records the class, dtype and device of optimizer state in a save, and allocates the same in a load."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from shardkeep.planner.dtypes import COUNTERS, FLOATS
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Part, Path
from shardkeep.state.optimizer_naming import STATE, NamedOptimizer
from shardkeep.state.tree import children_of, is_container
from shardkeep.tensors import torch_private
from shardkeep.tensors.memory import DTYPE_NAMES, DTYPES

_ELEMENTWISE = frozenset({"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "sum"})


def entry_fields(named: NamedOptimizer) -> dict[int, dict[str, Any]]:
    """Return the `placements` and `converted` fields for the state tensors that need them, by tensor `id`."""
    fields: dict[int, dict[str, Any]] = {}
    saved, held = named.node.raw[STATE], getattr(named.node.live, "state", {})
    for parameter in () if named.fsdp1_module else named.parameters:
        state, template = saved.get(parameter.key), parameter.live
        if state is not (own := held.get(template)):
            originals = {at: (tensor.dtype, tensor.device) for at, tensor in tensors_in(own)}
            # An override may move a tensor to another key. Then any of the originals may be its source.
            for at, tensor in tensors_in(state):
                if (tensor.dtype, tensor.device) not in (
                    [originals[at]] if at in originals else originals.values()
                ):
                    fields[id(tensor)] = {"converted": True}
        if torch_private.is_dtensor(template):
            for _, tensor in tensors_in(state):
                if not _is_placed_as_usual(tensor, template):
                    fields.setdefault(id(tensor), {})["placements"] = _sharded_dims(tensor)
    return fields


def _is_placed_as_usual(tensor: Any, parameter: Any) -> bool:
    """Whether state is a plain scalar, or a DTensor with the shape and the placements of its parameter."""
    if torch_private.is_dtensor(tensor):
        return bool(tensor.shape == parameter.shape and tensor.placements == parameter.placements)
    return not tensor.shape and bool(parameter.shape)


def _sharded_dims(tensor: Any) -> tuple[int, ...]:
    placements = tensor.placements if torch_private.is_dtensor(tensor) else ()
    return tuple(p.dim % tensor.ndim if torch_private.shard_stride(p) else -1 for p in placements)


@dataclass
class StateTensors:
    """Allocates the optimizer state tensors of one parameter.

    A `field` is a tensor's key in the parameter's state, such as "exp_avg", or None for a tensor nested
    deeper.
    """

    template: Any
    """The tensor whose shape and sharding the state copies: the parameter, or its FSDP1 state dict entry."""
    device: torch.device
    group: Mapping[str, Any]
    """The hyperparameters that the parameter will have after the load."""
    live: Mapping[Any, Any]
    """The parameter's optimizer state before the load."""
    weights: Entry | None
    """The parameter's saved weights, or None if the checkpoint does not have them."""
    fsdp1: bool
    overrides_load: bool
    """Whether the optimizer's class has a `load_state_dict` of its own."""

    def has_wrong_shape(self, field: Part | None, entry: Entry, per_rank: bool) -> bool:
        """Whether an elementwise field, such as "exp_avg", was saved for a parameter of another shape.

        This is checked only if the weights were not saved, since they would report the mismatch themselves.
        """
        odd = not self._is_like_parameter(field, entry) and not self._is_local(entry, per_rank)
        return odd and field in _ELEMENTWISE and self.weights is None

    def allocate(self, field: Part | None, entry: Entry, per_rank: bool) -> Tensor:
        """Return the tensor to read `entry` into: the live one if it fits, or else a new one.

        `per_rank` says whether the ranks saved different tensors under this key.
        """
        template, like_parameter = self.template, self._is_like_parameter(field, entry)
        dtype, device = self._dtype(entry, like_parameter), self._device(entry, like_parameter)
        current = self.live.get(field)
        # A hook may have moved the live state, so its device stands unless a kernel needs another.
        if fits(current, entry, dtype) and not (self._is_pinned(entry) and self.live[field].device != device):
            return cast(Tensor, current)
        if entry.placements is not None and torch_private.is_dtensor(template):
            if not entry.placements:
                return torch.empty(entry.shape, dtype=dtype, device=device)
            if len(entry.placements) == len(template.placements):
                return self._distributed(entry, dtype).to(device)
        if like_parameter and torch_private.is_sharded_tensor(template):
            return torch_private.sharded_tensor_like(template, dtype)
        if like_parameter:
            return torch.empty_like(template, dtype=dtype, device=device, requires_grad=False)
        distributed = entry.placements or (entry.shape and not self._is_local(entry, per_rank))
        if distributed and torch_private.is_dtensor(template) and not self.fsdp1:
            # This gives a replicated DTensor, as it does in the optimizer's own first step.
            return cast(Tensor, template.detach().new_empty(entry.shape, dtype=dtype, device=device))
        return torch.empty(entry.shape, dtype=dtype, device=device)

    def _dtype(self, entry: Entry, like_parameter: bool) -> torch.dtype:
        """State that was saved in its parameter's dtype takes the dtype of the live parameter.

        Other state, such as float32 master weights, keeps its saved dtype. So do tensors of another shape if
        the optimizer has a load of its own, since they may be the scales of quantized state.
        """
        follows = like_parameter or (entry.shape and not self.overrides_load)
        floats = {entry.dtype, DTYPE_NAMES[self.template.dtype]} <= FLOATS
        if follows and floats and self.weights and entry.dtype == self.weights.dtype:
            return cast(torch.dtype, self.template.dtype)
        return DTYPES[entry.dtype]

    def _device(self, entry: Entry, like_parameter: bool) -> torch.device:
        """State that was on the CPU stays there, unless its parameter was there too and has moved."""
        if entry.device != "cpu" or self._is_pinned(entry):
            return self.device
        offloaded = self.weights is not None and self.weights.device != "cpu"
        moves = like_parameter or (entry.shape and not self.fsdp1)
        if offloaded or not moves:
            return torch.device("cpu")
        return self.template.device if self.fsdp1 else self.device

    def _is_pinned(self, entry: Entry) -> bool:
        """Whether this is a counter that a fused or capturable kernel needs on the parameter's device."""
        return not entry.shape and bool(self.group.get("fused") or self.group.get("capturable"))

    def _distributed(self, entry: Entry, dtype: torch.dtype) -> Tensor:
        """Allocate a DTensor on the parameter's mesh, with the placements that `entry` was saved with."""
        from torch.distributed.tensor import Replicate, Shard, empty

        # Where the parameter is sharded along the same dimension, use its placement, which may be strided.
        placements = [
            own if dim == own_dim else Replicate() if dim < 0 else Shard(dim)
            for dim, own_dim, own in zip(
                entry.placements or (), _sharded_dims(self.template), self.template.placements, strict=True
            )
        ]
        return empty(entry.shape, dtype=dtype, device_mesh=self.template.device_mesh, placements=placements)

    def _is_like_parameter(self, field: Part | None, entry: Entry) -> bool:
        # A step counter is a scalar, but must not copy the dtype or device of a scalar parameter.
        return entry.shape == tuple(self.template.shape) and (bool(entry.shape) or field not in COUNTERS)

    def _is_local(self, entry: Entry, per_rank: bool) -> bool:
        """Whether the optimizer works on a DTensor's local shard, and so keeps plain tensors.

        Checkpoints of the first release, and of other formats, do not record that.
        """
        if not torch_private.is_dtensor(self.template) or entry.placements:
            return False
        return per_rank or entry.placements == () or entry.shape == tuple(self.template.to_local().shape)


def fits(live: object, entry: Entry, dtype: torch.dtype) -> bool:
    return isinstance(live, Tensor) and (tuple(live.shape), live.dtype) == (entry.shape, dtype)


def tensors_in(live: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(live, Tensor):
        yield path, live
    elif is_container(live):
        for part, child in children_of(live, path):
            yield from tensors_in(child, (*path, part))
