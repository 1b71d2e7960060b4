"""Classifying the exceptions of an arbitrary fsspec client."""

import errno
import ftplib
import socket
from collections.abc import Mapping
from typing import Any

from shardkeep_backends.stores.object_store.failures import Cause, RequestFailure, cause_of_status

_NO_ROUTE = {errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH}
_TRANSIENT_ERRNOS = {errno.EIO, errno.EAGAIN, errno.EBUSY, errno.ESTALE}
_BROKEN_NAMES = ("Connection", "Timeout", "Disconnected", "Payload", "IncompleteRead")


def classify(error: Exception) -> RequestFailure:
    """Classify an error, looking through its `__cause__` chain first.

    Some clients raise `FileNotFoundError` from an outage or a denial, which must not count as a missing
    object.
    """
    if isinstance(error, RequestFailure):
        return error
    link: BaseException | None = error
    while link is not None:
        cause = _cause(link)
        if cause in (Cause.TRANSIENT, Cause.UNREACHABLE, Cause.DENIED):
            return RequestFailure.of(cause, link)
        link = link.__cause__
    absent = isinstance(error, FileNotFoundError | NotADirectoryError) or _cause(error) is Cause.NO_OBJECT
    return RequestFailure.of(Cause.NO_OBJECT if absent else Cause.OTHER, error)


def lookup(fs: Any, path: str) -> Mapping[str, Any] | None:
    """Return fsspec's `info` for a file, or None if absent. Unlike `exists`, raise on other failures."""
    try:
        info: Mapping[str, Any] = fs.info(path)
    except Exception as error:
        if classify(error).cause is Cause.NO_OBJECT:
            return None
        raise
    return None if info["type"] == "directory" else info


def _cause(error: BaseException) -> Cause:
    number = getattr(error, "errno", None)
    if isinstance(error, socket.gaierror) or number in _NO_ROUTE:
        return Cause.UNREACHABLE
    if isinstance(error, PermissionError):
        return Cause.DENIED
    if isinstance(error, ftplib.error_perm):
        denied = str(error).startswith(("530", "532")) or "denied" in str(error)
        return Cause.DENIED if denied else Cause.OTHER
    for holder in (error, getattr(error, "response", None)):
        for field in ("status", "status_code"):
            if isinstance(status := getattr(holder, field, None), int):
                return cause_of_status(status)
    # Each HTTP library has its own exception types for a broken connection, so they are matched by class
    # name.
    named = any(word in kind.__name__ for kind in type(error).__mro__ for word in _BROKEN_NAMES)
    if named or number in _TRANSIENT_ERRNOS or isinstance(error, EOFError | ftplib.error_temp):
        return Cause.TRANSIENT
    return Cause.OTHER
