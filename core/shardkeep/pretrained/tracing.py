"""Runs a library's own conversion code on tensors that have no data, and records the result as views."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from shardkeep.planner.transforms import Views
from shardkeep.planner.views import View, concatenate, stack
from shardkeep.tensors import torch_private
from shardkeep.tensors.memory import DTYPES


class NotARearrangement(Exception):
    """The code computes new values, where a view can only move them."""


class Traced(Tensor):
    """A tensor whose operations are applied to `recorded`."""

    recorded: View

    @staticmethod
    def __new__(cls, view: View) -> "Traced":
        tensor: Traced = torch_private.wrapper_tensor(cls, view.shape, DTYPES[view.dtype])
        tensor.recorded = view
        return tensor

    def __init__(self, view: View) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"a tensor of shape {self.recorded.shape}"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if (operation := _OPERATIONS.get(func.overloadpacket.__name__)) is None:
            if (result := func.decompose(*args, **(kwargs or {}))) is NotImplemented:
                raise NotARearrangement(f"it computes {func.overloadpacket.__name__}")
            return result
        first = [_view_of(item) for item in args[0]] if isinstance(args[0], list) else _view_of(args[0])
        made = operation(first, *args[1:])
        return [Traced(view) for view in made] if isinstance(made, list) else Traced(made)


def traced(views: Views) -> dict[str, Tensor]:
    return {key: Traced(view) for key, view in views.items()}


def recorded(tensors: Mapping[str, Any]) -> Views:
    """Return the views in the results of a conversion, where a tensor may be alone in a list."""
    return {key: _view_of(item[0] if isinstance(item, list) else item) for key, item in tensors.items()}


def _view_of(tensor: object) -> View:
    if not isinstance(tensor, Traced):
        raise NotARearrangement("it makes a tensor of its own")
    return tensor.recorded


def _reshape(view: View, shape: Sequence[int]) -> View:
    return view.reshape(tuple(torch.empty(view.shape, device="meta").view(*[shape]).shape))


def _transpose(view: View, one: int = 0, other: int = -1) -> View:
    order = list(range(len(view.shape)))
    order[one], order[other] = order[other], order[one]
    return view.permute(order)


def _slice(
    view: View, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
) -> View:
    indexes = range(view.shape[dim])[start:stop:step]
    if step != 1:
        return _gather(view, dim, indexes)
    return view.narrow(dim % len(view.shape), indexes.start, indexes.start + len(indexes))


def _select(view: View, dim: int, index: int) -> View:
    return view.select(dim % len(view.shape), range(view.shape[dim])[index])


def _gather(view: View, dim: int, indexes: Sequence[int]) -> View:
    return stack([_select(view, dim, index) for index in indexes], dim % len(view.shape))


def _index(view: View, indexes: Sequence[Tensor | None]) -> View:
    *before, last = indexes
    if last is None or last.ndim != 1 or last.dtype is torch.bool or any(i is not None for i in before):
        raise NotARearrangement("it indexes more than one dimension")
    return _gather(view, len(before), last.tolist())


def _split(view: View, sizes: int | Sequence[int], dim: int = 0) -> list[View]:
    total = view.shape[dim]
    edges = [*range(0, total, sizes), total] if isinstance(sizes, int) else list(accumulate(sizes, initial=0))
    if edges[-1] != total:
        raise ValueError(f"a dimension of size {total} cannot be cut into the sizes {sizes}")
    return [_slice(view, dim, start, stop) for start, stop in pairwise(edges)]


def _like_torch(method: Callable[..., Tensor]) -> Callable[..., View]:
    """Return the operation of a method that only adds or removes dimensions of size 1."""
    return lambda view, *args: view.reshape(
        tuple(method(torch.empty(view.shape, device="meta"), *args).shape)
    )


_OPERATIONS: dict[str, Callable[..., Any]] = {
    # A change of dtype is left to the load, which converts to that of the model.
    **dict.fromkeys(("alias", "clone", "contiguous", "detach", "_to_copy"), lambda view: view),
    **dict.fromkeys(("view", "_unsafe_view"), _reshape),
    **dict.fromkeys(("t", "transpose"), _transpose),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    "permute": lambda view, order: view.permute([dim % len(order) for dim in order]),
    "slice": _slice,
    "select": _select,
    "index": _index,
    "unbind": lambda view, dim=0: [_select(view, dim, index) for index in range(view.shape[dim])],
    "squeeze": _like_torch(Tensor.squeeze),
    "unsqueeze": _like_torch(Tensor.unsqueeze),
    "cat": lambda views, dim=0: concatenate(views, dim % len(views[0].shape)),
    "stack": lambda views, dim=0: stack(views, dim % (len(views[0].shape) + 1)),
    "new_zeros": lambda view, shape: View(view.dtype, tuple(shape), (), ()),
}
