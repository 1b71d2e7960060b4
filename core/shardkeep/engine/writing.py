"""From write items to a stream of buffers, hashed on the way."""

from collections.abc import Iterator, Sequence

from torch import Tensor
from xxhash import xxh3_64, xxh3_64_intdigest

from shardkeep.interfaces.format import WriteItem
from shardkeep.interfaces.store import Buffer
from shardkeep.planner.boxes import Box
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.tensors.memory import (
    DTYPES,
    bytes_as_tensor,
    copy,
    host_bytes,
    new_buffer,
    tensor_bytes,
    to_host,
)

_SMALL = 128 << 10
"""Items smaller than this are copied into one buffer, which is cheaper than a write for each."""
_BUFFER = 1 << 20
"""The size of that buffer: small enough to stay in the CPU cache between hashing and writing."""


def item_tensor(item: WriteItem, box: Box) -> Tensor:
    """Return a box of a tensor item. The item's data is a tensor, or a function that reads a box."""
    data = item.data
    if not isinstance(data, Tensor):
        part: Tensor = data(box)
        return part
    return to_host(data if box == item.box else data.detach()[box.within(item.box)], DTYPES[item.entry.dtype])


def stream(
    items: Sequence[WriteItem], slab: int, checksums: list[int] | None, block: int
) -> Iterator[Buffer]:
    """See `SaveJob.stream`."""
    small = min(_SMALL, block) if checksums is not None else _SMALL
    batch: list[Buffer] = []
    batched = 0
    scratch: memoryview | None = None
    for item in items:
        if not item.nbytes:
            continue
        view = _view(item)
        if item.nbytes <= small:
            if view is None:
                view = host_bytes(item_tensor(item, item.box))
            if checksums is not None:
                checksums.append(xxh3_64_intdigest(view))
            batch.append(view)
            batched += item.nbytes
            if batched < _BUFFER:
                continue
        if batch:
            yield b"".join(batch)
            batch, batched = [], 0
        if item.nbytes > small:
            if view is None and scratch is None and isinstance(item.data, Tensor):
                scratch = new_buffer(slab, item.data)
            views = iter([view]) if view is not None else _slabs(item, slab, scratch)
            yield from _hashed(views, checksums, block if checksums is not None else _BUFFER)
    if batch:
        yield b"".join(batch)


def _slabs(item: WriteItem, slab: int, scratch: memoryview | None) -> Iterator[memoryview]:
    """Yield the bytes of a tensor item in pieces, for an item that cannot be written from its own memory."""
    dtype = item.entry.dtype
    for box in item.box.slabs(slab // ITEMSIZE[dtype]):
        if scratch is None or not isinstance(item.data, Tensor):
            yield host_bytes(item_tensor(item, box))
            continue
        view = scratch[: box.numel * ITEMSIZE[dtype]]
        copy(bytes_as_tensor(view, DTYPES[dtype]).view(box.sizes), item.data.detach()[box.within(item.box)])
        yield view


def _view(item: WriteItem) -> memoryview | None:
    data = item.data
    if isinstance(data, Tensor):
        return tensor_bytes(data) if data.dtype == DTYPES[item.entry.dtype] else None
    return memoryview(data) if isinstance(data, bytes) else None


def _hashed(views: Iterator[memoryview], checksums: list[int] | None, block: int) -> Iterator[memoryview]:
    digest, filled = xxh3_64(), 0
    for view in views:
        while view:
            piece, view = view[: block - filled], view[block - filled :]
            filled = (filled + len(piece)) % block
            if checksums is not None:
                digest.update(piece)
                if not filled:
                    checksums.append(digest.intdigest())
                    digest.reset()
            yield piece
    if filled and checksums is not None:
        checksums.append(digest.intdigest())
