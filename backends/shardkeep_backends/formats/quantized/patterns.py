"""Matches the untrusted regular expressions of a quantization config, within size and time limits."""

import math
import re
import time
from collections.abc import Collection
from typing import Any

from shardkeep.backend import CorruptCheckpointError
from shardkeep_backends.limits import MATCH_SECONDS, MAX_PATTERN

_COUNTED = re.compile(r"\{0*(\d{1,20})")
_VERBOSE = re.compile(r"\(\?[a-zA-Z]*x")
_FREE_SECONDS = 1e-4
"""Seconds of each match that are not charged to the time limit. Ordinary matches take far less."""


class Patterns:
    """Compiled patterns that share one time budget of `MATCH_SECONDS` over all matches."""

    def __init__(self, patterns: Collection[str]) -> None:
        size = 0
        for pattern in patterns:
            if (size := size + _expanded_length(pattern)) > MAX_PATTERN:
                raise _refused(pattern, f"brings the patterns over the limit of {MAX_PATTERN} characters")
        self._compiled = {pattern: _compile(pattern) for pattern in patterns}
        self._seconds_left = MATCH_SECONDS

    def first_match(self, name: str) -> str | None:
        """Return the first pattern that matches the start of `name`, or None."""
        for pattern, compiled in self._compiled.items():
            seconds, found = _timed_match(compiled, name)
            if seconds > _FREE_SECONDS:
                # Time a slow match again and charge the faster run, in case garbage collection caused the
                # delay.
                seconds, found = min((seconds, found), _timed_match(compiled, name))
                self._seconds_left -= max(seconds - _FREE_SECONDS, 0)
            if self._seconds_left <= 0:
                raise _refused(pattern, f"takes too long to match (the limit is {MATCH_SECONDS:g} s)")
            if found:
                return pattern
        return None


def _timed_match(compiled: Any, name: str) -> tuple[float, bool]:
    start = time.thread_time()
    try:
        found = compiled.match(name, timeout=MATCH_SECONDS, concurrent=False)
    except (TimeoutError, MemoryError):
        return math.inf, False
    return time.thread_time() - start, found is not None


def _expanded_length(pattern: str) -> int:
    """Return an upper bound on the pattern's length once compilation expands repeats such as `{100}`."""
    size = len(pattern)
    for count in _COUNTED.findall(pattern):
        size = min(size * max(int(count), 1), MAX_PATTERN + 1)
    return size


def _compile(pattern: str) -> Any:
    # Use `regex` because it supports a timeout, and `re` does not.
    import regex  # type: ignore[import-untyped]

    if _VERBOSE.search(pattern):
        # In a verbose pattern, whitespace or a comment could hide a repeat count from `_expanded_length`.
        raise _refused(pattern, "is a verbose pattern, which is not read")
    try:
        # Also compile with `re`, to reject what compressed-tensors itself would reject.
        re.compile(pattern)
        return regex.compile(pattern, cache_pattern=False)
    except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
        raise _refused(pattern, f"is not a valid pattern: {error}") from None


def _refused(pattern: str, why: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"Its target {'re:' + pattern[:200]!r} {why}.")
