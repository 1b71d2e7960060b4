"""What a node keeps at its location.

    peer-<id>.json           the index, whose presence commits the save `id`
    peer-<id>/data/<key>     the format's objects, as far as this node holds them
    peer-<id>/sums/data/...  the block checksums of those that are too large to have them in the index

Nothing is written twice under one name, so saves cannot mix, and ids sort in the order of their saves.
"""

import re
import secrets
import time
from collections.abc import Callable
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from shardkeep.backend import (
    CheckpointError,
    CorruptCheckpointError,
    Store,
    decode_checked_json,
    encode_checked_json,
)
from shardkeep_backends.layers.peer.checksums import BLOCK, WIDTH
from shardkeep_backends.limits import MAX_MANIFEST, require_readable, stays_inside

VERSION = 1
MAX_SIZE = MAX_MANIFEST
_OURS = re.compile(r"peer-([0-9a-f]{32})(?:/|\.json)|\.peer-([0-9a-f]{32})\.json\.\w+\.tmp")

Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]


class ObjectRecord(Struct, array_like=True, frozen=True, gc=False):
    """One object of a save."""

    name: str
    """Relative to the save's folder."""
    size: Count
    checksums: bytes | None
    """Its table, or None when that is the object `sums_name(name)`."""
    writer: Count
    everywhere: bool
    """Whether every node keeps it, as it does a manifest."""


class Index(Struct, frozen=True):
    id: str
    replicas: Count
    nodes: list[str]
    """The node of each rank that saved."""
    records: list[ObjectRecord]


def new_id(latest: str) -> str:
    """An id that sorts after `latest` even if the clock has gone back, and otherwise by the time."""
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
    """The inverse of `data_name`. None for an object of the layer's own."""
    top, _, key = name.partition("/")
    return key if top == "data" else None


def sums_name(name: str) -> str:
    return f"sums/{name}"


def encode(index: Index) -> bytes:
    if problem := _problem(index):
        raise CheckpointError(f"The save would not load again, so it is not committed: {problem}.")
    data = encode_checked_json(index, version=VERSION, field="index")
    require_readable(len(data), MAX_SIZE, index_key(index.id))
    return data


def decode(data: bytes, save_id: str, where: str) -> Index:
    try:
        index = decode_checked_json(data, Index, version=VERSION, where=where, field="index")
        if problem := "it belongs to another save" if index.id != save_id else _problem(index):
            raise ValueError(problem)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise CorruptCheckpointError(f"{where} is damaged: {error}.") from None
    return index


def _problem(index: Index) -> str | None:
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
    """The id of each save that has left anything at this location, with its top-level keys."""
    found: dict[str, list[str]] = {}
    for info in store.list(recursive=False):
        if match := _OURS.fullmatch(info.key):
            found.setdefault(match[1] or match[2], []).append(info.key)
    return found


def remove(store: Store, chosen: Callable[[str], bool]) -> None:
    """Delete the chosen saves, oldest first so that none is uncovered, and each one's index first."""
    for save_id, keys in sorted(saves(store).items()):
        if chosen(save_id):
            store.delete([key for key in keys if key != folder(save_id)])
            store.delete([info.key for info in store.list(folder(save_id))])
