"""Reading a `torch.save` file."""

import zipfile
from collections.abc import Mapping, Sequence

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
)
from shardkeep_backends.formats.torch_save.archive import chunk_of, failing_records
from shardkeep_backends.formats.torch_save.tree import load_tree
from shardkeep_backends.formats.torch_save.window import Window


class TorchReader(Reader):
    def __init__(self, context: FormatContext) -> None:
        self._context = context
        store = context.store
        info = store.stat("")
        if info is None:
            raise CheckpointNotFoundError(f"There is no file at {store.uri}. The torch format is one file.")
        self._info = info
        tree = load_tree(context, info.size)
        if not isinstance(tree, Mapping):
            raise CheckpointError(
                f"{store.uri} holds a {type(tree).__name__}, where a dict of state is expected."
            )
        self.catalog, self._leaves = flatten_tree(tree, allow_pickle=context.options["allow_pickle"])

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
