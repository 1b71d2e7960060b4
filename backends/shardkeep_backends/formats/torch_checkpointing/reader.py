"""Reading a folder of torch-checkpointing, in which each rank has a `torch.save` file for each item."""

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

# The import also adds DTensor's classes to those that `torch.load` accepts with weights_only.
from torch.distributed.tensor import DTensor

from shardkeep.backend import (
    Box,
    CheckpointChangedError,
    CheckpointError,
    Chunk,
    CorruptCheckpointError,
    Entry,
    FormatContext,
    KeyPath,
    RawChunk,
    Reader,
    dotted,
    encode_value,
    flatten_tree,
)
from shardkeep_backends.formats.torch_checkpointing import METADATA, RANK_FILE, metadata
from shardkeep_backends.formats.torch_save.archive import chunk_of, failing_records, load_archive
from shardkeep_backends.formats.torch_save.window import Window

File = tuple[str, int]
"""An item and a rank."""


class RankFilesReader(Reader):
    def __init__(self, context: FormatContext) -> None:
        self._context = context
        store = context.store
        self._seen = store.stat(METADATA)
        self._metadata = metadata.read(store)
        listed = ((RANK_FILE.fullmatch(info.key), info) for info in store.list(recursive=False))
        self._files = {(name["item"], int(name["rank"])): info for name, info in listed if name}
        self._trees: dict[File, Any] = {}
        self._sources: dict[int, tuple[KeyPath, Sequence[metadata.Group]]] = {}
        """For the `id` of each tensor in the merged tree: its path in the files, and its shardings."""
        self._refused: list[KeyPath] = []
        """The paths at which the ranks saved different things, with no sharding that relates them."""
        items = sorted({item for item, _ in self._files} | self._metadata.metadata.keys())
        wanted = {item: self._ranks_to_read(item) for item in items}
        self._load((item, rank) for item, ranks in wanted.items() for rank in ranks)
        tree = {item: self._merge([self._trees[item, r] for r in wanted[item]], (item,)) for item in items}
        self.catalog, self._leaves = flatten_tree(tree, allow_pickle=context.options["allow_pickle"])

    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        plans = [self._plan(entry, box) for entry, box in wanted]
        self._load((path[0], rank) for path, parts in plans for rank, _, _ in parts.values())
        return [
            [self._chunk(entry, path, box, *part) for box, part in parts.items()]
            for (entry, _), (path, parts) in zip(wanted, plans, strict=True)
        ]

    def values(self, entries: Sequence[Entry]) -> list[RawChunk | bytes]:
        for entry in entries:
            self._require_shared(entry.path)
        return [self._leaves[entry.path] for entry in entries]

    def check(self) -> list[str]:
        store, slab = self._context.store, self._context.workers.slab
        self._load(self._files)
        return [
            f"{store.where(info.key)} is damaged: its record {name} fails its checksum."
            for info in self._files.values()
            for name in failing_records(Window(store, info.key, 0, info.size), slab)
        ]

    def confirm(self) -> None:
        store = self._context.store
        if store.stat(METADATA) != self._seen:
            raise CheckpointChangedError(f"{store.uri} was replaced or removed during the read.")

    def _ranks_to_read(self, item: str) -> Sequence[int]:
        """Of an item with sharded tensors, one rank for each set of ranks that holds some. Otherwise all."""
        tensors = found.nested_path_to_metadata if (found := self._metadata.metadata.get(item)) else {}
        firsts = {min(group.ranks) for groups in tensors.values() for group in groups}
        return sorted(firsts) or range(self._metadata.world_size)

    def _load(self, files: Iterable[File]) -> None:
        unread = {}
        for file in files:
            if file not in self._files:
                raise CorruptCheckpointError(f"{self._context.store.uri} lacks {file[0]}_{file[1]}.pt.")
            if file not in self._trees:
                unread[file] = self._files[file]
        trees = self._context.workers.run(
            [partial(load_archive, self._context, info.key, 0, info.size) for info in unread.values()]
        )
        self._trees.update(zip(unread, trees, strict=True))

    def _merge(self, copies: list[Any], path: tuple[Any, ...]) -> Any:
        """Join the ranks' trees. Each tensor becomes a meta tensor of its whole shape."""
        first = copies[0]
        if all(isinstance(copy, Mapping) for copy in copies):
            keys = dict.fromkeys(key for copy in copies for key in copy)
            return {key: self._merge([c[key] for c in copies if key in c], (*path, key)) for key in keys}
        if type(first) in (list, tuple) and all(
            type(c) is type(first) and len(c) == len(first) for c in copies
        ):
            return type(first)(self._merge([c[n] for c in copies], (*path, n)) for n in range(len(first)))
        if isinstance(first, Tensor):
            item = self._metadata.metadata.get(path[0])
            groups = item.nested_path_to_metadata.get(_json(path[1:]), ()) if item else ()
            whole = torch.empty(first.shape, dtype=first.dtype, device="meta")
            self._sources[id(whole)] = path, groups
            return whole
        encode = partial(encode_value, path=path, allow_pickle=self._context.options["allow_pickle"])
        if len(copies) > 1 and len(set(map(encode, copies))) > 1:
            self._refused.append(path)
        return first

    def _require_shared(self, path: KeyPath) -> None:
        if found := next((at for at in self._refused if at[: len(path)] == path), None):
            raise CheckpointError(
                f"The ranks that wrote {self._context.store.uri} each saved their own {dotted(found)}, so "
                "only torch-checkpointing can load that, on the same ranks. Leave it out of the state."
            )

    def _plan(self, entry: Entry, box: Box) -> tuple[Any, dict[Box, tuple[int, tuple[int, ...], Box]]]:
        """Return the tensor's path in the files, and the parts that overlap `box`, each from one rank."""
        path, groups = self._sources[id(self._leaves[entry.path])]
        if not groups:
            if self._metadata.world_size > 1:
                self._refused.append(path)
                self._require_shared(path)
            return path, {Box.whole(entry.shape): (0, entry.shape, Box.whole(entry.shape))}
        parts: dict[Box, tuple[int, tuple[int, ...], Box]] = {}
        for group in groups:
            sharding, ranks = group.sharding_metadata.data, set(group.ranks)
            if sharding.global_shape != entry.shape:
                raise self._damaged(path, "the ranks saved different shapes")
            for rank, shape, boxes in sharding.shards():
                for held, local in boxes if rank in ranks else ():
                    if held.intersect(box):
                        parts.setdefault(held, (rank, shape, local))
            if sum(found.numel for held in parts if (found := held.intersect(box))) == box.numel:
                break
        if Box.any_overlap(parts):
            raise self._damaged(path, "its shards overlap")
        return path, parts

    def _chunk(
        self, entry: Entry, path: Any, box: Box, rank: int, shape: tuple[int, ...], local: Box
    ) -> Chunk:
        try:
            tensor = reduce(operator.getitem, path[1:], self._trees[path[0], rank])
        except (LookupError, TypeError):
            raise self._damaged(path, f"the file of rank {rank} lacks it") from None
        tensor = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        if not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype) != (
            shape,
            self._leaves[entry.path].dtype,
        ):
            raise self._damaged(path, f"the file of rank {rank} has another shape or dtype")
        part = tensor.detach()[local.within(Box.whole(shape))]
        return chunk_of(self._context, self._files[path[0], rank].key, 0, part, box)

    def _damaged(self, path: KeyPath, reason: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"{dotted(path)} in {self._context.store.uri} is damaged: {reason}.")


def _json(keys: Sequence[Any]) -> str:
    return json.dumps(keys, separators=(",", ":"), default=str)
