"""Filling tensors from stored chunks, with as few reads and copies as the layout allows.

If a stored range is also contiguous in the destination tensor, the store reads straight into the tensor.
Everything else goes through a scratch buffer. When checksums are verified, ranges are widened to whole
blocks, and each block is hashed right after it is read.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import compress
from math import prod

import torch
from msgspec import Struct
from torch import Tensor
from xxhash import xxh3_64, xxh3_64_intdigest

from shardkeep.engine.ranges import Range, coalesce, missing_data_error
from shardkeep.engine.view_reader import StoredPiece, ViewChunk, copy_piece, place_of
from shardkeep.errors import CorruptCheckpointError
from shardkeep.interfaces.format import Chunk, DecodedChunk, RawChunk, Reader, Workers
from shardkeep.interfaces.store import ObjectNotFoundError, ObjectTooShortError, ReadInto, Store
from shardkeep.planner.boxes import Box, Shape
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import dotted
from shardkeep.planner.views import Piece
from shardkeep.tensors.memory import (
    DTYPES,
    address_space,
    allocate,
    allocate_temporary,
    bytes_as_tensor,
    clear,
    copy,
    has_plain_bytes,
    new_buffer,
    tensor_bytes,
)
from shardkeep.tensors.overflow import NARROWING, warn_of_overflow

_MAX_BUFFERS = 1024
_ALIGN = 16
_SMALL = 32 << 10
_STEP = 1 << 20
"""The size of a read that is hashed before the next one. It fits the cache of one core."""
_FILE_REQUEST = 32 << 20
"""The size of a direct read from a local file. Short reads from several threads defeat the readahead."""
_SHARED_WINDOW = 1 << 20
NOWHERE = torch.empty(0, device="meta")
"""The destination of reads that only verify checksums."""


class Fill(Struct, gc=False):
    """A box of a saved tensor, and the destination tensor, which has the shape of that box."""

    entry: Entry
    box: Box
    tensor: Tensor
    pending: int = 0
    """The number of reads for this fill that have not finished."""
    keeps_gaps: bool = False
    """Whether the elements that a view does not define keep their values. Otherwise they become zero."""
    whole: "Fill | None" = None
    """For the fill of one piece of a view, the fill of the view."""


class Move(Struct, gc=False):
    """A strided copy from the scratch buffer to `target`, starting at the chunk's element `first`."""

    target: Tensor
    sizes: Shape
    strides: Shape
    first: int


class Span(Range):
    """Bytes `start` to `start + size` of a chunk, and the fills that need them."""

    chunk: RawChunk
    start: int
    fills: Sequence[Fill]
    moves: Sequence[Move] = ()
    """Computed before the read, because Python is several times slower once a read flushes the CPU caches."""
    at: int = 0
    """The span's position in `into`. Spans share one view, since a view takes more memory than a span."""


Work = list[tuple[Callable[[], None], Sequence[Fill]]]
"""Tasks, each with the fills that it writes to."""


class Reads(Struct):
    """What completes some fills: spans of stored objects, and tasks that decode or copy."""

    spans: list[Span]
    work: Work


