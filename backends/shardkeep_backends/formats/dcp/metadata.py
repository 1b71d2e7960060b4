"""Reading `.metadata`, the pickle that indexes and commits a DCP folder.

The unpickler replaces each of DCP's classes with an inert stand-in, so no code runs and torch is not needed.
"""

import collections
import io
import pathlib
import pickle
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from msgspec import Struct

from shardkeep.backend import (
    ITEMSIZE,
    Box,
    CheckpointError,
    CorruptCheckpointError,
    Entry,
    FormatContext,
    ObjectNotFoundError,
    Shape,
)
from shardkeep_backends.formats.common import not_committed
from shardkeep_backends.formats.pickles import validate_pickle
from shardkeep_backends.limits import MAX_DIMENSIONS, MAX_METADATA, stays_inside

KEY = ".metadata"
RANK_LOCAL_KEY = "__0.metadata"
EXTENDED_INDEX = "shardkeep"
"""The attribute of the pickled `Metadata` that holds Shardkeep's extended index. DCP ignores it."""

_VERSION = re.compile(r"(\d{1,9})(\.\d{1,9}){0,2}")
_DCP = "torch.distributed.checkpoint"
_RECORDS = {
    f"{_DCP}.metadata": (
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "BytesStorageMetadata",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    ),
    f"{_DCP}.filesystem": ("_StorageInfo",),
    # Megatron keeps every rank's save plan in the metadata.
    f"{_DCP}.planner": ("SavePlan", "WriteItem", "WriteItemType", "TensorWriteData", "BytesIOWriteData"),
    # The location of these classes before torch 2.3.
    "torch.distributed._shard.sharded_tensor.metadata": ("TensorProperties", "MEM_FORMAT_ENCODING"),
    "torch.serialization": ("_get_layout",),
}
_PLAIN = {
    ("torch", "Size"): tuple,
    ("collections", "OrderedDict"): collections.OrderedDict,
    **{(module, kind.__name__): kind for module in ("builtins", "__builtin__") for kind in (set, frozenset)},
}
_PATHS = {f"{pure}{system}Path" for pure in ("", "Pure") for system in ("Posix", "Windows")}


class ArchiveRange(Struct, frozen=True, order=True, array_like=True, gc=False):
    """The range of an object that holds one `torch.save` archive."""

    key: str
    offset: int
    length: int
    transforms: tuple[str, ...] = ()


@dataclass(frozen=True)
class StockIndex:
    """The contents of `.metadata`."""

    entries: list[Entry]
    """Each entry's path is `(key,)`, with DCP's flat key."""
    extents: dict[str, list[tuple[Box, ArchiveRange]]]
    """Each shard's box and archive, by flat key. Empty shards are omitted. A value has one 0-d box."""
    files: list[str]
    planner_data: Any
    version: str | None
    save_id: str | None
    extended: bytes | None


def read(context: FormatContext) -> StockIndex:
    store = context.store
    try:
        data = store.read(KEY, limit=MAX_METADATA)
    except ObjectNotFoundError:
        if store.stat(RANK_LOCAL_KEY):
            raise CheckpointError(
                f"{store.uri} was saved with use_collectives=False, and nothing in it says whether every "
                "rank finished. Load it with stock dcp.load on the same ranks, and save it again."
            ) from None
        raise not_committed(store, KEY) from None
    return parse(data, store.where(KEY), allow_pickle=context.options["allow_pickle"])


def parse(data: bytes | bytearray, where: str, *, allow_pickle: bool) -> StockIndex:
    try:
        if not allow_pickle:
            validate_pickle(data)
        return _index(_Unpickler(data, allow_pickle).load())
    except _Newer as version:
        raise CheckpointError(
            f"{where} has DCP's format version {version}, and this release reads 1.x. Upgrade Shardkeep."
        ) from None
    except _NotAllowed as name:
        raise CheckpointError(
            f"{where} names {name}, which is no part of DCP's metadata, and unpickling that can run code. "
            'If you trust the checkpoint, pass options={"allow_pickle": True}.'
        ) from None
    except Exception as error:
        raise damaged(where, f"{type(error).__name__}: {str(error)[:300]}") from error


