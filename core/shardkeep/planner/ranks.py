"""Lists of ranks, kept as runs so that a regular job of any size takes a few bytes."""

from collections.abc import Iterable
from functools import lru_cache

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


def position(runs: Runs, rank: int) -> int | None:
    """Where `rank` stands in the list, or None when it is not there."""
    before = 0
    for start, stop in runs:
        if start <= rank < stop:
            return before + rank - start
        before += stop - start
    return None


def is_sound(runs: Runs, limit: int) -> bool:
    """Whether stored runs name at least one rank, and stay below `limit` in value and in number."""
    in_range = all(0 <= start < stop <= limit for start, stop in runs)
    return in_range and 0 < sum(stop - start for start, stop in runs) <= limit


def describe(ranks: Iterable[int]) -> str:
    """For messages: "rank 3", or "ranks 0-7, 12"."""
    ranks = sorted(ranks)
    texts = [
        ", ".join(map(str, range(start, stop))) if stop - start < 4 else f"{start}-{stop - 1}"
        for start, stop in pack(ranks)
    ]
    return f"rank{'s' if len(ranks) != 1 else ''} {', '.join(texts)}"
