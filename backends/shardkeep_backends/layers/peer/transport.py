"""`PGTransport`: objects, and ranges of them, between the stores of two ranks of a process group."""

import queue
import struct
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from shardkeep.backend import (
    BackendError,
    Buffer,
    Calls,
    Channel,
    CorruptCheckpointError,
    ObjectNotFoundError,
    Store,
    Team,
)
from shardkeep_backends.layers.peer.checksums import BlockHasher

_MAX_PIECE = 4 << 20
_SMALL = 128 << 10
"""Below this, a copy costs less than a message."""
_BUFFERS = 4
"""For all that other ranks send here or ask of this one, however many they are."""
_MARK = struct.Struct("<QQ")
"""The length of the message that follows, and a number that the receiver has to know."""
_DAMAGE, _FAULT = range(2)


class _Keep(Struct, tag=True, array_like=True):
    """Store what follows: marked pieces, and then an empty mark with the checksum."""

    key: str
    size: int | None


class _Read(Struct, tag=True, array_like=True):
    """Send this range in messages of these sizes, and then a marked complaint, which may be empty."""

    key: str
    offset: int
    sizes: list[int]


_decode_request = msgspec.msgpack.Decoder(_Keep | _Read).decode


class PGTransport:
    """One rank's end. It holds at most `_BUFFERS` pieces of `slab` bytes or less, and pickles nothing."""

    def __init__(self, store: Store, team: Team, slab: int) -> None:
        self._store = store
        self._team = team
        self._piece = min(_MAX_PIECE, slab)
        self._calls: Calls | None = None
        self._buffers: queue.LifoQueue[bytearray] = queue.LifoQueue()
        for _ in range(_BUFFERS):
            self._buffers.put(bytearray())

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Collective: `put` and `fetch` reach other ranks within this block."""
        with ExitStack() as stack:
            if self._team.size > 1:
                self._calls = stack.enter_context(self._team.listen(self._answer))
            yield

    def put(self, key: str, data: Iterable[Buffer], size: int | None, partners: Sequence[int]) -> BlockHasher:
        """Store an object here and on each partner, in one pass. It is durable on all when this returns."""
        hasher = BlockHasher()

        def pieces(channels: list[Channel]) -> Iterator[Buffer]:
            for buffer in data:
                for piece in _split(memoryview(buffer).cast("B"), self._piece):
                    # No send is waited for until all have begun: a partner holds a buffer from the mark on.
                    mark = _MARK.pack(len(piece), 0)
                    sends = [channel.start_send(message) for channel in channels for message in (mark, piece)]
                    hasher.update(piece)
                    yield piece
                    for wait in sends:
                        wait()
            for channel in channels:
                channel.send(_MARK.pack(0, xxh3_64_intdigest(hasher.table())))

        with ExitStack() as stack:
            channels = [stack.enter_context(self._call(rank, _Keep(key, size))) for rank in partners]
            self._store.put(key, pieces(channels), size=size)
            for channel in channels:
                _next_mark(channel)
        return hasher

    def fetch(self, rank: int, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        """`read_into` from the store of `rank`. The caller checks what arrives."""
        messages = _messages(buffers, self._piece)
        sizes = [sum(map(len, parts)) for parts in messages]
        with self._call(rank, _Read(key, offset, sizes)) as channel:
            targets = [
                parts[0] if len(parts) == 1 else memoryview(bytearray(size))
                for parts, size in zip(messages, sizes, strict=True)
            ]
            for wait in [channel.start_receive(target) for target in targets]:
                wait()
            length, kind = _next_mark(channel)
            channel.receive(complaint := memoryview(bytearray(length)))
        if complaint:
            raise (BackendError if kind == _FAULT else CorruptCheckpointError)(str(complaint, "utf-8"))
        for parts, joined in zip(messages, targets, strict=True):
            for part in parts if len(parts) > 1 else ():
                part[:], joined = joined[: len(part)], joined[len(part) :]

    @contextmanager
    def _call(self, rank: int, request: _Keep | _Read) -> Iterator[Channel]:
        assert self._calls is not None
        with self._calls.call(rank, msgspec.msgpack.encode(request)) as channel:
            yield channel

    def _answer(self, rank: int, encoded: bytes, channel: Channel) -> None:
        request = _decode_request(encoded)
        if isinstance(request, _Read):
            self._send_range(request, channel)
            return
        with closing(self._incoming(rank, request.key, channel)) as pieces:
            self._store.put(request.key, pieces, size=request.size)
        channel.send(_MARK.pack(0, 0))

    def _incoming(self, rank: int, key: str, channel: Channel) -> Generator[Buffer, None, None]:
        hasher = BlockHasher()
        while (mark := _next_mark(channel))[0]:
            with self._buffer(mark[0]) as piece:
                channel.receive(piece)
                hasher.update(piece)
                yield piece
        if mark[1] != xxh3_64_intdigest(hasher.table()):
            raise BackendError(
                f"The copy {self._store.where(key)} was damaged on its way from rank {rank}, and nothing was "
                "committed. Check the network and the memory there, and that nothing changes the state "
                "during a save."
            )

    def _send_range(self, request: _Read, channel: Channel) -> None:
        offset, complaint, kind = request.offset, b"", _DAMAGE
        for size in request.sizes:
            with self._buffer(size) as piece:
                try:
                    if not complaint:
                        self._store.read_into(request.key, offset, [piece])
                except (BackendError, CorruptCheckpointError, ObjectNotFoundError) as error:
                    # The asker has other copies to try, so the messages that it waits for still go out.
                    complaint = str(error).encode(errors="backslashreplace")
                    kind = _FAULT if isinstance(error, BackendError) else _DAMAGE
                channel.send(piece)
            offset += size
        channel.send(_MARK.pack(len(complaint), kind))
        channel.send(complaint)

    @contextmanager
    def _buffer(self, size: int) -> Iterator[memoryview]:
        buffer = self._buffers.get()
        try:
            if len(buffer) < size:
                buffer = bytearray(size)
            yield memoryview(buffer)[:size]
        finally:
            self._buffers.put(buffer)


def _next_mark(channel: Channel) -> tuple[int, int]:
    channel.receive(mark := memoryview(bytearray(_MARK.size)))
    length, number = _MARK.unpack(mark)
    return length, number


def _split(view: memoryview, limit: int) -> Iterator[memoryview]:
    return (view[start : start + limit] for start in range(0, len(view), limit))


def _messages(buffers: Sequence[memoryview], limit: int) -> list[list[memoryview]]:
    """Large buffers in pieces that are received in place, and runs of small ones together."""
    messages: list[list[memoryview]] = []
    room = 0
    for buffer in buffers:
        for part in _split(buffer, limit):
            if len(part) < _SMALL and len(part) <= room:
                messages[-1].append(part)
                room -= len(part)
            else:
                messages.append([part])
                room = limit - len(part) if len(part) < _SMALL else 0
    return messages
