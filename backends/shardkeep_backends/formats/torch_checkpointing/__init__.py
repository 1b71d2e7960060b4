"""The `torch-checkpointing` format: the folders of Meta's library of that name. It is only read."""

import re
from collections.abc import Mapping

from shardkeep.backend import (
    Backend,
    CheckpointError,
    Format,
    FormatBackend,
    ObjectInfo,
    Reader,
    SaveJob,
    Store,
    Writer,
    hookimpl,
)

METADATA = "metadata.pkl"
RANK_FILE = re.compile(r"(?P<item>.+)_(?P<rank>0|[1-9]\d{0,8})\.pt")
"""The `torch.save` file that holds one rank's copy of a top-level item of the state."""


class TorchCheckpointingFormat(Format):
    def open(self) -> Reader:
        from shardkeep_backends.formats.torch_checkpointing.reader import RankFilesReader

        return RankFilesReader(self.context)

    def writer(self, job: SaveJob) -> Writer:
        raise CheckpointError("Shardkeep reads the torch-checkpointing format, but does not write it.")


def _detect(store: Store, listing: Mapping[str, ObjectInfo]) -> bool:
    return METADATA in listing and any(map(RANK_FILE.fullmatch, listing))


@hookimpl
def shardkeep_backends() -> list[Backend]:
    return [FormatBackend("torch-checkpointing", TorchCheckpointingFormat, _detect, priority=35)]
