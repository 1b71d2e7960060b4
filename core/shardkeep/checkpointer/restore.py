"""Loading the newest step that is whole."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardkeep.checkpointer.discovery import Discovery
from shardkeep.checkpointer.history import Step, recency
from shardkeep.checkpointer.root import Root
from shardkeep.coordinator.failure import public_kind
from shardkeep.coordinator.operation import Operation
from shardkeep.errors import (
    CheckpointChangedError,
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    bullets,
)
from shardkeep.reports import LoadReport

logger = logging.getLogger("shardkeep")

_RECOUNTS = 3
"""How often a restore lists the steps again. A trainer may prune faster than the reader can load."""
_MISSPELT_STEP = re.compile(r"(?:step)?[-_= ]?(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Candidate:
    tier: int
    """The position of the step's root: 0 for the main root, and 1 for the durable one."""
    step: Step

    @property
    def key(self) -> tuple[int, int, str, str]:
        """Differs if a later listing finds another save at this step, or a commit that has since arrived."""
        return self.tier, self.step.number, self.step.status, self.step.notes.attempt


@dataclass
class Search:
    """One restore's search for a step that loads.

    All ranks get the same listings and errors, and so agree.
    """

    roots: Sequence[Root]
    count: Callable[[], Discovery]
    load: Callable[[Candidate], LoadReport]
    prepare_undo: Callable[[], Callable[[], None]]
    passed_over: Callable[[Candidate, CheckpointError], None]
    begin: Callable[[], Operation]
    """Starts an operation of the whole group."""

    def run(self, wanted: int | None) -> tuple[Candidate, LoadReport] | None:
        """Load `wanted`, or else the newest step that loads.

        Return None only if no step was ever committed.
        """
        discovery = self.count()
        failures: dict[tuple[int, int, str, str], CheckpointError] = {}
        undo = None
        overtaken = 0
        while left := [c for c in _candidates(discovery, wanted) if c.key not in failures]:
            candidate = left[0]
            undo = undo or self.prepare_undo()
            try:
                report = self.load(candidate)
            except (CorruptCheckpointError, CheckpointNotFoundError) as error:
                undo()
                if isinstance(error, CheckpointChangedError):
                    # A trainer has pruned or replaced the step. That is no reason to go back to an older one.
                    discovery = self.count()
                    if (overtaken := overtaken + 1) > _RECOUNTS or not _candidates(discovery, wanted):
                        raise
                    continue
                failures[candidate.key] = error
                if len(failures) <= _RECOUNTS:
                    # The steps are listed again, since a trainer may have just pruned or committed this one.
                    discovery = self.count()
                self.passed_over(candidate, error)
            except CheckpointError as error:
                if not failures and not overtaken:
                    raise
                raise public_kind(error)(
                    f"{error}\nBefore this, a later step failed to load, so the state is undefined."
                ) from error
            else:
                others = {key[:2] for key in failures} - {candidate.key[:2]}
                self._explain(discovery, candidate, wanted, len(others))
                return candidate, report
        where = " or ".join(root.uri for root in self.roots)
        if failures:
            lines = [f"{self.roots[tier].uri_of(n)}: {error}" for (tier, n, *_), error in failures.items()]
            timeline = discovery.timeline
            if superseded := [
                s.number for s in discovery.everything if s.status == "committed" and timeline.supersedes(s)
            ]:
                last = max(superseded)
                lines.append(f"Step {last} was superseded by a rollback. To load it, pass step={last}.")
            advice = "To start afresh, use another root." if wanted is None else "Name an earlier step."
            raise CorruptCheckpointError(
                f"{'No step' if wanted is None else f'No copy of step {wanted}'} in {where} can be loaded, "
                f"and the state is undefined. {advice}{bullets(lines)}"
            )
        if wanted is not None:
            there = ", ".join(map(str, discovery.numbers()[-20:])) or "none"
            raise CheckpointNotFoundError(f"There is no step {wanted} in {where}. The steps are: {there}.")
        with self.begin() as operation:
            for root, view in zip(self.roots, discovery.views, strict=True):
                if operation.rank == 0 or not root.shared:
                    _require_new_run(root, view.other_folders, operation)
            operation.barrier()
        if unfinished := sorted({step.number for step in discovery.everything}):
            logger.warning("%s has no checkpoint, only unfinished saves of steps %s.", where, unfinished)
        return None

    def _explain(self, discovery: Discovery, restored: Candidate, wanted: int | None, failures: int) -> None:
        number = restored.step.number
        if wanted is not None:
            return
        if failures:
            logger.warning(
                "Restored step %d from %s, because %d later or nearer checkpoint(s) could not be loaded.",
                *(number, self.roots[restored.tier].uri, failures),
            )
        timeline = discovery.timeline
        for root, view in zip(self.roots, discovery.views, strict=True):
            for step in view.steps:
                if step.status == "damaged" and step.number > number and timeline.supersedes(step):
                    logger.warning("%s is damaged, and was passed over.", root.uri_of(step.number))
                elif step.status == "unreadable":
                    logger.warning(
                        "Step %d cannot be read, and was passed over: %s", step.number, step.problem
                    )
            for name, meant in _misspelt(view.other_folders).items():
                if meant > number and not name.isdigit():
                    logger.warning(
                        "%s/%s was passed over. To restore it, name it step-%d.", root.uri, name, meant
                    )


def _misspelt(folders: Sequence[str]) -> dict[str, int]:
    """The folders that seem meant as steps, such as step-000003, each with its number."""
    return {name: int(found[1]) for name in folders if (found := _MISSPELT_STEP.fullmatch(name))}


def _require_new_run(root: Root, other_folders: Sequence[str], operation: Operation) -> None:
    """For a root with no step. Training would start from zero, so raise if there are signs of a mistake."""
    root.require_folder(operation)
    if root.format_at("", operation) == root.format:
        raise CheckpointError(
            f"{root.uri} is one checkpoint, and not a root of steps. Give the Checkpointer the "
            "folder above it and call restore(state, step), or use load."
        )
    misspelt = _misspelt(other_folders)
    for name in sorted(misspelt, key=misspelt.__getitem__, reverse=True):
        if root.format_at(name, operation):
            raise CheckpointError(
                f"{root.uri} has no step, but its folder {name} holds a checkpoint. To resume from it, "
                f"rename it to step-{misspelt[name]}. To start afresh, use another root."
            )


def _candidates(discovery: Discovery, wanted: int | None) -> list[Candidate]:
    """Return the steps to try, in order: the highest number, then the latest save, then the main root.

    Superseded steps are left out, unless nothing else matches.
    """
    timeline = discovery.timeline
    found = [
        Candidate(tier, step)
        for tier, view in enumerate(discovery.views)
        for step in view.steps
        if step.status != "incomplete" and wanted in (None, step.number)
    ]
    live = [candidate for candidate in found if not timeline.supersedes(candidate.step)]
    saved = {(step.number, step.notes.attempt): recency(step) for step in discovery.everything}

    def preference(candidate: Candidate) -> tuple[int, tuple[int, int, float], int]:
        step = candidate.step
        return step.number, saved[step.number, step.notes.attempt], -candidate.tier

    return sorted(live or found, key=preference, reverse=True)
