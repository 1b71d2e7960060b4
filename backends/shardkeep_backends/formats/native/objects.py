"""Data objects: safetensors files whose last tensor holds the checksums of all the others."""

import struct
from collections.abc import Iterator, Sequence

import msgspec
import xxhash

from shardkeep.backend import (
    ITEMSIZE,
    Box,
    Buffer,
    CheckpointError,
    KeyPath,
    RawChunk,
    SaveJob,
    Store,
    WriteItem,
    dotted,
    missing_as_corrupt,
)
from shardkeep_backends.formats.common import version_for
from shardkeep_backends.formats.native.manifest import DataObject, damaged
from shardkeep_backends.limits import MAX_HEADER
from shardkeep_backends.safetensors_header import (
    CODES,
    METADATA,
    PREFIX,
    Count,
    Slot,
    decode_header,
    encode_header,
)

BLOCK = 2 << 20
_MAX_BLOCK = 64 << 20
_TABLE = "__checksums__"
_CHUNKS = "shardkeep.chunks"
_BLOCK = "shardkeep.block"

_decode_chunk_list = msgspec.json.Decoder(list[tuple[KeyPath, tuple[Count, ...]]]).decode

Contents = dict[KeyPath, list[tuple[RawChunk, int]]]
"""The chunks of each path in one object, each with its size in bytes."""


def header_of(items: Sequence[WriteItem]) -> tuple[bytes, int]:
    """Return the header of an object that holds these items, and the size of the whole object."""
    slots: dict[str, Slot] = {}
    position = blocks = 0
    for item in items:
        box, dtype = item.box, item.entry.dtype or "uint8"
        # Tensor names are only for people who open the file with other tools. Readers use the metadata.
        name = dotted(item.entry.path) or "__own__"
        if any(box.offsets):
            name += f"@{','.join(map(str, box.offsets))}"
        while name in slots or name in (_TABLE, METADATA):
            name += "'"
        code = CODES.get(dtype)
        span = (position, position := position + item.nbytes)
        slots[name] = Slot(code, box.sizes, span) if code else Slot("U8", (*box.sizes, ITEMSIZE[dtype]), span)
        blocks += -(-item.nbytes // BLOCK)
    slots[_TABLE] = Slot("U8", (8 * blocks,), (position, position + 8 * blocks))
    chunk_list = msgspec.json.encode([(item.entry.path, item.box.offsets) for item in items]).decode()
    header = encode_header(slots, {"format": "pt", _BLOCK: str(BLOCK), _CHUNKS: chunk_list})
    if len(header) > MAX_HEADER:
        raise CheckpointError(f"The keys near {dotted(items[0].entry.path)[:200]} are too long to be stored.")
    return header, len(header) + position + 8 * blocks


def write_object(
    store: Store, job: SaveJob, key: str, rank: int, label: str, items: Sequence[WriteItem]
) -> tuple[DataObject, list[int]]:
    """Return the object's record, and the checksums of its blocks."""
    header, size = header_of(items)
    checksums: list[int] = []
    digest = xxhash.xxh3_64(header)

    def content() -> Iterator[Buffer]:
        yield header
        yield from job.stream(items, checksums, BLOCK)
        table = struct.pack(f"<{len(checksums)}Q", *checksums)
        digest.update(table)
        yield table

    store.put(key, content(), size=size)
    first, last = span_of(items)
    version = version_for(item.entry for item in items)
    return DataObject(
        rank, label, size, len(header), digest.hexdigest(), first, last, version=version
    ), checksums


def span_of(items: Sequence[WriteItem]) -> tuple[int, int]:
    """Return the first and the last catalog position of the items."""
    indexes = [item.index for item in items if item.entry.path] or [0]
    return min(indexes), max(indexes)


def read_contents(store: Store, key: str, record: DataObject) -> Contents:
    """Read and verify an object's header and checksum table, and return its chunks."""
    try:
        if not PREFIX < record.header <= min(record.size, MAX_HEADER + PREFIX):
            raise ValueError("its header has an impossible size")
        with missing_as_corrupt():
            header = store.read_range(key, 0, record.header)
        slots, metadata = decode_header(memoryview(header)[PREFIX:])
        start, stop = slots.pop(_TABLE).data_offsets
        if record.header + stop != record.size or not 0 <= stop - start <= min(8 * start, MAX_HEADER):
            raise ValueError("its header does not match its size")
        with missing_as_corrupt():
            table = store.read_range(key, record.header + start, stop - start)
        digest = xxhash.xxh3_64(header)
        digest.update(table)
        if digest.hexdigest() != record.checksum:
            raise ValueError("its header or its table of checksums fails the checksum")
        # Reading the table succeeded, so the file really contains all chunks that end before the table.
        if start != sum(slot.data_offsets[1] - slot.data_offsets[0] for slot in slots.values()):
            raise ValueError("its tensors do not add up to its size")
        return _contents(key, record.header, slots, metadata, struct.unpack(f"<{len(table) // 8}Q", table))
    except (ValueError, KeyError, struct.error, msgspec.DecodeError, RecursionError) as error:
        raise damaged(
            store, key, f"its header lacks {error}" if isinstance(error, KeyError) else error
        ) from None


def _contents(
    key: str, start: int, slots: dict[str, Slot], metadata: dict[str, str], table: tuple[int, ...]
) -> Contents:
    block = int(metadata[_BLOCK])
    if not 0 < block <= _MAX_BLOCK or block % 16:
        raise ValueError(f"its block size is {block}")
    contents: Contents = {}
    used = position = 0
    for slot, (path, offsets) in zip(slots.values(), _decode_chunk_list(metadata[_CHUNKS]), strict=True):
        begin, end = slot.data_offsets
        if not position == begin < end or len(offsets) > len(slot.shape):
            raise ValueError(f"the offsets of {dotted(path)[:200]} do not fit its shape and its neighbours")
        position = end
        checksums = table[used : (used := used + -(-(end - begin) // block))]
        sizes = slot.shape[: len(offsets)]
        chunk = RawChunk(
            Box(offsets, sizes) if any(offsets) else Box.whole(sizes), key, start + begin, checksums, block
        )
        contents.setdefault(path, []).append((chunk, end - begin))
    if used != len(table):
        raise ValueError("its table of checksums has the wrong length")
    return contents
