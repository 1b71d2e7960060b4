"""What is known of each step, and which steps a rollback has superseded. Pure.

Each step's commit carries every rollback that its run had made by then. So the one atomic write that
commits a step also supersedes the others, and no crash can come between the two.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct, field

from shardkeep.errors import CheckpointError


class Rollback(Struct, frozen=True, array_like=True):
    """A run went on from step `base` while later ones existed, up to `top`."""

    base: int
    top: int


class Notes(Struct, frozen=True, omit_defaults=True):
    """What a `Checkpointer` commits with a step."""

    metrics: dict[str, float | None] = field(default_factory=dict)
    """None stands for a number that is not finite."""
    pinned: bool = False
    rollbacks: tuple[Rollback, ...] = ()


class Step(Struct, frozen=True):
    """A folder named like a step."""

    number: int
    status: Literal["committed", "damaged", "incomplete"]
    """A "damaged" step was committed, but its index cannot be read. Damage to its data does not show here."""
    format: str = ""
    removable: bool = True
    """False for a format that cannot tell its own objects from others."""
    bytes: int = 0
    modified: float = 0.0
    """The time of the commit, or else of the last write, in seconds since the epoch."""
    notes: Notes = Notes()


class Timeline:
    """The history that leads to the latest save."""

    def __init__(self, rollbacks: Sequence[Rollback] = ()) -> None:
        self.rollbacks = tuple(rollbacks)

    @classmethod
    def of(cls, steps: Iterable[Step]) -> "Timeline":
        latest = max(steps, key=recency, default=None)
        return cls(latest.notes.rollbacks if latest else ())

    def supersedes(self, step: Step) -> bool:
        if step.status == "damaged":
            # It cannot say when it was saved, so it counts as older than a rollback that saw its number.
            return any(back.base < step.number <= back.top for back in self.rollbacks)
        return any(back.base < step.number for back in self.rollbacks[len(step.notes.rollbacks) :])

    def live(self, steps: Iterable[Step]) -> list[Step]:
        """The steps that were committed and are not superseded."""
        return [step for step in steps if step.status != "incomplete" and not self.supersedes(step)]

    def going_on_from(self, base: int, steps: Iterable[Step]) -> "Timeline":
        """The timeline of a run that has restored `base`."""
        top = max((step.number for step in self.live(steps)), default=base)
        return Timeline([*self.rollbacks, Rollback(base, top)]) if top > base else self


def recency(step: Step) -> tuple[int, int, float]:
    """Orders saves from the earliest to the latest. Clocks count only where nothing else tells."""
    readable = ("incomplete", "damaged", "committed").index(step.status)
    return readable, len(step.notes.rollbacks), step.modified


def union(views: Iterable[Iterable[Step]]) -> list[Step]:
    """What several nodes hold between them, ascending. A step's latest save stands for it."""
    everything = sorted((step for view in views for step in view), key=lambda s: (s.number, recency(s)))
    return list({step.number: step for step in everything}.values())


def scores_of(metrics: Any) -> dict[str, float | None]:
    """The metrics that a caller gave, as `Notes` holds them."""
    if not isinstance(metrics, Mapping | None):
        raise CheckpointError(
            f'metrics must be a mapping such as {{"loss": 2.1}}, not {type(metrics).__name__}.'
        )
    scores: dict[str, float | None] = {}
    for name, value in (metrics or {}).items():
        try:
            if not isinstance(name, str) or isinstance(value, str | bytes):
                raise TypeError
            score = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise CheckpointError(
                f"metrics must map names to single numbers, but {name!r} has a {type(value).__name__}."
            ) from None
        scores[name] = score if math.isfinite(score) else None
    return scores
