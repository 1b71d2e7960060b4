"""Reading boxes of stored tensors, as bytes."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from shardkeep.backend import (
    ITEMSIZE,
    Box,
    CorruptCheckpointError,
    ObjectNotFoundError,
    ObjectTooShortError,
    RawChunk,
    Store,
    Workers,
)
from shardkeep_backends.formats.hf.folder import Folder

Bytes = NDArray[np.uint8]

_MIN_GAP = 32 << 10
"""Even from the page cache, reading through this much costs less than another call."""


def read_box(store: Store, name: str, chunks: Sequence[RawChunk], box: Box, into: Bytes, window: int) -> None:
    """Fill `into`, shaped as the box with one more dimension for the bytes of an element.

    What is read only to be skipped goes through a buffer of at most `window` bytes.
    """
    itemsize = into.shape[-1]
    gap, most = max(store.max_gap, _MIN_GAP) // itemsize, window // itemsize
    for chunk in chunks:
        shared = chunk.box.intersect(box)
        for piece in _requests(shared, chunk.box, gap, most) if shared else ():
            start, stop = piece.span(chunk.box)
            target = into[piece.within(box)]
            direct = stop - start == piece.numel and target.flags.c_contiguous
            buffer = target.reshape(-1) if direct else np.empty((stop - start) * itemsize, np.uint8)
            _read(store, name, chunk.key, chunk.offset + start * itemsize, buffer)
            if not direct:
                strides = [*(stride * itemsize for stride in _strides(chunk.box)), 1]
                target[...] = np.ndarray(target.shape, np.uint8, buffer, strides=strides)


def read_small(folder: Folder, workers: Workers, names: Sequence[str]) -> list[bytes]:
    """Whole tensors. There may be one for each of many thousand weights, so neighbours share a request."""
    tensors = [folder.tensors[name] for name in names]
    results = [np.empty((*tensor.shape, ITEMSIZE[tensor.dtype]), np.uint8) for tensor in tensors]
    wanted = [
        (chunk, name, result[chunk.box.within(Box.whole(tensor.shape))])
        for name, tensor, result in zip(names, tensors, results, strict=True)
        for chunk in tensor.chunks
        if chunk.box.numel
    ]
    runs: list[list[tuple[RawChunk, str, Bytes]]] = []
    end = None
    for chunk, name, target in sorted(wanted, key=lambda item: (item[0].key, item[0].offset)):
        if (chunk.key, chunk.offset) != end:
            runs.append([])
        runs[-1].append((chunk, name, target))
        end = (chunk.key, chunk.offset + target.size)

    def read_run(run: list[tuple[RawChunk, str, Bytes]]) -> None:
        first, name, _ = run[0]
        buffer = np.empty(sum(target.size for _, _, target in run), np.uint8)
        _read(folder.store, name, first.key, first.offset, buffer)
        for chunk, _, target in run:
            target[...] = np.ndarray(target.shape, np.uint8, buffer, chunk.offset - first.offset)

    workers.run([partial(read_run, run) for run in runs])
    return [result.tobytes() for result in results]


def _requests(box: Box, outer: Box, gap: int, most: int) -> Iterator[Box]:
    """Cut a box of `outer` into pieces that span at most `most` elements, and skip at most `gap` at once."""
    start, stop = box.span(outer)
    cut = [dim for dim, size in enumerate(box.sizes) if size > 1]
    if not cut:
        yield box
        return
    dim, stride = cut[0], _strides(outer)[cut[0]]
    row = stop - start - (box.sizes[dim] - 1) * stride
    # The holes between the outermost rows are the widest.
    step = 1 if stride - row > gap else max((most - row) // stride + 1, 1)
    for first in range(0, box.sizes[dim], step):
        piece = box.narrow(dim, first, min(first + step, box.sizes[dim]))
        yield from _requests(piece, outer, gap, most) if step == 1 else [piece]


def _strides(box: Box) -> list[int]:
    strides = [1]
    for size in box.sizes[:0:-1]:
        strides.insert(0, strides[0] * size)
    return strides


def _read(store: Store, name: str, key: str, offset: int, buffer: Bytes) -> None:
    try:
        store.read_into(key, offset, [buffer.data])
    except (ObjectNotFoundError, ObjectTooShortError) as error:
        raise CorruptCheckpointError(
            f"{error} It holds {name}. The checkpoint is damaged, or was replaced or removed during the read."
        ) from None
