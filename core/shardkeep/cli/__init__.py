"""The `shardkeep` command. Only the subcommands that read tensors import torch.

`commands` declares the subcommands and their arguments, and most have a module that does their work.
`settings` parses `--option`, `output` prints results, and `exits` has the exit codes.
"""

import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import typer

from shardkeep.cli.commands import app
from shardkeep.cli.exits import Exit, exit_for
from shardkeep.cli.output import complain
from shardkeep.errors import CheckpointError
from shardkeep.system.working_directory import working_directory


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    # Accept --traceback anywhere, since users tend to append it to a command that has just failed.
    traceback = "--traceback" in arguments
    arguments = [argument for argument in arguments if argument != "--traceback"]
    try:
        with _one_line_warnings():
            if working_directory() is None:
                _import_torch_from_the_root()
            code = typer.main.get_command(app).main(arguments, "shardkeep", standalone_mode=False)
        return int(code or 0)
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except Exception as error:
        # A usage error. Its class is Click's or Typer's own, depending on Typer's version.
        if hasattr(error, "format_message"):
            command = getattr(getattr(error, "ctx", None), "command_path", "shardkeep")
            message = error.format_message()
            complain("error", f"{message}{'' if message.endswith(('.', '?')) else '.'} See {command} --help.")
            return Exit.USAGE
        if traceback:
            raise
        if isinstance(error, CheckpointError):
            complain("error", _with_flag_names(str(error)))
        else:
            complain("error", f"{type(error).__name__}: {error}. For more, add --traceback.")
        return exit_for(error)
    finally:
        _flush()


def _import_torch_from_the_root() -> None:
    """Import torch with "/" as the working directory, and then return to the deleted directory.

    In builds with MKL, importing torch in a deleted working directory kills the process.
    """
    deleted = os.open(".", os.O_RDONLY)
    try:
        os.chdir("/")
        # Drop relative `sys.path` entries, which would now resolve under "/".
        sys.path[:] = filter(os.path.isabs, sys.path)
        importlib.import_module("torch")
    finally:
        # Go back, so that the user's relative paths fail and do not resolve under "/".
        os.fchdir(deleted)
        os.close(deleted)


def _with_flag_names(message: str) -> str:
    """Replace the Python keyword arguments that an error message suggests with their command-line flags."""
    for keyword, flag in [
        ("overwrite=True", "--overwrite"),
        ("keep_best and metric", "--keep-best and --metric"),
        ('keep_best=2, metric="loss"', "--keep-best 2 --metric loss"),
        ('options={"allow_pickle": True}', "--option allow_pickle=true"),
        ('options["storage_options"]', "--option storage_options.NAME=VALUE"),
    ]:
        message = message.replace(keyword, flag)
    return message


def _flush() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        # Otherwise Python tries again as it exits, and prints a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _OneLineHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain("warning", record.getMessage())


@contextmanager
def _one_line_warnings() -> Iterator[None]:
    """Print warnings and log records through `complain`, which escapes any checkpoint text in them."""
    handler = _OneLineHandler(logging.WARNING)
    logging.getLogger().addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain("warning", str(message))
            yield
    finally:
        logging.getLogger().removeHandler(handler)
