"""Saves with `collective=False`: each rank stores a part file, and a rank that finds all parts commits."""

import logging
import time
from contextlib import suppress
from functools import partial

import xxhash
from msgspec import Struct
from msgspec.structs import replace

from shardkeep.backend import (
    CheckpointError,
    CheckpointExistsError,
    Format,
    FormatContext,
    KeyPath,
    ObjectExistsError,
    ObjectNotFoundError,
    ObjectNotStoredError,
    SaveJob,
)
from shardkeep_backends.formats.native import commit, manifest, removal
from shardkeep_backends.formats.native.manifest import DataObject, Manifest, Positions
from shardkeep_backends.formats.native.writer import NativeWriter

logger = logging.getLogger("shardkeep")


class _Part(Struct):
    summary: bytes
    objects: list[tuple[DataObject, list[KeyPath]]]
    """Each object with the paths that it holds. Their positions in the whole catalog are not known yet."""


def save_part(context: FormatContext, job: SaveJob, save_id: str, summary: bytes) -> bool:
    store = context.store
    # The id includes the world size, so a relaunch with another number of ranks cannot complete an old
    # attempt.
    attempt = xxhash.xxh3_128_hexdigest(f"{job.world_size}:{save_id}".encode(errors="backslashreplace"))
    folder = f"{manifest.folder(attempt)}parts/"
    keys = [f"{folder}{rank:05}-of-{job.world_size:05}.json" for rank in range(job.world_size)]

    def is_committed() -> bool:
        return (current := commit.committed(store)) is not None and current.id == attempt

    if store.stat(keys[job.rank]) or is_committed():
        raise CheckpointExistsError(
            f"Rank {job.rank} has already saved to {store.uri} with save_id {save_id!r}. "
            "Each attempt needs its own."
        )
    writer = NativeWriter(context, job)
    put_started = False
    try:
        writer.write(attempt.encode())
        objects = [
            (record, [item.entry.path for item in items if item.entry.path])
            for record, items in writer.written
        ]
        data = manifest.seal(_Part(summary, objects))
        put_started = True
        store.put(keys[job.rank], [data], size=len(data), exclusive=True)
    except BaseException as error:
        if not put_started or isinstance(error, ObjectNotStoredError):
            with suppress(CheckpointError):
                context.workers.clean_up(writer.discard_own)
        raise

    # Each rank lists after its own put, so the last rank to finish sees all parts, and others may too. A part
    # that the listing lacks is looked up by name, since a network file system may list it late.
    listed = {info.key for info in store.list(folder)}
    if not all(key in listed or store.stat(key) for key in keys):
        return is_committed()
    # An exclusive put elects one committer. If two ranks put the manifest, the slower put could arrive after
    # the next save has replaced this one, and would then name deleted objects.
    elected = f"{folder}committer"
    try:
        store.put(elected, [], size=0, exclusive=True)
        parts = context.workers.run([partial(manifest.unseal, store, key, _Part) for key in keys])
    except ObjectExistsError:
        return is_committed()
    except ObjectNotFoundError:
        # Another rank has already committed, and has deleted the parts and then its `committer` object.
        store.delete([elected])
        return is_committed()
    try:
        writer.publish(_join(attempt, parts))
    except CheckpointExistsError:
        with suppress(CheckpointError):
            removal.remove_save(store, attempt)
        raise
    try:
        store.delete(keys)
        store.delete([elected])
        writer.remove_replaced()
    except CheckpointError as error:
        logger.warning("%s is saved, but what it replaces could not all be removed: %s", store.uri, error)
    return True


def _join(attempt: str, parts: list[_Part]) -> Manifest:
    catalog = Format.join_parts([part.summary for part in parts])
    positions = Positions(catalog)
    objects = []
    for part in parts:
        for record, paths in part.objects:
            held = [positions[path] for path in paths] or [0]
            objects.append(replace(record, first=min(held), last=max(held)))
    return Manifest(attempt, time.time(), catalog, objects)
