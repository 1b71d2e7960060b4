"""Opening `torch.save` data in a store without reading its tensors, and then reading boxes of them."""

import errno
import io
import pickle
import re
import zipfile
import zlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardkeep.backend import (
    ITEMSIZE,
    BackendError,
    Box,
    CheckpointError,
    Chunk,
    CorruptCheckpointError,
    DecodedChunk,
    FormatContext,
    RawChunk,
    Store,
    archive_offset,
    load_to_meta,
)
from shardkeep_backends.formats.pickles import UnusualPickleError
from shardkeep_backends.formats.torch_save import ZIP_MAGIC
from shardkeep_backends.formats.torch_save.validation import (
    validate_archive,
    validate_members,
    validate_tensors,
)
from shardkeep_backends.formats.torch_save.window import Window

_SYSTEM_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EACCES, errno.EIO)
_IF_TRUSTED = 'If you trust the file, pass options={"allow_pickle": True}.'


def load_archive(context: FormatContext, key: str, start: int, size: int, *, whole: bool = False) -> Any:
    """Load the `torch.save` data in a range of an object. Pass the resulting tensors to `chunk_of`.

    Tensors are on the meta device, unless `whole` is set or their bytes cannot be read in place. A file is
    never memory-mapped, because a process dies of SIGBUS if another process or host overwrites its mapping.
    """
    window = Window(context.store, key, start, size)
    safe = not context.options["allow_pickle"]
    try:
        members = validate_archive(window, size, pickles=safe)
        computed = any(member.filename.endswith("/.format_version") for member in members)
        if whole or not members or any(_prevents_reading_in_place(member, computed) for member in members):
            window.seek(0)
            tree = torch.load(window, "cpu", weights_only=safe, mmap=False)  # type: ignore[arg-type]
        else:
            if not computed:
                # torch reads each record's header in sequence, so the headers are prefetched in parallel.
                context.workers.run([partial(window.prefetch, member.header_offset) for member in members])
            window.seek(0)
            tree = load_to_meta(window, weights_only=safe)
        if safe:
            validate_tensors(tree, size, members)
        return tree
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        raise window.error or _explain(error, context.store.where(key)) from error


def _prevents_reading_in_place(member: zipfile.ZipInfo, computed: bool) -> bool:
    """Whether a record is compressed, says that the data is big-endian, or was repacked by another tool.

    Repacking matters if torch computes the offsets of tensors, because it assumes its own layout.
    """
    big_endian = member.filename.endswith("/byteorder") and member.file_size != len("little")
    return member.compress_type != zipfile.ZIP_STORED or big_endian or bool(computed and member.create_system)


def load_bytes(data: bytes, where: str, *, allow_pickle: bool) -> Any:
    """Load a small archive from memory, after verifying its CRCs."""
    try:
        validate_archive(io.BytesIO(data), len(data), pickles=not allow_pickle)
        if data.startswith(ZIP_MAGIC) and (failing := failing_records(io.BytesIO(data), len(data))):
            raise ValueError(f"its record {failing[0]} fails its checksum")
        tree = torch.load(io.BytesIO(data), "cpu", weights_only=not allow_pickle)
        if not allow_pickle:
            validate_tensors(tree, len(data))
        return tree
    except MemoryError:
        raise
    except Exception as error:
        raise _explain(error, where) from error


def failing_records(file: Window | io.BytesIO, slab: int) -> list[str]:
    """Return the names of the records that fail their CRC. `torch.load` never checks CRCs."""
    failing = []
    with zipfile.ZipFile(file) as archive:
        validate_members(archive.infolist(), file.seek(0, io.SEEK_END))
        # torch.save can be told to leave the CRCs at zero.
        for member in (member for member in archive.infolist() if member.CRC):
            try:
                with archive.open(member) as record:
                    while record.read(slab):
                        pass
            except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError):
                failing.append(member.filename)
    return failing


def _explain(error: Exception, where: str) -> CheckpointError:
    """Translate an error from `torch.load` into the matching Shardkeep error."""
    if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
        if (dtype := found[1].removeprefix("torch.")) in ITEMSIZE and not hasattr(torch, dtype):
            return CheckpointError(f"{where} holds the dtype {dtype}, which needs a newer torch.")
        return CheckpointError(
            f"{where} holds a {found[1]}, and unpickling that can run code. If you trust that class, pass it "
            f"to torch.serialization.add_safe_globals. {_IF_TRUSTED}"
        )
    if isinstance(error, UnusualPickleError):
        return CheckpointError(f"{where} cannot be read without running code: {error}. {_IF_TRUSTED}")
    if isinstance(error, pickle.UnpicklingError) and "Weights only load failed" in str(error):
        found = re.search(r"WeightsUnpickler error:\s*(.+)", str(error))
        return CheckpointError(
            f"{where} is refused by torch.load with weights_only=True, as is any file with a pickle protocol "
            f"above 3 or an object of an unusual class ({found[1][:300] if found else error}). {_IF_TRUSTED}"
        )
    if isinstance(error, ImportError) or (isinstance(error, AttributeError) and "<module" in str(error)):
        return CheckpointError(f"{where} holds an object whose class this program cannot import: {error}.")
    reason = str(error).partition("\n")[0][:300]
    if getattr(error, "errno", None) in _SYSTEM_ERRORS:
        return BackendError(f"Cannot read {where}: {reason}.")
    return CorruptCheckpointError(
        f"{where} is damaged, or is not from torch.save ({reason}). "
        "Or it was replaced or removed during the read."
    )


def chunk_of(
    context: FormatContext, key: str, start: int, tensor: Tensor, box: Box, *, cast: bool = False
) -> Chunk:
    """Return the chunk for a tensor from `load_archive`, where the tensor holds `box` of its entry.

    `cast` says that the entry's dtype differs from the tensor's.
    """
    if not tensor.is_meta:
        return DecodedChunk(box, lambda part, out: copy_elements(out, tensor.detach()[part.within(box)]))
    offset = archive_offset(tensor)
    if offset is None:
        raise CheckpointError(f"{context.store.where(key)} holds a tensor that was saved without its data.")
    if tensor.is_contiguous() and not (cast or tensor.is_conj() or tensor.is_neg()):
        return RawChunk(box, key, start + offset + int(tensor.storage_offset()) * tensor.element_size())
    read = partial(_read_strided, context.store, key, start + offset, context.workers.slab)
    return DecodedChunk(box, lambda part, out: read(tensor.detach()[part.within(box)], out))


def copy_elements(out: Tensor, source: Tensor) -> None:
    if out.dtype == source.dtype and out.element_size() == 1:
        # Not all of the narrow dtypes have a copy kernel.
        out, source = out.view(torch.uint8), source.view(torch.uint8)
    out.copy_(source)


def _read_strided(store: Store, key: str, offset: int, limit: int, view: Tensor, out: Tensor) -> None:
    """Read the elements of the meta tensor `view` into `out`, in requests of at most `limit` bytes."""
    reach = [(size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True)]
    length = (sum(reach) + 1) * view.element_size()
    if length > limit:
        dim = reach.index(max(reach))
        for part, target in zip(view.chunk(2, dim), out.chunk(2, dim), strict=True):
            _read_strided(store, key, offset, limit, part, target)
        return
    data = store.read_range(key, offset + int(view.storage_offset()) * view.element_size(), length)
    source = torch.frombuffer(data, dtype=torch.uint8).view(view.dtype).as_strided(view.shape, view.stride())
    source = source.conj() if view.is_conj() else source
    copy_elements(out, -source if view.is_neg() else source)
