"""`load(reader=k)`: one rank has the storage, and the others read the checkpoint through it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NoReturn

import msgspec
from torch import Tensor

from shardkeep.coordinator.peers import Peers
from shardkeep.engine import transfer
from shardkeep.engine.reading import Loader
from shardkeep.interfaces.format import Chunk, DecodedChunk, RawChunk, Reader, Workers
from shardkeep.interfaces.store import Buffer, Store
from shardkeep.planner.boxes import Box, whole
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path

_CATALOG, _VALUES, _TENSORS, _TIED = b"c", b"v", b"t", b"="
_SHARED = -1


def relay_handler(reader: Reader, loader: Loader, workers: Workers) -> Callable[[int, bytes], Buffer]:
    """How the rank with the storage answers a `RelayedReader`."""

    def read(source: Reader, asks: Sequence[transfer.Ask]) -> Iterable[Tensor]:
        return loader.read_boxes(source, [(source.catalog.entries[a.index], a.box, a.dtype) for a in asks])

    def handle(request: bytes) -> Buffer:
        kind, owner, body = request[:1], int.from_bytes(request[1:5], signed=True), request[5:]
        source = reader if owner == _SHARED else reader.own(owner)
        if kind == _CATALOG:
            return msgspec.msgpack.encode(source.catalog)
        if kind == _TIED:
            return b"1" if source.tied(msgspec.msgpack.decode(body, type=Path)) else b""
        if kind == _VALUES:
            entries = [source.catalog.entries[index] for index in msgspec.msgpack.decode(body)]
            return msgspec.msgpack.encode(loader.read_values(source, entries))
        return transfer.answer(body, partial(read, source))

    # As one task, so that a request uses one thread's buffers however many ranks are asking.
    return lambda _, request: workers.run([partial(handle, request)])[0]


class RelayedReader(Reader):
    def __init__(self, peers: Peers, rank: int, workers: Workers, owner: int = _SHARED) -> None:
        self._peers = peers
        self._rank = rank
        self._workers = workers
        self._owner = owner.to_bytes(4, signed=True)
        self.catalog = msgspec.msgpack.decode(self._ask(_CATALOG, b""), type=Catalog)
        self._indexes = {entry.path: index for index, entry in enumerate(self.catalog.entries)}

    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        return [[DecodedChunk(whole(e.shape), partial(self._pull, self._indexes[e.path]))] for e, _ in wanted]

    def values(self, entries: Sequence[Entry]) -> list[RawChunk | bytes]:
        request = msgspec.msgpack.encode([self._indexes[entry.path] for entry in entries])
        return [*msgspec.msgpack.decode(self._ask(_VALUES, request), type=list[bytes])]

    def own(self, rank: int) -> Reader:
        return RelayedReader(self._peers, self._rank, self._workers, rank)

    def tied(self, path: Path) -> bool:
        return bool(self._ask(_TIED, msgspec.msgpack.encode(path)))

    def _ask(self, kind: bytes, body: bytes) -> memoryview:
        return self._workers.run([partial(self._peers.ask, self._rank, kind + self._owner + body)])[0]

    def _pull(self, index: int, box: Box, out: Tensor) -> None:
        transfer.pull(self._peers, self._rank, [(index, box, out)], _TENSORS + self._owner)


class NoStore(Store):
    """What a rank that reads through another has for a store: only a name."""

    def __init__(self, uri: str) -> None:
        self.uri = uri

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise AssertionError("a relayed checkpoint has no stored chunks")

    put = read_into = list = delete = stat = _refuse
