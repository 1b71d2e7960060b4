"""Which objects of a folder belong to which save."""

import re

from shardkeep.backend import (
    BackendError,
    CheckpointError,
    FormatContext,
    Holdings,
    ObjectInfo,
)
from shardkeep_backends.formats.dcp import extended_index, metadata

_DATA = re.compile(r"__\d+_\d+(\.[0-9a-f]{32})?\.distcp")
"""DCP's names, and ours, which carry the id of their save."""
_HALF_WRITTEN = re.compile(rf"\.(?:{_DATA.pattern}|\.metadata)\.\w+\.tmp")


def data_key(save_id: str, rank: int, number: int) -> str:
    """With the id in it, an overwrite leaves the old checkpoint whole until the new one commits."""
    return f"__{rank}_{number}.{save_id}.distcp"


def committed(context: FormatContext) -> tuple[str | None, list[str]] | None:
    """The id and the data of the checkpoint that is there. None if there is none, or it can't be read."""
    try:
        index = metadata.read(context)
        exact = extended_index.unseal(index, context.store)
    except BackendError:
        raise
    except CheckpointError:
        return None
    named = {*index.files, *(chunk.key for chunks in (exact.chunks if exact else ()) for chunk in chunks)}
    # An index may name any file, but only DCP's are ours to delete.
    return index.save_id, sorted(key for key in named if key.endswith(".distcp"))


def holdings(context: FormatContext) -> Holdings:
    listing = list(context.store.list(recursive=False))
    markers = [info.key for info in listing if info.key == metadata.KEY]
    current = committed(context) if markers else (None, [])
    if current is None:
        # With no index to go by, any of the data may be the committed save's.
        return Holdings(markers, [info.key for info in listing if _DATA.fullmatch(info.key)], [])
    data = set(current[1])
    saves: dict[str | None, list[ObjectInfo]] = {}
    for info in listing:
        found = _DATA.fullmatch(info.key) or _HALF_WRITTEN.fullmatch(info.key)
        # DCP's own unlisted files may be a finished save with use_collectives=False.
        if found and info.key not in data and (found[1] or found.re is _HALF_WRITTEN):
            saves.setdefault(found[1], []).append(info)
    return Holdings(markers, current[1], list(saves.values()))
