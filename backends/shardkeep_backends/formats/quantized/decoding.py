"""Dequantizes one shard of a weight: reads the codes and scales it needs, and decodes them by tiles."""

import threading
from collections.abc import Sequence
from functools import partial
from math import prod

import torch
from msgspec.structs import replace
from torch import Tensor

from shardkeep.backend import (
    ITEMSIZE,
    Box,
    Chunk,
    CorruptCheckpointError,
    DecodedChunk,
    QuantizedWeight,
    Shape,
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
from shardkeep_backends.formats.quantized.threads import on_one_core, tile_size

_SMALL = 256 << 10
"""If a shard needs at most this many bytes of a part, they are read once and cached for all its slabs."""


class ShardDecoder:
    """Decodes one box of a quantized weight, a slab (bounded sub-box) at a time. Thread-safe."""

    def __init__(self, folder: Folder, workers: Workers, weight: QuantizedWeight, box: Box) -> None:
        self._folder = folder
        self._workers = workers
        self._weight = weight
        self._box = box
        self._block = weight.block or (1,) * len(weight.shape)
        self._lock = threading.Lock()
        self._cached: dict[str, Tensor] = {}
        self._undecoded = box.numel

    def chunks(self) -> list[DecodedChunk]:
        if not self._weight.transposed:
            return [DecodedChunk(self._box, self._decode)]
        # Split along the stored rows. The engine splits along the weight's rows, so each of its slabs would
        # read a small piece of every stored row.
        slabs = swapped(self._box).slabs(self._workers.slab // 4)
        return [DecodedChunk(swapped(slab), self._decode) for slab in slabs]

    def _decode(self, box: Box, out: Tensor) -> None:
        """Fill `out` with the dequantized values of `box`, computed in float32 and cast to `out`'s dtype."""
        weight, blocks = self._weight, cells(box, self._block)
        needed = region(blocks, self._block, weight.shape)
        held = [(part, *self._fetch(part, needed)) for part in weight.parts]
        per_tile = max(tile_size(self._workers) // prod(self._block), 1)
        scratch = torch.empty(
            min(per_tile * prod(self._block), needed.numel), dtype=torch.float32, device="cpu"
        )
        with on_one_core():
            for piece in blocks.slabs(per_tile):
                tile = region(piece, self._block, weight.shape)
                parts = [
                    grid if part.whole else grid[stored_box(weight, part, tile).within(grid_box)]
                    for part, grid_box, grid in held
                ]
                values = scratch[: tile.numel].view(tile.sizes)
                weight.decode(tile, parts, values)
                shared = tile.intersect(box)
                assert shared is not None
                out[shared.within(box)].copy_(values if shared == tile else values[shared.within(tile)])
        with self._lock:
            self._undecoded -= box.numel
            if self._undecoded <= 0:
                self._cached.clear()

    def _fetch(self, part: StoredPart, box: Box) -> tuple[Box, Tensor]:
        """Return a box of the part's grid that covers the weight's `box`, and the data of that grid box."""
        weight = self._weight
        for_shard = stored_box(weight, part, region(cells(self._box, self._block), self._block, weight.shape))
        if not part.whole and for_shard.numel * ITEMSIZE[self._folder.tensors[part.name].dtype] > _SMALL:
            needed = stored_box(weight, part, box)
            return needed, self._read(part, needed)
        with self._lock:
            if part.name not in self._cached:
                self._cached[part.name] = self._read(part, for_shard)
            return for_shard, self._cached[part.name]

    def _read(self, part: StoredPart, box: Box) -> Tensor:
        store, dtype = self._folder.store, self._folder.tensors[part.name].dtype
        data = torch.empty((*box.sizes, ITEMSIZE[dtype]), dtype=torch.uint8, device="cpu")
        window = min(store.request_size, self._workers.slab // 2)
        read_box(store, part.name, dtype, self._grid_chunks(part), box, data.numpy(), window)
        return data.view(getattr(torch, dtype)).squeeze(-1)

    def _grid_chunks(self, part: StoredPart) -> Sequence[Chunk]:
        """Return the part's stored chunks, with their boxes converted to grid coordinates."""
        stored, grid = self._folder.tensors[part.name], grid_shape(self._weight, part)
        if stored.shape == grid:
            return stored.chunks
        chunks: list[Chunk] = []
        for chunk in stored.chunks:
            if isinstance(chunk, DecodedChunk):
                chunks.append(DecodedChunk(Box.whole(grid), partial(_decode_reshaped, chunk, grid)))
                continue
            if (box := reshaped(chunk.box, stored.shape, grid)) is None:
                raise CorruptCheckpointError(
                    f"The per-rank shards of {part.name} at {self._folder.store.uri} cut through its blocks. "
                    "Consolidate them first, by converting from hf+ to hf+."
                )
            chunks.append(replace(chunk, box=box))
        return chunks


def _decode_reshaped(chunk: DecodedChunk, shape: Shape, box: Box, out: Tensor) -> None:
    """Decode `box` of a whole tensor that is viewed with another `shape`."""
    whole = torch.empty(chunk.box.sizes, dtype=out.dtype, device="cpu")
    chunk.decode(chunk.box, whole)
    out.copy_(whole.view(shape)[box.within(Box.whole(shape))])
