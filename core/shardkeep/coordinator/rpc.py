"""Calls between any two ranks, for streams of bytes.

A caller leaves a note on the kv, and the two then build a link of their own. A rank so has
connections and threads only for the ranks that it deals with, however large the group is.
"""

from __future__ import annotations

import itertools
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from shardkeep.coordinator.kv import KeyValueStore
from shardkeep.coordinator.link import Link
from shardkeep.coordinator.operation import IoThread, Operation
from shardkeep.errors import CoordinationError
from shardkeep.interfaces.layer import Answer, Calls, Channel
from shardkeep.interfaces.store import Buffer

_OPENING = struct.Struct("<q248s")
"""The length of a request and its first bytes, so that a short one takes a single message."""
_HEAD = _OPENING.size - 8
_HANG_UP = -1
_LAST_WORDS = 1.0
"""Seconds that threads get to return from gloo after a failure."""


class _Line(Channel):
    """A channel, which is kept for the next call to the same rank."""

    def __init__(self, link: Link, rank: int, tag: int, operation: Operation) -> None:
        self._link = link
        self._rank = rank
        self._tag = tag
        self._operation = operation
        self._pending: set[Callable[[], None]] = set()

    def start_send(self, data: Buffer) -> Callable[[], None]:
        return self._tracked(self._link.start_send(self._rank, self._tag, data))

    def start_receive(self, into: memoryview) -> Callable[[], None]:
        return self._tracked(self._link.start_receive(self._rank, self._tag, into))

    def open(self, request: bytes) -> None:
        self.send(_OPENING.pack(len(request), request[:_HEAD]))
        self.send(request[_HEAD:])

    def hang_up(self) -> None:
        self.send(_OPENING.pack(_HANG_UP, b""))

    def next_request(self) -> bytes | None:
        """None once the caller has hung up."""
        self.receive(opening := memoryview(bytearray(_OPENING.size)))
        length, head = _OPENING.unpack(opening)
        if length == _HANG_UP:
            return None
        self.receive(rest := memoryview(bytearray(max(length - _HEAD, 0))))
        return bytes(head[:length] + rest)

    def drain(self) -> None:
        """Finish the messages that were begun: the other end may hold a buffer for them that others need."""
        with suppress(CoordinationError):
            while self._pending:
                self._pending.pop()()

    def _tracked(self, arrived: Callable[[], None]) -> Callable[[], None]:
        self._pending.add(arrived)

        def wait() -> None:
            self._pending.discard(arrived)
            arrived()
            self._operation.tick()

        return wait


class RpcEndpoint:
    """One rank's calls in one operation, both ways. Implements `Calls`.

    `prefix` is where the notes go on the kv, and `connect(caller, callee)` gives the link of two ranks.
    Endpoints that are open at the same time share links, and have different `number`s. `pauses` paces the
    looks at the kv.
    """

    def __init__(
        self,
        operation: Operation,
        kv: KeyValueStore,
        prefix: str,
        number: int,
        connect: Callable[[int, int], Link],
        pauses: Callable[[], Iterator[None]],
    ) -> None:
        self._operation = operation
        self._kv = kv
        self._prefix = prefix
        self._first_tag = (number % 1024) << 20
        self._connect = connect
        self._pauses = pauses
        self._lock = threading.Lock()
        self._links: set[Link] = set()
        self._idle: dict[int, list[_Line]] = {}
        self._threads: list[IoThread] = []
        self._busy = 0
        self._admitting = threading.Lock()
        self._closed = False

    @contextmanager
    def listening(self, answer: Answer) -> Iterator[Calls]:
        acceptor = IoThread(partial(self._guarded, partial(self._admit, answer)))
        acceptor.start()
        try:
            yield self
            self._operation.watch(self._finish)
        except BaseException as error:
            # First the reason, so that the ranks whose connection now breaks can report it.
            self._operation.fail(error)
            self._sever()
            deadline = time.monotonic() + _LAST_WORDS
            for thread in [acceptor, *self._threads]:
                # A thread that returns from gloo while the interpreter exits would abort the process.
                thread.join(max(deadline - time.monotonic(), 0))
            raise

    @contextmanager
    def call(self, rank: int, request: bytes) -> Iterator[Channel]:
        with self._lock:
            self._busy += 1
            idle = self._idle.setdefault(rank, [])
            line = idle.pop() if idle else None
        line = line or self._dial(rank)
        try:
            line.open(request)
            yield line
        except BaseException:
            # The operation is left for the caller to fail: this error may only be the echo of another.
            line.drain()
            raise
        with self._lock:
            self._busy -= 1
            idle.append(line)

    def _dial(self, rank: int) -> _Line:
        number = self._kv.add(f"{self._prefix}/{rank}", 1)
        self._kv.put(f"{self._prefix}/{rank}/{number}", self._operation.rank.to_bytes(8))
        return _Line(self._link(self._operation.rank, rank), rank, self._first_tag + number, self._operation)

    def _link(self, caller: int, callee: int) -> Link:
        link = self._connect(caller, callee)
        with self._lock:
            self._links.add(link)
        # A failure while the link was being built has not severed it.
        self._operation.tick()
        return link

    def _admit(self, answer: Answer) -> None:
        """Start a thread for each note. A failure anywhere ends this, and with it every wait on a link."""
        for number in itertools.count(1):
            for _ in self._pauses():
                with self._admitting:
                    if self._closed:
                        return
                    self._operation.raise_if_failed()
                    if self._take_note(answer, number):
                        break

    def _take_note(self, answer: Answer, number: int) -> bool:
        key = f"{self._prefix}/{self._operation.rank}/{number}"
        if not self._kv.has(key):
            return False
        caller, tag = int.from_bytes(self._kv.get([key])[0]), self._first_tag + number
        self._kv.delete([key])
        thread = IoThread(partial(self._guarded, partial(self._attend, answer, caller, tag)))
        thread.start()
        self._threads.append(thread)
        return True

    def _attend(self, answer: Answer, caller: int, tag: int) -> None:
        line = _Line(self._link(caller, self._operation.rank), caller, tag, self._operation)
        while (request := line.next_request()) is not None:
            answer(caller, request, line)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._operation.fail(error)
            self._sever()

    def _finish(self) -> None:
        self._operation.raise_if_failed()
        if self._busy:
            raise CoordinationError(f"Could not {self._operation.action}: a transfer was broken off.")
        for lines in self._idle.values():
            for line in lines:
                line.hang_up()
        with self._admitting:
            threads = [*self._threads]
        for thread in threads:
            thread.join()
        # Only now, because the acceptor is what notices a failure. It need not be awaited: it only sleeps.
        with self._admitting:
            self._closed = True
        if self._threads:
            self._kv.delete([f"{self._prefix}/{self._operation.rank}"])
        self._operation.tick()

    def _sever(self) -> None:
        with self._lock:
            links, self._links = self._links, set()
        for link in links:
            link.sever()
