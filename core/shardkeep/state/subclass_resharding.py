"""Cuts and joins the saved shards of a composite tensor, to give the shard that a rank needs now.

Nothing in the `__tensor_flatten__` protocol says how an inner tensor relates to the elements. So the
subclass is asked: it slices a saved shard, and each inner tensor either shrinks in proportion, as codes and
block scales do, or stays whole, as a code book does. If it cannot slice, the live shard is the sample.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import product
from math import gcd, prod
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from shardkeep.planner.boxes import Box, Shape, whole
from shardkeep.planner.layouts import Cut, local_boxes
from shardkeep.state.objects import CannotRebuild
from shardkeep.state.subclasses import Form, Record, mapped, put_together, same_form, take_apart
from shardkeep.tensors.fingerprint import fingerprint
from shardkeep.tensors.shards import Shard

Inner = dict[str, Tensor]
_OTHER_SETTINGS = "the live tensor has other settings, such as another block size"


def reshard(
    record: Record, box: Box, read: Callable[[Shape], Inner], live: Tensor | None
) -> tuple[Form, Inner]:
    """Return the form and the inner tensors, on the CPU, of the shard `box`.

    `read` gives the inner tensors of the saved shard with an index. `live` is the live composite shard, if
    there is one. Raises `CannotRebuild`.
    """
    shards = _saved_shards(record)
    if box in shards:
        return record.form, read(shards[box])
    old, new = record.form.shape, box.sizes
    dims = [dim for dim, size in enumerate(record.shape) if size != old[dim] or size != new[dim]]
    if len(dims) != 1 or not box.numel:
        raise _refusal(record, "the two shardings do not cut one and the same dimension into parts with data")
    [dim] = dims
    parts = [(part, shard, read(shards[shard])) for shard in sorted(shards) if (part := shard.intersect(box))]
    first = parts[0][2]
    sample = _slice(put_together(record.form, first, live), dim, gcd(old[dim], new[dim]))
    model = live if sample is None else sample
    if model is None or model.shape[dim] == old[dim]:
        raise _refusal(record, "it cannot be sliced at the new boundaries")
    model_form, model_inner = take_apart(model, ())
    if sample is None and not same_form(model_form, record.form, _without_counts):
        raise _refusal(record, _OTHER_SETTINGS)
    shapes = {name: tuple(tensor.shape) for name, tensor in model_inner.items()}
    if shapes.keys() != first.keys():
        raise _refusal(record, "its inner tensors are not the saved ones")
    inner = {}
    for name, tensor in first.items():
        if shapes[name] == tensor.shape:
            if len({_digest(held[name]) for _, _, held in parts}) > 1:
                raise _refusal(record, f"its {name} differs between the saved shards, and cannot be joined")
            inner[name] = tensor
            continue
        # A flattened tensor is in row-major order, so only a cut of the first dimension keeps it in one run.
        in_proportion = list(tensor.shape)
        if dim < tensor.ndim and (dim == 0 or tensor.ndim == len(old)):
            in_proportion[dim] = _scaled(record, name, tensor.shape[dim], model.shape[dim], old[dim])
        if tuple(in_proportion) != shapes[name]:
            raise _refusal(record, f"its {name} is not cut in proportion along dimension {dim}")
        pieces = []
        for part, shard, held in parts:
            offset, size = part.offsets[dim] - shard.offsets[dim], part.sizes[dim]
            start, length = (_scaled(record, name, tensor.shape[dim], n, old[dim]) for n in (offset, size))
            pieces.append(held[name].narrow(dim, start, length))
        inner[name] = torch.cat(pieces, dim)
    return _new_form(record, new, dim, inner, sample, live), inner


def _saved_shards(record: Record) -> dict[Box, Shape]:
    """Return the box of each saved shard, with its index in the stacked inner tensors."""
    counts = tuple(count for count, _, _ in record.cuts)
    cuts = tuple(Cut(index, dim, stride) for index, (_, dim, stride) in enumerate(record.cuts))
    shards = {}
    for index in product(*map(range, counts)):
        _, boxes = local_boxes(record.shape, counts, cuts, index)
        if len(boxes) != 1 or boxes[0][0].sizes != record.form.shape:
            raise _refusal(record, "its saved shards are not single blocks of one size")
        shards[boxes[0][0]] = index
    return shards


def _slice(shard: Tensor, dim: int, common: int) -> Tensor | None:
    """Return the subclass's own slice of a shard, with a length that divides `common`, or None."""
    lengths = [
        common // n for n in range(1, common + 1) if common % n == 0 and common // n < shard.shape[dim]
    ]
    for length in lengths[:4]:
        # A subclass raises what it likes for an operator that it lacks, or for a cut through a block.
        with suppress(Exception):
            sliced = torch.ops.aten.slice.Tensor(shard, dim, 0, length)
            if type(sliced) is type(shard) and sliced.shape[dim] == length:
                return sliced
    return None


def _new_form(record: Record, shape: Shape, dim: int, inner: Inner, sample: Tensor | None, live: Any) -> Form:
    """Return the form for the new inner tensors: the live one if it fits, or else the saved one, resized."""
    if live is not None:
        form, live_inner = take_apart(live, ())
        if _shapes(live_inner) == _shapes(inner) and same_form(form, record.form, _without_counts):
            return form
    if sample is None:
        raise _refusal(record, _OTHER_SETTINGS)
    form = _resized(record.form, record.form.shape, shape)
    # The context may depend on the size in other ways. Then the same slice of the new shard would differ.
    built = put_together(form, inner, live)
    with suppress(Exception):
        again = take_apart(torch.ops.aten.slice.Tensor(built, dim, 0, sample.shape[dim]), ())
        expected = take_apart(sample, ())
        if (
            built.shape == shape
            and same_form(again[0], expected[0])
            and _shapes(again[1]) == _shapes(expected[1])
        ):
            return form
    raise _refusal(record, "its settings depend on the size of the shard")


def _resized(form: Form, old: Shape, new: Shape) -> Form:
    def resize(_: Any, item: Any) -> Any:
        is_shape = isinstance(item, tuple | list) and all(type(n) is int for n in item) and tuple(item) == old
        return type(item)(new) if is_shape else item

    inner = tuple((name, below and _resized(below, old, new)) for name, below in form.inner)
    stride = tuple(prod(new[dim + 1 :]) for dim in range(len(new)))
    return replace(form, shape=new, stride=stride, context=mapped(form.context, resize), inner=inner)


def _without_counts(key: Any, item: Any) -> Any:
    """Blank the shapes and counts in a context, which change with the shard. A block size does not."""
    if isinstance(item, tuple | list) and all(type(n) is int or n is None for n in item):
        return None
    return None if type(item) is int and not str(key).endswith("_size") else item


def _scaled(record: Record, name: str, size: int, numerator: int, denominator: int) -> int:
    if size * numerator % denominator:
        raise _refusal(record, f"a new boundary falls inside one element of its {name}")
    return size * numerator // denominator


def _shapes(inner: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in inner.items()}


def _digest(tensor: Tensor) -> bytes:
    return fingerprint([Shard(whole(tuple(tensor.shape)), tensor)])


def _refusal(record: Record, reason: str) -> CannotRebuild:
    count = prod(count for count, _, _ in record.cuts)
    return CannotRebuild(
        f"was saved as {count} shard(s) of a {record.form.name.rpartition('.')[2]}, which cannot be "
        f"resharded this way: {reason}. Load it with the sharding that it was saved with"
    )
