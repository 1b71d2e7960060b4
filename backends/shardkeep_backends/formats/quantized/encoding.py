"""Quantizing to FP8, with one scale for each block."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from shardkeep.backend import ITEMSIZE, Box, CheckpointError, Entry, Shape, Workers
from shardkeep_backends.formats.hf.outputs import Piece
from shardkeep_backends.formats.quantized.grids import cells, region
from shardkeep_backends.formats.quantized.threads import on_one_core, tile_size

_LARGEST_CODE = 448.0
_SMALLEST_PEAK = 2.0**-116
"""The floor for a block's largest magnitude, which keeps `_LARGEST_CODE / peak` finite in float32."""


class Encoder:
    """Quantizes one weight piece by piece, and collects the scale of each block as it goes."""

    def __init__(self, name: str, entry: Entry, block: Shape, workers: Workers) -> None:
        self._name = name
        self._entry = entry
        self._block = block
        self._workers = workers
        self._grid = cells(Box.whole(entry.shape), block)
        self.scales = torch.empty(self._grid.sizes, dtype=torch.float32, device="cpu")
        """Valid only after every piece has been encoded."""

    def pieces(self, size: int) -> Iterator[Piece]:
        """Yield pieces in file order, each with as many whole rows of blocks as fit `size` bytes (at least
        1).
        """
        shape, per_row = self._entry.shape, self._grid.sizes[-1]
        rows = max(size // (self._block[-2] * shape[-1] * ITEMSIZE[self._entry.dtype]), 1)
        for blocks in self._grid.slabs(rows * per_row):
            box = region(blocks, self._block, shape)
            yield Piece(self._entry, box, partial(self._encode, box))

    def _encode(self, box: Box, values: Tensor) -> Tensor:
        codes = torch.empty(box.sizes, dtype=torch.float8_e4m3fn, device="cpu")
        per_tile = tile_size(self._workers) // (self._block[-2] * self._block[-1])
        with on_one_core():
            for blocks in cells(box, self._block).slabs(per_tile):
                inside = region(blocks, self._block, self._entry.shape).within(box)
                self._encode_tile(
                    values.detach()[inside], codes[inside], self.scales[blocks.within(self._grid)]
                )
        return codes

    def _encode_tile(self, values: Tensor, codes: Tensor, scales: Tensor) -> None:
        *experts, rows, columns = values.shape
        down, across = scales.shape[-2:]
        height, width = min(self._block[-2], rows), min(self._block[-1], columns)
        # Pad partial edge blocks with zeros, which do not change a block's largest magnitude.
        padded = values.new_empty((*experts, down * height, across * width), dtype=torch.float32)
        padded[..., rows:, :] = 0
        padded[..., columns:] = 0
        padded[..., :rows, :columns] = values
        blocks = padded.view(*experts, down, height, across, width)
        peaks = torch.maximum(blocks.amax(-3), -blocks.amin(-3)).amax(-1)
        if not peaks.isfinite().all():
            raise CheckpointError(
                f"{self._name} holds NaN or infinity, which would spoil every weight in its block. "
                "Repair it, or name it in the option unquantized."
            )
        factors = torch.where(peaks > 0, _LARGEST_CODE / peaks.clamp(min=_SMALLEST_PEAK), 1.0)
        scales.copy_(1.0 / factors)
        blocks.mul_(factors[..., None, :, None]).clamp_(-_LARGEST_CODE, _LARGEST_CODE)
        codes.copy_(padded[..., :rows, :columns])
