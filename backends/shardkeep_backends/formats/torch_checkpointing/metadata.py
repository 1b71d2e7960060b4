"""Reading `metadata.pkl`, which says what part of each tensor every rank's file holds."""

import io
import pickle
from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from math import prod
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from shardkeep.backend import Box, CheckpointError, CorruptCheckpointError, ObjectNotFoundError, Store
from shardkeep_backends.formats.common import not_committed
from shardkeep_backends.formats.pickles import validate_pickle
from shardkeep_backends.formats.torch_checkpointing import METADATA
from shardkeep_backends.limits import MAX_MANIFEST
from shardkeep_backends.safetensors_header import Count

_VERSION = "2.0"
_MAX_SPLITS = 1 << 12

Positive = Annotated[int, Meta(ge=1)]


class Placement(Struct):
    type: Literal["Shard", "StridedShard", "Replicate"]
    dim: int = 0
    split_factor: Annotated[int, Meta(ge=1, le=_MAX_SPLITS)] = 1


class Mesh(Struct):
    mesh_shape: tuple[Positive, ...]
    mesh_data: tuple[Count, ...]
    """The ranks, in row-major order."""


class Sharding(Struct):
    global_shape: tuple[Count, ...]
    mesh_spec: Mesh
    placements: list[Placement]

    def __post_init__(self) -> None:
        mesh, rank = self.mesh_spec, len(self.global_shape)
        if prod(mesh.mesh_shape) != len(mesh.mesh_data) or len(mesh.mesh_shape) != len(self.placements):
            raise ValueError("a mesh does not fit its placements")
        if any(p.type != "Replicate" and not -rank <= p.dim < rank for p in self.placements):
            raise ValueError("a tensor is sharded along a dimension that it lacks")
        if prod(p.split_factor for p in self.placements) > _MAX_SPLITS:
            raise ValueError(f"a shard has more than {_MAX_SPLITS} parts")

    def shards(self) -> Iterator[tuple[int, tuple[int, ...], list[tuple[Box, Box]]]]:
        """Yield each rank, its local shape, and each part's box in the whole tensor and in the local one."""
        mesh = self.mesh_spec
        for rank, position in zip(mesh.mesh_data, product(*map(range, mesh.mesh_shape)), strict=True):
            kept = [[range(size)] for size in self.global_shape]
            for placement, count, index in zip(self.placements, mesh.mesh_shape, position, strict=True):
                if placement.type != "Replicate":
                    splits = placement.split_factor
                    parts = (_chunk(kept[placement.dim], splits, n) for n in range(splits))
                    kept[placement.dim] = [run for part in parts for run in _chunk(part, count, index)]
            placed = [zip(runs, accumulate(map(len, runs), initial=0), strict=False) for runs in kept]
            boxes = []
            for cell in product(*placed):
                sizes = tuple(len(run) for run, _ in cell)
                starts = tuple(run.start for run, _ in cell), tuple(local for _, local in cell)
                boxes.append((Box(starts[0], sizes), Box(starts[1], sizes)))
            yield rank, tuple(sum(map(len, runs)) for runs in kept), boxes


def _chunk(runs: Sequence[range], count: int, index: int) -> list[range]:
    """Return the indices that `torch.chunk` would put into one of `count` chunks of the joined `runs`."""
    size = -(-sum(map(len, runs)) // count)
    starts = accumulate(map(len, runs), initial=-index * size)
    cut = (run[max(-at, 0) : max(size - at, 0)] for run, at in zip(runs, starts, strict=False))
    return [run for run in cut if run]


class _Packed(Struct):
    type: Literal["DTensorShardingMetadata"]
    data: Sharding


class Group(Struct):
    sharding_metadata: _Packed
    ranks: Annotated[tuple[Count, ...], Meta(min_length=1)]


class Item(Struct):
    nested_path_to_metadata: dict[str, list[Group]]
    """By the JSON list of a tensor's keys below the item."""
    rank_to_layout_info: dict[int, Any]


class Metadata(Struct):
    metadata: dict[str, Item]
    world_size: Positive


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise ValueError(f"it names the class {module}.{name}"[:200])


def read(store: Store) -> Metadata:
    where = store.where(METADATA)
    try:
        data = store.read(METADATA, limit=MAX_MANIFEST)
    except ObjectNotFoundError:
        raise not_committed(store, METADATA) from None
    try:
        validate_pickle(data)
        plain = _PlainUnpickler(io.BytesIO(data)).load()
        version = plain.get("version", "1.0")
        found = msgspec.convert(plain, Metadata) if version == _VERSION else None
    except Exception as error:
        raise CorruptCheckpointError(
            f"{where} is damaged, or uses a sharding other than DTensor's: {str(error)[:300]}."
        ) from error
    if found is None:
        raise CheckpointError(
            f"{where} has the version {str(version)[:20]}, and this release reads {_VERSION}."
        )
    for name, item in found.metadata.items():
        if any(item.rank_to_layout_info.values()):
            raise CheckpointError(
                f"{where} gives {name!r} files of its own choice. Only the default is read."
            )
    return found
