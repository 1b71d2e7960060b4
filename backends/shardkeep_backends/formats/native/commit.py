"""Which manifest commits a checkpoint: `shardkeep.json`, unless an epoch copy outranks it.

A store cannot recall a request. So a `Checkpointer` that froze just before it replaced or deleted
`shardkeep.json` may still do that after another has taken over. Where that can happen, the new writer also
stores the manifest under a name that has its own, higher epoch. No older writer touches that name, and
readers take the highest epoch.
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
    """The epoch of the `Checkpointer` that wrote it, and 0 for any other save."""
    epoch = committed.notes.get("epoch")
    return epoch if isinstance(epoch, int) else 0


def copies(store: Store, top_level: Iterable[str]) -> list[str]:
    """The keys of the epoch copies in the save folders among `top_level`."""
    folders = [f"{key}epochs/" for key in top_level if manifest.FOLDER.fullmatch(key)]
    return [info.key for folder in folders for info in store.list(folder) if COPY.fullmatch(info.key)]


def read(store: Store) -> Manifest:
    """Raises `CheckpointNotFoundError` when nothing is committed."""
    try:
        found = manifest.read(store)
    except (CheckpointNotFoundError, CorruptCheckpointError):
        if copy := _best_copy(store, None):
            return copy
        raise
    # A manifest with no epoch comes from a plain save, which replaces whatever was there.
    return (_best_copy(store, found) if epoch_of(found) else None) or found


def committed(store: Store) -> Manifest | None:
    """The manifest that is there, unless none is, or it is too damaged to say what belongs to it."""
    try:
        return read(store)
    except (CheckpointNotFoundError, CorruptCheckpointError):
        return None


def _best_copy(store: Store, found: Manifest | None) -> Manifest | None:
    """The copy that outranks `found` and all other copies, if there is one."""
    folders = {info.key for info in store.list(recursive=False) if manifest.FOLDER.fullmatch(info.key)}
    if found and folders <= {manifest.folder(found.id)}:
        return None
    # One epoch may copy the manifest that it found and then commit its own, which must win.
    best, best_rank = None, (epoch_of(found),) * 2 if found else (0, 0)
    for key in copies(store, sorted(folders)):
        with suppress(ObjectNotFoundError, CorruptCheckpointError):
            copy = manifest.unseal(store, key, Manifest)
            rank = int(key.rpartition("/")[2].removesuffix(".json")), epoch_of(copy)
            if rank > best_rank and key.startswith(manifest.folder(copy.id)):
                best, best_rank = copy, rank
    return best
