"""The store for any other fsspec protocol. Its guarantees are only as strong as that file system's."""

import os
import posixpath
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, TypeVar

import fsspec

from shardkeep.backend import BackendError, Buffer, CheckpointError, ObjectInfo, Store, StoreContext
from shardkeep_backends.stores.object_store.download import Scatter
from shardkeep_backends.stores.object_store.failures import Cause, RequestFailure, explain
from shardkeep_backends.stores.object_store.generic_errors import classify, lookup
from shardkeep_backends.stores.object_store.generic_put import Put, SourceError
from shardkeep_backends.stores.object_store.retry import RetryState

T = TypeVar("T")

_MIB = 1 << 20
_HIDE = str.maketrans("?#", "\ufdd0\ufdd1")
_RESTORE = str.maketrans("\ufdd0\ufdd1", "?#")
_TIME_FIELDS = ("mtime", "LastModified", "last_modified", "updated", "modified", "modify", "created")


class FsspecStore(Store):
    concurrency = 8

    def __init__(self, context: StoreContext) -> None:
        self._context = context
        self._given = context.options.get("storage_options") or {}
        self.uri = f"{context.scheme}://{context.location.rstrip('/')}"
        try:
            self._kind = fsspec.get_filesystem_class(context.scheme)
        except ImportError as error:
            raise BackendError(
                f"{context.scheme}:// needs a package that is not installed. fsspec says: {error}"
            ) from error
        # fsspec would treat "?" and "#" as URL syntax and cut the path there, so they are masked during
        # parsing.
        url = f"{context.scheme}://{context.location.translate(_HIDE)}"
        try:
            found = self._kind._get_kwargs_from_urls(url).items()
            self._options = {k: v.translate(_RESTORE) if isinstance(v, str) else v for k, v in found}
            self._options.update(self._given)
            self._root: str = self._kind._strip_protocol(url).translate(_RESTORE)
        except ValueError as error:
            raise explain(RequestFailure.of(Cause.OTHER, error), "open", self.uri, self._given) from None
        self.concurrency = max(1, min(self.concurrency, context.memory // (16 * _MIB)))
        # A client holds about three copies of what one request carries.
        self.request_size = max(_MIB, min(16 * _MIB, context.memory // (3 * self.concurrency)))
        self.max_gap = self.request_size // 16
        self._idle: list[tuple[int, Any]] = []
        self._answered = False

    def put(
        self, key: str, data: Iterable[Buffer], *, size: int | None = None, exclusive: bool = False
    ) -> None:
        try:
            put = Put(self._path(key), data, size, exclusive, self.request_size, self._context.progress)
            try:
                self._retry("write", key, put.attempt)
            except BaseException:
                with suppress(Exception), self._borrow() as fs:
                    put.clean_up(fs)
                raise
        except SourceError as wrapper:
            raise wrapper.error from wrapper.error.__cause__

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        path = self._path(key)
        scatter = Scatter(offset, buffers)
        end = offset + scatter.size

        def fetch(start: int, stop: int, fs: Any) -> bytes:
            data = b""
            try:
                data = bytes(fs.cat_file(path, start=start, end=stop))
            finally:
                # For a range past the end, some clients return fewer bytes and others raise, so the size is
                # looked up in both cases.
                if len(data) != stop - start:
                    info = lookup(fs, path)
                    if info is None:
                        raise RequestFailure(Cause.NO_OBJECT, path)
                    if info["size"] is not None and info["size"] < end:
                        raise RequestFailure(Cause.TOO_SHORT, f"it ends at byte {info['size']}")
            if len(data) != stop - start:
                cause = Cause.TRANSIENT if len(data) < stop - start else Cause.OTHER
                raise RequestFailure(cause, f"{len(data)} bytes came for a range of {stop - start}")
            return data

        if not scatter.size and self.stat(key) is None:
            raise explain(RequestFailure(Cause.NO_OBJECT, path), "read", self.where(key), self._given)
        for start in range(offset, end, self.request_size):
            stop = min(end, start + self.request_size)
            scatter.place(memoryview(self._retry("read", key, partial(fetch, start, stop))))
            self._context.progress()

    def list(self, folder: str = "", *, recursive: bool = True) -> Iterator[ObjectInfo]:
        # fsspec's `find` is avoided because it treats a folder that it cannot list as empty.
        path = self._path(folder.removesuffix("/"))
        for entry in self._retry("list", folder, partial(_children, path)):
            key = folder + posixpath.basename(entry["name"].rstrip("/"))
            if entry["type"] == "file":
                yield _describe(key, entry)
            elif entry["type"] != "directory":
                yield from filter(None, [self.stat(key)])
            elif recursive:
                yield from self.list(f"{key}/")
            else:
                yield ObjectInfo(f"{key}/", 0, 0)

    def delete(self, keys: Sequence[str]) -> None:
        def remove(path: str, fs: Any) -> None:
            try:
                fs.rm_file(path)
            except Exception:
                fs.invalidate_cache()
                if lookup(fs, path):
                    raise
            fs.invalidate_cache()
            if lookup(fs, path):
                raise RequestFailure(Cause.OTHER, "it is still there after its removal")

        for key in keys:
            self._retry("delete", key, partial(remove, self._path(key)))
            self._context.progress()
        folders = {key[:end] for key in keys for end, letter in enumerate(key) if letter == "/"}
        for folder in sorted(folders, reverse=True):
            # Removing empty folders is best effort. The folder is listed first because some clients' rmdir is
            # recursive.
            with suppress(Exception), self._borrow() as fs:
                if not _children(self._path(folder), fs):
                    fs.rmdir(self._path(folder))

    def stat(self, key: str) -> ObjectInfo | None:
        path = self._path(key)
        entry = self._retry("look up", key, lambda fs: lookup(fs, path))
        return _describe(key, entry) if entry else None

    def close(self) -> None:
        self._idle.clear()

    def _path(self, key: str) -> str:
        if key.startswith("/") or "\0" in key or ".." in key.split("/"):
            raise BackendError(f"The object name {key!r} points outside {self.uri}.")
        return posixpath.join(self._root, key) if key else self._root

    @contextmanager
    def _borrow(self) -> Iterator[Any]:
        """Lend this thread its own client, as many are not thread-safe. A client that fails is dropped."""
        try:
            pid, fs = self._idle.pop()
        except IndexError:
            pid, fs = 0, None
        if pid != os.getpid():
            fs = self._kind(**{**self._options, "skip_instance_cache": True})
        fs.invalidate_cache()
        fs.dircache.clear()
        yield fs
        self._idle.append((os.getpid(), fs))

    def _retry(self, action: str, key: str, attempt: Callable[[Any], T]) -> T:
        retry_state = RetryState(self._context.timeout, f"A request to {self.uri}", self._context.progress)
        while True:
            try:
                with self._borrow() as fs:
                    result = attempt(fs)
            except (CheckpointError, SourceError):
                raise
            except Exception as error:
                failure = classify(error)
                if action == "write":
                    # The duration of a long upload must not count towards the retry timeout.
                    retry_state.record_activity()
            else:
                self._answered = True
                return result
            try:
                pause = retry_state.pause_after(failure, answered_before=self._answered)
            except RequestFailure:
                raise explain(failure, action, self.where(key), self._given) from None
            time.sleep(pause)


def _children(path: str, fs: Any) -> Sequence[Mapping[str, Any]]:
    try:
        entries = fs.ls(path, detail=True)
    except Exception as error:
        if classify(error).cause is Cause.NO_OBJECT:
            return []
        # Clients fail in many ways when asked to list a file.
        with suppress(Exception):
            if lookup(fs, path):
                return []
        raise
    # Listing a file returns the file itself, and some clients report it as a child of its own path.
    if len(entries) == 1 and entries[0]["name"].endswith(posixpath.basename(path)) and lookup(fs, path):
        return []
    entries = [entry for entry in entries if entry["name"].strip("/") != path.strip("/")]
    return sorted(entries, key=lambda entry: entry["name"])


def _describe(key: str, entry: Mapping[str, Any]) -> ObjectInfo:
    for field in _TIME_FIELDS:
        if (value := entry.get(field)) is not None:
            with suppress(ValueError, TypeError):
                return ObjectInfo(key, int(entry["size"]), _seconds(value))
    # An object of unknown age must never look stale enough to be removed.
    return ObjectInfo(key, int(entry["size"] or 0), time.time())


def _seconds(value: Any) -> float:
    if isinstance(value, str):
        if value.isdigit():
            value = datetime.strptime(value, "%Y%m%d%H%M%S")
        else:
            value = datetime.fromisoformat(value) if value[:1].isdigit() else parsedate_to_datetime(value)
    if isinstance(value, datetime):
        return (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp()
    return float(value)
