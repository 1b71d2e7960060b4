"""Turning the write items of DCP's planner into one catalog for the group and a job for each rank."""

import io
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace
from torch import Tensor
from torch.distributed import checkpoint as dcp

from shardkeep.coordinator.operation import Operation
from shardkeep.dcp import payloads
from shardkeep.engine.device_waits import await_devices
from shardkeep.engine.items import tensor_item, value_item, view_of
from shardkeep.engine.job import Job
from shardkeep.errors import CheckpointError
from shardkeep.interfaces.format import OwnState, WriteItem
from shardkeep.planner import ranks
from shardkeep.planner.boxes import Box, any_overlap, whole
from shardkeep.planner.casting import casts
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.planner.entries import Entry
from shardkeep.planner.flat_keys import nested_catalog, recorded_path
from shardkeep.planner.keys import Path, dotted
from shardkeep.planner.layouts import Boxes, Layout, replicated
from shardkeep.tensors.fingerprint import fingerprints
from shardkeep.tensors.shards import Leaf, Shard, Sharder

_SAVE_HOOKS = ("resolve_data", "lookup_object", "transform_object")


class _Listing(Struct, array_like=True):
    """What one rank has to write."""

    entries: dict[str, tuple[Entry, list[Box]]] = field(default_factory=dict)
    """The entry and the boxes for each of DCP's flat keys."""
    paths: dict[str, Path] = field(default_factory=dict)
    checksums: dict[str, list[bytes]] = field(default_factory=dict)
    """The checksum of each box, if the ranks' copies are to be compared."""


class Share:
    """One rank's part of a `dcp.save`. The planner is only ever called from the caller's thread.

    With `compare`, a key whose content differs between ranks is saved as per-rank state.
    """

    def __init__(
        self,
        plan: dcp.SavePlan,
        planner: dcp.SavePlanner,
        operation: Operation,
        options: Mapping[str, Any],
        *,
        compare: bool,
    ) -> None:
        self._rank = rank = operation.rank
        self._options = options
        self._listing = _Listing()
        self._data: dict[str, list[Shard] | bytes] = {}
        self._sharder = Sharder({}, "save")
        resolved = _resolved(plan.items, planner)
        await_devices(operation, (data for data in resolved if isinstance(data, Tensor)))
        for item, data in zip(plan.items, resolved, strict=True):
            key = item.index.fqn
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
        for key, held in self._data.items() if compare else ():
            parts: list[Any] = [held] if isinstance(held, bytes) else [[shard] for shard in held]
            self._listing.checksums[key] = fingerprints(parts)

    def size(self, item: dcp.WriteItem) -> int:
        """The number of bytes that are stored for one of the plan's items."""
        key = item.index.fqn
        if item.tensor_data is None:
            return len(self._data[key])
        return item.tensor_data.chunk.sizes.numel() * ITEMSIZE[self._listing.entries[key][0].dtype]

    def listing(self) -> bytes:
        return msgspec.msgpack.encode(self._listing)

    def job(self, agreed: bytes, overwrite: bool, slab: int) -> Job:
        """This rank's job, given the result of `merge`."""
        catalog = msgspec.msgpack.decode(agreed, type=Catalog)
        items: list[WriteItem] = []
        leaves: dict[Path, Leaf] = {}
        own_entries: list[Entry] = []
        own_items: list[WriteItem] = []
        for index, entry in enumerate(catalog.entries):
            data = self._data.get(dotted(entry.path))
            if data is not None and entry.kind == "own":
                own_entries.append(
                    ours := replace(self._listing.entries[dotted(entry.path)][0], path=entry.path)
                )
                if isinstance(data, bytes):
                    own_items.append(value_item(ours, data, index))
                else:
                    own_items += [tensor_item(ours, shard.box, shard.tensor, index) for shard in data]
                leaves[entry.path] = Leaf(ours, data if isinstance(data, bytes) else tuple(data))
            elif isinstance(data, bytes) and catalog.writer(entry) == self._rank:
                leaves[entry.path] = Leaf(entry, data)
                items.append(value_item(entry, data, index))
            elif isinstance(data, list):
                mine = [
                    Shard(box, view_of(data, box)) for box, _, _ in catalog.pieces_held(entry, self._rank)
                ]
                leaves[entry.path] = Leaf(entry, tuple(mine))
                items += [tensor_item(entry, shard.box, shard.tensor, index) for shard in mine]
        own = [OwnState(self._rank, Catalog(own_entries), own_items)] if own_entries else []
        return Job.of_leaves(self._rank, catalog.world_size, catalog, items, own, leaves, overwrite, slab)

    def _add(self, key: str, shape: tuple[int, ...], box: Box, tensor: Tensor) -> None:
        local = self._sharder.split(tensor, (key,))
        if local is None or local.layout is not None or (box.numel and local.shape != box.sizes):
            raise CheckpointError(
                f"The planner gave a {type(tensor).__name__} of shape {tuple(tensor.shape)} for {key}, "
                f"where its plan has a plain tensor of shape {box.sizes}."
            )
        # The tensor's dtype, not the plan's: a planner may convert what it writes.
        dtype = casts([Entry((key,), local.dtype, shape)], self._options).get((key,), local.dtype)
        _, boxes = self._listing.entries.setdefault(
            key, (Entry((key,), dtype, shape, device=local.device), [])
        )
        shards = self._data.setdefault(key, [])
        if box.numel and isinstance(shards, list):
            boxes.append(box)
            shards.append(Shard(box, local.shards[0].tensor))


