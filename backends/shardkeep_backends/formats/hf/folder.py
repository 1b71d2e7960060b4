"""A folder of safetensors files, opened: its tensors as they are stored, and its configuration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from shardkeep.backend import (
    Box,
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    FormatContext,
    RawChunk,
    Store,
)
from shardkeep_backends.formats.hf import names
from shardkeep_backends.formats.hf.discovery import Listing, Weights, find_weights, list_folder, look_up
from shardkeep_backends.formats.hf.documents import damaged, read_document
from shardkeep_backends.formats.hf.headers import SHAPES, SHARDING, TIED, Header, Shape, read_header
from shardkeep_backends.limits import MAX_DIMENSIONS
from shardkeep_backends.safetensors_header import Count

T = TypeVar("T")


class StoredTensor(Struct, frozen=True, gc=False):
    dtype: str
    shape: Shape
    chunks: Sequence[RawChunk]
    """Disjoint, and together the whole tensor. There is one, unless the files are per-rank shards."""

    def touching(self, box: Box) -> Sequence[RawChunk]:
        """The chunks that are needed for `box`."""
        return self.chunks if len(self.chunks) == 1 else [c for c in self.chunks if c.box.intersect(box)]


@dataclass(frozen=True)
class Folder:
    store: Store
    listing: Listing
    """The top level. A single file is listed under the empty key."""
    files: Listing
    """The weight files."""
    tensors: Mapping[str, StoredTensor]
    config: dict[str, Any] | None
    recorded_ties: Mapping[str, str]
    """The names that our own export left out, each with its twin."""


_Counts = Annotated[tuple[Count, ...], Meta(max_length=MAX_DIMENSIONS)]


class _ShardOffsets(Struct):
    saved_offsets: _Counts


def open_folder(context: FormatContext) -> Folder:
    """Read and check every header. Raises `CorruptCheckpointError`, naming all damaged files."""
    store = context.store
    listing = list_folder(store)
    weights = find_weights(store, listing)
    files = look_up(store, weights.files, listing)

    def attempt(key: str) -> Header | str:
        if key not in files:
            return f"{store.where(key)} is absent, though {weights.index} names it."
        try:
            return read_header(store, key, files[key].size)
        except CorruptCheckpointError as error:
            return str(error)

    results = context.workers.run([partial(attempt, key) for key in weights.files])
    _refuse(store, [result for result in results if isinstance(result, str)])
    headers = [result for result in results if isinstance(result, Header)]
    if weights.index is None and any(SHAPES in header.metadata for header in headers):
        raise CheckpointNotFoundError(
            f"The per-rank shards at {store.uri} are incomplete: they are whole only together, in a folder "
            f"with {names.SHARD_LIST}, which their export writes last."
        )
    ties = {n: twin for h in headers for n, twin in _metadata(store, h, TIED, dict[str, str]).items()}
    config = read_document(store, names.CONFIG) if names.CONFIG in listing else None
    return Folder(store, listing, files, _tensors(store, weights, headers), config, ties)


def _refuse(store: Store, problems: list[str]) -> None:
    if len(problems) == 1:
        raise CorruptCheckpointError(problems[0])
    if problems:
        raise CorruptCheckpointError.listing(f"The checkpoint at {store.uri} is damaged:", problems)


def _metadata(store: Store, header: Header, key: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(header.metadata.get(key, "{}"), type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise damaged(store, header.key, f"its {key} is not valid ({error})") from None


def _tensors(store: Store, weights: Weights, headers: Sequence[Header]) -> dict[str, StoredTensor]:
    pieces: dict[str, list[tuple[str, RawChunk]]] = {name: [] for name in weights.weight_map}
    shapes: dict[str, Shape] = {}
    for header in headers:
        version = header.metadata.get("DCP_VERSION", "1.0")
        if version.partition(".")[0] != "1":
            raise CheckpointError(
                f"{store.where(header.key)} has DCP_VERSION {version[:20]}, and this release reads 1.x. "
                "Upgrade Shardkeep."
            )
        places = _metadata(store, header, SHARDING, dict[str, _ShardOffsets])
        shapes |= _metadata(store, header, SHAPES, dict[str, _Counts])
        for name, (dtype, shape, offset) in header.tensors.items():
            # Where a tensor is in two files, the index says which one counts.
            if weights.weight_map.get(name, header.key) == header.key:
                box = Box(places[name].saved_offsets, shape) if name in places else Box.whole(shape)
                if len(box.offsets) != len(shape):
                    raise damaged(store, header.key, f"it puts {name} at the offsets {box.offsets}")
                pieces.setdefault(name, []).append((dtype, RawChunk(box, header.key, offset)))
    tensors, problems = {}, []
    for name, found in pieces.items():
        if not found:
            problems.append(
                f"{store.where(weights.index or '')} puts {name} in {weights.weight_map[name]}, which does "
                "not hold it. The index and the files are from different saves."
            )
        elif isinstance(tensor := _joined(found, shapes.get(name)), str):
            problems.append(f"{name} at {store.uri} {tensor}")
        else:
            tensors[name] = tensor
    _refuse(store, problems)
    return tensors


def _joined(pieces: list[tuple[str, RawChunk]], shape: Shape | None) -> StoredTensor | str:
    """One tensor from its pieces, or what is wrong with them."""
    dtype, first = pieces[0]
    if len(pieces) == 1 and not any(first.box.offsets) and shape in (None, first.box.sizes):
        return StoredTensor(dtype, first.box.sizes, [first])
    boxes = [chunk.box for _, chunk in pieces]
    files = ", ".join(chunk.key for _, chunk in pieces[:4]) + (", ..." if len(pieces) > 4 else "")
    alike = all(other == dtype and len(c.box.sizes) == len(first.box.sizes) for other, c in pieces)
    if not alike or Box.any_overlap(boxes):
        return f"is stored more than once, in {files}. Remove the stale files, or give the URI of one file."
    ends = tuple(max(box.offsets[d] + box.sizes[d] for box in boxes) for d in range(len(first.box.sizes)))
    covered = sum(box.numel for box in boxes)
    if covered != prod(shape or ends) or (covered and shape not in (None, ends)):
        return f"has shards in {files} that do not add up to its shape {shape or ends}. A file is missing."
    return StoredTensor(dtype, shape or ends, [chunk for _, chunk in pieces if chunk.box.numel])
