"""Presenting a range of a stored object as a seekable file, for zipfile and `torch.load`."""

import io
from typing import Any

from shardkeep.backend import Store

_PAGE = 4096


class Window(io.RawIOBase):
    """A read-only file over a range of an object. It caches pages, as a zip index takes many small reads."""

    def __init__(self, store: Store, key: str, start: int, size: int) -> None:
        self._store = store
        self._key = key
        self._start = start
        self._size = size
        self._position = 0
        self._pages: dict[int, bytearray] = {}
        self.error: Exception | None = None
        """The last error from the store. It is kept because torch's reader hides it or reports damage."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]
        try:
            if len(view) > _PAGE:
                self._store.read_into(self._key, self._start + self._position, [view])
            elif view:
                first, skip = divmod(self._position, _PAGE)
                pages = b"".join(map(self.page, range(first, first + -(-(skip + len(view)) // _PAGE))))
                view[:] = pages[skip : skip + len(view)]
        except Exception as error:
            self.error = error
            raise
        self._position += len(view)
        return len(view)

    def page(self, number: int) -> bytearray:
        if number not in self._pages:
            length = min(_PAGE, self._size - number * _PAGE)
            self._pages[number] = self._store.read_range(self._key, self._start + number * _PAGE, length)
        return self._pages[number]

    def prefetch(self, position: int) -> None:
        """Fetch the page that a small read at `position` will need. Thread-safe."""
        if 0 <= position < self._size:
            self.page(position // _PAGE)
