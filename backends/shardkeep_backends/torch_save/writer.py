"""Writing a `torch.save` file as one stream from rank 0, which never holds more than a slab of it."""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardkeep.backend import (
    ITEMSIZE,
    Buffer,
    Catalog,
    CheckpointError,
    CheckpointExistsError,
    Entry,
    FormatContext,
    Path,
    SaveJob,
    Writer,
    build_tree,
    dotted,
    whole,
)

_ALIGNMENT = 64
"""Of each tensor in the file, so that it can be mapped."""
_LOCAL_HEADER = 30 + 20
"""A zip record's fixed fields, and its zip64 sizes."""


class TorchWriter(Writer):
    def __init__(self, context: FormatContext, job: SaveJob) -> None:
        self._context = context
        self._job = job

    def prepare(self) -> bytes:
        store = self._context.store
        if any(True for _ in store.list(recursive=False)):
            raise CheckpointExistsError(
                f"{store.uri} is a folder, and the torch format is one file. Name a file."
            )
        if not self._job.overwrite and store.stat(""):
            raise CheckpointExistsError(
                f"{store.uri} already exists. Choose another URI, or pass overwrite=True."
            )
        return b""

    def write(self, ticket: bytes) -> bytes:
        if self._job.rank == 0:
            # The one put is the commit. It can't succeed unless every rank has sent all its pieces.
            self._context.store.put("", self._archive(), exclusive=not self._job.overwrite)
        return b""

    def commit(self, receipts: Sequence[bytes]) -> None:
        pass

    def _archive(self) -> Iterator[Buffer]:
        stored = [
            entry for entry in self._job.catalog.entries if entry.kind == "tensor" and entry.alias is None
        ]
        records: list[tuple[str, Iterable[Buffer]]] = [
            ("data.pkl", [self._pickle(stored)]),
            ("byteorder", [b"little"]),
        ]
        records += [(f"data/{number}", self._bytes_of(entry)) for number, entry in enumerate(stored)]
        records.append(("version", [b"3\n"]))
        sink = _Sink()
        with zipfile.ZipFile(sink, "w") as archive:
            for name, buffers in records:
                member = zipfile.ZipInfo(f"archive/{name}")
                padding = -(sink.tell() + _LOCAL_HEADER + len(member.filename) + 4) % _ALIGNMENT
                member.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
                with archive.open(member, "w", force_zip64=True) as record:
                    for buffer in buffers:
                        record.write(buffer)
                        yield from sink.drain()
        yield from sink.drain()

    def _bytes_of(self, entry: Entry) -> Iterator[Buffer]:
        for slab in whole(entry.shape).slabs(self._context.workers.slab // ITEMSIZE[entry.dtype]):
            [tensor] = self._job.fetch([(entry, slab)])
            yield tensor.detach().as_strided((slab.numel,), (1,)).view(torch.uint8).numpy().data

    def _pickle(self, stored: list[Entry]) -> bytes:
        catalog, allow_pickle = self._job.catalog, self._context.options["allow_pickle"]
        leaves: dict[Path, Any] = {entry.path: _StoredTensor(entry, str(n)) for n, entry in enumerate(stored)}
        checked = set()
        for entry in catalog.entries:
            if entry.alias is not None:
                leaves[entry.path] = leaves[entry.alias]
            elif entry.kind == "value":
                encoded = leaves[entry.path] = self._job.fetch_value(entry)
                if not allow_pickle and encoded not in checked:
                    _require_weights_only(entry, encoded)
                    checked.add(encoded)
        file = io.BytesIO()
        _Pickler(file, protocol=2).dump(build_tree(catalog, leaves, allow_pickle=allow_pickle))
        return file.getvalue()


def _require_weights_only(entry: Entry, encoded: bytes) -> None:
    file = io.BytesIO()
    torch.save(build_tree(Catalog([entry]), {entry.path: encoded}), file)
    try:
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{dotted(entry.path)} holds a type that torch.load(weights_only=True) refuses. Leave it "
            'out, use the native format, or pass options={"allow_pickle": True} at both ends.'
        ) from None


@dataclass(eq=False)
class _Record:
    name: str
    size: int


@dataclass(eq=False)
class _StoredTensor:
    """Pickles as a tensor whose storage is a record of the archive."""

    entry: Entry
    record: str

    def __reduce__(self) -> tuple[Any, ...]:
        # The function that torch's pickles name for a tensor with an untyped storage.
        rebuild = torch.empty(0, dtype=torch.uint16, device="cpu").__reduce_ex__(2)[0]
        like = torch.empty(self.entry.shape, dtype=getattr(torch, self.entry.dtype), device="meta")
        storage = _Record(self.record, self.entry.nbytes)
        return rebuild, (storage, 0, self.entry.shape, like.stride(), False, OrderedDict(), like.dtype)


class _Pickler(pickle.Pickler):
    def persistent_id(self, obj: Any) -> Any:
        return ("storage", torch.UntypedStorage, obj.name, "cpu", obj.size) if type(obj) is _Record else None


class _Sink(io.RawIOBase):
    """A file that can't seek, and hands on what is written to it."""

    def __init__(self) -> None:
        self._buffers: list[Buffer] = []
        self._position = 0

    def write(self, buffer: Any) -> int:
        self._buffers.append(buffer)
        self._position += len(buffer)
        return len(buffer)

    def tell(self) -> int:
        return self._position

    def drain(self) -> list[Buffer]:
        buffers, self._buffers = self._buffers, []
        return buffers
