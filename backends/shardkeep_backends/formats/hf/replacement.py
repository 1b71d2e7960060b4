"""Replacing a folder's weights, whose names are fixed, so that no reader ever finds old and new together.

The marker goes in first and comes out last, and our reader refuses a folder that has it. Other readers
know no marker, so the files that they start from are removed first, and written last.
"""

import os
import re
import secrets
from collections.abc import Collection, Mapping
from contextlib import suppress

from shardkeep.backend import (
    BackendError,
    CheckpointError,
    CheckpointExistsError,
    CorruptCheckpointError,
    ObjectExistsError,
    ObjectNotFoundError,
    Store,
)
from shardkeep_backends.formats.hf import names
from shardkeep_backends.formats.hf.discovery import Listing, find_weights, list_folder, look_up, read_index
from shardkeep_backends.formats.hf.documents import read_document, write_document

_STARTING_POINTS = ("pytorch_model.bin", "pytorch_model.bin.index.json", names.INDEX, names.WEIGHTS)
"""What transformers looks for, from its last choice to its first: removing one must not uncover another."""
_STANDARD = re.compile(
    rf"model-\d+-of-\d+\.safetensors|pytorch_model-\d+-of-\d+\.bin|{names.RANK_SHARD.pattern}"
    rf"|{re.escape(names.SHARD_LIST)}"
)
_HALF_WRITTEN = re.compile(r"\..*\.[0-9a-f]{16}\.tmp")


def identity(store: Store, key: str) -> str:
    """A name for a file that is the same by whichever URI its folder is reached."""
    if (path := store.local_path(key)) is None:
        return store.where(key)
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


