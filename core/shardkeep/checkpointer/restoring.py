"""Loading the newest step that is whole."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardkeep.checkpointer.census import Census
from shardkeep.checkpointer.history import Step
from shardkeep.checkpointer.root import Root
from shardkeep.coordinator.failure import public_kind
from shardkeep.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError, bullets
from shardkeep.reports import LoadReport

logger = logging.getLogger("shardkeep")

_RECOUNTS = 3
"""A reader that is slower than the trainer's pruning would otherwise chase new steps for ever."""


@dataclass(frozen=True)
class Candidate:
    tier: int
    """The position of its root."""
    step: Step


@dataclass
class Search:
    """One restore. Every rank gets the same census and the same errors, and so takes the same path."""

    roots: Sequence[Root]
    count: Callable[[], Census]
    load: Callable[[Candidate], LoadReport]
    prepare_undo: Callable[[], Callable[[], None]]
    passed_over: Callable[[Candidate, CheckpointError], None]

    def run(self, wanted: int | None) -> tuple[Candidate, LoadReport] | None:
        """None only when nothing was ever committed."""
        census = self.count()
        failures: dict[tuple[int, int], CheckpointError] = {}
        undo = None
        while left := [c for c in _candidates(census, wanted) if (c.tier, c.step.number) not in failures]:
            candidate = left[0]
            undo = undo or self.prepare_undo()
            try:
                report = self.load(candidate)
            except (CorruptCheckpointError, CheckpointNotFoundError) as error:
                failures[candidate.tier, candidate.step.number] = error
                undo()
                if len(failures) <= _RECOUNTS:
                    # It may only have been pruned under a reader, by a trainer that has gone on.
                    census = self.count()
                self.passed_over(candidate, error)
            except CheckpointError as error:
                if not failures:
                    raise
                raise public_kind(error)(
                    f"{error}\nBefore this, a later step failed to load, so the state is undefined."
                ) from error
            else:
                self._explain(census, candidate, wanted, len(failures))
                return candidate, report
        where = " or ".join(root.uri for root in self.roots)
        if failures:
            lines = [f"{self.roots[tier].uri_of(n)}: {error}" for (tier, n), error in failures.items()]
            raise CorruptCheckpointError(
                f"{'No step' if wanted is None else f'No copy of step {wanted}'} in {where} can be loaded, "
                f"and the state is undefined. To start afresh, use another root.{bullets(lines)}"
            )
        if wanted is not None:
            there = ", ".join(map(str, census.numbers()[-20:])) or "none"
            raise CheckpointNotFoundError(f"There is no step {wanted} in {where}. The steps are: {there}.")
        for root in self.roots:
            if root.shared and root.is_checkpoint():
                raise CheckpointError(
                    f"{root.uri} is one checkpoint, and not a root of steps. Give the Checkpointer the "
                    "folder above it and call restore(state, step), or use load."
                )
        if unfinished := sorted({step.number for step in census.everything}):
            logger.warning("%s has no checkpoint, only unfinished saves of steps %s.", where, unfinished)
        return None

    def _explain(self, census: Census, restored: Candidate, wanted: int | None, failures: int) -> None:
        number = restored.step.number
        if wanted is not None:
            return
        if failures:
            logger.warning(
                "Restored step %d from %s, because %d later or nearer checkpoint(s) could not be loaded.",
                *(number, self.roots[restored.tier].uri, failures),
            )
        for root, steps in zip(self.roots, census.steps, strict=True):
            for step in steps:
                if step.status == "damaged" and step.number > number and census.timeline.supersedes(step):
                    logger.warning("%s is damaged, and was passed over.", root.uri_of(step.number))


def _candidates(census: Census, wanted: int | None) -> list[Candidate]:
    """The newest step first, and of one step the nearer root first. A named step may be a superseded one."""
    timeline = census.timeline
    found = [
        Candidate(tier, step)
        for tier, steps in enumerate(census.steps)
        for step in steps
        if step.status != "incomplete" and wanted in (None, step.number)
    ]
    live = [candidate for candidate in found if not timeline.supersedes(candidate.step)]
    return sorted(live or found, key=lambda candidate: (-candidate.step.number, candidate.tier))
