"""Filling a shard of a quantized weight: read what it touches, decode tile by tile, crop and round."""

import threading
from collections.abc import Sequence
from math import prod

import torch
from msgspec.structs import replace
from torch import Tensor

from shardkeep.backend import (
    ITEMSIZE,
    Box,
    CorruptCheckpointError,
    DecodedChunk,
    QuantizedWeight,
    RawChunk,
    StoredPart,
    Workers,
)
from shardkeep_backends.formats.hf.folder import Folder
from shardkeep_backends.formats.quantized.grids import (
    cells,
    grid_shape,
    region,
    reshaped,
    stored_box,
    swapped,
)
from shardkeep_backends.formats.quantized.ranges import read_box
from shardkeep_backends.formats.quantized.threads import alone, tile_size

_SMALL = 256 << 10
"""What a whole shard needs of a part is read once, and not for each slab, if it has at most these bytes."""


class ShardDecoder:
    """Decodes the slabs of one box of a weight, from any threads."""

    def __init__(self, folder: Folder, workers: Workers, weight: QuantizedWeight, box: Box) -> None:
        self._folder = folder
        self._workers = workers
        self._weight = weight
        self._box = box
        self._block = weight.block or (1,) * len(weight.shape)
        self._lock = threading.Lock()
        self._small: dict[str, Tensor] = {}
        self._undecoded = box.numel

    def chunks(self) -> list[DecodedChunk]:
        if not self._weight.transposed:
            return [DecodedChunk(self._box, self._decode)]
        # The engine would cut between the weight's rows, and so read a little of every stored row each time.
        slabs = swapped(self._box).slabs(self._workers.slab // 4)
        return [DecodedChunk(swapped(slab), self._decode) for slab in slabs]

    def _decode(self, box: Box, out: Tensor) -> None:
        weight, blocks = self._weight, cells(box, self._block)
        needed = region(blocks, self._block, weight.shape)
        held = [(part, *self._fetch(part, needed)) for part in weight.parts]
        per_tile = max(tile_size(self._workers) // prod(self._block), 1)
        scratch = torch.empty(
            min(per_tile * prod(self._block), needed.numel), dtype=torch.float32, device="cpu"
        )
        with alone():
            for piece in blocks.slabs(per_tile):
                tile = region(piece, self._block, weight.shape)
                parts = [grid[stored_box(weight, part, tile).within(its)] for part, its, grid in held]
                values = scratch[: tile.numel].view(tile.sizes)
                weight.decode(tile, parts, values)
                shared = tile.intersect(box)
                assert shared is not None
                out[shared.within(box)].copy_(values if shared == tile else values[shared.within(tile)])
        with self._lock:
            self._undecoded -= box.numel
            if self._undecoded <= 0:
                self._small.clear()

    def _fetch(self, part: StoredPart, box: Box) -> tuple[Box, Tensor]:
        """A box of the part's grid that has all that `box` needs, and its elements."""
        weight = self._weight
        ours = stored_box(weight, part, region(cells(self._box, self._block), self._block, weight.shape))
        if ours.numel * ITEMSIZE[self._folder.tensors[part.name].dtype] > _SMALL:
            needed = stored_box(weight, part, box)
            return needed, self._read(part, needed)
        with self._lock:
            if part.name not in self._small:
                self._small[part.name] = self._read(part, ours)
            return ours, self._small[part.name]

    def _read(self, part: StoredPart, box: Box) -> Tensor:
        store, dtype = self._folder.store, self._folder.tensors[part.name].dtype
        data = torch.empty((*box.sizes, ITEMSIZE[dtype]), dtype=torch.uint8, device="cpu")
        window = min(store.request_size, self._workers.slab // 2)
        read_box(store, part.name, self._grid_chunks(part), box, data.numpy(), window)
        return data.view(getattr(torch, dtype)).squeeze(-1)

    def _grid_chunks(self, part: StoredPart) -> Sequence[RawChunk]:
        stored, grid = self._folder.tensors[part.name], grid_shape(self._weight, part)
        if stored.shape == grid:
            return stored.chunks
        chunks = []
        for chunk in stored.chunks:
            if (box := reshaped(chunk.box, stored.shape, grid)) is None:
                raise CorruptCheckpointError(
                    f"The per-rank shards of {part.name} at {self._folder.store.uri} cut through its blocks. "
                    "Consolidate them first, by converting from hf+ to hf+."
                )
            chunks.append(replace(chunk, box=box))
        return chunks
