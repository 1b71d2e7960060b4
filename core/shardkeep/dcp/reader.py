"""`StorageReader`: DCP plans the load, and our engine reads it."""

import logging
import uuid
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from typing import Any

import msgspec
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from shardkeep.coordinator.group import alone, coordinator_of
from shardkeep.dcp import notes, payloads
from shardkeep.dcp.addressing import Addressed
from shardkeep.engine.device_waits import overwriting
from shardkeep.engine.reading import Fill, Loader
from shardkeep.errors import CheckpointError, CheckpointNotFoundError, CoordinationError, StateMismatchError
from shardkeep.interfaces.format import Reader
from shardkeep.operations.session import Session
from shardkeep.planner.boxes import Box, Shape, whole
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import SUBCLASS, Path, dotted
from shardkeep.planner.layouts import Boxes
from shardkeep.registry.target import Target
from shardkeep.registry.uri import UriLike
from shardkeep.state import values
from shardkeep.state.flattening import flat_leaves
from shardkeep.state.subclasses import Record
from shardkeep.tensors.memory import DTYPES, copy
from shardkeep.tensors.shards import memory_of

_TENSOR_HOOKS = ("resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor")


class NoCheckpointError(CheckpointNotFoundError, FileNotFoundError):
    """Also a `FileNotFoundError`, which is what programs catch around DCP's own `read_metadata`."""


