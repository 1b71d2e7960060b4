"""`transfer`'s data path: a rank reads the in-memory state of other ranks as if it were a checkpoint.

One call carries many of `engine.transfer`'s requests. The sender sends the replies back to back, without
waiting for a round trip between them, and ends with a checksum of all the replies.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain

import msgspec
from msgspec import Struct
from torch import Tensor
from xxhash import xxh3_64

from shardkeep.coordinator.operation import POLL, Operation
from shardkeep.engine import transfer
from shardkeep.engine.items import view_of
from shardkeep.engine.reading import Fill
from shardkeep.errors import CorruptCheckpointError
from shardkeep.interfaces.format import Chunk, DecodedChunk, RawChunk, Reader, Workers
from shardkeep.interfaces.layer import Calls, Channel
from shardkeep.planner.boxes import Box
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path
from shardkeep.tensors.memory import DTYPES, new_buffer
from shardkeep.tensors.overflow import warn_of_overflow
from shardkeep.tensors.shards import Leaf, Shard

CALLS = 4
"""How many calls a rank makes or answers at once."""
_IN_FLIGHT = 256
"""How many messages of a call are in flight. With fewer, gloo's sender often waits for the receiver."""
_BUFFERS = 4
"""How many of those may go through a buffer, and not straight from or to a tensor's memory."""
_MAX_MESSAGE = 4 << 20
_SMALL_TENSOR = 256 << 10
"""Tensors under this many bytes are copied into shared messages, which costs less than a message each."""

Pulls = dict[int, list[transfer.Pull]]
"""What to get from each sender."""


class _Requests(Struct, array_like=True):
    """The requests of one call."""

    requests: list[bytes]
    for_boxes: bool
    """Whether they are box requests. The reader knows the size of those replies, and is sent any other's."""
    verify: bool
    """Whether the sender hashes the replies. If not, the final checksum is that of no data."""
    is_main: bool
    """Whether this is the one call in which the reader gets most of its data from this sender."""


