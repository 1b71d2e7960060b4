"""Writing a `torch.save` file as one stream from rank 0, which holds one slab of tensor data at a time."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from shardkeep.backend import (
    Catalog,
    CheckpointError,
    CheckpointExistsError,
    Entry,
    FormatContext,
    KeyPath,
    SaveJob,
    Writer,
    build_tree,
    dotted,
)
from shardkeep_backends.formats.common import require_frozen_weights
from shardkeep_backends.formats.torch_save.streaming import stream_tree


class TorchWriter(Writer):
    def __init__(self, context: FormatContext, job: SaveJob) -> None:
        self._context = context
        self._job = job

    def prepare(self) -> bytes:
        require_frozen_weights(self._job.catalog)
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
            # This put is also the commit. It cannot succeed unless every rank has sent all its pieces.
            validate = not self._context.options["allow_pickle"]
            archive = stream_tree(self._tree(), self._job, self._context.workers.slab, validate=validate)
            self._context.store.put("", archive, exclusive=not self._job.overwrite)
        return b""

    def commit(self, receipts: Sequence[bytes]) -> None:
        pass

    def _tree(self) -> dict[Any, Any]:
        catalog, allow_pickle = self._job.catalog, self._context.options["allow_pickle"]
        leaves: dict[KeyPath, Any] = {entry.path: entry for entry in catalog.entries}
        checked = set()
        if not allow_pickle:
            _require_plain_nesting(catalog)
        for entry in catalog.entries:
            if entry.alias is not None:
                leaves[entry.path] = leaves[entry.alias]
            elif entry.kind == "value":
                encoded = leaves[entry.path] = self._job.fetch_value(entry)
                if not allow_pickle and encoded not in checked:
                    _require_weights_only(entry, encoded)
                    checked.add(encoded)
        return build_tree(catalog, leaves, allow_pickle=allow_pickle)


def _require_weights_only(entry: Entry, encoded: bytes) -> None:
    """Raise if `torch.load(weights_only=True)` would refuse this value."""
    file = io.BytesIO()
    torch.save(build_tree(Catalog([entry]), {entry.path: encoded}), file)
    try:
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except pickle.UnpicklingError:
        raise _refusal(entry.path) from None


def _require_plain_nesting(catalog: Catalog) -> None:
    """Raise if `torch.load(weights_only=True)` would refuse one of the state's containers or keys."""
    for container in catalog.containers:
        if container.kind == "deque":
            raise _refusal(container.path)
    odd = {part: e.path for e in catalog.entries for part in e.path if not isinstance(part, str | int)}
    for path in odd.values():
        _require_weights_only(Entry(path, kind="value"), b"null")


def _refusal(path: KeyPath) -> CheckpointError:
    return CheckpointError(
        f"{dotted(path)} holds a type that torch.load(weights_only=True) refuses. Leave it "
        'out, use the native format, or pass options={"allow_pickle": True} at both ends.'
    )
