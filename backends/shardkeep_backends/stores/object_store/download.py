"""Receiving a range of an object into the caller's buffers, over as many attempts as it takes."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from shardkeep_backends.stores.object_store.failures import Cause, RequestFailure
from shardkeep_backends.stores.object_store.retry import RetryState

_RECEIVE_SIZE = 256 << 10


@dataclass(frozen=True)
class Download:
    """A reply whose body has not been read yet."""

    read: Callable[[int], Awaitable[bytes]]
    start: int
    total: int | None
    """The size of the whole object."""
    version: str | None

    @classmethod
    def of(
        cls,
        read: Callable[[int], Awaitable[bytes]],
        content_range: str | None,
        length: int | None,
        version: str | None,
    ) -> "Download":
        found = re.fullmatch(r"bytes (\d+)--?\d+/(\d+|\*)", content_range or "")
        if found is None:
            return cls(read, 0, length, version)
        return cls(read, int(found[1]), None if found[2] == "*" else int(found[2]), version)


class Scatter:
    """Copies a downloaded range into a list of buffers, and tracks where a retry must resume."""

    def __init__(self, offset: int, buffers: Sequence[memoryview]) -> None:
        self._offset = offset
        self._buffers = [buffer.cast("B") for buffer in buffers if buffer.nbytes]
        self.size = sum(map(len, self._buffers))
        self._version: str | None = None
        self._received = self._index = self._filled = 0

    def missing(self) -> str:
        """Return the Range header for the bytes that have not arrived yet."""
        return f"bytes={self._offset + self._received}-{self._offset + self.size - 1}"

    async def receive(self, download: Download, retry_state: RetryState) -> None:
        if self._received and download.version != self._version:
            self._received = self._index = self._filled = 0
            raise RequestFailure(Cause.TRANSIENT, "the object was replaced while it was being read")
        self._version = download.version
        if download.total is not None and download.total < self._offset + self.size:
            raise RequestFailure(Cause.TOO_SHORT, f"it ends at byte {download.total}")
        if download.start != self._offset + self._received:
            raise RequestFailure(Cause.OTHER, "the server ignored the range of bytes that was asked for")
        while self._received < self.size:
            chunk = await download.read(min(_RECEIVE_SIZE, self.size - self._received))
            if not chunk:
                raise RequestFailure(
                    Cause.TRANSIENT, f"the reply ended after {self._received} of {self.size} bytes"
                )
            self.place(memoryview(chunk))
            retry_state.record_progress()

    def place(self, chunk: memoryview) -> None:
        """Copy the next bytes of the range into the buffers."""
        self._received += len(chunk)
        while chunk:
            buffer = self._buffers[self._index]
            count = min(len(chunk), len(buffer) - self._filled)
            buffer[self._filled : self._filled + count] = chunk[:count]
            chunk = chunk[count:]
            self._filled += count
            if self._filled == len(buffer):
                self._index, self._filled = self._index + 1, 0
