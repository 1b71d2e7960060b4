"""Cutting a stream into parts that can be sent again, within a memory budget."""

import mmap
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from shardkeep.backend import Buffer, FileDescriptor
from shardkeep_backends.stores.object_store.failures import Cause, RequestFailure

BLOCK = 1 << 20
_SEND_SIZE = 256 << 10
POLL_SECONDS = 0.1


class BlockPool:
    """A fixed number of memory blocks. They are reused because page faults cost more than the copy."""

    def __init__(self, memory: int) -> None:
        self.capacity = max(1, memory // BLOCK)
        self._unallocated = self.capacity
        self._free: list[memoryview] = []
        self._queue: deque[object] = deque()
        self._changed = threading.Condition()

    def take(self, count: int, waiting: Callable[[], None]) -> list[memoryview]:
        """Wait for `count` blocks, calling `waiting` meanwhile.

        The blocks are taken all at once, so threads cannot deadlock while each holds some. Callers are served
        in order of arrival, so none starves.
        """
        turn = object()
        with self._changed:
            self._queue.append(turn)
            try:
                while self._queue[0] is not turn or len(self._free) + self._unallocated < count:
                    self._changed.wait(POLL_SECONDS)
                    waiting()
                while len(self._free) < count:
                    self._free.append(memoryview(mmap.mmap(-1, BLOCK, flags=mmap.MAP_PRIVATE)))
                    self._unallocated -= 1
                return [self._free.pop() for _ in range(count)]
            finally:
                self._queue.remove(turn)
                self._changed.notify_all()

    def give_back(self, blocks: list[memoryview]) -> None:
        with self._changed:
            self._free += blocks
            self._changed.notify_all()

    def clear(self) -> None:
        with self._changed:
            self._unallocated += len(self._free)
            self._free.clear()


@dataclass(eq=False)
class Part:
    """Consecutive bytes of an object: in blocks of the pool, or in a file if the pool is too small."""

    number: int
    offset: int
    _pool: BlockPool
    _blocks: list[memoryview]
    _file: FileDescriptor | None = None
    size: int = 0
    last: bool = False

    def append(self, data: memoryview) -> None:
        while data.nbytes:
            if self._file:
                with _spilling():
                    count = os.pwrite(self._file.fileno(), data, self.size)
            else:
                index, start = divmod(self.size, BLOCK)
                count = min(BLOCK - start, data.nbytes)
                self._blocks[index][start : start + count] = data[:count]
            self.size += count
            data = data[count:]

    def piece(self, start: int, most: int) -> memoryview:
        """Return up to `most` bytes from `start` on. The result is empty only at the end of the part."""
        count = min(most, self.size - start)
        if count <= 0:
            return memoryview(b"")
        if self._file:
            return memoryview(os.pread(self._file.fileno(), min(count, BLOCK), start))
        index, start = divmod(start, BLOCK)
        return self._blocks[index][start : start + count]

    def release(self) -> None:
        blocks, self._blocks = self._blocks, []
        self._pool.give_back(blocks)
        if self._file:
            self._file.close()


class PartBody:
    """A part as a request's body. botocore reads it as a file, and aiohttp then sends it with no copy."""

    def __init__(self, part: Part, on_read: Callable[[], None], start: int = 0) -> None:
        self._part = part
        self._on_read = on_read
        self._start = self._position = start

    def read(self, size: int | None = -1) -> Buffer:
        if size is None or size < 0:
            return b"".join(iter(lambda: self.read(BLOCK), b""))
        piece = self._part.piece(self._position, size)
        self._position += piece.nbytes
        self._on_read()
        return piece if piece.nbytes else b""

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._part.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    async def __aiter__(self) -> AsyncIterator[Buffer]:
        # Each iteration starts afresh, because aiohttp may resend a request whose connection was reset.
        body = PartBody(self._part, self._on_read, self._start)
        while piece := body.read(_SEND_SIZE):
            yield piece


def cut(
    data: Iterable[Buffer],
    size: int | None,
    part_size: Callable[[int], int],
    pool: BlockPool,
    spool_dir: str | None,
    waiting: Callable[[], None],
) -> Iterator[Part]:
    """Yield the stream as one or more parts, which the caller must release.

    `part_size` maps a part's number, starting at 1, to its size. The last part is yielded only after the
    stream has ended without error, so it is safe for sending that part to publish the object.
    """
    views = (memoryview(buffer).cast("B") for buffer in data if len(buffer))
    pending = next(views, None)
    number, offset = 1, 0
    while True:
        room = part_size(number) if size is None else min(part_size(number), size - offset)
        needed = -(-room // BLOCK)
        spills = needed > pool.capacity
        # A part that spills to a file also reserves a third of the pool, which limits the number of such
        # files.
        blocks = pool.take(-(-pool.capacity // 3) if spills else needed, waiting)
        part = Part(number, offset, pool, blocks)
        try:
            if spills:
                part = Part(number, offset, pool, blocks, _spill_file(spool_dir))
            while pending is not None and part.size < room:
                count = room - part.size
                part.append(pending[:count])
                pending = pending[count:] if count < pending.nbytes else next(views, None)
            part.last = pending is None
            number, offset = number + 1, offset + part.size
            if size is not None and part.last != (offset == size):
                got = offset if part.last else "more"
                raise RequestFailure(Cause.OTHER, f"it was declared as {size} bytes, and got {got}")
        except BaseException:
            part.release()
            raise
        yield part
        if part.last:
            return


def _spill_file(folder: str | None) -> FileDescriptor:
    with _spilling():
        if folder:
            folder = os.path.expanduser(folder)
            try:
                folder = str(Path(folder).absolute())
            except FileNotFoundError:
                raise OSError(f"{folder} is relative, and the working directory has been deleted") from None
            os.makedirs(folder, exist_ok=True)
        return FileDescriptor.temporary(folder)


@contextmanager
def _spilling() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RequestFailure(
            Cause.OTHER,
            f"its parts exceed the memory budget, and cannot be kept on disk ({error}). "
            "Raise the option memory_budget, or set spool_dir to a folder with free space",
        ) from error
