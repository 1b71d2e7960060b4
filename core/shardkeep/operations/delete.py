"""Implements `shardkeep.delete`. Does not import torch."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shardkeep.coordinator.group import alone
from shardkeep.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from shardkeep.interfaces.format import SupportsStoredObjects
from shardkeep.operations.fence import FOLDER
from shardkeep.operations.inspect import LOCAL_TIMEOUT
from shardkeep.operations.marks import marks_among
from shardkeep.operations.session import Session
from shardkeep.registry.plugins import registry
from shardkeep.registry.target import resolve
from shardkeep.registry.uri import UriLike


def delete(uri: UriLike, options: Mapping[str, Any] | None) -> bool:
    with alone().begin("delete", LOCAL_TIMEOUT) as operation:
        resolve(uri, options, writing=True)  # A read-only store is refused here.
        with Session(resolve(uri, options), operation) as session:
            operation.action = f"delete {session.label}"
            return operation.watch(lambda: _delete(session))


def _delete(session: Session) -> bool:
    uri, target = session.store.uri, session.target
    if target.layers:
        raise CheckpointError(
            f"delete does not go through the {target.layers[0].name} layer. Use shardkeep prune."
        )
    if (path := session.meter.local_path("")) and os.path.islink(path := os.path.normpath(path)):
        raise CheckpointError(
            f"{uri} is a link to {os.readlink(path)}. Name that, or remove the link itself."
        )
    found = session.detect(reading=True)
    if found is None and any(True for _ in session.store.list(FOLDER)):
        raise CheckpointError(f"{uri} is the root of a run. Name one of its steps, or use shardkeep prune.")
    # With no commit here, there may still be the objects of a save that was killed.
    session.target = target.with_format(found or target.format or registry().default_format())
    if not isinstance(format := session.format, SupportsStoredObjects):
        if found is None:
            return False
        raise CheckpointError(
            f"{uri} holds a {found.name} checkpoint, in which Shardkeep cannot tell its files from others. "
            "Nothing was deleted."
        )
    objects = format.stored_objects()
    if found and not (objects.markers and _has_notes(session)):
        raise CheckpointError(
            f"Shardkeep did not write the {found.name} checkpoint at {uri}. Nothing was deleted."
        )
    # The commit goes first, so that a reader never finds a checkpoint with parts missing.
    session.store.delete(objects.markers)
    session.store.delete([*objects.data, *(info.key for save in objects.leftovers for info in save)])
    session.store.delete(marks_among(info.key for info in session.store.list(recursive=False)))
    if path:
        with suppress(OSError):  # The folder may hold the user's own files.
            os.rmdir(path)
    return bool(objects.markers)


def _has_notes(session: Session) -> bool:
    """Whether the index has the notes that every save of Shardkeep commits. A damaged index counts."""
    try:
        return "notes" in session.open().details()
    except (CheckpointNotFoundError, CorruptCheckpointError):
        return True
