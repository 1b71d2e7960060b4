"""One rank's live state, read by another as if it were a checkpoint."""

from collections.abc import Sequence
from functools import partial

import msgspec
from msgspec.structs import replace
from torch import Tensor
from xxhash import xxh3_64_digest

from shardkeep.backend.format import Chunk, DecodedChunk, RawChunk, Reader, Workers
from shardkeep.backend.layer import Calls, Channel
from shardkeep.backend.store import Buffer
from shardkeep.engine import transfer
from shardkeep.engine.items import view_of
from shardkeep.engine.memory import new_buffer, synchronize
from shardkeep.errors import CorruptCheckpointError
from shardkeep.planner.boxes import Box, whole
from shardkeep.planner.catalog import Catalog, Entry
from shardkeep.planner.layouts import Boxes
from shardkeep.state.capture import Capture
from shardkeep.state.shards import Shard

_CATALOG, _VALUES, _TENSORS = b"c", b"v", b"t"
_SIZED, _CHECKED = 1, 2
"""Flags of a request: its answer begins with its size, and ends with its checksum."""
_MAX_REQUEST = 8 << 20


class LiveSource:
    """Answers a `LiveReader` from a capture that was made with no group, so that its layouts are boxes."""

    def __init__(self, capture: Capture) -> None:
        entries = [entry for entry in capture.catalog.entries if entry.kind != "own"]
        self._catalog = replace(capture.catalog, entries=entries)
        data = [capture.leaves[entry.path].data for entry in entries]
        self._values = {index: value for index, value in enumerate(data) if isinstance(value, bytes)}
        self._shards = {index: shards for index, shards in enumerate(data) if not isinstance(shards, bytes)}
        synchronize(shard.tensor for shards in self._shards.values() for shard in shards)

    def answer(self, rank: int, request: bytes, channel: Channel) -> None:
        flags, data = request[0], self._find(request[1:2], request[2:])
        sends = [channel.send(len(data).to_bytes(8))] if flags & _SIZED else []
        sends.append(channel.send(data))
        if flags & _CHECKED:
            sends.append(channel.send(xxh3_64_digest(data)))
        for wait in sends:
            wait()

    def _find(self, kind: bytes, body: bytes) -> Buffer:
        if kind == _CATALOG:
            return msgspec.msgpack.encode(self._catalog)
        if kind == _VALUES:
            return msgspec.msgpack.encode([self._values[index] for index in msgspec.msgpack.decode(body)])
        return transfer.answer(body, lambda asks: (view_of(self._shards[a.index], a.box) for a in asks))


class LiveReader(Reader):
    """The state of `rank`, which has only its own shards of a sharded tensor."""

    def __init__(self, calls: Calls, rank: int, workers: Workers, *, verify: bool) -> None:
        self._calls = calls
        self._rank = rank
        self._workers = workers
        self._verify = verify
        self._sizes: list[int] = []
        self.catalog = msgspec.msgpack.decode(self._watched(_CATALOG), type=Catalog)
        self._indexes = {entry.path: index for index, entry in enumerate(self.catalog.entries)}

    @property
    def bytes_received(self) -> int:
        return sum(self._sizes)

    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        return [[DecodedChunk(box, partial(self._decode, e)) for box in self._held(e)] for e, _ in wanted]

    def values(self, entries: Sequence[Entry]) -> list[RawChunk | bytes]:
        request = _VALUES + msgspec.msgpack.encode([self._indexes[entry.path] for entry in entries])
        return [*msgspec.msgpack.decode(self._watched(request), type=list[bytes])]

    def covers(self, entry: Entry, box: Box) -> bool:
        return sum(shared.numel for shared in self._parts(entry, box)) == box.numel

    def fill(self, wanted: Sequence[tuple[Entry, Shard]]) -> None:
        """Receive boxes that it `covers`: small ones in batches, and the others in place."""
        pulls = (
            (self._indexes[entry.path], box, view_of([shard], box))
            for entry, shard in wanted
            for box in self._parts(entry, shard.box)
        )
        batches = transfer.batches(pulls, min(self._workers.slab, _MAX_REQUEST))
        self._workers.run([partial(transfer.pull, self, self._rank, batch, _TENSORS) for batch in batches])

    def ask(self, rank: int, request: bytes, into: memoryview | None = None) -> memoryview:
        """Implements `Peers`, with a checksum on every answer."""
        flags = _SIZED * (into is None) | _CHECKED * self._verify
        word = memoryview(bytearray(8))
        with self._calls.call(rank, bytes([flags]) + request) as channel:
            if into is None:
                channel.receive(word)
                into = new_buffer(int.from_bytes(word))
            channel.receive(into)
            if self._verify:
                channel.receive(word)
        if self._verify and word != xxh3_64_digest(into):
            raise CorruptCheckpointError(
                "A part of the state was damaged on its way from the source. Check the network and the "
                "memory of both ranks, and that nothing changes the source's state meanwhile."
            )
        self._sizes.append(len(into))
        return into

    def _watched(self, request: bytes) -> memoryview:
        return self._workers.run([partial(self.ask, self._rank, request)])[0]

    def _held(self, entry: Entry) -> list[Box]:
        layout = self.catalog.layouts[entry.layout]
        return [box for box, _ in layout.boxes] if isinstance(layout, Boxes) else [whole(entry.shape)]

    def _parts(self, entry: Entry, box: Box) -> list[Box]:
        return [shared for held in self._held(entry) if (shared := held.intersect(box))]

    def _decode(self, entry: Entry, box: Box, out: Tensor) -> None:
        transfer.pull(self, self._rank, [(self._indexes[entry.path], box, out)], _TENSORS)
