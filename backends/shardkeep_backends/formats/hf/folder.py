"""Opens a folder of weight files: parses its config and headers, and locates each stored tensor."""

import re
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
    Chunk,
    CorruptCheckpointError,
    FormatContext,
    RawChunk,
    Shape,
    Store,
)
from shardkeep_backends.formats.hf import names
from shardkeep_backends.formats.hf.discovery import Listing, Weights, find_weights, list_folder, look_up
from shardkeep_backends.formats.hf.documents import damaged, read_document
from shardkeep_backends.formats.hf.headers import SHAPES, SHARDING, TIED, Header, read_header
from shardkeep_backends.limits import MAX_DIMENSIONS
from shardkeep_backends.safetensors_header import Count

T = TypeVar("T")

_OF_THE_FILE = re.compile(r"format$|DCP_|shardkeep\.")


class StoredTensor(Struct, frozen=True, gc=False):
    dtype: str
    shape: Shape
    chunks: Sequence[Chunk]
    """Non-overlapping chunks that cover the tensor. Only per-rank shards give more than one."""

    def touching(self, box: Box) -> Sequence[Chunk]:
        """Return the chunks to read for `box`."""
        return self.chunks if len(self.chunks) == 1 else [c for c in self.chunks if c.box.intersect(box)]


@dataclass(frozen=True)
class Folder:
    store: Store
    listing: Listing
    """The top level of the folder. If the URI names a single file, its key is the empty string."""
    files: Listing
    """The weight files."""
    tensors: Mapping[str, StoredTensor]
    config: dict[str, Any] | None
    recorded_ties: Mapping[str, str]
    """Maps each tied name that a Shardkeep export omitted to the name of the stored tensor."""
    stem: str | None
    metadata: Mapping[str, str]
    """The headers' metadata, other than what describes the files themselves."""
    adapter_config: dict[str, Any] | None


_Counts = Annotated[tuple[Count, ...], Meta(max_length=MAX_DIMENSIONS)]


class _ShardOffsets(Struct):
    saved_offsets: _Counts


def open_folder(context: FormatContext) -> Folder:
    """Read and validate every header. Raises one `CorruptCheckpointError` that names all damaged files."""
    store = context.store
    listing = list_folder(store)
    weights = find_weights(store, listing, context.options["variant"])
    files = look_up(store, weights.files, listing)
    headers: list[Header] = []
    if weights.is_pickle:
        _raise_problems(store, [_absent(store, weights, key) for key in weights.files if key not in files])
        tensors = _pickled_tensors(context, weights, files)
    else:
        headers = _headers(context, weights, files)
        if weights.index is None and any(SHAPES in header.metadata for header in headers):
            raise CheckpointNotFoundError(
                f"The per-rank shards at {store.uri} are incomplete: they are whole only together, in a "
                f"folder with {names.SHARD_LIST}, which their export writes last."
            )
        tensors = _tensors(store, weights, headers)
    ties = {n: target for h in headers for n, target in _metadata(store, h, TIED, dict[str, str]).items()}
    metadata = {k: v for header in headers for k, v in header.metadata.items() if not _OF_THE_FILE.match(k)}
    config = read_document(store, names.CONFIG) if names.CONFIG in listing else None
    is_adapter = weights.stem == names.ADAPTER and names.ADAPTER_CONFIG in listing
    adapter_config = read_document(store, names.ADAPTER_CONFIG) if is_adapter else None
    return Folder(store, listing, files, tensors, config, ties, weights.stem, metadata, adapter_config)


def _pickled_tensors(context: FormatContext, weights: Weights, files: Listing) -> dict[str, StoredTensor]:
    from shardkeep_backends.formats.hf.pickles import tensors_in

    store, tensors, problems = context.store, dict[str, StoredTensor](), []
    for key in weights.files:
        for name, dtype, chunk in tensors_in(context, key, files[key].size):
            if name in tensors and name not in weights.weight_map:
                problems.append(f"{name} at {store.uri} is stored more than once. Remove the stale files.")
            if weights.weight_map.get(name, key) == key:
                tensors[name] = StoredTensor(dtype, chunk.box.sizes, [chunk])
    _raise_problems(
        store, problems + [_misplaced(store, weights, n) for n in weights.weight_map if n not in tensors]
    )
    return tensors


def _misplaced(store: Store, weights: Weights, name: str) -> str:
    return (
        f"{store.where(weights.index or '')} puts {name} in {weights.weight_map[name]}, which does not hold "
        "it. The index and the files are from different saves."
    )


def _absent(store: Store, weights: Weights, key: str) -> str:
    return f"{store.where(key)} is absent, though {weights.index} names it."


def _headers(context: FormatContext, weights: Weights, files: Listing) -> list[Header]:
    """Return the header of each file. Raises one error that names all the absent and damaged ones."""
    store = context.store

    def attempt(key: str) -> Header | str:
        if key not in files:
            return _absent(store, weights, key)
        try:
            return read_header(store, key, files[key].size)
        except CorruptCheckpointError as error:
            return str(error)

    results = context.workers.run([partial(attempt, key) for key in weights.files])
    _raise_problems(store, [result for result in results if isinstance(result, str)])
    return [result for result in results if isinstance(result, Header)]


def _raise_problems(store: Store, problems: list[str]) -> None:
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
    """Collect each tensor's chunks from all headers, and check them against the index."""
    pieces: dict[str, list[tuple[str, RawChunk]]] = {name: [] for name in weights.weight_map}
    shapes: dict[str, Shape] = {}
    for header in headers:
        version = header.metadata.get("DCP_VERSION", "1.0")
        if version.partition(".")[0] != "1":
            raise CheckpointError(
                f"{store.where(header.key)} has DCP_VERSION {version[:20]}, and this release reads 1.x. "
                "Upgrade Shardkeep."
            )
        shard_offsets = _metadata(store, header, SHARDING, dict[str, _ShardOffsets])
        shapes |= _metadata(store, header, SHAPES, dict[str, _Counts])
        for name, (dtype, shape, offset) in header.tensors.items():
            # If two files hold a tensor, use the file that the index names.
            if weights.weight_map.get(name, header.key) == header.key:
                box = (
                    Box(shard_offsets[name].saved_offsets, shape)
                    if name in shard_offsets
                    else Box.whole(shape)
                )
                if len(box.offsets) != len(shape):
                    raise damaged(store, header.key, f"it puts {name} at the offsets {box.offsets}")
                pieces.setdefault(name, []).append((dtype, RawChunk(box, header.key, offset)))
    tensors, problems = {}, []
    for name, found in pieces.items():
        if not found:
            problems.append(_misplaced(store, weights, name))
        elif isinstance(tensor := _joined(found, shapes.get(name)), str):
            problems.append(f"{name} at {store.uri} {tensor}")
        else:
            tensors[name] = tensor
    _raise_problems(store, problems)
    return tensors


def _joined(pieces: list[tuple[str, RawChunk]], shape: Shape | None) -> StoredTensor | str:
    """Assemble a tensor from its shards. Return a message instead if they overlap or leave gaps."""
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
