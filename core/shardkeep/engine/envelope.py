"""The stored form of an object that has gone through block layers. docs/format.md specifies it."""

import base64
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Annotated

from msgspec import Meta, Struct

from shardkeep.interfaces.checked_json import decode_checked_json, encode_checked_json
from shardkeep.interfaces.store import Buffer

VERSION = 2
MAGIC = b"\x89SKLAYER"
BLOCK = 1 << 20
MAX_GROWTH = 64 << 10
"""How much longer one layer may make a block."""
TRAILER = 4 + len(MAGIC)
MAX_FOOTER = 256 << 20

# An object whose key ends in ".json" is wrapped in JSON, whose version makes the first release refuse it.
# That release would take other bytes for a damaged manifest, and prune the step.
JSON_START = b'{"version":%d,"envelope":"' % VERSION
JSON_END = b'","format":"shardkeep-layers"}'


class Footer(Struct, frozen=True):
    layers: Annotated[list[tuple[str, bytes]], Meta(min_length=1, max_length=8)]
    """The name and the parameters of each layer, in the order in which they were applied."""
    block: Annotated[int, Meta(ge=1, le=64 << 20)]
    size: Annotated[int, Meta(ge=0)]
    """The size of the object before the layers."""
    lengths: list[list[int]]
    """For each block, its length after each layer."""

    def plain_length(self, number: int) -> int:
        return min(self.block, self.size - number * self.block)

    def starts(self) -> list[int]:
        """Return where each stored block starts, and then where the last one ends."""
        return list(accumulate((lengths[-1] for lengths in self.lengths), initial=len(MAGIC)))


def closing_bytes(footer: Footer) -> bytes:
    encoded = encode_checked_json(footer, version=VERSION)
    return encoded + len(encoded).to_bytes(4, "little") + MAGIC


def closing_length(tail: Buffer) -> int:
    """Return the length of the footer with its trailer, given the object's last bytes."""
    return int.from_bytes(tail[-TRAILER:][:4], "little") + TRAILER


def parse_footer(closing: Buffer, stored_size: int, where: str) -> Footer:
    """Decode the result of `closing_bytes`. Raises `ValueError` unless it fits an object of this size."""
    footer = decode_checked_json(bytes(closing[:-TRAILER]), Footer, version=VERSION, where=where)
    if len(footer.lengths) != footer.size // footer.block + 1:
        raise ValueError("it has the wrong number of blocks")
    for number, lengths in enumerate(footer.lengths):
        steps = pairwise((footer.plain_length(number), *lengths))
        if len(lengths) != len(footer.layers) or any(not 0 <= b <= a + MAX_GROWTH for a, b in steps):
            raise ValueError("a block has an impossible length")
    if footer.starts()[-1] + len(closing) != stored_size:
        raise ValueError("its blocks do not add up to its size")
    return footer


def blocks_of(data: Iterable[Buffer]) -> Iterator[memoryview]:
    """Cut a stream into blocks of `BLOCK` bytes, and a shorter last one. Each is valid until the next."""
    partial = bytearray()
    for buffer in data:
        view = memoryview(buffer).cast("B")
        if partial:
            room = BLOCK - len(partial)
            partial += view[:room]
            view = view[room:]
            if len(partial) < BLOCK:
                continue
            yield memoryview(partial)
        while len(view) >= BLOCK:
            yield view[:BLOCK]
            view = view[BLOCK:]
        partial = bytearray(view)
    yield memoryview(partial)


def starts_envelope(data: Buffer) -> bool:
    return bytes(data[: len(JSON_START)]).startswith((MAGIC, JSON_START))


def ends_envelope(data: Buffer) -> bool:
    return bytes(data[-len(JSON_END) :]).endswith((MAGIC, JSON_END))


def wrap_in_json(envelope: bytes) -> bytes:
    return JSON_START + base64.b64encode(envelope) + JSON_END


def unwrap(data: Buffer) -> memoryview:
    """Return the envelope of a whole object, which may be wrapped in JSON. Raises `ValueError`."""
    view = memoryview(data)
    if view[: len(JSON_START)] == JSON_START and view[-len(JSON_END) :] == JSON_END:
        view = memoryview(base64.b64decode(view[len(JSON_START) : -len(JSON_END)], validate=True))
    if not view[: len(MAGIC)] == MAGIC == view[-len(MAGIC) :]:
        raise ValueError("its start or its end is missing")
    return view
