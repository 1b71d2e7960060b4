"""The `spool` option: every object is a complete local file before the store sees it."""

import os
from collections.abc import Iterable

from shardkeep.errors import BackendError
from shardkeep.interfaces.store import Buffer, Store, StoreContext, StoreWrapper
from shardkeep.system.spool import spool_file


class SpoolingStore(StoreWrapper):
    def __init__(self, inner: Store, context: StoreContext) -> None:
        super().__init__(inner)
        self._context = context

    def put(
        self, key: str, data: Iterable[Buffer], *, size: int | None = None, exclusive: bool = False
    ) -> None:
        if isinstance(data, os.PathLike):
            self.inner.put(key, data, size=size, exclusive=exclusive)
            return
        with spool_file(self.where(key), size, self._context.options["spool_dir"]) as file:
            written = 0
            for buffer in data:
                file.write(written, buffer)
                written += memoryview(buffer).nbytes
            if size not in (None, written):
                raise BackendError(f"{self.where(key)} was declared as {size} bytes, and got {written}.")
            file.progress = self._context.progress
            self.inner.put(key, file, size=written, exclusive=exclusive)

    def read(self, key: str, *, limit: int) -> bytearray:
        return self.inner.read(key, limit=limit)
