"""Rejecting `torch.save` data that would expand far beyond its size. The checks raise `ValueError`."""

import copy
import io
import zipfile
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, strided
from torch.nn import Parameter

from shardkeep.backend import archive_offset
from shardkeep_backends.formats.pickles import validate_pickle
from shardkeep_backends.formats.torch_save import ZIP_MAGIC
from shardkeep_backends.formats.torch_save.window import Window
from shardkeep_backends.limits import MAX_MANIFEST, most_expanded

_LEGACY_PICKLES = 5
"""The pickles in a file from before torch 1.6: magic number, version, system info, object and storage keys.
"""


def validate_archive(file: Window | io.BytesIO, size: int, *, pickles: bool) -> list[zipfile.ZipInfo]:
    """Check an archive before `torch.load`, and return its zip records (none before torch 1.6)."""
    file.seek(0)
    if file.read(len(ZIP_MAGIC)) != ZIP_MAGIC:
        if pickles:
            file.seek(0)
            data, position = file.read(min(size, MAX_MANIFEST)) or b"", 0
            for _ in range(_LEGACY_PICKLES):
                position = validate_pickle(data, position)
        return []
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        validate_members(members, size)
        # zipfile skips data before an archive and torch does not, so the two would see different records.
        if min((member.header_offset for member in members), default=0):
            raise ValueError("it has something before its first record")
        # torch finds a record in any letter case.
        for member in (m for m in members if pickles and m.filename.lower().endswith("data.pkl")):
            if member.file_size > MAX_MANIFEST:
                raise ValueError(f"its pickle has {member.file_size} bytes; the limit is {MAX_MANIFEST}")
            validate_pickle(archive.read(member if member.CRC else _unchecked(member)))
        return members


def validate_members(members: Sequence[zipfile.ZipInfo], size: int) -> None:
    """Check that unzipping the records takes time and memory in proportion to the archive's size."""
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise ValueError("it is compressed in a way that torch does not read")
    if any(not 0 <= m.header_offset <= size - m.compress_size for m in members):
        raise ValueError("a record lies outside it")
    _require_proportion(sum(max(m.file_size, m.compress_size) for m in members), size, "records")


def validate_tensors(tree: Any, size: int, members: Sequence[zipfile.ZipInfo] = ()) -> None:
    """After `torch.load`, reject views that exceed their record or that repeat too many stored bytes."""
    records = sorted((member.header_offset, member.file_size) for member in members)
    views: dict[object, int] = {}
    seen: set[int] = set()
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, Tensor) and hasattr(node, "to_local"):
            # A DTensor has the shape of the whole tensor, and stores only its shard.
            node = node.to_local()
        if isinstance(node, Tensor) and node.layout is not strided:
            continue
        if isinstance(node, Tensor):
            views[_identity(node)] = node.numel() * node.element_size()
            if node.is_meta and node.numel() and (start := archive_offset(node)) is not None:
                _require_within_record(node, records[max(bisect_left(records, (start, 0)) - 1, 0)][1])
        elif isinstance(node, Mapping | list | tuple | set | frozenset) and id(node) not in seen:
            seen.add(id(node))
            pending += (*node.keys(), *node.values()) if isinstance(node, Mapping) else node
    _require_proportion(sum(views.values()), size, "tensors")


def _identity(tensor: Tensor) -> object:
    """Return a key that is equal for tied tensors, so that their bytes are counted once."""
    if type(tensor) not in (Tensor, Parameter) or tensor.layout is not strided or tensor.is_nested:
        return id(tensor)
    start = (archive_offset(tensor) or id(tensor)) if tensor.is_meta else tensor.untyped_storage().data_ptr()
    return start, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _require_within_record(tensor: Tensor, size: int) -> None:
    """Reject a view that reaches beyond its record, which torch allows on the meta device."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = int(tensor.storage_offset()) + sum((length - 1) * stride for length, stride in steps)
    if min(tensor.storage_offset(), *tensor.stride(), 0) < 0 or (last + 1) * tensor.element_size() > size:
        raise ValueError("a tensor is larger than its record")


def _require_proportion(total: int, size: int, what: str) -> None:
    if total > most_expanded(size):
        raise ValueError(
            f"its {size} bytes stand for {what} of {total}, where the limit is {most_expanded(size)}"
        )


def _unchecked(member: zipfile.ZipInfo) -> zipfile.ZipInfo:
    """Return a copy of `member` that zipfile reads with no CRC check. torch.save can leave CRCs at zero."""
    member = copy.copy(member)
    del member.CRC
    return member
