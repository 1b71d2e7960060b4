"""The errors that Shardkeep raises. Each message says what happened, where, and what to do."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from heapq import nlargest
from typing import Self

_MOST_COMPARED = 500


class CheckpointError(Exception):
    """The base of every Shardkeep error. Raised as itself for bad arguments and unsavable state."""

    @classmethod
    def listing(cls, heading: str, findings: Sequence[str]) -> Self:
        """An error whose message is `heading`, and then each finding on a line of its own."""
        return cls(heading + bullets(findings))


class CheckpointNotFoundError(CheckpointError):
    """The store answered, and holds no committed checkpoint at this URI."""


class CheckpointExistsError(CheckpointError):
    """A checkpoint is already there, and `overwrite` was not set."""


class RootTakenOverError(CheckpointExistsError):
    """Another `Checkpointer` has begun to save to this root, so this one may no longer."""


class CorruptCheckpointError(CheckpointError):
    """A committed checkpoint has a damaged, truncated or missing object."""


class CheckpointChangedError(CorruptCheckpointError):
    """The checkpoint was replaced or removed during the read. That is no sign of damage."""


class StateMismatchError(CheckpointError):
    """The checkpoint does not fit the state. The state has not been changed."""


class BackendError(CheckpointError):
    """A backend is unknown, or its storage failed, refused or could not be reached."""


class CoordinationError(CheckpointError):
    """Ranks are missing, or disagree on what they are doing."""


def bullets(lines: Sequence[str]) -> str:
    """Format findings as the indented list that ends an error message."""
    return "".join(f"\n  - {line}" for line in lines)


def nearest(name: object, known: Iterable[str]) -> str:
    """Return "Did you mean ...? " for the closest known name, or "" if none is close."""
    text, candidates = str(name), list(known)
    if len(candidates) > _MOST_COMPARED:
        # difflib takes half a minute on a large model's keys, so only the names that share the most three-
        # character substrings with `name` are compared.
        triples = {text[start : start + 3] for start in range(len(text) - 2)}
        candidates = nlargest(
            _MOST_COMPARED,
            candidates,
            key=lambda other: 3 * sum(map(other.__contains__, triples)) - abs(len(other) - len(text)),
        )
    found = get_close_matches(text, candidates, n=1)
    return f"Did you mean {found[0]!r}? " if found else ""
