"""A save: capture the state, agree on a plan, write, commit."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from shardkeep.coordinator.attempts import Attempt
from shardkeep.coordinator.group import Coordinator, coordinator_of
from shardkeep.coordinator.operation import Operation
from shardkeep.engine.gathering import Gatherer
from shardkeep.engine.job import Job
from shardkeep.errors import CheckpointError, bullets
from shardkeep.interfaces.format import Format, Writer
from shardkeep.operations.fence import Fence
from shardkeep.operations.session import Session
from shardkeep.planner import parts
from shardkeep.planner.catalog import Catalog, require_loadable
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path, dotted
from shardkeep.registry.target import resolve
from shardkeep.registry.uri import UriLike
from shardkeep.reports import SaveReport, Stopwatch
from shardkeep.state.capture import Capture
from shardkeep.state.write_items import items_of, items_of_part
from shardkeep.system.gc_pause import gc_paused
from shardkeep.system.interrupts import interrupts_deferred
from shardkeep.tensors.fingerprint import fingerprint
from shardkeep.tensors.memory import synchronize

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

logger = logging.getLogger("shardkeep")

_IN_DOUBT = "The save may have been committed all the same, so what it wrote is kept."


@dataclass(frozen=True)
class Planned:
    """A save whose plan is agreed. All that is left is to write `job`."""

    job: Job
    cast: tuple[str, ...]
    part: tuple[str, bytes] | None = None
    """With `collective=False`: the id of the save, and this rank's summary."""
    fence: Fence | None = None
    """For a step of a `Checkpointer`, on the ranks that commit it."""


@interrupts_deferred()
@gc_paused()
def save(
    uri: UriLike,
    state: object,
    *,
    group: ProcessGroup | None,
    overwrite: bool,
    collective: bool,
    timeout: float,
    options: Mapping[str, Any] | None,
) -> SaveReport:
    clock = Stopwatch()
    coordinator = coordinator_of(group)
    attempt = attempt_of(coordinator, collective, uri, timeout)
    with (
        coordinator.begin("save", timeout, collective=collective) as operation,
        Session(resolve(uri, options, writing=True), operation) as session,
    ):
        operation.action = f"save {session.label}"
        format = session.format()
        planned = prepare(session, format, coordinator, state, overwrite, attempt)
        clock.lap("plan")
        return counted(attempt, lambda: finish(session, format, planned, clock))


def attempt_of(coordinator: Coordinator, collective: bool, uri: UriLike, timeout: float) -> Attempt | None:
    """For a save in which each of several ranks works alone. None for any other."""
    return Attempt(coordinator, uri, timeout) if not collective and coordinator.size > 1 else None


def counted(attempt: Attempt | None, work: Callable[[], SaveReport]) -> SaveReport:
    """Write with `work`, and tell the other ranks of an `attempt` how that ended."""
    if attempt is None:
        return work()
    try:
        report = work()
    except Exception:
        attempt.fail()
        raise
    attempt.finish(report.committed)
    return report


def prepare(
    session: Session,
    format: Format,
    coordinator: Coordinator,
    state: object,
    overwrite: bool,
    attempt: Attempt | None,
) -> Planned:
    """All of a save that looks at the state's objects. Nothing is asked of the store."""
    capture = capture_for(session, format, coordinator, state)
    part = None
    if attempt is None:
        job = plan(session.operation, session, format, coordinator, capture, overwrite)
    else:
        job, summary = plan_part(session, format, coordinator, capture, overwrite)
        part = attempt.identify(session.label, session.options["save_id"]), summary
    job.attachments = format.describe(state)
    return Planned(job, tuple(map(dotted, capture.cast)), part)


def finish(session: Session, format: Format, planned: Planned, clock: Stopwatch) -> SaveReport:
    """The rest of a save, from any thread."""
    committed = True
    if planned.part is None:
        write(session.operation, session, format, planned.job, clock, planned.fence)
    else:
        committed = write_part(session.operation, session, format, planned.job, *planned.part)
        clock.lap("write")
    return SaveReport(
        uri=session.store.uri,
        format=session.format_name,
        bytes=session.meter.bytes_written,
        seconds=clock.seconds(),
        cast=planned.cast,
        committed=committed,
    )


def capture_for(session: Session, format: Format, coordinator: Coordinator, state: object) -> Capture:
    return Capture(
        state,
        coordinator.group_ranks,
        allow_pickle=session.options["allow_pickle"],
        dtype=session.options["dtype"],
        per_rank=format.per_rank or coordinator.size > 1,
    )


def plan(
    operation: Operation,
    session: Session,
    format: Format,
    coordinator: Coordinator,
    capture: Capture,
    overwrite: bool,
) -> Job:
    """Collective: agree on who writes what. Nothing is asked of the store."""
    prints = _fingerprints(session, capture)
    catalog = coordinator.plan(operation, lambda: capture.catalog, "save", prints, capture.steps)
    require_storable(session, format, catalog)
    items, own = items_of(capture, catalog, coordinator.rank)
    _wait_for_devices(capture)
    source = Gatherer(catalog, capture.leaves, coordinator.rank, session.workers.slab)
    return Job(
        coordinator.rank, coordinator.size, catalog, items, own, overwrite, source, session.workers.slab
    )


