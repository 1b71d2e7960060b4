"""Choosing the manifest that commits a checkpoint: `shardkeep.json`, or a copy with a higher epoch.

A store request cannot be cancelled. A `Checkpointer` that froze just before it replaced or deleted
`shardkeep.json` may therefore still do so after another has taken over. Where that can happen, the new
`Checkpointer` also stores the manifest under a key that contains its own, higher epoch (an "epoch copy").
Older writers never touch that key, and readers choose the manifest with the highest epoch.
"""

import re
from collections.abc import Iterable
from contextlib import suppress

from shardkeep.backend import CheckpointNotFoundError, CorruptCheckpointError, ObjectNotFoundError, Store
from shardkeep_backends.formats.native import manifest
from shardkeep_backends.formats.native.manifest import Manifest

COPY = re.compile(manifest.FOLDER.pattern + r"epochs/\d{1,18}\.json")


def copy_key(save_id: str, epoch: int) -> str:
    return f"{manifest.folder(save_id)}epochs/{epoch}.json"


def epoch_of(committed: Manifest) -> int:
    """Return the epoch of the `Checkpointer` that wrote the manifest, or 0 for any other save."""
    epoch = committed.notes.get("epoch")
    return epoch if isinstance(epoch, int) else 0


def copies(store: Store, top_level: Iterable[str]) -> list[str]:
    """Return the keys of the epoch copies in those save folders that `top_level` names."""
    folders = [f"{key}epochs/" for key in top_level if manifest.FOLDER.fullmatch(key)]
    return [info.key for folder in folders for info in store.list(folder) if COPY.fullmatch(info.key)]


def read(store: Store) -> Manifest:
    """Return the committed manifest. Raises `CheckpointNotFoundError` if there is none."""
    try:
        found = manifest.read(store)
    except (CheckpointNotFoundError, CorruptCheckpointError):
        if copy := _best_copy(store, None):
            return copy
        raise
    # A manifest with no epoch comes from a plain save, which replaces whatever was there.
    return (_best_copy(store, found) if epoch_of(found) else None) or found


def committed(store: Store) -> Manifest | None:
    """Return the committed manifest, or None if it is missing or damaged."""
    try:
        return read(store)
    except (CheckpointNotFoundError, CorruptCheckpointError):
        return None


def _best_copy(store: Store, found: Manifest | None) -> Manifest | None:
    """Return the epoch copy with the highest epoch, if that is higher than the epoch of `found`."""
    folders = {info.key for info in store.list(recursive=False) if manifest.FOLDER.fullmatch(info.key)}
    if found and folders <= {manifest.folder(found.id)}:
        return None
    # Copies are ordered by the epoch in their key, then by the epoch that wrote the manifest. A
    # `Checkpointer` may copy an older manifest and later commit its own, and its own must win.
    best, best_rank = None, (epoch_of(found),) * 2 if found else (0, 0)
    for key in copies(store, sorted(folders)):
        with suppress(ObjectNotFoundError, CorruptCheckpointError):
            copy = manifest.unseal(store, key, Manifest)
            rank = int(key.rpartition("/")[2].removesuffix(".json")), epoch_of(copy)
            if rank > best_rank and key.startswith(manifest.folder(copy.id)):
                # A release without epoch copies leaves the copy behind when it prunes a step. So if
                # `shardkeep.json` is gone, a copy counts only if some of its data still exists.
                stored = (store.stat(name) for name, _ in copy.keyed())
                if found or not copy.objects or any(stored):
                    best, best_rank = copy, rank
    return best
