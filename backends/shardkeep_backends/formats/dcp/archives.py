"""The `torch.save` archives in DCP's data files: one for each shard, and one for each value."""

import io
import threading
import zipfile
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from shardkeep.backend import (
    Box,
    CheckpointError,
    Chunk,
    CorruptCheckpointError,
    DecodedChunk,
    Entry,
    FormatContext,
    archive_offset,
    dotted,
    encode_value,
    flatten_subclass,
    missing_as_corrupt,
    read_ranges,
)
from shardkeep_backends.formats.dcp.compression import decompress, require_supported
from shardkeep_backends.formats.dcp.metadata import ArchiveRange, damaged
from shardkeep_backends.formats.torch_save import MAGICS, ZIP_MAGIC
from shardkeep_backends.formats.torch_save.archive import (
    chunk_of,
    copy_elements,
    failing_records,
    load_archive,
    load_bytes,
)
from shardkeep_backends.formats.torch_save.window import Window
from shardkeep_backends.limits import most_expanded

_HEAD = 1024
"""Enough bytes to cover everything before the tensor data in a one-tensor archive."""
_MIN_GAP = 4096
_FIRST_RECORD = b"archive/data/0FB"
_ZIP_END = b"PK\x05\x06"

Request = tuple[Entry, Box, ArchiveRange, Callable[[Tensor], Tensor] | None]
"""A shard of an entry and its archive. For an inner tensor of a subclass, also the function that finds it."""


