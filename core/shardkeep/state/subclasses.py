"""Takes a composite tensor apart, and puts it together again, through torch's `__tensor_flatten__` protocol.

A *composite* tensor is a subclass that keeps its elements in another form, such as codes and scales. It is
saved as its inner tensors, and a `Record` of the rest. Inside a DTensor, each shard is taken apart, and the
shards' inner tensors are saved stacked along new leading dimensions.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import msgspec
import torch
from msgspec import Struct
from torch import Tensor

from shardkeep.errors import CorruptCheckpointError
from shardkeep.planner.boxes import Shape
from shardkeep.planner.keys import Path, dotted
from shardkeep.state import objects, torch_composites
from shardkeep.tensors import torch_private
from shardkeep.tensors.memory import DTYPE_NAMES, DTYPES
from shardkeep.tensors.shards import local_of, sharding_of


class Form(Struct, array_like=True):
    """All that `__tensor_unflatten__` needs except the data."""

    name: str
    shape: Shape
    stride: Shape
    context: Any
    """The context from `__tensor_flatten__`, in plain form and without device indexes."""
    inner: "tuple[tuple[str, Form | None], ...]"
    """The names of the inner tensors, each with its own form if it is a subclass too."""


class Record(Struct, array_like=True):
    """The saved description of a composite tensor."""

    form: Form
    """The form of one shard, or of the whole tensor if it was not sharded."""
    dtype: str
    shape: Shape
    cuts: tuple[tuple[int, int, int], ...]
    """For each leading dimension of the stacked inner tensors: its size, and the dimension and stride cut."""
    placements: tuple[int, ...] | None = None
    converted: bool = False
    """These two fields are those of `Entry`."""
    boxes: tuple[tuple[Shape, Shape], ...] = ()
    """The offsets and sizes of the shards, if they could not be stacked. Each is then a tensor of its own."""

    def to_value(self) -> tuple[Any, ...]:
        """Return the record as tuples, which stay one entry in every format."""
        return (_form_value(self.form), *msgspec.structs.astuple(self)[1:])

    @staticmethod
    def from_value(value: Any, path: Path) -> "Record":
        try:
            record = msgspec.convert(value, Record)
            if record.dtype not in DTYPES or len(record.form.shape) != len(record.shape):
                raise ValueError("its dtype or shape is impossible")
            dims = [
                *(dim for _, dim, _ in record.cuts),
                *(dim for dim in record.placements or () if dim != -1),
            ]
            if any(min(cut[::2]) < 1 for cut in record.cuts) or not set(dims) <= set(
                range(len(record.shape))
            ):
                raise ValueError("its sharding is impossible")
        except (msgspec.ValidationError, ValueError) as error:
            raise CorruptCheckpointError(
                f"The description of {dotted(path)} is malformed ({error})."
            ) from None
        return record


def _form_value(form: Form) -> tuple[Any, ...]:
    inner = tuple((name, below and _form_value(below)) for name, below in form.inner)
    return form.name, form.shape, form.stride, form.context, inner


def describe(tensor: Tensor, path: Path) -> tuple[Record, dict[str, Tensor]]:
    """Return the record of a composite tensor or a DTensor of one, and this rank's inner tensors."""
    form, inner = take_apart(local_of(tensor), path)
    return Record(form, dtype_of(tensor), tuple(tensor.shape), cuts_of(tensor)), inner


def dtype_of(composite: Tensor) -> str:
    """Return the dtype that the elements have once they are decoded."""
    return "float32" if composite.is_quantized else DTYPE_NAMES[composite.dtype]


def cuts_of(tensor: Tensor) -> tuple[tuple[int, int, int], ...]:
    mesh_shape, cuts, _ = sharding_of(tensor)
    return tuple((mesh_shape[cut.mesh_dim], cut.tensor_dim, cut.stride) for cut in cuts)


def take_apart(tensor: Any, path: Path) -> tuple[Form, dict[str, Tensor]]:
    """Return a subclass's form, and its innermost tensors by their dotted attribute names."""
    if not _is_subclass(tensor):
        kind, settings, parts = torch_composites.flatten(tensor)
        stride = tuple(tensor.stride()) if tensor.is_quantized else ()
        return Form(kind, tuple(tensor.shape), stride, settings, tuple((name, None) for name in parts)), parts
    names, context = tensor.__tensor_flatten__()
    forms: dict[str, Form | None] = {}
    inner: dict[str, Tensor] = {}
    for name in names:
        if _is_subclass(part := getattr(tensor, name)):
            forms[name], below = take_apart(part, path)
            inner |= {f"{name}.{key}": item for key, item in below.items()}
        else:
            forms[name], inner[name] = None, part
    # The index of a device differs between ranks, and would make the record per-rank state.
    context = mapped(
        objects.to_plain(context, path),
        lambda _, item: torch.device(item.type) if type(item) is torch.device else item,
    )
    name = objects.type_name(type(tensor))
    return Form(name, tuple(tensor.shape), tuple(tensor.stride()), context, tuple(forms.items())), inner


def _is_subclass(tensor: Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__") and not torch_private.is_dtensor(tensor)


def put_together(form: Form, inner: Mapping[str, Tensor], live: Any, prefix: str = "") -> Tensor:
    """Build the subclass around `inner`. Its class is that of `live`, or one of torch's safe globals.

    Raises `objects.CannotRebuild`.
    """
    names, context = live.__tensor_flatten__() if _is_subclass(live) else ((), None)
    parts = {
        name: inner[prefix + name]
        if below is None
        else put_together(below, inner, getattr(live, name) if name in names else None, f"{prefix}{name}.")
        for name, below in form.inner
    }
    if form.name == torch_composites.QUANTIZED or form.name in torch_composites.SPARSE:
        unflatten = partial(torch_composites.unflatten, form.name)
    else:
        unflatten = objects.Reviver(live).find_class("tensor", form.name).__tensor_unflatten__
    device = next(iter(parts.values())).device
    saved = mapped(form.context, lambda _, item: device if type(item) is torch.device else item)
    saved = objects.Reviver(context).revive(saved)
    try:
        built: Tensor = unflatten(parts, saved, torch.Size(form.shape), form.stride)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        raise objects.CannotRebuild(f"holds a {form.name} that cannot be built ({reason})") from error
    return built


def mapped(context: Any, change: Callable[[Any, Any], Any], key: Any = None) -> Any:
    """Return a copy of a plain context, with `change(nearest dict key, item)` applied from the inside out."""
    if type(context) is dict:
        context = {name: mapped(item, change, name) for name, item in context.items()}
    elif type(context) in (list, tuple):
        context = type(context)(mapped(item, change, key) for item in context)
    return change(key, context)


def same_form(first: Form, second: Form, change: Callable[[Any, Any], Any] = lambda _, item: item) -> bool:
    """Whether two forms have the same classes, inner names and contexts, whatever their devices.

    `change` is applied to both contexts first, as in `mapped`.
    """

    def essence(form: Form | None) -> Any:
        if form is None:
            return None
        context = mapped(
            form.context, lambda key, item: None if type(item) is torch.device else change(key, item)
        )
        return form.name, context, [(name, essence(below)) for name, below in form.inner]

    one, other = (objects.encode(essence(form), (), allow_pickle=True) for form in (first, second))
    return one == other
