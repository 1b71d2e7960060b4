"""`shardkeep verify`: checks a checkpoint, and formats the findings."""

from collections.abc import Sequence
from functools import partial

from shardkeep.checkpointer.naming import with_steps
from shardkeep.cli.exits import Exit
from shardkeep.cli.output import Result, counted, keyed, progress_bar, table
from shardkeep.cli.settings import options_from
from shardkeep.errors import CorruptCheckpointError
from shardkeep.operations.audit import Audit, audit


def run(uri: str, assignments: Sequence[str] | None, finite: bool) -> Result:
    try:
        with progress_bar("Verifying") as progress:
            options = options_from(assignments)
            found = with_steps(
                partial(audit, options=options, finite=finite, progress=progress), [(uri, options)]
            )
    except CorruptCheckpointError as error:
        found = Audit(uri, None, [str(error)], None)
    lines = list(found.damage)
    if found.non_finite:
        rows = [[keyed(t.key, t.rank), f"{t.nan:,}", f"{t.inf:,}"] for t in found.non_finite]
        lines += table([["KEY", "NAN", "INF"], *rows], right=[1, 2])
    if found.damage:
        code, verdict = Exit.CORRUPT, f"is damaged: {counted(len(found.damage), 'finding')}"
    elif found.non_finite:
        code, verdict = Exit.FOUND, f"has NaN or Inf in {counted(len(found.non_finite), 'tensor')}"
    else:
        code, verdict = Exit.OK, "shows no damage" + (", and no NaN or Inf" if finite else "")
    return Result({"ok": code == Exit.OK, **vars(found)}, [*lines, f"{found.uri} {verdict}."], code)