def require_storable(session: Session, format: Format, catalog: Catalog) -> None:
    if not format.per_rank and (own := [dotted(e.path) for e in catalog.entries if e.kind == "own"]):
        raise CheckpointError(
            f"The {session.format_name} format has no place for state that differs between ranks. "
            f"Leave these out, or use the native format:{bullets(own)}"
        )


@interrupts_deferred()
def write(
    operation: Operation,
    session: Session,
    format: Format,
    job: Job,
    clock: Stopwatch,
    fence: Fence | None = None,
) -> None:
    """Collective: write the job's items and commit. After a failure, what this rank wrote is removed."""
    for own in job.own:
        require_loadable(own.catalog)
    writer = format.writer(job)
    begun = offered = False

    def issue_ticket(proposals: list[bytes]) -> bytes:
        nonlocal begun
        require_loadable(job.catalog)
        session.require_room(job.overwrite)
        writer.consider(proposals)
        begun = True
        return writer.prepare()

    def publish(receipts: list[bytes]) -> None:
        try:
            writer.commit(receipts)
        except Exception:
            if not writer.might_be_committed:
                operation.unseal()
            raise
        # A writer that takes over after this check finds the commit. One that came before may ignore it.
        session.meter.guard()

    def commit(receipts: list[bytes]) -> bytes:
        if job.confirm:
            operation.watch(job.confirm)
        operation.seal()
        operation.watch(lambda: publish(receipts))
        _tidy(session, writer.tidy)
        return b""

    if session.target.layer:
        operation.barrier()
    session.layer.before_write(job.overwrite)
    try:
        ticket = operation.agree(writer.propose(), lambda notes: operation.watch(lambda: issue_ticket(notes)))
        begun = True
        with ExitStack() as stack:
            if format.gathers and job.source.handler and operation.size > 1:
                job.peers = stack.enter_context(operation.serve(range(operation.size), job.source.handler))
            receipt = operation.watch(lambda: writer.write(ticket))
        session.layer.before_commit()
        clock.lap("write")
        with session.fenced(fence):
            offered = True
            operation.agree(receipt, commit)
            session.layer.after_commit()
        clock.lap("commit")
    except BaseException as error:
        first = operation.fail(error)
        # Without this rank's receipt nothing can commit, even if the other ranks are out of reach.
        if offered and not operation.abandon():
            if isinstance(first, CheckpointError):
                first.args = (f"{first}\n{_IN_DOUBT}",)
        elif begun:
            _discard(session, writer)
        raise


def plan_part(
    session: Session, format: Format, coordinator: Coordinator, capture: Capture, overwrite: bool
) -> tuple[Job, bytes]:
    """This rank's part of a save with `collective=False`, and the summary that joins it to the others."""
    if type(format).write_part is Format.write_part or session.target.layer:
        raise CheckpointError(
            f"{session.label} needs collectives. Leave collective=False out, or use the native format."
        )
    while capture.steps:
        capture.steps.popleft()()
    catalog = parts.plan_alone(capture.catalog)
    summary = parts.summarize(catalog, coordinator.size, _fingerprints(session, capture))
    items, own = items_of_part(capture, catalog, coordinator.rank)
    _wait_for_devices(capture)
    source = Gatherer(catalog, capture.leaves, coordinator.rank, session.workers.slab)
    return Job(
        coordinator.rank, coordinator.size, catalog, items, own, overwrite, source, session.workers.slab
    ), summary


def write_part(
    operation: Operation, session: Session, format: Format, job: Job, save_id: str, summary: bytes
) -> bool:
    """Returns whether this part completed the checkpoint."""
    for catalog in (job.catalog, *(own.catalog for own in job.own)):
        require_loadable(catalog)
    operation.watch(lambda: session.require_room(job.overwrite))
    if committed := operation.watch(lambda: format.write_part(job, save_id, summary)):
        _tidy(session)
    return committed


def _fingerprints(session: Session, capture: Capture) -> Callable[[Entry], bytes] | None:
    by_path: Callable[[Path], bytes] = cache(lambda path: fingerprint(capture.leaves[path].data))
    return (lambda entry: by_path(entry.path)) if session.options["compare_copies"] else None


def _wait_for_devices(capture: Capture) -> None:
    remote = (leaf.data for leaf in capture.leaves.values() if leaf.entry.device != "cpu")
    synchronize(shard.tensor for data in remote if not isinstance(data, bytes) for shard in data)


def _tidy(session: Session, *tasks: Callable[[], None]) -> None:
    try:
        for task in (session.remove_replaced, *tasks):
            session.workers.clean_up(task)
    except CheckpointError as error:
        logger.warning(
            "%s is saved, but what it replaces could not all be removed: %s", session.store.uri, error
        )


def _discard(session: Session, writer: Writer) -> None:
    try:
        session.workers.clean_up(writer.discard)
    except CheckpointError as error:
        logger.warning("Objects of the failed save to %s could not be removed: %s", session.store.uri, error)
