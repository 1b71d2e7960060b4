"""The progress bar."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from shardkeep.operations.progress import Progress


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
