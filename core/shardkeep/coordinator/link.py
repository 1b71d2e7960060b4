"""The data channel: requests and answers between ranks, over a gloo group of our own."""

from __future__ import annotations

import queue
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import msgspec

from shardkeep.coordinator.failure import Failure, failure_of
from shardkeep.coordinator.operation import IoThread, Operation
from shardkeep.coordinator.peers import Handler
from shardkeep.errors import CheckpointError, CoordinationError
from shardkeep.interfaces.store import Buffer
from shardkeep.planner.ranks import describe
from shardkeep.tensors.memory import bytes_as_tensor, new_buffer

# Gloo's own timeout is never used: it counts a healthy long wait too. The operation watches for stalls.
_FOREVER = timedelta(days=365)
_HEADER = struct.Struct("<qq")
_REQUEST, _GOODBYE, _ANSWER, _REFUSAL = range(4)
_SEVER_TAG = 0
_MAX_STREAMS = 2
HANDLERS_AT_ONCE = 2


class Link:
    """A gloo group among `ranks`, built without the help of any other rank."""

    def __init__(
        self, store: Any, prefix: str, ranks: tuple[int, ...], rank: int, operation: Operation
    ) -> None:
        import torch.distributed as dist

        from shardkeep.coordinator.rendezvous import Rendezvous

        self.ranks = ranks
        self._index = {member: index for index, member in enumerate(ranks)}
        self._rendezvous = Rendezvous(store, prefix, operation.raise_if_failed)
        patience = timedelta(seconds=2 * operation.timeout + 5)
        try:
            self._group: Any = dist.ProcessGroupGloo(
                self._rendezvous, self._index[rank], len(ranks), patience
            )
        except RuntimeError as error:
            operation.raise_if_failed()
            reason = str(error).partition("\n")[0]
            raise CoordinationError(
                f"Rank {rank} could not connect to {describe(set(ranks) - {rank})} ({reason}). If the host "
                "name does not lead to the network between the nodes, set GLOO_SOCKET_IFNAME."
            ) from error
        # The link outlives this operation, and should not keep it alive.
        self._rendezvous.check_operation = lambda: None

    def send(self, rank: int, tag: int, data: Buffer) -> None:
        self.start_send(rank, tag, data)()

    def receive(self, rank: int, tag: int, into: memoryview) -> None:
        self.start_receive(rank, tag, into)()

    def start_send(self, rank: int, tag: int, data: Buffer) -> Callable[[], None]:
        """Returns a function that waits until `data` has left. Gloo drops a message that nobody waits for."""
        return self._start(self._group.send, rank, tag, data)

    def start_receive(self, rank: int, tag: int, into: memoryview) -> Callable[[], None]:
        return self._start(self._group.recv, rank, tag, into)

    def sever(self) -> None:
        """End every wait on this link, here and on the other ranks. Gloo does that on any timeout."""
        for index in range(len(self.ranks)):
            # A receive from a rank that is already cut off fails at once, without timing out.
            if index != self._group.rank():
                with suppress(RuntimeError):
                    probe = bytes_as_tensor(bytearray(1))
                    self._group.recv([probe], index, _SEVER_TAG).wait(timedelta(milliseconds=1))

    def _start(self, method: Callable[..., Any], rank: int, tag: int, buffer: Buffer) -> Callable[[], None]:
        if not len(buffer):
            return lambda: None
        with self._talking_to(rank):
            work = method([bytes_as_tensor(buffer)], self._index[rank], tag)

        def wait() -> None:
            with self._talking_to(rank):
                work.wait(_FOREVER)

        return wait

    @contextmanager
    def _talking_to(self, rank: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise CoordinationError(
                f"Lost the connection to rank {rank}. It has died or cannot be reached; restart the job."
            ) from error


class Service:
    """Answers the other ranks' requests with `handler`, and asks theirs. Implements `Peers`.

    There is a thread for each peer, because gloo cannot interrupt a receive from any source.
    """

    def __init__(self, link: Link, operation: Operation, number: int, handler: Handler) -> None:
        self._link = link
        self._operation = operation
        self._handler = handler
        self._handling = threading.Semaphore(HANDLERS_AT_ONCE)
        # A second stream lets one answer be prepared while another is on the wire.
        streams = _MAX_STREAMS if len(link.ranks) <= 32 else 1
        first_tag = 1 + number % (1 << 24) * 2 * _MAX_STREAMS
        self._tags = range(first_tag, first_tag + 2 * streams, 2)
        self._free: dict[int, queue.SimpleQueue[int]] = {}
        self._threads = []
        for rank in link.ranks:
            if rank != operation.rank:
                self._free[rank] = queue.SimpleQueue()
                for tag in self._tags:
                    self._free[rank].put(tag)
                    thread = IoThread(partial(self._answer, rank, tag))
                    self._threads.append(thread)
                    thread.start()

    def ask(self, rank: int, request: bytes, into: memoryview | None = None) -> memoryview:
        tag = self._free[rank].get()
        try:
            self._send(rank, tag, _REQUEST, request)
            kind, answer = self._receive(rank, tag + 1, into)
        finally:
            self._free[rank].put(tag)
        if kind == _REFUSAL:
            raise msgspec.msgpack.decode(answer, type=Failure).error()
        if into is not None and answer is not into:
            raise CoordinationError(
                f"Rank {rank} sent {answer.nbytes} bytes where {into.nbytes} were expected."
            )
        return answer

    def finish(self) -> None:
        """Say that this rank will ask no more, and go on answering until the others have said so too."""
        for rank in self._free:
            for tag in self._tags:
                self._send(rank, tag, _GOODBYE, b"")
        for thread in self._threads:
            thread.join()
        self._operation.tick()

    def abort(self) -> None:
        self._link.sever()
        for thread in self._threads:
            # A thread that returns from gloo while the interpreter exits would abort the process.
            thread.join(0.2)

    def _answer(self, rank: int, tag: int) -> None:
        try:
            while (message := self._receive(rank, tag, None))[0] == _REQUEST:
                with self._handling:
                    try:
                        kind, answer = _ANSWER, self._handler(rank, bytes(message[1]))
                    except CheckpointError as error:
                        failure = failure_of(error, self._operation.rank, self._operation.action)
                        kind, answer = _REFUSAL, msgspec.msgpack.encode(failure)
                    self._send(rank, tag + 1, kind, answer)
                    del answer
        except Exception as error:
            self._operation.fail(error)
            self._link.sever()

    def _send(self, rank: int, tag: int, kind: int, body: Buffer) -> None:
        self._link.send(rank, tag, _HEADER.pack(kind, len(body)))
        self._link.send(rank, tag, body)

    def _receive(self, rank: int, tag: int, into: memoryview | None) -> tuple[int, memoryview]:
        header = memoryview(bytearray(_HEADER.size))
        self._link.receive(rank, tag, header)
        kind, size = _HEADER.unpack(header)
        if into is None or kind != _ANSWER or size != into.nbytes:
            into = new_buffer(size)
        self._link.receive(rank, tag, into)
        self._operation.tick()
        return kind, into
