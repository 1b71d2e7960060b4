"""The tensors of an export, and their division among files and ranks. Pure: every rank gets the same."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

from shardkeep.backend import ITEMSIZE, Box, Catalog, CheckpointError, Entry, dotted
from shardkeep_backends.formats.hf import names
from shardkeep_backends.formats.hf.headers import Shape, can_store
from shardkeep_backends.safetensors_header import METADATA

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class Piece:
    """A box of the state that is fetched, from whichever ranks hold it, and written."""

    entry: Entry
    box: Box
    encode: Callable[[Tensor], Tensor] | None = None
    """Makes what is written in the box's place, without changing the box. Called from any thread."""


@dataclass(frozen=True, slots=True)
class Output:
    """One tensor of a file. Its bytes are those of its pieces in order, or else those of `result`."""

    name: str
    dtype: str
    shape: Shape
    pieces: Callable[[], Iterable[Piece]] = tuple
    result: Callable[[], Tensor] | None = None
    """Called once all the pieces in the file are encoded: for what they work out, such as scales."""

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEMSIZE[self.dtype]


Files = dict[str, list[Output]]


def named_tensors(catalog: Catalog) -> dict[str, Entry]:
    """Every entry by its name in the files. Raises for all that safetensors cannot hold."""
    named: dict[str, Entry] = {}
    values, problems = [], []
    for entry in catalog.entries:
        name = dotted(entry.path)
        if entry.kind != "tensor":
            values.append(name)
        elif not can_store(entry.dtype, entry.shape):
            problems.append(f"{name} has the dtype {entry.dtype}")
        elif name == METADATA:
            problems.append(f"the name {name} is reserved")
        elif named.setdefault(name, entry) is not entry:
            problems.append(f"two keys would both be named {name}")
    if values:
        raise CheckpointError.listing(
            "A Hugging Face folder holds only tensors. Save the model alone, or give convert a subtree such "
            'as "model". These are Python values:',
            values,
        )
    if problems:
        raise CheckpointError.listing("Safetensors cannot hold all of this state:", problems)
    if not named:
        raise CheckpointError("The state has no tensors, so there is nothing to export.")
    return named


def parse_weight_map(value: Any) -> dict[str, str | int]:
    def is_file(file: object) -> bool:
        if isinstance(file, str):
            return names.is_safetensors(file) and names.stays_inside(file) and "/" not in file
        return isinstance(file, int) and not isinstance(file, bool) and file >= 1

    if not isinstance(value, Mapping) or not all(isinstance(k, str) and is_file(f) for k, f in value.items()):
        raise ValueError(
            'a mapping from tensor names to file names that end in ".safetensors", or numbers from 1'
        )
    return dict(value)


def split_by_size(groups: Mapping[str, Sequence[Output]], limit: int) -> Files:
    """Fill files in order. A group is never split, so one that is over the limit gets a file to itself."""
    files: list[list[Output]] = [[]]
    filled = 0
    for group in groups.values():
        size = sum(output.nbytes for output in group)
        if filled and size and filled + size > limit:
            files.append([])
            filled = 0
        files[-1] += group
        filled += size
    if len(files) == 1:
        return {names.WEIGHTS: files[0]}
    return {names.numbered(number, len(files)): outputs for number, outputs in enumerate(files, 1)}


def split_by_map(
    groups: Mapping[str, Sequence[Output]], weight_map: Mapping[str, str | int], omitted: Mapping[str, str]
) -> Files:
    """The files that the user chose. A map from another checkpoint's index may name more tensors."""
    places = {omitted[name]: file for name, file in weight_map.items() if name in omitted} | dict(weight_map)
    if absent := [name for name in groups if name not in places]:
        raise CheckpointError.listing("The option weight_map gives no file for these tensors:", absent)
    # Numbers that no tensor uses would leave gaps in the series.
    numbers = sorted({file for name in groups if isinstance(file := places[name], int)})
    numbered = {number: names.numbered(at, len(numbers)) for at, number in enumerate(numbers, 1)}
    files: Files = {}
    for name, group in groups.items():
        file = places[name]
        files.setdefault(numbered[file] if isinstance(file, int) else file, []).extend(group)
    if names.WEIGHTS in files and len(files) > 1:
        raise CheckpointError(
            f"The option weight_map puts only some tensors in {names.WEIGHTS}. transformers would read "
            "that file and no other, so give it another name."
        )
    return files


def share_of(files: Files, rank: int, world_size: int) -> list[str]:
    """The files that `rank` writes, largest first. Each goes to the rank with the fewest bytes so far."""
    sizes = {file: sum(output.nbytes for output in outputs) for file, outputs in files.items()}
    writers = min(len(files), world_size)
    # Spread over the ranks, few files use the network cards of many hosts.
    loads = [(0, index * world_size // writers) for index in range(writers)]
    mine = []
    for file in sorted(sizes, key=lambda file: -sizes[file]):
        load, writer = loads[0]
        heapq.heapreplace(loads, (load + sizes[file], writer))
        if writer == rank:
            mine.append(file)
    return mine


def alignment_order(nbytes: int) -> int:
    """A sort key that starts every tensor at a multiple of its item size, and moves as few as it can."""
    return -min(nbytes & -nbytes or 8, 8)
