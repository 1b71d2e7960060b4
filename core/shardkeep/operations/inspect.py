"""Implements `shardkeep.inspect`, and opens a checkpoint from a single process. Does not import torch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from shardkeep.coordinator.group import alone
from shardkeep.interfaces.format import Reader
from shardkeep.operations.session import Session
from shardkeep.planner.entries import Entry
from shardkeep.registry.target import resolve
from shardkeep.registry.uri import UriLike
from shardkeep.reports import CheckpointInfo, TensorInfo
from shardkeep.system.gc_pause import gc_paused

LOCAL_TIMEOUT = 600


@contextmanager
def opened(verb: str, uri: UriLike, options: Mapping[str, Any] | None) -> Iterator[tuple[Session, Reader]]:
    """Open a checkpoint in this process alone, and yield its session and reader.

    `verb` is for error messages.
    """
    with (
        alone().begin(verb, LOCAL_TIMEOUT) as operation,
        Session(resolve(uri, options), operation) as session,
    ):
        operation.action = f"{verb} {session.label}"
        session.layer.before_read(whole=False)
        yield session, session.open()


def is_implied(reader: Reader, entry: Entry) -> bool:
    """Whether `entry` is a tied name that the checkpoint does not store, and that its reader inferred."""
    return entry.alias is not None and reader.tied(entry.path)


@gc_paused()
def inspect(uri: UriLike, options: Mapping[str, Any] | None) -> CheckpointInfo:
    with opened("inspect", uri, options) as (session, reader):
        catalog = reader.catalog
        keyed = zip(catalog.keys(), catalog.entries, strict=True)
        entries = {key: entry for key, entry in keyed if not is_implied(reader, entry)}
        return CheckpointInfo(
            uri=session.uri,
            format=session.format_name,
            world_size=catalog.world_size,
            tensors={
                key: TensorInfo(entry.shape, entry.dtype) for key, entry in entries.items() if entry.dtype
            },
            values=tuple(key for key, entry in entries.items() if entry.kind == "value"),
            per_rank=tuple(key for key, entry in entries.items() if entry.kind == "own"),
            bytes=sum(
                entry.nbytes for entry in catalog.entries if entry.kind == "tensor" and entry.alias is None
            ),
            details=reader.details(),
        )