def _resolved(items: Sequence[dcp.WriteItem], planner: dcp.SavePlanner) -> list[Tensor | io.BytesIO]:
    """Return the data of all items. The catalog needs every tensor's dtype before anything is written."""

    def resolve(item: dcp.WriteItem) -> Tensor | io.BytesIO:
        data = planner.resolve_data(item)
        return io.BytesIO(data.getvalue()) if isinstance(data, io.BytesIO) else data

    found = [resolve(item) for item in items]
    if payloads.inherits(planner, dcp.DefaultSavePlanner, _SAVE_HOOKS):
        return found
    # A custom planner may pass several tensors through one buffer, because DCP's own writer takes one at a
    # time. Tensors that start at the same address are therefore resolved again, and each is copied at once.
    addresses = [data.data_ptr() if type(data) is Tensor else 0 for data in found]
    uses = Counter(addresses)
    for index, address in enumerate(addresses):
        if address and uses[address] > 1 and isinstance(again := resolve(items[index]), Tensor):
            found[index] = again.detach().to("cpu", copy=True)
    return found


def merge(messages: Sequence[bytes]) -> bytes:
    """Merge all ranks' listings into one catalog. If several list a box, the lowest rank writes it."""
    entries: dict[str, Entry] = {}
    writers: dict[str, dict[Box, int]] = {}
    paths: dict[str, Path] = {}
    listings = [msgspec.msgpack.decode(message, type=_Listing) for message in messages]
    differing = _differing(listings)
    for rank, listing in enumerate(listings):
        paths |= listing.paths
        for key, (entry, boxes) in listing.entries.items():
            if key in differing:
                continue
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
    holders: dict[ranks.Runs, int] = {}
    for key, runs in differing.items():
        entries[key] = Entry((key,), kind="own", holders=holders.setdefault(runs, len(holders)))
    catalog = nested_catalog(list(entries.values()), paths)
    return msgspec.msgpack.encode(
        replace(catalog, layouts=list(layouts), rank_sets=list(holders), world_size=len(messages))
    )


def _differing(listings: Sequence[_Listing]) -> dict[str, ranks.Runs]:
    """Return each compared key whose content differs between ranks, with the ranks that have that key."""
    seen: dict[object, object] = {}
    keys: dict[str, None] = {}
    for listing in listings:
        for key, checksums in listing.checksums.items():
            entry, boxes = listing.entries[key]
            facts: dict[object, object] = {key: (entry.kind, entry.dtype, entry.shape)}
            facts |= {(key, box): checksum for box, checksum in zip(boxes, checksums, strict=True)}
            if any(seen.setdefault(subject, fact) != fact for subject, fact in facts.items()):
                keys[key] = None
    found = {}
    for key in keys:
        held = {rank: listing.entries[key] for rank, listing in enumerate(listings) if key in listing.entries}
        if any(whole(entry.shape).numel and boxes != [whole(entry.shape)] for entry, boxes in held.values()):
            raise CheckpointError(
                f"Cannot save {key}: the ranks hold shards of different tensors under that key. Give each "
                "tensor its own key."
            )
        found[key] = ranks.pack(held)
    return found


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
