"""The store interface: where bytes live."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from shardkeep.errors import (
    BackendError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
)
from shardkeep.system.spool import spool_file

Buffer = bytes | bytearray | memoryview

ReadInto = Callable[[int, Sequence[memoryview]], None]
"""`Store.read_into` without its first argument."""


class ObjectNotFoundError(CheckpointNotFoundError):
    """The store answered, and has no such object."""


class ObjectExistsError(CheckpointExistsError):
    """An exclusive `put` found the key taken, and wrote nothing."""


class ObjectNotStoredError(BackendError):
    """A `put` failed, and it is certain that the put has not taken effect and never will."""


class ObjectTooShortError(CorruptCheckpointError):
    """The object ends before the range that was asked for."""


@dataclass(frozen=True, slots=True)
class ObjectInfo:
    """One object or folder in a listing. A folder's key ends in `/`, and its size and time are 0."""

    key: str
    size: int
    modified: float
    """Seconds since the epoch."""
    version: str = ""
    """A token that changes with the content, such as an ETag. Needed if `modified` is too coarse for that."""


@dataclass(frozen=True)
class StoreContext:
    """What a store's factory is given."""

    scheme: str
    location: str
    """Everything after `://`, exactly as it was written."""
    options: Mapping[str, Any]
    """Every option in force, defaults included."""
    timeout: float
    """Seconds after which the store should stop retrying a request, and raise."""
    memory: int
    """Bytes that the store may hold in buffers of its own, over all threads."""
    progress: Callable[[], None] = lambda: None
    """Call this during a long request to restart the timeout. It raises if the operation has failed."""


class Store(ABC):
    """The objects under one location. All methods are synchronous and thread-safe, and need no torch.

    Keys are relative, with `/` between their parts. The empty key is the object at the location itself, for
    formats that are a single file. A failure of the storage raises `BackendError`.
    """

    uri: str
    """The location in a canonical form with no secret in it, for messages and for comparing ranks."""
    concurrency: int = 4
    """How many requests at once keep this store busy."""
    request_size: int = 4 << 20
    """The size of read that this store serves best."""
    max_gap: int = 0
    """Two ranges at most this far apart are cheaper to read as one."""
    shared: bool = True
    """Whether every rank should see the objects that other ranks put."""

    @abstractmethod
    def put(
        self, key: str, data: Iterable[Buffer], *, size: int | None = None, exclusive: bool = False
    ) -> None:
        """Store the buffers as one object: atomically, and durably by the time this returns.

        Each buffer is valid only until the next is requested. `size` is the total, if known. If `data`
        raises, store nothing and let the exception propagate. With `exclusive`, raise `ObjectExistsError` if
        the key exists. If `data` is also an `os.PathLike`, it is a complete local file, which the store may
        iterate again or open by its path.

        After a failure, callers assume that the object may exist, unless the error is `ObjectNotStoredError`.
        """

    @contextmanager
    def put_at(
        self, key: str, size: int, *, exclusive: bool = False, spool_dir: str | None = None
    ) -> Iterator[Callable[[int, Buffer], None]]:
        """Build an object of `size` bytes in any order, with a thread-safe `write(offset, buffer)`.

        Leaving the block stores it as `put` would, and an exception stores nothing. Bytes that were
        never written are zeros. A store that can write at offsets overrides this. For the others, the
        object is built in `spool_dir` (pass the option of that name) and then uploaded.
        """
        with spool_file(self.where(key), size, spool_dir) as file:
            yield file.write
            self.put(key, file, size=size, exclusive=exclusive)

    def reuse_object(self, source: "Store", source_key: str, key: str) -> int | None:
        """Give `key` the content of an object in `source`, without sending its bytes. Return its size.

        `source` is a store of this class, with the same options, at another location. The new object must be
        as durable as one from `put`, have the present time, and outlive a delete of the original. Return None
        if that is not possible, and the caller then writes the object.
        """
        return None

    def deferring_sync(self) -> AbstractContextManager[None]:
        """Return a block whose puts need not be durable until it ends, or until the next delete.

        Core wraps it around `Writer.write`, so that a file system can sync each folder once. The puts are
        still atomic, and visible at once. Blocks are not nested.
        """
        return nullcontext()

    @abstractmethod
    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill the buffers, one after the other, with the bytes from `offset` on.

        Raises `ObjectNotFoundError` or `ObjectTooShortError`.
        """

    @abstractmethod
    def list(self, folder: str = "", *, recursive: bool = True) -> Iterable[ObjectInfo]:
        """List the objects under `folder` (empty, or ending in `/`), with keys relative to the location.

        Without `recursive`, list only the folder's own objects and subfolders. A missing folder is empty.
        """

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None:
        """Remove these objects. Keys that do not exist are ignored."""

    @abstractmethod
    def stat(self, key: str) -> ObjectInfo | None:
        """Return the object's size and time, or None if there is no such object."""

    def read(self, key: str, *, limit: int) -> bytearray:
        """Return a whole object. Raises `CorruptCheckpointError` if it is larger than `limit` bytes."""
        info = self.stat(key)
        if info is None:
            raise ObjectNotFoundError(f"{self.where(key)} does not exist.")
        if info.size > limit:
            raise CorruptCheckpointError(f"{self.where(key)} has {info.size} bytes; the limit is {limit}.")
        return self.read_range(key, 0, info.size)

    def read_range(self, key: str, offset: int, length: int) -> bytearray:
        """Return `length` bytes from `offset` on, in a new buffer."""
        data = bytearray(length)
        self.read_into(key, offset, [memoryview(data)])
        return data

    def open_for_reads(self, key: str) -> AbstractContextManager[ReadInto | None]:
        """Yield a `read_into` for this object, if many short reads cost no more than a long one. Else None.

        Core then verifies each piece while it is still in the CPU's cache.
        """
        return nullcontext()

    def local_path(self, key: str) -> str | None:
        """Return the object's path if it is a file on this machine, so that a format can memory-map it."""
        return None

    def where(self, key: str) -> str:
        """Return the object's full name, for use in messages."""
        return f"{self.uri.removesuffix('/')}/{key}" if key else self.uri

    def close(self) -> None:  # noqa: B027
        """Release connections. The store is not used afterwards."""


