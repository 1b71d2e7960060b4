"""Writing a folder that stock `dcp.load` reads: each rank's shards, the values, and then `.metadata`."""

import pickle
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
import torch
from torch.distributed.checkpoint import metadata as stock

from shardkeep.backend import (
    BackendError,
    Box,
    Buffer,
    Entry,
    FormatContext,
    KeyPath,
    RawChunk,
    SaveJob,
    WriteItem,
    Writer,
    commit_by_put,
    dcp_storage_info,
    decode_value,
    dotted,
    to_dcp_keys,
)
from shardkeep_backends.formats.common import first_missing, target_object_size
from shardkeep_backends.formats.dcp import extended_index, folder, metadata
from shardkeep_backends.formats.dcp.data_files import Blob, DataFile
from shardkeep_backends.formats.dcp.metadata import ArchiveRange
from shardkeep_backends.formats.torch_save.streaming import pickle_tree, stream_tree
from shardkeep_backends.limits import MAX_METADATA, require_readable

_DCP_VERSION = "1.0.0"

ArchiveRanges = dict[str, list[tuple[Box, ArchiveRange]]]

_decode_receipt = msgspec.msgpack.Decoder(list[DataFile]).decode


def describe(state: object) -> Mapping[str, Any]:
    """Return each optimizer's parameter groups, which DCP's keys depend on and a catalog does not record."""

    def find(node: object, path: KeyPath) -> Iterator[tuple[str, Any]]:
        if isinstance(node, torch.optim.Optimizer):
            groups = getattr(node, "param_groups", ())
            yield dotted(path), [(len(group["params"]), group.get("param_names")) for group in groups]
        elif isinstance(node, Mapping | list):
            for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
                yield from find(child, (*path, str(key)))

    return {"optimizer_groups": dict(find(state, ()))}


