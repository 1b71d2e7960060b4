"""The `memory` store: objects in this process, for tests and experiments."""

import threading
import time
from collections.abc import Iterable, Sequence

from shardkeep.backend import (
    Backend,
    Buffer,
    ObjectExistsError,
    ObjectInfo,
    ObjectNotFoundError,
    ObjectTooShortError,
    Store,
    StoreBackend,
    StoreContext,
    hookimpl,
)
from shardkeep_backends.listing import list_objects

_lock = threading.Lock()
_objects: dict[str, tuple[bytearray, float]] = {}


class MemoryStore(Store):
    def __init__(self, context: StoreContext) -> None:
        self.uri = f"memory://{context.location.strip('/')}"

    def put(
        self, key: str, data: Iterable[Buffer], *, size: int | None = None, exclusive: bool = False
    ) -> None:
        content = bytearray()
        for buffer in data:
            content += buffer
        with _lock:
            if exclusive and self.where(key) in _objects:
                raise ObjectExistsError(f"{self.where(key)} already exists.")
            _objects[self.where(key)] = (content, time.time())

    def reuse_object(self, source: Store, source_key: str, key: str) -> int | None:
        with _lock:
            if found := _objects.get(source.where(source_key)):
                _objects[self.where(key)] = (found[0], time.time())
        return len(found[0]) if found else None

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        found = _objects.get(self.where(key))
        if found is None:
            raise ObjectNotFoundError(f"{self.where(key)} does not exist.")
        content = memoryview(found[0])
        for buffer in buffers:
            if buffer.nbytes and offset + buffer.nbytes > len(content):
                raise ObjectTooShortError(f"{self.where(key)} is truncated: it ends at byte {len(content)}.")
            buffer[:] = content[offset : offset + buffer.nbytes]
            offset += buffer.nbytes

    def list(self, folder: str = "", *, recursive: bool = True) -> Iterable[ObjectInfo]:
        root = f"{self.uri.removesuffix('/')}/"
        with _lock:
            objects = [
                ObjectInfo(name.removeprefix(root), len(content), modified)
                for name, (content, modified) in _objects.items()
                if name.startswith(root)
            ]
        return list_objects(objects, folder, recursive)

    def delete(self, keys: Sequence[str]) -> None:
        with _lock:
            for key in keys:
                _objects.pop(self.where(key), None)

    def stat(self, key: str) -> ObjectInfo | None:
        found = _objects.get(self.where(key))
        return None if found is None else ObjectInfo(key, len(found[0]), found[1])


@hookimpl
def shardkeep_backends() -> list[Backend]:
    return [StoreBackend(["memory"], MemoryStore, in_process=True)]
