"""Making write items from tensors and encoded values."""

from collections.abc import Callable, Sequence

from torch import Tensor

from shardkeep.interfaces.format import WriteItem
from shardkeep.planner.boxes import Box, whole
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.planner.entries import Entry
from shardkeep.tensors.shards import Shard


def view_of(shards: Sequence[Shard], box: Box) -> Tensor:
    """Return a view of `box`, which must lie within one of the shards."""
    for shard in shards:
        if shard.box == box:
            return shard.tensor
        if shard.box.intersect(box) == box:
            return shard.tensor.detach()[box.within(shard.box)]
    raise AssertionError(f"{box} is not among this rank's shards")


def value_item(entry: Entry, data: bytes, index: int) -> WriteItem:
    return WriteItem(entry, whole((len(data),)), len(data), data, index)


def tensor_item(entry: Entry, box: Box, data: Tensor | Callable[[Box], Tensor], index: int) -> WriteItem:
    return WriteItem(entry, box, box.numel * ITEMSIZE[entry.dtype], data, index)
