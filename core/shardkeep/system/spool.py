"""Local temporary files in which objects are built before they are uploaded."""

import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from shardkeep.errors import BackendError
from shardkeep.system.forks import Descriptor
from shardkeep.system.working_directory import IS_GONE, working_directory

_CHUNK = 1 << 20
_DESCRIPTORS = "/proc/self/fd"


class SpoolFile:
    """A temporary file that can be written at any offset.

    It is both an iterable of buffers and a `PathLike`, so `Store.put` can stream it or upload it by path.
    """

    def __init__(self, descriptor: int, path: str, size: int | None, purpose: str, folder: str) -> None:
        self._descriptor = descriptor
        self._path = path
        self._size = size
        self._purpose = purpose
        self._folder = folder
        self.progress: Callable[[], None] = lambda: None

    def write(self, offset: int, buffer: bytes | bytearray | memoryview) -> None:
        view = memoryview(buffer)
        if offset < 0 or (self._size is not None and offset + view.nbytes > self._size):
            raise BackendError(f"A write at byte {offset} lies outside {self._purpose} ({self._size} bytes).")
        with _as_backend_error(self._purpose, self._folder):
            while view.nbytes:
                count = os.pwrite(self._descriptor, view, offset)
                view, offset = view[count:], offset + count

    def __iter__(self) -> Iterator[memoryview]:
        buffer, offset = memoryview(bytearray(_CHUNK)), 0
        while True:
            with _as_backend_error(self._purpose, self._folder):
                count = os.preadv(self._descriptor, [buffer], offset)
            if not count:
                return
            self.progress()
            yield buffer[:count]
            offset += count

    def __fspath__(self) -> str:
        return self._path


@contextmanager
def spool_file(purpose: str, size: int | None, folder: str | None) -> Iterator[SpoolFile]:
    """Yield a temporary file in `folder`, with `size` bytes reserved if `size` is given.

    `purpose` names the object in error messages.
    """
    with ExitStack() as stack:
        with _as_backend_error(purpose, folder or "the temporary directory"):
            folder = os.path.expanduser(folder) if folder else tempfile.gettempdir()
            if not os.path.isabs(folder) and working_directory() is None:
                raise OSError(IS_GONE)
            os.makedirs(folder, exist_ok=True)
            if os.path.isdir(_DESCRIPTORS):
                # A file with no name is freed even when the job is killed.
                descriptor = stack.enter_context(Descriptor.temporary(folder))
                path = f"{os.path.realpath(_DESCRIPTORS)}/{descriptor}"
            else:
                path = os.path.join(os.path.abspath(folder), f"shardkeep-{secrets.token_hex(8)}")
                flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
                descriptor = stack.enter_context(Descriptor(lambda: os.open(path, flags, 0o600)))
                stack.callback(os.unlink, path)
            if size:
                _reserve(descriptor, size, folder)
        yield SpoolFile(descriptor, path, size, purpose, folder)


def _reserve(descriptor: int, size: int, folder: str) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise OSError(errno.ENOSPC, f"it needs {size:,} bytes, and {free:,} are free")
    os.ftruncate(descriptor, size)
    # Allocate the space now, because other threads and ranks may fill the same disk after the check above.
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise


@contextmanager
def _as_backend_error(purpose: str, folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BackendError(
            f"Cannot build {purpose} in {folder} before its upload: {error.strerror or error}. "
            "Set the option spool_dir to a writable folder with enough free space."
        ) from error
