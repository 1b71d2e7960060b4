"""Writing a native checkpoint: each rank's objects, then the manifest."""

import secrets
import time
from collections.abc import Collection, Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from shardkeep.backend import (
    BackendError,
    Box,
    Entry,
    FormatContext,
    SaveJob,
    Store,
    WriteItem,
    Writer,
    commit_by_put,
)
from shardkeep_backends.formats.common import first_missing
from shardkeep_backends.formats.native import commit, dropping, manifest, removal
from shardkeep_backends.formats.native.incremental import PlannedObject, own_saves, plan_objects
from shardkeep_backends.formats.native.manifest import DataObject, Manifest
from shardkeep_backends.formats.native.objects import span_of, write_object

_decode_receipt = msgspec.msgpack.Decoder(tuple[list[DataObject], list[int] | None]).decode


class NativeWriter(Writer):
    might_be_committed = False

    def __init__(self, context: FormatContext, job: SaveJob) -> None:
        self._context = context
        self._store = context.store
        self._job = job
        self._id = ""
        self._keys: list[str] = []
        self._replaced: list[str] = []
        self.written: list[tuple[DataObject, list[WriteItem]]] = []

    def prepare(self) -> bytes:
        return secrets.token_hex(16).encode()

    def write(self, ticket: bytes) -> bytes:
        self._id = ticket.decode()
        job, workers = self._job, self._context.workers
        by_rank = {job.rank: list(job.items)}
        for own in job.own:
            catalog = msgspec.json.encode(own.catalog)
            listing = WriteItem(
                Entry((), kind="value"), Box.whole((len(catalog),)), len(catalog), catalog, -1
            )
            by_rank[own.rank] = sorted(
                [listing, *by_rank.get(own.rank, ()), *own.items], key=lambda item: item.index
            )
        planned = {
            manifest.object_key(self._id, rank, number, each.label): (rank, each)
            for rank, items in by_rank.items()
            for number, each in enumerate(plan_objects(self._context, job, items))
        }
        self._keys = list(planned)
        largest_first = sorted(planned, key=lambda key: -sum(item.nbytes for item in planned[key][1].items))
        records = workers.run([partial(self._store_object, key, *planned[key]) for key in largest_first])
        by_key = dict(zip(largest_first, records, strict=True))
        self.written = [(by_key[key][0], each.items) for key, (_, each) in planned.items()]
        own_saves().append(self._id)
        unchanged = {n for key, (_, each) in planned.items() for n in each.unchanged(by_key[key][1])}
        return msgspec.msgpack.encode(
            ([record for record, _ in self.written], unchanged if job.base else None)
        )

    def _store_object(self, key: str, rank: int, planned: PlannedObject) -> tuple[DataObject, list[int]]:
        """Return the record, and the block checksums if the object had to be written."""
        if planned.original and self._job.base:
            source_key, record = planned.original
            if self._store.reuse_object(self._job.base, source_key, key) is not None:
                first, last = span_of(planned.items)
                return replace(record, first=first, last=last, reuses=record.reuses + 1), []
        record, checksums = write_object(self._store, self._job, key, rank, planned.label, planned.items)
        return replace(record, digest=planned.digest), checksums

    def commit(self, receipts: Sequence[bytes]) -> None:
        decoded = [_decode_receipt(receipt) for receipt in receipts]
        objects = [record for records, _ in decoded for record in records]
        lists = [positions for _, positions in decoded if positions is not None]
        unchanged = sorted(set().union(*lists)) if lists else msgspec.UNSET
        self.publish(
            Manifest(self._id, time.time(), self._job.catalog, objects, dict(self._job.notes), unchanged)
        )

    def publish(self, new: Manifest) -> None:
        """Put the manifest, checking before and after the put that all the objects it names exist."""
        store, overwrite = self._store, self._job.overwrite
        if store.shared and (missing := missing_object(store, new)):
            raise BackendError(f"{missing} Nothing was committed.")
        old = commit.committed(store) if overwrite else None
        if old and old.id != new.id:
            self._replaced = [*(key for key, _ in old.keyed()), *dropping.record_keys(store, old.id)]
        old_copies = commit.copies(store, [i.key for i in store.list(recursive=False)]) if overwrite else []

        data = manifest.seal(new)
        commit_by_put(
            self, store, manifest.KEY, data, overwrite=overwrite, is_ours=lambda: self._is_current(new)
        )
        if new.notes.get("repeated"):
            store.put(commit.copy_key(new.id, commit.epoch_of(new)), [data], size=len(data))
        if store.shared and (missing := missing_object(store, new)) and self._is_current(new):
            self._withdraw(new, old)
            raise BackendError(f"{missing} The commit was withdrawn.")
        # The old epoch copies are deleted here, because a failure in `remove_replaced` only warns. Readers
        # would prefer an old copy with a higher epoch, which a step that came from another root may have.
        store.delete(old_copies)

    def _is_current(self, new: Manifest) -> bool:
        return (current := commit.committed(self._store)) is not None and current.id == new.id

    def _withdraw(self, new: Manifest, old: Manifest | None) -> None:
        """Undo a commit whose objects were deleted between the check and the put."""
        self._store.delete([commit.copy_key(new.id, commit.epoch_of(new))])
        if old and old.id != new.id:
            data = manifest.seal(old)
            self._store.put(manifest.KEY, [data], size=len(data))
        else:
            self._store.delete([manifest.KEY])
        self.might_be_committed = False

    def remove_replaced(self) -> None:
        self._store.delete(self._replaced)
        removal.remove_other_saves(self._store, self._id, time.time() - self._context.options["stale_after"])

    def discard(self) -> None:
        self.discard_own()
        if self._id and self._job.rank == 0 and self._job.world_size > 1:
            # Rank 0 also deletes the objects of ranks that have died and cannot delete their own.
            removal.remove_save(self._store, self._id)

    def discard_own(self) -> None:
        self._store.delete(self._keys)


def missing_object(store: Store, named: Manifest, dropped: Collection[str] = ()) -> str | None:
    """Return an error message for the first object that the manifest names and the store lacks, or None."""
    records = dict(named.keyed())
    sizes = {key: record.size for key, record in records.items() if key not in dropped}
    if (key := first_missing(store, store.list(manifest.folder(named.id)), sizes)) is None:
        return None
    return (
        f"Rank {records[key].rank} wrote {store.where(key)}, but the rank that commits cannot see it. "
        "Either it was deleted during the save, as by a prune with a short stale_after, or the ranks "
        "do not reach the same storage at this URI."
    )
