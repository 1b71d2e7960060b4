"""`shardkeep diff`: compares two checkpoints, and formats the differences."""

import math
from collections.abc import Sequence
from dataclasses import replace

from shardkeep.checkpointer.naming import with_steps
from shardkeep.cli.exits import Exit
from shardkeep.cli.output import Result, counted, keyed, progress_bar, table
from shardkeep.errors import CheckpointError
from shardkeep.operations.diff import Comparison, Difference, DiffInput, diff
from shardkeep.registry.uri import UriLike
from shardkeep.reports import TensorInfo


def run(first: DiffInput, second: DiffInput, keys: Sequence[str], tolerance: float) -> Result:
    if math.isnan(tolerance):
        raise CheckpointError("--tolerance must be a number, 0 or more.")
    with progress_bar("Comparing") as progress:

        def compare(*uris: UriLike) -> Comparison:
            sides = replace(first, uri=uris[0]), replace(second, uri=uris[1])
            return diff(*sides, keys=keys, tolerance=tolerance, progress=progress)

        found = with_steps(compare, [(side.uri, side.options) for side in (first, second)])
    lines = table([keyed(d.key, d.rank), _described(d)] for d in found.differences)
    total = counted(found.keys, "key")
    summary = f"Different: {len(lines):,} of {total}." if lines else f"The same: {total}."
    if found.largest:
        summary += f" The largest difference is {found.largest:.6g}."
    return Result({"same": not lines, **vars(found)}, [*lines, summary], Exit.FOUND if lines else Exit.OK)


def _described(difference: Difference) -> str:
    first, second = _shown(difference.first), _shown(difference.second)
    parts = {
        "only_first": [f"only in the first: {first}"],
        "only_second": [f"only in the second: {second}"],
        "shards": ["this rank holds another part of the tensor"],
        "elements": [],
    }.get(difference.what, [f"{first} -> {second}"])
    if difference.elements is not None and isinstance(difference.first, TensorInfo):
        parts.append(f"{difference.elements:,} of {math.prod(difference.first.shape):,} elements differ")
    if difference.largest:
        parts.append(f"largest difference {difference.largest:.6g}")
    return ", ".join(parts)


def _shown(side: TensorInfo | str | None) -> str | None:
    return f"{side.dtype} {list(side.shape)}" if isinstance(side, TensorInfo) else side
