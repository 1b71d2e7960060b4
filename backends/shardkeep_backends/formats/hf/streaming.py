"""Writes each weight file sequentially, while idle threads prefetch its next tensors from other ranks."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING

from shardkeep.backend import ITEMSIZE, Buffer, FormatContext, SaveJob
from shardkeep_backends.formats.hf.headers import make_header
from shardkeep_backends.formats.hf.outputs import Output, Piece, alignment_order

if TYPE_CHECKING:
    from torch import Tensor

_SMALL = 256 << 10
"""Tensors with fewer bytes are concatenated, because the copy costs less than one store write each."""
_MAX_PIECES = 2048


class FileStream:
    """Produces the bytes of one safetensors file: the header, then the tensors, fetched in batches.

    The writing thread fetches each batch itself, unless another thread has already claimed it in `prefetch`.
    """

    def __init__(
        self, job: SaveJob, outputs: Sequence[Output], metadata: Mapping[str, str], batch_bytes: int
    ) -> None:
        self._job = job
        self._outputs = sorted(outputs, key=lambda o: (o.result is not None, alignment_order(o.nbytes)))
        self._header, self.size = make_header(((o.name, o.dtype, o.shape) for o in self._outputs), metadata)
        self._fetches = (partial(self._fetch, batch) for batch in self._batches(batch_bytes))
        self._prefetched: deque[tuple[Future[list[Buffer]], threading.Event]] = deque()
        self._lock = threading.Lock()
        self._started = threading.Event()

    def start(self) -> Iterator[Buffer]:
        """Return an iterator over the file's bytes. The caller must call `close` afterwards."""
        self._started.set()
        return self._content()

    def _content(self) -> Iterator[Buffer]:
        yield self._header
        while True:
            with self._lock:
                fetch = None if self._prefetched else next(self._fetches, None)
                if fetch is None and not self._prefetched:
                    break
            if fetch is not None:
                yield from fetch()
            else:
                yield from self._prefetched[0][0].result()
                self._prefetched.popleft()[1].set()
        yield from _buffers([output.result() for output in self._outputs if output.result])

    def prefetch(self) -> bool:
        """Fetch the next batch, and block until it is written. Return False if there is nothing to fetch.

        Blocking limits memory to one batch for each thread.
        """
        fetched: Future[list[Buffer]] = Future()
        written = threading.Event()
        # The write task is scheduled before this one, but never starts if another task has failed.
        if not self._started.wait(1):
            return False
        with self._lock:
            if (fetch := next(self._fetches, None)) is None:
                return False
            self._prefetched.append((fetched, written))
        try:
            fetched.set_result(fetch())
        except BaseException as error:
            fetched.set_exception(error)
            raise
        written.wait()
        return True

    def close(self) -> None:
        """Stop fetching and unblock the threads that wait in `prefetch`, even if the file is unfinished."""
        with self._lock:
            self._fetches.close()
            while self._prefetched:
                self._prefetched.popleft()[1].set()

    def _batches(self, limit: int) -> Iterator[list[Piece]]:
        batch: list[Piece] = []
        filled = 0
        for piece in (piece for output in self._outputs for piece in output.pieces()):
            size = piece.box.numel * ITEMSIZE[piece.entry.dtype]
            if batch and (filled + size > limit or len(batch) == _MAX_PIECES):
                yield batch
                batch, filled = [], 0
            batch.append(piece)
            filled += size
        if batch:
            yield batch

    def _fetch(self, batch: list[Piece]) -> list[Buffer]:
        tensors = self._job.fetch([(piece.entry, piece.box) for piece in batch])
        return _buffers([p.encode(t) if p.encode else t for p, t in zip(batch, tensors, strict=True)])


def write_files(
    context: FormatContext, streams: Mapping[str, FileStream], *, exclusive: bool = False
) -> None:
    """Write each stream to its key. Worker threads with no file to write prefetch for the other threads."""

    def write(key: str, stream: FileStream) -> None:
        try:
            context.store.put(key, stream.start(), size=stream.size, exclusive=exclusive)
        finally:
            stream.close()

    def prefetch_all(turn: int) -> None:
        waiting = deque(streams.values())
        waiting.rotate(turn)
        while waiting:
            if (stream := waiting.popleft()).prefetch():
                waiting.append(stream)

    tasks: list[Callable[[], None]] = [partial(write, *pair) for pair in streams.items()]
    tasks += [partial(prefetch_all, turn) for turn in range(context.workers.threads - 1 if streams else 0)]
    context.workers.run(tasks)


def _buffers(tensors: Sequence[Tensor]) -> list[Buffer]:
    """Return the tensors' bytes as buffers, concatenating consecutive small tensors."""
    buffers: list[Buffer] = []
    for view in (_bytes_of(tensor) for tensor in tensors if tensor.numel()):
        if len(view) >= _SMALL:
            buffers.append(view)
        elif buffers and isinstance(buffers[-1], bytearray):
            buffers[-1] += view
        else:
            buffers.append(bytearray(view))
    return buffers


def _bytes_of(tensor: Tensor) -> memoryview:
    import numpy
    import torch

    flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
    # Tensor.numpy() would make the storage non-resizable for good, and FSDP resizes parameter storage.
    return numpy.from_dlpack(flat.view(torch.uint8)).data
