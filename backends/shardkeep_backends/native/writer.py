"""Writing a native checkpoint: each rank's objects, then the manifest."""

import re
import secrets
import time
from collections.abc import Sequence
from functools import partial

import msgspec

from shardkeep.backend import (
    BackendError,
    Box,
    CheckpointExistsError,
    Entry,
    FormatContext,
    ObjectExistsError,
    SaveJob,
    Store,
    WriteItem,
    Writer,
)
from shardkeep_backends.native import manifest
from shardkeep_backends.native.bundles import bundle
from shardkeep_backends.native.manifest import DataObject, Manifest
from shardkeep_backends.native.objects import write_object

OURS = re.compile(
    manifest.FOLDER.pattern
    + r"(\d{5,}-\d+-\w+\.safetensors|parts/\d+-of-\d+\.json|(parts/)?\.\d[\w.-]*\.tmp)"
)
"""All that a save can leave in its folder, the temporary files of a killed one included."""
HALF_WRITTEN_MANIFEST = re.compile(rf"\.{re.escape(manifest.KEY)}\.\w+\.tmp")

_decode_receipt = msgspec.msgpack.Decoder(list[DataObject]).decode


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
        planned = [
            (manifest.object_key(self._id, rank, number, label), rank, label, items)
            for rank, everything in by_rank.items()
            for number, (label, items) in enumerate(bundle(everything, workers.threads))
        ]
        self._keys = [key for key, *_ in planned]
        largest_first = sorted(planned, key=lambda plan: -sum(item.nbytes for item in plan[3]))
        records = workers.run([partial(write_object, self._store, job, *plan) for plan in largest_first])
        by_key = {plan[0]: record for plan, record in zip(largest_first, records, strict=True)}
        self.written = [(by_key[key], items) for key, _, _, items in planned]
        return msgspec.msgpack.encode([record for record, _ in self.written])

    def commit(self, receipts: Sequence[bytes]) -> None:
        objects = [record for receipt in receipts for record in _decode_receipt(receipt)]
        self.publish(Manifest(self._id, time.time(), self._job.catalog, objects, dict(self._job.notes)))

    def publish(self, new: Manifest) -> None:
        if self._store.shared and self._job.world_size > 1:
            _require_visible(self._store, new)
        old = manifest.committed(self._store) if self._job.overwrite else None
        if old and old.id != new.id:
            self._replaced = [key for key, _ in old.keyed()]
        data = manifest.seal(new)
        self.might_be_committed = True
        try:
            self._store.put(manifest.KEY, [data], size=len(data), exclusive=not self._job.overwrite)
        except ObjectExistsError:
            if (winner := manifest.committed(self._store)) is None or winner.id != new.id:
                self.might_be_committed = False
                raise CheckpointExistsError(
                    f"Another job committed a checkpoint at {self._store.uri} during this save, which was "
                    "dropped. Choose another URI, or pass overwrite=True."
                ) from None

    def tidy(self) -> None:
        store = self._store
        store.delete(self._replaced)
        cutoff = time.time() - self._context.options["stale_after"]
        for top in list(store.list(recursive=False)):
            if HALF_WRITTEN_MANIFEST.fullmatch(top.key) and top.modified < cutoff:
                store.delete([top.key])
            elif manifest.FOLDER.fullmatch(top.key) and top.key != manifest.folder(self._id):
                found = [info for info in store.list(top.key) if OURS.fullmatch(info.key)]
                stale = found and max(info.modified for info in found) < cutoff
                # Another job may have committed since we did.
                if stale and top.key != manifest.folder(manifest.read(store).id):
                    store.delete([info.key for info in found])

    def discard(self) -> None:
        self._store.delete(self._keys)


def _require_visible(store: Store, new: Manifest) -> None:
    """A path that is a different disk on each host would otherwise commit a checkpoint with holes."""
    sizes = {info.key: info.size for info in store.list(manifest.folder(new.id))}
    for key, record in new.keyed():
        # A network file system may list late what it finds by name.
        if sizes.get(key) != record.size and (not (info := store.stat(key)) or info.size != record.size):
            raise BackendError(
                f"Rank {record.rank} wrote {store.where(key)}, but the rank that commits cannot see it. "
                "Every rank must reach the same storage at this URI. Nothing was committed."
            )
