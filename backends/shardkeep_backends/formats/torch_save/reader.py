"""Reading a `torch.save` file."""

import zipfile
from collections.abc import Mapping, Sequence

import torch

from shardkeep.backend import (
    Box,
    CheckpointChangedError,
    CheckpointError,
    CheckpointNotFoundError,
    Chunk,
    Entry,
    FormatContext,
    RawChunk,
    Reader,
    flatten_tree,
    keep_mapping_from_forks,
)
from shardkeep_backends.formats.torch_save.archive import chunk_of, failing_records, load_archive
from shardkeep_backends.formats.torch_save.window import Window


class TorchReader(Reader):
    def __init__(self, context: FormatContext) -> None:
        self._context = context
        store = context.store
        info = store.stat("")
        if info is None:
            raise CheckpointNotFoundError(f"There is no file at {store.uri}. The torch format is one file.")
        self._info = info
        tree = load_archive(context, "", 0, info.size, path=store.local_path(""))
        if not isinstance(tree, Mapping):
            raise CheckpointError(
                f"{store.uri} holds a {type(tree).__name__}, where a dict of state is expected."
            )
        self.catalog, self._leaves = flatten_tree(tree, allow_pickle=context.options["allow_pickle"])
        # Keep forked children from inheriting the memory map. torch maps the file once and all storages are
        # slices of that map, so any one storage locates it.
        for leaf in self._leaves.values():
            plain = type(leaf) in (torch.Tensor, torch.nn.Parameter) and leaf.layout == torch.strided
            if plain and leaf.is_cpu and leaf.numel():
                keep_mapping_from_forks(storage := leaf.untyped_storage(), storage.data_ptr())
                break

    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        return [[chunk_of(self._context, "", 0, self._leaves[e.path], Box.whole(e.shape))] for e, _ in wanted]

    def values(self, entries: Sequence[Entry]) -> list[RawChunk | bytes]:
        return [self._leaves[entry.path] for entry in entries]

    def check(self) -> list[str]:
        store = self._context.store
        window = Window(store, "", 0, self._info.size)
        return [
            f"{store.uri} is damaged: its record {name} fails its checksum."
            for name in (
                failing_records(window, self._context.workers.slab) if zipfile.is_zipfile(window) else ()
            )
        ]

    def confirm(self) -> None:
        store = self._context.store
        if store.stat("") != self._info:
            raise CheckpointChangedError(
                f"{store.uri} was replaced or removed during the read. Read it again."
            )

    def close(self) -> None:
        self._leaves = {}
