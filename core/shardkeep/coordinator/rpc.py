"""Remote procedure calls between ranks, which carry tensors and other bulk data over gloo links.

A call is a request followed by messages in either direction on one channel. The called rank runs a thread
for each channel, because gloo cannot interrupt a receive from any source. `RpcEndpoint` implements calls,
shutdown and failure. Its two subclasses differ only in when they open channels. `RequestClient` and
`request_server` build plain request and reply on top of calls.
"""

from __future__ import annotations

import itertools
import queue
import struct
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import msgspec

from shardkeep.coordinator.failure import Failure, failure_of
from shardkeep.coordinator.kv import KeyValueStore, pauses
from shardkeep.coordinator.link import Link
from shardkeep.coordinator.operation import IoThread, Operation
from shardkeep.coordinator.peers import Handler
from shardkeep.errors import CheckpointError, CoordinationError
from shardkeep.interfaces.layer import Answer, Calls, Channel
from shardkeep.interfaces.store import Buffer
from shardkeep.tensors.memory import new_buffer

_REQUEST_HEADER = struct.Struct("<q248s")
"""A request's length and its first bytes, so that a short request fits in one message."""
_INLINE_BYTES = _REQUEST_HEADER.size - 8
_CLOSED = -1
"""The request length that tells the called rank that a channel will carry no more calls."""
_REPLY_HEADER = struct.Struct("<?q")
"""Whether a reply is an encoded `Failure`, and the reply's length."""
_JOIN_AFTER_FAILURE = 1.0
"""Seconds that an endpoint waits for its threads to return from gloo after a failure."""
_CHANNELS_PER_RANK = 2
"""With a second channel to a rank, that rank prepares one reply while it sends another."""
_MAX_RANKS_FOR_TWO_CHANNELS = 32
_CONCURRENT_HANDLERS = 2
"""How many replies a rank holds in memory at once. `engine.workers.Pool` budgets for this many."""


class _LinkChannel(Channel):
    """One tag of a link, used for one call after another from one rank to one other."""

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

    def send_request(self, request: bytes) -> None:
        self.send(_REQUEST_HEADER.pack(len(request), request[:_INLINE_BYTES]))
        self.send(request[_INLINE_BYTES:])

    def close(self) -> None:
        self.send(_REQUEST_HEADER.pack(_CLOSED, b""))

    def receive_request(self) -> bytes | None:
        """Return the next request, or None once the calling rank has closed the channel."""
        self.receive(header := memoryview(bytearray(_REQUEST_HEADER.size)))
        length, inline = _REQUEST_HEADER.unpack(header)
        if length == _CLOSED:
            return None
        self.receive(rest := memoryview(bytearray(max(length - _INLINE_BYTES, 0))))
        return bytes(inline[:length] + rest)

    def drain(self) -> None:
        """Wait for all started messages, so that the other rank can release the buffers it holds for them."""
        with suppress(CoordinationError):
            while self._pending:
                self._pending.pop()()

    def _tracked(self, wait: Callable[[], None]) -> Callable[[], None]:
        self._pending.add(wait)

        def wait_and_tick() -> None:
            self._pending.discard(wait)
            wait()
            self._operation.tick()

        return wait_and_tick


