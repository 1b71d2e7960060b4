"""One of a `Checkpointer`'s roots, with what happens around each save to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal

from shardkeep.backend.events import Event, Kind
from shardkeep.background.pending import Watcher
from shardkeep.checkpointer.announcing import announce
from shardkeep.checkpointer.pruning import Pruner
from shardkeep.checkpointer.retention import Retention
from shardkeep.checkpointer.root import Root
from shardkeep.errors import CheckpointError, CoordinationError
from shardkeep.registry.uri import UriLike
from shardkeep.reports import SaveReport

Action = Literal["save", "restore", "prune"]


class Lane:
    def __init__(
        self,
        tier: Literal["main", "durable"],
        uri: UriLike,
        options: Mapping[str, Any],
        timeout: float,
        retention: Retention,
        rank: Callable[[], int],
    ) -> None:
        self.tier = tier
        self.options = options
        self.root = Root(uri, options, timeout)
        if not self.root.manageable:
            raise CheckpointError(
                f"A Checkpointer cannot keep its steps in the {self.root.format} format, which has no place "
                "for their history. Use the native format, and export a step with convert."
            )
        self.pruner = Pruner(self.root, retention, self._pruned)
        self.occupied: set[int] = set()
        """Steps that were here before this run. It saves at one only where that is superseded."""
        self.accepted: list[int] = []
        """This run's latest steps here that are committed or on their way."""
        self._rank = rank

    @property
    def prunes(self) -> bool:
        """Whether this rank does."""
        return not self.root.shared or self._rank() == 0

    def announce(self, kind: Kind, action: Action, step: int | None, **facts: Any) -> Event:
        uri = self.root.uri if step is None else self.root.uri_of(step)
        event = Event(
            kind=kind, action=action, step=step, uri=uri, tier=self.tier, rank=self._rank(), **facts
        )
        announce(event)
        return event

    def _pruned(self, step: int | None, size: int, seconds: float, error: CheckpointError | None) -> None:
        self.announce(
            "failed" if error else "pruned", "prune", step, bytes=size, seconds=seconds, error=error
        )


class StepWatcher(Watcher):
    """Follows the save of one step in one lane."""

    def __init__(self, lane: Lane, step: int, sweep: Callable[[], None] | None) -> None:
        self._lane = lane
        self._step = step
        self._sweep = sweep

    def staged(self, size: int, seconds: float) -> None:
        self._lane.accepted.append(self._step)
        self._lane.announce("staged", "save", self._step, bytes=size, seconds=seconds)

    def committed(self, report: SaveReport) -> None:
        accepted = self._lane.accepted
        del accepted[: accepted.index(self._step)]
        seconds = report.seconds["total"]
        self._lane.announce("committed", "save", self._step, bytes=report.bytes, seconds=seconds)

    def failed(self, error: BaseException) -> None:
        self._lane.accepted.remove(self._step)
        self._lane.pruner.note_failed_save(self._step)
        self._lane.announce("failed", "save", self._step, error=error)

    def follow_up(self) -> None:
        if self._lane.prunes:
            self._lane.pruner.prune(self._step)
        if self._sweep:
            # The job's store may be gone by now, and its keys with it.
            with suppress(CoordinationError):
                self._sweep()
