"""I/O threads and the memory budget.

The budget is kept by construction, with no lock to wait on: the number of threads that may hold a
buffer is fixed, and so is the size of a buffer.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from shardkeep.coordinator.operation import IoThread, Operation
from shardkeep.interfaces.store import Buffer, ObjectInfo, ReadInto, Store, TransparentWrapper

T = TypeVar("T")

_MIN_SLAB = 1 << 20
_MAX_SLAB = 16 << 20
_SLABS_PER_THREAD = 2
_SLABS_FOR_PEERS = 6
"""Buffers for traffic between ranks: two each for two serving threads, one each for two requesting."""

_inside = threading.local()


class Pool:
    """Implements `backend.Workers` for one operation, within half of the `memory_budget` option."""

    def __init__(self, operation: Operation, options: Mapping[str, Any], concurrency: int) -> None:
        budget = options["memory_budget"] // 2
        most = (budget // _MIN_SLAB - _SLABS_FOR_PEERS) // _SLABS_PER_THREAD
        self.threads: int = max(1, min(options["threads"] or concurrency, most))
        share = budget // (self.threads * _SLABS_PER_THREAD + _SLABS_FOR_PEERS)
        self.slab: int = min(_MAX_SLAB, max(share // _MIN_SLAB, 1) * _MIN_SLAB)
        self._operation = operation

    def tick(self) -> None:
        if cleaning := getattr(_inside, "cleaning", None):
            cleaning.tick()
            return
        self._operation.tick()
        if getattr(_inside, "errors", None):
            raise _Cancelled

    def run(self, tasks: Sequence[Callable[[], T]], threads: int | None = None) -> list[T]:
        if getattr(_inside, "errors", None) is not None or getattr(_inside, "cleaning", None):
            # Nested tasks run in the current thread, so that the number of threads and buffers stays fixed.
            return [task() for task in tasks]
        results: list[Any] = [None] * len(tasks)
        errors: list[BaseException] = []
        indexes = itertools.count()

        def work() -> None:
            _inside.errors = errors
            try:
                while (index := next(indexes)) < len(tasks):
                    self.tick()
                    results[index] = tasks[index]()
            except BaseException as error:
                errors.append(error)
            finally:
                _inside.errors = None

        def work_together() -> list[T]:
            _in_threads([work] * min(threads or self.threads, len(tasks)))
            if errors:
                raise errors[0]
            return results

        return self._operation.watch(work_together) if tasks else []

    def side_by_side(self, tasks: Sequence[Callable[[], object]]) -> None:
        """Run a few tasks all at once. Each may use `run`. An error in one fails the operation."""

        def work(task: Callable[[], object]) -> None:
            try:
                task()
            except BaseException as error:
                self._operation.fail(error)

        self._operation.watch(lambda: _in_threads([partial(work, task) for task in tasks]))
        self.tick()

    def clean_up(self, task: Callable[[], object]) -> None:
        """Run a clean-up task, even after the operation has failed. Its error does not fail the operation.

        If the task calls `run`, those tasks run in its own thread.
        """
        cleaning = self._operation.aside()

        def work() -> None:
            _inside.cleaning = cleaning
            task()

        cleaning.watch(work)


class _Cancelled(Exception):
    """Stops a task because another has failed."""


def _in_threads(tasks: Sequence[Callable[[], None]]) -> None:
    others = [IoThread(task) for task in tasks[1:]]
    for thread in others:
        thread.start()
    if tasks:
        tasks[0]()
    for thread in others:
        thread.join()


class MeteredStore(TransparentWrapper):
    """Counts bytes, and reports each step as progress. Once the operation has failed, I/O stops."""

    def __init__(self, inner: Store, tick: Callable[[], None]) -> None:
        super().__init__(inner)
        self.tick = tick
        self.guard: Callable[[], None] = lambda: None
        """Called just before each put or delete takes effect. If it raises, the request is not made."""
        self.bytes_read = 0
        self.bytes_written = 0
        self.bytes_reused = 0
        self._lock = threading.Lock()

    def put(
        self, key: str, data: Iterable[Buffer], *, size: int | None = None, exclusive: bool = False
    ) -> None:
        def metered() -> Iterator[Buffer]:
            for buffer in data:
                self.tick()
                with self._lock:
                    self.bytes_written += len(buffer)
                yield buffer
            self.guard()
            # tick raises if the save has failed. The program may then have changed the tensor behind the last
            # buffer, so the object must not be stored.
            self.tick()

        self.inner.put(key, metered(), size=size, exclusive=exclusive)

    def reuse_object(self, source: Store, source_key: str, key: str) -> int | None:
        self.tick()
        size = super().reuse_object(source, source_key, key)
        with self._lock:
            self.bytes_reused += size or 0
        return size

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        self.tick()
        self.inner.read_into(key, offset, buffers)
        with self._lock:
            self.bytes_read += sum(map(len, buffers))

    @contextmanager
    def open_for_reads(self, key: str) -> Iterator[ReadInto | None]:
        def metered(offset: int, buffers: Sequence[memoryview]) -> None:
            assert read_into is not None
            self.tick()
            read_into(offset, buffers)
            with self._lock:
                self.bytes_read += sum(map(len, buffers))

        with self.inner.open_for_reads(key) as read_into:
            yield read_into and metered

    def read(self, key: str, *, limit: int) -> bytearray:
        self.tick()
        data = self.inner.read(key, limit=limit)
        with self._lock:
            self.bytes_read += len(data)
        return data

    @contextmanager
    def put_at(
        self, key: str, size: int, *, exclusive: bool = False, spool_dir: str | None = None
    ) -> Iterator[Callable[[int, Buffer], None]]:
        with self.inner.put_at(key, size, exclusive=exclusive, spool_dir=spool_dir) as write:

            def metered(offset: int, buffer: Buffer) -> None:
                self.tick()
                write(offset, buffer)

            yield metered
            self.guard()
            self.tick()
        with self._lock:
            self.bytes_written += size

    def list(self, folder: str = "", *, recursive: bool = True) -> Iterator[ObjectInfo]:
        for info in self.inner.list(folder, recursive=recursive):
            self.tick()
            yield info

    def stat(self, key: str) -> ObjectInfo | None:
        self.tick()
        return self.inner.stat(key)

    def delete(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), 1000):
            self.guard()
            self.tick()
            self.inner.delete(keys[start : start + 1000])
