"""Converting a checkpoint to another format or store, a slab at a time."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from msgspec.structs import replace
from torch import Tensor
from torch.distributed import ProcessGroup

from shardkeep.coordinator.group import alone, coordinator_of
from shardkeep.coordinator.peers import Handler, Peers
from shardkeep.engine.items import tensor_item, value_item
from shardkeep.engine.job import Job
from shardkeep.engine.reading import Loader
from shardkeep.errors import CheckpointError
from shardkeep.interfaces.format import OwnState, Reader, WriteItem
from shardkeep.operations.averaging import Average, Input
from shardkeep.operations.layout import modules_of, plan_conversion, with_declared_dtypes
from shardkeep.operations.marks import read_marks, save_name, with_marks
from shardkeep.operations.progress import Progress
from shardkeep.operations.save import PlannedSave, require_storable, write_save
from shardkeep.operations.session import Session
from shardkeep.planner.balance import balance
from shardkeep.planner.boxes import Box, whole
from shardkeep.planner.casting import warn_of_idle_patterns
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import dotted
from shardkeep.planner.layouts import replicated
from shardkeep.planner.merge import root_in
from shardkeep.planner.selection import Selection, select
from shardkeep.planner.transforms import Transforms, parse_transforms
from shardkeep.registry.target import resolve
from shardkeep.registry.uri import UriLike
from shardkeep.reports import SaveReport, Stopwatch
from shardkeep.state.nesting import walk_own


def convert(
    src: UriLike | Sequence[UriLike],
    dst: UriLike,
    *,
    keys: str | Iterable[str] | None = None,
    subtree: str | None = None,
    dtype: object = None,
    transforms: Transforms = (),
    model: object = None,
    overwrite: bool,
    group: ProcessGroup | None = None,
    timeout: float,
    src_options: Mapping[str, Any] | None,
    dst_options: Mapping[str, Any] | None,
    progress: Progress | None = None,
    notes: Mapping[str, Any] | None = None,
    confirm: Callable[[], None] = lambda: None,
) -> SaveReport:
    """`notes` are committed in place of the source's. `confirm` may raise to cancel the commit."""
    clock = Stopwatch()
    coordinator = alone() if group is None else coordinator_of(group)
    with coordinator.begin("convert", timeout) as operation, ExitStack() as stack:
        parsed = parse_transforms(transforms)
        uris: Sequence[Any] = src if isinstance(src, list | tuple) else [src]
        if not uris:
            raise CheckpointError("src is an empty list, so there is nothing to convert.")
        options = _with(src_options, dst_options, dtype)
        sources = [stack.enter_context(Session(resolve(uri, options), operation)) for uri in uris]
        options = _with(dst_options, src_options, dtype)
        session = stack.enter_context(Session(resolve(dst, options, writing=True), operation))
        source = sources[-1]
        operation.action = f"convert {source.label} to {session.label}"
        slab = _share_workers(sources, session)
        operation.barrier()
        inputs = [_open(each) for each in sources]
        reader, modules = inputs[-1].reader, modules_of(model, source)
        saved = with_declared_dtypes(reader, source, session.options, modules, subtree)
        entries = select(saved, keys, source.store.uri)
        if keys is not None and not entries:
            raise CheckpointError("keys is empty, so there is nothing to convert. Pass None for everything.")
        warn_of_idle_patterns(saved.entries, session.options)
        selection = Selection(saved, entries, subtree, session.options, source.store.uri)
        # Every rank can read the whole source, so the work is balanced as if all data were replicated.
        catalog = balance(_spread(selection.catalog, coordinator.size))
        require_storable(session, catalog)
        views, attachments = plan_conversion(
            source, session, catalog, modules, parsed, is_partial=keys is not None
        )
        average = Average(inputs, list(selection.sources.values()), slab) if len(inputs) > 1 else None
        origin = _Origin(
            _SourceLoader(source, progress := progress or Progress(), reader, average), reader, selection
        )
        items = origin.items(catalog, coordinator.rank)
        own = origin.own(catalog, coordinator.rank, coordinator.size)
        progress.expect(sum(item.box.numel for item in items if item.entry.kind == "tensor"))
        progress.expect(sum(i.box.numel for state in own for i in state.items if i.entry.kind == "tensor"))
        job = Job(coordinator.rank, coordinator.size, catalog, items, own, overwrite, origin, slab)
        job.attachments = {**operation.watch(reader.attachments), "source": source.store, "subtree": subtree}
        if (metadata := job.attachments.get("header_metadata")) and not session.format.pretrained:
            warnings.warn(
                f"The {session.format_name} format has no place for the metadata in the headers of "
                f"{source.store.uri}, which is left out: {', '.join(metadata)}.",
                stacklevel=2,
            )
        if modules:
            job.attachments |= {"of_model": {**session.format.describe(modules[0][1].module), **attachments}}
        job.confirm = partial(_confirm, inputs, confirm)
        # The metrics of one checkpoint do not describe an average.
        if not average and coordinator.rank == 0:
            job.notes = notes or operation.watch(partial(_metrics_and_pin, source, reader))
        clock.lap("plan")
        cast = (e.path for e in catalog.entries if e.dtype != selection.sources[e.path].dtype)
        report = write_save(session, PlannedSave(job, tuple(map(dotted, cast)), views=views), clock)
        for each in sources:
            each.layer.after_read()
    return report


