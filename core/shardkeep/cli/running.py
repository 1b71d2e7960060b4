"""The subcommands that work on a run beside its job: `annotate`, `hold`, `follow`, `copy` and `drop`."""

import json
import subprocess
from collections.abc import Sequence
from dataclasses import asdict

from shardkeep.checkpointer.run import Run
from shardkeep.cli.exits import Exit
from shardkeep.cli.output import Result, complain, counted, show, size
from shardkeep.cli.settings import for_each, options_from
from shardkeep.errors import CheckpointError
from shardkeep.reports import StepInfo

Assignments = Sequence[str] | None


def annotate(uri: str, options: Assignments, step: int, metrics: Sequence[str], pin: bool) -> Result:
    if not metrics and not pin:
        raise CheckpointError("Give --metric NAME=VALUE, or --pin.")
    info = Run(uri, options=options_from(options)).annotate(step, dict(map(_metric, metrics)), pin=pin)
    notes = [f"{name}={value}" for name, value in info.metrics.items()] + ["pinned"] * info.pinned
    return Result(info, [f"{info.uri}: {' '.join(notes)}"])


def hold(uri: str, options: Assignments, step: int, lease: float, command: Sequence[str]) -> int:
    with Run(uri, options=options_from(options)).hold(step, lease=lease) as held:
        return _call(command, held)


def follow(
    uri: str,
    options: Assignments,
    after: int | None,
    poll: float,
    idle: float | None,
    command: Sequence[str],
    as_json: bool,
) -> int:
    for step in Run(uri, options=options_from(options)).follow(
        after, poll=poll, idle=idle, hold=bool(command)
    ):
        line = json.dumps(asdict(step)) if as_json else step.uri
        if code := _call(command, step) if command else show(Result(None, [line]), False):
            return code
    return Exit.OK


def copy(sides: Sequence[tuple[str, Assignments]], shared: Assignments, mirror: bool) -> Result:
    (src, src_options), (dst, dst_options) = sides
    ours, theirs = for_each(shared, (src, src_options, False), (dst, dst_options, True))
    copied = Run(src, options=ours).copy_to(dst, mirror=mirror, options=theirs)
    return Result({"copied": copied}, [f"Copied {counted(len(copied), 'step')} to {dst}."])


def drop(uri: str, options: Assignments, step: int, keys: Sequence[str]) -> Result:
    freed = Run(uri, options=options_from(options)).drop(step, *keys)
    return Result(
        {"bytes": freed}, [f"Dropped {', '.join(keys)} from step {step}, which freed {size(freed)}."]
    )


def _metric(assignment: str) -> tuple[str, float]:
    name, _, value = assignment.rpartition("=")
    try:
        if name:
            return name, float(value)
    except ValueError:
        pass
    raise CheckpointError(f"--metric takes a name and a number, as in val_loss=2.1, not {assignment!r}.")


def _call(command: Sequence[str], step: StepInfo) -> int:
    """Run the command with `{uri}` and `{step}` filled in, and return its exit code as a shell would."""
    words = [word.replace("{uri}", step.uri).replace("{step}", str(step.step)) for word in command]
    try:
        code = subprocess.call(words)
    except OSError as error:
        raise CheckpointError(f"Cannot run {words[0]}: {error.strerror}.") from None
    if code:
        complain("error", f"{words[0]} failed on step {step.step}, with the exit code {code}.")
    return code if code >= 0 else 128 - code
