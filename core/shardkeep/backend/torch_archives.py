"""The parts of torch's file formats that need its private API. These functions import torch when called."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from io import IOBase

    from torch import Tensor


def load_to_meta(file: IOBase, *, weights_only: bool = True) -> Any:
    """Like `torch.load` of a zip archive to the meta device. On every torch, it reads no tensor's data."""
    from shardkeep.tensors import torch_private

    return torch_private.load_to_meta(file, weights_only)


def archive_offset(tensor: Tensor) -> int | None:
    """Return where the storage of a tensor from `load_to_meta` starts in the file. None if it has no data."""
    from shardkeep.tensors import torch_private

    return torch_private.archive_offset(tensor)


def dcp_storage_info(path: str, offset: int, length: int) -> object:
    """Return the object with which DCP's `Metadata.storage_data` names a range of a data file."""
    from shardkeep.tensors import torch_private

    return torch_private.dcp_storage_info(path, offset, length)
