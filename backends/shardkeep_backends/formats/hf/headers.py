"""Reads, validates and builds the headers of safetensors weight files."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod

from shardkeep.backend import ITEMSIZE, CheckpointError, Shape, Store
from shardkeep_backends.formats.hf.documents import damaged, refuse_placeholder
from shardkeep_backends.limits import MAX_HEADER
from shardkeep_backends.safetensors_header import CODES, PREFIX, Slot, decode_header, encode_header

SHARDING = "DCP_SHARDING_INFO"
"""DCP's metadata key for the offsets of each shard in a per-rank file within its full tensor."""
SHAPES = "shardkeep.shapes"
"""The metadata key for the full shape of each sharded tensor, which DCP does not record."""
TIED = "shardkeep.tied"
"""The metadata key that maps each omitted tied name to the name under which the tensor is stored."""

_FP4_PAIRS = "float4_e2m1fn_x2"
"""Torch packs two FP4 values in one element, so safetensors' last dimension is twice torch's."""
_CODES = {**CODES, _FP4_PAIRS: "F4"}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


@dataclass(frozen=True)
class Header:
    key: str
    tensors: dict[str, tuple[str, Shape, int]]
    """For each tensor: its torch dtype, its torch shape, and its byte offset in the file."""
    metadata: dict[str, str]


def can_store(dtype: str, shape: Shape) -> bool:
    return dtype in CODES or (dtype == _FP4_PAIRS and bool(shape))


def make_header(tensors: Iterable[tuple[str, str, Shape]], metadata: Mapping[str, str]) -> tuple[bytes, int]:
    """Return the header for `tensors` (name, dtype, shape) laid out in order, and the file's total size."""
    slots: dict[str, Slot] = {}
    position = 0
    for name, dtype, shape in tensors:
        span = (position, position := position + prod(shape) * ITEMSIZE[dtype])
        slots[name] = Slot(
            _CODES[dtype], (*shape[:-1], 2 * shape[-1]) if dtype == _FP4_PAIRS else shape, span
        )
    header = encode_header(slots, {"format": "pt", **metadata})
    if len(header) > MAX_HEADER:
        raise CheckpointError(f"{len(slots)} tensors are too many for one file. Lower max_shard_size.")
    return header, len(header) + position


def read_header(store: Store, key: str, size: int) -> Header:
    """Read a file's header, and check that its tensors exactly fill the file's `size` bytes."""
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
    if dtype == _FP4_PAIRS and (not shape or shape[-1] % 2):
        raise damaged(store, key, f"{name} has the impossible shape {shape}")
    return dtype, (*shape[:-1], shape[-1] // 2) if dtype == _FP4_PAIRS else shape
