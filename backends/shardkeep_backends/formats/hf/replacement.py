"""Replaces the weights in a folder so that no reader sees a mix of old and new files.

Weight files have fixed names, so an export must overwrite them in place. It writes a marker file first and
deletes the marker last, and Shardkeep refuses to read a folder that has one. Other readers ignore the marker,
so the export also deletes the files that they open first (the index or model.safetensors) before other
weights, and writes those files last.
"""

import logging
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
from shardkeep_backends.formats.hf.discovery import (
    AmbiguousVariantError,
    Listing,
    find_weights,
    list_folder,
    look_up,
    read_index,
)
from shardkeep_backends.formats.hf.documents import read_document, write_document
from shardkeep_backends.formats.hf.side_files import copies_of_weights
from shardkeep_backends.limits import stays_inside

logger = logging.getLogger("shardkeep")

_RANK_SHARDS = re.compile(rf"{names.RANK_SHARD.pattern}|{re.escape(names.SHARD_LIST)}")
_TEMPORARY = re.compile(r"\..*\.[0-9a-f]{16}\.tmp")


def _entry_files(stem: str) -> tuple[str, ...]:
    """Return the files that a library opens first, from lowest to highest precedence.

    They are deleted in this order, so that the library never falls back to an older model.
    """
    pickled = "pytorch_model.bin" if stem == names.MODEL else f"{stem}.bin"
    return pickled, f"{pickled}.index.json", names.index(stem), names.single(stem)


def _is_main(name: str, stem: str) -> bool:
    """Whether `name` is a standard name for the weights of `stem`, and not for a variant of them."""
    file = names.parse(name)
    return bool(file and file.stem == stem and not file.variant)


def identity(store: Store, key: str) -> str:
    """Return a canonical name for a file, with symlinks in its folder resolved, to compare across URIs."""
    if (path := store.local_path(key)) is None:
        return store.where(key)
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


