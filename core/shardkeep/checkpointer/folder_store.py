"""One step's folder, as a store of its own."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from shardkeep.interfaces.store import ObjectInfo, Store, StoreWrapper


class FolderStore(StoreWrapper):
    """A view of one folder of the root's store. Deleting through the root also removes the emptied folder."""

    def __init__(self, inner: Store, folder: str) -> None:
        super().__init__(inner)
        self._folder = folder
        self.uri = inner.where(folder.removesuffix("/"))

    def put(self, key: str, data: Iterable[Any], *, size: int | None = None, exclusive: bool = False) -> None:
        self.inner.put(self._name(key), data, size=size, exclusive=exclusive)

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        self.inner.read_into(self._name(key), offset, buffers)

    def read(self, key: str, *, limit: int) -> bytearray:
        return self.inner.read(self._name(key), limit=limit)

    def list(self, folder: str = "", *, recursive: bool = True) -> Iterator[ObjectInfo]:
        for info in self.inner.list(self._folder + folder, recursive=recursive):
            yield replace(info, key=info.key.removeprefix(self._folder))

    def delete(self, keys: Sequence[str]) -> None:
        self.inner.delete([self._name(key) for key in keys])

    def stat(self, key: str) -> ObjectInfo | None:
        info = self.inner.stat(self._name(key))
        return info and replace(info, key=key)

    def local_path(self, key: str) -> str | None:
        return self.inner.local_path(self._name(key))

    def _name(self, key: str) -> str:
        return self._folder + key if key else self._folder.removesuffix("/")
