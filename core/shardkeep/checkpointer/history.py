"""The record of each step, and the rules for which steps a rollback has superseded. No I/O.

A rollback is a job restoring an older step and training on from there. The later steps are then superseded.
Each step's manifest lists all rollbacks of its run, so one atomic commit both saves the step and supersedes
the others.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from shardkeep.errors import CheckpointError
from shardkeep.operations.marks import Marks, save_name, with_marks


class Rollback(Struct, frozen=True, array_like=True):
    """A job restored step `base` while later steps existed, the highest of which was `top`.

    It names what it supersedes, so it has no effect on a step that is added later or comes from another root.
    """

    base: int
    top: int
    runs: tuple[str, ...] | None = None
    """The runs whose steps above `base` it supersedes. None if the first release recorded it."""
    others: tuple[tuple[int, float], ...] = ()
    """The number and the commit time of each superseded step that belongs to no run: see `Step.run`."""


class Notes(Struct, frozen=True, omit_defaults=True):
    """The fields that a `Checkpointer` stores in a step's manifest."""

    metrics: dict[str, float | None] = field(default_factory=dict)
    """None stands for a number that is not finite."""
    pinned: bool = False
    rollbacks: tuple[Rollback, ...] = ()
    step: int | None = None
    """The step's number when it was saved, which shows whether its folder has been renamed."""
    run: str = ""
    """A random name for the saves that one job makes between two restores."""
    attempt: str = ""
    """A random name for the `save` call. The step's copies in the main and durable roots share it."""
    epoch: int = 0
    """The epoch of the writer: see `operations/fence.py`."""
    repeated: bool = False
    """Whether this step number was used before. An older writer's put or delete may then still arrive."""
    origin: str = ""
    """For a step that `Run.copy_to` wrote: the root that it was copied from."""
    created: float | None = None
    """For such a step: the time of the original's commit, by which rollbacks may name it."""


class Step(Struct, frozen=True, omit_defaults=True):
    """What a folder `step-N` holds."""

    number: int
    status: Literal["committed", "damaged", "unreadable", "incomplete"]
    """"damaged": its manifest cannot be decoded. Damage to its data does not show here.

    "unreadable": the store refused to show it, or it needs a later release.
    """
    format: str = ""
    removable: bool = True
    """Whether it has objects that Shardkeep can identify as its own, and so may delete."""
    bytes: int = 0
    modified: float = 0.0
    """The time of the commit, or else of the last write, in seconds since the epoch."""
    notes: Notes = Notes()
    """Its metrics and its pin include those of `marks`."""
    marks: Marks = Marks()
    problem: str = ""
    """Why it is damaged or unreadable."""

    @property
    def run(self) -> str:
        """The id of the run that saved this step.

        It is empty if none was recorded, as by `sk.save`, or if the folder was renamed to another number.
        """
        return self.notes.run if self.notes.step == self.number else ""

    @property
    def save(self) -> str:
        """The name of the save that the folder holds. Its copies in other roots have the same name."""
        return save_name(self.notes.attempt, self.modified)

    def marked(self, marks: Marks) -> "Step":
        merged = with_marks({"metrics": self.notes.metrics, "pinned": self.notes.pinned}, marks)
        return replace(self, notes=replace(self.notes, **merged), marks=marks)

    def set_aside(self) -> "Step":
        """Return a copy that retention neither deletes nor counts. The step's rollbacks still apply."""
        return replace(self, status="unreadable") if self.status == "committed" else self

    def is_same_save(self, other: "Step | None") -> bool:
        if other is None or (other.status, other.notes.attempt) != (self.status, self.notes.attempt):
            return False
        return bool(self.notes.attempt) or other.modified == self.modified


class Timeline:
    """The rollbacks that are recorded in some steps. They decide which steps are superseded."""

    def __init__(self, rollbacks: Iterable[Rollback] = ()) -> None:
        self.rollbacks = tuple(dict.fromkeys(rollbacks))
        self._others = {other for back in self.rollbacks for other in back.others}
        self._last_live: dict[str, int] = {}
        """For each run that was rolled back, the highest of its steps that still counts."""
        for back in self.rollbacks:
            for run in back.runs or ():
                self._last_live[run] = min(back.base, self._last_live.get(run, back.base))

    @classmethod
    def of(cls, steps: Iterable[Step]) -> "Timeline":
        steps = list(steps)
        # The first release takes the longest list for the latest, and needs the others to be its prefixes.
        lists = sorted(dict.fromkeys(step.notes.rollbacks for step in steps), key=len, reverse=True)
        found = dict.fromkeys(back for rollbacks in lists for back in rollbacks)
        named = {(back.base, back.top) for back in found if back.runs == ()}
        return cls(
            _with_names(back, steps) if back.runs is None else back
            for back in found
            if back.runs is not None or (back.base, back.top) not in named
        )

    def supersedes(self, step: Step) -> bool:
        if step.status == "damaged":
            # A damaged manifest does not say which run saved it, so only the number is compared.
            return any(back.base < step.number <= back.top for back in self.rollbacks)
        if step.run:
            return step.number > self._last_live.get(step.run, step.number)
        return step.status == "committed" and (step.number, step.modified) in self._others

    def live(self, steps: Iterable[Step]) -> list[Step]:
        """Return the steps that were committed and are not superseded."""
        return [step for step in steps if step.status != "incomplete" and not self.supersedes(step)]

    def going_on_from(self, base: int, steps: Iterable[Step]) -> "Timeline":
        """Return the timeline of a job that has restored `base`, with a new rollback if later steps exist."""
        if not (later := [step for step in self.live(steps) if step.number > base]):
            return self
        runs = tuple(sorted({step.run for step in later} - {""}))
        back = Rollback(base, max(step.number for step in later), runs, _without_run(later))
        return Timeline([*self.rollbacks, back])


def _without_run(steps: Iterable[Step]) -> tuple[tuple[int, float], ...]:
    return tuple((s.number, s.modified) for s in steps if s.status == "committed" and not s.run)


def _with_names(back: Rollback, steps: Sequence[Step]) -> Rollback:
    """Name the steps that a rollback of the first release superseded: those in its range that predate it."""
    after = [step for step in steps if back in step.notes.rollbacks]
    earlier = after[0].notes.rollbacks[: after[0].notes.rollbacks.index(back)]
    made = min(step.modified for step in after)

    def predates(step: Step) -> bool:
        # A step's own rollbacks place it in the history. One with none may be a later plain save.
        own = step.notes.rollbacks
        return own == earlier[: len(own)] if own else step.modified <= made

    taken = (step for step in steps if back.base < step.number <= back.top and predates(step))
    return Rollback(back.base, back.top, (), _without_run(taken))


def recency(step: Step) -> tuple[int, int, float]:
    """A sort key from the earliest save to the latest: by rollbacks first, and by the clock only in a tie."""
    # An unreadable step has the notes that the root's index remembers of it, if any.
    readable = {"incomplete": 0, "damaged": 1}.get(step.status, 2)
    return readable, len(step.notes.rollbacks), step.modified


def union(views: Iterable[Iterable[Step]]) -> list[Step]:
    """Merge the steps of several nodes, in ascending order. Of two saves of a step, the later is kept."""
    everything = sorted((step for view in views for step in view), key=lambda s: (s.number, recency(s)))
    return list({step.number: step for step in everything}.values())


def scores_of(metrics: Any) -> dict[str, float | None]:
    """Check the metrics that a caller gave, and convert them to the floats that `Notes` stores."""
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
