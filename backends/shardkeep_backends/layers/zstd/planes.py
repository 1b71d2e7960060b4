"""Compresses a block by byte plane.

Of a floating-point number, only the byte with the exponent compresses: the other bytes are noise. So a block
is split into planes, each of which has every second or fourth byte, and only the planes that will shrink are
compressed. A layer sees no dtypes, so a sample of the block decides.

The stored block starts with one byte, the number of planes, or 0 if the block is stored as it is. Each plane
follows as its length in 4 bytes and its data. A plane that is shorter than its share of the block is a zstd
frame.
"""

import threading

import numpy as np
import zstandard

from shardkeep.backend import Block, BlockLayer, Buffer

_SAMPLE = 1024
"""The bytes that are sampled of each plane."""
_MOST_BITS = 7.0
"""A plane is compressed if its sample has less entropy for each byte. Noise has about 7.8 bits."""
_ALIKE_BITS = 0.5
_LENGTH = 4
# Exponents have no repeats worth finding, so the search is cut to a minimum, and Huffman coding does the
# work.
_FOR_PLANES = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, hash_log=6, min_match=7, window_log=17, write_content_size=True
)
_local = threading.local()
"""zstandard's contexts serve one thread at a time."""


class ZstdLayer(BlockLayer):
    def encode(self, data: memoryview, block: Block) -> Buffer:
        shrinks = _planes_that_shrink(np.frombuffer(data, np.uint8))
        if not any(shrinks):
            return b"".join((b"\0", data))
        width = len(shrinks)
        parts: list[Buffer] = [bytes([width])]
        for plane, compress in zip(_split(data, width), shrinks, strict=True):
            packed = self._compressor(width).compress(plane) if compress else plane
            packed = packed if len(packed) < len(plane) else plane
            parts += [len(packed).to_bytes(_LENGTH, "little"), packed]
        return b"".join(parts)

    def decode(self, data: memoryview, size: int, block: Block) -> Buffer:
        if not data or data[0] not in (0, 1, 2, 4):
            raise ValueError("a block has an unknown number of planes")
        width, rest = data[0], data[1:]
        planes: list[Buffer] = []
        for number in range(width):
            length, share = int.from_bytes(rest[:_LENGTH], "little"), len(range(number, size, width))
            stored, rest = rest[_LENGTH : _LENGTH + length], rest[_LENGTH + length :]
            planes.append(stored if len(stored) == share else self._decompress(stored, share))
        return _join(planes, size) if width else rest

    def _compressor(self, width: int) -> zstandard.ZstdCompressor:
        if not hasattr(_local, "compressors"):
            general = zstandard.ZstdCompressor(level=1)
            _local.compressors = general, zstandard.ZstdCompressor(compression_params=_FOR_PLANES)
        compressor: zstandard.ZstdCompressor = _local.compressors[width > 1]
        return compressor

    def _decompress(self, frame: memoryview, size: int) -> bytes:
        if not hasattr(_local, "decompressor"):
            _local.decompressor = zstandard.ZstdDecompressor()
        try:
            # zstandard allocates the size that the frame declares, so that is checked first.
            if zstandard.frame_content_size(frame) != size:
                raise ValueError("a compressed plane declares the wrong size")
            plane: bytes = _local.decompressor.decompress(frame)
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from None
        return plane


def _planes_that_shrink(block: np.ndarray) -> list[bool]:
    """Return, for each plane that the block should be split into, whether to compress it."""
    rows = block[: len(block) // 4 * 4].reshape(-1, 4)
    if len(rows) < _SAMPLE:
        return [len(block) > 0]
    # An odd stride visits every column of a matrix whose width is a power of two.
    sample = rows[:: len(rows) // _SAMPLE | 1]
    counts = np.bincount((sample + np.arange(0, 1024, 256)).ravel(), minlength=1024).reshape(4, 256)
    shares = counts / len(sample)
    bits = -(shares * np.log2(shares, where=counts > 0, out=np.zeros_like(shares))).sum(1)
    if np.ptp(bits) < _ALIKE_BITS:
        return [bool(bits.mean() < _MOST_BITS)]
    repeats = np.abs(bits[:2] - bits[2:]).max() < _ALIKE_BITS
    return [bool(plane < _MOST_BITS) for plane in bits[: 2 if repeats else 4]]


def _split(data: memoryview, width: int) -> list[memoryview]:
    """Return the planes. Shifting whole words is several times as fast as copying with a stride."""
    if width == 1:
        return [data]
    padded = data if len(data) % width == 0 else bytes(data) + bytes(-len(data) % width)
    words = np.frombuffer(padded, f"<u{width}")
    planes = (words >> 8 * number if number else words for number in range(width))
    return [plane.astype(np.uint8).data[: len(range(n, len(data), width))] for n, plane in enumerate(planes)]


def _join(planes: list[Buffer], size: int) -> Buffer:
    if (width := len(planes)) == 1:
        return planes[0]
    words = np.zeros(-(-size // width), f"<u{width}")
    for number, plane in enumerate(reversed(planes)):
        if number:
            words <<= 8
        words[: len(plane)] |= np.frombuffer(plane, np.uint8)
    return words.view(np.uint8).data[:size]
