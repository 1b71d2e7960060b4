"""The manifest: the one object whose presence commits a checkpoint."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from shardkeep.backend import (
    Catalog,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    ObjectNotFoundError,
    Store,
)
from shardkeep_backends import checked_json
from shardkeep_backends.limits import MAX_MANIFEST, require_readable
from shardkeep_backends.safetensors_header import Count

KEY = "shardkeep.json"
VERSION = 1
FOLDER = re.compile(r"shardkeep-[0-9a-f]{32}/")
"""The folder of one save's objects."""

T = TypeVar("T")


class DataObject(Struct, array_like=True, frozen=True, gc=False):
    """One safetensors file."""

    rank: Count
    label: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_]{1,32}\Z")]
    size: Count
    header: Count
    """The bytes before the data, the length prefix included."""
    checksum: str
    """Of the header and then the table of block checksums."""
    first: Count
    last: Count
    """It holds chunks of no entry outside this range of positions in the catalog."""


class Manifest(Struct, frozen=True):
    id: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    created: float
    catalog: Catalog
    objects: list[DataObject]
    notes: dict[str, Any] = field(default_factory=dict)

    def keyed(self) -> Iterator[tuple[str, DataObject]]:
        counts: dict[int, int] = {}
        for item in self.objects:
            number = counts[item.rank] = counts.get(item.rank, -1) + 1
            yield object_key(self.id, item.rank, number, item.label), item


def folder(save_id: str) -> str:
    return f"shardkeep-{save_id}/"


def object_key(save_id: str, rank: int, number: int, label: str) -> str:
    return f"{folder(save_id)}{rank:05}-{number}-{label}.safetensors"


def damaged(store: Store, key: str, reason: object) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{store.where(key)} is damaged: {reason}. Use another copy or an earlier checkpoint."
    )


def seal(body: Struct) -> bytes:
    """`body` as JSON, in a versioned and checksummed envelope."""
    if isinstance(body, Manifest) and (lost := [record for record in body.objects if record.first < 0]):
        raise CorruptCheckpointError(f"The part of rank {lost[0].rank} lists a key that its catalog lacks.")
    encoded = msgspec.json.encode(body)
    checksum = checked_json.checksum(VERSION, encoded)
    sealed = msgspec.json.encode(
        {"format": "shardkeep", "version": VERSION, "checksum": checksum, "body": msgspec.Raw(encoded)}
    )
    require_readable(len(sealed), MAX_MANIFEST, "The manifest")
    return sealed


def unseal(store: Store, key: str, kind: type[T]) -> T:
    """The inverse of `seal`, for a stored object."""
    data = store.read(key, limit=MAX_MANIFEST)
    try:
        body = checked_json.unwrap(data, "body", VERSION, store.where(key), format="shardkeep")
        return msgspec.json.decode(body, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise damaged(store, key, error) from None


def read(store: Store) -> Manifest:
    try:
        # On some stores, an overwrite between asking for the size and reading looks like damage, once.
        with suppress(CorruptCheckpointError):
            return unseal(store, KEY, Manifest)
        return unseal(store, KEY, Manifest)
    except ObjectNotFoundError:
        raise CheckpointNotFoundError(
            f"There is no committed checkpoint at {store.uri}: it has no {KEY}. "
            "Check the URI, and that the save finished."
        ) from None
