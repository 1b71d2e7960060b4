"""Writing one data file: `torch.save` archives for DCP, and the checksums for the extended index."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache

import xxhash
from msgspec import Struct, field

from shardkeep.backend import Box, Buffer, Entry, RawChunk, SaveJob, Shape, WriteItem
from shardkeep_backends.formats.dcp.extended_index import BLOCK
from shardkeep_backends.formats.dcp.metadata import ArchiveRange
from shardkeep_backends.formats.torch_save.streaming import ALIGNMENT, pickle_tree, stream_archive

_SMALL = 64 << 10
_BATCH = 1 << 20

Blob = tuple[list[str], Callable[[], Iterable[Buffer]]]
"""The flat keys that share one value, and a function that produces the value's archive."""


class DataFile(Struct, array_like=True):
    """The record of what one file holds. It is filled in while `content` is consumed."""

    key: str
    size: int = 0
    shards: list[tuple[int, RawChunk, ArchiveRange]] = field(default_factory=list)
    """For each shard: its entry's position in the catalog, its raw bytes, and the archive around them."""
    values: list[tuple[int, RawChunk]] = field(default_factory=list)
    """Values in Shardkeep's encoding, stored in byte ranges that DCP's index does not mention."""
    blobs: list[tuple[list[str], ArchiveRange]] = field(default_factory=list)

    def content(
        self,
        job: SaveJob,
        items: Sequence[WriteItem],
        values: Sequence[tuple[int, bytes]],
        blobs: Sequence[Blob],
    ) -> Iterator[Buffer]:
        """Yield the file's bytes, joining small pieces into larger buffers."""
        batch = bytearray()
        for buffer in self._pieces(job, items, values, blobs):
            self.size += len(buffer)
            small = len(buffer) <= _SMALL
            if small:
                batch += buffer
            if batch and (not small or len(batch) >= _BATCH):
                yield batch
                batch = bytearray()
            if not small:
                yield buffer
        yield batch

    def _pieces(
        self,
        job: SaveJob,
        items: Sequence[WriteItem],
        values: Sequence[tuple[int, bytes]],
        blobs: Sequence[Blob],
    ) -> Iterator[Buffer]:
        for index, data in values:
            sums = [xxhash.xxh3_64_intdigest(data[at : at + BLOCK]) for at in range(0, len(data), BLOCK)]
            self.values.append((index, RawChunk(Box.whole((len(data),)), self.key, self.size, sums, BLOCK)))
            yield data
        for keys, produce in blobs:
            start = self.size
            yield from produce()
            self.blobs.append((keys, ArchiveRange(self.key, start, self.size - start)))
        for item in items:
            yield bytes(-self.size % ALIGNMENT)
            start, sums, offsets = self.size, [], list[int]()
            pickled = _pickle(item.entry.dtype, item.box.sizes)
            yield from stream_archive(pickled, [job.stream([item], sums, BLOCK)], offsets)
            chunk = RawChunk(item.box, self.key, start + offsets[0], sums, BLOCK)
            self.shards.append((item.index, chunk, ArchiveRange(self.key, start, self.size - start)))


@lru_cache(maxsize=1024)
def _pickle(dtype: str, shape: Shape) -> bytes:
    return pickle_tree(Entry((), dtype, shape))[0]
