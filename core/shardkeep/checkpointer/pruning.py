"""Deleting the steps that have expired, and the saves that were abandoned."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from shardkeep.checkpointer.history import Step
from shardkeep.checkpointer.ownership import Owner
from shardkeep.checkpointer.retention import Retention
from shardkeep.coordinator.operation import Operation
from shardkeep.errors import CheckpointError, RootTakenOverError, nearest

logger = logging.getLogger("shardkeep")

STALE_AFTER = 24 * 3600.0
"""For a format that has no option of that name."""
_LEADERS = 3
"""How many of the newest and of the best steps are read once in a run, before others go in their favour."""

Report = Callable[[int | None, int, float, CheckpointError | None], None]
"""Takes the step, its bytes, the seconds spent, and the error if it could not be deleted."""


class Pruner:
    """Prunes one root, between two of a run's saves to it. A failure is reported, and tried again later."""

    def __init__(self, retention: Retention, report: Report) -> None:
        self._retention = retention
        self._report = report
        self._since = time.time()
        self._read: set[int] = set()
        """The steps that this run has written or read itself, and does not only know from the index."""
        self._warned: set[object] = set()

    def make_room(self, owner: Owner, saving: int, parent: Operation) -> None:
        """Before a save writes: delete the saves that have ended, which may be filling the disk."""
        unfinished = {
            step.number
            for step in owner.steps.values()
            if step.removable
            and step.number <= saving
            and (step.status == "incomplete" or step.number == saving)
        }
        for number in sorted(unfinished | (owner.abandoned if owner.root.shared else set())):
            self._clear(owner, owner.steps.get(number) or Step(number, "incomplete"), saving, parent)

    def prune(self, owner: Owner, committed: int) -> None:
        self._read.add(committed)
        try:
            steps = self._refresh(owner, committed)
            # Unless this node has the new step, nothing shows that an older one is expendable.
            if not any(step.number == committed and step.status == "committed" for step in steps):
                return
            self._warn_of_doubts(owner, steps)
            for step in self._retention.expired(steps):
                if step.number != committed:
                    self._attempt(step, partial(self._remove, owner, step))
            for step in steps:
                if step.status == "incomplete" and step.removable:
                    self._clear(owner, step, committed, None)
            owner.remove_older_indexes()
        except CheckpointError as error:
            self._report(None, 0, 0.0, error)

    def _refresh(self, owner: Owner, committed: int) -> list[Step]:
        """The steps that are there now. Only those are read that are new, may have changed, or lead."""
        listed = {committed, *owner.root.folders(None)[0]}
        steps = owner.steps = {number: step for number, step in owner.steps.items() if number in listed}
        unsettled = {n for n, s in steps.items() if s.status in ("incomplete", "unreadable") and s.removable}
        unread = listed - steps.keys() | unsettled
        while True:
            for number, step in owner.root.examine(unread, owner.index.cancelled, None).items():
                self._read.add(number)
                if step is None:
                    steps.pop(number, None)
                elif step.status != "unreadable" or number not in steps:
                    steps[number] = step
                elif steps[number].status == "committed":
                    steps[number] = replace(step, notes=steps[number].notes)
            found = sorted(steps.values(), key=lambda step: step.number)
            expiring = self._retention.expired(found)
            if not expiring or not (unread := self._retention.leaders(found, _LEADERS) - self._read):
                return found

    def _remove(self, owner: Owner, step: Step) -> int | None:
        # Whatever happens, the next prune reads what is left of it.
        del owner.steps[step.number]
        try:
            return owner.root.remove(step.number, step, owner.fence)
        except CheckpointError:
            owner.abandoned.add(step.number)
            raise

    def _clear(self, owner: Owner, step: Step, reached: int, parent: Operation | None) -> None:
        """An uncommitted save may be a plain `save` in progress. It is known not to be when the owner says
        that it has ended, or when it stopped before this run began, at a step that the run has reached.
        """
        before = time.time() - owner.root.options.get("stale_after", STALE_AFTER)
        if step.number in owner.abandoned:
            before = math.inf
        elif step.number <= reached:
            before = max(before, self._since)

        def clear() -> int | None:
            cleared = owner.root.clear(step, before, owner.fence, parent)
            if step.status != "incomplete":
                owner.abandoned.discard(step.number)
            elif cleared:
                owner.steps.pop(step.number, None)
            return step.bytes if cleared and step.status == "incomplete" else None

        self._attempt(step, clear)

    def _attempt(self, step: Step, delete: Callable[[], int | None]) -> None:
        """`delete` returns the size of the step if it is gone."""
        start = time.perf_counter()
        try:
            size = delete()
        except RootTakenOverError:
            raise
        except CheckpointError as error:
            self._report(step.number, 0, time.perf_counter() - start, error)
        else:
            if size is not None:
                self._report(step.number, size, time.perf_counter() - start, None)

    def _warn_of_doubts(self, owner: Owner, steps: list[Step]) -> None:
        """Say once why a step stays that the rules alone would not keep."""
        if not self._retention.deletes:
            return
        root = owner.root
        for step in steps:
            if step.status in ("damaged", "unreadable") and self._is_new(step.number):
                logger.warning(
                    "Step %d is kept, since it may be pinned or among the best: %s To remove it, run: "
                    "shardkeep prune %s --delete %d --yes",
                    *(step.number, step.problem, root.uri, step.number),
                )
        if (unranked := self._retention.unranked(steps)) and self._is_new("metric"):
            metric, names = self._retention.metric, {name for step in unranked for name in step.notes.metrics}
            logger.warning(
                "Step %d in %s has no metric %r, only %s. %sSuch steps are kept, since they may be the best.",
                *(unranked[0].number, root.uri, metric, ", ".join(sorted(names)), nearest(metric, names)),
            )

    def _is_new(self, doubt: object) -> bool:
        new = doubt not in self._warned
        self._warned.add(doubt)
        return new
