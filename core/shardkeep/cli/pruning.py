"""`shardkeep prune`."""

import time
from collections.abc import Collection, Sequence
from typing import Any

from shardkeep.checkpointer.history import Step, Timeline
from shardkeep.checkpointer.listing import list_steps
from shardkeep.checkpointer.pruning import STALE_AFTER
from shardkeep.checkpointer.retention import Retention, unranked
from shardkeep.checkpointer.root import Root
from shardkeep.checkpointer.step_removal import clear_unfinished, remove_step
from shardkeep.cli.exits import Exit
from shardkeep.cli.listing import problems_of, row_of
from shardkeep.cli.output import Result, complain, counted, moment, progress_bar, size, table
from shardkeep.cli.settings import options_from
from shardkeep.errors import CheckpointError, CheckpointNotFoundError, nearest
from shardkeep.registry.target import resolve


def run(
    uri: str,
    assignments: Sequence[str] | None,
    retention: Retention,
    confirmed: bool,
    delete: Collection[int] = (),
) -> Result:
    """Apply `retention` to the root, and also delete the steps in `delete`. A dry run unless `confirmed`."""
    options = options_from(assignments)
    resolve(uri, options, writing=True)  # A read-only store is refused here.
    root = Root(uri, options)
    if not root.manageable:
        raise CheckpointError(
            f"The {root.format} format cannot tell its objects from others, to delete them."
        )
    steps = list_steps(root).steps
    if not steps:
        raise CheckpointNotFoundError(
            f"There are no steps in {root.place}. Give the folder that holds step-N."
        )
    _require_known(retention, steps, delete)
    # Only an incomplete save older than stale_after is deleted, since a newer one may be in progress.
    before = time.time() - root.options.get("stale_after", STALE_AFTER)
    # Steps that are deleted by number are set aside, so that keep_last and keep_best do not count them.
    rest = [s.set_aside() if s.number in delete else s for s in steps]
    rest = _set_aside_broken_newest(root, retention, rest)
    stale = [s for s in rest if s.status == "incomplete" and s.removable and s.modified < before]
    doomed = [
        *retention.expired(rest),
        *(step for step in stale if step.number not in {*retention.pinned, *delete}),
        *(step for step in steps if step.number in delete),
    ]
    actions = {step.number: "would_delete" for step in doomed}
    if confirmed:
        with progress_bar("Pruning") as progress:
            progress.expect(len(doomed))
            for step in doomed:
                actions[step.number] = _delete(root, step, before, by_name=step.number in delete)
                progress.advance(1)
    timeline = Timeline.of(steps)
    rows: list[dict[str, Any]] = [
        row_of(s, timeline, root.uri_of(s.number)) | {"action": actions.get(s.number, "keep")} for s in steps
    ]
    gone = [row for row in rows if row["action"] in ("would_delete", "deleted")]
    freed = sum(row["bytes"] for row in gone)
    amount = f"{counted(len(gone), 'step')} of {len(rows):,} ({size(freed)})"
    summary = f"Deleted {amount}." if confirmed else f"A dry run: --yes would delete {amount}."
    lines = table([["STEP", "ACTION", "STATUS", "SIZE", "TIME"], *map(_cells, rows)], right=[0, 3])
    if doubts := problems_of(step for step in steps if step.number not in delete):
        lines += [*doubts, "Such a step may be pinned or among the best, so only --delete STEP removes it."]
    if kept := unranked(retention, steps):
        numbers = ", ".join(str(step.number) for step in kept[:20])
        lines.append(f"These steps are kept, as they may spell {retention.metric!r} otherwise: {numbers}.")
    if foreign := sorted({step.format for step in steps if step.format and not step.removable}):
        lines.append(f"Steps of the format {', '.join(foreign)} are never deleted.")
    data = {"uri": root.uri, "dry_run": not confirmed, "bytes": freed, "steps": rows}
    return Result(data, [*lines, summary], Exit.BACKEND if "failed" in actions.values() else Exit.OK)


def _set_aside_broken_newest(root: Root, retention: Retention, steps: list[Step]) -> list[Step]:
    """Set aside the newest steps that lack objects, so that the last complete step does not expire."""
    for step in reversed(Timeline.of(steps).live(steps) if retention.expired(steps) else []):
        if step.status == "committed":
            if step.format != root.format or not root.shared or root.is_whole(step, None):
                break
            steps = [other.set_aside() if other is step else other for other in steps]
    return steps


def _require_known(retention: Retention, steps: Sequence[Step], delete: Collection[int]) -> None:
    """Refuse an unknown metric or step number, since a typo would delete steps that were meant to stay."""
    metrics = {name for step in steps for name in step.notes.metrics}
    if retention.metric is not None and retention.metric not in metrics:
        raise CheckpointError(
            f"No step has the metric {retention.metric!r}. {nearest(retention.metric, metrics)}"
            f"They have: {', '.join(sorted(metrics)) or 'none'}."
        )
    if absent := sorted(set(retention.pinned) - {step.number for step in steps}):
        raise CheckpointError(f"There is no step {absent[0]} to keep. See shardkeep ls.")
    if both := sorted(set(retention.pinned).intersection(delete)):
        raise CheckpointError(f"Step {both[0]} is given to both --pinned and --delete.")
    if absent := sorted(set(delete) - {step.number for step in steps if step.removable}):
        raise CheckpointError(f"There is no step {absent[0]} that Shardkeep wrote. See shardkeep ls.")


def _delete(root: Root, step: Step, before: float, *, by_name: bool) -> str:
    try:
        if by_name:
            remove_step(root, step.number)
        elif step.status == "incomplete":
            return "deleted" if clear_unfinished(root, step, before) else "keep"
        elif remove_step(root, step.number, step, before=before) is None:
            return "keep"
    except CheckpointError as error:
        complain("error", str(error))
        return "failed"
    return "deleted"


def _cells(row: dict[str, Any]) -> list[str]:
    return [
        str(row["step"]),
        row["action"].replace("_", " "),
        row["status"],
        size(row["bytes"]),
        moment(row["time"]),
    ]