class RpcEndpoint(ABC):
    """Makes one rank's calls in one operation, and passes incoming calls to `answer`. Implements `Calls`."""

    def __init__(self, operation: Operation, answer: Answer) -> None:
        self._operation = operation
        self._answer = answer
        self._lock = threading.Lock()
        self._links: set[Link] = set()
        self._idle: defaultdict[int, queue.SimpleQueue[_LinkChannel]] = defaultdict(queue.SimpleQueue)
        self._threads: list[IoThread] = []
        self._unfinished_calls = 0

    @contextmanager
    def running(self) -> Iterator[Calls]:
        """Answer calls during the block, and afterwards until every calling rank has left its own block."""
        try:
            self._start()
            yield self
            self._operation.watch(self._finish)
        except BaseException as error:
            self._abort(error)
            deadline = time.monotonic() + _JOIN_AFTER_FAILURE
            for thread in [*self._threads]:
                # A thread that returns from gloo while the interpreter exits would abort the process.
                thread.join(max(deadline - time.monotonic(), 0))
            raise

    @contextmanager
    def call(self, rank: int, request: bytes) -> Iterator[Channel]:
        with self._lock:
            self._unfinished_calls += 1
            idle = self._idle[rank]
        with self._channel_to(rank, idle) as channel:
            try:
                channel.send_request(request)
                yield channel
            except BaseException:
                # The operation is not failed here: this error may only follow from an error in another
                # thread, and the code that catches both knows which to report.
                channel.drain()
                raise
        with self._lock:
            self._unfinished_calls -= 1

    @abstractmethod
    def _start(self) -> None:
        """Begin to accept calls."""

    @abstractmethod
    @contextmanager
    def _channel_to(self, rank: int, idle: queue.SimpleQueue[_LinkChannel]) -> Iterator[_LinkChannel]:
        """Lend a channel to `rank` for one call, and put the channel in `idle` when the call completes."""

    @abstractmethod
    def _await_callers(self) -> None:
        """Answer calls until the other ranks have closed all their channels to this rank."""

    def _spawn(self, work: Callable[[], None]) -> None:
        """Run `work` in a new thread, where any error aborts the endpoint."""

        def run() -> None:
            try:
                work()
            except BaseException as error:
                self._abort(error)

        thread = IoThread(run)
        thread.start()
        self._threads.append(thread)

    def _answer_calls(self, caller: int, channel: _LinkChannel) -> None:
        while (request := channel.receive_request()) is not None:
            self._answer(caller, request, channel)

    def _finish(self) -> None:
        self._operation.raise_if_failed()
        if self._unfinished_calls:
            raise CoordinationError(f"Could not {self._operation.action}: a transfer was broken off.")
        for idle in self._idle.values():
            while not idle.empty():
                idle.get().close()
        self._await_callers()
        self._operation.tick()

    def _abort(self, error: BaseException) -> None:
        # The error is posted before the links break, so that other ranks report it and not a lost connection.
        self._operation.fail(error)
        with self._lock:
            links, self._links = self._links, set()
        for link in links:
            link.sever()


class PreconnectedEndpoint(RpcEndpoint):
    """Opens a fixed number of channels to every other rank of `link` at the start.

    Both ends compute each channel's tag, so no call waits for the key-value store. Endpoints that use one
    link at the same time must have different `number`s.
    """

    def __init__(self, operation: Operation, answer: Answer, link: Link, number: int) -> None:
        super().__init__(operation, answer)
        self._link = link
        self._links.add(link)
        self._first_tag = 1 + number % (1 << 24) * 2 * _CHANNELS_PER_RANK
        self._errors: dict[_LinkChannel, BaseException] = {}

    def _start(self) -> None:
        link, operation = self._link, self._operation
        count = _CHANNELS_PER_RANK if len(link.ranks) <= _MAX_RANKS_FOR_TWO_CHANNELS else 1
        for rank in link.ranks:
            if rank != operation.rank:
                for tag in range(self._first_tag, self._first_tag + 2 * count, 2):
                    # Of two ranks, the lower makes its calls on `tag` and the higher on `tag + 1`.
                    self._idle[rank].put(_LinkChannel(link, rank, tag + (operation.rank > rank), operation))
                    incoming = _LinkChannel(link, rank, tag + (rank > operation.rank), operation)
                    self._spawn(partial(self._answer_calls, rank, incoming))

    @contextmanager
    def _channel_to(self, rank: int, idle: queue.SimpleQueue[_LinkChannel]) -> Iterator[_LinkChannel]:
        channel = idle.get()
        try:
            if channel in self._errors:
                raise self._errors[channel]
            yield channel
        except BaseException as error:
            # A channel that stopped in mid-call is unusable. Threads that wait for it get the same error.
            self._errors[channel] = error
            raise
        finally:
            idle.put(channel)

    def _await_callers(self) -> None:
        for thread in self._threads:
            thread.join()


