"""The `torch.save` archives in DCP's data files: one for each shard, and one for each value."""

import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from shardkeep.backend import (
    Box,
    CheckpointError,
    Chunk,
    CorruptCheckpointError,
    Entry,
    FormatContext,
    ObjectNotFoundError,
    ObjectTooShortError,
    dotted,
    encode_value,
)
from shardkeep_backends.formats.dcp.metadata import ArchiveRange, damaged
from shardkeep_backends.formats.torch_save import LEGACY_MAGIC, ZIP_MAGIC
from shardkeep_backends.formats.torch_save.archive import chunk_of, failing_records, load_archive, load_bytes
from shardkeep_backends.formats.torch_save.validation import storage_offset_of
from shardkeep_backends.formats.torch_save.window import Window

_HEAD = 1024
"""Enough for all that stands before the data in the archive of one tensor."""
_NEAR = 4096
_FIRST_RECORD = b"archive/data/0FB"
_ZIP_END = b"PK\x05\x06"


class Archives:
    def __init__(self, context: FormatContext) -> None:
        self._context = context
        self._store = context.store
        self._tensors: dict[ArchiveRange, Tensor] = {}
        self._forms: dict[tuple[bytes, int], Tensor] = {}

    def chunks(self, asks: Sequence[tuple[Entry, Box, ArchiveRange]]) -> list[Chunk]:
        """Where the elements of each shard lie."""
        heads = self._read({place for _, _, place in asks if place not in self._tensors}, _HEAD)
        # Shards of one dtype and shape differ only in their data, so one of each is opened, not all.
        alike: dict[tuple[bytes, int] | ArchiveRange, list[ArchiveRange]] = {}
        for place, head in heads.items():
            form = _form(head, place)
            if form in self._forms:
                self._tensors[place] = self._forms[form]
            else:
                alike.setdefault(form or place, []).append(place)
        self._context.workers.run([partial(self._open, *pair) for pair in alike.items()])
        return [self._chunk(*ask) for ask in asks]

    def values(self, asks: Sequence[tuple[Entry, ArchiveRange]]) -> list[bytes]:
        """Each value in our encoding."""
        blobs = self._read({place for _, place in asks}, None)
        # Hyperparameters are often saved once for each parameter.
        encoded: dict[bytes, bytes] = {}
        for entry, place in asks:
            if blobs[place] not in encoded:
                self._context.workers.tick()
                encoded[blobs[place]] = self._value(entry, place, blobs[place])
        return [encoded[blobs[place]] for _, place in asks]

    def damage(self, places: Collection[ArchiveRange]) -> list[str]:
        """The first failed CRC in each file."""
        by_file: dict[str, list[ArchiveRange]] = {}
        for place in sorted(places):
            by_file.setdefault(place.key, []).append(place)
        found = self._context.workers.run([partial(self._damage, its) for its in by_file.values()])
        return [finding for finding in found if finding]

    def _open(self, form: tuple[bytes, int] | ArchiveRange, places: list[ArchiveRange]) -> None:
        for place in places:
            if isinstance(form, ArchiveRange) or (tensor := self._forms.get(form)) is None:
                with _present():
                    tensor = load_archive(self._context, place.key, place.offset, place.length)
                if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
                    raise damaged(self._where(place), "it is not a dense tensor")
                start = storage_offset_of(tensor)
                if start is not None and start + tensor.untyped_storage().nbytes() > place.length:
                    raise damaged(self._where(place), "its tensor is larger than it is")
                if not isinstance(form, ArchiveRange) and start == len(form[0]):
                    self._forms[form] = tensor
            self._tensors[place] = tensor

    def _chunk(self, entry: Entry, box: Box, place: ArchiveRange) -> Chunk:
        tensor = self._tensors[place]
        if tuple(tensor.shape) != box.sizes:
            raise damaged(
                self._where(place),
                f"it has shape {tuple(tensor.shape)}, for {box.sizes} of {dotted(entry.path)}",
            )
        # A planner may convert what it writes, and leave the old dtype in the metadata.
        cast = tensor.dtype != getattr(torch, entry.dtype)
        return chunk_of(self._context, place.key, place.offset, tensor, box, cast=cast)

    def _value(self, entry: Entry, place: ArchiveRange, blob: bytes) -> bytes:
        allow_pickle = self._context.options["allow_pickle"]
        if not _is_archive(blob):
            return encode_value(blob, entry.path, opaque=True)
        where = f"{dotted(entry.path)} in {self._store.where(place.key)}"
        value = load_bytes(blob, where, allow_pickle=allow_pickle)
        return encode_value(value, entry.path, allow_pickle=allow_pickle)

    def _damage(self, places: list[ArchiveRange]) -> str | None:
        for place in places:
            window = Window(self._store, place.key, place.offset, place.length)
            try:
                with _present():
                    if window.read(len(ZIP_MAGIC)) != ZIP_MAGIC:
                        continue
                    failing = failing_records(window, self._context.workers.slab)
            except CorruptCheckpointError as error:
                return str(error)
            except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
                return str(damaged(self._where(place), str(error)))
            if failing:
                return str(damaged(self._where(place), f"its record {failing[0]} fails its checksum"))
        return None

    def _read(self, places: Collection[ArchiveRange], limit: int | None) -> dict[ArchiveRange, bytes]:
        """The first `limit` bytes of each place, with neighbours read together."""

        def end(place: ArchiveRange) -> int:
            return place.offset + min(place.length, limit or place.length)

        def read(batch: list[ArchiveRange]) -> list[bytes]:
            key, start, stop = batch[0].key, batch[0].offset, max(map(end, batch))
            with _present():
                # A damaged length must not size a buffer.
                if stop - start > largest and stop > getattr(self._store.stat(key), "size", 0):
                    raise ObjectTooShortError(f"{self._store.where(key)} ends before byte {stop}.")
                data = memoryview(self._store.read_range(key, start, stop - start))
            return [bytes(data[place.offset - start : end(place) - start]) for place in batch]

        gap, largest = max(self._store.max_gap, _NEAR), self._context.workers.slab
        batches: list[list[ArchiveRange]] = []
        for place in sorted(places):
            if place.transforms:
                raise CheckpointError(
                    f"{self._store.where(place.key)} was written through DCP's experimental extension "
                    f"{place.transforms[0]}, which is not supported. Save it again without _extensions."
                )
            last = batches[-1] if batches else []
            near = last and last[0].key == place.key and place.offset - end(last[-1]) <= gap
            if near and end(place) - last[0].offset <= largest:
                last.append(place)
            else:
                batches.append([place])
        found = self._context.workers.run([partial(read, batch) for batch in batches])
        return {p: data for pair in zip(batches, found, strict=True) for p, data in zip(*pair, strict=True)}

    def _where(self, place: ArchiveRange) -> str:
        return f"The archive at byte {place.offset} of {self._store.where(place.key)}"


def _form(head: bytes, place: ArchiveRange) -> tuple[bytes, int] | None:
    """All that decides how an archive of one tensor is read: what precedes its data, and its length."""
    name = head.find(_FIRST_RECORD)
    if name < 2:
        return None
    start = name + len(_FIRST_RECORD) - len(b"FB") + int.from_bytes(head[name - 2 : name], "little")
    return (head[:start], place.length) if start <= len(head) else None


def _is_archive(blob: bytes) -> bool:
    """Whether `torch.save` wrote this, as opposed to a custom planner. One that is damaged counts."""
    zeroed = len(blob) > 256 and not any(blob)
    return blob.startswith((ZIP_MAGIC, LEGACY_MAGIC)) or blob[-22:].startswith(_ZIP_END) or zeroed


@contextmanager
def _present() -> Iterator[None]:
    try:
        yield
    except (ObjectNotFoundError, ObjectTooShortError) as error:
        raise CorruptCheckpointError(
            f"{error} The checkpoint is damaged, or was replaced or removed during the read."
        ) from None
