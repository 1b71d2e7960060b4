"""The exit codes. docs/command.md lists them."""

from enum import IntEnum

from shardkeep import errors


class Exit(IntEnum):
    OK = 0
    FOUND = 1
    USAGE = 2
    NOT_FOUND = 3
    CORRUPT = 4
    EXISTS = 5
    BACKEND = 6
    UNEXPECTED = 7
    INTERRUPTED = 130
    BROKEN_PIPE = 141


_BY_ERROR = {
    errors.CheckpointNotFoundError: Exit.NOT_FOUND,
    errors.CorruptCheckpointError: Exit.CORRUPT,
    errors.CheckpointExistsError: Exit.EXISTS,
    errors.BackendError: Exit.BACKEND,
}


def exit_for(error: BaseException) -> Exit:
    if found := next((code for kind, code in _BY_ERROR.items() if isinstance(error, kind)), None):
        return found
    # An operation wraps what it did not expect in a plain CheckpointError.
    foreign = error.__cause__ is not None and not isinstance(error.__cause__, errors.CheckpointError)
    return Exit.USAGE if isinstance(error, errors.CheckpointError) and not foreign else Exit.UNEXPECTED
