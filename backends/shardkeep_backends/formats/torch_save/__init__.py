"""The `torch` format: one ordinary `torch.save` file."""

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
LEGACY_MAGIC = b"\x80\x02\x8a\x0a"


class TorchFormat(Format):
    gathers = True

    def open(self) -> Reader:
        from shardkeep_backends.formats.torch_save.reader import TorchReader

        return TorchReader(self.context)

    def writer(self, job: SaveJob) -> Writer:
        from shardkeep_backends.formats.torch_save.writer import TorchWriter

        return TorchWriter(self.context, job)


def _detect(store: Store, listing: Mapping[str, ObjectInfo]) -> bool:
    return "" in listing and listing[""].size >= 4 and store.read_range("", 0, 4) in (ZIP_MAGIC, LEGACY_MAGIC)


@hookimpl
def shardkeep_backends() -> list[Backend]:
    return [FormatBackend("torch", TorchFormat, _detect, priority=10)]
