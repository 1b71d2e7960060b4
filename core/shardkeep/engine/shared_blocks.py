"""Reading each block of a remote checkpoint on one rank, when several ranks need a part of it.

A rank that needs a few columns of stored rows must still fetch and hash whole blocks. So it asks one rank of
its subgroup for its parts of each such *window* of a chunk. All ranks derive that rank from the window's
position. It reads the window once, verifies it, and sends each asker its parts. A request describes the
window in full, so the result is right even if the ranks were to choose different readers.
"""

import threading
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import msgspec
from msgspec import Struct

from shardkeep.coordinator.operation import POLL, Operation
from shardkeep.engine.reading import NOWHERE, Fill, Loader, Reads, Span, place
from shardkeep.engine.workers import Pool
from shardkeep.interfaces.format import RawChunk
from shardkeep.interfaces.layer import Calls, Channel
from shardkeep.interfaces.store import Store
from shardkeep.planner.boxes import Shape, whole
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import dotted
from shardkeep.tensors.memory import DTYPES, bytes_as_tensor, copy, new_buffer

SUBGROUP_SIZE = 16
"""Consecutive ranks share their reads, since tensor parallelism usually spans those."""
_STRIPE = 8 << 20
"""The windows in this many bytes of an object have one reader, which can merge their requests."""
_MIN_WASTE = 1 << 20
_ALIGN = 16
_RECEIVERS = 2


class _Window(Struct, frozen=True, array_like=True, gc=False):
    key: str
    offset: int
    size: int
    block: int
    checksums: tuple[int, ...] | None
    dtype: str
    label: str


class _Wanted(Struct, array_like=True, gc=False):
    number: int
    """The position of the span in the asker's list."""
    window: _Window
    parts: list[tuple[Shape, Shape, int]]
    """The sizes, the strides and the first element of each part, within the window."""


class _Request(Struct, array_like=True, tag=True):
    wanted: list[_Wanted]


class _Delivery(Struct, array_like=True, tag=True):
    """Announces a message with the parts of these spans."""

    numbers: list[int]
    size: int


_decode = msgspec.msgpack.Decoder(_Request | _Delivery).decode