def damaged(where: str, reason: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{where} is damaged ({reason}). Use another copy or an earlier checkpoint."
    )


class _NotAllowed(Exception):
    pass


class _Newer(Exception):
    pass


class _PickledObject:
    state: Any = None

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes | bytearray, allow_pickle: bool) -> None:
        super().__init__(io.BytesIO(data))
        self._allow_pickle = allow_pickle

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on any class or function that it names, so each lookup returns a fresh
        # or an immutable object.
        if name in _RECORDS.get(module, ()):
            return type(name, (_PickledObject,), {})
        if module in ("pathlib", "pathlib._local") and name in _PATHS:
            return lambda *parts: pathlib.PurePosixPath(*parts)
        if module == "torch" and name in ITEMSIZE:
            return name
        if (module, name) in _PLAIN:
            return _PLAIN[module, name]
        if self._allow_pickle:
            return super().find_class(module, name)
        raise _NotAllowed(f"{module}.{name}"[:200])


def _index(root: Any) -> StockIndex:
    fields = root.state
    if (found := _VERSION.match(_typed(fields.get("version"), str | None) or "")) and int(found[1]) > 1:
        raise _Newer(found[0])
    stored = {
        (index.state["fqn"], index.state.get("offset")): _extent(info.state)
        for index, info in fields["storage_data"].items()
    }
    files = sorted({extent.key for extent in stored.values()})
    if outside := [key for key in files if not stays_inside(key)]:
        raise ValueError(f"the file {outside[0]!r} lies outside the checkpoint")
    # Tied keys may share a whole archive. Partial overlaps would let a small file describe a huge state.
    for one, other in pairwise(sorted(set(stored.values()))):
        if one.key == other.key and one.offset + one.length > other.offset:
            raise ValueError(f"two archives overlap at byte {other.offset} of {one.key}")
    entries, extents = [], {}
    for key, item in fields["state_dict_metadata"].items():
        if not _typed(key, str).isascii():
            key.encode()
        if type(item).__name__ == "BytesStorageMetadata":
            entries.append(Entry((key,), kind="value"))
            extents[key] = [(Box.whole(()), stored[key, None])]
            continue
        shape, properties = _shape(item.state["size"]), item.state["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        boxes = [Box(_shape(c.state["offsets"]), _shape(c.state["sizes"])) for c in item.state["chunks"]]
        boxes = [box for box in boxes if box.numel]
        if dtype not in ITEMSIZE or any(Box.whole(shape).intersect(box) != box for box in boxes):
            raise ValueError(f"{key} has an impossible dtype or chunk")
        entries.append(Entry((key,), dtype, shape))
        extents[key] = [(box, stored[key, box.offsets]) for box in boxes]
        if len(boxes) > 1 and len({extent for _, extent in extents[key]}) < len(boxes):
            raise ValueError(f"the chunks of {key} overlap, or share an archive")
    about = getattr(fields.get("storage_meta"), "state", None) or {}
    return StockIndex(
        entries,
        extents,
        files,
        fields.get("planner_data"),
        _typed(fields.get("version"), str | None),
        _typed(about.get("save_id"), str | None),
        _typed(fields.get(EXTENDED_INDEX), bytes | None),
    )


def _extent(info: dict[str, Any]) -> ArchiveRange:
    key = _typed(info["relative_path"], str)
    offset, length, _ = _shape((info["offset"], info["length"], info["offset"] + info["length"]))
    return ArchiveRange(
        key, offset, length, tuple(_typed(t, str) for t in info.get("transform_descriptors") or ())
    )


def _shape(numbers: Any) -> Shape:
    if len(numbers) > MAX_DIMENSIONS:
        raise ValueError(f"a tensor has {len(numbers)} dimensions, where the limit is {MAX_DIMENSIONS}")
    if not all(type(number) is int and 0 <= number < 1 << 63 for number in numbers):
        raise ValueError("a size or offset is not a count")
    return tuple(numbers)


def _typed(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"a {type(value).__name__} stands where {kind} should")
    return value
