"""`StorageReader`: DCP plans the load, and our engine reads it."""

import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from shardkeep.coordinator.group import alone
from shardkeep.dcp import payloads
from shardkeep.dcp.addressing import Addressed
from shardkeep.engine.reading import Fill, Loader
from shardkeep.errors import CoordinationError, StateMismatchError
from shardkeep.operations.session import Session
from shardkeep.planner.boxes import Box, whole
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path
from shardkeep.registry.target import resolve
from shardkeep.registry.uri import UriLike
from shardkeep.state import values
from shardkeep.state.flattening import flat_leaves
from shardkeep.tensors.memory import DTYPES, copy, overwriting
from shardkeep.tensors.shards import memory_of

_TENSOR_HOOKS = ("resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor")


class StorageReader(Addressed, dcp.StorageReader):
    """The `storage_reader` of `dcp.load`, for any store, and any format, which it detects.

    A `checkpoint_id` in the call takes the place of `uri`. `timeout` and `options` are those of
    `shardkeep.load`. Checksums are verified, and no code runs unless the option `allow_pickle` is set.

    A bad URI or option raises `CheckpointError` here. DCP wraps later errors in its `CheckpointException`.
    """

    def __init__(
        self, uri: UriLike | None = None, *, timeout: float = 600, options: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(timeout, options)
        self._checkpoint: _Checkpoint | None = None
        self.reset(uri)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_checkpoint": None}

    def reset(self, checkpoint_id: UriLike | None = None) -> None:
        if checkpoint_id is not None:
            resolve(checkpoint_id, self._options)
            self._uri = checkpoint_id
        self._close()

    # The parameter must not be named kwargs. DCP looks for that name, and would then respond to an error by
    # asking for rank-local metadata.
    def read_metadata(self, *args: Any, **keywords: Any) -> dcp.Metadata:
        self._close()
        return self._opened().metadata

    def set_up_storage_reader(
        self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return replace(plan, storage_data=self._opened().id)

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        if len({plan.storage_data for plan in plans} - {None}) > 1:
            raise CoordinationError(
                f"The ranks found different checkpoints: {self._uri} was replaced meanwhile, or is not "
                "every rank's URI. Nothing was loaded."
            )
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        checkpoint, self._checkpoint = self._opened(), None
        with checkpoint.stack:
            checkpoint.read(plan.items, planner)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _opened(self) -> "_Checkpoint":
        if self._checkpoint is None:
            self._checkpoint = _Checkpoint(self._required_uri(), self._timeout, self._options)
        return self._checkpoint

    def _close(self) -> None:
        if self._checkpoint is not None:
            self._checkpoint.stack.close()
        self._checkpoint = None


class _Checkpoint:
    """A checkpoint that this rank has opened by itself, under DCP's flat keys."""

    def __init__(self, uri: UriLike, timeout: float, options: Mapping[str, Any] | None) -> None:
        with ExitStack() as stack:
            operation = stack.enter_context(alone().begin("load", timeout))
            session = self._session = stack.enter_context(Session(resolve(uri, options), operation))
            operation.action = f"load {session.label}"
            session.layer.before_read(whole=False)
            self._reader = session.open()
            self._loader = Loader(session.store, session.workers, verify=session.options["verify"])
            self._allow_pickle: bool = session.options["allow_pickle"]
            catalog = self._reader.catalog
            # DCP has a key for each item of a dict. A dict that was saved as one value is therefore read now,
            # to find its keys.
            whole_values = [] if catalog.flattened else [e for e in catalog.entries if e.kind == "value"]
            self._leaves = flat_leaves(catalog, self._encoded(whole_values), {}, self._allow_pickle)
            details = self._reader.details()
            self.id = details.get("id")
            self.metadata = dcp.Metadata(
                {key: _described(leaf) for key, (_, leaf) in self._leaves.items()},
                planner_data=self._planner_data(details.get("notes") or {}),
                storage_data={},
                storage_meta=StorageMeta(checkpoint_id=uri, save_id=self.id),
            )
            self.stack = stack.pop_all()
        # A finalizer closes the checkpoint, because some callers read only the metadata and never the data.
        weakref.finalize(self, self.stack.close).atexit = False

    def read(self, items: Sequence[dcp.ReadItem], planner: dcp.LoadPlanner) -> None:
        self._read_values([item for item in items if item.type is LoadItemType.BYTE_IO], planner)
        tensors = [(item, *self._source(item)) for item in items if item.type is LoadItemType.TENSOR]
        stock = all(
            getattr(getattr(planner, name, None), "__func__", None) is getattr(dcp.DefaultLoadPlanner, name)
            for name in _TENSOR_HOOKS
        )
        (self._read_in_place if stock else self._read_in_turn)(tensors, planner)
        self._session.operation.watch(self._reader.confirm)

    def _planner_data(self, notes: Mapping[str, Any]) -> Any:
        if (note := notes.get(payloads.PLANNER_DATA)) is not None:
            return values.decode(note.encode(), ("Metadata.planner_data",), allow_pickle=self._allow_pickle)
        attachments = self._session.operation.watch(self._reader.attachments)
        return attachments.get("stock_planner_data") or {key: path for key, (path, _) in self._leaves.items()}

    def _encoded(self, entries: Sequence[Entry]) -> dict[Path, bytes]:
        found = self._loader.read_values(self._reader, entries)
        return {entry.path: data for entry, data in zip(entries, found, strict=True)}

    def _leaf(self, item: dcp.ReadItem) -> Any:
        key = item.storage_index.fqn
        if key not in self._leaves or _is_tensor(leaf := self._leaves[key][1]) != (
            item.type is LoadItemType.TENSOR
        ):
            raise StateMismatchError(
                f"The planner asks for {key}, unlike anything in {self._session.store.uri}."
            )
        return leaf

    def _read_values(self, items: Sequence[dcp.ReadItem], planner: dcp.LoadPlanner) -> None:
        leaves = [self._leaf(item) for item in items]
        encoded = self._encoded([leaf for leaf in leaves if isinstance(leaf, Entry)])
        for item, leaf in zip(items, leaves, strict=True):
            path = (item.storage_index.fqn,)
            if isinstance(leaf, Entry):
                value = values.decode(
                    encoded[leaf.path], path, allow_pickle=self._allow_pickle, allow_opaque=True
                )
            else:
                value = self._with_tensors(leaf)
            planner.load_bytes(item, payloads.for_planner(value, path, allow_pickle=self._allow_pickle))

    def _with_tensors(self, node: Any) -> Any:
        """Return a leaf such as a tuple with its tensors read, or the same object if it has no tensors."""
        if isinstance(node, Entry):
            return self._loader.read_box(self._reader, node, whole(node.shape), node.dtype)
        if not isinstance(node, dict | list | tuple | deque):
            return node
        old = list(node.values() if isinstance(node, dict) else node)
        new = [self._with_tensors(child) for child in old]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return node
        if isinstance(node, deque):
            return deque(new, node.maxlen)
        return type(node)(zip(node, new, strict=True) if isinstance(node, dict) else new)

    def _source(self, item: dcp.ReadItem) -> tuple[Entry, Box]:
        entry = self._leaf(item)
        origin = item.storage_index.offset or (0,) * len(item.storage_offsets)
        offsets = tuple(a + b for a, b in zip(origin, item.storage_offsets, strict=True))
        return entry, Box(offsets, tuple(item.lengths))

    def _read_in_place(
        self, tensors: Sequence[tuple[dcp.ReadItem, Entry, Box]], planner: dcp.LoadPlanner
    ) -> None:
        # Fills are keyed by their destination's memory. Of tied tensors the last one wins, as in DCP.
        fills: dict[object, Fill] = {}
        for item, entry, box in tensors:
            if box.numel:
                target = _target(planner, item)
                fills[memory_of(target)] = Fill(entry, box, target)
        with overwriting([fill.tensor for fill in fills.values()]):
            self._loader.read(self._reader, list(fills.values()))

    def _read_in_turn(
        self, tensors: Sequence[tuple[dcp.ReadItem, Entry, Box]], planner: dcp.LoadPlanner
    ) -> None:
        """Read the items one at a time, because a custom planner may give the same buffer to all of them."""
        workers = self._session.workers
        waiting = deque(tensors)
        while waiting:
            batch: list[tuple[dcp.ReadItem, Entry, Box]] = []
            room = workers.slab * workers.threads
            while waiting and (not batch or _nbytes(*waiting[0][1:]) <= room):
                batch.append(waiting.popleft())
                room -= _nbytes(*batch[-1][1:])
            read = self._loader.read_boxes(self._reader, [(e, box, e.dtype) for _, e, box in batch])
            for (item, _, _), tensor in zip(batch, read, strict=True):
                copy(target := _target(planner, item), tensor)
                planner.commit_tensor(item, target)


def _nbytes(entry: Entry, box: Box) -> int:
    return box.numel * ITEMSIZE[entry.dtype]


def _target(planner: dcp.LoadPlanner, item: dcp.ReadItem) -> Tensor:
    target = planner.resolve_tensor(item).detach()
    if target.shape != item.lengths:
        raise StateMismatchError(
            f"The planner gave a tensor of shape {tuple(target.shape)} for {tuple(item.lengths)} of "
            f"{item.storage_index.fqn}."
        )
    return target


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Entry) and leaf.kind == "tensor"


def _described(leaf: Any) -> dcp.TensorStorageMetadata | dcp.BytesStorageMetadata:
    if not _is_tensor(leaf):
        return dcp.BytesStorageMetadata()
    # One chunk for the whole tensor: the engine finds the stored pieces of whatever box is asked for.
    size = torch.Size(leaf.shape)
    chunk = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return dcp.TensorStorageMetadata(TensorProperties(DTYPES[leaf.dtype]), size, [chunk])
