"""A save from start to end: `plan_save` decides what each rank writes, and `write_save` commits it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from shardkeep.coordinator.attempts import Attempt, attempt_of, counted
from shardkeep.coordinator.group import Coordinator, coordinator_of
from shardkeep.engine.device_waits import await_devices
from shardkeep.engine.job import Job
from shardkeep.engine.relayout import rearranged
from shardkeep.errors import CheckpointError, bullets
from shardkeep.interfaces.format import OwnState, SupportsSavePart, WriteItem
from shardkeep.operations.base import base_location, opened_base
from shardkeep.operations.commit import Commit, commit_part
from shardkeep.operations.early_ticket import EarlyTicket
from shardkeep.operations.fence import Fence
from shardkeep.operations.layout import plan_export
from shardkeep.operations.session import Session
from shardkeep.planner import parts
from shardkeep.planner.casting import warn_of_idle_patterns
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.keys import dotted
from shardkeep.planner.relayout import tensors_of
from shardkeep.planner.transforms import Transforms, Views, parse_transforms
from shardkeep.pretrained.precision import declared_float32
from shardkeep.registry.target import resolve
from shardkeep.registry.uri import UriLike
from shardkeep.reports import SaveReport, Stopwatch
from shardkeep.state.capture import Capture
from shardkeep.state.frozen import replace_frozen
from shardkeep.state.stepped import stepped_tensors
from shardkeep.state.write_items import items_of, items_of_part
from shardkeep.system.gc_pause import gc_paused
from shardkeep.system.interrupts import interrupts_deferred
from shardkeep.tensors.fingerprint import fingerprints_of


@dataclass(frozen=True)
class PlannedSave:
    """A save whose plan the ranks have agreed on. Only writing `job` and committing it remain."""

    job: Job
    cast: tuple[str, ...] = ()
    """The keys that the `dtype` option converts."""
    part: tuple[str, bytes] | None = None
    """With `collective=False`: the id of the save, and the summary of this rank's catalog."""
    fence: Fence | None = None
    """Set for a step of a `Checkpointer`, on the ranks that commit it."""
    views: Views | None = None
    """What is written in place of the job's tensors, if they are rearranged."""
    base: str | None = None
    """For an incremental save, the location of the earlier checkpoint in the same store, or `NO_BASE`."""
    commit: Commit | None = None
    """The commit of `job`, if planning has got its ticket too."""
    stepped: Mapping[int, Tensor] = field(default_factory=dict)
    """For overlapped staging, the result of `stepped_tensors`."""


