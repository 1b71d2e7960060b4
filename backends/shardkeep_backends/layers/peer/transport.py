"""Transfers objects and byte ranges between the stores of two ranks, over a process group."""

import queue
import struct
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager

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
    RankGroup,
    Store,
)
from shardkeep_backends.layers.peer.checksums import BlockHasher

_MAX_PIECE = 4 << 20
_SMALL = 128 << 10
"""Buffers with fewer bytes share a message, because the copy costs less than a message each."""
_BUFFERS = 4
"""The size of the buffer pool that serves all incoming requests, whatever their number."""
_FRAME = struct.Struct("<QQ")
"""A frame header: the length of the next message, and a checksum or an error kind (0 if unused)."""
_CORRUPT, _BACKEND_ERROR = range(2)


class _Put(Struct, tag=True, array_like=True):
    """A request to store an object.

    The caller then sends each piece after a frame header, and ends with a header of length 0 that carries the
    checksum. The receiver acknowledges with an empty header once the object is stored.
    """

    key: str
    size: int | None


class _Read(Struct, tag=True, array_like=True):
    """A request for a byte range.

    The reply is one message for each of `sizes`, then a frame header and an error text, which is empty on
    success.
    """

    key: str
    offset: int
    sizes: list[int]


class _Reuse(Struct, tag=True, array_like=True):
    """A request to reuse an object of the base. The reply is a frame header whose length is 1 on success."""

    source_key: str
    key: str


_decode_request = msgspec.msgpack.Decoder(_Put | _Read | _Reuse).decode


