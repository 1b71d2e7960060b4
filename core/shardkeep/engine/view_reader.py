"""Reads views: finds the stored chunks of their pieces, and where each piece goes in a tensor."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from torch import Tensor

from shardkeep.interfaces.format import Chunk, DecodedChunk, Reader
from shardkeep.planner.boxes import Box
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path
from shardkeep.planner.views import Piece, View
from shardkeep.tensors.memory import copy


class StoredPiece(Struct, frozen=True):
    piece: Piece
    entry: Entry
    chunks: Sequence[Chunk]
    """The chunks that cover the piece's `source_box` of `entry`."""


class ViewChunk(DecodedChunk, frozen=True):
    """A box of a view. The `Loader` does not decode it, but reads each piece as a tensor of its own."""

    pieces: Sequence[StoredPiece]
    has_gaps: bool


class ViewReader(Reader):
    """Serves views of the tensors of `base`. `sources` has the entry for each key that the views use."""

    def __init__(self, base: Reader, sources: Mapping[str, Entry]) -> None:
        self.catalog = Catalog([])
        self.views: dict[Path, View] = {}
        self._base = base
        self._sources = sources

    def add(self, path: Path, view: View) -> Entry:
        """Return a new entry for `view`. It has the device of the view's first source."""
        entry = Entry(path, view.dtype, view.shape, device=self._sources[view.sources[0]].device)
        self.views[path] = view
        self.catalog.entries.append(entry)
        return entry

    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        needed = [self.views[entry.path].within(box) for entry, box in wanted]
        boxes = [(self._sources[piece.source], piece.source_box) for pieces in needed for piece in pieces]
        located = iter(self._base.locate(boxes))
        chunks: list[Sequence[Chunk]] = []
        for (_, box), pieces in zip(wanted, needed, strict=True):
            stored = [StoredPiece(piece, self._sources[piece.source], next(located)) for piece in pieces]
            chunks.append([ViewChunk(box, _refuse, stored, sum(p.numel for p in pieces) < box.numel)])
        return chunks


def place_of(piece: Piece, tensor: Tensor, box: Box) -> Tensor:
    """Return the piece's elements in `tensor`, which holds `box` of the view. Each loop is a dimension."""
    strides = tensor.stride()
    start = sum(
        (at - first) * step for at, first, step in zip(piece.offsets, box.offsets, strides, strict=True)
    )
    steps = [axis.step * strides[axis.dim] for axis in piece.axes]
    return tensor.detach().as_strided(piece.sizes, steps, int(tensor.storage_offset()) + start)


def copy_piece(piece: Piece, source: Tensor, tensor: Tensor, box: Box) -> None:
    """Copy a piece from `source`, which holds its `source_box`, to `tensor`, which holds `box`."""
    steps = [axis.source_step * source.stride(axis.source_dim) for axis in piece.axes]
    copy(place_of(piece, tensor, box), source.detach().as_strided(piece.sizes, steps))


def _refuse(box: Box, out: Tensor) -> None:
    raise AssertionError("only a Loader can read a view")
