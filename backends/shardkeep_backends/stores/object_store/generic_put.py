"""Storing one object atomically through an arbitrary fsspec client.

A file system that implements its own rename shows files while they are written, so the object is written
under a temporary name and renamed. Any other is treated as an object store, where a file appears only when it
is committed.
"""

import inspect
import os
import posixpath
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.callbacks import Callback

from shardkeep.backend import BackendError, Buffer
from shardkeep_backends.stores.object_store.failures import Cause, RequestFailure
from shardkeep_backends.stores.object_store.generic_errors import classify, lookup


class SourceError(Exception):
    """Wraps an exception from the caller's data stream, so that it is not retried as a store failure."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Put:
    """One put. It can be retried for a local file or up to `small` bytes, but not for a longer stream."""

    def __init__(
        self,
        path: str,
        data: Iterable[Buffer],
        size: int | None,
        exclusive: bool,
        small: int,
        progress: Callable[[], None],
    ) -> None:
        folder, name = posixpath.split(path)
        self._path = path
        self._temporary = posixpath.join(folder, f".{name[:50]}.{secrets.token_hex(8)}.tmp")
        self._exclusive = exclusive
        self._small = small
        self._progress = progress
        self._file = os.fspath(data) if isinstance(data, os.PathLike) else None
        self._size = os.path.getsize(self._file) if self._file else 0
        self._start = bytearray()
        self._rest: Iterator[Buffer] | None = None
        self._sent = False
        self._written = False
        self._leftover: str | None = None
        if not self._file:
            stream = self._counted(data, size)
            for buffer in stream:
                if self._size > small:
                    self._rest = chain([buffer], stream)
                    break
                self._start += buffer

    def attempt(self, fs: Any) -> None:
        _make_folder(fs, posixpath.dirname(self._path))
        if type(fs).mv is not AbstractFileSystem.mv:
            self._write_and_rename(fs)
        else:
            self._write_in_place(fs)

    def clean_up(self, fs: Any) -> None:
        if self._leftover:
            fs.rm_file(self._leftover)

    def _write_and_rename(self, fs: Any) -> None:
        if self._written and not lookup(fs, self._temporary) and lookup(fs, self._path):
            return  # The rename worked, and its reply was lost.
        if not self._written:
            self._leftover = self._temporary
            self._write(fs, self._temporary, {})
            self._written = True
        fs.invalidate_cache()
        if self._exclusive and lookup(fs, self._path):
            raise RequestFailure(Cause.TAKEN, self._path)
        fs.mv(self._temporary, self._path)

    def _write_in_place(self, fs: Any) -> None:
        exists = lookup(fs, self._path)
        if exists and self._exclusive:
            if self._sent and exists["size"] == self._size and self._is_ours(fs):
                return
            raise RequestFailure(Cause.TAKEN, self._path)
        send = fs.put_file if self._file else fs.pipe_file
        conditional = self._exclusive and "mode" in inspect.signature(send).parameters
        if self._rest and not exists and not self._exclusive:
            self._leftover = self._path
        try:
            self._write(fs, self._path, {"mode": "create"} if conditional else {})
        except FileExistsError:
            raise RequestFailure(Cause.TAKEN, self._path) from None

    def _write(self, fs: Any, path: str, mode: dict[str, str]) -> None:
        repeated, self._sent = self._sent, True
        if self._file:
            callback = Callback(hooks={"progress": lambda *_, **__: self._progress()})
            fs.put_file(self._file, path, callback=callback, **mode)
        elif self._rest is None:
            fs.pipe_file(path, bytes(self._start), **mode)
        elif not repeated:
            # A stream cannot be sent twice, so a second attempt only repeats the size check below.
            try:
                self._stream(fs, path, self._rest)
            except (SourceError, FileExistsError):
                raise
            except Exception as error:
                raise _final(error) from None
        fs.invalidate_cache()
        info = lookup(fs, path)
        if info is None or info["size"] not in (None, self._size):
            stored = info["size"] if info else "none"
            raise RequestFailure(Cause.OTHER, f"{self._size} bytes were sent, and {stored} were stored")

    def _stream(self, fs: Any, path: str, rest: Iterator[Buffer]) -> None:
        deferred = path == self._path
        file = fs.open(path, "wb", block_size=max(self._small, 5 << 20), autocommit=not deferred)
        try:
            file.write(self._start)
            self._start = bytearray()
            for buffer in rest:
                file.write(bytes(buffer))
            file.close()
            if deferred and hasattr(file, "commit"):
                file.commit()
        except BaseException:
            # Closing would publish what was written, and so would garbage collection.
            with suppress(Exception):
                file.discard()
            with suppress(Exception):
                file.closed = True
            raise

    def _is_ours(self, fs: Any) -> bool:
        if not self._file:
            # A stream is only attempted again after it was committed.
            return self._rest is not None or bool(fs.cat_file(self._path) == self._start)
        with open(self._file, "rb") as file:
            return all(
                file.read(self._small)
                == fs.cat_file(self._path, start=start, end=min(self._size, start + self._small))
                for start in range(0, self._size, self._small)
            )

    def _counted(self, data: Iterable[Buffer], size: int | None) -> Iterator[Buffer]:
        try:
            for buffer in data:
                self._size += memoryview(buffer).nbytes
                yield buffer
            if size not in (None, self._size):
                raise BackendError(f"{self._path} was declared as {size} bytes, and got {self._size}.")
        except Exception as error:
            raise SourceError(error) from None


def _make_folder(fs: Any, folder: str) -> None:
    """Try to create a folder. Errors are ignored: a store may have no folders, or else the write fails.

    `makedirs` fails halfway if another writer creates one of the parents first, so it gets a try per level.
    """
    for _ in folder.split("/"):
        try:
            fs.makedirs(folder, exist_ok=True)
            return
        except Exception as error:
            if classify(error).cause is not Cause.OTHER:
                return
            fs.invalidate_cache()


def _final(error: Exception) -> RequestFailure:
    failure = classify(error)
    if failure.cause is Cause.DENIED:
        return failure
    return RequestFailure(
        Cause.OTHER,
        f"streaming failed ({failure.detail}). With the option spool=True, "
        "objects are uploaded from a local file, and failed uploads are repeated",
    )
