"""One rank's live state, read by another as if it were a checkpoint."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import msgspec
from msgspec.structs import replace
from torch import Tensor
from xxhash import xxh3_64

from shardkeep.engine import transfer
from shardkeep.engine.items import view_of
from shardkeep.errors import CorruptCheckpointError
from shardkeep.interfaces.format import Chunk, DecodedChunk, RawChunk, Reader, Workers
from shardkeep.interfaces.layer import Calls, Channel
from shardkeep.interfaces.store import Buffer
from shardkeep.planner.boxes import Box, whole
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path
from shardkeep.planner.layouts import Boxes
from shardkeep.tensors.memory import DTYPE_NAMES, bytes_as_tensor, copy, new_buffer, synchronize, tensor_bytes
from shardkeep.tensors.shards import Leaf, Shard

_CATALOG, _VALUES, _TENSORS = range(3)
_AHEAD = 8
"""Messages under way at once, so that the wire is busy while one is prepared or hashed."""
_MAX_MESSAGE = 4 << 20
_SMALL = 256 << 10
"""Below this, copying tensors together costs less than a message for each."""

_Request = tuple[int, list[bytes], bool]
"""What is asked for, one part for each message of the answer, and whether a checksum follows them."""


class LiveSource:
    """Answers a `LiveReader` from a capture that was made with no group, so that its layouts are boxes."""

    def __init__(self, catalog: Catalog, leaves: Mapping[Path, Leaf]) -> None:
        entries = [entry for entry in catalog.entries if entry.kind != "own"]
        self._catalog = replace(catalog, entries=entries)
        data = [leaves[entry.path].data for entry in entries]
        self._values = {index: value for index, value in enumerate(data) if isinstance(value, bytes)}
        self._shards = {index: shards for index, shards in enumerate(data) if not isinstance(shards, bytes)}
        self.tensors_sent = threading.Event()
        synchronize(shard.tensor for shards in self._shards.values() for shard in shards)

    def answer(self, rank: int, request: bytes, channel: Channel) -> None:
        kind, parts, checked = msgspec.msgpack.decode(request, type=_Request)
        digest = xxh3_64()
        sending: deque[tuple[Callable[[], None], Buffer]] = deque()

        def finish_one() -> None:
            wait, data = sending.popleft()
            wait()
            # Only now, when sending has brought it into the cache.
            if checked:
                digest.update(data)

        for part in parts:
            data = self._find(kind, part)
            if kind != _TENSORS:
                channel.send(len(data).to_bytes(8))
            sending.append((channel.start_send(data), data))
            if len(sending) == _AHEAD:
                finish_one()
        while sending:
            finish_one()
        channel.send(digest.digest())
        if kind == _TENSORS:
            self.tensors_sent.set()

    def _find(self, kind: int, body: bytes) -> Buffer:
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
        self.bytes_received = 0
        self.catalog = msgspec.msgpack.decode(self._ask(_CATALOG, b""), type=Catalog)
        self._indexes = {entry.path: index for index, entry in enumerate(self.catalog.entries)}

    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        return [[DecodedChunk(box, partial(self._decode, e)) for box in self._held(e)] for e, _ in wanted]

    def values(self, entries: Sequence[Entry]) -> list[RawChunk | bytes]:
        request = msgspec.msgpack.encode([self._indexes[entry.path] for entry in entries])
        return [*msgspec.msgpack.decode(self._ask(_VALUES, request), type=list[bytes])]

    def covers(self, entry: Entry, box: Box) -> bool:
        return sum(shared.numel for shared in self._parts(entry, box)) == box.numel

    def fill(self, wanted: Sequence[tuple[Entry, Shard]]) -> None:
        """Receive boxes that it `covers`: small ones in batches, and the others in place."""
        pulls = [
            (self._indexes[entry.path], box, view_of([shard], box))
            for entry, shard in wanted
            for box in self._parts(entry, shard.box)
        ]
        limit = min(self._workers.slab // 2, _MAX_MESSAGE)
        small = transfer.batches((pull for pull in pulls if pull[2].nbytes < _SMALL), limit)
        large = (b for pull in pulls if pull[2].nbytes >= _SMALL for b in transfer.batches([pull], limit))
        self._workers.run([partial(self._receive, [*small, *large])])

    def _receive(self, batches: Sequence[Sequence[transfer.Pull]]) -> None:
        arriving: deque[tuple[Callable[[], None], memoryview, Sequence[transfer.Pull]]] = deque()

        def finish_one() -> None:
            wait, data, to_scatter = arriving.popleft()
            wait()
            count(data)
            _scatter(data, to_scatter)

        with self._call(_TENSORS, [*map(_request, batches)]) as (channel, count):
            for batch in batches:
                view = tensor_bytes(batch[0][2]) if len(batch) == 1 else None
                data = view or new_buffer(sum(tensor.nbytes for *_, tensor in batch))
                arriving.append((channel.start_receive(data), data, () if view else batch))
                if len(arriving) == _AHEAD:
                    finish_one()
            while arriving:
                finish_one()

    def _ask(self, kind: int, part: bytes) -> memoryview:
        def ask() -> memoryview:
            with self._call(kind, [part]) as (channel, count):
                channel.receive(size := new_buffer(8))
                channel.receive(answer := new_buffer(int.from_bytes(size)))
                count(answer)
            return answer

        return self._workers.run([ask])[0]

    @contextmanager
    def _call(self, kind: int, parts: list[bytes]) -> Iterator[tuple[Channel, Callable[[memoryview], None]]]:
        """The channel, and a function for each message that has arrived. Checks their checksum at the end."""
        digest = xxh3_64()

        def count(data: memoryview) -> None:
            self.bytes_received += len(data)
            if self._verify:
                digest.update(data)

        with self._calls.call(self._rank, msgspec.msgpack.encode((kind, parts, self._verify))) as channel:
            yield channel, count
            channel.receive(expected := new_buffer(8))
        if expected != digest.digest():
            raise CorruptCheckpointError(
                "A part of the state was damaged on its way from the source. Check the network and the "
                "memory of both ranks, and that nothing changes the source's state meanwhile."
            )

    def _held(self, entry: Entry) -> list[Box]:
        layout = self.catalog.layouts[entry.layout]
        return [box for box, _ in layout.boxes] if isinstance(layout, Boxes) else [whole(entry.shape)]

    def _parts(self, entry: Entry, box: Box) -> list[Box]:
        return [shared for held in self._held(entry) if (shared := held.intersect(box))]

    def _decode(self, entry: Entry, box: Box, out: Tensor) -> None:
        self._receive([[(self._indexes[entry.path], box, out)]])


def _request(batch: Sequence[transfer.Pull]) -> bytes:
    return msgspec.msgpack.encode([transfer.Ask(i, box, DTYPE_NAMES[t.dtype]) for i, box, t in batch])


def _scatter(data: memoryview, batch: Sequence[transfer.Pull]) -> None:
    start = 0
    for _, box, tensor in batch:
        part = data[start : start + tensor.nbytes]
        aligned = bytearray(part) if start % tensor.element_size() else part
        copy(tensor, bytes_as_tensor(aligned, tensor.dtype).view(box.sizes))
        start += tensor.nbytes
