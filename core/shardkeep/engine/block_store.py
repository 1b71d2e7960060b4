"""The store that applies block layers: it writes envelopes, and serves ranged reads from them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from shardkeep.engine import envelope
from shardkeep.engine.envelope import BLOCK, MAGIC, Footer
from shardkeep.errors import BackendError, CheckpointError, CorruptCheckpointError
from shardkeep.interfaces.block_layer import Block, BlockLayer
from shardkeep.interfaces.format import Workers
from shardkeep.interfaces.store import (
    Buffer,
    ObjectInfo,
    ObjectNotFoundError,
    ObjectTooShortError,
    ReadInto,
    Store,
    StoreWrapper,
)

logger = logging.getLogger("shardkeep")

_TAIL = 32 << 10
"""The first read of a footer. It suffices for an object of a few GiB."""


@dataclass(frozen=True)
class _Envelope:
    footer: Footer
    starts: list[int]
    content: memoryview | None = None
    """The whole envelope, if it is in memory."""


class BlockStore(StoreWrapper):
    """Writes through `layers`, and reads each object through the layers that its footer names.

    Every session has one. With no layers it is inactive: it passes all calls on, and only looks at the bytes
    that are read anyway. It becomes active when those start an envelope, so a plain checkpoint costs no
    request. `find` returns an installed layer by its name.
    """

    def __init__(
        self,
        inner: Store,
        layers: Mapping[str, BlockLayer],
        workers: Workers,
        find: Callable[[str], BlockLayer],
    ) -> None:
        super().__init__(inner)
        self.layers = dict(sorted(layers.items(), key=lambda named: named[1].authenticates))
        self.active = bool(layers)
        self._workers = workers
        self._find = find
        self._known = dict(self.layers)
        self._opened: dict[str, tuple[ObjectInfo, _Envelope | None]] = {}
        if layers:
            self.max_gap = max(self.max_gap, BLOCK)

    def put(
        self, key: str, data: Iterable[Buffer], *, size: int | None = None, exclusive: bool = False
    ) -> None:
        self._opened.pop(key, None)
        if not self.layers:
            self.inner.put(key, data, size=size, exclusive=exclusive)
        elif key.endswith(".json") or (size is not None and size < BLOCK):
            whole = b"".join(map(bytes, self._encoded(key, data, size)))
            whole = envelope.wrap_in_json(whole) if key.endswith(".json") else whole
            self.inner.put(key, [whole], size=len(whole), exclusive=exclusive)
        else:
            self.inner.put(key, self._encoded(key, data, size), exclusive=exclusive)

    @contextmanager
    def put_at(
        self, key: str, size: int, *, exclusive: bool = False, spool_dir: str | None = None
    ) -> Iterator[Callable[[int, Buffer], None]]:
        put_at = super().put_at if self.layers else self.inner.put_at
        with put_at(key, size, exclusive=exclusive, spool_dir=spool_dir) as write:
            yield write

    def reuse_object(self, source: Store, source_key: str, key: str) -> int | None:
        assert isinstance(source, BlockStore)
        found = source._open(source_key) if source.active else None
        applied = dict(found.footer.layers) if found else {}
        if list(applied) != list(self.layers):
            return None
        for name, layer in self.layers.items():
            # An authenticating layer binds the blocks to the object's name.
            if not layer.is_current(applied[name]) or (
                layer.authenticates and _name(key) != _name(source_key)
            ):
                return None
        return self.inner.reuse_object(source.inner, source_key, key)

    def read(self, key: str, *, limit: int) -> bytearray:
        # Base64 and the layers may make an object longer than its content.
        stored = self.inner.read(key, limit=2 * limit + BLOCK if self.active else limit)
        if not envelope.starts_envelope(stored) and not envelope.ends_envelope(stored):
            self._require_authenticated(key, ())
            size, found = len(stored), None
        else:
            self.active = True
            found = self._parse(key, stored)
            size = found.footer.size
        if size > limit:
            raise CorruptCheckpointError(f"{self.where(key)} has {size} bytes; the limit is {limit}.")
        if found is None:
            return stored
        self._decode_into(key, found, 0, [memoryview(data := bytearray(size))])
        return data

    def open_for_reads(self, key: str) -> AbstractContextManager[ReadInto | None]:
        return self.inner.open_for_reads(key) if not self.active else nullcontext()

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        if not self.active:
            self.inner.read_into(key, offset, buffers)
            if offset or not buffers or not envelope.starts_envelope(buffers[0]):
                return
            self.active = True
        if found := self._open(key):
            self._decode_into(key, found, offset, buffers)
        else:
            self._require_authenticated(key, ())
            self.inner.read_into(key, offset, buffers)

    def list(self, folder: str = "", *, recursive: bool = True) -> Iterable[ObjectInfo]:
        listing = self.inner.list(folder, recursive=recursive)
        if not self.active:
            return listing
        return self._workers.run([partial(self._with_plain_size, info) for info in listing])

    def stat(self, key: str) -> ObjectInfo | None:
        info = self.inner.stat(key)
        return self._with_plain_size(info) if info and self.active else info

    def local_path(self, key: str) -> str | None:
        return super().local_path(key) if self.active else self.inner.local_path(key)

    def _encoded(self, key: str, data: Iterable[Buffer], size: int | None) -> Iterator[Buffer]:
        begun = [(name, layer.begin()) for name, layer in self.layers.items()]
        lengths, offset = [], 0
        yield MAGIC
        for plain in envelope.blocks_of(data):
            view, after_each = plain, []
            for name, parameters in begun:
                block = Block(_name(key), parameters, offset, len(plain) < BLOCK)
                most = len(view) + envelope.MAX_GROWTH
                view = memoryview(self.layers[name].encode(view, block)).cast("B")
                if len(view) > most:
                    raise BackendError(f"The {name} layer made a block of {self.where(key)} too long.")
                after_each.append(len(view))
            lengths.append(after_each)
            offset += len(plain)
            yield view
        if size not in (None, offset):
            raise BackendError(f"{self.where(key)} was declared as {size} bytes, and got {offset}.")
        yield envelope.closing_bytes(Footer(begun, BLOCK, offset, lengths))

    def _with_plain_size(self, info: ObjectInfo) -> ObjectInfo:
        try:
            found = self._open(info.key, info) if info.size else None
        except (ObjectNotFoundError, CorruptCheckpointError):
            # A listing must go on. A read of the object reports what is wrong with it.
            return info
        return replace(info, size=found.footer.size) if found else info

    def _open(self, key: str, info: ObjectInfo | None = None) -> _Envelope | None:
        """Return an object's envelope, or None if it is plain. A cached one is used unless `info` differs."""
        if (cached := self._opened.get(key)) and info in (None, cached[0]):
            return cached[1]
        if (info := info or self.inner.stat(key)) is None:
            raise ObjectNotFoundError(f"{self.where(key)} does not exist.")
        start = max(info.size - _TAIL, 0)
        tail, found = self.inner.read_range(key, start, info.size - start), None
        if start and tail.endswith(MAGIC):
            length = envelope.closing_length(tail)
            with self._as_damage(key):
                if length > min(info.size, envelope.MAX_FOOTER):
                    raise ValueError("its footer has an impossible length")
                closing = (
                    tail if length <= len(tail) else self.inner.read_range(key, info.size - length, length)
                )
                footer = envelope.parse_footer(closing[-length:], info.size, self.where(key))
            found = _Envelope(footer, footer.starts())
        elif envelope.ends_envelope(tail):
            found = self._parse(key, self.inner.read(key, limit=info.size) if start else tail)
        elif envelope.starts_envelope(
            self.inner.read_range(key, 0, len(envelope.JSON_START)) if start else tail
        ):
            raise self._damaged(key, "its end is missing")
        self._opened[key] = info, found
        return found

    def _parse(self, key: str, stored: Buffer) -> _Envelope:
        with self._as_damage(key):
            content = envelope.unwrap(stored)
            closing = content[-envelope.closing_length(content) :]
            footer = envelope.parse_footer(closing, len(content), self.where(key))
        return _Envelope(footer, footer.starts(), content)

    def _decode_into(self, key: str, found: _Envelope, offset: int, buffers: Sequence[memoryview]) -> None:
        footer, end = found.footer, offset + sum(map(len, buffers))
        self._require_authenticated(key, [name for name, _ in footer.layers])
        if end > footer.size:
            raise ObjectTooShortError(f"{self.where(key)} is truncated: it ends at byte {footer.size}.")
        # A read that reaches the end also decodes an empty last block, which shows that nothing was cut off.
        numbers = range(offset // footer.block, (end - (end < footer.size)) // footer.block + 1)
        targets = (buffer for buffer in buffers if len(buffer))
        target = memoryview(b"")
        for number, stored in self._stored_blocks(key, found, numbers):
            start = number * footer.block
            plain = self._decoded(key, footer, number, stored)[max(offset - start, 0) : end - start]
            while plain:
                target = target or next(targets)
                count = min(len(target), len(plain))
                target[:count] = plain[:count]
                target, plain = target[count:], plain[count:]

    def _stored_blocks(self, key: str, found: _Envelope, numbers: range) -> Iterator[tuple[int, memoryview]]:
        """Yield these blocks. They are read in requests of the store's size, into one buffer."""
        starts, buffer = found.starts, bytearray()
        count = max(min(self.inner.request_size, self._workers.slab) // found.footer.block, 1)
        for first in numbers[::count]:
            batch = range(first, min(first + count, numbers.stop))
            low, high = starts[batch.start], starts[batch.stop]
            if found.content is not None:
                data = found.content[low:high]
            else:
                buffer = buffer if len(buffer) >= high - low else bytearray(high - low + envelope.MAX_GROWTH)
                self.inner.read_into(key, low, [data := memoryview(buffer)[: high - low]])
            for number in batch:
                yield number, data[starts[number] - low : starts[number + 1] - low]

    def _decoded(self, key: str, footer: Footer, number: int, view: memoryview) -> memoryview:
        sizes = [footer.plain_length(number), *footer.lengths[number][:-1]]
        for (name, parameters), size in zip(reversed(footer.layers), reversed(sizes), strict=True):
            layer = self._layer(name, key)
            block = Block(_name(key), parameters, number * footer.block, sizes[0] < footer.block)
            with self._as_damage(key):
                view = memoryview(layer.decode(view, size, block)).cast("B")
                if len(view) != size:
                    raise ValueError(f"a block decodes to {len(view)} bytes, and should have {size}")
        return view

    def _layer(self, name: str, key: str) -> BlockLayer:
        if name not in self._known:
            try:
                layer = self._known[name] = self._find(name)
            except CheckpointError as error:
                raise type(error)(
                    f"{self.where(key)} was saved through the layer {name[:50]!r}. {error}"
                ) from None
            if layer.authenticates:
                logger.warning(
                    "%s was saved through the %s layer, which this URI does not name. The layer is used to "
                    "read it, but a save to this URI would go without it.",
                    *(self.uri, name),
                )
        return self._known[name]

    def _require_authenticated(self, key: str, applied: Sequence[str]) -> None:
        for name, layer in self.layers.items():
            if layer.authenticates and name not in applied:
                raise CheckpointError(
                    f"{self.where(key)} was not saved through the {name} layer, which therefore cannot vouch "
                    "for it. If you trust it, read it with a URI that lacks the layer."
                )

    @contextmanager
    def _as_damage(self, key: str) -> Iterator[None]:
        try:
            yield
        except ValueError as reason:
            raise self._damaged(key, reason) from None

    def _damaged(self, key: str, reason: object) -> CorruptCheckpointError:
        return CorruptCheckpointError(
            f"{self.where(key)} is damaged: {reason}. Use another copy or an earlier checkpoint."
        )


def _name(key: str) -> str:
    return key.rpartition("/")[2]
