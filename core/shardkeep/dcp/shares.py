"""Turning the write items of DCP's planner into one catalog for the group and a job for each rank."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace
from torch import Tensor
from torch.distributed.checkpoint import SavePlan, SavePlanner

from shardkeep.dcp import payloads
from shardkeep.engine.items import tensor_item, value_item, view_of
from shardkeep.engine.job import Job
from shardkeep.errors import CheckpointError
from shardkeep.interfaces.format import WriteItem
from shardkeep.planner.boxes import Box, any_overlap, whole
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.dtypes import converted
from shardkeep.planner.entries import Entry
from shardkeep.planner.flat_keys import nested_catalog, recorded_path
from shardkeep.planner.keys import Path, dotted
from shardkeep.planner.layouts import Boxes, Layout, replicated
from shardkeep.tensors.shards import Leaf, Shard, Sharder


class _Listing(Struct, array_like=True):
    """What one rank has to write."""

    entries: dict[str, tuple[Entry, list[Box]]] = field(default_factory=dict)
    """The entry and the boxes for each of DCP's flat keys."""
    paths: dict[str, Path] = field(default_factory=dict)


class Share:
    """One rank's part of a `dcp.save`. The planner is only ever called from the caller's thread."""

    def __init__(self, plan: SavePlan, planner: SavePlanner, rank: int, options: Mapping[str, Any]) -> None:
        self._rank = rank
        self._options = options
        self._listing = _Listing()
        self._data: dict[str, list[Shard] | bytes] = {}
        self._sharder = Sharder({}, "save")
        for item in plan.items:
            key, data = item.index.fqn, planner.resolve_data(item)
            if item.tensor_data is not None and isinstance(data, Tensor):
                chunk = item.tensor_data.chunk
                self._add(
                    key, tuple(item.tensor_data.size), Box(tuple(chunk.offsets), tuple(chunk.sizes)), data
                )
            elif item.tensor_data is None and isinstance(data, io.BytesIO):
                encoded = payloads.from_planner(data.getvalue(), (key,), allow_pickle=options["allow_pickle"])
                self._data[key] = encoded
                self._listing.entries[key] = Entry((key,), kind="value"), [whole(())]
            else:
                raise CheckpointError(
                    f"The planner gave a {type(data).__name__} for {key}, against its plan."
                )
        # Rank 0 also lists the keys that DCP has assigned to other ranks, which preserves the state's order.
        keys = [*plan.planner_data] if rank == 0 and isinstance(plan.planner_data, dict) else []
        self._listing.paths = {
            key: recorded_path(key, plan.planner_data) for key in (*keys, *self._data) if isinstance(key, str)
        }

    def listing(self) -> bytes:
        return msgspec.msgpack.encode(self._listing)

    def job(self, agreed: bytes, overwrite: bool, slab: int) -> Job:
        """This rank's job, given the result of `merge`."""
        catalog = msgspec.msgpack.decode(agreed, type=Catalog)
        items: list[WriteItem] = []
        leaves: dict[Path, Leaf] = {}
        for index, entry in enumerate(catalog.entries):
            data = self._data.get(dotted(entry.path))
            if isinstance(data, bytes) and catalog.writer(entry) == self._rank:
                leaves[entry.path] = Leaf(entry, data)
                items.append(value_item(entry, data, index))
            elif isinstance(data, list):
                mine = [
                    Shard(box, view_of(data, box)) for box, _, _ in catalog.pieces_held(entry, self._rank)
                ]
                # The merged entry has the device of the first rank that listed it, which may not be ours.
                device = self._listing.entries[dotted(entry.path)][0].device
                leaves[entry.path] = Leaf(replace(entry, device=device), tuple(mine))
                items += [tensor_item(entry, shard.box, shard.tensor, index) for shard in mine]
        return Job.of_leaves(self._rank, catalog.world_size, catalog, items, [], leaves, overwrite, slab)

    def _add(self, key: str, shape: tuple[int, ...], box: Box, tensor: Tensor) -> None:
        local = self._sharder.split(tensor, (key,))
        if local is None or local.layout is not None or (box.numel and local.shape != box.sizes):
            raise CheckpointError(
                f"The planner gave a {type(tensor).__name__} of shape {tuple(tensor.shape)} for {key}, "
                f"where its plan has a plain tensor of shape {box.sizes}."
            )
        # The tensor's dtype, not the plan's: a planner may convert what it writes.
        dtype = converted((key,), local.dtype, shape, self._options["dtype"])
        _, boxes = self._listing.entries.setdefault(
            key, (Entry((key,), dtype, shape, device=local.device), [])
        )
        shards = self._data.setdefault(key, [])
        if box.numel and isinstance(shards, list):
            boxes.append(box)
            shards.append(Shard(box, local.shards[0].tensor))


def merge(messages: Sequence[bytes]) -> bytes:
    """Merge all ranks' listings into one catalog. If several list a box, the lowest rank writes it."""
    entries: dict[str, Entry] = {}
    writers: dict[str, dict[Box, int]] = {}
    paths: dict[str, Path] = {}
    for rank, message in enumerate(messages):
        listing = msgspec.msgpack.decode(message, type=_Listing)
        paths |= listing.paths
        for key, (entry, boxes) in listing.entries.items():
            first = entries.setdefault(key, entry)
            if (first.kind, first.dtype, first.shape) != (entry.kind, entry.dtype, entry.shape):
                raise CheckpointError(f"Cannot save {key}: the ranks give it different shapes or dtypes.")
            for box in boxes:
                writers.setdefault(key, {}).setdefault(box, rank)
    layouts: dict[Layout, int] = {replicated(((0, len(messages)),)): 0}
    known: dict[object, int] = {}
    for key, entry in entries.items():
        placed = tuple(sorted(writers.get(key, {}).items()))
        if (entry.shape, placed) not in known:
            known[entry.shape, placed] = layouts.setdefault(_layout(key, entry, placed), len(layouts))
        entries[key] = replace(entry, layout=known[entry.shape, placed])
    catalog = nested_catalog(list(entries.values()), paths)
    return msgspec.msgpack.encode(replace(catalog, layouts=list(layouts), world_size=len(messages)))


def _layout(key: str, entry: Entry, placed: Sequence[tuple[Box, int]]) -> Layout:
    everything, boxes = whole(entry.shape), [box for box, _ in placed]
    inside = all(len(box.sizes) == len(entry.shape) and everything.intersect(box) == box for box in boxes)
    if not inside or any_overlap(boxes) or sum(box.numel for box in boxes) != everything.numel:
        raise CheckpointError(
            f"Cannot save {key}: the planned shards do not cover its shape {entry.shape} exactly once. "
            "Every rank that has a shard must be in the process group."
        )
    if len(placed) > 1:
        return Boxes(tuple((box, ((rank, rank + 1),)) for box, rank in placed))
    rank = placed[0][1] if placed else 0
    return replicated(((rank, rank + 1),))
