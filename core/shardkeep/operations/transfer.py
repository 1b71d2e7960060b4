"""`transfer`: copy the in-memory state of some ranks into that of others, matching entries as a load does.

The senders' catalogs are merged as for a save. Each receiver matches its state to that catalog, and asks the
senders for its own shards. `recover` is the case of one sender and one receiver.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct
from torch.distributed import ProcessGroup

from shardkeep.coordinator.group import Coordinator, coordinator_of
from shardkeep.coordinator.operation import Operation
from shardkeep.engine.device_waits import await_devices, overwriting
from shardkeep.engine.live_reader import CALLS, LiveReader, LiveSource, Pulls
from shardkeep.engine.reading import Fill, Loader, Work
from shardkeep.engine.remote_reader import NoStore
from shardkeep.engine.workers import Pool
from shardkeep.errors import CheckpointError, StateMismatchError, bullets
from shardkeep.operations.restoration import MatchOptions, Restoration, notes_on_error, require_rank
from shardkeep.planner import ranks
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.keys import dotted
from shardkeep.planner.merge import root_in
from shardkeep.planner.ranks import Runs, describe
from shardkeep.registry.configuration import settle
from shardkeep.reports import LoadReport, Stopwatch
from shardkeep.state.capture import Capture
from shardkeep.state.optimizer_naming import name_parameters
from shardkeep.state.tree import StateTree
from shardkeep.system.gc_pause import gc_paused
from shardkeep.system.interrupts import interrupts_deferred
from shardkeep.tensors.fingerprint import fingerprints_of

_FORMAT = "live"
_ADVICE = (
    "All ranks of both sides must make this call, and name the same ranks. If only some of the senders have "
    "left out a call, a barrier of the whole group brings them back in step."
)
_OPTIONS = ("allow_pickle", "compare_copies", "memory_budget", "verify")


@dataclass(frozen=True)
class _Wording:
    """How a public function speaks of its ranks."""

    function: str
    action: str
    source: str
    lacks_shards: str
    undefined: str


class _Ready(Struct, array_like=True):
    """The reply in the round before the data moves."""

    matches: list[tuple[bytes, Runs]]
    """Each distinct message for `Match.decide`, with the receivers that sent it."""
    readers: dict[int, int]
    """For each sender, how many receivers will call it."""


def transfer(
    state: object,
    senders: Iterable[int],
    receivers: Iterable[int],
    group: ProcessGroup | None,
    match_options: MatchOptions,
    timeout: float,
    options: Mapping[str, Any] | None,
) -> LoadReport:
    whole = coordinator_of(group)
    sending, receiving = _ranks("senders", senders, whole), _ranks("receivers", receivers, whole)
    if both := sending & receiving:
        raise CheckpointError(f"senders and receivers both have {describe(both)}. A rank can be only one.")
    if whole.rank not in sending | receiving:
        raise CheckpointError(
            f"Rank {whole.rank} is neither a sender nor a receiver. Only those make this call."
        )
    numbers = {rank: number for number, rank in enumerate(sorted(sending | receiving))}
    sides = (describe(numbers[rank] for rank in side) for side in (sending, receiving))
    wording = _Wording(
        "transfer",
        "transfer from {} to {}".format(*sides),
        "the senders",
        "the senders lack some of the shards that are needed",
        "The receivers' state is now undefined: transfer it again, or load a checkpoint.",
    )
    return _run(state, whole, sending, receiving, wording, match_options, timeout, options)


def recover(
    state: object,
    source: int,
    target: int,
    group: ProcessGroup | None,
    match_options: MatchOptions,
    timeout: float,
    options: Mapping[str, Any] | None,
) -> LoadReport:
    whole = coordinator_of(group)
    require_rank("source", source, whole.size)
    require_rank("target", target, whole.size)
    if source == target:
        raise CheckpointError(f"source and target are both rank {source}. Name a healthy rank as the source.")
    if whole.rank not in (source, target):
        raise CheckpointError(
            f"Rank {whole.rank} is neither the source nor the target. Only those two make this call."
        )
    wording = _Wording(
        "recover",
        f"recover target {target} from source {source}",
        f"source {source}",
        "the source holds other shards. Choose a replica of the target",
        "The target's state is now undefined: recover it again, or load a checkpoint.",
    )
    return _run(state, whole, {source}, {target}, wording, match_options, timeout, options)


def _ranks(name: str, given: object, whole: Coordinator) -> set[int]:
    if not isinstance(given, Iterable) or not (listed := [*given]):
        raise CheckpointError(f"{name} takes a list of one or more ranks, not {given!r}.")
    for rank in listed:
        require_rank(f"Each of the {name}", rank, whole.size)
    return set(listed)


@interrupts_deferred()
@gc_paused()
def _run(
    state: object,
    whole: Coordinator,
    senders: set[int],
    receivers: set[int],
    wording: _Wording,
    match_options: MatchOptions,
    timeout: float,
    options: Mapping[str, Any] | None,
) -> LoadReport:
    clock, members = Stopwatch(), tuple(sorted(senders | receivers))
    coordinator = whole.among(members)
    with notes_on_error() as notes, coordinator.begin(wording.action, timeout) as operation:
        if members[-1] >= len(members):
            notes.append(_numbering(members))
        sending = {number for number, rank in enumerate(members) if rank in senders}
        # A receiver wants the senders' present state. The senders may move on only together, since they
        # would otherwise send the shards of different steps.
        operation.joins_next = lambda missing: whole.rank in receivers or sending.issubset(missing)
        operation.advice = _ADVICE
        resolved = settle(options).values
        if unused := sorted(set(options or ()) - set(_OPTIONS)):
            raise CheckpointError(
                f"{wording.function} takes the options {', '.join(_OPTIONS)}, and not {unused[0]}."
            )
        side = _Side(coordinator, operation, sending, wording, resolved, clock)
        return side.send(state) if whole.rank in senders else side.receive(state, match_options, notes)


def _numbering(members: tuple[int, ...]) -> str:
    if len(members) == 2:
        return (
            f"Above, rank 0 stands for the group's rank {members[0]}, and rank 1 for its rank {members[1]}."
        )
    return f"Above, {describe(range(len(members)))} stand for the group's {describe(members)}, in that order."


@dataclass
class _Side:
    """One rank's part. Ranks are numbered among the senders and the receivers."""

    coordinator: Coordinator
    operation: Operation
    senders: set[int]
    wording: _Wording
    options: Mapping[str, Any]
    clock: Stopwatch

    def send(self, state: object) -> LoadReport:
        operation = self.operation
        ready = partial(await_devices, operation)
        capture = Capture(state, self._own_side(), ready, allow_pickle=self.options["allow_pickle"])
        fingerprints = fingerprints_of(lambda: capture.leaves) if self.options["compare_copies"] else None
        catalog = self.coordinator.plan(
            operation, lambda: capture.catalog, "load", fingerprints, capture.steps
        )
        source = LiveSource(catalog, capture.leaves, self.options["memory_budget"])
        with operation.listen(source.answer):
            source.await_readers(self._get_ready(b"", ()).readers.get(operation.rank, 0), operation)
            operation.barrier()
        self.clock.lap("send")
        return LoadReport(uri=self.wording.source, format=_FORMAT, bytes=0, seconds=self.clock.seconds())

    def receive(self, state: object, match_options: MatchOptions, notes: list[str]) -> LoadReport:
        operation, options, tree = self.operation, self.options, StateTree(state)
        if self.wording.function == "recover":
            _refuse_fsdp1_optimizers(tree)
        workers = Pool(operation, {**options, "threads": None}, min(len(self.senders), CALLS))
        catalog = self.coordinator.plan(operation, lambda: Catalog([]), "load", lambda _: [], tree.steps)
        with operation.listen(lambda rank, request, channel: None) as calls:
            reader = LiveReader(catalog, calls, operation.rank, workers, verify=options["verify"])
            loader = Loader(NoStore(self.wording.source), workers, verify=False)
            restoration = self._bound(tree, match_options, reader, loader)
            pulls, work = self._plan_pulls(restoration, reader, loader)
            self._require_match(restoration, workers, pulls)
            self.clock.lap("plan")

            notes.append(self.wording.undefined)
            with overwriting(
                operation, [s.tensor for read in restoration.binding.reads for s in read.local.shards]
            ):
                workers.run([*reader.tasks(pulls), *(task for task, _ in work)])
            self.clock.lap("read")
            restoration.apply(operation)
            self.clock.lap("apply")
        return restoration.report(_FORMAT, reader.bytes_received, self.clock.seconds())

    def _own_side(self) -> dict[int, int]:
        """Return `Coordinator.group_ranks` for the senders, or for the receivers."""
        is_sending = self.operation.rank in self.senders
        everyone = self.coordinator.group_ranks.items()
        return {global_rank: rank for global_rank, rank in everyone if (rank in self.senders) == is_sending}

    def _bound(
        self, tree: StateTree, match_options: MatchOptions, reader: LiveReader, loader: Loader
    ) -> Restoration:
        # With one sender, a receiver takes that rank's place. With more, it loads as after a resize.
        is_alone = len(self.senders) == 1
        restoration = Restoration(
            tree,
            match_options,
            self.wording.source,
            reader,
            loader,
            rank=min(self.senders),
            world_size=self.operation.size if is_alone else 0,
            allow_pickle=self.options["allow_pickle"],
        )
        restoration.transform(False, None)
        # A receiver keeps its own `PerRank` state, such as its position in the data.
        saved, markers = restoration.saved, set(tree.markers)
        saved.kept.update(markers)
        saved.opened.update(
            index
            for index, entry in enumerate(reader.catalog.entries)
            if entry.kind == "own" and (is_alone or root_in(markers, saved.paths[index]))
        )
        restoration.bind(self._own_side()).defaulted += tree.markers
        return restoration

    def _plan_pulls(self, restoration: Restoration, reader: LiveReader, loader: Loader) -> tuple[Pulls, Work]:
        pulls: Pulls = {}
        work: Work = []
        for read in restoration.binding.reads:
            leaf = read.leaf
            fills = [Fill(leaf.entry, s.box, s.tensor, 0, read.is_live) for s in read.local.shards]
            if leaf.reader is not reader:
                pairs, its_work = loader.split_views(
                    fills, leaf.reader.locate([(f.entry, f.box) for f in fills])
                )
                fills = [fill for fill, chunks in pairs if fill.whole]
                others = [(fill, chunks) for fill, chunks in pairs if not fill.whole]
                work += its_work + loader.plan([f for f, _ in others], [c for _, c in others]).work
            if not all([reader.add_pulls(pulls, fill) for fill in fills]):  # noqa: C419
                restoration.binding.problems.append(f"{dotted(read.path)}: {self.wording.lacks_shards}.")
        return pulls, work

    def _require_match(self, restoration: Restoration, workers: Pool, pulls: Pulls) -> None:
        """Collective. Only a receiver can judge the messages, and rank 0 may be a sender, so each does."""
        operation = self.operation
        receivers = [rank for rank in range(operation.size) if rank not in self.senders]
        among = Operation(
            operation.action, operation.timeout, receivers.index(operation.rank), len(receivers)
        )
        match = restoration.match(among, workers)
        messages = [b""] * operation.size
        for message, runs in self._get_ready(match.message(), pulls).matches:
            for rank in ranks.unpack(runs):
                messages[rank] = message
        try:
            match.accept(match.decide(messages))
        except StateMismatchError as error:
            saved = restoration.saved
            entries = enumerate(saved.catalog.entries)
            own = [dotted(e.path) for index, e in entries if e.kind == "own" and index not in saved.opened]
            if not own:
                raise
            raise StateMismatchError(
                f"{error}\nThese differ between the senders, and so are not sent:{bullets(own)}"
            ) from None

    def _get_ready(self, match: bytes, called: Iterable[int]) -> _Ready:
        def decide(messages: list[bytes]) -> bytes:
            matches: dict[bytes, list[int]] = {}
            readers: Counter[int] = Counter()
            for rank, message in enumerate(messages):
                its_match, runs = msgspec.msgpack.decode(message, type=tuple[bytes, Runs])
                matches.setdefault(its_match, []).append(rank)
                readers.update(ranks.unpack(runs))
            listed = [(message, ranks.pack(its)) for message, its in matches.items()]
            return msgspec.msgpack.encode(_Ready(listed, dict(readers)))

        message = msgspec.msgpack.encode((match, ranks.pack(sorted(called))))
        return msgspec.msgpack.decode(self.operation.agree(message, decide), type=_Ready)


def _refuse_fsdp1_optimizers(tree: StateTree) -> None:
    """Raise for an FSDP1 optimizer, whose state needs a collective that the other ranks would not join."""
    if any(module.collective for _, module in tree.modules):
        for path, node in tree.optimizers:
            if name_parameters(tree, node).fsdp1_module:
                raise CheckpointError(
                    f"Cannot recover {dotted(path)}: FSDP1 gives an optimizer's state only when every rank "
                    "asks for it. Load a checkpoint instead, or use FSDP2."
                )
