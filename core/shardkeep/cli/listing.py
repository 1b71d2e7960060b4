"""`shardkeep ls`."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from shardkeep.checkpointer.history import Step, Timeline
from shardkeep.checkpointer.listing import list_steps
from shardkeep.checkpointer.root import Root
from shardkeep.cli.output import Result, moment, size, table
from shardkeep.cli.settings import options_from
from shardkeep.coordinator.operation import Operation
from shardkeep.errors import CheckpointNotFoundError, CorruptCheckpointError
from shardkeep.interfaces.store import ObjectInfo, Store
from shardkeep.operations.fence import FOLDER
from shardkeep.operations.session import Session
from shardkeep.registry.target import resolve


def run(uri: str, assignments: Sequence[str] | None) -> Result:
    options = options_from(assignments)
    root = Root(uri, options)
    steps = list_steps(root).steps
    target = resolve(uri, options)
    with Operation(f"list {root.uri}", root.timeout) as operation, Session(target, operation) as session:
        top = operation.watch(lambda: [info.key for info in session.meter.list(recursive=False)])
        if itself := None if steps else operation.watch(partial(_itself, session)):
            rows, others = [row_of(itself, Timeline(), root.uri) | {"step": None}], []
        else:
            measured = session.workers.run([partial(_measured, session.meter, step) for step in steps])
            timeline = Timeline.of(steps)
            rows = [
                row_of(step, timeline, root.uri_of(step.number))
                | {"bytes": m.bytes, "time": m.modified or None}
                for step, m in zip(steps, measured, strict=True)
            ]
            others = sorted(set(top) - {FOLDER, *(f"step-{step.number}/" for step in steps)})
    if not rows and not others:
        raise CheckpointNotFoundError(f"Nothing is at {root.place}. Check the URI.")
    lines = table([["STEP", "STATUS", "FORMAT", "SIZE", "TIME", "NOTES"], *map(_cells, rows)], right=[0, 3])
    lines = lines if rows else [f"There are no steps in {root.place}."]
    lines += problems_of(steps)
    if others:
        lines.append(f"Also there: {', '.join(others[:20])}{', ...' if len(others) > 20 else ''}")
    return Result({"uri": root.uri, "steps": rows, "others": others}, lines)


def row_of(step: Step, timeline: Timeline, uri: str) -> dict[str, Any]:
    return {
        "step": step.number,
        "uri": uri,
        "status": step.status,
        "format": step.format or None,
        "bytes": step.bytes,
        "time": step.modified or None,
        "superseded": step.status != "incomplete" and timeline.supersedes(step),
        "pinned": step.notes.pinned,
        "held": step.marks.held,
        "metrics": step.notes.metrics,
    }


def problems_of(steps: Iterable[Step]) -> list[str]:
    return [f"Step {step.number} is {step.status}: {step.problem}" for step in steps if step.problem]


def _cells(row: dict[str, Any]) -> list[str]:
    notes = [flag for flag in ("superseded", "pinned", "held") if row[flag]]
    notes += [
        f"{name}={'nan' if value is None else f'{value:.6g}'}" for name, value in row["metrics"].items()
    ]
    number = "." if row["step"] is None else str(row["step"])
    return [
        number,
        row["status"],
        row["format"] or "",
        size(row["bytes"]),
        moment(row["time"]),
        " ".join(notes),
    ]


def _measured(store: Store, step: Step) -> Step:
    """Return the step with the size and time of its files, if its manifest did not give them."""
    if step.modified or step.status == "unreadable":
        return step
    return _with(step, store.list(f"step-{step.number}/"))


def _with(step: Step, listing: Iterable[ObjectInfo]) -> Step:
    objects = list(listing)
    modified = max((info.modified for info in objects), default=0.0)
    return replace(step, bytes=sum(info.size for info in objects), modified=modified)


def _itself(session: Session) -> Step | None:
    """Describe the URI as one step if it is itself a checkpoint. Otherwise return None."""
    try:
        session.layer.before_read(whole=False)
        found = session.detect()
        # Only the native format is opened to check for damage. Another format may be slow, or need torch.
        if found and found.default:
            session.open()
    except CheckpointNotFoundError:
        found = None
    except CorruptCheckpointError:
        return _with(Step(0, "damaged"), session.meter.list())
    if found is None:
        return None
    single = session.meter.stat("")
    return _with(Step(0, "committed", found.name), [single] if single else session.meter.list())
