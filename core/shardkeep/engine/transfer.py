"""The requests with which one rank gets tensor boxes, values or a catalog from another, and their replies.

The replica exchange, gathering exports, `load(reader=k)` and `transfer` all use these messages. A request
names an entry by its index in a catalog that both ranks have.
"""

import struct
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

import msgspec
import torch
from msgspec import Struct
from torch import Tensor

from shardkeep.coordinator.peers import Peers
from shardkeep.interfaces.format import RawChunk, Reader
from shardkeep.interfaces.store import Buffer
from shardkeep.planner.boxes import Box
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.tensors.memory import (
    DTYPE_NAMES,
    DTYPES,
    bytes_as_tensor,
    copy,
    host_bytes,
    new_buffer,
    tensor_bytes,
    to_host,
)

_BOXES, _VALUES, _CATALOG = b"t", b"v", b"c"
"""The first byte of each kind of request."""
_MAX_BOXES_PER_BATCH = 2048


class WantedBox(Struct, array_like=True, gc=False):
    """A box of the entry at `index`, which the sender converts to `dtype`."""

    index: int
    box: Box
    dtype: str


Pull = tuple[int, Box, Tensor]
"""An entry's index, a box of that entry, and the tensor of the box's shape that receives the data."""
Allocate = Callable[[int, Tensor], memoryview]
"""Like `new_buffer`."""


def answer(
    request: bytes,
    find_boxes: Callable[[Sequence[WantedBox]], Iterable[Tensor]],
    find_values: Callable[[Sequence[int]], Sequence[bytes]] | None = None,
    catalog: Catalog | None = None,
    allocate: Allocate = new_buffer,
) -> Buffer:
    """Return the reply to any request of this module, with data that the other arguments look up.

    The reply for a single contiguous CPU box of the wanted dtype is the tensor's own memory, not a copy.
    """
    kind, body = request[:1], request[1:]
    if kind == _CATALOG:
        assert catalog is not None
        return msgspec.msgpack.encode(catalog)
    if kind == _VALUES:
        assert find_values is not None
        values = find_values(msgspec.msgpack.decode(body, type=list[int]))
        return bytearray().join([struct.pack(f"<{len(values)}q", *map(len, values)), *values])
    wanted = msgspec.msgpack.decode(body, type=list[WantedBox])
    boxes = [(tensor, DTYPES[w.dtype]) for w, tensor in zip(wanted, find_boxes(wanted), strict=True)]
    if len(boxes) == 1 and (view := _own_bytes(*boxes[0])) is not None:
        return view
    reply = allocate(sum(tensor.numel() * dtype.itemsize for tensor, dtype in boxes), boxes[0][0])
    start = 0
    for tensor, dtype in boxes:
        part = reply[start : start + tensor.numel() * dtype.itemsize]
        # In a batch of mixed dtypes, a tensor's bytes may start at a misaligned offset.
        if _own_bytes(tensor, dtype) is not None or start % dtype.itemsize:
            part[:] = host_bytes(to_host(tensor, dtype))
        else:
            copy(bytes_as_tensor(part, dtype).view(tensor.shape), tensor)
        start += len(part)
    return reply


def _own_bytes(tensor: Tensor, dtype: torch.dtype) -> memoryview | None:
    return tensor_bytes(tensor) if tensor.dtype == dtype else None


def batches(pulls: Iterable[Pull], limit: int) -> Iterator[list[Pull]]:
    """Split large pulls and group small ones into batches of at most `limit` bytes, one for each request."""
    batch: list[Pull] = []
    size = 0
    for index, box, tensor in pulls:
        for slab in box.slabs(limit // tensor.element_size()):
            part = tensor if slab == box else tensor.detach()[slab.within(box)]
            if batch and (size + part.nbytes > limit or len(batch) == _MAX_BOXES_PER_BATCH):
                yield batch
                batch, size = [], 0
            batch.append((index, slab, part))
            size += part.nbytes
    if batch:
        yield batch


def box_request(batch: Sequence[Pull]) -> bytes:
    """Return the request for the boxes of `batch`. The reply is their bytes, concatenated in order."""
    return _BOXES + msgspec.msgpack.encode([WantedBox(i, box, DTYPE_NAMES[t.dtype]) for i, box, t in batch])


def reply_buffer(
    batch: Sequence[Pull], allocate: Allocate = new_buffer
) -> tuple[memoryview, Callable[[], None]]:
    """Return a buffer for the reply to `box_request`, and a function that then fills the batch's tensors.

    For a batch of one contiguous CPU tensor the buffer is that tensor's memory, so nothing is copied.
    """
    if len(batch) == 1 and (memory := tensor_bytes(batch[0][2])) is not None:
        return memory, lambda: None
    buffer = allocate(sum(tensor.nbytes for *_, tensor in batch), batch[0][2])

    def unpack() -> None:
        start = 0
        for _, box, tensor in batch:
            data = buffer[start : start + tensor.nbytes]
            if (view := tensor_bytes(tensor)) is not None:
                view[:] = data
            else:
                # In a batch of mixed dtypes, a tensor's bytes may start at a misaligned offset.
                aligned = bytearray(data) if start % tensor.element_size() else data
                copy(tensor, bytes_as_tensor(aligned, tensor.dtype).view(box.sizes))
            start += tensor.nbytes

    return buffer, unpack


def pull(peers: Peers, rank: int, batch: Sequence[Pull], prefix: bytes = b"") -> None:
    """Fill the tensors of `batch` from `rank`, whose handler strips `prefix` and calls `answer`."""
    buffer, unpack = reply_buffer(batch)
    peers.ask(rank, prefix + box_request(batch), buffer)
    unpack()


def pull_values(ask: Callable[[bytes], memoryview], indexes: Sequence[int]) -> list[bytes]:
    """Return the encoded values of the entries at `indexes`. `ask` sends a request and returns the reply."""
    reply = ask(_VALUES + msgspec.msgpack.encode(indexes))
    sizes = struct.Struct(f"<{len(indexes)}q")
    offsets = accumulate(sizes.unpack_from(reply), initial=sizes.size)
    return [bytes(reply[start:end]) for start, end in pairwise(offsets)]


class RankReader(Reader):
    """Base of the readers that get their catalog and values from another rank instead of from a store."""

    def __init__(self) -> None:
        self.catalog = msgspec.msgpack.decode(self._ask(_CATALOG), type=Catalog)
        self._indexes = {entry.path: index for index, entry in enumerate(self.catalog.entries)}

    def values(self, entries: Sequence[Entry]) -> list[RawChunk | bytes]:
        return [*pull_values(self._ask, [self._indexes[entry.path] for entry in entries])]

    @abstractmethod
    def _ask(self, request: bytes) -> memoryview:
        """Send `request` to the other rank and return the reply."""
