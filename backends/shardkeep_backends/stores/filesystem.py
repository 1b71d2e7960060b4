"""The `file` store: a folder on a local or network file system."""

import ctypes
import errno
import os
import re
import secrets
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from shardkeep.backend import (
    Backend,
    BackendError,
    Buffer,
    FileDescriptor,
    ObjectExistsError,
    ObjectInfo,
    ObjectNotFoundError,
    ObjectNotStoredError,
    ObjectTooShortError,
    Store,
    StoreBackend,
    StoreContext,
    hookimpl,
)

_ABSENT = (FileNotFoundError, NotADirectoryError)
_NO_HARD_LINKS = {errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK}
_DEFINITE_FAILURES = {errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EPERM, errno.EROFS, errno.EISDIR}
"""Errors which prove that a rename or link did not happen. After others it may have, as on NFS."""
_NO_RENAME = {errno.ENOSYS, errno.ENOTSUP}
_STALE_AFTER = 24 * 3600.0
_IOV_MAX = 1024
_WRITEBACK_BYTES = 8 << 20
_ADVICE = {
    errno.ENOSPC: "Free some space, or save elsewhere.",
    errno.EDQUOT: "Free some of the quota, or save elsewhere.",
    errno.EACCES: "Check the folder's permissions.",
    errno.EROFS: "Save to a file system that is writable.",
    errno.ENOENT: "Another job may be saving or deleting there.",
    errno.EFBIG: "Raise the limit on the size of a file (ulimit -f), or save elsewhere.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n), or lower the threads option.",
}

_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None) if sys.platform == "linux" else None
_devices_that_rename: set[int] = set()


