"""After a commit: deleting the steps that have expired, and the saves that were abandoned."""

import math
import time
from collections.abc import Callable
from functools import partial

from shardkeep.checkpointer.history import Step
from shardkeep.checkpointer.retention import Retention
from shardkeep.checkpointer.root import Root
from shardkeep.errors import CheckpointError

STALE_AFTER = 24 * 3600.0
"""For a format that has no option of that name."""

Report = Callable[[int | None, int, float, CheckpointError | None], None]
"""Takes the step, its bytes, the seconds spent, and the error if it could not be deleted."""


class Pruner:
    """Prunes one root, between two of a run's saves to it."""

    def __init__(self, root: Root, retention: Retention, report: Report) -> None:
        self._root = root
        self._retention = retention
        self._report = report
        self._since = time.time()
        self._ours: set[int] = set()
        """Steps that this run has failed to save, or has begun to delete."""

    def note_failed_save(self, step: int) -> None:
        self._ours.add(step)

    def prune(self, committed: int) -> None:
        """Never raises for a failure of the store: it reports it, and the next call tries again."""
        root = self._root
        root.forget(committed)
        try:
            # A run that keeps many steps would otherwise look at each of them after every save.
            steps = root.list(trusting=True)
            if self._retention.expired(steps):
                steps = root.list()
        except CheckpointError as error:
            self._report(None, 0, 0.0, error)
            return
        # Without it on this node, nothing shows that what is older can be spared.
        if not any(step.number == committed and step.status == "committed" for step in steps):
            return
        self._ours &= {step.number for step in steps}
        expired = self._retention.expired(steps)
        for step in expired:
            self._ours.add(step.number)
            self._attempt(step, partial(self._remove, step))
        for step in steps:
            # A step that was saved again after a crash also holds the crashed attempt.
            if step.status == "incomplete" or step.number == committed:
                self._attempt(step, partial(self._clear, step, committed))

    def _remove(self, step: Step) -> bool:
        self._root.remove(step.number)
        return True

    def _clear(self, step: Step, committed: int) -> bool:
        """An uncommitted save may be another writer's, and in progress. It is known not to be when it is
        this run's, or when it stopped before this run began, at a step that the run has now passed.
        """
        before = time.time() - self._root.options.get("stale_after", STALE_AFTER)
        if step.number in self._ours:
            before = math.inf
        elif step.number <= committed:
            before = max(before, self._since)
        cleared = self._root.clear(step, before)
        self._ours.discard(step.number)
        return cleared and step.status == "incomplete"

    def _attempt(self, step: Step, delete: Callable[[], bool]) -> None:
        start = time.perf_counter()
        try:
            gone = delete()
        except CheckpointError as error:
            self._report(step.number, 0, time.perf_counter() - start, error)
        else:
            if gone:
                self._report(step.number, step.bytes, time.perf_counter() - start, None)