class SharedBlocks:
    """One rank's side of one load."""

    def __init__(self, operation: Operation, workers: Pool, store: Store) -> None:
        self._operation = operation
        self._workers = workers
        self._loader = Loader(store, workers, verify=True)
        first = operation.rank // SUBGROUP_SIZE * SUBGROUP_SIZE
        self.subgroup = tuple(range(first, min(first + SUBGROUP_SIZE, operation.size)))
        self._spans: list[Span] = []
        self._requests: dict[int, list[_Wanted]] = {}
        self._arrived = threading.Condition()
        self._slots = threading.Semaphore(_RECEIVERS)

    def is_worthwhile(self, reads: Sequence[Reads]) -> bool:
        """Whether this rank alone would read a tenth more than it needs."""
        spans = [span for each in reads for span in each.spans]
        waste = sum(span.size - _needed(span) for span in spans if self._is_wasteful(span))
        return waste >= _MIN_WASTE and 11 * waste > sum(span.size for span in spans)

    def take(self, reads: Sequence[Reads]) -> None:
        """Remove the spans that `run` will fill from `reads`."""
        for each in reads if len(self.subgroup) > 1 else ():
            spans, each.spans = each.spans, []
            for span in spans:
                (self._spans if self._is_wasteful(span) else each.spans).append(span)

    def run(self, loader: Loader) -> None:
        """Collective over the subgroup. `loader` is the one that planned the spans."""
        if len(self.subgroup) > 1:
            # Leaving the block waits until every other rank has sent all its parts.
            with self._operation.connected(self.subgroup, self._answer) as calls:
                self._workers.run(self._operation.watch(partial(self._exchange_requests, calls, loader)))

    def _is_wasteful(self, span: Span) -> bool:
        return bool(span.moves) and not self._loader.is_local(span.key) and _needed(span) < span.size

    def _exchange_requests(self, calls: Calls, loader: Loader) -> list[Callable[[], None]]:
        """Return a task for each request to the store that falls to this rank."""
        by_reader: dict[int, list[_Wanted]] = {rank: [] for rank in self.subgroup}
        for number, span in enumerate(self._spans):
            wanted = _wanted(number, span, loader)
            stripe = zlib.crc32(span.key.encode(errors="replace")) + wanted.window.offset // _STRIPE
            by_reader[self.subgroup[stripe % len(self.subgroup)]].append(wanted)
        self._requests[self._operation.rank] = by_reader.pop(self._operation.rank)
        for rank, its in by_reader.items():
            with calls.call(rank, msgspec.msgpack.encode(_Request(its))):
                pass
        with self._arrived:
            while len(self._requests) < len(self.subgroup):
                self._arrived.wait(POLL)
                self._operation.raise_if_failed()
        askers: dict[_Window, list[tuple[int, _Wanted]]] = {}
        for rank, its in self._requests.items():
            for wanted in its:
                askers.setdefault(wanted.window, []).append((rank, wanted))
        spans = [*map(_span_of, askers)]
        asked = dict(zip(map(id, spans), askers.values(), strict=True))
        return [
            partial(self._loader.read_batch, batch, partial(self._send, calls, [asked[id(s)] for s in batch]))
            for batch in self._loader.coalesce(spans)
        ]

    def _send(self, calls: Calls, asked: list[list[tuple[int, _Wanted]]], views: list[memoryview]) -> None:
        by_rank: dict[int, list[tuple[_Wanted, memoryview]]] = {}
        for askers, view in zip(asked, views, strict=True):
            for rank, wanted in askers:
                by_rank.setdefault(rank, []).append((wanted, view))
        for wanted, view in by_rank.pop(self._operation.rank, ()):
            span, flat = self._spans[wanted.number], bytes_as_tensor(view, DTYPES[wanted.window.dtype])
            for move, part in zip(span.moves, wanted.parts, strict=True):
                place(span, move, flat.as_strided(*part))
        for rank, its in by_rank.items():
            message = _packed(its)
            delivery = _Delivery([wanted.number for wanted, _ in its], len(message))
            with calls.call(rank, msgspec.msgpack.encode(delivery)) as channel:
                channel.send(message)

    def _answer(self, rank: int, request: bytes, channel: Channel) -> None:
        if isinstance(message := _decode(request), _Request):
            with self._arrived:
                self._requests[rank] = message.wanted
                self._arrived.notify_all()
            return
        with self._slots:
            channel.receive(rest := new_buffer(message.size, self._spans[message.numbers[0]].fills[0].tensor))
            for span in (self._spans[number] for number in message.numbers):
                dtype = span.fills[0].entry.dtype
                for move in span.moves:
                    size = prod(move.sizes) * ITEMSIZE[dtype]
                    place(span, move, bytes_as_tensor(rest[:size], DTYPES[dtype]).view(move.sizes))
                    rest = rest[_aligned(size) :]


def _needed(span: Span) -> int:
    return sum(prod(move.sizes) for move in span.moves) * ITEMSIZE[span.fills[0].entry.dtype]


def _wanted(number: int, span: Span, loader: Loader) -> _Wanted:
    entry, chunk = span.fills[0].entry, span.chunk
    itemsize = ITEMSIZE[entry.dtype]
    length = loader.shared_window(chunk, itemsize)
    start = span.start // length * length
    size = min(length, chunk.box.numel * itemsize - start)
    checksums = None
    if chunk.checksums is not None and loader.verifies(chunk):
        checksums = tuple(chunk.checksums[start // chunk.block : -(-(start + size) // chunk.block)])
    window = _Window(
        span.key, chunk.offset + start, size, chunk.block, checksums, entry.dtype, dotted(entry.path)
    )
    return _Wanted(number, window, [(m.sizes, m.strides, m.first - start // itemsize) for m in span.moves])


def _span_of(window: _Window) -> Span:
    """Return a span that reads and verifies a window, and copies nothing."""
    chunk = RawChunk(whole(()), window.key, window.offset, window.checksums, window.block)
    fill = Fill(Entry((window.label,), window.dtype), chunk.box, NOWHERE)
    return Span(window.key, window.offset, window.size, None, chunk, 0, [fill])


def _packed(pieces: list[tuple[_Wanted, memoryview]]) -> memoryview:
    """Return the wanted parts of each window's bytes, one after another."""
    sources = [
        flat.as_strided(*part)
        for wanted, view in pieces
        for flat in [bytes_as_tensor(view, DTYPES[wanted.window.dtype])]
        for part in wanted.parts
    ]
    rest = message = new_buffer(sum(_aligned(source.nbytes) for source in sources))
    for source in sources:
        copy(bytes_as_tensor(rest[: source.nbytes], source.dtype).view(source.shape), source)
        rest = rest[_aligned(source.nbytes) :]
    return message


def _aligned(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN
