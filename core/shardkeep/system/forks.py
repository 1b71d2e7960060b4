"""Keeping Shardkeep's descriptors and file mappings out of forked children, such as data loader workers.

A child that held them would keep deleted checkpoints on the disk, and snapshots in memory, while it lives.

In the child, each descriptor is replaced by one of /dev/null, and each mapping by inaccessible memory.
They are replaced and not closed, because the objects that own them live on in the child. When those close
or unmap, the number or the address must not belong to something else.
"""

import ctypes
import mmap
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol, Self

_LONGEST_DELAY = 2.0
"""Seconds that a fork waits for an open or a close. One that hangs must not stop the program."""
_MAP_FIXED = 0x10
_PROT_NONE = 0


class _File(Protocol):
    def fileno(self) -> int:
        """Negative once it is closed."""


_files: weakref.WeakSet[_File] = weakref.WeakSet()
_mappings: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
_forking = threading.RLock()
_delays: set[object] = set()

# Looked up now: after a fork, the dynamic loader's lock may belong to a thread that no longer exists.
_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_mmap.restype = ctypes.c_void_p


@contextmanager
def forks_delayed() -> Iterator[None]:
    """Make other threads' forks wait for this block, so that no child inherits an unregistered descriptor.

    Many threads may be in such blocks at once. One thread must not nest them.
    """
    token = object()
    try:
        with _forking:
            _delays.add(token)
        yield
    finally:
        _delays.discard(token)


def keep_file_from_forks(file: _File) -> None:
    """Register a file whose descriptor is replaced in forked children, until the file is closed.

    Open, register and close the file inside `forks_delayed`.
    """
    _files.add(file)


def keep_mapping_from_forks(owner: object, address: int) -> None:
    """Register the file mapping that contains `address`, to be replaced in forked children. Linux only.

    The mapping must stay mapped for as long as `owner` is alive.
    """
    _mappings[owner] = address


class Descriptor:
    """A file descriptor that forked children do not inherit. `opener` opens it and returns its number."""

    _number = -1

    def __init__(self, opener: Callable[[], int]) -> None:
        with forks_delayed():
            self._number = opener()
            keep_file_from_forks(self)

    @classmethod
    def temporary(cls, folder: str | None) -> Self:
        """Open a new anonymous temporary file in `folder`."""

        def opener() -> int:
            with tempfile.TemporaryFile(dir=folder) as file:
                return os.dup(file.fileno())

        return cls(opener)

    def fileno(self) -> int:
        return self._number

    def close(self) -> None:
        with forks_delayed():
            self._close()

    def __enter__(self) -> int:
        return self._number

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._close()

    def _close(self) -> None:
        number, self._number = self._number, -1
        if number >= 0:
            os.close(number)


def map_file(descriptor: int) -> mmap.mmap:
    """Map a whole file, shared and writable, such that forked children do not inherit it. Linux only."""
    size = os.fstat(descriptor).st_size
    # Map the file over anonymous memory, because `mmap.mmap(descriptor)` would keep an unregistered duplicate
    # of the descriptor.
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    keep_mapping_from_forks(memory, address)
    flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
    _map_over(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor)
    return memory


def _map_over(address: int, size: int, protection: int, flags: int, descriptor: int) -> None:
    if _mmap(address, size, protection, flags | _MAP_FIXED, descriptor, 0) != address:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def _before_fork() -> None:
    _forking.acquire()
    deadline = time.monotonic() + _LONGEST_DELAY
    while _delays and time.monotonic() < deadline:
        time.sleep(0.0005)


def _in_parent() -> None:
    # The lock is not held if this module was imported while another thread was forking.
    with suppress(RuntimeError):
        _forking.release()


def _in_child() -> None:
    global _forking
    _forking = threading.RLock()
    _delays.clear()
    with suppress(OSError):
        _replace_descriptors([number for file in _files if (number := file.fileno()) >= 0])
    with suppress(OSError):
        _replace_mappings(dict(_mappings))
    _files.clear()
    _mappings.clear()


def _replace_descriptors(numbers: list[int]) -> None:
    if numbers:
        # Read-only, so that a write in the child fails instead of vanishing.
        with open(os.devnull, "rb", buffering=0) as null:
            for number in numbers:
                os.dup2(null.fileno(), number, inheritable=False)


def _replace_mappings(addresses: dict[object, int]) -> None:
    if addresses:
        with open("/proc/self/maps", "rb") as maps:
            rows = [line.split() for line in maps]
        for extent, _, _, _, inode, *_ in rows:
            start, end = (int(bound, 16) for bound in extent.split(b"-"))
            if int(inode) and any(start <= address < end for address in addresses.values()):
                _map_over(start, end - start, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