class Replacement:
    """Manages the marker and the old weights during one export. Used only on rank 0.

    `sources` holds the `identity` of each file that a conversion reads, which must not be deleted.
    """

    def __init__(
        self, store: Store, listing: Listing, overwrite: bool, sources: Collection[str], stem: str
    ) -> None:
        self._stem = stem
        self._store = store
        self._listing = listing
        self._overwrite = overwrite
        self._sources = sources
        self._marker: dict[str, object] = {}
        self._old: list[str] = []
        self._files: list[str] = []
        self._marked = False
        self._replaced = names.MARKER in listing

    def begin(self, planned: Collection[str], side_files: Collection[str]) -> None:
        """Write the marker and, when overwriting, delete the old weights.

        `planned` names the top-level weight files to be written, and is empty for a per-rank export.
        `side_files` names the other files to be written. If `planned` is not empty, old per-rank shards stay
        until `remove_shards`, because the export may be consolidating them.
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
            # If this export fails, the list tells the next one which files are weights and not the user's.
            "files": sorted({*old, *planned}),
        }
        try:
            write_document(store, names.MARKER, self._marker, exclusive=not self._overwrite)
        except ObjectExistsError:
            raise CheckpointExistsError(
                f"Another job is exporting to {store.uri}. Choose another URI."
            ) from None
        if not self._overwrite and list_folder(store).keys() & {*_entry_files(self._stem)[2:]}:
            store.delete([names.MARKER])
            raise CheckpointExistsError(f"Another job has just exported to {store.uri}. Choose another URI.")
        self._marked = True
        # Delete the temporary files of exports that were killed while writing their marker.
        if temporaries := [key for key in self._listing if key.startswith(f".{names.MARKER}.")]:
            store.delete(temporaries)
        self._old = [*old, *shards]
        entry_files = _entry_files(self._stem)
        for key in entry_files:
            if key in old:
                store.delete([key])
        store.delete([key for key in old if key not in entry_files])
        if shards and not planned:
            self.remove_shards()
        self._replaced |= bool(self._old)
        self._files = [*planned, *side_files]
        if stale := copies_of_weights(self._listing.keys() - {*self._old, *self._files}):
            logger.warning(
                "The export to %s leaves other weights there, which a library may load in place of the new "
                "ones, or as an adapter on top of them: %s. Remove those that are out of date.",
                *(store.uri, ", ".join(stale)),
            )

    def require_written(self, sizes: Mapping[str, int]) -> None:
        """Check that the marker is still this export's, and that each file in `sizes` has that size."""
        store = self._store
        # List the files before reading the marker. If a concurrent export has deleted them, the marker check
        # then reports that export, and not a missing file.
        found = look_up(store, sizes)
        if self._current_marker().get("id") != self._marker["id"]:
            self._mark_conflict()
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
        """Delete the marker, which commits the export."""
        self._store.delete([names.MARKER])

    def roll_back(self) -> None:
        """Delete the files of a failed export. If old weights were deleted, keep the marker to show that."""
        if not self._marker:
            return
        if self._current_marker().get("id") != self._marker["id"]:
            if self._marked:
                self._mark_conflict()
            return
        # Delete every rank's files: without the marker, a dead rank's files could be taken for a model.
        now = list_folder(self._store)
        made = [*self._files, *filter(_TEMPORARY.fullmatch, now)]
        had = {key.removesuffix("/") for key in self._listing}
        self._store.delete([key for key in made if key.partition("/")[0] not in had])
        # If the failure came before any old weight file was deleted, the old model is intact: unmark it.
        if not self._replaced and len(look_up(self._store, self._old, now)) == len(self._old):
            self.finish()

    def remove_shards(self) -> None:
        keys = self._old_shards()
        # Delete the shard list first, so that readers refuse the partly deleted shards.
        self._store.delete([key for key in keys if key.endswith(names.SHARD_LIST)])
        self._store.delete(keys)

    def _mark_conflict(self) -> None:
        """Rewrite the marker, so that both of two concurrent exports fail: their files may be mixed."""
        self._replaced = True
        write_document(self._store, names.MARKER, self._marker)

    def _old_shards(self) -> list[str]:
        listed = list_folder(self._store, names.SHARDED) if names.SHARDED in self._listing else {}
        found = [key.removeprefix(names.SHARDED) for key in listed]
        ours = [name for name in found if _RANK_SHARDS.fullmatch(name) or _TEMPORARY.fullmatch(name)]
        ours += [name for name in found if _is_main(name, names.MODEL) and "-of-" in name]
        ours += [names.CONFIG, names.GENERATION_CONFIG] if names.SHARD_LIST in found else []
        return [names.SHARDED + name for name in ours]

    def _current_marker(self) -> dict[str, object]:
        with suppress(ObjectNotFoundError, CorruptCheckpointError):
            return read_document(self._store, names.MARKER)
        return {}

    def _old_weights(self) -> list[str]:
        """Return the weight files to delete: those with standard names, and those that a load would read."""
        store, listing = self._store, self._listing
        old = {key for key in listing if _is_main(key, self._stem) or _RANK_SHARDS.fullmatch(key)}
        named: list[object] = []
        # A concurrent export may have deleted a listed index. `require_written` reports that export.
        if (index := names.index(self._stem)) in listing:
            with suppress(CorruptCheckpointError, ObjectNotFoundError):
                named += read_index(store, "", index).files
        if names.MARKER in listing:
            old |= set(filter(_TEMPORARY.fullmatch, listing))
            named += files if isinstance(files := self._current_marker().get("files"), list) else []
        elif any(names.is_safetensors(key) for key in listing):
            with suppress(CorruptCheckpointError, ObjectNotFoundError, AmbiguousVariantError):
                weights = find_weights(store, listing)
                # An adapter does not replace a base model, nor a base model an adapter.
                if (weights.stem == names.ADAPTER) == (self._stem == names.ADAPTER):
                    keys = (*weights.files, weights.index or "")
                    named += [key for key in keys if not key.startswith(names.SHARDED)]
        # The index and the marker are untrusted input, so accept only safetensors names inside the folder.
        suffixes = (names.SUFFIX, f"{names.SUFFIX}.index.json")
        old |= {key for key in named if isinstance(key, str) and key.endswith(suffixes) and stays_inside(key)}
        return sorted(old)
