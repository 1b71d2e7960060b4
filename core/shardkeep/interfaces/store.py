"""The store interface: where bytes live."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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


class ObjectNotFoundError(CheckpointNotFoundError):
    """The store answered, and has no such object."""


class ObjectExistsError(CheckpointExistsError):
    """An exclusive `put` found the key taken, and wrote nothing."""


class ObjectNotStoredError(BackendError):
    """A `put` failed, and it is certain that the key is as it was and will stay so."""


class ObjectTooShortError(CorruptCheckpointError):
    """The object ends before the range that was asked for."""


@dataclass(frozen=True, slots=True)
class ObjectInfo:
    """One line of a listing. A folder's key ends in `/`, and its size and time are 0."""

    key: str
    size: int
    modified: float
    """Seconds since the epoch."""
    version: str = ""
    """Differs when the content does, such as an ETag. For a store whose times are too coarse to show that."""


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
    """Tells the timeout that a long call is alive. It raises once the operation has failed elsewhere."""


class Store(ABC):
    """Objects under one location. Synchronous, thread-safe and free of torch.

    Keys are relative, with `/` between their parts. The empty key is the object at the location
    itself, for formats that are a single file. A failure of the storage is a `BackendError`.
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
    """Whether each rank is meant to see what the others put."""

    @abstractmethod
    def put(
        self, key: str, data: Iterable[Buffer], *, size: int | None = None, exclusive: bool = False
    ) -> None:
        """Store the buffers as one object: atomically, and durably by the time this returns.

        A buffer is valid only until the next is asked for. `size` is the total, when it is known.
        If `data` raises, nothing is stored and that exception passes through. With `exclusive`, a
        key that is taken raises `ObjectExistsError`. When `data` is also an `os.PathLike`, it is a
        complete local file, which may be read more than once, or by its path.

        After any other failure the object may be there, unless the error is `ObjectNotStoredError`.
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

    @abstractmethod
    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill the buffers, one after the other, with the bytes from `offset` on.

        Raises `ObjectNotFoundError` or `ObjectTooShortError`.
        """

    @abstractmethod
    def list(self, folder: str = "", *, recursive: bool = True) -> Iterable[ObjectInfo]:
        """The objects under `folder` (empty, or ending in `/`), with keys relative to the location.

        Without `recursive`, only its own objects and subfolders. An absent folder is empty.
        """

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None:
        """Remove these objects. One that is already gone is no error."""

    @abstractmethod
    def stat(self, key: str) -> ObjectInfo | None:
        """The object's size and time, or None when there is no such object."""

    def read(self, key: str, *, limit: int) -> bytearray:
        """A whole small object. One larger than `limit` raises `CorruptCheckpointError`."""
        info = self.stat(key)
        if info is None:
            raise ObjectNotFoundError(f"{self.where(key)} does not exist.")
        if info.size > limit:
            raise CorruptCheckpointError(f"{self.where(key)} has {info.size} bytes; the limit is {limit}.")
        return self.read_range(key, 0, info.size)

    def read_range(self, key: str, offset: int, length: int) -> bytearray:
        """`length` bytes from `offset` on, in a new buffer."""
        data = bytearray(length)
        self.read_into(key, offset, [memoryview(data)])
        return data

    def local_path(self, key: str) -> str | None:
        """The object's file, if it is one on this machine, so that a format may map it."""
        return None

    def where(self, key: str) -> str:
        """The object's name for a message."""
        return f"{self.uri.removesuffix('/')}/{key}" if key else self.uri

    def close(self) -> None:  # noqa: B027
        """Release connections. The store is not used afterwards."""


class StoreWrapper(Store):
    """A store that passes everything to another. Override what should differ."""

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

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        self.inner.read_into(key, offset, buffers)

    def list(self, folder: str = "", *, recursive: bool = True) -> Iterable[ObjectInfo]:
        return self.inner.list(folder, recursive=recursive)

    def delete(self, keys: Sequence[str]) -> None:
        self.inner.delete(keys)

    def stat(self, key: str) -> ObjectInfo | None:
        return self.inner.stat(key)

    def local_path(self, key: str) -> str | None:
        return self.inner.local_path(key)

    def close(self) -> None:
        self.inner.close()
