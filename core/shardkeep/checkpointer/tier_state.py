"""The state of one of a `Checkpointer`'s roots, and the work before and after each save to it."""

from __future__ import annotations

import dataclasses
import logging
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec.structs import replace

from shardkeep.background.future import Watcher, keep_alive
from shardkeep.checkpointer.events import announce
from shardkeep.checkpointer.history import Notes, Step, Timeline
from shardkeep.checkpointer.ownership import Owner
from shardkeep.checkpointer.pruning import Pruner
from shardkeep.checkpointer.retention import Retention
from shardkeep.checkpointer.root import Root
from shardkeep.coordinator.operation import POLL, Operation
from shardkeep.errors import CheckpointError, CoordinationError, RootTakenOverError
from shardkeep.interfaces.events import Event, Kind
from shardkeep.operations.base import NO_BASE
from shardkeep.registry.uri import UriLike
from shardkeep.reports import SaveReport

if TYPE_CHECKING:
    from shardkeep.operations.save import PlannedSave

logger = logging.getLogger("shardkeep")

Action = Literal["save", "restore", "prune"]


class RunState:
    """The state that both roots share, from one restore until the next. `base` is the step before it."""

    def __init__(self, timeline: Timeline, base: int) -> None:
        self.name = secrets.token_hex(8)
        self.timeline = timeline
        self.has_saved = False
        self.main: Owner | None = None
        """The owner of the main root, which a takeover of the durable root consults."""
        self._base = base
        self._lock = threading.Lock()

    def supersede_predecessor(self, steps: list[Step]) -> None:
        """Record a rollback over the steps that the previous writer committed after this job's restore."""
        with self._lock:
            known = Timeline([*self.timeline.rollbacks, *Timeline.of(steps).rollbacks])
            theirs = [step for step in steps if step.run not in ("", self.name)]
            self.timeline = known.going_on_from(self._base, theirs)


class TierState:
    def __init__(
        self,
        tier: Literal["main", "durable"],
        uri: UriLike,
        options: Mapping[str, Any],
        timeout: float,
        retention: Retention,
        rank: Callable[[], int],
    ) -> None:
        self.tier = tier
        self.options = options
        self.root = Root(uri, options, timeout)
        if not self.root.manageable:
            raise CheckpointError(
                f"A Checkpointer cannot keep its steps in the {self.root.format} format, which has no place "
                "for their history: it does not define stored_objects(). Use the native format, and export "
                "a step with convert."
            )
        self.pruner = Pruner(retention, self._pruned)
        self.owner = Owner(self.root, 0, "", [])
        self.run = RunState(Timeline(), -1)
        self.occupied: set[int] = set()
        """The steps that were committed here before the restore. A save at such a number overwrites it."""
        self.accepted: list[int] = []
        """This run's latest steps here that are committed or on their way."""
        self.base: int | None = None
        """The step whose objects an incremental save may reuse."""
        self._rank = rank
        self._taking_over: threading.Thread | None = None

    @property
    def owns(self) -> bool:
        """Whether this rank takes the root over and prunes it."""
        return not self.root.shared or self._rank() == 0

    def start_run(self, run: RunState, steps: list[Step], epoch: int, writer: str) -> None:
        """Reset this root's state to what a restore, or the first save, has found in it."""
        self.run = run
        self.occupied = {step.number for step in steps if step.status != "incomplete"}
        self.accepted.clear()
        self.base = None
        # Only the incomplete steps are passed on, since a step that other nodes committed may not be here.
        self.owner = Owner(self.root, epoch, writer, [s for s in steps if s.status == "incomplete"])
        if self.tier == "main":
            run.main = self.owner

    def take_over(self, parent: Operation | None) -> None:
        if self.owner.holds_root:
            return
        # The durable root is claimed only while the job holds the main root, which is checked before and
        # after. Two jobs that start at once could otherwise get one root each.
        self.owner.take_over(parent, replacing=self._claim_main_root(parent))
        try:
            self._claim_main_root(parent)
        except CheckpointError:
            self.owner.holds_root = False
            raise
        self._supersede_predecessor()

    def make_room(self, saving: int, parent: Operation) -> None:
        if self.pruner.make_room(self.owner, saving, parent):
            # A save that the takeover cancelled may have committed since, before its data could be deleted.
            self._supersede_predecessor()

    def _supersede_predecessor(self) -> None:
        if self.root.shared:
            self.run.supersede_predecessor(list(self.owner.steps.values()))

    def _claim_main_root(self, parent: Operation | None) -> set[str]:
        """For the durable root: require that this job holds the main one. Return the writers before it."""
        if self.tier == "main" or not (main := self.run.main):
            return set()
        try:
            return main.require_first_claim(parent)
        except RootTakenOverError:
            raise
        except CheckpointError:
            # A main root that fails or hangs is not asked again, so that steps still reach the durable one.
            self.run.main = None
            return set()

    def take_over_in_background(self) -> None:
        """Take the root over now, in a thread, since the old job may run on until the first save here."""

        def work() -> None:
            try:
                self.take_over(None)
                self.pruner.clear_abandoned(self.owner)
            except CheckpointError as error:
                logger.warning("Could not take over %s. Its next save tries again: %s", self.root.uri, error)

        if self.owns:
            self._taking_over = threading.Thread(target=work, name="shardkeep-save")
            self._taking_over.start()

    def await_takeover(self, operation: Operation | None = None) -> None:
        while self._taking_over and self._taking_over.is_alive():
            self._taking_over.join(POLL)
            if operation:
                keep_alive(operation)

    def announce(self, kind: Kind, action: Action, step: int | None, **facts: Any) -> Event:
        uri = self.root.uri if step is None else self.root.uri_of(step)
        event = Event(
            kind=kind, action=action, step=step, uri=uri, tier=self.tier, rank=self._rank(), **facts
        )
        announce(event)
        return event

    def _pruned(self, step: int | None, size: int, seconds: float, error: CheckpointError | None) -> None:
        self.announce(
            "failed" if error else "pruned", "prune", step, bytes=size, seconds=seconds, error=error
        )


