"""Plans an export: which tensors go in which file, and which rank writes each file.

The functions are deterministic, so every rank computes the same plan without communicating.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

from shardkeep.backend import ITEMSIZE, Box, Catalog, CheckpointError, Entry, Shape, WriteItem, dotted
from shardkeep_backends.formats.common import require_frozen_weights
from shardkeep_backends.formats.hf import names
from shardkeep_backends.formats.hf.headers import can_store
from shardkeep_backends.limits import stays_inside
from shardkeep_backends.safetensors_header import METADATA

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class Piece:
    """A box of one state tensor, which the writing rank fetches from the ranks that hold it."""

    entry: Entry
    box: Box
    encode: Callable[[Tensor], Tensor] | None = None
    """Converts the fetched tensor to the one to write. Must be thread-safe and not modify its input."""


@dataclass(frozen=True, slots=True)
class Output:
    """One tensor in an exported file. Its data is `pieces` concatenated, or the tensor from `result`."""

    name: str
    dtype: str
    shape: Shape
    pieces: Callable[[], Iterable[Piece]] = tuple
    result: Callable[[], Tensor] | None = None
    """Returns data computed during encoding, such as scales. Called after all the file's pieces."""

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEMSIZE[self.dtype]


Files = dict[str, list[Output]]


def is_extra_state(entry: Entry) -> bool:
    return entry.kind == "value" and dotted(entry.path).rpartition(".")[2] == "_extra_state"


def require_no_extra_state(items: Iterable[WriteItem]) -> None:
    """Raise unless all extra state among this rank's items is None, which an export can leave out."""
    if held := [dotted(i.entry.path) for i in items if is_extra_state(i.entry) and i.data != b"null"]:
        raise CheckpointError.listing(
            "A Hugging Face folder holds only tensors, and this extra state is neither a tensor nor None:",
            held,
        )


def named_tensors(catalog: Catalog) -> dict[str, Entry]:
    """Return the catalog's entries by dotted name. Raises if safetensors cannot store one of them."""
    require_frozen_weights(catalog)
    named: dict[str, Entry] = {}
    values, problems = [], []
    for entry in catalog.entries:
        name = dotted(entry.path)
        if entry.kind != "tensor":
            values += [] if is_extra_state(entry) else [name]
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
            return names.is_safetensors(file) and stays_inside(file) and "/" not in file
        return isinstance(file, int) and not isinstance(file, bool) and file >= 1

    if not isinstance(value, Mapping) or not all(isinstance(k, str) and is_file(f) for k, f in value.items()):
        raise ValueError(
            'a mapping from tensor names to file names that end in ".safetensors", or numbers from 1'
        )
    return dict(value)


def split_by_size(groups: Mapping[str, Sequence[Output]], limit: int, stem: str) -> Files:
    """Pack groups of outputs, in order, into files of at most `limit` bytes.

    A group is never split, so a group larger than `limit` gets a file of its own.
    """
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
        return {names.single(stem): files[0]}
    return {names.numbered(number, len(files), stem): outputs for number, outputs in enumerate(files, 1)}


def split_by_map(
    groups: Mapping[str, Sequence[Output]],
    weight_map: Mapping[str, str | int],
    omitted: Mapping[str, str],
    stem: str,
) -> Files:
    """Assign groups of outputs to the files that the `weight_map` option gives.

    Extra names in the map are ignored, so it may come from another checkpoint's index. A tied tensor may be
    mapped under its `omitted` name.
    """
    file_of = {omitted[name]: file for name, file in weight_map.items() if name in omitted} | dict(weight_map)
    if absent := [name for name in groups if name not in file_of]:
        raise CheckpointError.listing("The option weight_map gives no file for these tensors:", absent)
    # Renumber the files from 1, so that unused numbers leave no gaps in the series.
    numbers = sorted({file for name in groups if isinstance(file := file_of[name], int)})
    numbered = {number: names.numbered(at, len(numbers), stem) for at, number in enumerate(numbers, 1)}
    files: Files = {}
    for name, group in groups.items():
        file = file_of[name]
        files.setdefault(numbered[file] if isinstance(file, int) else file, []).extend(group)
    if names.single(stem) in files and len(files) > 1:
        raise CheckpointError(
            f"The option weight_map puts only some tensors in {names.single(stem)}. Its library would read "
            "that file and no other, so give it another name."
        )
    return files


def files_of_rank(files: Files, rank: int, world_size: int) -> list[str]:
    """Return the files that `rank` writes. Each, largest first, goes to the least loaded rank so far."""
    sizes = {file: sum(output.nbytes for output in outputs) for file, outputs in files.items()}
    writers = min(len(files), world_size)
    # With fewer files than ranks, space the writers evenly, to use the network cards of more hosts.
    loads = [(0, index * world_size // writers) for index in range(writers)]
    mine = []
    for file in sorted(sizes, key=lambda file: -sizes[file]):
        load, writer = loads[0]
        heapq.heapreplace(loads, (load + sizes[file], writer))
        if writer == rank:
            mine.append(file)
    return mine


def alignment_order(nbytes: int) -> int:
    """Return a sort key that puts tensors whose byte size divides by 8 first, then by 4, 2 and 1.

    In that order every tensor starts at a multiple of its item size, and a stable sort moves few tensors.
    """
    return -min(nbytes & -nbytes or 8, 8)
