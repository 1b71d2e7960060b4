"""What is known of each step, and which steps a rollback has superseded. Pure.

Each step's commit carries every rollback that its run had made by then. So the one atomic write that
commits a step also supersedes the others, and no crash can come between the two.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from shardkeep.errors import CheckpointError


class Rollback(Struct, frozen=True, array_like=True):
    """A run went on from step `base` while later ones existed, up to `top`."""

    base: int
    top: int
    plain: tuple[tuple[int, float], ...] | None = None
    """The number and the time of each later step that had no history of its own: see `Step.has_history`.

    None in a rollback that release 0.1 recorded.
    """


class Notes(Struct, frozen=True, omit_defaults=True):
    """What a `Checkpointer` commits with a step."""

    metrics: dict[str, float | None] = field(default_factory=dict)
    """None stands for a number that is not finite."""
    pinned: bool = False
    rollbacks: tuple[Rollback, ...] = ()
    step: int | None = None
    """The number that it was saved as."""
    attempt: str = ""
    """Random. The copies that one call saves to two roots have the same."""
    epoch: int = 0
    """Of the writer."""
    repeated: bool = False
    """Whether the number was used before, so that an older writer may still have a request on its way."""


class Step(Struct, frozen=True, omit_defaults=True):
    """A folder named like a step."""

    number: int
    status: Literal["committed", "damaged", "unreadable", "incomplete"]
    """"damaged": its manifest cannot be decoded. Damage to its data does not show here.

    "unreadable": the store refused to show it, or it needs a later release.
    """
    format: str = ""
    removable: bool = True
    """False for a format that cannot tell its own objects from others, and where none of its own are left."""
    bytes: int = 0
    modified: float = 0.0
    """The time of the commit, or else of the last write, in seconds since the epoch."""
    notes: Notes = Notes()
    problem: str = ""
    """Why it is damaged or unreadable."""

    @property
    def has_history(self) -> bool:
        """Whether `notes.rollbacks` says which rollbacks came before it.

        It does not for what `save` or `convert` wrote, for a renamed folder, or for a step that release 0.1
        saved before any rollback.
        """
        return bool(self.notes.rollbacks) if self.notes.step is None else self.notes.step == self.number

    def set_aside(self) -> "Step":
        """This step in a form that retention neither deletes nor counts. Its rollbacks still hold."""
        return replace(self, status="unreadable") if self.status == "committed" else self

    def is_same_save(self, other: "Step | None") -> bool:
        if other is None or (other.status, other.notes.attempt) != (self.status, self.notes.attempt):
            return False
        return bool(self.notes.attempt) or other.modified == self.modified


class Timeline:
    """The history that leads to the latest save."""

    def __init__(self, rollbacks: Sequence[Rollback] = ()) -> None:
        self.rollbacks = tuple(rollbacks)
        self._plain = {plain for back in self.rollbacks for plain in back.plain or ()}

    @classmethod
    def of(cls, steps: Iterable[Step]) -> "Timeline":
        steps = list(steps)
        latest = max(steps, key=recency, default=None)
        rollbacks = latest.notes.rollbacks if latest else ()
        return cls([_completed(back, position, steps) for position, back in enumerate(rollbacks)])

    def supersedes(self, step: Step) -> bool:
        if step.status == "damaged":
            # It cannot say when it was saved, so it counts as older than a rollback that saw its number.
            return any(back.base < step.number <= back.top for back in self.rollbacks)
        if step.has_history:
            return any(back.base < step.number for back in self.rollbacks[len(step.notes.rollbacks) :])
        return step.status == "committed" and (step.number, step.modified) in self._plain

    def live(self, steps: Iterable[Step]) -> list[Step]:
        """The steps that were committed and are not superseded."""
        return [step for step in steps if step.status != "incomplete" and not self.supersedes(step)]

    def going_on_from(self, base: int, steps: Iterable[Step]) -> "Timeline":
        """The timeline of a run that has restored `base`."""
        later = [step for step in self.live(steps) if step.number > base]
        return self.rolled_back(base, later) if later else self

    def rolled_back(self, base: int, later: Sequence[Step]) -> "Timeline":
        top = max((step.number for step in later), default=base)
        return Timeline([*self.rollbacks, Rollback(base, top, _plain(later))])

    def includes(self, other: "Timeline") -> bool:
        """Whether this timeline is `other`, or goes on from it."""
        mine, theirs = ([(back.base, back.top) for back in each.rollbacks] for each in (self, other))
        return mine[: len(theirs)] == theirs


def _plain(steps: Iterable[Step]) -> tuple[tuple[int, float], ...]:
    return tuple((s.number, s.modified) for s in steps if s.status == "committed" and not s.has_history)


def _completed(back: Rollback, position: int, steps: Sequence[Step]) -> Rollback:
    """A rollback of release 0.1 lists no steps. It took those in its range that predate its first commit."""
    if back.plain is not None:
        return back
    made = min(step.modified for step in steps if len(step.notes.rollbacks) > position)
    taken = (step for step in steps if back.base < step.number <= back.top and step.modified <= made)
    return Rollback(back.base, back.top, _plain(taken))


def recency(step: Step) -> tuple[int, int, float]:
    """Orders saves from the earliest to the latest. Clocks count only where nothing else tells."""
    # An unreadable step has the notes that the root's index remembers of it, if any.
    readable = {"incomplete": 0, "damaged": 1}.get(step.status, 2)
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
