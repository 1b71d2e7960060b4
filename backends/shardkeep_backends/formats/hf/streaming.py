"""Writing whole files from start to end, while spare threads fetch what comes next."""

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
"""Below this, copying tensors together costs less than a call to the store for each."""
_MAX_PIECES = 2048


class FileStream:
    """One file's bytes. Its writer makes each step itself, unless a helper has got there first."""

    def __init__(
        self, job: SaveJob, outputs: Sequence[Output], metadata: Mapping[str, str], step: int
    ) -> None:
        self._job = job
        self._outputs = sorted(outputs, key=lambda o: (o.result is not None, alignment_order(o.nbytes)))
        self._header, self.size = make_header(((o.name, o.dtype, o.shape) for o in self._outputs), metadata)
        self._steps = (partial(self._fetch, batch) for batch in self._batches(step))
        self._ahead: deque[tuple[Future[list[Buffer]], threading.Event]] = deque()
        self._lock = threading.Lock()
        self._started = threading.Event()

    def start(self) -> Iterator[Buffer]:
        """The bytes. Whoever calls this must also call `close`."""
        self._started.set()
        return self._content()

    def _content(self) -> Iterator[Buffer]:
        yield self._header
        while True:
            with self._lock:
                step = None if self._ahead else next(self._steps, None)
                if step is None and not self._ahead:
                    break
            if step is not None:
                yield from step()
            else:
                yield from self._ahead[0][0].result()
                self._ahead.popleft()[1].set()
        yield from _buffers([output.result() for output in self._outputs if output.result])

    def help(self) -> bool:
        """Make the next step, and hold it until it is written. False when none is left."""
        made: Future[list[Buffer]] = Future()
        written = threading.Event()
        # A thread has taken up the writing by now, but after a failure elsewhere it never starts.
        if not self._started.wait(1):
            return False
        with self._lock:
            if (step := next(self._steps, None)) is None:
                return False
            self._ahead.append((made, written))
        try:
            made.set_result(step())
        except BaseException as error:
            made.set_exception(error)
            raise
        written.wait()
        return True

    def close(self) -> None:
        """Release the helpers, whether or not the file was finished."""
        with self._lock:
            self._steps.close()
            while self._ahead:
                self._ahead.popleft()[1].set()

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
    """Put each stream under its key. Threads for which there is no file help with those still open."""

    def write(key: str, stream: FileStream) -> None:
        try:
            context.store.put(key, stream.start(), size=stream.size, exclusive=exclusive)
        finally:
            stream.close()

    def assist(turn: int) -> None:
        waiting = deque(streams.values())
        waiting.rotate(turn)
        while waiting:
            if (stream := waiting.popleft()).help():
                waiting.append(stream)

    tasks: list[Callable[[], None]] = [partial(write, *pair) for pair in streams.items()]
    tasks += [partial(assist, turn) for turn in range(context.workers.threads - 1 if streams else 0)]
    context.workers.run(tasks)


def _buffers(tensors: Sequence[Tensor]) -> list[Buffer]:
    """The tensors' bytes, with runs of small ones joined."""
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
    # Tensor.numpy() would forbid resizing the storage from then on, and FSDP resizes its parameters'.
    return numpy.from_dlpack(flat.view(torch.uint8)).data
