"""The layout of the peer layer's files at one location, and the index that lists a save's objects.

    peer-<id>.json           the index, whose presence commits the save `id`
    peer-<id>/data/<key>     those of the format's objects that this node holds
    peer-<id>/sums/data/...  the checksum tables that are too large to go in the index

Each save has a new id, so files of different saves cannot mix. Ids sort from oldest to newest.
"""

import re
import secrets
import time
from collections.abc import Callable

from msgspec import Struct

from shardkeep.backend import (
    CheckpointError,
    CorruptCheckpointError,
    ObjectNotFoundError,
    Store,
    decode_checked_json,
    encode_checked_json,
)
from shardkeep_backends.layers.peer.checksums import BLOCK, WIDTH
from shardkeep_backends.limits import MAX_MANIFEST, require_readable, stays_inside
from shardkeep_backends.safetensors_header import Count

VERSION = 1
_SAVE_KEY = re.compile(r"peer-([0-9a-f]{32})(?:/|\.json)|\.peer-([0-9a-f]{32})\.json\.\w+\.tmp")


class ObjectRecord(Struct, array_like=True, frozen=True, gc=False):
    """One object of a save."""

    name: str
    """Relative to the save's folder."""
    size: Count
    checksums: bytes | None
    """The checksum table, or None if the table is stored as the separate object `sums_name(name)`."""
    writer: Count
    everywhere: bool
    """Whether every node stores a copy, as for the format's manifest."""


class Index(Struct, frozen=True):
    id: str
    replicas: Count
    nodes: list[str]
    """The node of each rank that saved."""
    records: list[ObjectRecord]


def new_id(latest: str) -> str:
    """Return a timestamp plus a random suffix, which sorts after `latest` even if the clock went back."""
    if latest.startswith("f" * 16):
        raise CheckpointError(f"No save can follow peer-{latest}, whose name no clock gave. Remove it.")
    return f"{max(time.time_ns(), int(latest[:16] or '0', 16) + 1):016x}{secrets.token_hex(8)}"


def time_of(save_id: str) -> float:
    return int(save_id[:16], 16) / 1e9


def index_key(save_id: str) -> str:
    return f"peer-{save_id}.json"


def folder(save_id: str) -> str:
    return f"peer-{save_id}/"


def data_name(key: str) -> str:
    return f"data/{key}" if key else "data"


def key_of(name: str) -> str | None:
    """Return the format's key for an object name (inverse of `data_name`), or None for a checksum table."""
    top, _, key = name.partition("/")
    return key if top == "data" else None


def sums_name(name: str) -> str:
    return f"sums/{name}"


def encode(index: Index) -> bytes:
    if problem := _problem(index):
        raise CheckpointError(f"The save would not load again, so it is not committed: {problem}.")
    data = encode_checked_json(index, version=VERSION, field="index")
    require_readable(len(data), MAX_MANIFEST, index_key(index.id))
    return data


def read(store: Store, save_id: str) -> Index | None:
    """Return a save's index, or None if it is missing or damaged."""
    key = index_key(save_id)
    try:
        data = store.read(key, limit=MAX_MANIFEST)
    except (CorruptCheckpointError, ObjectNotFoundError):
        return None
    try:
        index = decode_checked_json(data, Index, version=VERSION, where=store.where(key), field="index")
    except ValueError:
        return None
    return index if index.id == save_id and not _problem(index) else None


def _problem(index: Index) -> str | None:
    """Return a description of the first inconsistency in the index, or None."""
    sizes = {record.name: record.size for record in index.records}
    if len(sizes) < len(index.records):
        return "it lists an object twice"
    for record in index.records:
        if not stays_inside(record.name):
            return f"{record.name[:200]!r} is not the name of a file within the checkpoint"
        table = sizes.get(sums_name(record.name)) if record.checksums is None else len(record.checksums)
        if table != -(-record.size // BLOCK) * WIDTH or record.writer >= len(index.nodes):
            return f"the checksums or the writer of {record.name} do not fit it"
    return None


def saves(store: Store) -> dict[str, list[str]]:
    """Return the top-level keys of each save in `store`, committed or not, by save id."""
    found: dict[str, list[str]] = {}
    for info in store.list(recursive=False):
        if match := _SAVE_KEY.fullmatch(info.key):
            found.setdefault(match[1] or match[2], []).append(info.key)
    return found


def remove(store: Store, chosen: Callable[[str], bool]) -> None:
    """Delete the saves whose id satisfies `chosen`, each one's index before its objects.

    The oldest goes first, so that an interruption cannot leave an older save as the newest one.
    """
    for save_id, keys in sorted(saves(store).items()):
        if chosen(save_id):
            store.delete([key for key in keys if key != folder(save_id)])
            store.delete([info.key for info in store.list(folder(save_id))])
