"""The native format: safetensors objects with block checksums, committed by one manifest.

docs/format.md specifies it.
"""

from collections.abc import Collection, Mapping

from shardkeep.backend import (
    Backend,
    CheckpointChangedError,
    Format,
    FormatBackend,
    ObjectInfo,
    Option,
    Reader,
    SaveJob,
    Store,
    StoredObjects,
    Writer,
    hookimpl,
    parse_count,
    parse_seconds,
)
from shardkeep_backends.formats.native import commit, dropping, manifest, parts, removal
from shardkeep_backends.formats.native.reader import NativeReader
from shardkeep_backends.formats.native.writer import NativeWriter, missing_object


class NativeFormat(Format):
    per_rank = True
    incremental = True

    def open(self) -> Reader:
        return NativeReader(self.context, commit.read(self.context.store))

    def writer(self, job: SaveJob) -> Writer:
        return NativeWriter(self.context, job)

    def save_part(self, job: SaveJob, save_id: str, summary: bytes) -> bool:
        return parts.save_part(self.context, job, save_id, summary)

    def stored_objects(self) -> StoredObjects:
        return removal.stored_objects(self.context.store)

    def drop(self, save_id: str, keys: Collection[str]) -> int:
        committed = commit.read(self.context.store)
        if committed.id != save_id:
            raise CheckpointChangedError(f"{self.context.store.uri} has just been replaced by another save.")
        return dropping.drop(self.context, committed, keys)

    def reaffirm(self, epoch: int) -> bool:
        store = self.context.store
        current = commit.read(store)
        if missing_object(store, current, dropping.read_dropped(store, current.id).objects):
            return False
        data = manifest.seal(current)
        store.put(commit.copy_key(current.id, epoch), [data], size=len(data))
        return True


def _detect(store: Store, listing: Mapping[str, ObjectInfo]) -> bool:
    return manifest.KEY in listing or bool(commit.copies(store, listing) and commit.committed(store))


@hookimpl
def shardkeep_backends() -> list[Backend]:
    stale_after = Option(
        "stale_after",
        parse_seconds,
        24 * 3600.0,
        "Seconds after which a save removes an abandoned one there.",
    )
    rewrite = Option("rewrite_every", parse_count, 50, "How many incremental saves may share one object.")
    return [
        FormatBackend("native", NativeFormat, _detect, [stale_after, rewrite], priority=100, default=True)
    ]