class Replacement:
    """Rank 0's part in one export."""

    def __init__(self, store: Store, listing: Listing, overwrite: bool, sources: Collection[str]) -> None:
        self._store = store
        self._listing = listing
        self._overwrite = overwrite
        self._sources = sources
        self._marker: dict[str, object] = {}
        self._old: list[str] = []
        self._files: list[str] = []
        self._marked = False
        self._replaced = names.MARKER in listing

    def begin(self, planned: Collection[str], beside: Collection[str]) -> None:
        """Mark the folder and remove its weights. `planned` are the whole files to come, if any are.

        Per-rank shards may be what whole files are made from, so then they stay until `remove_shards`.
        `beside` are the files to come that are not weights.
        """
        store = self._store
        old = self._old_weights() if self._overwrite else []
        shards = self._old_shards() if self._overwrite else []
        for key in [*old, *(planned or shards)] if self._sources else ():
            if identity(store, key) in self._sources:
                raise CheckpointError(
                    f"The export would remove {store.where(key)}, which it is converted from. "
                    "Choose another destination."
                )
        self._marker = {
            "about": "An export to this folder is running, or has failed. Its weights are not complete.",
            "id": secrets.token_hex(16),
            # The next export removes these, which it could not otherwise tell from the user's own files.
            "files": sorted({*old, *planned}),
        }
        try:
            write_document(store, names.MARKER, self._marker, exclusive=not self._overwrite)
        except ObjectExistsError:
            raise CheckpointExistsError(
                f"Another job is exporting to {store.uri}. Choose another URI."
            ) from None
        if not self._overwrite and list_folder(store).keys() & {names.INDEX, names.WEIGHTS}:
            store.delete([names.MARKER])
            raise CheckpointExistsError(f"Another job has just exported to {store.uri}. Choose another URI.")
        self._marked = True
        # An export that was killed while it wrote its marker has left nothing else.
        if drafts := [key for key in self._listing if key.startswith(f".{names.MARKER}.")]:
            store.delete(drafts)
        self._old = [*old, *shards]
        for key in _STARTING_POINTS:
            if key in old:
                store.delete([key])
        store.delete([key for key in old if key not in _STARTING_POINTS])
        if shards and not planned:
            self.remove_shards()
        self._replaced |= bool(self._old)
        self._files = [*planned, *beside]

    def require_written(self, sizes: Mapping[str, int]) -> None:
        """Before the commit: that the files are there, and that no other export has begun meanwhile."""
        store = self._store
        # Before the marker is read, so that files which another export has removed are blamed on that.
        found = look_up(store, sizes)
        if self._current_marker().get("id") != self._marker["id"]:
            self._spoil()
            raise CheckpointExistsError(
                f"Another job exported to {store.uri} at the same time. The folder is marked as incomplete: "
                "export again, with overwrite=True."
            )
        for key, size in sizes.items() if store.shared else ():
            if key not in found or found[key].size != size:
                raise BackendError(
                    f"Another rank wrote {store.where(key)}, but the rank that commits cannot see it. "
                    "Every rank must reach the same storage at this URI. Nothing was committed."
                )

    def finish(self) -> None:
        self._store.delete([names.MARKER])

    def withdraw(self) -> None:
        """After a failure. Where weights were removed, the marker stays to say what became of them."""
        if not self._marker:
            return
        if self._current_marker().get("id") != self._marker["id"]:
            if self._marked:
                self._spoil()
            return
        # All ranks' files, since what a dead rank has left could pass for a model once the marker is gone.
        now = list_folder(self._store)
        made = [*self._files, *filter(_HALF_WRITTEN.fullmatch, now)]
        had = {key.removesuffix("/") for key in self._listing}
        self._store.delete([key for key in made if key.partition("/")[0] not in had])
        # If their removal failed at once, the old weights are still a whole model.
        if not self._replaced and len(look_up(self._store, self._old, now)) == len(self._old):
            self.finish()

    def remove_shards(self) -> None:
        keys = self._old_shards()
        # The list goes first, since the shards are not read without it.
        self._store.delete([key for key in keys if key.endswith(names.SHARD_LIST)])
        self._store.delete(keys)

    def _spoil(self) -> None:
        """The files of two exports may have replaced each other, so neither may stand."""
        self._replaced = True
        write_document(self._store, names.MARKER, self._marker)

    def _old_shards(self) -> list[str]:
        listed = list_folder(self._store, names.SHARDED) if names.SHARDED in self._listing else {}
        found = [key.removeprefix(names.SHARDED) for key in listed]
        ours = [name for name in found if _STANDARD.fullmatch(name) or _HALF_WRITTEN.fullmatch(name)]
        ours += [names.CONFIG, names.GENERATION_CONFIG] if names.SHARD_LIST in found else []
        return [names.SHARDED + name for name in ours]

    def _current_marker(self) -> dict[str, object]:
        with suppress(ObjectNotFoundError, CorruptCheckpointError):
            return read_document(self._store, names.MARKER)
        return {}

    def _old_weights(self) -> list[str]:
        """Weights with standard names, and those that a load would read. Other files are the user's."""
        store, listing = self._store, self._listing
        old = {key for key in listing if key in _STARTING_POINTS or _STANDARD.fullmatch(key)}
        named: list[object] = []
        if names.INDEX in listing:
            with suppress(CorruptCheckpointError):
                named += read_index(store, "", names.INDEX).files
        if names.MARKER in listing:
            old |= set(filter(_HALF_WRITTEN.fullmatch, listing))
            named += files if isinstance(files := self._current_marker().get("files"), list) else []
        elif any(names.is_safetensors(key) for key in listing):
            with suppress(CorruptCheckpointError):
                weights = find_weights(store, listing)
                named += [
                    key for key in (*weights.files, weights.index or "") if not key.startswith(names.SHARDED)
                ]
        # An index is somebody's text, and must not be able to have any other file removed.
        suffixes = (names.SUFFIX, f"{names.SUFFIX}.index.json")
        old |= {
            key
            for key in named
            if isinstance(key, str) and key.endswith(suffixes) and names.stays_inside(key)
        }
        return sorted(old)
