"""Encodes and decodes safetensors headers: an 8-byte length, then JSON that describes each tensor."""

from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from shardkeep_backends.limits import MAX_DIMENSIONS

PREFIX = 8
METADATA = "__metadata__"

CODES = {
    "bool": "BOOL",
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
"""Maps torch dtypes to safetensors dtypes. Packed dtypes, whose shapes differ in the two, are left out."""

Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]


class Slot(Struct, gc=False):
    """One tensor's header entry. `data_offsets` are its start and end, counted from the end of the header."""

    dtype: str
    shape: Annotated[tuple[Count, ...], Meta(max_length=MAX_DIMENSIONS + 1)]
    """Allows one extra dimension, which the native format may add for the bytes of each element."""
    data_offsets: tuple[Count, Count]


_decode_items = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_slot = msgspec.json.Decoder(Slot).decode


def encode_header(slots: Mapping[str, Slot], metadata: Mapping[str, str]) -> bytes:
    """Return the length prefix and the JSON, padded so that the data starts at a multiple of 8."""
    text = msgspec.json.encode({METADATA: metadata, **slots})
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(PREFIX, "little") + text


def decode_header(text: bytes | bytearray | memoryview) -> tuple[dict[str, Slot], dict[str, str]]:
    """Parse a header's JSON into its tensors, in order, and metadata. Raises `ValueError` if malformed."""
    try:
        items = _decode_items(text)
        metadata = msgspec.json.decode(items.pop(METADATA, b"null"), type=dict[str, str] | None)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    slots = {}
    try:
        for name, item in items.items():
            slots[name] = _decode_slot(item)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"{name[:200]}: {error}") from None
    return slots, metadata or {}
