"""Converts one rank's exception into a message, from which the other ranks raise an equivalent error."""

from msgspec import Struct

from shardkeep import errors

_MAX_MESSAGE = 1 << 20
_KINDS = (
    errors.CheckpointChangedError,
    errors.RootTakenOverError,
    errors.CheckpointNotFoundError,
    errors.CheckpointExistsError,
    errors.CorruptCheckpointError,
    errors.StateMismatchError,
    errors.BackendError,
    errors.CoordinationError,
    errors.CheckpointError,
)


class Failure(Struct, frozen=True):
    """An error on `rank`. `kind` is the name of a public error class."""

    rank: int
    kind: str
    message: str
    signature: str = ""
    """The `Operation.action` of the failed operation."""
    missing: tuple[int, ...] = ()
    """The ranks that the failed rank was waiting for when it timed out."""
    collectives: int = 0
    """The failed rank's `Call.collectives`."""

    def error(self) -> errors.CheckpointError:
        kind = next((kind for kind in _KINDS if kind.__name__ == self.kind), errors.CheckpointError)
        return kind(f"[rank {self.rank}] {self.message}")


def public_kind(error: BaseException) -> type[errors.CheckpointError]:
    """Return the public error class under which `error` is reported."""
    fallback = errors.BackendError if isinstance(error, OSError) else errors.CheckpointError
    return next((kind for kind in _KINDS if isinstance(error, kind)), fallback)


def explain(error: BaseException, action: str) -> str:
    """Return a `CheckpointError`'s message. For another error, include its type and the failed `action`."""
    if isinstance(error, errors.CheckpointError):
        return str(error)
    notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
    return f"Could not {action}: {type(error).__name__}{f': {error}' if str(error) else ''}{notes}"


def failure_of(error: BaseException, rank: int, action: str) -> Failure:
    """Return `error` as a `Failure`, with its text truncated and made valid UTF-8."""

    def sendable(text: str) -> str:
        return text[:_MAX_MESSAGE].encode(errors="backslashreplace").decode()

    return Failure(rank, public_kind(error).__name__, sendable(explain(error, action)), sendable(action))