class Archives:
    """Locates tensor shards and decodes values in the archives of one checkpoint, caching what it parses."""

    def __init__(self, context: FormatContext) -> None:
        self._context = context
        self._store = context.store
        self._tensors: dict[ArchiveRange, Tensor] = {}
        self._by_signature: dict[tuple[bytes, int], Tensor] = {}
        # The threads decode a shard slab by slab, so each thread's current shard is kept.
        self._loaded = lru_cache(context.workers.threads)(self._load)
        self._loading: dict[ArchiveRange, threading.Lock] = {}

    def chunks(self, requests: Sequence[Request]) -> list[Chunk]:
        """Return the chunk that holds the elements of each requested shard."""
        self._parse({extent for _, _, extent, _ in requests})
        return [self._chunk(*request) for request in requests]

    def samples(self, extents: Collection[ArchiveRange]) -> dict[ArchiveRange, Tensor]:
        """Return the tensor of each of these uncompressed archives, without its data."""
        self._parse(extents)
        return {extent: self._tensors[extent] for extent in extents}

    def _parse(self, extents: Collection[ArchiveRange]) -> None:
        for extent in extents:
            require_supported(extent, self._store.where(extent.key))
        heads = self._read({e for e in extents if e not in self._tensors and not e.transforms}, _HEAD)
        # Archives of shards with the same dtype and shape differ only in their data, so only one of each kind
        # is parsed.
        alike: dict[tuple[bytes, int] | ArchiveRange, list[ArchiveRange]] = {}
        for extent, head in heads.items():
            signature = _signature(head, extent)
            if signature in self._by_signature:
                self._tensors[extent] = self._by_signature[signature]
            else:
                alike.setdefault(signature or extent, []).append(extent)
        self._context.workers.run([partial(self._open, *pair) for pair in alike.items()])

    def values(self, requests: Sequence[tuple[Entry, ArchiveRange]]) -> list[bytes]:
        """Return each requested value, converted to Shardkeep's encoding."""
        stored = self._read({extent for _, extent in requests}, None)
        blobs = {extent: self._decompressed(data, extent, 0) for extent, data in stored.items()}
        # Equal archives are converted once. Hyperparameters are often repeated for each parameter.
        encoded: dict[bytes, bytes] = {}
        for entry, extent in requests:
            if blobs[extent] not in encoded:
                self._context.workers.tick()
                encoded[blobs[extent]] = self._value(entry, extent, blobs[extent])
        return [encoded[blobs[extent]] for _, extent in requests]

    def damage(self, extents: Collection[ArchiveRange], largest: int) -> list[str]:
        """Verify the archives' CRCs, and return a message for the first failure in each file.

        `largest` is the number of bytes of the largest tensor.
        """
        by_file: dict[str, list[ArchiveRange]] = {}
        for extent in sorted(extents):
            by_file.setdefault(extent.key, []).append(extent)
        found = self._context.workers.run([partial(self._damage, its, largest) for its in by_file.values()])
        return [finding for finding in found if finding]

    def _open(self, signature: tuple[bytes, int] | ArchiveRange, extents: list[ArchiveRange]) -> None:
        """Parse these archives into meta tensors, reusing the result for archives of equal signature."""
        for extent in extents:
            if isinstance(signature, ArchiveRange) or (tensor := self._by_signature.get(signature)) is None:
                with missing_as_corrupt():
                    tensor = load_archive(self._context, extent.key, extent.offset, extent.length)
                if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
                    raise damaged(self._where(extent), "it is not a dense tensor")
                start = archive_offset(tensor)
                if start is not None and start + tensor.untyped_storage().nbytes() > extent.length:
                    raise damaged(self._where(extent), "its tensor is larger than it is")
                if not isinstance(signature, ArchiveRange) and start == len(signature[0]):
                    self._by_signature[signature] = tensor
            self._tensors[extent] = tensor

    def _chunk(
        self, entry: Entry, box: Box, extent: ArchiveRange, find: Callable[[Tensor], Tensor] | None
    ) -> Chunk:
        if not extent.transforms:
            tensor = self._checked(entry, box, extent, (find or _itself)(self._tensors[extent]))
            if type(tensor) in (Tensor, torch.nn.Parameter) or archive_offset(tensor) is not None:
                # A planner may convert what it writes, and leave the old dtype in the metadata.
                cast = tensor.dtype != getattr(torch, entry.dtype)
                return chunk_of(self._context, extent.key, extent.offset, tensor, box, cast=cast)

        # A compressed archive, or a subclass that wraps a tensor, cannot be read by ranges.
        def decode(part: Box, out: Tensor) -> None:
            with self._loading.setdefault(extent, threading.Lock()):
                loaded = self._loaded(extent, entry.nbytes)
            copy_elements(out, self._checked(entry, box, extent, (find or _itself)(loaded))[part.within(box)])

        return DecodedChunk(box, decode)

    def _checked(self, entry: Entry, box: Box, extent: ArchiveRange, tensor: Tensor) -> Tensor:
        if tuple(tensor.shape) != box.sizes:
            raise damaged(
                self._where(extent),
                f"it has shape {tuple(tensor.shape)}, for {box.sizes} of {dotted(entry.path)}",
            )
        if type(tensor) is not Tensor and flatten_subclass(entry, [(box, tensor)]):
            raise CheckpointError(
                f"{dotted(entry.path)} in {self._store.uri} is a {type(tensor).__name__}, which Shardkeep "
                "cannot read from this folder, as when it is compressed. Load the folder with stock DCP."
            )
        return tensor

    def _load(self, extent: ArchiveRange, size: int) -> Tensor:
        """Load a whole archive into memory. Its tensor has at most `size` bytes."""
        with missing_as_corrupt():
            data = self._decompressed(
                self._store.read_range(extent.key, extent.offset, extent.length), extent, size
            )
        tensor = load_bytes(data, self._where(extent), allow_pickle=self._context.options["allow_pickle"])
        if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided or tensor.is_meta:
            raise damaged(self._where(extent), "it is not a dense tensor")
        return tensor.detach()

    def _decompressed(self, data: bytes | bytearray, extent: ArchiveRange, size: int) -> bytes:
        require_supported(extent, self._store.where(extent.key))
        return decompress(bytes(data), extent, size + most_expanded(extent.length), self._where(extent))

    def _value(self, entry: Entry, extent: ArchiveRange, blob: bytes) -> bytes:
        allow_pickle = self._context.options["allow_pickle"]
        if not _is_archive(blob):
            return encode_value(blob, entry.path, opaque=True)
        where = f"{dotted(entry.path)} in {self._store.where(extent.key)}"
        value = load_bytes(blob, where, allow_pickle=allow_pickle)
        return encode_value(value, entry.path, allow_pickle=allow_pickle)

    def _damage(self, extents: list[ArchiveRange], largest: int) -> str | None:
        for extent in extents:
            window: Window | io.BytesIO = Window(self._store, extent.key, extent.offset, extent.length)
            try:
                with missing_as_corrupt():
                    if extent.transforms:
                        window = io.BytesIO(self._decompressed(window.read(), extent, largest))
                    if window.read(len(ZIP_MAGIC)) != ZIP_MAGIC:
                        continue
                    failing = failing_records(window, self._context.workers.slab)
            except CorruptCheckpointError as error:
                return str(error)
            except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
                return str(damaged(self._where(extent), str(error)))
            if failing:
                return str(damaged(self._where(extent), f"its record {failing[0]} fails its checksum"))
        return None

    def _read(self, extents: Collection[ArchiveRange], limit: int | None) -> dict[ArchiveRange, bytes]:
        """Return the first `limit` bytes of each extent, or all of its bytes if `limit` is None."""
        ordered = sorted(extents)
        ranges = [
            (extent.key, extent.offset, min(extent.length, limit or extent.length)) for extent in ordered
        ]
        gap = max(self._store.max_gap, _MIN_GAP)
        return dict(
            zip(ordered, read_ranges(self._store, self._context.workers, ranges, max_gap=gap), strict=True)
        )

    def _where(self, extent: ArchiveRange) -> str:
        return f"The archive at byte {extent.offset} of {self._store.where(extent.key)}"


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _signature(head: bytes, extent: ArchiveRange) -> tuple[bytes, int] | None:
    """Return the bytes before a one-tensor archive's data, and its length. Equal signatures parse alike."""
    name = head.find(_FIRST_RECORD)
    if name < 2:
        return None
    start = name + len(_FIRST_RECORD) - len(b"FB") + int.from_bytes(head[name - 2 : name], "little")
    return (head[:start], extent.length) if start <= len(head) else None


def _is_archive(blob: bytes) -> bool:
    """Return whether `blob` is `torch.save` data, possibly damaged, and not a custom planner's own bytes."""
    zeroed = len(blob) > 256 and not any(blob)
    return blob.startswith(MAGICS) or blob[-22:].startswith(_ZIP_END) or zeroed