class LiveSource:
    """Answers `LiveReader`s from this rank's `leaves`. `catalog` is that of all senders."""

    def __init__(self, catalog: Catalog, leaves: Mapping[Path, Leaf], memory_budget: int) -> None:
        self._entries = catalog.entries
        data = {i: leaves[e.path].data for i, e in enumerate(catalog.entries) if e.path in leaves}
        self._values = {index: value for index, value in data.items() if isinstance(value, bytes)}
        self._shards = {index: shards for index, shards in data.items() if not isinstance(shards, bytes)}
        messages = memory_budget // 2 // _MAX_MESSAGE
        self._slots = threading.Semaphore(calls := min(messages, CALLS))
        self._buffers = min(messages // calls, _BUFFERS)
        self._main_calls = threading.Semaphore(0)

    def await_readers(self, count: int, operation: Operation) -> None:
        """Wait until `count` readers have had their main call.

        A round would do, but one that has waited long polls slowly, and would return late.
        """
        for _ in range(count):
            while not self._main_calls.acquire(timeout=POLL):
                operation.check()

    def answer(self, rank: int, request: bytes, channel: Channel) -> None:
        call = msgspec.msgpack.decode(request, type=_Requests)
        digest, pipeline = xxh3_64(), _Pipeline(self._buffers)

        def start(request: bytes) -> Callable[[], None]:
            reply = transfer.answer(
                request,
                partial(map, self._find),
                lambda indexes: [self._values[index] for index in indexes],
                allocate=pipeline.lend,
            )
            if not call.for_boxes:
                channel.send(len(reply).to_bytes(8))
            wait = channel.start_send(reply)

            def finish() -> None:
                wait()
                if call.verify:
                    digest.update(reply)

            return finish

        with self._slots:
            pipeline.run(map(start, call.requests))
        channel.send(digest.digest())
        if call.is_main:
            self._main_calls.release()

    def _find(self, wanted: transfer.WantedBox) -> Tensor:
        view = view_of(self._shards[wanted.index], wanted.box)
        warn_of_overflow(view, DTYPES[wanted.dtype], self._entries[wanted.index].path)
        return view


class LiveReader(Reader):
    """Reads from the `LiveSource`s of the ranks that hold the entries of `catalog`."""

    def __init__(self, catalog: Catalog, calls: Calls, rank: int, workers: Workers, *, verify: bool) -> None:
        self.catalog = catalog
        self.bytes_received = 0
        self._indexes = {entry.path: index for index, entry in enumerate(catalog.entries)}
        self._calls = calls
        self._rank = rank
        self._workers = workers
        self._verify = verify
        self._lock = threading.Lock()

    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        return [
            [
                DecodedChunk(piece, partial(self._decode, entry, rank))
                for piece, rank in self._pieces(entry, box)
            ]
            for entry, box in wanted
        ]

    def values(self, entries: Sequence[Entry]) -> list[RawChunk | bytes]:
        by_rank: dict[int, list[int]] = {}
        for entry in entries:
            by_rank.setdefault(self.catalog.writer(entry), []).append(self._indexes[entry.path])
        replies = self._workers.run(
            [partial(transfer.pull_values, partial(self._ask, rank), its) for rank, its in by_rank.items()]
        )
        found = dict(zip(chain(*by_rank.values()), chain(*replies), strict=True))
        return [found[self._indexes[entry.path]] for entry in entries]

    def add_pulls(self, pulls: Pulls, fill: Fill) -> bool:
        """Add what completes `fill` to `pulls`. Return whether the senders hold all of it."""
        index, left = self._indexes[fill.entry.path], fill.box.numel
        for box, rank in self._pieces(fill.entry, fill.box):
            pulls.setdefault(rank, []).append((index, box, view_of([Shard(fill.box, fill.tensor)], box)))
            left -= box.numel
        return not left

    def tasks(self, pulls: Pulls) -> list[Callable[[], None]]:
        """Return the main call to each sender. Ranks start with different ones, to keep all busy."""
        limit = min(2 * self._workers.slab // _BUFFERS, _MAX_MESSAGE)

        def pull_from(rank: int) -> None:
            small = transfer.batches((pull for pull in pulls[rank] if pull[2].nbytes < _SMALL_TENSOR), limit)
            large = (pull for pull in pulls[rank] if pull[2].nbytes >= _SMALL_TENSOR)
            batches = [*small, *(batch for pull in large for batch in transfer.batches([pull], limit))]
            self._receive(rank, batches, is_main=True)

        senders = deque(sorted(pulls))
        senders.rotate(self._rank)
        return [partial(pull_from, rank) for rank in senders]

    def _pieces(self, entry: Entry, box: Box) -> list[tuple[Box, int]]:
        pieces = self.catalog.pieces(entry, box)
        return [(shared, rank) for piece, rank in pieces if (shared := piece.intersect(box))]

    def _receive(self, rank: int, batches: Sequence[Sequence[transfer.Pull]], is_main: bool = False) -> None:
        pipeline = _Pipeline(_BUFFERS)

        def start(batch: Sequence[transfer.Pull]) -> Callable[[], None]:
            buffer, unpack = transfer.reply_buffer(batch, pipeline.lend)
            wait = channel.start_receive(buffer)

            def finish() -> None:
                wait()
                record(buffer)
                unpack()

            return finish

        requests = _Requests([*map(transfer.box_request, batches)], True, self._verify, is_main)
        with self._call(rank, requests) as (channel, record):
            pipeline.run(map(start, batches))

    def _ask(self, rank: int, request: bytes) -> memoryview:
        with self._call(rank, _Requests([request], False, self._verify, False)) as (channel, record):
            channel.receive(size := new_buffer(8))
            channel.receive(reply := new_buffer(int.from_bytes(size)))
            record(reply)
        return reply

    @contextmanager
    def _call(self, rank: int, requests: _Requests) -> Iterator[tuple[Channel, Callable[[memoryview], None]]]:
        """Call a sender, and yield the channel and a function that counts and hashes a received reply.

        After the block, compare the hash of the replies with the checksum that the sender sends.
        """
        digest = xxh3_64()

        def record(data: memoryview) -> None:
            with self._lock:
                self.bytes_received += len(data)
            if self._verify:
                digest.update(data)

        with self._calls.call(rank, msgspec.msgpack.encode(requests)) as channel:
            yield channel, record
            channel.receive(expected := new_buffer(8))
        if expected != digest.digest():
            raise CorruptCheckpointError(
                "A part of the state was damaged on its way from the source. Check the network and the "
                "memory of both ranks, and that nothing changes the source's state meanwhile."
            )

    def _decode(self, entry: Entry, rank: int, box: Box, out: Tensor) -> None:
        self._receive(rank, [[(self._indexes[entry.path], box, out)]])


class _Pipeline:
    """Keeps messages in flight, and finishes them in order. A few buffers serve them all in turn."""

    def __init__(self, buffers: int) -> None:
        self._free = [memoryview(b"")] * buffers
        self._lent: list[memoryview] = []
        self._in_flight: deque[tuple[Callable[[], None], list[memoryview]]] = deque()

    def lend(self, size: int, bound_for: Tensor) -> memoryview:
        """Return a buffer for the message that is being started."""
        while not self._free:
            self._finish_oldest()
        if len(buffer := self._free.pop()) < size:
            buffer = new_buffer(size, bound_for)
        self._lent.append(buffer)
        return buffer[:size]

    def run(self, messages: Iterable[Callable[[], None]]) -> None:
        """Taking an item from `messages` starts a message, and calling the item waits for that message."""
        for finish in messages:
            self._in_flight.append((finish, self._lent))
            self._lent = []
            if len(self._in_flight) == _IN_FLIGHT:
                self._finish_oldest()
        while self._in_flight:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        finish, buffers = self._in_flight.popleft()
        finish()
        self._free += buffers
