"""Classifying failed requests, and turning them into error messages that contain no secrets."""

import re
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import Any

from shardkeep.backend import (
    BackendError,
    CheckpointError,
    ObjectExistsError,
    ObjectNotFoundError,
    ObjectNotStoredError,
    ObjectTooShortError,
)

_SECRET_NAME = re.compile(r"key|secret|token|pass|credential|auth|connection_string|cookie", re.IGNORECASE)
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|(?<=[^\s?])\?[^\s'\"]*=[^\s'\"]*")


class Cause(Enum):
    TRANSIENT = auto()
    """Throttling, a server error, a reset, a stall or a short read."""
    UNREACHABLE = auto()
    DENIED = auto()
    NO_CREDENTIALS = auto()
    """Fetching credentials failed in a way that may pass, as when a metadata service is busy."""
    CHECKSUM = auto()
    """The service refused a body's checksum: the body was damaged, or it is a kind that the service lacks."""
    NO_BUCKET = auto()
    NO_OBJECT = auto()
    NO_UPLOAD = auto()
    TAKEN = auto()
    TOO_SHORT = auto()
    UNSUPPORTED = auto()
    OTHER = auto()


class RequestFailure(Exception):
    """A failed request, whichever client made it."""

    def __init__(self, cause: Cause, detail: str, status: int = 0) -> None:
        super().__init__(detail)
        self.cause = cause
        self.detail = detail
        self.effort = ""
        self.advice = ""
        self.refused = 400 <= status < 500
        """Whether the service rejected every attempt (4xx), so that none has taken effect or ever will."""

    @classmethod
    def of(cls, cause: Cause, error: BaseException) -> "RequestFailure":
        return cls(cause, f"{type(error).__name__}: {error}".removesuffix(": "))


def cause_of_status(status: int) -> Cause:
    if status in (408, 429) or (status >= 500 and status != 501):
        return Cause.TRANSIENT
    return {
        401: Cause.DENIED,
        403: Cause.DENIED,
        404: Cause.NO_OBJECT,
        412: Cause.TAKEN,
        416: Cause.TOO_SHORT,
        501: Cause.UNSUPPORTED,
    }.get(status, Cause.OTHER)


def explain(
    failure: RequestFailure, action: str, where: str, storage_options: Mapping[str, Any]
) -> CheckpointError:
    """Return the error to show the user. Raise it `from None`: the client's exception may hold a secret."""
    detail = scrub(failure.detail, storage_options)
    head = f"Cannot {action} {where}:"
    options = 'options["storage_options"]'
    match failure.cause:
        case Cause.NO_OBJECT if action == "read":
            return ObjectNotFoundError(f"{where} does not exist.")
        case Cause.TOO_SHORT:
            return ObjectTooShortError(f"{where} is truncated: {detail}.")
        case Cause.TAKEN:
            return ObjectExistsError(f"{where} already exists.")
        case Cause.NO_BUCKET:
            text = f"the bucket {detail} does not exist. Check its name and the endpoint, or create it."
        case Cause.DENIED | Cause.NO_CREDENTIALS:
            text = (
                f"access was denied{failure.effort} ({detail}). Check the credentials and their permissions. "
                f"They come from the client's usual chain, or from {options}."
            )
        case Cause.UNREACHABLE:
            text = (
                f"the endpoint cannot be reached{failure.effort} ({detail}). "
                f"Check the network, and the endpoint in the environment or in {options}."
            )
        case Cause.TRANSIENT:
            text = f"the store failed{failure.effort} ({detail}). Try again later, or raise the timeout."
        case _:
            text = f"{detail}. {failure.advice}".rstrip()
    return (ObjectNotStoredError if failure.refused and action == "write" else BackendError)(f"{head} {text}")


def scrub(text: str, storage_options: Mapping[str, Any]) -> str:
    """Return `text` on one line, without the secrets from the options or from any URL."""
    for secret in sorted(_secrets(storage_options, secret=False), key=len, reverse=True):
        text = text.replace(secret, "***")
    return " ".join(_URL_SECRETS.sub("", text).split())[:400].rstrip(".")


def _secrets(value: Any, *, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, secret=secret or bool(_SECRET_NAME.search(str(name))))
    # Very short values are skipped, because masking them everywhere would make the message unreadable.
    elif secret and isinstance(value, str) and len(value) > 4:
        yield value
