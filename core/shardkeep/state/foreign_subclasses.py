"""Describes a composite tensor that torch pickled, whole or in shards, as the entries that a save would give.

A load then treats it as it treats Shardkeep's own (see `subclasses`), and never decodes its elements.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

from torch import Tensor

from shardkeep.errors import CheckpointError
from shardkeep.planner.boxes import Box, Shape, whole
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import INNER, SUBCLASS, Path, dotted
from shardkeep.state import objects
from shardkeep.state.subclasses import Form, Record, dtype_of, same_form, take_apart
from shardkeep.tensors.memory import DTYPE_NAMES
from shardkeep.tensors.shards import is_composite

Piece = tuple[Box, int, Callable[[Tensor], Tensor]]
"""A box of an entry, the index of the shard that holds it, and a function that finds it in that shard."""
Flattened = dict[Entry, bytes | list[Piece]]


def flatten(entry: Entry, shards: Sequence[tuple[Box, Tensor]]) -> Flattened | None:
    """Return the entries that stand for `entry`, or None if none of its shards is composite."""
    distinct = {id(tensor): tensor for _, tensor in shards}
    if not any(map(is_composite, distinct.values())):
        return None
    sizes, first = shards[0][0].sizes, shards[0][1]
    counts = [size // part for size, part in zip(entry.shape, sizes, strict=True)]
    is_grid = prod(counts) == len(shards) and prod(counts) * prod(sizes) == prod(entry.shape)
    if len(distinct) == 1 and is_grid and all(box.sizes == sizes for box, _ in shards):
        dims = [dim for dim, count in enumerate(counts) if count > 1]
        places = {n: tuple(box.offsets[d] // sizes[d] for d in dims) for n, (box, _) in enumerate(shards)}
        return _stacked(entry.path, entry.shape, first, tuple((counts[d], d, 1) for d in dims), places)
    boxes = tuple((box.offsets, box.sizes) for box, _ in shards)
    record = Record(Form("", entry.shape, (), None, ()), entry.dtype, entry.shape, (), boxes=boxes)
    entries = _described(entry.path, record)
    for index, (box, tensor) in enumerate(shards):
        path = (*entry.path, INNER, str(index))
        if is_composite(tensor):
            entries |= _stacked(path, box.sizes, tensor, (), {index: ()})
        else:
            entries[Entry(path, entry.dtype, box.sizes)] = [(whole(box.sizes), index, lambda shard: shard)]
    return entries


def _described(path: Path, record: Record) -> Flattened:
    at = (*path, SUBCLASS)
    return {Entry(at, kind="value"): objects.encode(record.to_value(), at, allow_pickle=False)}


def _stacked(
    path: Path, shape: Shape, sample: Tensor, cuts: tuple[tuple[int, int, int], ...], places: dict[int, Shape]
) -> Flattened:
    """Return the entries for shards like `sample`. `places` gives each shard's position along the `cuts`."""
    form, inner = take_apart(sample, path)
    entries = _described(path, Record(form, dtype_of(sample), shape, cuts))
    for name, tensor in inner.items():
        stacked = (*(count for count, _, _ in cuts), *tensor.shape)
        sizes = (1,) * len(cuts) + tuple(tensor.shape)
        find = partial(_inner_tensor, path, form, name, sizes)
        entries[Entry((*path, INNER, name), DTYPE_NAMES[tensor.dtype], stacked)] = [
            (Box(place + (0,) * tensor.ndim, sizes), index, find) for index, place in places.items()
        ]
    return entries


def _inner_tensor(path: Path, form: Form, name: str, sizes: Shape, shard: Tensor) -> Tensor:
    if is_composite(shard):
        its_form, inner = take_apart(shard, path)
        if same_form(its_form, form):
            tensor = inner[name].detach()[(None,) * (len(sizes) - inner[name].ndim)]
            if tensor.shape == sizes:
                return tensor
    raise CheckpointError(
        f"The shards of {dotted(path)} are tensor subclasses of one size, but with different settings. "
        "Load the checkpoint with torch, and save it with Shardkeep."
    )