class PGTransport:
    """One rank's client and server. It buffers at most `_BUFFERS` pieces of up to `slab` bytes."""

    def __init__(self, store: Store, group: RankGroup, slab: int) -> None:
        self._store = store
        self._group = group
        self._piece = min(_MAX_PIECE, slab)
        self.base: Store | None = None
        """In an incremental save, this rank's store at the earlier checkpoint."""
        self._calls: Calls | None = None
        self._buffers: queue.LifoQueue[bytearray] = queue.LifoQueue()
        for _ in range(_BUFFERS):
            self._buffers.put(bytearray())

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Serve other ranks' requests, and let `put` and `fetch` reach them, in this block. Collective."""
        with ExitStack() as stack:
            if self._group.size > 1:
                self._calls = stack.enter_context(self._group.listen(self._serve))
            yield

    def put(self, key: str, data: Iterable[Buffer], size: int | None, partners: Sequence[int]) -> BlockHasher:
        """Store an object locally and on each partner in one pass, and return its checksums.

        Every copy is durable when this returns.
        """
        hasher = BlockHasher()

        def pieces(channels: list[Channel]) -> Iterator[Buffer]:
            for buffer in data:
                for piece in _split(memoryview(buffer).cast("B"), self._piece):
                    # Start all sends before waiting for any: a partner holds a pooled buffer from the moment
                    # the header arrives until the piece does.
                    header = _FRAME.pack(len(piece), 0)
                    sends = [
                        channel.start_send(message) for channel in channels for message in (header, piece)
                    ]
                    hasher.update(piece)
                    yield piece
                    for wait in sends:
                        wait()
            for channel in channels:
                channel.send(_FRAME.pack(0, xxh3_64_intdigest(hasher.table())))

        with ExitStack() as stack:
            channels = [stack.enter_context(self._call(rank, _Put(key, size))) for rank in partners]
            self._store.put(key, pieces(channels), size=size)
            for channel in channels:
                _receive_header(channel)
        return hasher

    def reuse(self, source_key: str, key: str, partners: Sequence[int]) -> bool:
        """Reuse an object of the base, locally and on each partner. Return False unless all of them could."""
        for rank in partners:
            with self._call(rank, _Reuse(source_key, key)) as channel:
                if not _receive_header(channel)[0]:
                    return False
        return self._reuse_here(source_key, key)

    def _reuse_here(self, source_key: str, key: str) -> bool:
        return self.base is not None and self._store.reuse_object(self.base, source_key, key) is not None

    def fetch(self, rank: int, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        """Read a byte range from the store of `rank` into `buffers`. The caller verifies the checksums."""
        messages = _messages(buffers, self._piece)
        sizes = [sum(map(len, parts)) for parts in messages]
        with self._call(rank, _Read(key, offset, sizes)) as channel:
            targets = [
                parts[0] if len(parts) == 1 else memoryview(bytearray(size))
                for parts, size in zip(messages, sizes, strict=True)
            ]
            for wait in [channel.start_receive(target) for target in targets]:
                wait()
            length, kind = _receive_header(channel)
            channel.receive(error_text := memoryview(bytearray(length)))
        if error_text:
            raise (BackendError if kind == _BACKEND_ERROR else CorruptCheckpointError)(
                str(error_text, "utf-8")
            )
        for parts, joined in zip(messages, targets, strict=True):
            for part in parts if len(parts) > 1 else ():
                part[:], joined = joined[: len(part)], joined[len(part) :]

    def _call(self, rank: int, request: _Put | _Read | _Reuse) -> AbstractContextManager[Channel]:
        assert self._calls is not None
        return self._calls.call(rank, msgspec.msgpack.encode(request))

    def _serve(self, rank: int, encoded: bytes, channel: Channel) -> None:
        request = _decode_request(encoded)
        if isinstance(request, _Read):
            self._send_range(request, channel)
            return
        if isinstance(request, _Reuse):
            channel.send(_FRAME.pack(self._reuse_here(request.source_key, request.key), 0))
            return
        with closing(self._incoming(rank, request.key, channel)) as pieces:
            self._store.put(request.key, pieces, size=request.size)
        channel.send(_FRAME.pack(0, 0))

    def _incoming(self, rank: int, key: str, channel: Channel) -> Generator[Buffer, None, None]:
        """Yield the pieces of an object that `rank` sends. Raises at the end if the checksum differs."""
        hasher = BlockHasher()
        while (header := _receive_header(channel))[0]:
            with self._buffer(header[0]) as piece:
                channel.receive(piece)
                hasher.update(piece)
                yield piece
        if header[1] != xxh3_64_intdigest(hasher.table()):
            raise BackendError(
                f"The copy {self._store.where(key)} was damaged on its way from rank {rank}, and nothing was "
                "committed. Check the network and the memory there, and that nothing changes the state "
                "during a save."
            )

    def _send_range(self, request: _Read, channel: Channel) -> None:
        offset, error_text, kind = request.offset, b"", _CORRUPT
        for size in request.sizes:
            with self._buffer(size) as piece:
                try:
                    if not error_text:
                        self._store.read_into(request.key, offset, [piece])
                except (BackendError, CorruptCheckpointError, ObjectNotFoundError) as error:
                    # Still send every message that the caller waits for, then report the error, so that the
                    # caller can try another copy.
                    error_text = str(error).encode(errors="backslashreplace")
                    kind = _BACKEND_ERROR if isinstance(error, BackendError) else _CORRUPT
                channel.send(piece)
            offset += size
        channel.send(_FRAME.pack(len(error_text), kind))
        channel.send(error_text)

    @contextmanager
    def _buffer(self, size: int) -> Iterator[memoryview]:
        buffer = self._buffers.get()
        try:
            if len(buffer) < size:
                buffer = bytearray(size)
            yield memoryview(buffer)[:size]
        finally:
            self._buffers.put(buffer)


def _receive_header(channel: Channel) -> tuple[int, int]:
    channel.receive(header := memoryview(bytearray(_FRAME.size)))
    length, number = _FRAME.unpack(header)
    return length, number


def _split(view: memoryview, limit: int) -> Iterator[memoryview]:
    return (view[start : start + limit] for start in range(0, len(view), limit))


def _messages(buffers: Sequence[memoryview], limit: int) -> list[list[memoryview]]:
    """Group buffers into messages of at most `limit` bytes: split large ones, and join runs of small ones."""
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
