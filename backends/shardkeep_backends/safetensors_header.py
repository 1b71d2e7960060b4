"""The header of a safetensors file: 8 bytes of length, then JSON that places each tensor."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

PREFIX = 8
MAX_HEADER = 100_000_000
"""The limit of the safetensors library."""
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
"""Safetensors' name for each dtype whose shape it writes as torch does."""


class Slot(Struct, gc=False):
    """One tensor. The offsets count from the end of the header."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_decode_items = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_slot = msgspec.json.Decoder(Slot).decode


def encode_header(slots: Mapping[str, Slot], metadata: Mapping[str, str]) -> bytes:
    """All that comes before the data, padded so that the data starts at a multiple of 8."""
    text = msgspec.json.encode({METADATA: metadata, **slots})
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(PREFIX, "little") + text


def decode_header(text: bytes | bytearray | memoryview) -> tuple[dict[str, Slot], dict[str, str]]:
    """The tensors, in the header's order, and the metadata. Raises `ValueError` for malformed JSON."""
    try:
        items = _decode_items(text)
        metadata = msgspec.json.decode(items.pop(METADATA, b"null"), type=dict[str, str] | None)
        return {name: _decode_slot(item) for name, item in items.items()}, metadata or {}
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