class StoreWrapper(Store):
    """A store that forwards calls to `inner`. Subclasses override the calls that should differ.

    `reuse_object` is not forwarded, since it would bypass a subclass's `put`.
    """

    def __init__(self, inner: Store) -> None:
        self.inner = inner
        self.uri = inner.uri
        self.concurrency = inner.concurrency
        self.request_size = inner.request_size
        self.max_gap = inner.max_gap
        self.shared = inner.shared

    def put(
        self, key: str, data: Iterable[Buffer], *, size: int | None = None, exclusive: bool = False
    ) -> None:
        self.inner.put(key, data, size=size, exclusive=exclusive)

    def deferring_sync(self) -> AbstractContextManager[None]:
        return self.inner.deferring_sync()

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        self.inner.read_into(key, offset, buffers)

    def list(self, folder: str = "", *, recursive: bool = True) -> Iterable[ObjectInfo]:
        return self.inner.list(folder, recursive=recursive)

    def delete(self, keys: Sequence[str]) -> None:
        self.inner.delete(keys)

    def stat(self, key: str) -> ObjectInfo | None:
        return self.inner.stat(key)

    def local_path(self, key: str) -> str | None:
        """Return the inner store's path, unless it leads to a file whose bytes this class may change."""
        path = self.inner.local_path(key)
        return None if path and changes_reads(self) and os.path.isfile(path) else path

    def close(self) -> None:
        self.inner.close()


class TransparentWrapper(StoreWrapper):
    """A wrapper that leaves keys and bytes as they are, so that shortcuts to the inner store are safe."""

    def reuse_object(self, source: Store, source_key: str, key: str) -> int | None:
        assert isinstance(source, TransparentWrapper)
        return self.inner.reuse_object(source.inner, source_key, key)

    def local_path(self, key: str) -> str | None:
        return self.inner.local_path(key)


def changes_reads(wrapper: StoreWrapper) -> bool:
    return type(wrapper).read_into is not StoreWrapper.read_into
