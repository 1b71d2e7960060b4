"""The `dcp` format: the folders that torch.distributed.checkpoint reads and writes."""

from collections.abc import Mapping
from typing import Any

from shardkeep.backend import (
    Backend,
    Format,
    FormatBackend,
    ObjectInfo,
    Option,
    Reader,
    SaveJob,
    Store,
    StoredObjects,
    Writer,
    hookimpl,
    parse_seconds,
)
from shardkeep_backends.formats.dcp import extended_index, folder, metadata


class DcpFormat(Format):
    gathers = True

    def open(self) -> Reader:
        index = metadata.read(self.context)
        from shardkeep_backends.formats.dcp.reader import ExtendedReader, StockReader

        extended = extended_index.validated(index, self.context.store)
        return ExtendedReader(self.context, index, extended) if extended else StockReader(self.context, index)

    def writer(self, job: SaveJob) -> Writer:
        from shardkeep_backends.formats.dcp.writer import DcpWriter

        # A catalog that DCP has already flattened can be written without fetching values from other ranks.
        self.gathers = not job.catalog.flattened
        return DcpWriter(self.context, job)

    def describe(self, state: object) -> Mapping[str, Any]:
        from shardkeep_backends.formats.dcp.writer import describe

        return describe(state)

    def stored_objects(self) -> StoredObjects:
        return folder.stored_objects(self.context)


def _detect(store: Store, listing: Mapping[str, ObjectInfo]) -> bool:
    return metadata.KEY in listing or metadata.RANK_LOCAL_KEY in listing


@hookimpl
def shardkeep_backends() -> list[Backend]:
    stale_after = Option("stale_after", parse_seconds, 86400.0, "Seconds until an abandoned save is removed.")
    return [FormatBackend("dcp", DcpFormat, _detect, [stale_after], priority=40)]