class Loader:
    """Reads chunks from one store."""

    def __init__(self, store: Store, workers: Workers, *, verify: bool) -> None:
        self._store = store
        self._workers = workers
        self._verify = verify
        # Direct reads need no extra memory, so only the scratch size is limited by the memory budget.
        self._request = store.request_size
        self._scratch = min(store.request_size, workers.slab)
        self._one_at_a_time = threading.Lock()
        self._spare: list[memoryview] = []
        self._on_device: Tensor | None = None
        """A destination on an accelerator, if there is one. The scratch buffers are then pinned."""
        self._is_local: dict[str, bool] = {}

    def read(self, reader: Reader, fills: Sequence[Fill]) -> None:
        self._workers.run(self.tasks(fills, reader.locate([(fill.entry, fill.box) for fill in fills])))

    def read_box(self, reader: Reader, entry: Entry, box: Box, dtype: str) -> Tensor:
        """Read a box of a saved tensor into a new CPU tensor."""
        return self.read_boxes(reader, [(entry, box, dtype)])[0]

    def read_boxes(self, reader: Reader, wanted: Sequence[tuple[Entry, Box, str]]) -> list[Tensor]:
        fills = [
            Fill(entry, box, allocate_temporary(box.sizes, DTYPES[dtype])) for entry, box, dtype in wanted
        ]
        self.read(reader, [fill for fill in fills if fill.box.numel])
        return [fill.tensor for fill in fills]

    def read_values(self, reader: Reader, entries: Sequence[Entry]) -> list[bytes]:
        """Return the encoded bytes of these value entries."""
        found = reader.values(entries) if entries else []
        stored = [
            (entry, chunk) for entry, chunk in zip(entries, found, strict=True) if isinstance(chunk, RawChunk)
        ]
        fills = [Fill(Entry(e.path, "uint8"), c.box, allocate(c.box.sizes, torch.uint8)) for e, c in stored]
        self._workers.run(self.tasks(fills, [[chunk] for _, chunk in stored]))
        read = (fill.tensor.numpy().tobytes() for fill in fills)
        return [next(read) if isinstance(chunk, RawChunk) else chunk for chunk in found]

    def tasks(self, fills: Sequence[Fill], located: Sequence[Sequence[Chunk]]) -> list[Callable[[], None]]:
        """Return the read tasks that complete `fills` from the chunks in `located`. No fill may be empty."""
        return self.tasks_of(self.plan(fills, located))

    def split_views(
        self, fills: Sequence[Fill], located: Sequence[Sequence[Chunk]]
    ) -> tuple[list[tuple[Fill, Sequence[Chunk]]], Work]:
        """Return the fills that are boxes of stored tensors, with their chunks, and the work for the rest."""
        work: Work = []
        pairs: list[tuple[Fill, Sequence[Chunk]]] = []
        for fill, chunks in zip(fills, located, strict=True):
            if len(chunks) == 1 and type(chunks[0]) is ViewChunk:
                direct, copies = self._split_view(fill, chunks[0])
                pairs += direct
                work += [(task, [fill]) for task in copies]
            else:
                pairs.append((fill, chunks))
        return pairs, work

    def plan(
        self, fills: Sequence[Fill], located: Sequence[Sequence[Chunk]], *, sharing: bool = False
    ) -> Reads:
        """Decide what to read. With `sharing`, a span through scratch stays within its `shared_window`."""
        users: dict[tuple[str, int], tuple[RawChunk, list[Fill]]] = {}
        spans: list[Span] = []
        pairs, work = self.split_views(fills, located)
        space = address_space([fill.tensor for fill, _ in pairs])
        for fill, chunks in pairs:
            tensor = fill.tensor
            if len(chunks) != 1 or chunks[0].box != fill.box:
                self._require_cover(fill, chunks)
            elif (
                isinstance(chunk := chunks[0], RawChunk)
                and tensor.dtype is DTYPES[fill.entry.dtype]
                and has_plain_bytes(tensor)
                and (size := tensor.nbytes) <= self._request
            ):
                # Fast path: the chunk matches the destination byte for byte. With many small tensors, this
                # loop dominates the load time.
                spans.append(
                    Span(chunk.key, chunk.offset, size, space, chunk, 0, (fill,), (), tensor.data_ptr())
                )
                continue
            for chunk in chunks:
                if isinstance(chunk, RawChunk):
                    users.setdefault((chunk.key, chunk.offset), (chunk, []))[1].append(fill)
                elif shared := chunk.box.intersect(fill.box):
                    itemsize = max(fill.tensor.element_size(), ITEMSIZE[fill.entry.dtype])
                    slabs = shared.slabs(self._workers.slab // itemsize)
                    work += [(partial(_decode, chunk, box, fill), [fill]) for box in slabs]
        for chunk, its_fills in users.values():
            for together in self._grouped(chunk, its_fills):
                self._add_spans(spans, chunk, together, sharing)
        return Reads(spans, work)

    def tasks_of(
        self, reads: Reads, done: Callable[[Sequence[Fill]], None] | None = None
    ) -> list[Callable[[], None]]:
        """Return the tasks for `reads`.

        With `done`, each fill's `pending` is raised by its number of reads, and each task ends by calling
        `done` with the fills that it wrote to.
        """
        work = [*reads.work]
        for batch in self.coalesce(reads.spans):
            served: Sequence[Fill] = [fill for span in batch for fill in span.fills] if done else ()
            work.append((partial(self.read_batch, batch), served))
        if done is None:
            return [task for task, _ in work]
        work = [(task, [fill.whole or fill for fill in served]) for task, served in work]
        for _, served in work:
            for fill in served:
                fill.pending += 1
        return [partial(_then, task, done, served) for task, served in work]

    def checks(self, chunks: Sequence[tuple[Entry, RawChunk]]) -> list[tuple[str, Callable[[], None]]]:
        """Return tasks that verify whole chunks' checksums, each with the key of the object it reads."""
        spans: list[Span] = []
        for entry, chunk in chunks:
            self._add_spans(spans, chunk, [Fill(entry, chunk.box, NOWHERE)])
        return [(batch[0].key, partial(self.read_batch, batch)) for batch in self.coalesce(spans)]

    def _split_view(
        self, fill: Fill, chunk: ViewChunk
    ) -> tuple[list[tuple[Fill, Sequence[Chunk]]], list[Callable[[], None]]]:
        """Return a fill for each piece that is a box of its source, and tasks that copy the other pieces."""
        direct, copies = [], list[Callable[[], None]]()
        clears = chunk.has_gaps and not fill.keeps_gaps
        limit = self._workers.slab // max(fill.tensor.element_size(), ITEMSIZE[fill.entry.dtype])
        for stored in chunk.pieces:
            if stored.piece.is_box and not clears:
                box = stored.piece.source_box
                target = place_of(stored.piece, fill.tensor, fill.box).view(box.sizes)
                direct.append((Fill(stored.entry, box, target, whole=fill), stored.chunks))
            else:
                copies += [partial(self._copy, piece, stored, fill) for piece in stored.piece.bounded(limit)]
        # The gaps are cleared with the whole tensor, so that must come before each copy.
        return direct, [partial(_in_turn, [partial(clear, fill.tensor), *copies])] if clears else copies

    def _copy(self, piece: Piece, stored: StoredPiece, fill: Fill) -> None:
        box = piece.source_box
        source = Fill(stored.entry, box, allocate_temporary(box.sizes, fill.tensor.dtype))
        self._workers.run(self.tasks([source], [stored.chunks]))
        copy_piece(piece, source.tensor, fill.tensor, fill.box)

    def is_local(self, key: str) -> bool:
        """Whether an object is a file, which the page cache serves to all ranks of a node."""
        if key not in self._is_local:
            self._is_local[key] = self._store.local_path(key) is not None
        return self._is_local[key]

    def shared_window(self, chunk: RawChunk, itemsize: int) -> int:
        """Return the size of the equal parts into which all ranks divide a chunk, to share its reading."""
        block = self._block_of(chunk, itemsize)
        return max(_SHARED_WINDOW // block, 1) * block

    def verifies(self, chunk: RawChunk) -> bool:
        return self._verify and chunk.checksums is not None

    def _block_of(self, chunk: RawChunk, itemsize: int) -> int:
        return chunk.block if self.verifies(chunk) else itemsize

    def _request_for(self, key: str) -> int:
        return max(self._request, _FILE_REQUEST) if self.is_local(key) else self._request

    def _require_cover(self, fill: Fill, chunks: Sequence[Chunk]) -> None:
        covered = sum(shared.numel for chunk in chunks if (shared := chunk.box.intersect(fill.box)))
        if covered != fill.box.numel:
            raise CorruptCheckpointError(
                f"{self._store.uri} holds {covered} elements of {dotted(fill.entry.path)} where "
                f"{fill.box.numel} are needed (offsets {fill.box.offsets}, sizes {fill.box.sizes})."
            )

    def _grouped(self, chunk: RawChunk, fills: list[Fill]) -> list[list[Fill]]:
        """Split the fills of a chunk into those that are read together.

        A fill that takes one run of the chunk is read alone, and so directly, unless that would read much of
        a checksum block twice.
        """
        if len(fills) == 1:
            return [fills]
        itemsize = ITEMSIZE[fills[0].entry.dtype]
        block = self._block_of(chunk, itemsize)

        def is_alone(fill: Fill) -> bool:
            if (shared := chunk.box.intersect(fill.box)) is None:
                return False
            low, high = (edge * itemsize for edge in shared.span(chunk.box))
            return high - low == shared.numel * itemsize and 16 * (low % block + -high % block) <= high - low

        alone = list(map(is_alone, fills))
        rest = [fill for fill, flag in zip(fills, alone, strict=True) if not flag]
        return [[fill] for fill in compress(fills, alone)] + [rest] * bool(rest)

    def _add_spans(
        self, spans: list[Span], chunk: RawChunk, fills: list[Fill], sharing: bool = False
    ) -> None:
        """Append the spans that copy `chunk` to `fills`, directly if possible and else through scratch."""
        fill = fills[0]
        direct = len(fills) == 1 and fill.tensor.is_cpu and fill.tensor.dtype == DTYPES[fill.entry.dtype]
        if not fill.tensor.is_cpu:
            self._on_device = fill.tensor
        itemsize = ITEMSIZE[fill.entry.dtype]
        block = self._block_of(chunk, itemsize)
        step, window = (
            max(size // block, 1) * block for size in (self._request_for(chunk.key), self._scratch)
        )
        if sharing and not self.is_local(chunk.key):
            window = self.shared_window(chunk, itemsize)
        total = chunk.box.numel * itemsize
        needed = [(fill, shared) for fill in fills if (shared := chunk.box.intersect(fill.box))]
        if not needed:
            return
        strides = tuple(prod(chunk.box.sizes[dim + 1 :]) for dim in range(len(chunk.box.sizes)))

        def add_windows(low: int, high: int) -> None:
            for start in range(low // window * window, high, window):
                stop = min(start + window, high)
                parts = chunk.box.run(max(start, low) // itemsize, stop // itemsize)
                boxes = [(f, s) for part in parts for f, box in needed if (s := part.intersect(box))]
                if not boxes:
                    continue
                edges = [box.span(chunk.box) for _, box in boxes]
                first = min(edge[0] for edge in edges) * itemsize // block * block
                last = min(-(-max(edge[1] for edge in edges) * itemsize // block) * block, total)
                moves = [
                    Move(_part(fill, box), box.sizes, strides, edge[0])
                    for (fill, box), edge in zip(boxes, edges, strict=True)
                    if fill.tensor is not NOWHERE
                ]
                spans.append(
                    Span(chunk.key, chunk.offset + first, last - first, None, chunk, first, fills, moves)
                )

        edges = [box.span(chunk.box) for _, box in needed]
        low, high = min(e[0] for e in edges) * itemsize, max(e[1] for e in edges) * itemsize
        inner_low, inner_high = -(-low // block) * block, high if high == total else high // block * block
        view = None
        if direct and high - low == needed[0][1].numel * itemsize and inner_low < inner_high:
            view = tensor_bytes(_part(*needed[0]))
        if view is None:
            add_windows(low, high)
            return
        if low < inner_low:
            add_windows(low, inner_low)
        for start in range(inner_low, inner_high, step):
            size = min(step, inner_high - start)
            spans.append(
                Span(chunk.key, chunk.offset + start, size, view, chunk, start, fills, at=start - low)
            )
        if inner_high < high:
            add_windows(inner_high, high)

    def coalesce(self, spans: list[Span]) -> list[list[Span]]:
        return coalesce(
            spans,
            max_gap=self._store.max_gap,
            max_request=self._request_for,
            max_scratch=self._scratch,
            max_count=_MAX_BUFFERS,
        )

    def read_batch(self, spans: list[Span], then: Callable[[list[memoryview]], None] | None = None) -> None:
        """Read a batch of spans with one request, verify the checksums, and copy out of scratch.

        `then` gets each span's bytes, which are valid until it returns.
        """
        try:
            # Only `read_into` notices the start of a layer's envelope, at offset 0.
            if (
                then is None
                and spans[0].offset
                and sum(span.size for span in spans) >= len(spans) * _STEP // 4
            ):
                with self._store.open_for_reads(spans[0].key) as read_into:
                    if read_into:
                        self._read_in_steps(spans, read_into)
                        return
            self._read_at_once(spans, then)
        except (ObjectNotFoundError, ObjectTooShortError) as error:
            raise missing_data_error(error, dotted(spans[0].fills[0].entry.path)) from None

    def _read_in_steps(self, spans: list[Span], read_into: ReadInto) -> None:
        """Hash each piece while it is still in the CPU's cache, where hashing is three times as fast."""
        scratch = None
        for span in spans:
            if span.into is None:
                scratch = scratch or self._scratch_for(spans)
                view = scratch[: span.size]
            else:
                view = span.into[span.at : span.at + span.size]
            if not (self._verify and (checksums := span.chunk.checksums)):
                read_into(span.offset, [view])
            else:
                for start in range(0, span.size, span.chunk.block):
                    block, digest = view[start : start + span.chunk.block], xxh3_64()
                    for at in range(0, len(block), _STEP):
                        read_into(span.offset + start + at, [piece := block[at : at + _STEP]])
                        digest.update(piece)
                    if digest.intdigest() != checksums[(span.start + start) // span.chunk.block]:
                        raise self._damaged(span, start)
            if span.moves:
                _scatter(span, view)
        if scratch is not None:
            self._spare.append(scratch)

    def _read_at_once(self, spans: list[Span], then: Callable[[list[memoryview]], None] | None) -> None:
        buffers: list[memoryview] = []
        views: list[memoryview] = []
        scratch = borrowed = None
        position = spans[0].offset
        for span in spans:
            view = None if span.into is None else span.into[span.at : span.at + span.size]
            gap = span.offset - position
            if view is None or gap:
                if scratch is None:
                    scratch = borrowed = self._scratch_for(spans)
                if gap:
                    buffers.append(scratch[:gap])
                    scratch = scratch[-(-gap // _ALIGN) * _ALIGN :]
                if view is None:
                    view, scratch = scratch[: span.size], scratch[-(-span.size // _ALIGN) * _ALIGN :]
            buffers.append(view)
            views.append(view)
            position = span.offset + span.size
        self._store.read_into(spans[0].key, spans[0].offset, buffers)
        # Each hash releases the GIL. For small spans, contention for the GIL would cost more than the
        # hashing, so one thread at a time handles those.
        with self._one_at_a_time if position - spans[0].offset < len(spans) * _SMALL else nullcontext():
            for span, view in zip(spans, views, strict=True):
                if self._verify and (checksums := span.chunk.checksums) is not None:
                    only = len(checksums) == 1 and xxh3_64_intdigest(view) == checksums[0]
                    if not only:
                        self._check(span, view, checksums)
                if span.moves:
                    _scatter(span, view)
        if then:
            then(views)
        if borrowed is not None:
            self._spare.append(borrowed)

    def _scratch_for(self, spans: list[Span]) -> memoryview:
        size = spans[-1].offset + spans[-1].size - spans[0].offset + 2 * _ALIGN * len(spans)
        size -= sum(span.size for span in spans if span.into is not None)
        with suppress(IndexError):
            if len(scratch := self._spare.pop()) >= size:
                return scratch
        return new_buffer(max(size, self._scratch + 2 * _ALIGN * _MAX_BUFFERS), self._on_device)

    def _check(self, span: Span, view: memoryview, checksums: Sequence[int]) -> None:
        block = span.chunk.block
        index = span.start // block
        for start in range(0, span.size, block):
            if xxh3_64_intdigest(view[start : start + block]) != checksums[index]:
                raise self._damaged(span, start)
            index += 1

    def _damaged(self, span: Span, start: int) -> CorruptCheckpointError:
        return CorruptCheckpointError(
            f"{self._store.where(span.key)} is damaged: the block at byte {span.offset + start}, in "
            f"{dotted(span.fills[0].entry.path)}, fails its checksum. Use another copy or an earlier "
            "checkpoint."
        )


def _in_turn(tasks: Sequence[Callable[[], None]]) -> None:
    for task in tasks:
        task()


def _then(task: Callable[[], None], done: Callable[[Sequence[Fill]], None], fills: Sequence[Fill]) -> None:
    task()
    done(fills)


def _part(fill: Fill, box: Box) -> Tensor:
    return fill.tensor if box == fill.box else fill.tensor.detach()[box.within(fill.box)]


def _scatter(span: Span, view: memoryview) -> None:
    flat = bytes_as_tensor(view, DTYPES[span.fills[0].entry.dtype])
    first = span.start // flat.element_size()
    for move in span.moves:
        place(span, move, flat.as_strided(move.sizes, move.strides, move.first - first))


def place(span: Span, move: Move, source: Tensor) -> None:
    warn_of_overflow(source, move.target.dtype, span.fills[0].entry.path)
    copy(move.target, source)


def _decode(chunk: DecodedChunk, box: Box, fill: Fill) -> None:
    target = _part(fill, box).detach()
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        if type(target) is Tensor and target.is_cpu:
            chunk.decode(box, target)
        else:
            host = allocate_temporary(box.sizes, target.dtype, target)
            chunk.decode(box, host)
            copy(target, host)
        # The decoder converts as it writes. An infinity may be a saved one, so decode again to compare.
        if (saved := DTYPES[fill.entry.dtype], target.dtype) in NARROWING and target.isinf().any():
            chunk.decode(box, source := allocate_temporary(box.sizes, saved))
            warn_of_overflow(source, target.dtype, fill.entry.path)
