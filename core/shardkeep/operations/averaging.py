"""Averages several checkpoints, a slab at a time, as a conversion reads them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardkeep.engine.reading import Loader
from shardkeep.errors import StateMismatchError, bullets
from shardkeep.interfaces.format import Reader
from shardkeep.planner.boxes import Box
from shardkeep.planner.casting import holds_codes, is_float_data
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import INNER, dotted
from shardkeep.tensors.memory import DTYPES, allocate_temporary, copy

_WIDE = "float64"


@dataclass(frozen=True)
class Input:
    uri: str
    loader: Loader
    reader: Reader


class Average:
    """The mean of the floating-point tensors among `entries`, which are those of the last input."""

    def __init__(self, inputs: Sequence[Input], entries: Sequence[Entry], slab: int) -> None:
        self._inputs = inputs
        # Two buffers of this many float64 elements are in use at once.
        self._numel = slab // 32
        if coded := [dotted(e.path) for e in entries if _is_quantized(e)]:
            raise StateMismatchError(
                f"{inputs[-1].uri} has quantized tensors, whose mean is not that of their codes. Dequantize "
                f"them, or leave them out with keys.{bullets(coded[:20])}"
            )
        averaged = {dotted(entry.path): entry for entry in entries if is_float_data(entry)}
        self._entries = [_counterparts(averaged, other, inputs[-1]) for other in inputs]

    def has(self, entry: Entry) -> bool:
        return dotted(entry.path) in self._entries[-1]

    def read(self, entry: Entry, box: Box, dtype: str) -> Tensor:
        """Return a box of the mean, which is computed in float64 and rounded once."""
        result = allocate_temporary(box.sizes, DTYPES[dtype])
        for slab in box.slabs(self._numel):
            total = torch.zeros(slab.sizes, dtype=DTYPES[_WIDE], device="cpu")
            for each, entries in zip(self._inputs, self._entries, strict=True):
                total += each.loader.read_box(each.reader, entries[dotted(entry.path)], slab, _WIDE)
            copy(result[slab.within(box)], total.div_(len(self._inputs)))
        return result


def _is_quantized(entry: Entry) -> bool:
    return INNER in entry.path or (holds_codes(entry) and entry.dtype != "int32")


def _counterparts(wanted: dict[str, Entry], source: Input, last: Input) -> dict[str, Entry]:
    """Return the entry of `source` that has the data for each key in `wanted`, or raise."""
    by_path = {entry.path: entry for entry in source.reader.catalog.entries}
    found = {dotted(path): by_path[entry.alias or path] for path, entry in by_path.items()}
    problems = []
    for key, entry in wanted.items():
        if (other := found.get(key)) is None:
            problems.append(f"{key} is missing")
        elif not is_float_data(other) or other.shape != entry.shape:
            problems.append(
                f"{key} is {other.dtype or 'no tensor'} {other.shape}, and not {entry.dtype} {entry.shape}"
            )
    in_last = {dotted(entry.path) for entry in last.reader.catalog.entries}
    tops = {key.partition(".")[0] for key in wanted}
    extra = (key for key, entry in found.items() if key not in in_last and is_float_data(entry))
    problems += [f"{key} is only here" for key in extra if key.partition(".")[0] in tops]
    if problems:
        raise StateMismatchError(f"{source.uri} cannot be averaged with {last.uri}:{bullets(problems[:50])}")
    return {key: found[key] for key in wanted}
