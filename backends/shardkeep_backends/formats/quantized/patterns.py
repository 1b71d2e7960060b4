"""Regular expressions from a quantization config, which must not be able to hang whoever opens it."""

import math
import re
import time
from collections.abc import Collection
from typing import Any

from shardkeep.backend import CorruptCheckpointError
from shardkeep_backends.limits import MATCH_SECONDS, MAX_PATTERN

_COUNTED = re.compile(r"\{0*(\d{1,20})")
_VERBOSE = re.compile(r"\(\?[a-zA-Z]*x")
_ALLOWANCE = 1e-4
"""Seconds that a match may take without counting: many times what a real one does."""


class Patterns:
    def __init__(self, patterns: Collection[str]) -> None:
        size = 0
        for pattern in patterns:
            if (size := size + _written_out(pattern)) > MAX_PATTERN:
                raise _refused(pattern, f"brings the patterns over the limit of {MAX_PATTERN} characters")
        self._compiled = {pattern: _compile(pattern) for pattern in patterns}
        self._seconds_left = MATCH_SECONDS

    def first_match(self, name: str) -> str | None:
        """The first of the patterns that matches the start of `name`."""
        for pattern, compiled in self._compiled.items():
            seconds, found = _timed_match(compiled, name)
            if seconds > _ALLOWANCE:
                # The garbage collector may have run meanwhile, so only what is slow twice counts.
                seconds, found = min((seconds, found), _timed_match(compiled, name))
                self._seconds_left -= max(seconds - _ALLOWANCE, 0)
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


def _written_out(pattern: str) -> int:
    """At least the length of the pattern once its counted repeats are spelt out, as compiling does."""
    size = len(pattern)
    for count in _COUNTED.findall(pattern):
        size = min(size * max(int(count), 1), MAX_PATTERN + 1)
    return size


def _compile(pattern: str) -> Any:
    # Python's own engine cannot be interrupted.
    import regex  # type: ignore[import-untyped]

    if _VERBOSE.search(pattern):
        # A space or a comment could hide a count.
        raise _refused(pattern, "is a verbose pattern, which is not read")
    try:
        # compressed-tensors uses `re`, so that decides what is valid.
        re.compile(pattern)
        return regex.compile(pattern, cache_pattern=False)
    except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
        raise _refused(pattern, f"is not a valid pattern: {error}") from None


def _refused(pattern: str, why: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"Its target {'re:' + pattern[:200]!r} {why}.")
