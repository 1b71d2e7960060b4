"""Opening the base of an incremental save: the earlier checkpoint whose objects it may reuse."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from shardkeep.interfaces.store import Store
from shardkeep.operations.session import Session
from shardkeep.registry.target import resolve
from shardkeep.registry.uri import UriLike

NO_BASE = ""
"""The base of an incremental save that has no earlier checkpoint."""


def base_location(session: Session, base: UriLike) -> str:
    """Return the location of `base` in the session's store. If it cannot be a base, warn."""
    target, other = session.target, resolve(base, None)
    if other.store is not target.store or not session.format.incremental:
        reason = (
            "its base is on another kind of store"
            if session.format.incremental
            else "its format cannot reuse objects"
        )
        warnings.warn(f"{session.uri} is written in full, because {reason}.", stacklevel=2)
        return NO_BASE
    # A background save opens the base later, when the working directory may have changed.
    is_path = session.meter.uri == f"{target.scheme}://{session.meter.local_path('')}"
    return os.path.abspath(os.path.expanduser(other.location)) if is_path else other.location


@contextmanager
def opened_base(session: Session, location: str | None) -> Iterator[Store | None]:
    """Collective: yield the store at `location`, with the session's layers and options, or None."""
    operation = session.operation
    if location is not None and session.target.layers:
        # A layer opens the base collectively, so either all ranks have a base or none uses one.
        location = location if operation.agree(bytes([bool(location)]), min)[0] else NO_BASE
    if not location:
        yield None
        return
    with Session(replace(session.target, location=location), operation) as base:
        base.layer.before_read(whole=False)
        session.layer.use_base(base.layer)
        yield base.store
