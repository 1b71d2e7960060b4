"""`load`: open the checkpoint, match it to the state, read tensors in place, then restore other values."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import msgspec
from torch.distributed import ProcessGroup

from shardkeep.coordinator.group import Coordinator, coordinator_of
from shardkeep.coordinator.operation import Operation
from shardkeep.engine.device_waits import overwriting
from shardkeep.engine.exchange import Exchange
from shardkeep.engine.reading import Loader
from shardkeep.engine.remote_reader import NoStore, RelayedReader, relay_handler
from shardkeep.engine.shared_blocks import SharedBlocks
from shardkeep.engine.workers import Pool
from shardkeep.errors import CheckpointError
from shardkeep.interfaces.format import Reader
from shardkeep.operations.layout import is_published
from shardkeep.operations.materializing import MetaModels
from shardkeep.operations.restoration import Match, MatchOptions, Restoration, notes_on_error, require_rank
from shardkeep.operations.session import Session
from shardkeep.planner.catalog import ALONE, Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.layouts import Layout
from shardkeep.planner.transforms import Transforms
from shardkeep.pretrained.buffers import warn_of_stale_buffers
from shardkeep.registry.configuration import settle
from shardkeep.registry.options import CORE_OPTIONS
from shardkeep.registry.target import resolve
from shardkeep.registry.uri import UriLike
from shardkeep.reports import LoadReport, Stopwatch
from shardkeep.state.binding import TensorRead
from shardkeep.state.per_rank import add_per_rank
from shardkeep.state.renaming import Rename
from shardkeep.state.tree import StateTree
from shardkeep.system.gc_pause import gc_paused
from shardkeep.system.interrupts import interrupts_deferred

_RELAY_THREADS = 2


@dataclass
class _Opened:
    """An open checkpoint. `session` is None on a rank that reads through another."""

    uri: str
    format: str
    is_published: bool
    reader: Reader
    loader: Loader
    workers: Pool
    options: Mapping[str, Any]
    session: Session | None


@interrupts_deferred()
@gc_paused()
def load(
    uri: UriLike,
    state: object,
    *,
    group: ProcessGroup | None,
    collective: bool,
    reader: int | None,
    rename: Rename | None,
    allow_missing: Iterable[str],
    allow_unexpected: Iterable[str],
    transforms: Transforms = (),
    timeout: float,
    options: Mapping[str, Any] | None,
) -> LoadReport:
    clock = Stopwatch()
    coordinator = coordinator_of(group)
    with ExitStack() as stack:
        notes = stack.enter_context(notes_on_error())
        operation = stack.enter_context(coordinator.begin("load", timeout, collective=collective))
        _check_reader(reader, coordinator, collective)
        tree = StateTree(state)
        if reader is None or operation.size == 1:
            opened = _open(stack, operation, uri, options, tree)
        else:
            opened = _open_through(reader, stack, operation, uri, options, tree)
        clock.lap("open")

        strict = opened.options["strict_keys"]
        match_options = MatchOptions(rename, allow_missing, allow_unexpected, strict, transforms)
        restoration = _transformed(operation, coordinator, opened, tree, match_options)
        on_meta = MetaModels(tree)
        stack.enter_context(on_meta.allocated(warns=operation.rank == 0))
        reads = restoration.bind(coordinator.group_ranks).reads
        match = restoration.match(operation, opened.workers)
        exchange = _plan_reads(operation, coordinator, opened, reads, match, reader is None)
        on_meta.note_filled(reads)
        tensors = [shard.tensor for read in reads for shard in read.local.shards]
        # The exchange has all that it needs of the reads. Freeing them makes room for the located chunks.
        reads.clear()
        exchange.locate()
        on_meta.initialize(restoration.imported.loaded_apart)
        # A format may refuse a tensor when it reads the header. No rank writes until every rank is past that.
        fill = exchange.agree()
        clock.lap("plan")

        notes.append(
            "The state was partly overwritten and is now undefined: load a checkpoint before using it."
        )
        with overwriting(operation, tensors):
            fill()
        _confirm(operation, opened.reader, reader if operation.size > 1 else None)
        if opened.session:
            opened.session.layer.after_read()
        clock.lap("read")

        restoration.apply(operation)
        if opened.is_published and not on_meta and operation.rank == 0:
            for _, live in tree.modules:
                warn_of_stale_buffers(live)
        clock.lap("apply")
    size = opened.session.meter.bytes_read if opened.session else 0
    return restoration.report(opened.format, size, clock.seconds())


def _confirm(operation: Operation, opened: Reader, reader: int | None) -> None:
    """Collective: once all ranks have read, the one that opened the checkpoint checks that it is unchanged.

    No rank restores values into its objects until that check has passed.
    """

    def confirm(_: object) -> bytes:
        if operation.rank == (reader or 0):
            operation.watch(opened.confirm)
        return b""

    operation.agree(b"", confirm)
    if reader:
        confirm(None)
        operation.barrier()


def _check_reader(reader: object, coordinator: Coordinator, collective: bool) -> None:
    if reader is None:
        return
    require_rank("reader", reader, coordinator.size)
    if not collective and coordinator.size > 1:
        raise CheckpointError("reader sends the state to the other ranks, which collective=False forbids.")


def _open(
    stack: ExitStack, operation: Operation, uri: UriLike, options: Mapping[str, Any] | None, tree: StateTree
) -> _Opened:
    session = stack.enter_context(Session(resolve(uri, options), operation))
    operation.action = f"load {session.label}"
    if session.target.layers:
        operation.barrier(tree.steps)
    session.layer.before_read()
    return _opened(session, session.open(together=True, steps=tree.steps))


def _opened(session: Session, reader: Reader) -> _Opened:
    loader = Loader(session.store, session.workers, verify=session.options["verify"])
    return _Opened(
        session.uri,
        session.format_name,
        is_published(session),
        reader,
        loader,
        session.workers,
        session.options,
        session,
    )


def _open_through(
    source: int,
    stack: ExitStack,
    operation: Operation,
    uri: UriLike,
    options: Mapping[str, Any] | None,
    tree: StateTree,
) -> _Opened:
    """Open the checkpoint on `source` only, which serves the other ranks' reads until `stack` closes."""
    operation.action = f"load through rank {source}"
    operation.barrier(tree.steps)
    everyone = range(operation.size)
    if operation.rank == source:
        target = resolve(uri, options)
        if target.layers:
            raise CheckpointError(
                f"The {target.layers[0].name} layer reads on every rank, so it cannot be used with reader."
            )
        session = stack.enter_context(Session(target, operation))
        opened = _opened(session, session.open())
        name = opened.uri.encode(errors="backslashreplace").decode()
        facts = (name, opened.format, opened.is_published, session.workers.slab)
        operation.agree(msgspec.msgpack.encode(facts), lambda messages: messages[source])
        stack.enter_context(
            operation.serve(everyone, relay_handler(opened.reader, opened.loader, session.workers))
        )
        return opened
    # Only the source uses the backends, so the other ranks ignore all but the core options.
    core = {option.name for option in CORE_OPTIONS}
    resolved = settle({name: value for name, value in (options or {}).items() if name in core}).values
    name, format, published, slab = msgspec.msgpack.decode(
        operation.agree(b"", lambda messages: messages[source])
    )
    workers = Pool(operation, resolved, _RELAY_THREADS)
    workers.slab = min(workers.slab, slab)
    peers = stack.enter_context(operation.serve(everyone, lambda rank, request: b""))
    loader = Loader(NoStore(name), workers, verify=False)
    return _Opened(
        name, format, published, RelayedReader(peers, source, workers), loader, workers, resolved, None
    )


