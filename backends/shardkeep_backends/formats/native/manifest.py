"""The manifest: the one object whose presence commits a checkpoint."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType, field
from msgspec.structs import astuple, replace

from shardkeep.backend import (
    Catalog,
    CorruptCheckpointError,
    KeyPath,
    ObjectNotFoundError,
    Store,
    decode_checked_json,
    encode_checked_json,
)
from shardkeep_backends.formats.common import VERSIONS, not_committed
from shardkeep_backends.limits import MAX_MANIFEST, require_readable
from shardkeep_backends.safetensors_header import Count

KEY = "shardkeep.json"
FOLDER = re.compile(r"shardkeep-[0-9a-f]{32}/")
"""The folder of one save's objects."""

T = TypeVar("T")


class DataObject(Struct, array_like=True, frozen=True, gc=False):
    """The manifest's record of one safetensors file."""

    rank: Count
    label: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_]{1,32}\Z")]
    size: Count
    header: Count
    """The bytes before the data, the length prefix included."""
    checksum: str
    """The checksum of the header followed by the table of block checksums."""
    first: Count
    last: Count
    """The object holds chunks only of entries at catalog positions `first` to `last`, inclusive."""
    digest: str = ""
    """For an object that an incremental save may reuse: the XXH3-128 of its header and its chunks."""
    reuses: Count = 0
    """How many saves in a row have reused the object since it was written."""
    version: Count = 1
    """The format version that the object's entries need. The catalog does not list per-rank entries."""


class Manifest(Struct, frozen=True):
    id: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    created: float
    catalog: Catalog
    objects: list[DataObject]
    notes: dict[str, Any] = field(default_factory=dict)
    unchanged: list[Count] | UnsetType = UNSET
    """The catalog positions of the entries that an incremental save found unchanged, on any rank."""

    @property
    def version(self) -> int:
        return max((record.version for record in self.objects), default=1)

    def keyed(self) -> Iterator[tuple[str, DataObject]]:
        """Yield each data object's key and record."""
        counts: dict[int, int] = {}
        for item in self.objects:
            number = counts[item.rank] = counts.get(item.rank, -1) + 1
            yield object_key(self.id, item.rank, number, item.label), item


class Positions(dict[KeyPath, int]):
    """Maps a path to its position in the catalog, or to that of its enclosing `own` entry, or else to -1."""

    def __init__(self, catalog: Catalog) -> None:
        super().__init__((entry.path, position) for position, entry in enumerate(catalog.entries))

    def __missing__(self, path: KeyPath) -> int:
        return next((self[path[:n]] for n in range(1, len(path)) if path[:n] in self), -1)


def folder(save_id: str) -> str:
    return f"shardkeep-{save_id}/"


def object_key(save_id: str, rank: int, number: int, label: str) -> str:
    return f"{folder(save_id)}{rank:05}-{number}-{label}.safetensors"


def damaged(store: Store, key: str, reason: object) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{store.where(key)} is damaged: {reason}. Use another copy or an earlier checkpoint."
    )


def seal(body: Struct) -> bytes:
    """Encode `body` as JSON with a format version and a checksum."""
    if isinstance(body, Manifest) and (lost := [record for record in body.objects if record.first < 0]):
        raise CorruptCheckpointError(f"The part of rank {lost[0].rank} lists a key that its catalog lacks.")
    version = 1
    if isinstance(body, Manifest):
        version = body.version
        # A row has its last three items only if it needs them, so that a plain save writes the original rows.
        rows: list[Any] = [
            record if record.version > 1 else astuple(record)[: -1 if record.digest else -3]
            for record in body.objects
        ]
        body = replace(body, objects=rows)
    sealed = encode_checked_json(body, version=version, format="shardkeep")
    require_readable(len(sealed), MAX_MANIFEST, "The manifest")
    return sealed


def unseal(store: Store, key: str, kind: type[T]) -> T:
    """Read the object `key`, verify it, and decode it as `kind`."""
    data = store.read(key, limit=MAX_MANIFEST)
    try:
        return decode_checked_json(data, kind, version=VERSIONS, where=store.where(key), format="shardkeep")
    except ValueError as error:
        raise damaged(store, key, error) from None


def read(store: Store) -> Manifest:
    """Read `shardkeep.json`, ignoring epoch copies."""
    try:
        # Some stores fetch the size and the bytes in separate requests. An overwrite between the two looks
        # like damage, so the read is tried twice.
        with suppress(CorruptCheckpointError):
            return unseal(store, KEY, Manifest)
        return unseal(store, KEY, Manifest)
    except ObjectNotFoundError:
        raise not_committed(store, KEY) from None
