"""Lists of ranks stored as runs of consecutive ranks, so that a typical list takes a few bytes."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

Runs = tuple[tuple[int, int], ...]
"""Half-open ranges of ranks, in the list's order."""


def pack(ranks: Iterable[int]) -> Runs:
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][1] == rank:
            runs[-1][1] += 1
        else:
            runs.append([rank, rank + 1])
    return tuple((start, stop) for start, stop in runs)


@lru_cache(maxsize=256)
def unpack(runs: Runs) -> tuple[int, ...]:
    return tuple(rank for start, stop in runs for rank in range(start, stop))


def count(runs: Runs) -> int:
    return sum(stop - start for start, stop in runs)


class Listed(Sequence[int]):
    """A sequence view of `Runs` that computes each rank on access, and never expands the runs."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._before = [0, *accumulate(stop - start for start, stop in runs)]

    def __len__(self) -> int:
        return self._before[-1]

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        run = bisect_right(self._before, index) - 1
        return self._runs[run][0] + index - self._before[run]


def is_valid(runs: Runs, limit: int) -> bool:
    """Whether runs read from storage hold between 1 and `limit` ranks, all of them below `limit`."""
    in_range = all(0 <= start < stop <= limit for start, stop in runs)
    return in_range and 0 < count(runs) <= limit


def describe(ranks: Iterable[int]) -> str:
    """Format ranks for a message, as "rank 3" or "ranks 0-7, 12"."""
    ranks = sorted(ranks)
    texts = [
        ", ".join(map(str, range(start, stop))) if stop - start < 4 else f"{start}-{stop - 1}"
        for start, stop in pack(ranks)
    ]
    return f"rank{'s' if len(ranks) != 1 else ''} {', '.join(texts)}"
