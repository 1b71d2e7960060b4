"""Deleting the steps that have expired, and the saves that were abandoned."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from shardkeep.checkpointer.history import Step, Timeline
from shardkeep.checkpointer.ownership import Owner
from shardkeep.checkpointer.retention import Retention, has_rule, leaders, unranked
from shardkeep.checkpointer.step_removal import clear_unfinished, remove_empty_folders, remove_step
from shardkeep.coordinator.operation import Operation
from shardkeep.errors import CheckpointError, RootTakenOverError, nearest

logger = logging.getLogger("shardkeep")

STALE_AFTER = 24 * 3600.0
"""The default for the `stale_after` option, for a format that does not declare it."""
_LEADERS = 3
"""How many of the newest and of the best steps are checked, once in a job, before others are deleted."""
_MAX_ROUNDS = 4

Report = Callable[[int | None, int, float, CheckpointError | None], None]
"""Takes the step, its bytes, the seconds spent, and the error if it could not be deleted."""


class Pruner:
    """Prunes one root, between two of a run's saves to it. A failure is reported, and tried again later."""

    def __init__(self, retention: Retention, report: Report) -> None:
        self._retention = retention
        self._report = report
        self._since = time.time()
        self._warned: set[object] = set()
        self._unfinished = False
        """Whether the last prune has failed to delete something."""

    def make_room(self, owner: Owner, saving: int, parent: Operation) -> bool:
        """Before a save writes: delete what is expendable already, since it may be filling the disk.

        Return whether that has listed the root again.
        """
        # Leftovers from before this job are normally cleared only up to the step being saved. A root on a
        # node's own disk has no index of begun saves, so after an earlier writer all of them are cleared.
        reached = saving if owner.root.shared or owner.fence.epoch == 1 else math.inf
        for step in list(owner.steps.values()):
            if self._has_leftovers(owner, step) or (step.number == saving and step.status == "committed"):
                self._clear(owner, step, reached, parent)
        if is_due := self._unfinished or not owner.has_pruned:
            self.prune(owner, parent)
        return is_due

    def clear_abandoned(self, owner: Owner) -> None:
        """Delete the saves that a takeover has cancelled, so that a late commit of one finds no data."""
        for step in list(owner.steps.values()):
            if step.number in owner.abandoned and self._has_leftovers(owner, step):
                self._clear(owner, step, -1, None)

    def prune(self, owner: Owner, parent: Operation | None = None) -> None:
        """Delete the expired steps and the ended saves. `parent` is the save that waits for the room."""
        self._unfinished, owner.has_pruned = False, True
        try:
            steps = self._refresh(owner, parent)
            # An older writer may have half pruned the restored step, whose data is spared while it is proven.
            half_pruned = any(step.number == owner.proven and step.status == "incomplete" for step in steps)
            if parent and (half_pruned or self._retention.expired(steps)):
                owner.prove_newest(parent)
            if any(step.number == owner.proven and step.status == "committed" for step in steps):
                self._warn_of_doubts(owner, steps)
                self._remove_expired(owner, steps, parent)
            for step in steps:
                if step.number in owner.steps and self._has_leftovers(owner, step):
                    self._clear(owner, step, owner.proven, parent)
        except CheckpointError as error:
            self._unfinished = True
            self._report(None, 0, 0.0, error)

    def _remove_expired(self, owner: Owner, steps: list[Step], parent: Operation | None) -> None:
        """A delete may find new marks on its step. The rules are then applied again, with those marks."""
        for _ in range(_MAX_ROUNDS):
            expired = self._expired(owner, steps)
            for step in expired:
                self._attempt(step, partial(self._remove, owner, step, parent))
            if not any(step.number in owner.steps for step in expired):
                return
            steps = sorted(owner.steps.values(), key=lambda step: step.number)

    def _has_leftovers(self, owner: Owner, step: Step) -> bool:
        if step.status == "committed":
            return step.number in owner.abandoned
        # The restored step is spared. Under the peer layer, a node may lack its commit and yet hold its data.
        return step.status == "incomplete" and step.removable and step.number != owner.proven

    def _expired(self, owner: Owner, steps: list[Step]) -> list[Step]:
        expired = self._retention.expired(_up_to(owner.proven, steps))
        return [step for step in expired if step.number != owner.proven]

    def _refresh(self, owner: Owner, parent: Operation | None) -> list[Step]:
        """Update `owner.steps` from a listing, and return them.

        A manifest is read only if its step is new, incomplete, unreadable or held, or is one of the
        `leaders`.
        """
        listed, steps = set(owner.root.folders(parent)[0]), owner.steps
        unsettled = {n for n, s in steps.items() if s.status in ("incomplete", "unreadable") and s.removable}
        # A held step is read again, since the hold may have been released.
        unsettled |= {n for n, s in steps.items() if s.marks.held}
        # A known step that is not listed is looked up by name, since the listing may lag.
        unread = listed ^ steps.keys() | unsettled
        while True:
            for number, step in owner.root.examine(unread, owner.index.cancelled, parent).items():
                owner.read.add(number)
                if step is None:
                    steps.pop(number, None)
                    if number in listed and number < owner.proven:
                        remove_empty_folders(owner.root, number, parent)
                elif step.status != "unreadable" or number not in steps:
                    steps[number] = step
                elif steps[number].status == "committed":
                    steps[number] = replace(step, notes=steps[number].notes)
            found = sorted(steps.values(), key=lambda step: step.number)
            unread = leaders(self._retention, _up_to(owner.proven, found), _LEADERS) - owner.read
            if not unread or not self._expired(owner, found):
                return found

    def _remove(self, owner: Owner, step: Step, parent: Operation | None) -> int | None:
        # The step is forgotten first. If the delete fails, the next prune lists it as new and reads it again.
        del owner.steps[step.number]
        owner.abandoned.add(step.number)
        size = remove_step(owner.root, step.number, step, owner.fence, parent)
        if size is None:
            if step.is_same_save(now := owner.root.step(step.number, parent)):
                assert now is not None
                owner.steps[step.number] = now
            else:
                # The folder no longer holds that commit, but an interrupted prune may have left its data.
                self._clear(owner, Step(step.number, "incomplete"), -1, parent)
        owner.abandoned.discard(step.number)
        return size

    def _clear(self, owner: Owner, step: Step, reached: float, parent: Operation | None) -> None:
        """Delete a step's uncommitted saves, except one that may be an `sk.save` still in progress.

        A save has ended if its step is `abandoned`, or if it is older than `stale_after`. A save that last
        wrote before this Checkpointer was made, at a step that the job has `reached`, has probably ended. It
        is deleted only if the root had no index to record it, or if the disk may be full.
        """
        unindexed = not owner.root.shared or owner.fence.epoch == 1
        before = time.time() - owner.root.options.get("stale_after", STALE_AFTER)
        if step.number in owner.abandoned:
            before = math.inf
        elif step.number <= reached and (unindexed or owner.has_failed):
            before = max(before, self._since)

        def clear() -> int | None:
            cleared = clear_unfinished(owner.root, step, before, owner.fence, parent)
            if step.status != "incomplete":
                owner.abandoned.discard(step.number)
            elif cleared:
                owner.steps.pop(step.number, None)
            return step.bytes if cleared and step.status == "incomplete" else None

        self._attempt(step, clear)

    def _attempt(self, step: Step, delete: Callable[[], int | None]) -> None:
        """Call `delete`, which returns the step's size if the step is gone, and report the outcome."""
        start = time.perf_counter()
        try:
            size = delete()
        except RootTakenOverError:
            raise
        except CheckpointError as error:
            self._unfinished = True
            self._report(step.number, 0, time.perf_counter() - start, error)
        else:
            if size is not None:
                self._report(step.number, size, time.perf_counter() - start, None)

    def _warn_of_doubts(self, owner: Owner, steps: list[Step]) -> None:
        """Say once why a step stays that the rules alone would not keep."""
        if not has_rule(self._retention):
            return
        root = owner.root
        for step in steps:
            if step.status in ("damaged", "unreadable") and self._is_new(step.number):
                logger.warning(
                    "Step %d is kept, since it may be pinned or among the best: %s To remove it, run: "
                    "shardkeep prune %s --delete %d --yes",
                    *(step.number, step.problem, root.uri, step.number),
                )
        if (kept := unranked(self._retention, steps)) and self._is_new("metric"):
            metric, names = self._retention.metric, {name for step in kept for name in step.notes.metrics}
            logger.warning(
                "Step %d in %s has no metric %r, only %s. %sThe steps that may be the best are kept.",
                *(kept[0].number, root.uri, metric, ", ".join(sorted(names)), nearest(metric, names)),
            )

    def _is_new(self, doubt: object) -> bool:
        new = doubt not in self._warned
        self._warned.add(doubt)
        return new


def _up_to(proven: int, steps: list[Step]) -> list[Step]:
    """Return the steps with the live ones above `proven` set aside, so that retention ignores those.

    Such a step may be damaged, may be about to be superseded, or may come from a plain `sk.save`.
    """
    timeline = Timeline.of(steps)
    return [
        step.set_aside() if step.number > proven and not timeline.supersedes(step) else step for step in steps
    ]
