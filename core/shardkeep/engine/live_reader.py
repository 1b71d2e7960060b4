"""Live recovery's transfer: one rank reads another rank's in-memory state as if it were a checkpoint.

One call carries many of `transfer`'s requests. The source sends the replies back to back, without waiting
for a round trip between them, and ends with a checksum of all the replies.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor
from xxhash import xxh3_64

from shardkeep.engine import transfer
from shardkeep.engine.items import view_of
from shardkeep.errors import CorruptCheckpointError
from shardkeep.interfaces.format import Chunk, DecodedChunk, Workers
from shardkeep.interfaces.layer import Calls, Channel
from shardkeep.planner.boxes import Box, whole
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path
from shardkeep.planner.layouts import Boxes
from shardkeep.tensors.memory import new_buffer, synchronize
from shardkeep.tensors.shards import Leaf, Shard

_IN_FLIGHT = 8
"""How many messages are in flight at once, which keeps the network busy while one is prepared or hashed."""
_MAX_MESSAGE = 4 << 20
_SMALL_TENSOR = 256 << 10
"""Tensors under this many bytes are copied into shared messages, which costs less than a message each."""


class _Requests(Struct, array_like=True):
    """The requests of one call."""

    requests: list[bytes]
    for_boxes: bool
    """Whether they are box requests. The reader knows the size of those replies, and is sent any other's."""
    verify: bool
    """Whether the source hashes the replies. If not, the final checksum is that of no data."""


class LiveSource:
    """Answers a `LiveReader` from this rank's tensors and values.

    `catalog` and `leaves` come from a `Capture` made without a group, whose layouts list only local boxes.
    """

    def __init__(self, catalog: Catalog, leaves: Mapping[Path, Leaf]) -> None:
        entries = [entry for entry in catalog.entries if entry.kind != "own"]
        self._catalog = replace(catalog, entries=entries)
        data = [leaves[entry.path].data for entry in entries]
        self._values = {index: value for index, value in enumerate(data) if isinstance(value, bytes)}
        self._shards = {index: shards for index, shards in enumerate(data) if not isinstance(shards, bytes)}
        self.tensors_sent = threading.Event()
        synchronize(shard.tensor for shards in self._shards.values() for shard in shards)

    def answer(self, rank: int, request: bytes, channel: Channel) -> None:
        call = msgspec.msgpack.decode(request, type=_Requests)
        digest = xxh3_64()

        def start(request: bytes) -> Callable[[], None]:
            reply = transfer.answer(
                request,
                lambda wanted: (view_of(self._shards[w.index], w.box) for w in wanted),
                lambda indexes: [self._values[index] for index in indexes],
                self._catalog,
            )
            if not call.for_boxes:
                channel.send(len(reply).to_bytes(8))
            wait = channel.start_send(reply)

            def finish() -> None:
                wait()
                # Hashing after the send is faster, because the send has loaded the data into the CPU cache.
                if call.verify:
                    digest.update(reply)

            return finish

        _pipeline(map(start, call.requests))
        channel.send(digest.digest())
        if call.for_boxes:
            self.tensors_sent.set()


class LiveReader(transfer.RankReader):
    """Reads from the `LiveSource` on `rank`. Of a sharded tensor, only that rank's shards can be read."""

    def __init__(self, calls: Calls, rank: int, workers: Workers, *, verify: bool) -> None:
        self._calls = calls
        self._rank = rank
        self._workers = workers
        self._verify = verify
        self.bytes_received = 0
        super().__init__()

    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        return [
            [DecodedChunk(box, partial(self._decode, e)) for box in self._source_boxes(e)] for e, _ in wanted
        ]

    def covers(self, entry: Entry, box: Box) -> bool:
        """Return whether the source's shards of `entry` contain all of `box`."""
        return sum(shared.numel for shared in self._overlaps(entry, box)) == box.numel

    def fill(self, wanted: Sequence[tuple[Entry, Shard]]) -> None:
        """Fill shards for which `covers` is true, in one call. Small shards share messages."""
        pulls = [
            (self._indexes[entry.path], box, view_of([shard], box))
            for entry, shard in wanted
            for box in self._overlaps(entry, shard.box)
        ]
        limit = min(self._workers.slab // 2, _MAX_MESSAGE)
        small = transfer.batches((pull for pull in pulls if pull[2].nbytes < _SMALL_TENSOR), limit)
        large = (
            b for pull in pulls if pull[2].nbytes >= _SMALL_TENSOR for b in transfer.batches([pull], limit)
        )
        self._workers.run([partial(self._receive, [*small, *large])])

    def _receive(self, batches: Sequence[Sequence[transfer.Pull]]) -> None:
        def start(batch: Sequence[transfer.Pull]) -> Callable[[], None]:
            buffer, unpack = transfer.reply_buffer(batch)
            wait = channel.start_receive(buffer)

            def finish() -> None:
                wait()
                record(buffer)
                unpack()

            return finish

        with self._call([*map(transfer.box_request, batches)], for_boxes=True) as (channel, record):
            _pipeline(map(start, batches))

    def _ask(self, request: bytes) -> memoryview:
        def ask() -> memoryview:
            with self._call([request], for_boxes=False) as (channel, record):
                channel.receive(size := new_buffer(8))
                channel.receive(reply := new_buffer(int.from_bytes(size)))
                record(reply)
            return reply

        return self._workers.run([ask])[0]

    @contextmanager
    def _call(
        self, requests: list[bytes], *, for_boxes: bool
    ) -> Iterator[tuple[Channel, Callable[[memoryview], None]]]:
        """Call the source, and yield the channel and a function that counts and hashes a received reply.

        After the block, compare the hash of the replies with the checksum that the source sends.
        """
        digest = xxh3_64()

        def record(data: memoryview) -> None:
            self.bytes_received += len(data)
            if self._verify:
                digest.update(data)

        message = msgspec.msgpack.encode(_Requests(requests, for_boxes, self._verify))
        with self._calls.call(self._rank, message) as channel:
            yield channel, record
            channel.receive(expected := new_buffer(8))
        if expected != digest.digest():
            raise CorruptCheckpointError(
                "A part of the state was damaged on its way from the source. Check the network and the "
                "memory of both ranks, and that nothing changes the source's state meanwhile."
            )

    def _source_boxes(self, entry: Entry) -> list[Box]:
        layout = self.catalog.layouts[entry.layout]
        return [box for box, _ in layout.boxes] if isinstance(layout, Boxes) else [whole(entry.shape)]

    def _overlaps(self, entry: Entry, box: Box) -> list[Box]:
        return [shared for held in self._source_boxes(entry) if (shared := held.intersect(box))]

    def _decode(self, entry: Entry, box: Box, out: Tensor) -> None:
        self._receive([[(self._indexes[entry.path], box, out)]])


def _pipeline(messages: Iterable[Callable[[], None]]) -> None:
    """Keep up to `_IN_FLIGHT` messages in flight, and finish them in order.

    Taking an item from `messages` starts a message, and calling the item waits for that message.
    """
    in_flight: deque[Callable[[], None]] = deque()
    for finish in messages:
        in_flight.append(finish)
        if len(in_flight) == _IN_FLIGHT:
            in_flight.popleft()()
    while in_flight:
        in_flight.popleft()()