def _transformed(
    operation: Operation,
    coordinator: Coordinator,
    opened: _Opened,
    tree: StateTree,
    match_options: MatchOptions,
) -> Restoration:
    """Return a restoration whose saved entries have the keys and the layout of the state."""
    restoration = Restoration(
        tree,
        match_options,
        opened.uri,
        opened.reader,
        opened.loader,
        rank=coordinator.rank,
        world_size=coordinator.size,
        allow_pickle=opened.options["allow_pickle"],
    )
    warns = opened.is_published and operation.rank == 0
    restoration.transform(opened.is_published, opened.reader.details() if warns else None)
    add_per_rank(restoration.saved, tree, restoration.asks_for, opened.options["on_resize"])
    return restoration


def _plan_reads(
    operation: Operation,
    coordinator: Coordinator,
    opened: _Opened,
    reads: list[TensorRead],
    match: Match,
    all_can_read: bool,
) -> Exchange:
    """Collective: settle `match`, and return an `Exchange` in which one rank reads what several need.

    The planner assigns boxes to readers in the same way as it assigns them to writers in a save.
    """
    shareable: dict[Any, TensorRead] = {}
    plan = blocks = None
    if operation.size == 1:
        match.accept(match.decide([match.message()]))
    else:
        store = opened.session.store if opened.session and all_can_read else None
        if opened.options["exchange"] and store and store.shared:
            blocks = SharedBlocks(operation, opened.workers, store)
        if opened.options["exchange"]:
            shareable = {read.leaf.identity: read for read in reads if not read.leaf.inner}
        layouts: dict[Layout, int] = {}
        entries = [
            Entry(
                path,
                local.dtype,
                local.shape,
                layout=layouts.setdefault(local.layout, len(layouts) + 1) if local.layout else 0,
            )
            for path, local in ((path, read.local) for path, read in shareable.items())
        ]
        plan = coordinator.plan(
            operation, lambda: Catalog(entries, layouts=[ALONE, *layouts]), "load", piggyback=match
        )
    exchange = Exchange(operation, opened.workers, opened.loader, plan, blocks)
    for read in reads:
        leaf = read.leaf
        exchange.add(
            leaf.reader,
            leaf.entry,
            read.local.shards,
            leaf.identity if shareable.get(leaf.identity) is read else None,
            read.is_live,
        )
    return exchange
