"""One rank's failure, in a form that every rank can raise."""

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
    rank: int
    kind: str
    message: str
    signature: str = ""
    """What the rank was doing."""
    missing: tuple[int, ...] = ()
    """The ranks that it gave up waiting for."""
    collectives: int = 0
    """`Call.collectives` on that rank."""

    def error(self) -> errors.CheckpointError:
        kind = next((kind for kind in _KINDS if kind.__name__ == self.kind), errors.CheckpointError)
        return kind(f"[rank {self.rank}] {self.message}")


def public_kind(error: BaseException) -> type[errors.CheckpointError]:
    """The documented error type that stands for `error`."""
    fallback = errors.BackendError if isinstance(error, OSError) else errors.CheckpointError
    return next((kind for kind in _KINDS if isinstance(error, kind)), fallback)


def explain(error: BaseException, action: str) -> str:
    """The message of one of our errors, or a foreign one with its type and what it interrupted."""
    if isinstance(error, errors.CheckpointError):
        return str(error)
    notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
    return f"Could not {action}: {type(error).__name__}{f': {error}' if str(error) else ''}{notes}"


def failure_of(error: BaseException, rank: int, action: str) -> Failure:
    def sendable(text: str) -> str:
        return text[:_MAX_MESSAGE].encode(errors="backslashreplace").decode()

    return Failure(rank, public_kind(error).__name__, sendable(explain(error, action)), sendable(action))
