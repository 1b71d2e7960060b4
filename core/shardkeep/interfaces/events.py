"""The events that a `Checkpointer` sends to its observers."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["staged", "committed", "failed", "restored", "pruned"]


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that happened to one step, as one rank saw it."""

    kind: Kind
    action: Literal["save", "restore", "prune"]
    """The action that produced the event. For "failed", the action that failed."""
    step: int | None
    """None if a failure is not about a single step, as when listing the root fails."""
    uri: str
    """The URI of the step, or of the root if `step` is None."""
    tier: Literal["main", "durable"]
    rank: int
    bytes: int = 0
    """The bytes that this rank copied, wrote or read. For "pruned", the size of the whole step."""
    seconds: float = 0.0
    """For "staged", how long training paused. For "committed", the time since `save` was called."""
    error: BaseException | None = None
    reused: int = 0
    """For "committed", the bytes that an incremental save took from the step before."""
