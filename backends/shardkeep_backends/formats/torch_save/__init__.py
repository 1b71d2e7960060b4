"""The `torch` format: one ordinary `torch.save` file."""

import pickle
from collections.abc import Mapping

from shardkeep.backend import (
    Backend,
    Format,
    FormatBackend,
    ObjectInfo,
    Reader,
    SaveJob,
    Store,
    Writer,
    hookimpl,
)

ZIP_MAGIC = b"PK\x03\x04"
_MAGIC_BYTES = 15
MAGICS = (ZIP_MAGIC, *(pickle.dumps(0x1950A86A20F9469CFC6C, n)[:_MAGIC_BYTES] for n in range(6)))
"""How `torch.save` data starts. Before torch 1.6 it began with this number, in any pickle protocol."""


class TorchFormat(Format):
    gathers = True

    def open(self) -> Reader:
        from shardkeep_backends.formats.torch_save.reader import TorchReader

        return TorchReader(self.context)

    def writer(self, job: SaveJob) -> Writer:
        from shardkeep_backends.formats.torch_save.writer import TorchWriter

        return TorchWriter(self.context, job)


def _detect(store: Store, listing: Mapping[str, ObjectInfo]) -> bool:
    size = min(listing[""].size, _MAGIC_BYTES) if "" in listing else 0
    return size > 0 and store.read_range("", 0, size).startswith(MAGICS)


@hookimpl
def shardkeep_backends() -> list[Backend]:
    return [FormatBackend("torch", TorchFormat, _detect, priority=10)]
