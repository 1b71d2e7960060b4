"""Boxes of tensors between ranks: small ones batched, large ones in slabs, received in place."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec
from msgspec import Struct
from torch import Tensor

from shardkeep.coordinator.peers import Peers
from shardkeep.interfaces.store import Buffer
from shardkeep.planner.boxes import Box
from shardkeep.tensors.memory import (
    DTYPE_NAMES,
    DTYPES,
    bytes_as_tensor,
    copy,
    host_bytes,
    tensor_bytes,
    to_host,
)

_MAX_BATCH = 2048


class Ask(Struct, array_like=True, gc=False):
    """A box of the entry that both sides know as `index`, converted to `dtype`."""

    index: int
    box: Box
    dtype: str


Pull = tuple[int, Box, Tensor]
"""An entry's index, a box of it, and the tensor of that size that receives it."""


def batches(pulls: Iterable[Pull], limit: int) -> Iterator[list[Pull]]:
    """Cut and group pulls into requests of at most `limit` bytes."""
    batch: list[Pull] = []
    size = 0
    for index, box, tensor in pulls:
        for slab in box.slabs(limit // tensor.element_size()):
            part = tensor if slab == box else tensor.detach()[slab.within(box)]
            if batch and (size + part.nbytes > limit or len(batch) == _MAX_BATCH):
                yield batch
                batch, size = [], 0
            batch.append((index, slab, part))
            size += part.nbytes
    if batch:
        yield batch


def pull(peers: Peers, rank: int, batch: Sequence[Pull], prefix: bytes = b"") -> None:
    """Fill one batch from `rank`, whose handler passes what follows `prefix` to `answer`."""
    request = prefix + msgspec.msgpack.encode([Ask(i, box, DTYPE_NAMES[t.dtype]) for i, box, t in batch])
    if len(batch) == 1 and (view := tensor_bytes(batch[0][2])) is not None:
        peers.ask(rank, request, view)
        return
    received = peers.ask(rank, request)
    for _, box, tensor in batch:
        data, received = received[: tensor.nbytes], received[tensor.nbytes :]
        if (view := tensor_bytes(tensor)) is not None:
            view[:] = data
        else:
            # In a batch of mixed dtypes the bytes may be misaligned for this one.
            copy(
                tensor,
                bytes_as_tensor(data if len(batch) == 1 else bytearray(data), tensor.dtype).view(box.sizes),
            )


def answer(request: bytes, find: Callable[[Sequence[Ask]], Iterable[Tensor]]) -> Buffer:
    """The bytes for a `pull`, given a way to find the tensor for each box."""
    asks = msgspec.msgpack.decode(request, type=list[Ask])
    views = [host_bytes(to_host(t, DTYPES[ask.dtype])) for ask, t in zip(asks, find(asks), strict=True)]
    return views[0] if len(views) == 1 else bytearray().join(views)