def _share_workers(sources: Sequence[Session], target: Session) -> int:
    """Return the size of a buffer. The target's threads also read, so it is halved to hold both."""
    slab = min(session.workers.slab for session in (*sources, target)) // 2
    for source in sources:
        if _place(source) == _place(target) and not source.target.layers and not target.target.layers:
            raise CheckpointError(
                f"Cannot convert {source.store.uri} onto itself. Choose another destination."
            )
        # Each source keeps a buffer of its own for each thread.
        source.workers.slab = slab // len(sources)
        source.workers.threads = min(source.workers.threads, target.workers.threads)
    return slab


def _open(source: Session) -> Input:
    source.layer.before_read()
    reader = source.open(together=True)
    return Input(
        source.store.uri, Loader(source.store, source.workers, verify=source.options["verify"]), reader
    )


def _confirm(inputs: Sequence[Input], also: Callable[[], None]) -> None:
    for each in inputs:
        each.reader.confirm()
    also()


def _metrics_and_pin(source: Session, reader: Reader) -> dict[str, Any]:
    """Return the notes that a copy keeps. It is a new save, so it has no rollbacks and no epoch."""
    details = reader.details()
    if "notes" not in details:
        return {}
    notes = details["notes"]
    save = save_name(notes.get("attempt", ""), notes.get("created", details.get("created", 0.0)))
    return with_marks(notes, read_marks(source.meter, save))


def _with(own: Mapping[str, Any] | None, other: Mapping[str, Any] | None, dtype: object) -> Any:
    """Return one side's options, with those of either side that apply to both."""
    if not all(isinstance(options, Mapping | None) for options in (own, other)):
        return own
    shared = {
        name: (other or {}).get(name) for name in ("memory_budget", "dtype", "keep_dtype", "library_layout")
    }
    return {**shared, **(own or {}), **({} if dtype is None else {"dtype": dtype})}


def _place(session: Session) -> str:
    path = session.meter.local_path("")
    return session.store.uri if path is None else os.path.realpath(path)


def _spread(catalog: Catalog, size: int) -> Catalog:
    entries = [replace(entry, layout=0, replica=0, parts=1) for entry in catalog.entries]
    return replace(catalog, entries=entries, layouts=[replicated(((0, size),))])


class _SourceLoader(Loader):
    """Reports progress. With `average`, it reads that in place of the tensors of `reader`."""

    def __init__(self, source: Session, progress: Progress, reader: Reader, average: Average | None) -> None:
        super().__init__(source.store, source.workers, verify=source.options["verify"])
        self._progress = progress
        self._reader = reader
        self._average = average

    def read_boxes(self, reader: Reader, wanted: Sequence[tuple[Entry, Box, str]]) -> list[Tensor]:
        if (average := self._average) and reader is self._reader:
            single = iter(super().read_boxes(reader, [ask for ask in wanted if not average.has(ask[0])]))
            tensors = [average.read(*ask) if average.has(ask[0]) else next(single) for ask in wanted]
        else:
            tensors = super().read_boxes(reader, wanted)
        self._progress.advance(sum(box.numel for _, box, _ in wanted))
        return tensors


class _Origin:
    """The `Source` of a conversion: an open checkpoint."""

    handler: Handler | None = None

    def __init__(self, loader: Loader, reader: Reader, selection: Selection) -> None:
        self._loader = loader
        self._reader = reader
        self._selection = selection

    def fetch(self, peers: Peers | None, wanted: Sequence[tuple[Entry, Box]]) -> list[Tensor]:
        sources = self._selection.sources
        return self._loader.read_boxes(self._reader, [(sources[e.path], box, e.dtype) for e, box in wanted])

    def fetch_value(self, peers: Peers | None, entry: Entry) -> bytes:
        return self._loader.read_values(self._reader, [self._selection.sources[entry.path]])[0]

    def items(self, catalog: Catalog, rank: int) -> list[WriteItem]:
        mine = [
            (index, entry, [box for box, writer, _ in catalog.pieces_held(entry, rank) if writer == rank])
            for index, entry in enumerate(catalog.entries)
            if entry.kind != "own" and entry.alias is None
        ]
        return self._items(self._reader, self._selection, [found for found in mine if found[2]])

    def own(self, catalog: Catalog, rank: int, size: int) -> list[OwnState]:
        """Return the per-rank state that this rank converts: that of every `size`-th saved rank."""
        indexes = {entry.path: i for i, entry in enumerate(catalog.entries) if entry.kind == "own"}
        roots = {self._selection.sources[path].path: index for path, index in indexes.items()}
        saved = [self._selection.sources[path] for path in indexes]
        states = []
        for owner, reader, entries in walk_own(self._reader, saved, lambda owner: owner % size == rank):
            selection = self._selection.like(reader.catalog, entries)
            found = []
            for entry, source in zip(selection.catalog.entries, entries, strict=True):
                if entry.alias is None:
                    stored = selection.sources[entry.path]
                    # A rank may have saved only its shard of a tensor.
                    chunks = reader.locate([(stored, whole(entry.shape))])[0] if entry.nbytes else ()
                    found.append(
                        (roots[root_in(roots, source.path) or ()], entry, [chunk.box for chunk in chunks])
                    )
            states.append(OwnState(owner, selection.catalog, self._items(reader, selection, found)))
        return states

    def _items(
        self, reader: Reader, selection: Selection, found: list[tuple[int, Entry, list[Box]]]
    ) -> list[WriteItem]:
        sources = [selection.sources[entry.path] for _, entry, _ in found]
        values = iter(
            self._loader.read_values(reader, [source for source in sources if source.kind == "value"])
        )
        items = []
        for (index, entry, boxes), source in zip(found, sources, strict=True):
            if entry.kind == "value":
                items.append(value_item(entry, next(values), index))
            else:
                read = partial(self._loader.read_box, reader, source, dtype=entry.dtype)
                items += [tensor_item(entry, box, read, index) for box in boxes]
        return items
