"""The extended index that Shardkeep adds to `.metadata`: the state's exact structure, and checksums.

DCP's own index loses key types and empty dicts, and has no checksums. The extended index is stored in the
same pickle, so one put commits both.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import msgspec
import xxhash
from msgspec import Struct

from shardkeep.backend import ITEMSIZE, Box, Catalog, CheckpointError, Entry, RawChunk, Store
from shardkeep_backends.formats.common import VERSIONS, version_for
from shardkeep_backends.formats.dcp.metadata import KEY, ArchiveRange, StockIndex, damaged
from shardkeep_backends.limits import MAX_DIMENSIONS, stays_inside

logger = logging.getLogger("shardkeep")

BLOCK = 2 << 20
_DIGEST = 8


class ExtendedIndex(Struct, frozen=True):
    describes: bytes
    """The `digest` of DCP's index as it was saved, which shows whether another tool has edited it."""
    created: float
    catalog: Catalog
    chunks: list[list[RawChunk]]
    """The chunks of each entry, in the catalog's order."""
    notes: dict[str, Any]


def digest(entries: Iterable[Entry], extents: Mapping[str, Sequence[tuple[Box, ArchiveRange]]]) -> bytes:
    listing = [(e.path, e.dtype, e.shape, extents[str(e.path[0])]) for e in entries]
    return xxhash.xxh3_128_digest(msgspec.msgpack.encode(listing))


def seal(extended: ExtendedIndex) -> bytes:
    body = bytes([version_for(extended.catalog.entries)]) + msgspec.msgpack.encode(extended)
    return xxhash.xxh3_64_digest(body) + body


def unseal(index: StockIndex, store: Store) -> ExtendedIndex | None:
    """Verify and decode the extended index inside `index`. Return None if there is none."""
    if index.extended is None:
        return None
    where, body = store.where(KEY), index.extended[_DIGEST:]
    stated = index.extended[:_DIGEST]
    sealed_as = next((n for n in VERSIONS if xxhash.xxh3_64_digest(bytes([n]) + body[1:]) == stated), None)
    # The checksum covers the version. If it matches a known one, a higher stored number is damaged.
    if body and body[0] > VERSIONS[-1] and sealed_as is None:
        raise CheckpointError(
            f"{where} has format version {body[0]}, and this release reads up to version {VERSIONS[-1]}. "
            "Upgrade Shardkeep."
        )
    if not body or body[0] != sealed_as:
        raise damaged(where, "it fails its checksum")
    try:
        extended = msgspec.msgpack.decode(body[1:], type=ExtendedIndex)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise damaged(where, str(error)) from None
    keys = {chunk.key for chunks in extended.chunks for chunk in chunks}
    if outside := sorted(key for key in keys if not stays_inside(key)):
        raise damaged(where, f"the file {outside[0][:200]!r} lies outside the checkpoint")
    return extended


def validated(index: StockIndex, store: Store) -> ExtendedIndex | None:
    """Return the extended index with its chunks validated, or None if it is absent or out of date."""
    extended = unseal(index, store)
    if extended is None:
        return None
    if extended.describes != digest(index.entries, index.extents):
        logger.warning(
            "%s has been changed since Shardkeep wrote it. It is read as DCP reads it, with no checksums.",
            store.where(KEY),
        )
        return None
    entries = extended.catalog.entries
    if len(entries) != len(extended.chunks) or not all(map(_fit, entries, extended.chunks)):
        raise damaged(store.where(KEY), "its chunks do not fit its entries")
    spans = sorted(
        (chunk.key, chunk.offset, chunk.box.numel * ITEMSIZE.get(entry.dtype, 1))
        for entry, chunks in zip(entries, extended.chunks, strict=True)
        for chunk in chunks
    )
    for (key, start, size), (other, later, _) in pairwise(spans):
        if key == other and start + size > later:
            raise damaged(store.where(KEY), f"its chunks share byte {later} of {key}")
    return extended


def _fit(entry: Entry, chunks: Sequence[RawChunk]) -> bool:
    """Return whether `chunks` are well-formed, disjoint and inside `entry`."""
    storable = entry.kind == "tensor" or (entry.kind == "value" and len(chunks) == 1)
    if not storable or len(entry.shape) > MAX_DIMENSIONS:
        return False
    shape = entry.shape if entry.kind == "tensor" else chunks[0].box.sizes[:1] or (0,)
    full = Box.whole(shape)
    return all(
        len(chunk.box.offsets) == len(chunk.box.sizes) == len(shape)
        and (chunk.box == full or full.intersect(chunk.box) == chunk.box)
        and chunk.box.numel > 0
        and 0 <= chunk.offset < 1 << 62
        and chunk.block == BLOCK
        and len(chunk.checksums or ()) == -(-chunk.box.numel * ITEMSIZE.get(entry.dtype, 1) // BLOCK)
        for chunk in chunks
    ) and (len(chunks) < 2 or not Box.any_overlap(chunk.box for chunk in chunks))
