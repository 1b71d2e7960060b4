"""The part of a background save that pauses training: planning it, and taking the snapshot."""

import copy
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from torch.distributed import ProcessGroup

from shardkeep.background.future import PendingSave, Watcher, keep_alive
from shardkeep.background.process import GRACE, ProcessExecutor, target_spec_of
from shardkeep.background.protocol import TargetSpec
from shardkeep.coordinator.attempts import attempt_of, counted
from shardkeep.coordinator.failure import public_kind
from shardkeep.coordinator.group import Coordinator, coordinator_of
from shardkeep.coordinator.operation import POLL, Operation
from shardkeep.coordinator.worker_group import store_host
from shardkeep.engine.job import Job
from shardkeep.engine.overlap import Overlap
from shardkeep.engine.staging import Stage, all_items
from shardkeep.errors import CheckpointError
from shardkeep.operations.save import PlannedSave, plan_save, require_storable, write_save
from shardkeep.operations.session import Session
from shardkeep.planner.keys import Path
from shardkeep.planner.transforms import Transforms
from shardkeep.registry.target import resolve
from shardkeep.registry.uri import UriLike
from shardkeep.reports import SaveReport, Stopwatch
from shardkeep.system import exit_hooks
from shardkeep.system.interrupts import interrupts_deferred

logger = logging.getLogger("shardkeep")


@dataclass(frozen=True)
class Destination:
    """A URI that a snapshot is saved to, with the options for it."""

    uri: UriLike
    options: Mapping[str, Any] | None
    overwrite: bool
    queue: str = ""
    """Saves in one queue commit in order. Queues don't wait for each other."""
    watcher: Watcher | None = None
    transforms: Transforms = ()
    base: UriLike | None = None


class _Output:
    """The save to one destination. Closing `stack` ends its operation, in the caller or in the background."""

    def __init__(self, destination: Destination, operation: Operation) -> None:
        self.destination = destination
        self.operation = operation
        self.finish_snapshot: Callable[[], None] = lambda: None
        self.stack = ExitStack()
        self.stack.enter_context(operation)

    def open(self) -> None:
        target = resolve(self.destination.uri, self.destination.options, writing=True)
        self.session = self.stack.enter_context(Session(target, self.operation))
        self.operation.action = f"save {self.session.label}"
        self.session.leave_a_core()

    @property
    def name(self) -> str:
        """The save's name in error messages. It is the same on every rank, and differs between saves."""
        number = getattr(self.operation, "number", None)
        return f"The background save {'' if number is None else f'#{number} '}to {self.session.label}"


