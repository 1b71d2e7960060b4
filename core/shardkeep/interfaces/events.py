"""What a `Checkpointer` tells its observers."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["staged", "committed", "failed", "restored", "pruned"]


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that happened to one step, as one rank saw it."""

    kind: Kind
    action: Literal["save", "restore", "prune"]
    """What was going on. For "failed", this is what failed."""
    step: int | None
    """None for a failure that concerns no one step, such as a listing's."""
    uri: str
    """The step's, or the root's when there is no step."""
    tier: Literal["main", "durable"]
    rank: int
    bytes: int = 0
    """What this rank copied, wrote or read. For "pruned", the size of the whole step."""
    seconds: float = 0.0
    """For "staged", how long training paused. For "committed", the time since `save` was called."""
    error: BaseException | None = None
