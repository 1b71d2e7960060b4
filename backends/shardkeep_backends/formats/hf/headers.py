"""The headers of weight files: read and checked, or made."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod

from shardkeep.backend import ITEMSIZE, CheckpointError, Store
from shardkeep_backends.formats.hf.documents import damaged, refuse_placeholder
from shardkeep_backends.limits import MAX_HEADER
from shardkeep_backends.safetensors_header import (
    CODES,
    PREFIX,
    Slot,
    decode_header,
    encode_header,
)

Shape = tuple[int, ...]

SHARDING = "DCP_SHARDING_INFO"
"""Metadata, as DCP writes it: where each tensor of a per-rank file lies in the whole one."""
SHAPES = "shardkeep.shapes"
"""Metadata: the whole tensors' shapes, which DCP leaves to be inferred."""
TIED = "shardkeep.tied"
"""Metadata: the names that were left out, each with the tensor that it is tied to."""

_PAIRS = "float4_e2m1fn_x2"
"""Torch counts these in pairs, and safetensors one by one."""
_CODES = {**CODES, _PAIRS: "F4"}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


@dataclass(frozen=True)
class Header:
    key: str
    tensors: dict[str, tuple[str, Shape, int]]
    """Each tensor's dtype and shape as torch has them, and its offset in the file."""
    metadata: dict[str, str]


def can_store(dtype: str, shape: Shape) -> bool:
    return dtype in CODES or (dtype == _PAIRS and bool(shape))


def make_header(tensors: Iterable[tuple[str, str, Shape]], metadata: Mapping[str, str]) -> tuple[bytes, int]:
    """The header for these names, dtypes and shapes in this order, and the size of the whole file."""
    slots: dict[str, Slot] = {}
    position = 0
    for name, dtype, shape in tensors:
        span = (position, position := position + prod(shape) * ITEMSIZE[dtype])
        slots[name] = Slot(_CODES[dtype], (*shape[:-1], 2 * shape[-1]) if dtype == _PAIRS else shape, span)
    header = encode_header(slots, {"format": "pt", **metadata})
    if len(header) > MAX_HEADER:
        raise CheckpointError(f"{len(slots)} tensors are too many for one file. Lower max_shard_size.")
    return header, len(header) + position


def read_header(store: Store, key: str, size: int) -> Header:
    """The header of a file of `size` bytes, which must hold exactly what the header describes."""
    start = store.read_range(key, 0, min(size, 64))
    refuse_placeholder(store, key, start)
    if size <= PREFIX:
        raise damaged(store, key, f"it has only {size} bytes")
    length = int.from_bytes(start[:PREFIX], "little")
    if not start[PREFIX:].lstrip().startswith(b"{"):
        raise damaged(store, key, "it does not start as a safetensors file does")
    if length > MAX_HEADER:
        raise damaged(store, key, f"its header has {length} bytes, where the limit is {MAX_HEADER}")
    base = PREFIX + length
    if base > size:
        raise damaged(store, key, f"it is truncated, at byte {size} of its header")
    try:
        slots, metadata = decode_header(store.read_range(key, PREFIX, length))
    except ValueError as error:
        raise damaged(store, key, f"its header is not valid ({error})") from None
    tensors = {}
    position = 0
    for name, slot in sorted(slots.items(), key=lambda item: item[1].data_offsets):
        dtype, shape = _as_torch(store, key, name, slot)
        if slot.data_offsets != (position, position + prod(shape) * ITEMSIZE[dtype]):
            raise damaged(store, key, f"the offsets of {name} do not fit its shape and its neighbours")
        tensors[name] = (dtype, shape, base + position)
        position = slot.data_offsets[1]
    if base + position != size:
        state = "truncated" if size < base + position else "too long"
        raise damaged(
            store, key, f"it is {state}, with {size} bytes where its header gives {base + position}"
        )
    return Header(key, tensors, metadata)


def _as_torch(store: Store, key: str, name: str, slot: Slot) -> tuple[str, Shape]:
    dtype, shape = _DTYPES.get(slot.dtype), slot.shape
    if dtype is None:
        raise CheckpointError(f"{name} in {store.where(key)} has the dtype {slot.dtype}, which torch lacks.")
    if dtype == _PAIRS and (not shape or shape[-1] % 2):
        raise damaged(store, key, f"{name} has the impossible shape {shape}")
    return dtype, (*shape[:-1], shape[-1] // 2) if dtype == _PAIRS else shape
