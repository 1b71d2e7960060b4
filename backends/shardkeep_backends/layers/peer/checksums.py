"""Checksums each 1 MiB block of an object, so that the layer detects damaged copies in any format."""

from xxhash import xxh3_64

BLOCK = 1 << 20
WIDTH = 8
"""The size in bytes of one checksum. A checksum table is an object's block checksums, concatenated."""


class BlockHasher:
    """Builds a stream's checksum table: the XXH3-64 of every `BLOCK` bytes. The last block may be short."""

    def __init__(self) -> None:
        self.size = 0
        self._table = bytearray()
        self._block = xxh3_64()

    def update(self, view: memoryview) -> None:
        while view:
            room = BLOCK - self.size % BLOCK
            part, view = view[:room], view[room:]
            self._block.update(part)
            self.size += len(part)
            if len(part) == room:
                self._table += self._block.digest()
                self._block.reset()

    def table(self) -> bytes:
        return bytes(self._table + self._block.digest() if self.size % BLOCK else self._table)
