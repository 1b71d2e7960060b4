"""Chooses the class, dtype and device of the tensors that saved optimizer state is read into."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from shardkeep.planner.dtypes import COUNTERS, FLOATS
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Part, Path
from shardkeep.state.tree import children_of, is_container
from shardkeep.tensors import torch_private
from shardkeep.tensors.memory import DTYPE_NAMES, DTYPES

_ELEMENTWISE = frozenset({"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "sum"})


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
    saved_dtype: str | None
    """The dtype of the parameter's saved weights, or None if the checkpoint does not have them."""
    fsdp1: bool

    def has_wrong_shape(self, field: Part | None, entry: Entry, per_rank: bool) -> bool:
        """Whether an elementwise field, such as "exp_avg", was saved for a parameter of another shape.

        This is checked only if the weights were not saved, since they would report the mismatch themselves.
        """
        odd = not self._is_like_parameter(field, entry) and not self._is_local(entry, per_rank)
        return odd and field in _ELEMENTWISE and self.saved_dtype is None

    def allocate(self, field: Part | None, entry: Entry, per_rank: bool) -> Tensor:
        """Return the tensor to read `entry` into: the live one if it fits, or else a new one.

        `per_rank` says whether the ranks saved different tensors under this key.
        """
        template, like_parameter = self.template, self._is_like_parameter(field, entry)
        dtype = DTYPES[entry.dtype]
        # State saved in its parameter's dtype takes the live parameter's dtype. Other state, such as float32
        # master weights, keeps its saved dtype.
        if (
            like_parameter
            and entry.dtype == self.saved_dtype
            and {entry.dtype, DTYPE_NAMES[template.dtype]} <= FLOATS
        ):
            dtype = template.dtype
        # Fused and capturable kernels need the step count on the parameter's device.
        pinned = not entry.shape and (self.group.get("fused") or self.group.get("capturable"))
        current = self.live.get(field)
        if fits(current, entry, dtype) and not (pinned and self.live[field].device != self.device):
            return cast(Tensor, current)
        if like_parameter and torch_private.is_sharded_tensor(template):
            return torch_private.sharded_tensor_like(template, dtype)
        if like_parameter:
            return torch.empty_like(template, dtype=dtype, requires_grad=False)
        if entry.shape and not self.fsdp1:
            if self._is_local(entry, per_rank):
                return torch.empty(entry.shape, dtype=dtype, device=self.device)
            # On a DTensor this gives a replicated one, as it does in the optimizer's own first step.
            return cast(Tensor, template.detach().new_empty(entry.shape, dtype=dtype))
        on_device = entry.device != "cpu" or pinned
        return torch.empty(entry.shape, dtype=dtype, device=self.device if on_device else "cpu")

    def _is_like_parameter(self, field: Part | None, entry: Entry) -> bool:
        # A step counter is a scalar, but must not copy the dtype or device of a scalar parameter.
        return entry.shape == tuple(self.template.shape) and (bool(entry.shape) or field not in COUNTERS)

    def _is_local(self, entry: Entry, per_rank: bool) -> bool:
        """Whether the optimizer works on a DTensor's local shard, and so keeps plain tensors."""
        return torch_private.is_dtensor(self.template) and (
            per_rank or entry.shape == tuple(self.template.to_local().shape)
        )


def fits(live: object, entry: Entry, dtype: torch.dtype) -> bool:
    return isinstance(live, Tensor) and (tuple(live.shape), live.dtype) == (entry.shape, dtype)


def tensors_in(live: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(live, Tensor):
        yield path, live
    elif is_container(live):
        for part, child in children_of(live, path):
            yield from tensors_in(child, (*path, part))


def undo_conversions(loaded: dict[Any, Any], exact: dict[Any, Any]) -> None:
    """Put back into `loaded` the values of `exact` that `Optimizer.load_state_dict` converted.

    That method casts state to the parameter's dtype, and garbles strings.
    """
    for field, value in exact.items():
        if field in loaded and _differs_in_kind(loaded[field], value):
            loaded[field] = value


def _differs_in_kind(loaded: Any, exact: Any) -> bool:
    if isinstance(exact, Tensor):
        return isinstance(loaded, Tensor) and (loaded.dtype, loaded.device) != (exact.dtype, exact.device)
    if isinstance(exact, dict):
        return type(loaded) is not type(exact) or any(
            _differs_in_kind(loaded.get(k), v) for k, v in exact.items()
        )
    if isinstance(exact, list | tuple) and isinstance(loaded, list | tuple):
        return any(map(_differs_in_kind, loaded, exact))
    return isinstance(exact, str) and loaded != exact
