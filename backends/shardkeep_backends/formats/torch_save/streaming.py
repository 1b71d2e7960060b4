"""Producing `torch.save` data as a stream, so that only one slab of a tensor is in memory at a time."""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardkeep.backend import ITEMSIZE, Box, Buffer, CheckpointError, Entry, SaveJob
from shardkeep_backends.formats.pickles import validate_pickle
from shardkeep_backends.limits import MAX_MANIFEST, require_readable

ALIGNMENT = 64
"""The alignment of each tensor in the archive, which lets readers memory-map it."""
_LOCAL_HEADER = 30 + 20
"""The bytes of a zip record's fixed header fields and its zip64 sizes."""


def pickle_tree(tree: Any) -> tuple[bytes, list[Entry | Tensor]]:
    """Pickle `tree`, treating each `Entry` as a tensor. Return the pickle and its tensors, in order."""
    file = io.BytesIO()
    pickler = _Pickler(file, protocol=2)
    pickler.tensors = []
    pickler.dump(tree)
    return file.getvalue(), pickler.tensors


def stream_tree(tree: Any, job: SaveJob, slab: int, *, validate: bool = False) -> Iterator[Buffer]:
    """Yield the archive of `tree`, fetching each `Entry` from the ranks that hold it.

    With `validate`, raise if a load without `allow_pickle` would refuse the archive.
    """

    def bytes_of(tensor: Entry | Tensor) -> Iterator[Buffer]:
        parts: Iterable[Tensor]
        if isinstance(tensor, Entry):
            boxes = Box.whole(tensor.shape).slabs(slab // ITEMSIZE[tensor.dtype])
            parts = (job.fetch([(tensor, box)])[0] for box in boxes)
        else:
            parts = (
                [tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()] if tensor.numel() else []
            )
        for part in parts:
            yield part.detach().as_strided((part.numel(),), (1,)).view(torch.uint8).numpy().data

    pickled, tensors = pickle_tree(tree)
    if validate:
        require_readable(len(pickled), MAX_MANIFEST, "The pickle of the state")
        try:
            validate_pickle(pickled)
        except ValueError as error:
            raise CheckpointError(f"Cannot save this state, which would not load again: {error}.") from None
    return stream_archive(pickled, map(bytes_of, tensors))


def stream_archive(
    pickled: bytes, tensors: Iterable[Iterable[Buffer]], offsets: list[int] | None = None
) -> Iterator[Buffer]:
    """Yield a zip archive of a pickle and its tensors' bytes. Append each tensor's offset to `offsets`."""
    records: list[tuple[str, Iterable[Buffer]]] = [("data.pkl", [pickled]), ("byteorder", [b"little"])]
    records += [(f"data/{number}", buffers) for number, buffers in enumerate(tensors)]
    records.append(("version", [b"3\n"]))
    sink = _Sink()
    with zipfile.ZipFile(sink, "w") as archive:
        for name, buffers in records:
            member = zipfile.ZipInfo(f"archive/{name}")
            padding = -(sink.tell() + _LOCAL_HEADER + len(member.filename) + 4) % ALIGNMENT
            member.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=True) as record:
                if offsets is not None and name.startswith("data/"):
                    offsets.append(sink.tell())
                for buffer in buffers:
                    record.write(buffer)
                    yield from sink.drain()
    yield from sink.drain()


@dataclass(eq=False)
class _ZipMember:
    name: str
    size: int


# The function that torch's pickles name for a tensor with an untyped storage.
_rebuild = torch.empty(0, dtype=torch.uint16, device="cpu").__reduce_ex__(2)[0]


class _Pickler(pickle.Pickler):
    tensors: list[Entry | Tensor]

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Entry:
            like = torch.empty(obj.shape, dtype=getattr(torch, obj.dtype), device="meta")
        elif type(obj) is Tensor and obj.layout is torch.strided and not obj.is_quantized:
            like = torch.empty(obj.shape, dtype=obj.dtype, device="meta")
        else:
            return NotImplemented
        storage = _ZipMember(str(len(self.tensors)), like.nbytes)
        self.tensors.append(obj)
        return _rebuild, (storage, 0, tuple(like.shape), like.stride(), False, OrderedDict(), like.dtype)

    def persistent_id(self, obj: Any) -> Any:
        return (
            ("storage", torch.UntypedStorage, obj.name, "cpu", obj.size) if type(obj) is _ZipMember else None
        )


class _Sink(io.RawIOBase):
    """An unseekable file that collects the buffers written to it until `drain` takes them."""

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