class StorageReader(Addressed, dcp.StorageReader):
    """The `storage_reader` of `dcp.load`, for any store, and any format, which it detects.

    A `checkpoint_id` in the call takes the place of `uri`. `timeout` and `options` are those of
    `shardkeep.load`. Checksums are verified, and no code runs unless the option `allow_pickle` is set.

    It takes the arguments of DCP's `FileSystemReader`. `path` is another name for `uri`, and
    `_extension_registry` has no effect.

    A bad URI or option raises `CheckpointError` here. DCP wraps later errors in its `CheckpointException`.
    """

    def __init__(
        self,
        uri: UriLike | None = None,
        _extension_registry: Any = None,
        *,
        path: UriLike | None = None,
        timeout: float = 600,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(uri, path, timeout, options)
        self.load_id = str(uuid.uuid4())
        self._checkpoint: _Checkpoint | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_checkpoint": None}

    def reset(self, checkpoint_id: UriLike | None = None) -> None:
        if checkpoint_id:
            self.path = checkpoint_id
        self.load_id = str(uuid.uuid4())
        self._close()

    # The parameter must not be named kwargs. DCP looks for that name, and would then respond to an error by
    # asking for rank-local metadata.
    def read_metadata(self, *args: Any, **keywords: Any) -> dcp.Metadata:
        self._close()
        try:
            return self._opened().metadata
        except NoCheckpointError:
            raise
        except CheckpointError as error:
            # The `load` of torch 2.10 drops this error, and says only that the metadata is None.
            logging.getLogger("shardkeep").warning("%s", error)
            raise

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
        # The stack is not told of an exception, because it would convert a planner's to a CheckpointError.
        with closing(checkpoint.stack):
            checkpoint.read(plan.items, planner)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _opened(self) -> "_Checkpoint":
        if self._checkpoint is None:
            about = StorageMeta(checkpoint_id=self._uri, load_id=self.load_id)
            try:
                self._checkpoint = _Checkpoint(self._target(), self._timeout, about)
            except CheckpointNotFoundError as error:
                raise NoCheckpointError(str(error)) from None
        return self._checkpoint

    def _close(self) -> None:
        if self._checkpoint is not None:
            self._checkpoint.stack.close()
        self._checkpoint = None


class _Checkpoint:
    """A checkpoint that this rank has opened by itself, under DCP's flat keys."""

    def __init__(self, target: Target, timeout: float, about: StorageMeta) -> None:
        with ExitStack() as stack:
            operation = stack.enter_context(alone().begin("load", timeout))
            session = self._session = stack.enter_context(Session(target, operation))
            operation.action = f"load {session.label}"
            session.layer.before_read(whole=False)
            self._reader = session.open()
            self._loader = Loader(session.store, session.workers, verify=session.options["verify"])
            self._allow_pickle: bool = session.options["allow_pickle"]
            self._own: dict[str, Reader] = {}
            """The reader of each key that holds this rank's per-rank state."""
            self._subclasses: set[str] = set()
            catalog = self._with_own_entries(self._reader.catalog)
            # DCP has a key for each item of a dict. A dict that was saved as one value is therefore read now,
            # to find its keys.
            whole_values = [] if catalog.flattened else [e for e in catalog.entries if e.kind == "value"]
            encoded = self._encoded(self._reader, whole_values)
            self._leaves = payloads.with_whole_streams(flat_leaves(catalog, encoded, {}, self._allow_pickle))
            self._leaves |= {  # DCP's planner must find these keys, or it might skip them with no word.
                dotted(entry.path[:-1]): (entry.path[:-1], self._outer_entry(entry))
                for entry in catalog.entries
                if entry.path[-1] == SUBCLASS
            }
            details = self._reader.details()
            self.id = details.get("id")
            stock_data = operation.watch(self._reader.attachments).get("stock_planner_data")
            self.metadata = dcp.Metadata(
                _described(catalog, {key: leaf for key, (_, leaf) in self._leaves.items()}),
                planner_data=stock_data or {key: path for key, (path, _) in self._leaves.items()},
                storage_data={},
                storage_meta=replace(about, save_id=self.id),
            )
            notes.restore(self.metadata, details.get("notes") or {}, self._allow_pickle)
            self.stack = stack.pop_all()
        # A finalizer closes the checkpoint, because some callers read only the metadata and never the data.
        weakref.finalize(self, self.stack.close).atexit = False

    def read(self, items: Sequence[dcp.ReadItem], planner: dcp.LoadPlanner) -> None:
        by_reader: dict[Reader, list[dcp.ReadItem]] = {}
        for item in items:
            if item.storage_index.fqn in self._subclasses:
                raise CheckpointError(
                    f"{item.storage_index.fqn} in {self._session.store.uri} is a tensor subclass that holds "
                    "codes and scales, which StorageReader cannot load. Use shardkeep.load."
                )
            by_reader.setdefault(self._own.get(item.storage_index.fqn, self._reader), []).append(item)
        stock = payloads.inherits(planner, dcp.DefaultLoadPlanner, _TENSOR_HOOKS)
        for reader, its in by_reader.items():
            self._read_values(reader, [item for item in its if item.type is LoadItemType.BYTE_IO], planner)
            tensors = [(item, *self._source(item)) for item in its if item.type is LoadItemType.TENSOR]
            (self._read_in_place if stock else self._read_in_turn)(reader, tensors, planner)
        self._session.operation.watch(self._reader.confirm)

    def _with_own_entries(self, catalog: Catalog) -> Catalog:
        """Add the per-rank entries that this rank saved with `use_collectives=False`."""
        if not catalog.flattened or not (own := [e for e in catalog.entries if e.kind == "own"]):
            return catalog
        rank = coordinator_of(None).rank
        if not any(catalog.holds(entry, rank) for entry in own):
            return catalog
        reader = self._session.operation.watch(lambda: self._reader.own(rank))
        ours = {entry.path: entry for entry in reader.catalog.entries}
        self._own = {dotted(path): reader for path in ours}
        return msgspec.structs.replace(catalog, entries=[ours.get(e.path, e) for e in catalog.entries])

    def _outer_entry(self, description: Entry) -> Entry:
        """Return the entry that a tensor subclass would have as a plain tensor, and note its key."""
        [data] = self._encoded(self._reader, [description]).values()
        path = description.path[:-1]
        record = Record.from_value(values.decode(data, path, allow_pickle=self._allow_pickle), path)
        self._subclasses.add(dotted(path))
        return Entry(path, record.dtype, record.shape)

    def _encoded(self, reader: Reader, entries: Sequence[Entry]) -> dict[Path, bytes]:
        found = self._loader.read_values(reader, entries)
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

    def _read_values(self, reader: Reader, items: Sequence[dcp.ReadItem], planner: dcp.LoadPlanner) -> None:
        leaves = [self._leaf(item) for item in items]
        encoded = self._encoded(reader, [leaf for leaf in leaves if isinstance(leaf, Entry)])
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
        self, reader: Reader, tensors: Sequence[tuple[dcp.ReadItem, Entry, Box]], planner: dcp.LoadPlanner
    ) -> None:
        # Fills are keyed by their destination's memory. Of tied tensors the last one wins, as in DCP.
        fills: dict[object, Fill] = {}
        for item, entry, box in tensors:
            if box.numel:
                target = _target(planner, item)
                fills[memory_of(target)] = Fill(entry, box, target)
        with overwriting(self._session.operation, [fill.tensor for fill in fills.values()]):
            self._loader.read(reader, list(fills.values()))

    def _read_in_turn(
        self, reader: Reader, tensors: Sequence[tuple[dcp.ReadItem, Entry, Box]], planner: dcp.LoadPlanner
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
            read = self._loader.read_boxes(reader, [(e, box, e.dtype) for _, e, box in batch])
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


def _described(catalog: Catalog, leaves: Mapping[str, Any]) -> dict[str, Any]:
    """Return DCP's description of each leaf.

    A tensor has the chunks that DCP's planner saved, if the catalog records them, and otherwise one chunk.
    Either works, because the engine finds the stored pieces of whatever box is asked for.
    """

    @cache
    def chunks(index: int, shape: Shape) -> list[dcp.ChunkStorageMetadata]:
        layout = catalog.layouts[index]
        boxes = [whole(shape)]
        if catalog.flattened and isinstance(layout, Boxes):
            boxes = [box for box, _ in layout.boxes]
        return [dcp.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)) for box in boxes]

    return {
        key: dcp.TensorStorageMetadata(
            TensorProperties(DTYPES[leaf.dtype]), torch.Size(leaf.shape), [*chunks(leaf.layout, leaf.shape)]
        )
        if _is_tensor(leaf)
        else dcp.BytesStorageMetadata()
        for key, leaf in leaves.items()
    }
