"""Reading boxes of stored tensors, as bytes."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

from shardkeep.backend import (
    ITEMSIZE,
    Box,
    Chunk,
    DecodedChunk,
    RawChunk,
    Store,
    Workers,
    missing_as_corrupt,
    read_ranges,
)
from shardkeep_backends.formats.hf.folder import Folder

Bytes = NDArray[np.uint8]

_MIN_GAP = 32 << 10
"""Reading and discarding a gap of this size costs less than another call, even from the page cache."""


def read_box(
    store: Store, name: str, dtype: str, chunks: Sequence[Chunk], box: Box, into: Bytes, window: int
) -> None:
    """Read `box` from `chunks` into `into`, shaped as the box plus a dimension for an element's bytes.

    Reads that include gaps go through a temporary buffer of at most `window` bytes.
    """
    itemsize = into.shape[-1]
    gap, most = max(store.max_gap, _MIN_GAP) // itemsize, window // itemsize
    for chunk in chunks:
        shared = chunk.box.intersect(box)
        if isinstance(chunk, DecodedChunk):
            if shared:
                into[shared.within(box)] = _decoded(chunk, shared, dtype)
            continue
        for piece in _requests(shared, chunk.box, gap, most) if shared else ():
            start, stop = piece.span(chunk.box)
            target = into[piece.within(box)]
            direct = stop - start == piece.numel and target.flags.c_contiguous
            buffer = target.reshape(-1) if direct else np.empty((stop - start) * itemsize, np.uint8)
            with missing_as_corrupt(name):
                store.read_into(chunk.key, chunk.offset + start * itemsize, [buffer.data])
            if not direct:
                strides = [*(stride * itemsize for stride in _strides(chunk.box)), 1]
                target[...] = np.ndarray(target.shape, np.uint8, buffer, strides=strides)


def read_small(folder: Folder, workers: Workers, names: Sequence[str]) -> list[bytes]:
    """Return the bytes of whole tensors. Adjacent tensors share a request, since there may be thousands."""
    tensors = [folder.tensors[name] for name in names]
    results = [np.empty((*tensor.shape, ITEMSIZE[tensor.dtype]), np.uint8) for tensor in tensors]
    wanted = [
        (chunk, name, result[chunk.box.within(Box.whole(tensor.shape))])
        for name, tensor, result in zip(names, tensors, results, strict=True)
        for chunk in tensor.chunks
        if chunk.box.numel and isinstance(chunk, RawChunk)
    ]
    for tensor, result in zip(tensors, results, strict=True):
        if isinstance(first := next(iter(tensor.chunks), None), DecodedChunk):
            result[...] = _decoded(first, first.box, tensor.dtype)
    ranges = [(chunk.key, chunk.offset, target.size) for chunk, _, target in wanted]
    found = read_ranges(folder.store, workers, ranges, max_gap=0, names=[name for _, name, _ in wanted])
    for (_, _, target), data in zip(wanted, found, strict=True):
        target[...] = np.ndarray(target.shape, np.uint8, data)
    return [result.tobytes() for result in results]


def _decoded(chunk: DecodedChunk, box: Box, dtype: str) -> Bytes:
    """Return the bytes of a tensor that a `torch.save` file does not store in row-major order."""
    import torch

    data = torch.empty((*box.sizes, ITEMSIZE[dtype]), dtype=torch.uint8, device="cpu")
    chunk.decode(box, data.view(getattr(torch, dtype)).squeeze(-1))
    return data.numpy()


def _requests(box: Box, outer: Box, gap: int, most: int) -> Iterator[Box]:
    """Cut a box of `outer` into pieces that span at most `most` elements, and skip at most `gap` at once."""
    start, stop = box.span(outer)
    cut = [dim for dim, size in enumerate(box.sizes) if size > 1]
    if not cut:
        yield box
        return
    dim, stride = cut[0], _strides(outer)[cut[0]]
    row = stop - start - (box.sizes[dim] - 1) * stride
    # The gaps between rows of the outermost dimension are the widest, so only those need checking.
    step = 1 if stride - row > gap else max((most - row) // stride + 1, 1)
    for first in range(0, box.sizes[dim], step):
        piece = box.narrow(dim, first, min(first + step, box.sizes[dim]))
        yield from _requests(piece, outer, gap, most) if step == 1 else [piece]


def _strides(box: Box) -> list[int]:
    return [prod(box.sizes[dim + 1 :]) for dim in range(len(box.sizes))]
