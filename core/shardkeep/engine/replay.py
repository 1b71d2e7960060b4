"""Opening a checkpoint once for a whole group.

One rank opens it and records what the store answered. The others open it from that record, so every
rank sees the same version, and the manifest is read from storage once, whatever the format.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import msgspec
from msgspec import Struct, field

from shardkeep.interfaces.store import Buffer, ObjectInfo, ReadInto, Store, TransparentWrapper

_MAX_RECORD = 256 << 20
_WHOLE = -1


class _Recording(Struct):
    reads: dict[tuple[str, int, int], bytes] = field(default_factory=dict)
    stats: dict[str, ObjectInfo | None] = field(default_factory=dict)
    listings: dict[tuple[str, bool], list[ObjectInfo]] = field(default_factory=dict)


class ReplayStore(TransparentWrapper):
    """Passes calls to the inner store. Between `start` and `stop` it records and replays the answers."""

    def __init__(self, inner: Store) -> None:
        super().__init__(inner)
        self._record: _Recording | None = None
        self._size = 0

    def start(self, recorded: bytes | None = None) -> None:
        """Until `stop`, serve reads, stats and listings from `recorded`, another rank's result of `stop`.

        All other requests go to the inner store, and are recorded.
        """
        self._record = msgspec.msgpack.decode(recorded, type=_Recording) if recorded else _Recording()

    def forget(self) -> None:
        """Drop the answers that have been recorded so far."""
        self._record = self._record and _Recording()

    def stop(self) -> bytes:
        record, self._record = self._record, None
        return msgspec.msgpack.encode(record)

    def open_for_reads(self, key: str) -> AbstractContextManager[ReadInto | None]:
        return self.inner.open_for_reads(key) if self._record is None else nullcontext()

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        record = self._record
        if record is None or len(buffers) != 1:
            self.inner.read_into(key, offset, buffers)
            return
        request = (key, offset, len(buffers[0]))
        if request in record.reads:
            buffers[0][:] = record.reads[request]
            return
        self.inner.read_into(key, offset, buffers)
        self._size += len(buffers[0])
        if self._size <= _MAX_RECORD:
            record.reads[request] = bytes(buffers[0])

    def read(self, key: str, *, limit: int) -> bytearray:
        if self._record is None:
            return self.inner.read(key, limit=limit)
        request = (key, _WHOLE, limit)
        if request in self._record.reads:
            return bytearray(self._record.reads[request])
        data = self.inner.read(key, limit=limit)
        self._record.reads[request] = bytes(data)
        return data

    @contextmanager
    def put_at(
        self, key: str, size: int, *, exclusive: bool = False, spool_dir: str | None = None
    ) -> Iterator[Callable[[int, Buffer], None]]:
        with self.inner.put_at(key, size, exclusive=exclusive, spool_dir=spool_dir) as write:
            yield write

    def stat(self, key: str) -> ObjectInfo | None:
        if self._record is None:
            return self.inner.stat(key)
        if key not in self._record.stats:
            self._record.stats[key] = self.inner.stat(key)
        return self._record.stats[key]

    def list(self, folder: str = "", *, recursive: bool = True) -> Iterable[ObjectInfo]:
        if self._record is None:
            return self.inner.list(folder, recursive=recursive)
        if (folder, recursive) not in self._record.listings:
            self._record.listings[folder, recursive] = [*self.inner.list(folder, recursive=recursive)]
        return self._record.listings[folder, recursive]
