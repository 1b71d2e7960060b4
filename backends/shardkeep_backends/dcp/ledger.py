"""What we add to a `.metadata` that we write: the state's exact form, and checksums of its bytes.

DCP's own index loses key types and empty dicts, and has no checksums. Inside the same pickle, the ledger
commits with it.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import xxhash
from msgspec import Struct

from shardkeep.backend import ITEMSIZE, Box, Catalog, CheckpointError, Entry, RawChunk, Store
from shardkeep_backends.dcp.metadata import KEY, Index, Place, damaged

logger = logging.getLogger("shardkeep")

BLOCK = 2 << 20
_VERSION = 1
_DIGEST = 8


class Ledger(Struct, frozen=True):
    describes: bytes
    """The `digest` of the index that it was written with."""
    created: float
    catalog: Catalog
    chunks: list[list[RawChunk]]
    """For each entry of the catalog."""
    notes: dict[str, Any]


def digest(entries: Iterable[Entry], places: Mapping[str, Sequence[tuple[Box, Place]]]) -> bytes:
    listing = [(e.path, e.dtype, e.shape, places[str(e.path[0])]) for e in entries]
    return xxhash.xxh3_128_digest(msgspec.msgpack.encode(listing))


def seal(ledger: Ledger) -> bytes:
    body = bytes([_VERSION]) + msgspec.msgpack.encode(ledger)
    return xxhash.xxh3_64_digest(body) + body


def unseal(index: Index, store: Store) -> Ledger | None:
    if index.ledger is None:
        return None
    where, body = store.where(KEY), index.ledger[_DIGEST:]
    if not body or xxhash.xxh3_64_digest(body) != index.ledger[:_DIGEST]:
        raise damaged(where, "it fails its checksum")
    if body[0] != _VERSION:
        raise CheckpointError(f"{where} was written by a newer release. Upgrade Shardkeep.")
    try:
        return msgspec.msgpack.decode(body[1:], type=Ledger)
    except msgspec.DecodeError as error:
        raise damaged(where, str(error)) from None


def of(index: Index, store: Store) -> Ledger | None:
    """The index's ledger, if it has one that still describes it."""
    ledger = unseal(index, store)
    if ledger is None:
        return None
    if ledger.describes != digest(index.entries, index.places):
        logger.warning(
            "%s has been changed since Shardkeep wrote it. It is read as DCP reads it, with no checksums.",
            store.where(KEY),
        )
        return None
    entries = ledger.catalog.entries
    if len(entries) != len(ledger.chunks) or not all(map(_fit, entries, ledger.chunks)):
        raise damaged(store.where(KEY), "its chunks do not fit its entries")
    return ledger


def _fit(entry: Entry, chunks: Sequence[RawChunk]) -> bool:
    dimensions = len(entry.shape) if entry.kind == "tensor" else 1
    return (entry.kind == "tensor" or len(chunks) == 1) and all(
        len(chunk.box.offsets) == len(chunk.box.sizes) == dimensions
        and min(chunk.offset, *chunk.box.offsets, *chunk.box.sizes, 0) == 0
        and chunk.block == BLOCK
        and len(chunk.checksums or ()) == -(-chunk.box.numel * ITEMSIZE.get(entry.dtype, 1) // BLOCK)
        for chunk in chunks
    )