class Saver:
    """Runs background saves. They share staging buffers, the `max_in_flight` limit and a worker process."""

    def __init__(self, usual_limit: int = 1) -> None:
        self._usual_limit = usual_limit
        self._lock = threading.RLock()
        self._stages: dict[Stage, list[PendingSave]] = {}
        """Each set of staging buffers, with the saves that read its latest snapshot."""
        self._saves: list[PendingSave] = []
        """The saves that are still running, and the failed ones whose error has not been raised yet."""
        self._last: dict[str, PendingSave] = {}
        self._process = ProcessExecutor()
        self._changed_too_soon: set[Path] = set()
        self._is_first_overlap = True
        exit_hooks.watch(self)

    @interrupts_deferred()
    def submit(
        self,
        state: object,
        destinations: Sequence[Destination],
        group: ProcessGroup | None,
        timeout: float,
        *,
        collective: bool = True,
        admit: Callable[[], None] | None = None,
    ) -> list[PendingSave]:
        """Collective: save one snapshot to each destination. The first one's options shape the snapshot.

        `admit` is called once there is room for the snapshot, and what it raises is raised on every rank.
        By default it raises the errors of earlier saves.
        """
        coordinator = coordinator_of(group)
        with self._lock:
            try:
                saves = self._submit(state, destinations, coordinator, timeout, collective, admit)
            except CheckpointError as error:
                # If another rank has raised the error of an earlier save, mark that error as collected here
                # too, so that it is not raised a second time.
                for save in self._saves:
                    save.collected |= coordinator.size > 1 and f"{save.name} failed" in str(error)
                raise
        if exit_hooks.has_begun():
            self.at_exit()
        return saves

    @property
    def staged(self) -> Future[None]:
        """Done when every snapshot is complete. Snapshots may end out of order."""
        unfinished = [save.staged for save in self._saves if not save.staged.done()]
        staged: Future[None] = Future()
        staged.set_running_or_notify_cancel()

        def check_next(_: object = None) -> None:
            unfinished.pop().add_done_callback(check_next) if unfinished else staged.set_result(None)

        check_next()
        return staged

    def drain(self) -> None:
        """Wait for every save and for its watcher's follow-up."""
        for save in list(self._saves):
            save.settle()

    def raise_uncollected(self, consequence: str = "") -> None:
        """Raise one error for all failed saves whose error has not been raised yet."""
        if failures := self._collect():
            lines = [f"{name} failed: {error}" for name, error in failures]
            first = failures[0][1]
            raise public_kind(first)("\n".join([*lines, consequence]).strip()) from first

    def close(self) -> None:
        """Wait for every save, then give back the buffers and the process. A later save gets new ones."""
        for save in list(self._saves):
            save.join()
        with self._lock:
            self.drain()
            self._process.stop()
            while self._stages:
                self._stages.popitem()[0].release()

    def at_exit(self) -> None:
        if unfinished := sum(not save.done() for save in self._saves):
            logger.info("Waiting for %d background save(s) before exiting.", unfinished)
        try:
            self.drain()
        except KeyboardInterrupt:
            # The save threads die with the process, so they first get a few seconds to delete their objects.
            for save in list(self._saves):
                save.give_up()
            for save in list(self._saves):
                save.settle(GRACE)
            raise
        self.close()
        for name, error in self._collect():
            logger.error("%s failed, and nobody collected the error: %s", name, error)

    def _collect(self) -> list[tuple[str, BaseException]]:
        failures = []
        for save in list(self._saves):
            if save.error and not save.collected:
                save.collected = True
                failures.append((save.name, save.error))
        return failures

    def _submit(
        self,
        state: object,
        destinations: Sequence[Destination],
        coordinator: Coordinator,
        timeout: float,
        collective: bool,
        admit: Callable[[], None] | None,
    ) -> list[PendingSave]:
        clock = Stopwatch()
        attempt = attempt_of(coordinator, collective, destinations[0].uri, timeout)
        with ExitStack() as unless_started:
            operations = coordinator.begin_several(len(destinations), "save", timeout, collective=collective)
            outputs = [_Output(d, operation) for d, operation in zip(destinations, operations, strict=True)]
            for output in reversed(outputs):
                unless_started.push(output.stack)
            for output in outputs:
                output.open()
            first = outputs[0]
            remote = first.session.options["executor"] == "process"
            target_specs = [target_spec_of(output.session) if remote else None for output in outputs]
            stage = self._free_stage(first, shared=remote)
            admit() if admit else self.raise_uncollected("This save was not started.")
            clock.lap("wait")

            given = first.destination
            planned = plan_save(
                first.session, coordinator, state, given.overwrite, attempt, given.transforms, given.base
            )
            clock.lap("plan")
            overlap = self._overlap_for(planned, first.session)
            unless_started.callback(overlap.end)
            job = stage.snapshot(planned.job, first.operation, overlap)
            plans = [
                replace(planned, job=self._job_for(output, job, state, output is first), stepped={})
                for output in outputs
            ]
            overlap.begin()
            clock.lap("stage")

            saves = self._stages[stage] = []
            size = sum(item.nbytes for item in all_items(job))
            for output in outputs:
                if watcher := output.destination.watcher:
                    watcher.staged(size, clock.seconds()["total"])
            host = store_host()
            for output, plan, target_spec in zip(outputs, plans, target_specs, strict=True):
                queue = output.destination.queue
                save = PendingSave(output.name, self._last.get(queue), output.destination.watcher, overlap)
                write = partial(
                    self._write, save, output, plan, copy.deepcopy(clock), stage, target_spec, coordinator
                )
                if output is first:
                    output.finish_snapshot = partial(overlap.finish, output.operation, stage.copy)
                    save.add_done_callback(lambda _: overlap.end())
                save.start(
                    partial(_holding, host, partial(counted, attempt, write)),
                    None if target_spec else output.operation,
                )
                self._last[queue] = save
                self._saves.append(save)
                saves.append(save)
            unless_started.pop_all()
        return list(saves)

    def _overlap_for(self, planned: PlannedSave, session: Session) -> Overlap:
        if session.options["staging"] == "overlapped":
            if self._is_first_overlap and not planned.stepped and session.operation.rank == 0:
                logger.warning(
                    "The whole snapshot is copied during the call, because the state has no trainable module "
                    "and no optimizer. For overlapped staging, pass those objects and not their state dicts."
                )
            self._is_first_overlap = False
        return Overlap(planned.stepped, self._changed_too_soon)

    def _free_stage(self, output: _Output, *, shared: bool) -> Stage:
        limit = output.session.options["max_in_flight"] or self._usual_limit
        while True:
            busy = {stage: left for stage, saves in self._stages.items() if (left := _unfinished(saves))}
            if len(busy) < limit:
                break
            wait([save for saves in busy.values() for save in saves], POLL, FIRST_COMPLETED)
            keep_alive(output.operation)
        self._saves = [s for s in self._saves if s.running_on() or (s.error and not s.collected)]
        free = [stage for stage in self._stages if stage not in busy]
        kept = [stage for stage in free if stage.shared == shared][: limit - len(busy)]
        for stage in free:
            if stage not in kept:
                del self._stages[stage]
                stage.release()
        stage = kept[0] if kept else Stage(shared=shared)
        self._stages[stage] = []
        return stage

    @staticmethod
    def _job_for(output: _Output, job: Job, state: object, described: bool) -> Job:
        if not described:
            require_storable(output.session, job.catalog)
        return replace(
            job,
            overwrite=output.destination.overwrite,
            slab=output.session.workers.slab,
            attachments=copy.deepcopy(
                job.attachments if described else output.session.format.describe(state)
            ),
        )

    def _write(
        self,
        save: PendingSave,
        output: _Output,
        planned: PlannedSave,
        clock: Stopwatch,
        stage: Stage,
        target_spec: TargetSpec | None,
        coordinator: Coordinator,
    ) -> SaveReport:
        """In the save's thread: wait for the previous save, then write here or in the worker process."""
        with ExitStack() as afterwards:
            with output.stack:
                output.finish_snapshot()
                save.overlap.require_whole(output.operation)
                save.await_turn(output.operation)
                output.operation.tick()
                if watcher := output.destination.watcher:
                    planned = watcher.before_write(planned, output.operation)
                if target_spec is None:
                    clock.lap("queue")
                    return write_save(output.session, planned, clock)
                worker_save = afterwards.enter_context(self._process.worker_save(coordinator, output.session))
                worker_save.prepare(target_spec, planned, clock, stage)
            return worker_save.run()


def _holding(host: object, work: Callable[[], SaveReport]) -> SaveReport:
    """Call `work` with a reference to `host`, the key-value store, so `destroy_process_group` spares it."""
    return work()


def _unfinished(saves: list[PendingSave]) -> list[PendingSave]:
    return [save for save in saves if not save.done()]


@cache
def default_saver() -> Saver:
    """The saver of `async_save`."""
    return Saver()


os.register_at_fork(after_in_child=default_saver.cache_clear)
