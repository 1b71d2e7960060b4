"""The `Checkpointer`, which saves numbered steps in the background and resumes from the newest."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from shardkeep.checkpointer.discovery import Discovery, discover
from shardkeep.checkpointer.history import Notes, Step, Timeline, scores_of
from shardkeep.checkpointer.restore import Candidate, Search
from shardkeep.checkpointer.retention import Mode, Retention, require_count, step_number
from shardkeep.checkpointer.schedule import Schedule, Sigterm, Verdict, require_seconds
from shardkeep.checkpointer.tier import Tier, options_of
from shardkeep.checkpointer.tier_state import RunState, StepWatcher, TierState
from shardkeep.coordinator.group import Coordinator, coordinator_of
from shardkeep.coordinator.operation import Operation
from shardkeep.errors import CheckpointError, CheckpointExistsError
from shardkeep.interfaces.events import Event
from shardkeep.system.interrupts import interrupts_deferred

if TYPE_CHECKING:
    from concurrent.futures import Future

    from torch import nn
    from torch.distributed import ProcessGroup

    from shardkeep.background.future import PendingSave
    from shardkeep.background.saver import Saver
    from shardkeep.registry.uri import UriLike
    from shardkeep.reports import LoadReport
    from shardkeep.state.markers import Trainable

logger = logging.getLogger("shardkeep")


@dataclass
class _Request:
    """A call that was due to save. If the save fails, a call with the same step repeats this request."""

    tiers: list[TierState]
    pin: bool
    stopping: bool
    saves: list[PendingSave] = field(default_factory=list)
    """The background saves that the call started. Empty if the call raised."""

    @property
    def has_raised(self) -> bool:
        """Whether the program has been given an error for this save. All ranks get it in the same call."""
        return not self.saves or any(save.collected for save in self.saves)

    @property
    def has_committed(self) -> bool:
        return bool(self.saves) and all(save.done() and not save.error for save in self.saves)


def _newest_up_to(last: int, steps: Iterable[Step]) -> int | None:
    return max(
        (step.number for step in steps if step.number <= last and step.status == "committed"), default=None
    )


class Checkpointer:
    """Saves numbered steps under `root` in the background, prunes them, and resumes from the newest.

    Every rank of `group` makes one, and makes the same calls. The first save takes the root over: a job
    that saved there before then gets `RootTakenOverError`. Any number of jobs may restore from a root.
    `timeout` and `options` are those of `async_save` and `load`.

    When to save: `every_steps` or `every_seconds`, whichever comes first. With neither, at each call.

    What to keep: a step stays if it is among the `keep_last` newest, is a multiple of `keep_every`, is among
    the `keep_best` by `metric` (with `mode` "min" or "max"), or is `pinned`. With no `keep_` rule, all stay.

    `durable` is a second root, for some of the steps. With `save_on_sigterm`, SIGTERM to any rank makes all
    of them save one step, and sets `should_stop`. With `incremental`, tensors that have not changed are
    linked or copied from the step before, within the store. Each step is still a whole checkpoint.
    """

    def __init__(
        self,
        root: UriLike,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        metric: str | None = None,
        mode: Mode = "min",
        pinned: Iterable[int] = (),
        every_steps: int | None = None,
        every_seconds: float | None = None,
        durable: Tier | None = None,
        save_on_sigterm: bool = False,
        incremental: bool = False,
        group: ProcessGroup | None = None,
        timeout: float = 600,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        retention = Retention(
            keep_last=keep_last,
            keep_every=keep_every,
            keep_best=keep_best,
            metric=metric,
            mode=mode,
            pinned=pinned,
        )
        require_count("every_steps", every_steps)
        require_seconds(every_seconds)
        if not isinstance(durable, Tier | None):
            raise CheckpointError("durable must be a Tier, as in sk.Tier(uri, every_steps=1000).")
        if not isinstance(options, Mapping | None):
            raise CheckpointError(f"options must be a mapping, not {type(options).__name__}.")
        self._group, self._timeout = group, timeout
        self._rank = coordinator_of(group).rank
        given = dict(options or {})
        self._tiers = [TierState("main", root, given, timeout, retention, lambda: self._rank)]
        if durable:
            theirs = options_of(durable, given)
            self._tiers.append(
                TierState("durable", durable.root, theirs, timeout, durable, lambda: self._rank)
            )
            if self._tiers[0].root.place == self._tiers[1].root.place:
                raise CheckpointError(
                    f"The durable root must be another place than {self._tiers[0].root.uri}."
                )
        if incremental and (whole := [each.root for each in self._tiers if not each.root.can_reuse]):
            logger.warning(
                "Steps in %s are written in full, since their format cannot reuse objects.", whole[0].uri
            )
        self._incremental = incremental
        self._every_steps = every_steps
        self._every_call = every_steps is None and every_seconds is None
        self._durable_every = durable.every_steps if durable else None
        self._run: RunState | None = None
        """None until the roots have been listed, by `restore` or by the first `save`."""
        self._name = ""
        """A random name for this Checkpointer, the same on every rank. Its claims on the roots carry it."""
        self._requests: dict[int, _Request] = {}
        """The requests of the steps that have not committed yet, by step."""
        self._newest = -1
        """`save` refuses a step at or below this number."""
        self._resumed: Step | None = None
        self._previous: int | None = None
        """The step of the last call."""
        self._durable_is_outdated = False
        self._restored: Event | None = None
        self._should_stop = False
        self._closed = False
        self._sigterm = Sigterm() if save_on_sigterm else None
        self._schedule = Schedule(every_seconds, self._sigterm)

    @property
    def should_stop(self) -> bool:
        """True once `save` has saved a step because of a SIGTERM.

        It changes in the same call on every rank.
        """
        return self._should_stop

    @property
    def restored(self) -> Event | None:
        """The event of the last `restore`, whose `tier` and `uri` say where the step was. None if it found
        none.
        """
        return self._restored

    @property
    def staged(self) -> Future[None]:
        """Done once the state is free to change. Only overlapped staging lasts beyond the call of `save`."""
        return self._saver.staged

    @interrupts_deferred()
    def save(
        self,
        step: int,
        state: Mapping[Any, Any] | nn.Module | Trainable,
        metrics: Mapping[str, float] | None = None,
        *,
        force: bool = False,
        pin: bool = False,
    ) -> bool:
        """Start saving `state` as `step` if that is due, and return whether it is. Call this at every step.

        `force` saves now and to every root. `pin` does that too, and keeps the step for good. Rank 0's
        `metrics` are stored with the step. Raises `CheckpointExistsError` unless `step` is above the newest
        one, or at least the one that was restored. Raises the error of an earlier save instead of saving.
        After any error, a call with a step that was not saved saves it, to the roots that it was due in.
        """
        self._require_open()
        step = step_number(step)
        if self._run is None:
            self._go_on_from(self._count(), None)
        verdict = self._schedule.decide(step)
        if step <= self._newest:
            raise self._too_low(step, self._newest)
        previous, self._previous = step - 1 if self._previous is None else self._previous, step

        def passes(every: int | None) -> bool:
            return every is not None and step // every > previous // every

        stopping = verdict is Verdict.STOP
        everywhere = force or pin or stopping or passes(self._durable_every)
        due = everywhere or self._every_call or passes(self._every_steps) or verdict is Verdict.SAVE
        earlier = self._requests.get(step)
        retry = earlier if earlier and earlier.has_raised else None
        if not due and not retry:
            return False
        tiers = self._tiers if everywhere or self._durable_is_outdated else self._tiers[:1]
        request = _Request(tiers, pin, stopping)
        if retry:
            request = _Request(max(tiers, retry.tiers, key=len), pin or retry.pin, stopping or retry.stopping)
        self._should_stop |= stopping
        self._durable_is_outdated = False
        self._submit(step, state, metrics, request, retrying=retry is not None)
        self._schedule.restart_clock()
        if request.stopping:
            self.wait()
        return True

    def wait(self) -> None:
        """Wait until every save is committed and pruning is done. Raises the errors of those that failed."""
        if "_saver" in vars(self):
            self._saver.drain()
            self._saver.raise_uncollected()

    def restore(
        self,
        state: Mapping[Any, Any] | nn.Module | Trainable,
        step: int | None = None,
        *,
        rename: Mapping[str, str] | Callable[[str], str | None] | None = None,
        allow_missing: Iterable[str] = (),
        allow_unexpected: Iterable[str] = (),
    ) -> int | None:
        """Load `step`, or else the newest step that is whole, and return its number. Keywords are `load`'s.

        Returns None only when the storage answers and holds no checkpoint. Raises `BackendError` when it
        does not answer, and `CorruptCheckpointError` when no step can be loaded. No step is changed or
        deleted, but the next save that commits supersedes all that are later than the restored one.
        """
        from shardkeep.checkpointer.undo import prepare_undo
        from shardkeep.operations.load import load as load_checkpoint

        self._require_open()
        wanted = None if step is None else step_number(step)
        missing, unexpected = (
            p if isinstance(p, str) else list(p) for p in (allow_missing, allow_unexpected)
        )
        start = time.perf_counter()
        self._saver.drain()
        self._run = self._restored = None
        counts: list[Discovery] = []

        def count() -> Discovery:
            counts.append(self._count(wanted))
            return counts[-1]

        def load(candidate: Candidate) -> LoadReport:
            tier_state = self._tiers[candidate.tier]
            return load_checkpoint(
                tier_state.root.uri_to_load(candidate.step),
                state,
                group=self._group,
                collective=True,
                reader=None,
                rename=rename,
                allow_missing=missing,
                allow_unexpected=unexpected,
                timeout=self._timeout,
                options=tier_state.options,
            )

        def passed_over(candidate: Candidate, error: CheckpointError) -> None:
            self._tiers[candidate.tier].announce("failed", "restore", candidate.step.number, error=error)

        def begin() -> Operation:
            return self._coordinator.begin(f"restore from {self._tiers[0].root.label}", self._timeout)

        def undoer() -> Callable[[], None]:
            on_resize = self._tiers[0].root.options["on_resize"]
            with begin() as operation:
                undo = prepare_undo(operation, state, self._coordinator.group_ranks, missing, on_resize)
                operation.barrier()
            return undo

        search = Search(
            [tier_state.root for tier_state in self._tiers], count, load, undoer, passed_over, begin
        )
        try:
            found = search.run(wanted)
        except CheckpointError as error:
            self._tiers[0].announce("failed", "restore", None, error=error)
            raise
        self._go_on_from(counts[-1], found[0] if found else None)
        self._schedule.restart_clock()
        if found is None:
            return None
        candidate, report = found
        self._restored = self._tiers[candidate.tier].announce(
            "restored",
            "restore",
            candidate.step.number,
            bytes=report.bytes,
            seconds=time.perf_counter() - start,
        )
        return candidate.step.number

    def steps(self) -> list[int]:
        """The steps that are committed now, ascending, without those that a rollback has superseded.

        Any rank may ask alone, unless a root is on each node's own disk: then every rank calls this.
        """
        roots = [tier_state.root for tier_state in self._tiers]
        collective = not all(root.shared for root in roots)
        return discover(self._coordinator, roots, collective=collective, exact=True).numbers()

    def close(self) -> None:
        """Call `wait`, then release the staging memory, the worker process and the SIGTERM handler."""
        self._closed = True
        try:
            for tier_state in self._tiers:
                tier_state.await_takeover()
            if "_saver" in vars(self):
                self._saver.close()
                self._saver.raise_uncollected()
        finally:
            if self._sigterm:
                if self._sigterm.received and not self._should_stop:
                    logger.warning("SIGTERM came too late for a save, and the Checkpointer is now closed.")
                self._sigterm.close()
                self._sigterm = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is not None and self._sigterm:
            # The SIGTERM handler is restored first. close may wait for a rank that has died, and the launcher
            # must be able to terminate this process meanwhile.
            self._sigterm.close()
        try:
            self.close()
        except CheckpointError as failure:
            if error is None or isinstance(error, SystemExit):
                raise
            error.add_note(f"Also: {failure}")

    @cached_property
    def _saver(self) -> Saver:
        from shardkeep.background.saver import Saver

        # Each root may have a snapshot in flight, so that a durable upload does not delay the next fast step.
        return Saver(usual_limit=len(self._tiers))

    @property
    def _coordinator(self) -> Coordinator:
        coordinator = coordinator_of(self._group)
        # The process group may have been made after this object.
        self._rank = coordinator.rank
        return coordinator

    def _require_open(self) -> None:
        if self._closed:
            raise CheckpointError(f"The Checkpointer of {self._tiers[0].root.uri} is closed. Make a new one.")

    def _count(self, wanted: int | None = None) -> Discovery:
        coordinator = self._coordinator
        for tier_state in self._tiers:
            tier_state.await_takeover()
        discovery = discover(coordinator, [tier_state.root for tier_state in self._tiers], wanted=wanted)
        self._name = self._name or discovery.name
        if coordinator.size > 1:
            self._schedule.join(coordinator, self._name)
        return discovery

    def _go_on_from(self, discovery: Discovery, found: Candidate | None) -> None:
        restored = found.step if found else None
        timeline = discovery.timeline
        if restored:
            timeline = timeline.going_on_from(restored.number, discovery.everything)
        base = restored.number if restored else max(discovery.numbers(), default=-1)
        self._run, self._resumed = RunState(timeline, base), restored
        # The restored step may be saved again, as a loop that saves before it trains will do.
        self._newest = base - 1 if restored else base
        self._previous = restored.number if restored else None
        self._requests = {}
        for tier, (tier_state, view) in enumerate(zip(self._tiers, discovery.views, strict=True)):
            tier_state.start_run(self._run, view.steps, view.epoch, self._name)
            if found:
                tier_state.base = _newest_up_to(base, timeline.live(view.steps))
                # The main root is tried first, so a step from the durable root has failed in the main one.
                last_good = base - 1 if tier < found.tier else base
                passed_over = [step for step in view.steps if step.number > last_good]
                tier_state.owner.note_restore(base if tier == found.tier else -1, passed_over)
        # After a rollback, the next step also goes to the durable root and so records the rollback there.
        # Otherwise the loss of the main root would bring the superseded steps back.
        self._durable_is_outdated = any(
            timeline.supersedes(step)
            for view in discovery.views[1:]
            for step in Timeline.of(view.steps).live(view.steps)
        )

    def _notes(self, step: int, metrics: object, pin: bool) -> Notes:
        before = self._resumed.notes if self._resumed and self._resumed.number == step else Notes()
        return Notes(before.metrics | scores_of(metrics), pin or before.pinned, attempt=secrets.token_hex(8))

    def _submit(self, step: int, state: object, metrics: object, request: _Request, retrying: bool) -> None:
        from shardkeep.background.saver import Destination

        assert self._run is not None
        is_first = not self._run.has_saved
        notes = cache(lambda: self._notes(step, metrics, request.pin))

        def admit() -> None:
            """Checks that may differ between ranks.

            They run inside the collective, so an error reaches all.
            """
            # The save that answers a SIGTERM is made even if an earlier save has failed.
            if not request.stopping:
                self._saver.raise_uncollected(f"Step {step} was not saved.")
            newest = max((n for tier_state in self._tiers for n in list(tier_state.accepted)), default=-1)
            # A retry may repeat the newest step, which may have failed in one root and committed in the
            # other.
            if step < newest or (step == newest and not retrying):
                raise self._too_low(step, newest)
            notes()

        sweep = self._schedule.sweeper()
        destinations = [
            Destination(
                tier_state.root.uri_of(step),
                tier_state.options,
                # Whether to overwrite. For a retry in a shared root, rank 0 decides that later by reading the
                # step.
                step in tier_state.occupied or (retrying and not tier_state.root.shared),
                tier_state.tier,
                StepWatcher(tier_state, step, notes, sweep, self._incremental),
            )
            for tier_state in request.tiers
        ]
        # The request is recorded before submit can raise, so that the step can be retried. That must not
        # happen for a step that is already saved, or a repeated call would overwrite it.
        if retrying or (
            step not in self._requests and all(step not in tier_state.accepted for tier_state in self._tiers)
        ):
            self._requests[step] = request
        try:
            request.saves = self._saver.submit(state, destinations, self._group, self._timeout, admit=admit)
        except CheckpointError as error:
            for tier_state in request.tiers:
                tier_state.announce("failed", "save", step, error=error)
            raise
        self._requests = {n: r for n, r in self._requests.items() if not r.has_committed} | {step: request}
        if is_first:
            for tier_state in self._tiers[len(request.tiers) :]:
                tier_state.take_over_in_background()

    def _too_low(self, step: int, newest: int) -> CheckpointExistsError:
        root = self._tiers[0].root.uri
        if self._resumed and newest < self._resumed.number:
            return CheckpointExistsError(
                f"Cannot save step {step} in {root}: it is below step {self._resumed.number}, which was "
                "restored. Count on from the step that restore returns, or use another root."
            )
        return CheckpointExistsError(
            f"Cannot save step {step} in {root}: the newest step there is {newest}. To resume, call "
            "restore(state) first. To go back, call restore(state, step). For a new run, use another root."
        )
