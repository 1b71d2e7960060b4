"""Formats and prints the command's output. Control characters are escaped, since keys are untrusted text."""

import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from datetime import UTC, datetime
from typing import Any

from shardkeep.cli.exits import Exit
from shardkeep.operations.progress import Progress


@dataclass(frozen=True)
class Result:
    data: object
    """What `--json` prints."""
    lines: Iterable[str]
    code: Exit = Exit.OK


def show(result: Result, as_json: bool) -> Exit:
    try:
        if as_json:
            print(json.dumps(_plain(result.data), indent=2, allow_nan=False))
        else:
            encoding = sys.stdout.encoding or "utf-8"
            for line in result.lines:
                print(printable(line).encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except BrokenPipeError:
        return Exit.BROKEN_PIPE
    return result.code


def complain(level: str, message: str) -> None:
    """Print an error or a warning to stderr as one line, joining any bulleted list in the message."""
    line = message.replace(":\n  - ", ": ").replace("\n  - ", " | ")
    print(f"shardkeep: {level}: {printable(line)}", file=sys.stderr)


@contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
    """Yield a `Progress`, shown as a bar on stderr if that is a terminal. The bar is erased at the end."""
    progress = Progress()
    if not sys.stderr.isatty():
        yield progress
        return
    from rich import progress as bars
    from rich.console import Console, RenderableType
    from rich.live import Live

    console = Console(stderr=True)
    columns = (
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
    )
    bar = bars.Progress(title, *columns, console=console)
    task = bar.add_task(title, total=None)

    def draw() -> RenderableType:
        bar.update(task, total=progress.total or None, completed=min(progress.done, progress.total))
        return bar.get_renderable()

    # Redirection is off, because Rich would interpret redirected text as markup and escape codes.
    with Live(
        console=console, get_renderable=draw, transient=True, redirect_stdout=False, redirect_stderr=False
    ):
        yield progress


def printable(text: str) -> str:
    """Return `text` with control characters, line breaks and direction marks replaced by escapes."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(rows: Iterable[Sequence[str]], right: Iterable[int] = ()) -> list[str]:
    """Return the rows as lines of aligned columns.

    The columns whose indexes are in `right` are right-aligned.
    """
    cells = [[printable(cell) for cell in row] for row in rows]
    # One very long cell must not push every other row's columns off the screen.
    widths = [
        max((len(c) for c in column if len(c) <= 100), default=0) for column in zip(*cells, strict=True)
    ]
    pads = [str.rjust if column in right else str.ljust for column in range(len(widths))]
    return [
        "  ".join(pad(cell, width) for cell, pad, width in zip(row, pads, widths, strict=True)).rstrip()
        for row in cells
    ]


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 5)
    return f"{count / 1024**power:.1f} {'KMGTP'[power - 1]}iB" if power else f"{count} B"


def moment(seconds: float) -> str:
    """Format a Unix time in the local time zone. The time 0 means unknown, and gives an empty string."""
    try:
        return f"{datetime.fromtimestamp(seconds, UTC).astimezone():%Y-%m-%d %H:%M:%S %Z}" if seconds else ""
    except (OverflowError, ValueError, OSError):
        return str(seconds)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def keyed(key: str, rank: int | None) -> str:
    return key if rank is None else f"{key} (rank {rank})"


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        # JSON has no NaN or infinity.
        return str(value)
    return value if isinstance(value, str | int | float | None) else str(value)
