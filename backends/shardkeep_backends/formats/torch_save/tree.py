"""Loading the object tree of a `torch.save` file, without its tensors' data wherever that is possible."""

import io
import pickle
import zipfile
from collections import deque
from typing import Any

import torch
from torch import Tensor

from shardkeep.backend import CorruptCheckpointError, FormatContext, archive_offset
from shardkeep_backends.formats.torch_save.archive import load_archive

_SCALARS = (str, int, float, bool, bytes, type(None))


def load_tree(context: FormatContext, size: int) -> Any:
    """Return the file's tree. The file is read whole if an object in it cannot do without tensor data."""
    try:
        tree = load_archive(context, "", 0, size)
    except CorruptCheckpointError as error:
        # These two come from the archive's checks. Any other error may come from an object that computes on
        # its tensors as it is unpickled, which fails on the meta device.
        if isinstance(error.__cause__, ValueError | zipfile.BadZipFile):
            raise
    else:
        tensors, others = _leaves(tree)
        if not _hold_meta_tensors(others):
            _share_storages(tensors)
            return tree
    return load_archive(context, "", 0, size, whole=True)


def _leaves(tree: Any) -> tuple[list[Tensor], list[Any]]:
    """Return the ordinary tensors in nested containers, and all other objects but scalars."""
    tensors, others, seen, pending = [], [], set(), [tree]
    while pending:
        node = pending.pop()
        if type(node) in _SCALARS or id(node) in seen:
            continue
        # The tree keeps every node alive, so no id is reused.
        seen.add(id(node))
        if (
            type(node) in (Tensor, torch.nn.Parameter)
            and node.layout is torch.strided
            and not node.is_quantized
        ):
            tensors.append(node)
        elif isinstance(node, dict | list | tuple | deque):
            pending += node.values() if isinstance(node, dict) else node
        else:
            others.append(node)
    return tensors, others


def _hold_meta_tensors(objects: list[Any]) -> bool:
    """Whether any of the objects is or refers to a tensor or a storage whose data was not read."""
    found = False

    class Search(pickle.Pickler):
        def persistent_id(self, obj: Any) -> bool | None:
            nonlocal found
            if not isinstance(obj, Tensor | torch.UntypedStorage | torch.TypedStorage):
                return None
            found |= obj.device.type == "meta"
            return True

    try:
        Search(io.BytesIO()).dump(objects)
    except Exception:
        # The search did not finish, so a tensor may have been missed.
        return True
    return found


def _share_storages(tensors: list[Tensor]) -> None:
    """Restore the ties between meta tensors. torch gives each reference to a record its own storage."""
    storages: dict[int, torch.UntypedStorage] = {}
    with torch.no_grad():
        for tensor in tensors:
            if (offset := archive_offset(tensor)) is None:
                continue
            if offset in storages:
                tensor.set_(storages[offset], tensor.storage_offset(), tensor.shape, tensor.stride())
            else:
                storages[offset] = tensor.untyped_storage()
