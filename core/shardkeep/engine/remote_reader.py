"""`load(reader=k)`: rank k opens the checkpoint, and the other ranks send their reads to rank k."""

from collections.abc import Sequence
from functools import partial
from typing import NoReturn

import msgspec
from torch import Tensor

from shardkeep.coordinator.peers import Handler, Peers
from shardkeep.engine import transfer
from shardkeep.engine.reading import Loader
from shardkeep.interfaces.format import Chunk, DecodedChunk, Reader, Workers
from shardkeep.interfaces.store import Buffer, Store
from shardkeep.planner.boxes import Box, whole
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path

_TIED = b"="
"""The first byte of a request for `Reader.tied`, which is the only request that `transfer` lacks."""
_SHARED = -1
"""Each request starts with the rank whose per-rank state it reads, or with this for the shared state."""


def relay_handler(reader: Reader, loader: Loader, workers: Workers) -> Handler:
    """Return the handler that answers each `RelayedReader` by reading from `reader`."""

    def handle(message: bytes) -> Buffer:
        owner, request = int.from_bytes(message[:4], signed=True), message[4:]
        source = reader if owner == _SHARED else reader.own(owner)
        if request.startswith(_TIED):
            return b"1" if source.tied(msgspec.msgpack.decode(request[1:], type=Path)) else b""
        entries = source.catalog.entries
        return transfer.answer(
            request,
            lambda wanted: loader.read_boxes(source, [(entries[w.index], w.box, w.dtype) for w in wanted]),
            lambda indexes: loader.read_values(source, [entries[index] for index in indexes]),
            source.catalog,
        )

    # A pool task runs its subtasks in its own thread, so each request needs only one thread's buffers.
    return lambda _, message: workers.run([partial(handle, message)])[0]


class RelayedReader(transfer.RankReader):
    """Reads the checkpoint that `rank` has open: its shared state, or the per-rank state of `owner`."""

    def __init__(self, peers: Peers, rank: int, workers: Workers, owner: int = _SHARED) -> None:
        self._peers = peers
        self._rank = rank
        self._workers = workers
        self._prefix = owner.to_bytes(4, signed=True)
        super().__init__()

    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        return [[DecodedChunk(whole(e.shape), partial(self._pull, self._indexes[e.path]))] for e, _ in wanted]

    def own(self, rank: int) -> Reader:
        return RelayedReader(self._peers, self._rank, self._workers, rank)

    def tied(self, path: Path) -> bool:
        return bool(self._ask(_TIED + msgspec.msgpack.encode(path)))

    def _ask(self, request: bytes) -> memoryview:
        return self._workers.run([partial(self._peers.ask, self._rank, self._prefix + request)])[0]

    def _pull(self, index: int, box: Box, out: Tensor) -> None:
        transfer.pull(self._peers, self._rank, [(index, box, out)], self._prefix)


class NoStore(Store):
    """A placeholder that gives a `Loader` a URI for its error messages, when data comes from another rank."""

    def __init__(self, uri: str) -> None:
        self.uri = uri

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise AssertionError("a relayed checkpoint has no stored chunks")

    put = read_into = list = delete = stat = _refuse
