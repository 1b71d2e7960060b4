"""Live recovery: a load whose checkpoint is the state of another rank."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from shardkeep.coordinator.failure import public_kind
from shardkeep.coordinator.group import Coordinator, coordinator_of
from shardkeep.coordinator.operation import POLL, Operation
from shardkeep.coordinator.pair import pair_with
from shardkeep.engine.live import LiveReader, LiveSource
from shardkeep.engine.memory import synchronize
from shardkeep.engine.reading import Loader
from shardkeep.engine.relay import NoStore
from shardkeep.engine.workers import Pool
from shardkeep.errors import CheckpointError
from shardkeep.operations.matching import Matching
from shardkeep.planner.keys import dotted, matcher
from shardkeep.registry.configuration import settle
from shardkeep.reports import LoadReport, Stopwatch
from shardkeep.state.binding import Binding
from shardkeep.state.capture import Capture
from shardkeep.state.optimizer_binding import bind_optimizer
from shardkeep.state.optimizers import name_parameters
from shardkeep.state.renaming import Rename, Renamer
from shardkeep.state.saved import Saved
from shardkeep.state.shards import Sharder
from shardkeep.state.survey import Survey

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_OPTIONS = ("allow_pickle", "memory_budget", "verify")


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
    pair = pair_with(coordinator, target if sending else source)
    report = LoadReport(uri=f"source {source}", format="live", bytes=0, seconds={})
    with (
        _with_notes(source, target) as notes,
        pair.begin(f"recover target {target} from source {source}", timeout) as operation,
    ):
        resolved = settle(options).values
        if unused := sorted(set(options or ()) - set(_OPTIONS)):
            raise CheckpointError(f"recover takes the options {', '.join(_OPTIONS)}, and not {unused[0]}.")
        if sending:
            _send(operation, Capture(state, {}, allow_pickle=resolved["allow_pickle"]))
            clock.lap("send")
        else:
            receiver = _Receiver(operation, resolved, clock, notes)
            report = receiver.run(Survey(state), report, rename, allow_missing, allow_unexpected)
    return replace(report, seconds=clock.seconds())


def _check_ranks(coordinator: Coordinator, source: object, target: object) -> None:
    for name, rank in (("source", source), ("target", target)):
        if isinstance(rank, bool) or not isinstance(rank, int) or not 0 <= rank < coordinator.size:
            raise CheckpointError(
                f"{name} must be a rank within the group, 0 to {coordinator.size - 1}, not {rank!r}."
            )
    if source == target:
        raise CheckpointError(f"source and target are both rank {source}. Name a healthy rank as the source.")
    if coordinator.rank not in (source, target):
        raise CheckpointError(
            f"Rank {coordinator.rank} is neither the source nor the target. Only those two make this call."
        )


@contextmanager
def _with_notes(source: int, target: int) -> Iterator[list[str]]:
    """An error ends with what the caller has added to the list."""
    notes: list[str] = []
    try:
        yield notes
    except CheckpointError as error:
        low, high = sorted((source, target))
        if (low, high) != (0, 1):
            notes.append(f"Above, rank 0 stands for the group's rank {low}, and rank 1 for its rank {high}.")
        explained = public_kind(error)("\n".join([str(error), *notes]))
        raise explained.with_traceback(error.__traceback__) from error.__cause__


def _refuse_fsdp1_optimizers(survey: Survey) -> None:
    """The source would wait in a collective of the whole world, which the other ranks never join."""
    if any(module.collective for _, module in survey.modules):
        for path, node in survey.optimizers:
            if name_parameters(survey, node).fsdp1_module:
                raise CheckpointError(
                    f"Cannot recover {dotted(path)}: FSDP1 gives an optimizer's state only when every rank "
                    "asks for it. Load a checkpoint instead, or use FSDP2."
                )


def _send(operation: Operation, capture: Capture) -> None:
    operation.barrier(capture.steps)
    source = LiveSource(capture)
    with operation.listen(source.answer):
        # A barrier polls the more slowly the longer it has waited.
        while not source.tensors_sent.wait(POLL):
            operation.check()
        operation.barrier()


class _Receiver:
    def __init__(
        self, operation: Operation, options: Mapping[str, Any], clock: Stopwatch, notes: list[str]
    ) -> None:
        self._operation = operation
        self._options = options
        self._workers = Pool(operation, options, concurrency=1)
        self._clock = clock
        self._notes = notes

    def run(
        self,
        survey: Survey,
        report: LoadReport,
        rename: Rename | None,
        allow_missing: Iterable[str],
        allow_unexpected: Iterable[str],
    ) -> LoadReport:
        operation, workers, options = self._operation, self._workers, self._options
        _refuse_fsdp1_optimizers(survey)
        operation.barrier(survey.steps)
        with operation.listen(lambda rank, request, channel: None) as calls:
            reader = LiveReader(calls, 1 - operation.rank, workers, verify=options["verify"])
            loader = Loader(NoStore(report.uri), workers, verify=False)
            renamer = Renamer(rename, [path for path, _ in survey.optimizers])
            saved = Saved(reader, loader, renamer, 0, 1, allow_pickle=options["allow_pickle"])
            # What the source keeps for itself, such as its place in the data, is not the target's.
            saved.kept.update(survey.markers)
            may_miss = matcher(allow_missing)
            matching = Matching(survey, saved, report.uri, may_miss, matcher(allow_unexpected))
            saved.read_values([leaf for path, leaf in saved.leaves.items() if matching.asks_for(path)])
            binding = Binding(saved, Sharder({}, "load into"), partial(bind_optimizer, survey, may_miss))
            binding.bind_root(survey.root)
            binding.problems += [
                f"{dotted(want.path)}: the source holds other shards. Choose a replica of the target."
                for want in binding.wants
                if not all(reader.covers(want.leaf.entry, shard.box) for shard in want.local.shards)
            ]
            outcome = matching.judge(Operation(operation.action, operation.timeout), binding, loader, workers)
            self._clock.lap("plan")
            self._overwrite(reader, binding)
        return replace(
            report,
            bytes=reader.bytes_received,
            missing=tuple(map(dotted, (*binding.missing, *binding.defaulted, *survey.markers))),
            unexpected=outcome.unexpected,
            skipped=outcome.skipped,
            cast=tuple(map(dotted, binding.cast)),
        )

    def _overwrite(self, reader: LiveReader, binding: Binding) -> None:
        self._notes.append("The target's state is now undefined: recover it again, or load a checkpoint.")
        wanted = [(want.leaf.entry, shard) for want in binding.wants for shard in want.local.shards]
        tensors = [shard.tensor for _, shard in wanted]
        synchronize(tensors)
        reader.fill(wanted)
        synchronize(tensors)
        torch.autograd.graph.increment_version([tensor for tensor in tensors if not tensor.is_inference()])
        self._clock.lap("read")
        steps = binding.steps()
        steps.popleft()()
        self._operation.barrier(steps)
        self._clock.lap("apply")