class StepWatcher(Watcher):
    """Takes the root over before one step's save, and prunes after it. `notes` gives its metrics and pin."""

    def __init__(
        self,
        tier_state: TierState,
        step: int,
        notes: Callable[[], Notes],
        sweep: Callable[[], None],
        incremental: bool,
    ) -> None:
        self._tier_state = tier_state
        self._step = step
        self._given_notes = notes
        self._notes = Notes()
        self._sweep = sweep
        self._incremental = incremental and tier_state.root.can_reuse

    def staged(self, size: int, seconds: float) -> None:
        self._tier_state.accepted.append(self._step)
        self._tier_state.run.has_saved = True
        self._tier_state.announce("staged", "save", self._step, bytes=size, seconds=seconds)

    def before_write(self, planned: PlannedSave, operation: Operation) -> PlannedSave:
        tier_state, owner = self._tier_state, self._tier_state.owner
        if self._incremental:
            # The base is chosen here, since the save before this one has only now ended.
            base = NO_BASE if tier_state.base is None else tier_state.root.location_of(tier_state.base)
            planned = dataclasses.replace(planned, base=base)
        if not tier_state.owns:
            return planned
        tier_state.await_takeover(operation)
        tier_state.take_over(operation)
        tier_state.make_room(self._step, operation)
        given = self._given_notes()
        repeated = owner.begin(self._step, given.attempt, operation)
        self._notes = replace(
            given,
            rollbacks=tier_state.run.timeline.rollbacks,
            step=self._step,
            run=tier_state.run.name,
            epoch=owner.fence.epoch,
            repeated=repeated,
        )
        overwrite = planned.job.overwrite or (repeated and self._may_replace(operation))
        job = dataclasses.replace(planned.job, notes=msgspec.to_builtins(self._notes), overwrite=overwrite)
        return dataclasses.replace(planned, job=job, fence=owner.fence)

    def committed(self, report: SaveReport) -> None:
        accepted = self._tier_state.accepted
        del accepted[: accepted.index(self._step)]
        self._tier_state.base = self._step
        facts = {"bytes": report.bytes, "reused": report.reused, "seconds": report.seconds["total"]}
        self._tier_state.announce("committed", "save", self._step, **facts)

    def failed(self, error: BaseException) -> None:
        self._tier_state.accepted.remove(self._step)
        # The base may be what made the save fail, so the next one goes without.
        self._tier_state.base = None
        self._tier_state.owner.note_failure(self._step)
        self._tier_state.announce("failed", "save", self._step, error=error)

    def follow_up(self) -> None:
        tier_state = self._tier_state
        if tier_state.owns:
            step = Step(
                self._step, "committed", tier_state.root.format, modified=time.time(), notes=self._notes
            )
            tier_state.owner.note_commit(step)
            tier_state.pruner.prune(tier_state.owner)
            tier_state.owner.remove_older_indexes()
        # The key-value store may have shut down by now, and then nothing is left to delete.
        with suppress(CoordinationError):
            self._sweep()

    def _may_replace(self, operation: Operation) -> bool:
        """Return whether the folder may be overwritten: not if `sk.save` has written it since the restore."""
        found = self._tier_state.root.examine(
            [self._step], self._tier_state.owner.index.cancelled, operation
        )[self._step]
        return found is None or found.status == "incomplete" or bool(found.run)
