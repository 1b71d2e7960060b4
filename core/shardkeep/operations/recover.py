"""`recover`: copy one rank's in-memory state to another rank, matching entries as a load does."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch.distributed import ProcessGroup

from shardkeep.coordinator.group import Coordinator, coordinator_of
from shardkeep.coordinator.operation import POLL, Operation
from shardkeep.engine.live_reader import LiveReader, LiveSource
from shardkeep.engine.reading import Loader
from shardkeep.engine.remote_reader import NoStore
from shardkeep.engine.workers import Pool
from shardkeep.errors import CheckpointError
from shardkeep.operations.restoration import MatchOptions, Restoration, notes_on_error, require_rank
from shardkeep.planner.keys import dotted
from shardkeep.registry.configuration import settle
from shardkeep.reports import LoadReport, Stopwatch
from shardkeep.state.capture import Capture
from shardkeep.state.optimizer_naming import name_parameters
from shardkeep.state.renaming import Rename
from shardkeep.state.tree import StateTree
from shardkeep.system.interrupts import interrupts_deferred
from shardkeep.tensors.memory import overwriting

_FORMAT = "live"
_OPTIONS = ("allow_pickle", "memory_budget", "verify")


@interrupts_deferred()
def recover(
    state: object,
    *,
    source: int,
    target: int,
    group: ProcessGroup | None,
    rename: Rename | None,
    allow_missing: Iterable[str],
    allow_unexpected: Iterable[str],
    timeout: float,
    options: Mapping[str, Any] | None,
) -> LoadReport:
    clock = Stopwatch()
    coordinator = coordinator_of(group)
    _check_ranks(coordinator, source, target)
    sending = coordinator.rank == source
    pair = coordinator.pair_with(target if sending else source)
    uri = f"source {source}"
    with (
        notes_on_error() as notes,
        pair.begin(f"recover target {target} from source {source}", timeout) as operation,
    ):
        low, high = sorted((source, target))
        if (low, high) != (0, 1):
            notes.append(f"Above, rank 0 stands for the group's rank {low}, and rank 1 for its rank {high}.")
        resolved = settle(options).values
        if unused := sorted(set(options or ()) - set(_OPTIONS)):
            raise CheckpointError(f"recover takes the options {', '.join(_OPTIONS)}, and not {unused[0]}.")
        if sending:
            _send(operation, Capture(state, {}, allow_pickle=resolved["allow_pickle"]))
            clock.lap("send")
            return LoadReport(uri=uri, format=_FORMAT, bytes=0, seconds=clock.seconds())
        match_options = MatchOptions(rename, allow_missing, allow_unexpected)
        return _receive(operation, StateTree(state), match_options, uri, resolved, clock, notes)


def _check_ranks(coordinator: Coordinator, source: object, target: object) -> None:
    require_rank("source", source, coordinator.size)
    require_rank("target", target, coordinator.size)
    if source == target:
        raise CheckpointError(f"source and target are both rank {source}. Name a healthy rank as the source.")
    if coordinator.rank not in (source, target):
        raise CheckpointError(
            f"Rank {coordinator.rank} is neither the source nor the target. Only those two make this call."
        )


def _refuse_fsdp1_optimizers(tree: StateTree) -> None:
    """Raise for an FSDP1 optimizer, whose state needs a collective that the other ranks would not join."""
    if any(module.collective for _, module in tree.modules):
        for path, node in tree.optimizers:
            if name_parameters(tree, node).fsdp1_module:
                raise CheckpointError(
                    f"Cannot recover {dotted(path)}: FSDP1 gives an optimizer's state only when every rank "
                    "asks for it. Load a checkpoint instead, or use FSDP2."
                )


def _send(operation: Operation, capture: Capture) -> None:
    operation.barrier(capture.steps)
    source = LiveSource(capture.catalog, capture.leaves)
    with operation.listen(source.answer):
        # Wait on the event first: a barrier that has waited long polls slowly, and would return late.
        while not source.tensors_sent.wait(POLL):
            operation.check()
        operation.barrier()


def _receive(
    operation: Operation,
    tree: StateTree,
    match_options: MatchOptions,
    uri: str,
    options: Mapping[str, Any],
    clock: Stopwatch,
    notes: list[str],
) -> LoadReport:
    workers = Pool(operation, options, concurrency=1)
    _refuse_fsdp1_optimizers(tree)
    operation.barrier(tree.steps)
    with operation.listen(lambda rank, request, channel: None) as calls:
        reader = LiveReader(calls, 1 - operation.rank, workers, verify=options["verify"])
        loader = Loader(NoStore(uri), workers, verify=False)
        restoration = Restoration(
            tree,
            match_options,
            uri,
            reader,
            loader,
            rank=0,
            world_size=1,
            allow_pickle=options["allow_pickle"],
        )
        # The target keeps its own `PerRank` state, such as its position in the data.
        restoration.saved.kept.update(tree.markers)
        binding = restoration.bind({})
        binding.defaulted += tree.markers
        binding.problems += [
            f"{dotted(read.path)}: the source holds other shards. Choose a replica of the target."
            for read in binding.reads
            if not all(reader.covers(read.leaf.entry, shard.box) for shard in read.local.shards)
        ]
        restoration.require_match(Operation(operation.action, operation.timeout), workers)
        clock.lap("plan")

        notes.append("The target's state is now undefined: recover it again, or load a checkpoint.")
        wanted = [(read.leaf.entry, shard) for read in binding.reads for shard in read.local.shards]
        with overwriting([shard.tensor for _, shard in wanted]):
            reader.fill(wanted)
        clock.lap("read")
        restoration.apply(operation)
        clock.lap("apply")
    return restoration.report(_FORMAT, reader.bytes_received, clock.seconds())