@interrupts_deferred()
@gc_paused()
def save(
    uri: UriLike,
    state: object,
    *,
    group: ProcessGroup | None,
    overwrite: bool,
    collective: bool,
    transforms: Transforms = (),
    base: UriLike | None = None,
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
        planned = plan_save(session, coordinator, state, overwrite, attempt, transforms, base, blocking=True)
        clock.lap("plan")
        return counted(attempt, lambda: write_save(session, planned, clock))


def plan_save(
    session: Session,
    coordinator: Coordinator,
    state: object,
    overwrite: bool,
    attempt: Attempt | None,
    transforms: Transforms = (),
    base: UriLike | None = None,
    *,
    blocking: bool = False,
) -> PlannedSave:
    """Capture the state, and decide what this rank writes. Only this step looks at the state's objects.

    With an `attempt`, the rank plans alone. The store is used only for a `blocking` save, whose job is
    written next, and as it is.
    """
    options, rank = session.options, coordinator.rank
    overlaps = options["staging"] == "overlapped" and not blocking
    capture = Capture(
        state,
        coordinator.group_ranks,
        partial(await_devices, session.operation, all_streams=not overlaps),
        allow_pickle=options["allow_pickle"],
        options=options,
        declared=declared_float32,
        per_rank=session.format.per_rank or coordinator.size > 1,
    )
    location = None if base is None else base_location(session, base)
    replace_frozen(capture.tree, session.operation, coordinator.group_ranks)
    fingerprints = fingerprints_of(lambda: capture.leaves) if options["compare_copies"] else None
    described = cache(lambda: session.format.describe(state))

    def job_of(catalog: Catalog, items: list[WriteItem], own: list[OwnState]) -> Job:
        slab = session.workers.slab
        job = Job.of_leaves(rank, coordinator.size, catalog, items, own, capture.leaves, overwrite, slab)
        job.attachments = {**described()}
        return job

    def expected_job(catalog: Catalog) -> Job:
        require_storable(session, catalog)
        return job_of(catalog, *items_of(capture, catalog, rank))

    part = None
    if attempt is None:
        # Layers, a base and an export each have a collective step between the plan and the ticket.
        is_plain = not (session.target.layers or transforms or session.format.pretrained) and base is None
        with EarlyTicket(session, expected_job) as early:
            piggyback = early if blocking and is_plain else None
            catalog = coordinator.plan(
                session.operation, lambda: capture.catalog, "save", fingerprints, capture.steps, piggyback
            )
            if rank == 0 and options["keep_dtype"]:
                warn_of_idle_patterns(
                    [*catalog.entries, *(x.entry for x in capture.leaves.values())], options
                )
        if commit := early.commit:
            return PlannedSave(commit.job, tuple(map(dotted, capture.cast)), commit=commit)
        require_storable(session, catalog)
        items, own = items_of(capture, catalog, rank)
    else:
        _require_parts(session)
        while capture.steps:
            capture.steps.popleft()()
        catalog = parts.plan_alone(capture.catalog)
        summary = parts.summarize(catalog, coordinator.size, fingerprints)
        items, own = items_of_part(capture, catalog, rank)
        part = attempt.identify(session.label, options["save_id"]), summary
    views, attachments = plan_export(session, catalog, capture.modules, parse_transforms(transforms))
    job = job_of(catalog, items if views is None else _needed(items, catalog, views), own)
    job.attachments = {**job.attachments, **attachments}
    stepped = stepped_tensors(capture.tree) if overlaps else {}
    return PlannedSave(
        job, tuple(map(dotted, capture.cast)), part, views=views, base=location, stepped=stepped
    )


def write_save(session: Session, planned: PlannedSave, clock: Stopwatch) -> SaveReport:
    """Write and commit a planned save. A background save calls this from its thread or process."""
    committed = True
    with opened_base(session, planned.base) as base:
        job = planned.job if base is None else replace(planned.job, base=base)
        if planned.part is None:
            job = job if planned.views is None else rearranged(job, planned.views)
            (planned.commit or Commit(session, job, planned.fence)).run(clock)
        else:
            committed = commit_part(session, job, *planned.part)
            clock.lap("write")
    return SaveReport(
        uri=session.uri,
        format=session.format_name,
        bytes=session.meter.bytes_written,
        seconds=clock.seconds(),
        cast=planned.cast,
        committed=committed,
        reused=session.meter.bytes_reused,
    )


def require_storable(session: Session, catalog: Catalog) -> None:
    """Refuse per-rank state if the format cannot store it."""
    if not session.format.per_rank and (own := [dotted(e.path) for e in catalog.entries if e.kind == "own"]):
        raise CheckpointError(
            f"The {session.format_name} format has no place for state that differs between ranks. "
            f"Leave these out, or use the native format:{bullets(own)}"
        )


def _needed(items: list[WriteItem], catalog: Catalog, views: Views) -> list[WriteItem]:
    """Leave out the tensors that no view uses, so that a snapshot does not copy them."""
    tensors = tensors_of(catalog)
    used = {tensors[key].alias or tensors[key].path for view in views.values() for key in view.sources}
    unused = {entry.path for entry in tensors.values()} - used
    return [item for item in items if item.entry.path not in unused]


def _require_parts(session: Session) -> None:
    if not isinstance(session.format, SupportsSavePart) or session.target.layers:
        raise CheckpointError(
            f"{session.label} needs collectives. Leave collective=False out, or use the native format."
        )