class DcpWriter(Writer):
    might_be_committed = False

    def __init__(self, context: FormatContext, job: SaveJob) -> None:
        self._context = context
        self._store = context.store
        self._job = job
        self._allow_pickle = context.options["allow_pickle"]
        self._id = ""
        self._files: list[DataFile] = []
        self._replaced: list[str] = []
        self._leaves: dict[str, tuple[KeyPath, Any]] = {}
        """On rank 0: the path and leaf under each of DCP's flat keys."""

    def prepare(self) -> bytes:
        return secrets.token_hex(16).encode()

    def write(self, ticket: bytes) -> bytes:
        self._id = ticket.decode()
        job = self._job
        values, blobs = self._flattened_values() if job.catalog.flattened else self._whole_values()
        shards = [item for item in job.items if item.entry.kind == "tensor"]
        tasks = []
        for number, items in enumerate(_split(shards, self._context.workers.threads)):
            small = (values, blobs) if number == 0 else ([], [])
            if items or any(small):
                self._files.append(file := DataFile(folder.data_key(self._id, job.rank, number)))
                tasks.append(partial(self._store.put, file.key, file.content(job, items, *small)))
        self._context.workers.run(tasks)
        return msgspec.msgpack.encode(self._files)

    def _flattened_values(self) -> tuple[list[tuple[int, bytes]], list[Blob]]:
        """Return this rank's encoded values and their archives, for a catalog that DCP has flattened."""
        job = self._job
        if job.rank == 0:
            self._leaves = to_dcp_keys(job.catalog, {})
        values = [
            (item.index, b"".join(map(bytes, job.stream([item]))))
            for item in job.items
            if item.entry.kind == "value"
        ]
        blobs: dict[bytes, Blob] = {}
        for index, data in values:
            path = job.catalog.entries[index].path
            blobs.setdefault(data, ([], partial(self._archive_of_encoded, data, path)))[0].append(
                dotted(path)
            )
        return values, list(blobs.values())

    def _whole_values(self) -> tuple[list[tuple[int, bytes]], list[Blob]]:
        """Return all encoded values and their archives on rank 0, and nothing on other ranks.

        DCP's leaves do not line up with the catalog's entries, so one rank must flatten all the values.
        """
        job = self._job
        if job.rank != 0:
            return [], []
        entries = job.catalog.entries
        values = [(index, job.fetch_value(e)) for index, e in enumerate(entries) if e.kind == "value"]
        encoded = {entries[index].path: data for index, data in values}
        groups = job.attachments.get("optimizer_groups")
        self._leaves = to_dcp_keys(job.catalog, encoded, groups, allow_pickle=self._allow_pickle)
        blobs: dict[bytes | str, Blob] = {}
        for key, (_, leaf) in self._leaves.items():
            if not isinstance(leaf, Entry):
                pickled, tensors = pickle_tree(leaf)
                archive = partial(stream_tree, leaf, job, self._context.workers.slab)
                blobs.setdefault(key if tensors else pickled, ([], archive))[0].append(key)
        return values, list(blobs.values())

    def _archive_of_encoded(self, data: bytes, path: KeyPath) -> Iterable[Buffer]:
        value, opaque = decode_value(data, path, allow_pickle=self._allow_pickle)
        return [value] if opaque else stream_tree(value, self._job, self._context.workers.slab)

    def commit(self, receipts: Sequence[bytes]) -> None:
        store, job = self._store, self._job
        files = [file for receipt in receipts for file in _decode_receipt(receipt)]
        if problem := self._missing_file(files):
            raise BackendError(problem)
        data = pickle.dumps(self._metadata(files), protocol=4)
        require_readable(len(data), MAX_METADATA, store.where(metadata.KEY))
        if "planner_data" in job.attachments or max(map(len, self._leaves), default=0) > 1000:
            # A custom planner's data or a very long key could make a load refuse the index, so parse it now.
            metadata.parse(data, store.where(metadata.KEY), allow_pickle=self._allow_pickle)
        if job.overwrite and (old := folder.committed(self._context)):
            self._replaced = old[1]
        commit_by_put(self, store, metadata.KEY, data, overwrite=job.overwrite, is_ours=self._is_committed)
        # A file may have been deleted between the first check and the put. Raising keeps the old save's files
        # from being deleted. The commit is checked last, because a later overwrite also deletes the files.
        if (problem := self._missing_file(files)) and self._is_committed():
            raise BackendError(problem)

    def remove_replaced(self) -> None:
        self._store.delete(self._replaced)
        if self._has_other_saves():
            self._remove_other_saves()
        if self._has_other_saves():
            # A concurrent overwrite may replace this save without ever reading its index. So this save writes
            # an empty data file as a marker that it has committed, and then reads the index again. Either the
            # other job finds the marker and deletes this save, or this save finds the other job's index and
            # deletes itself.
            self._store.put(folder.data_key(self._id, self._job.world_size, 0), [], size=0)
            self._remove_other_saves()

    def discard(self) -> None:
        self._store.delete([file.key for file in self._files])

    def _is_committed(self) -> bool:
        return (winner := folder.committed(self._context)) is not None and winner[0] == self._id

    def _has_other_saves(self) -> bool:
        """Return whether the folder has data files or temporary files of another save."""
        keys = (info.key for info in self._store.list(recursive=False))
        return any(key.endswith((".distcp", ".tmp")) and self._id not in key for key in keys)

    def _remove_other_saves(self) -> None:
        """Delete the saves that were abandoned long ago, or that committed and have been replaced."""
        cutoff = time.time() - self._context.options["stale_after"]
        found = folder.stored_objects(self._context)
        current = {key.split(".")[-2] for key in found.data}
        for save in found.leftovers:
            marked = {i.key.split(".")[-2] for i in save if i.key.endswith(".distcp") and not i.size}
            if marked - current or max(info.modified for info in save) < cutoff:
                self._store.delete([info.key for info in save])

    def _missing_file(self, files: Sequence[DataFile]) -> str | None:
        """Return an error message for the first of `files` that a shared store lacks, or None."""
        store, sizes = self._store, {file.key: file.size for file in files}
        if not store.shared or not (key := first_missing(store, store.list(recursive=False), sizes)):
            return None
        return (
            f"The rank that commits cannot see {store.where(key)}, which this save wrote. "
            "Either it was deleted during the save, or the ranks do not reach the same storage there."
        )

    def _metadata(self, files: Sequence[DataFile]) -> stock.Metadata:
        job = self._job
        chunks: list[list[RawChunk]] = [[] for _ in job.catalog.entries]
        shards: dict[KeyPath, list[tuple[Box, ArchiveRange]]] = {}
        extents: ArchiveRanges = {}
        for file in files:
            for index, chunk, extent in file.shards:
                chunks[index].append(chunk)
                shards.setdefault(job.catalog.entries[index].path, []).append((chunk.box, extent))
            for index, chunk in file.values:
                chunks[index].append(chunk)
            extents |= {key: [(Box.whole(()), extent)] for keys, extent in file.blobs for key in keys}
        entries = []
        for key, (_, leaf) in self._leaves.items():
            if key in extents:
                entries.append(Entry((key,), kind="value"))
            else:
                entries.append(Entry((key,), leaf.dtype, leaf.shape))
                extents[key] = shards.get(leaf.path, [])
        result = _stock_metadata(entries, extents)
        paths = {key: path for key, (path, _) in self._leaves.items()}
        result.planner_data = job.attachments.get("planner_data", paths)
        result.storage_meta = stock.StorageMeta(save_id=self._id)
        extended = extended_index.ExtendedIndex(
            extended_index.digest(entries, extents), time.time(), job.catalog, chunks, dict(job.notes)
        )
        setattr(result, metadata.EXTENDED_INDEX, extended_index.seal(extended))
        return result


def _stock_metadata(entries: Sequence[Entry], extents: ArchiveRanges) -> stock.Metadata:
    result = stock.Metadata({}, storage_data={})
    # Older torch has no such field, and its unpickler keeps the attribute unused.
    result.version = _DCP_VERSION
    for entry in entries:
        key = str(entry.path[0])
        if entry.kind == "value":
            result.state_dict_metadata[key] = stock.BytesStorageMetadata()
        else:
            result.state_dict_metadata[key] = stock.TensorStorageMetadata(
                stock.TensorProperties(getattr(torch, entry.dtype)),
                torch.Size(entry.shape),
                [
                    stock.ChunkStorageMetadata(torch.Size(b.offsets), torch.Size(b.sizes))
                    for b, _ in extents[key]
                ],
            )
        for number, (box, extent) in enumerate(extents[key]):
            index = (
                stock.MetadataIndex(key)
                if entry.kind == "value"
                else stock.MetadataIndex(key, box.offsets, number)
            )
            result.storage_data[index] = dcp_storage_info(extent.key, extent.offset, extent.length)
    return result


def _split(items: Sequence[WriteItem], threads: int) -> list[list[WriteItem]]:
    """Divide items, in order, among at least one file, and enough files to keep the threads busy."""
    target = target_object_size(items, threads)
    files: list[list[WriteItem]] = [[]]
    size = 0
    for item in items:
        if size >= target:
            files.append([])
            size = 0
        files[-1].append(item)
        size += item.nbytes
    return files
