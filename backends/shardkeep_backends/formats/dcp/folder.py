"""Naming DCP data files, and working out which save each file in a folder belongs to."""

import re

from shardkeep.backend import (
    BackendError,
    CheckpointError,
    FormatContext,
    ObjectInfo,
    StoredObjects,
)
from shardkeep_backends.formats.dcp import extended_index, metadata

_DATA = re.compile(r"__\d+_\d+(\.[0-9a-f]{32})?\.distcp")
"""Matches DCP's data files, and Shardkeep's, whose names also contain the save's id."""
_HALF_WRITTEN = re.compile(rf"\.(?:{_DATA.pattern}|\.metadata)\.\w+\.tmp")


def data_key(save_id: str, rank: int, number: int) -> str:
    """Return a data file's key. It contains the save's id, so an overwrite never touches the old files."""
    return f"__{rank}_{number}.{save_id}.distcp"


def committed(context: FormatContext) -> tuple[str | None, list[str]] | None:
    """Return the committed checkpoint's id and data keys, or None if its index is missing or unreadable."""
    try:
        index = metadata.read(context)
        extended = extended_index.unseal(index, context.store)
    except BackendError:
        raise
    except CheckpointError:
        return None
    named = {
        *index.files,
        *(chunk.key for chunks in (extended.chunks if extended else ()) for chunk in chunks),
    }
    # An index may name any file, but only `.distcp` files are safe to delete.
    return index.save_id, sorted(key for key in named if key.endswith(".distcp"))


def stored_objects(context: FormatContext) -> StoredObjects:
    listing = list(context.store.list(recursive=False))
    markers = [info.key for info in listing if info.key == metadata.KEY]
    current = committed(context) if markers else (None, [])
    if current is None:
        # The index is unreadable, so any data file may belong to the committed save.
        return StoredObjects(markers, [info.key for info in listing if _DATA.fullmatch(info.key)], [])
    data = set(current[1])
    saves: dict[str | None, list[ObjectInfo]] = {}
    for info in listing:
        found = _DATA.fullmatch(info.key) or _HALF_WRITTEN.fullmatch(info.key)
        # Files without a save id are not leftovers: they may be a finished save with use_collectives=False.
        if found and info.key not in data and (found[1] or found.re is _HALF_WRITTEN):
            saves.setdefault(found[1], []).append(info)
    return StoredObjects(markers, current[1], list(saves.values()))