class FileStore(Store):
    def __init__(self, context: StoreContext) -> None:
        path = os.path.expanduser(context.location)
        if not os.path.isabs(path):
            path = os.path.join(os.getcwd(), path)
        # Resolve ".." with realpath: normpath would give the wrong folder after a symlink.
        self._root = os.path.realpath(path) if ".." in path.split("/") else os.path.normpath(path)
        self._made_root = False
        self._progress = context.progress
        self._syncing = threading.Lock()
        self._unsynced: set[str] | None = None
        """Inside `deferring_sync`, the folders that have gained a file since they were last synced."""
        self._root_entry_synced = False
        self.uri = f"file://{self._root}"

    def put(
        self, key: str, data: Iterable[Buffer], *, size: int | None = None, exclusive: bool = False
    ) -> None:
        with self._atomic_file(key, exclusive) as descriptor:
            self._write(descriptor, key, data)

    @contextmanager
    def put_at(
        self, key: str, size: int, *, exclusive: bool = False, spool_dir: str | None = None
    ) -> Iterator[Callable[[int, Buffer], None]]:
        def write(offset: int, buffer: Buffer) -> None:
            view = memoryview(buffer)
            if not 0 <= offset <= size - view.nbytes:
                raise BackendError(f"A write at byte {offset} lies outside {self.where(key)} ({size} bytes).")
            with self._translate_errors("write", key):
                while view.nbytes:
                    count = os.pwrite(descriptor, view, offset)
                    view, offset = view[count:], offset + count

        with self._atomic_file(key, exclusive) as descriptor:
            with self._translate_errors("write", key):
                os.ftruncate(descriptor, size)
            yield write

    def reuse_object(self, source: Store, source_key: str, key: str) -> int | None:
        """Make a hard link. No file is ever changed in place, so the two names stay equal."""
        assert isinstance(source, FileStore)
        original, path = source.local_path(source_key), self.local_path(key)
        self._require_inside(key)
        try:
            self._make_folder(folder := os.path.dirname(path))
            # Links share their time. With the old one, this save would look abandoned, and could be deleted.
            os.utime(original)
            os.link(os.path.realpath(original), path)
            with _open(path, os.O_RDONLY) as descriptor:
                os.fsync(descriptor)
                size = os.fstat(descriptor).st_size
        except OSError:
            return None
        with self._translate_errors("write", key):
            self._sync_entry(folder)
        return size

    @contextmanager
    def deferring_sync(self) -> Iterator[None]:
        self._unsynced = set()
        try:
            yield
            self._sync_deferred(last=True)
        finally:
            self._unsynced = None

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        with self._opened(key) as read_into:
            read_into(offset, buffers)

    def open_for_reads(
        self, key: str
    ) -> AbstractContextManager[Callable[[int, Sequence[memoryview]], None] | None]:
        # A subclass that overrides `read_into` must see every read.
        return self._opened(key) if type(self).read_into is FileStore.read_into else nullcontext()

    @contextmanager
    def _opened(self, key: str) -> Iterator[Callable[[int, Sequence[memoryview]], None]]:
        def read_into(offset: int, buffers: Sequence[memoryview]) -> None:
            pending = [buffer for buffer in buffers if buffer.nbytes]
            index = 0
            while index < len(pending):
                count = os.preadv(descriptor, pending[index : index + _IOV_MAX], offset)
                if count == 0:
                    size = os.fstat(descriptor).st_size
                    raise ObjectTooShortError(f"{self.where(key)} is truncated: it ends at byte {size}.")
                offset += count
                while count and count >= pending[index].nbytes:
                    count -= pending[index].nbytes
                    index += 1
                if count:
                    pending[index] = pending[index][count:]

        with self._translate_errors("read", key):
            try:
                # O_NONBLOCK keeps the open from hanging if the path is a named pipe.
                file = _open(self.local_path(key), os.O_RDONLY | os.O_NONBLOCK)
            except _ABSENT:
                raise ObjectNotFoundError(f"{self.where(key)} does not exist.") from None
            with file as descriptor:
                yield read_into

    def list(self, folder: str = "", *, recursive: bool = True) -> Iterator[ObjectInfo]:
        return self._list(folder, recursive)

    def _list(self, folder: str, recursive: bool) -> Iterator[ObjectInfo]:
        """Implement `list` without calling `list` or `stat`, so that a subclass's overrides run once per
        listing.
        """
        with self._translate_errors("list", folder):
            try:
                with os.scandir(self.local_path(folder)) as scan:
                    children = sorted(scan, key=lambda child: child.name)
            except _ABSENT:
                return
        for child in children:
            key = folder + child.name
            if not child.is_dir():
                if info := self._stat(key):
                    yield info
            elif not recursive:
                yield ObjectInfo(f"{key}/", 0, 0)
            elif not child.is_symlink():
                yield from self._list(f"{key}/", recursive)

    def delete(self, keys: Sequence[str]) -> None:
        for key in {os.path.dirname(key): key for key in keys}.values():
            self._require_inside(key)
        self._sync_deferred(last=False)
        folders = set()
        for key in keys:
            with self._translate_errors("delete", key), suppress(*_ABSENT):
                os.unlink(self.local_path(key))
                folders.add(os.path.dirname(self.local_path(key)))
        for folder in sorted(folders, reverse=True):
            # Sync the folder, so that the order of delete calls (manifest before data) survives a crash.
            with self._translate_errors("delete from", ""), suppress(*_ABSENT):
                _sync_folder(folder)
            self._remove_empty(folder)

    def stat(self, key: str) -> ObjectInfo | None:
        return self._stat(key)

    def _stat(self, key: str) -> ObjectInfo | None:
        with self._translate_errors("look up", key):
            try:
                status = os.stat(self.local_path(key))
            except _ABSENT:
                return None
        return ObjectInfo(key, status.st_size, status.st_mtime) if stat.S_ISREG(status.st_mode) else None

    def local_path(self, key: str) -> str:
        if key.startswith("/") or "\0" in key or ".." in key.split("/"):
            raise BackendError(f"The object name {key!r} points outside {self.uri}.")
        return os.path.join(self._root, key) if key else self._root

    @contextmanager
    def _atomic_file(self, key: str, exclusive: bool) -> Iterator[int]:
        """Yield a temporary file's descriptor. On success, fsync the file and atomically name it `key`."""
        path = self.local_path(key)
        folder, name = os.path.split(path)
        temporary = _temporary_name(path)
        self._require_inside(key)
        if not key:
            _remove_stale_temporaries(folder, name[:50])
        try:
            with self._translate_errors("write", key, ObjectNotStoredError):
                self._require_rename(path)
                file = self._create(temporary)
            try:
                yield file.fileno()
                with self._translate_errors("write", key, ObjectNotStoredError):
                    os.fsync(file.fileno())
            finally:
                with self._translate_errors("write", key, ObjectNotStoredError):
                    file.close()
            # This raises if the save failed during the fsync, so the file cannot appear after the clean-up.
            self._progress()
            try:
                if exclusive:
                    self._link_exclusive(temporary, key)
                else:
                    os.replace(temporary, path)
            except OSError as error:
                kind = ObjectNotStoredError if error.errno in _DEFINITE_FAILURES else BackendError
                raise self._backend_error(error, "write", key, kind) from error
            with self._translate_errors("write", key):
                if exclusive:
                    with suppress(FileNotFoundError):
                        os.unlink(temporary)
                self._sync_entry(folder)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary)
            self._remove_empty(folder)
            raise

    def _sync_entry(self, folder: str) -> None:
        """Make a new name in `folder` durable: now, or at the end of `deferring_sync`."""
        with self._syncing:
            if (unsynced := self._unsynced) is not None:
                unsynced.add(folder)
        if unsynced is None:
            self._sync_folders([folder])

    def _require_inside(self, key: str) -> None:
        """Raise if a symlinked folder takes `key` outside the root, perhaps into another run's checkpoint."""
        if "/" in key:
            root = os.path.realpath(self._root)
            if os.path.commonpath([root, os.path.realpath(os.path.dirname(self.local_path(key)))]) != root:
                raise BackendError(
                    f"{self.where(key)} lies behind a link that leads out of {self.uri}, so it is not "
                    "deleted or written. Remove the link, or put a copy in its place."
                )

    def _require_rename(self, path: str) -> None:
        """Rename an empty file, once per process and file system, to fail before any data is written."""
        folder = os.path.dirname(path)
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        if (device := os.stat(folder).st_dev) in _devices_that_rename:
            return
        first, second = _temporary_name(path), _temporary_name(path)
        try:
            self._create(first).close()
            os.rename(first, second)
        except OSError as error:
            if error.errno not in _NO_RENAME:
                raise
            while not os.path.ismount(folder):
                folder = os.path.dirname(folder)
            uri = "s3://BUCKET" + self._root.removeprefix(folder.rstrip("/"))
            raise ObjectNotStoredError(
                f"Cannot write to {self.uri}: the file system at {folder} cannot rename a file, so a save "
                "could not be atomic. If it mounts a bucket, as Mountpoint for S3 does, save straight to "
                f"{uri}, where BUCKET is the mounted bucket, with its prefix if it has one."
            ) from error
        finally:
            for probe in (first, second):
                with suppress(OSError):
                    os.unlink(probe)
        _devices_that_rename.add(device)

    def _create(self, path: str) -> FileDescriptor:
        # Retry, because another writer's clean-up may remove the empty folder between mkdir and open.
        for _ in range(8):
            with suppress(FileNotFoundError):
                self._make_folder(os.path.dirname(path))
                return _open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        raise OSError("The folder cannot be created, or is a dangling link")

    def _make_folder(self, folder: str) -> None:
        if os.path.isdir(folder):
            return
        self._make_folder(os.path.dirname(folder))
        with suppress(FileExistsError):
            os.mkdir(folder)
            self._made_root |= folder == self._root
        if folder == self._root:
            self._root_entry_synced = False
        # The entries of the root and the folders below it are synced with the file, by `_sync_folders`.
        if len(folder) < len(self._root):
            _sync_folder(os.path.dirname(folder))

    def _write(self, descriptor: int, key: str, data: Iterable[Buffer]) -> None:
        written = flushed = 0
        for buffer in data:
            view = memoryview(buffer)
            with self._translate_errors("write", key, ObjectNotStoredError):
                while view.nbytes:
                    count = os.write(descriptor, view)
                    written += count
                    view = view[count:]
            if _sync_file_range and written - flushed >= _WRITEBACK_BYTES:
                # Start writeback now, to overlap disk I/O with copying. Durability comes from the later
                # fsync.
                _sync_file_range(descriptor, ctypes.c_int64(flushed), ctypes.c_int64(written - flushed), 2)
                flushed = written

    def _link_exclusive(self, temporary: str, key: str) -> None:
        """Hard-link the temporary file to `key`. Raises `ObjectExistsError` if `key` exists."""
        path = self.local_path(key)
        taken = ObjectExistsError(f"{self.where(key)} already exists.")
        try:
            os.link(temporary, path)
        except FileExistsError:
            # NFS also reports EEXIST when it retransmits a link request that had succeeded.
            if not os.path.samefile(temporary, path):
                raise taken from None
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            # Without hard links (some FUSE mounts), fall back to a check and a rename, which is not atomic.
            if os.path.lexists(path):
                raise taken from None
            os.replace(temporary, path)

    def _sync_folders(self, folders: Iterable[str]) -> None:
        """Fsync each of the folders and their ancestors once, up to the root's parent.

        The ancestors are included because another process may have created them, and not synced them yet.
        """
        chain = set(folders)
        for folder in tuple(chain):
            while len(folder) > len(self._root) or (folder == self._root and not self._root_entry_synced):
                if folder == "/":
                    break
                chain.add(folder := os.path.dirname(folder))
        for folder in sorted(chain, reverse=True):
            _sync_folder(folder)

    def _sync_deferred(self, *, last: bool) -> None:
        with self._syncing, self._translate_errors("write", ""):
            if self._unsynced:
                self._sync_folders(self._unsynced)
                # The root now holds files of this save, so it cannot be replaced without failing the save.
                self._root_entry_synced = True
            if self._unsynced is not None:
                self._unsynced = None if last else set()

    def _remove_empty(self, folder: str) -> None:
        """Remove `folder` and its parents while they are empty. Remove the root only if this store created
        it.
        """
        with suppress(OSError):
            while len(folder) > len(self._root) or (folder == self._root and self._made_root):
                os.rmdir(folder)
                folder = os.path.dirname(folder)

    @contextmanager
    def _translate_errors(
        self, action: str, key: str, kind: type[BackendError] = BackendError
    ) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._backend_error(error, action, key, kind) from error

    def _backend_error(self, error: OSError, action: str, key: str, kind: type[BackendError]) -> BackendError:
        advice = _ADVICE.get(error.errno or 0, "")
        return kind(f"Cannot {action} {self.where(key)}: {error.strerror or error}. {advice}".rstrip())


def _temporary_name(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name[:50]}.{secrets.token_hex(8)}.tmp")


def _open(path: str, flags: int) -> FileDescriptor:
    """Open a descriptor that forked children close, since they would keep a deleted file's space in use."""
    return FileDescriptor(lambda: os.open(path, flags, 0o666))


def _remove_stale_temporaries(folder: str, name: str) -> None:
    """Delete day-old temporary files that killed saves of the single file `name` left in `folder`.

    They lie outside the store's root, so no format can list them to clean up.
    """
    pattern = re.compile(rf"\.{re.escape(name)}\.[0-9a-f]{{16}}\.tmp")
    with suppress(OSError), os.scandir(folder) as scan:
        for child in scan:
            if pattern.fullmatch(child.name) and child.stat().st_mtime < time.time() - _STALE_AFTER:
                os.unlink(child.path)


def _sync_folder(folder: str) -> None:
    try:
        file = _open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except PermissionError:
        return  # This process did not create a folder that it cannot open, so it need not sync it.
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EROFS):
            raise
    finally:
        file.close()


@hookimpl
def shardkeep_backends() -> list[Backend]:
    return [StoreBackend(["file"], FileStore)]
