"""A complete format plugin: `flat+file:///run` writes one data object for each rank, and a JSON index."""

import re
import uuid

import msgspec

from shardkeep.backend import (
    Box,
    Catalog,
    CorruptCheckpointError,
    Format,
    FormatBackend,
    KeyPath,
    RawChunk,
    Reader,
    Writer,
    commit_by_put,
    hookimpl,
)

SHARDKEEP_API_VERSION = 1

INDEX = "flat.json"
DATA = re.compile(r"flat-[0-9a-f]{32}-\d+\.bin")
BLOCK = 1 << 20

Piece = tuple[KeyPath, Box, str, int, list[int]]
"""One stored shard: its entry's path, its box, its object's key, its byte offset, and its checksums."""


class Index(msgspec.Struct):
    catalog: Catalog
    pieces: list[Piece]


def read_index(store):
    try:
        return msgspec.json.decode(store.read(INDEX, limit=1 << 30), type=Index)
    except msgspec.DecodeError as error:
        raise CorruptCheckpointError(f"{store.where(INDEX)} is damaged: {error}.") from None


class FlatReader(Reader):
    def __init__(self, index):
        self.catalog = index.catalog
        self.chunks = {}
        for path, box, key, offset, checksums in index.pieces:
            self.chunks.setdefault(path, []).append(RawChunk(box, key, offset, checksums, BLOCK))

    def locate(self, wanted):
        return [[c for c in self.chunks.get(e.path, ()) if c.box.intersect(box)] for e, box in wanted]

    def values(self, entries):
        return [self.chunks[entry.path][0] for entry in entries]


class FlatWriter(Writer):
    def __init__(self, store, job):
        self.store, self.job = store, job
        self.replaced, self.written = set(), []

    def prepare(self):
        if self.store.stat(INDEX):
            self.replaced = {key for _, _, key, _, _ in read_index(self.store).pieces}
        # Every rank gets this id as its `ticket`. Unique file names keep the old checkpoint intact until the
        # new one commits.
        return uuid.uuid4().hex.encode()

    def write(self, ticket):
        key, pieces = f"flat-{ticket.decode()}-{self.job.rank}.bin", []

        def buffers():
            offset = 0
            for item in self.job.items:
                checksums = []
                yield from self.job.stream([item], checksums, BLOCK)
                pieces.append((item.entry.path, item.box, key, offset, checksums))
                offset += item.nbytes

        if self.job.items:
            self.written = [key]
            self.store.put(key, buffers(), size=sum(item.nbytes for item in self.job.items))
        return msgspec.json.encode(pieces)

    def commit(self, receipts):
        pieces = [piece for receipt in receipts for piece in msgspec.json.decode(receipt, type=list[Piece])]
        index = msgspec.json.encode(Index(self.job.catalog, pieces))

        def is_ours():
            return self.store.read(INDEX, limit=1 << 30) == index

        commit_by_put(self, self.store, INDEX, index, overwrite=self.job.overwrite, is_ours=is_ours)

    def remove_replaced(self):
        self.store.delete([key for key in self.replaced if DATA.fullmatch(key)])

    def discard(self):
        self.store.delete(self.written)


class FlatFormat(Format):
    def open(self):
        return FlatReader(read_index(self.context.store))

    def writer(self, job):
        return FlatWriter(self.context.store, job)


@hookimpl
def shardkeep_backends():
    return [FormatBackend("flat", FlatFormat, detect=lambda store, listing: INDEX in listing)]
