"""The `plain://` store for testing formats and layers: no optional capabilities, and injectable faults."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from shardkeep.backend import (
    BackendError,
    Buffer,
    Store,
    StoreBackend,
    StoreContext,
    StoreWrapper,
    register_plugin,
)
from shardkeep.registry.plugins import registry


class Storage:
    """Injects faults into the `plain://` stores, and counts how many are open. Objects are local files."""

    def __init__(self) -> None:
        self.open_stores = 0
        self.has_failed = False
        self._countdown: Iterator[int] | None = None

    @contextmanager
    def failing_from_put(self, number: int) -> Iterator[None]:
        """Simulate a crash: put `number` (from 0) fails, and so does every later put or delete."""
        self.has_failed, self._countdown = False, itertools.count(number, -1)
        try:
            yield
        finally:
            self._countdown = None

    def check(self, where: str, *, putting: bool) -> None:
        if self._countdown is not None:
            if putting and next(self._countdown) <= 0:
                self.has_failed = True
            if self.has_failed:
                raise BackendError(f"The test's fault struck at {where}.")


class _PlainStore(StoreWrapper):
    def __init__(self, storage: Storage, context: StoreContext) -> None:
        super().__init__(registry().store("file").factory(context))
        self.uri = f"plain{self.inner.uri.removeprefix('file')}"
        self._storage = storage
        storage.open_stores += 1

    def put(
        self, key: str, data: Iterable[Buffer], *, size: int | None = None, exclusive: bool = False
    ) -> None:
        def counted() -> Iterator[Buffer]:
            total = 0
            for buffer in data:
                total += memoryview(buffer).nbytes
                yield buffer
            if size not in (None, total):
                raise BackendError(f"{self.where(key)} was declared as {size} bytes, and got {total}.")

        self._storage.check(self.where(key), putting=True)
        self.inner.put(key, counted(), size=size, exclusive=exclusive)

    def delete(self, keys: Sequence[str]) -> None:
        self._storage.check(self.uri, putting=False)
        self.inner.delete(keys)

    def local_path(self, key: str) -> None:
        return None

    def close(self) -> None:
        self._storage.open_stores -= 1


@contextmanager
def plain_store() -> Iterator[Storage]:
    storage = Storage()

    def open_store(context: StoreContext) -> Store:
        return _PlainStore(storage, context)

    with register_plugin(StoreBackend(["plain"], open_store), "shardkeep.testing"):
        yield storage


def files_of(path: Path) -> list[Path]:
    """Return the files at or below `path`, the largest first."""
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    return sorted(files, key=lambda file: (-file.stat().st_size, file))