class OnDemandEndpoint(RpcEndpoint):
    """Opens a channel when a call finds none idle, so only ranks that call each other get connected.

    The calling rank posts a connection request under `prefix` in the key-value store, where the called
    rank's acceptor thread polls for it. Both then get their link from `connect(caller, callee)`. Endpoints
    that run at the same time share links, and must have different `number`s.
    """

    def __init__(
        self,
        operation: Operation,
        answer: Answer,
        kv: KeyValueStore,
        prefix: str,
        number: int,
        connect: Callable[[int, int], Link],
    ) -> None:
        super().__init__(operation, answer)
        self._kv = kv
        self._prefix = prefix
        self._first_tag = (number % 1024) << 20
        self._connect = connect
        self._accepting = threading.Lock()
        self._closed = False

    def _start(self) -> None:
        # The lock keeps the acceptor from starting a thread before it is itself the first of `_threads`.
        with self._accepting:
            self._spawn(self._accept_all)

    @contextmanager
    def _channel_to(self, rank: int, idle: queue.SimpleQueue[_LinkChannel]) -> Iterator[_LinkChannel]:
        with self._lock:
            channel = None if idle.empty() else idle.get()
        if channel is None:
            number = self._kv.add(f"{self._prefix}/{rank}", 1)
            self._kv.put(f"{self._prefix}/{rank}/{number}", self._operation.rank.to_bytes(8))
            channel = self._open(self._operation.rank, rank, number)
        yield channel
        idle.put(channel)

    def _await_callers(self) -> None:
        with self._accepting:
            answering = self._threads[1:]
        for thread in answering:
            thread.join()
        # The acceptor stops last, because it severs the links if the operation fails during the joins.
        with self._accepting:
            self._closed = True
        if answering:
            self._kv.delete([f"{self._prefix}/{self._operation.rank}"])

    def _open(self, caller: int, callee: int, number: int) -> _LinkChannel:
        link = self._connect(caller, callee)
        with self._lock:
            self._links.add(link)
        # Raises if the operation failed while the link was being built, when `_abort` could not sever it.
        self._operation.tick()
        other = callee if caller == self._operation.rank else caller
        return _LinkChannel(link, other, self._first_tag + number, self._operation)

    def _accept_all(self) -> None:
        """Start a thread for each connection request. Raises once the operation fails, which aborts."""
        for number in itertools.count(1):
            key = f"{self._prefix}/{self._operation.rank}/{number}"
            for _ in pauses(self._operation.size):
                with self._accepting:
                    if self._closed:
                        return
                    self._operation.raise_if_failed()
                    if self._kv.has(key):
                        caller = int.from_bytes(self._kv.get([key])[0])
                        self._kv.delete([key])
                        self._spawn(partial(self._accept, caller, number))
                        break

    def _accept(self, caller: int, number: int) -> None:
        self._answer_calls(caller, self._open(caller, self._operation.rank, number))


def request_server(operation: Operation, handler: Handler) -> Answer:
    """Return an `Answer` that replies to a `RequestClient` with `handler`'s result or `CheckpointError`."""
    slots = threading.Semaphore(_CONCURRENT_HANDLERS)

    def answer(rank: int, request: bytes, channel: Channel) -> None:
        with slots:
            try:
                failed, reply = False, handler(rank, request)
            except CheckpointError as error:
                failure = failure_of(error, operation.rank, operation.action)
                failed, reply = True, msgspec.msgpack.encode(failure)
            channel.send(_REPLY_HEADER.pack(failed, len(reply)))
            channel.send(reply)
            # Free the reply before the next handler may allocate one.
            del reply

    return answer


class RequestClient:
    """Implements `Peers` with one call for each request, to ranks that run a `request_server`."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def ask(self, rank: int, request: bytes, into: memoryview | None = None) -> memoryview:
        with self._calls.call(rank, request) as channel:
            channel.receive(header := memoryview(bytearray(_REPLY_HEADER.size)))
            failed, size = _REPLY_HEADER.unpack(header)
            reply = into if into is not None and not failed and size == into.nbytes else new_buffer(size)
            channel.receive(reply)
        if failed:
            raise msgspec.msgpack.decode(reply, type=Failure).error()
        if into is not None and reply is not into:
            raise CoordinationError(f"Rank {rank} sent {size} bytes where {into.nbytes} were expected.")
        return reply
