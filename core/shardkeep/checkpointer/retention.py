"""Retention: the rules that decide which steps are kept. No I/O."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal

from shardkeep.checkpointer.history import Step, Timeline
from shardkeep.errors import CheckpointError

Mode = Literal["min", "max"]

_SAME_WORD = 0.8
"""The similarity from which two names of a metric count as spellings of one, as val_loss and val/loss."""


@dataclass(frozen=True, kw_only=True)
class Retention:
    """A step stays if any rule keeps it. With no rule, every step stays."""

    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    metric: str | None = None
    mode: Mode = "min"
    pinned: Iterable[int] = ()

    def __post_init__(self) -> None:
        for name in ("keep_last", "keep_every", "keep_best"):
            require_count(name, getattr(self, name))
        if (self.keep_best is None) != (self.metric is None) or not isinstance(self.metric, str | None):
            raise CheckpointError('keep_best and metric go together, as in keep_best=2, metric="loss".')
        if self.mode not in ("min", "max"):
            raise CheckpointError(f'mode must be "min" or "max", not {self.mode!r}.')
        if not isinstance(self.pinned, Iterable):
            raise CheckpointError(f"pinned must be a collection of steps, not {self.pinned!r}.")
        object.__setattr__(self, "pinned", frozenset(map(step_number, self.pinned)))

    def expired(self, steps: Sequence[Step]) -> list[Step]:
        """The steps that are known to be expendable. The newest that can be read always stays.

        A damaged or unreadable step is never among them, since its pin and its metrics are unknown.
        """
        if not has_rule(self) or not (sound := _sound(steps)):
            return []
        kept = {step.number for step in (*sound[: self.keep_last or 1], *unranked(self, sound))}
        kept |= {step.number for step in sound if self.keep_every and step.number % self.keep_every == 0}
        kept |= {step.number for step in steps if step.notes.pinned or step.number in self.pinned}
        kept |= {step.number for step in steps if step.marks.held}
        kept |= set(_best(self, sound, self.metric))
        return [s for s in steps if s.status == "committed" and s.removable and s.number not in kept]


# These are not methods, because the public `Tier` would inherit them.


def has_rule(rules: Retention) -> bool:
    return not (rules.keep_last is None and rules.keep_every is None and rules.keep_best is None)


def leaders(rules: Retention, steps: Sequence[Step], count: int) -> set[int]:
    """Return up to `count` each of the newest and the best kept steps, which are why others expire."""
    sound = _sound(steps)
    newest = [step.number for step in sound[: rules.keep_last or 1]]
    return {*newest[:count], *_best(rules, sound, rules.metric)[:count]}


def unranked(rules: Retention, steps: Sequence[Step]) -> list[Step]:
    """Return the steps that lack the metric, and may be among the best if its name is misspelt.

    Those are the steps with a very similar name. And while no step has the metric, they are also the best
    steps by every other name, which bounds what is kept before a job's first evaluation.
    """
    if rules.metric is None:
        return []
    scored = {name for step in steps if rules.metric in step.notes.metrics for name in step.notes.metrics}
    others = {name for step in steps for name in step.notes.metrics} - scored
    similar = set(get_close_matches(rules.metric, others, len(others) or 1, _SAME_WORD))
    best = set() if scored else {number for name in others for number in _best(rules, steps, name)}
    return [step for step in steps if step.number in best or not similar.isdisjoint(step.notes.metrics)]


def _best(rules: Retention, steps: Iterable[Step], metric: str | None) -> list[int]:
    return [step.number for step in ranked(steps, metric or "", rules.mode)[: rules.keep_best or 0]]


def ranked(steps: Iterable[Step], metric: str, mode: str) -> list[Step]:
    """Return the steps that have a value for the metric, best first. Of two equal ones, the earlier wins."""
    sign = 1 if mode == "min" else -1
    scores = [(score, step) for step in steps if (score := step.notes.metrics.get(metric)) is not None]
    return [step for _, step in sorted(scores, key=lambda pair: (sign * pair[0], pair[1].number))]


def _sound(steps: Sequence[Step]) -> list[Step]:
    """Return the readable steps that are not superseded, newest first. Only these count for a rule."""
    live = (step for step in Timeline.of(steps).live(steps) if step.status == "committed")
    return sorted(live, key=lambda step: step.number, reverse=True)


def require_count(name: str, value: object) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < 1):
        raise CheckpointError(f"{name} must be a whole number, 1 or more, not {value!r}.")


def step_number(step: object) -> int:
    """Return a step as an int, or raise. NumPy's and torch's integers are accepted too."""
    index = getattr(step, "__index__", None)
    try:
        number = index() if index and not isinstance(step, bool) else -1
    except TypeError:
        number = -1
    if not 0 <= number < 10**18:
        shown = repr(step) if isinstance(step, int | float | str | None) else f"a {type(step).__name__}"
        raise CheckpointError(f"A step must be a whole number, 0 or more, not {shown}.")
    return int(number)
