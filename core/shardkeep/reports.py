"""What saves, loads and `inspect` return."""

import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class SaveReport:
    """What one rank did in a save or a conversion."""

    uri: str
    format: str
    bytes: int
    """What this rank wrote to the store."""
    seconds: Mapping[str, float]
    """The seconds spent in each phase, with their sum under "total"."""
    cast: tuple[str, ...] = ()
    """Keys that the `dtype` option converted."""
    committed: bool = True
    """False only with `collective=False`, on a rank that leaves the commit to another."""
    reused: int = 0
    """The bytes that this rank took from the base of an incremental save, and did not write."""


class SaveFuture(Future[SaveReport]):
    """What `async_save` returns."""

    staged: Future[None]
    """Done once the state is free to change. It never raises: an error is that of the save."""


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    """What one rank did in a load."""

    uri: str
    format: str
    bytes: int
    """What this rank read from the store."""
    seconds: Mapping[str, float]
    """The seconds spent in each phase, with their sum under "total"."""
    missing: tuple[str, ...] = ()
    """Keys of this rank's state that were not saved, and keep their live value."""
    unexpected: tuple[str, ...] = ()
    """Saved keys that no rank's state has, and that `allow_unexpected` let pass."""
    skipped: tuple[str, ...] = ()
    """Saved top-level entries that no rank asked for."""
    cast: tuple[str, ...] = ()
    """Keys that were converted to the live tensor's dtype."""
    tied: tuple[str, ...] = ()
    """Keys that the checkpoint leaves out because they are tied, and that were filled from their twin."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """For each saved key that `rename` changed, the key that it became."""


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: str
    """The name of the dtype, such as "bfloat16"."""


@dataclass(frozen=True, kw_only=True)
class CheckpointInfo:
    """What a checkpoint holds."""

    uri: str
    format: str
    world_size: int
    tensors: Mapping[str, TensorInfo]
    values: tuple[str, ...]
    """Keys of Python values."""
    per_rank: tuple[str, ...]
    """Keys under which each rank saved its own."""
    bytes: int
    """The total size of the tensors. Tied tensors count once, and per-rank tensors are left out."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """What else the format knows, such as the time of the save."""


@dataclass(frozen=True, kw_only=True)
class StepInfo:
    """A committed step of a `Run`."""

    step: int
    uri: str
    metrics: Mapping[str, float | None]
    """None stands for a value that is not finite."""
    pinned: bool


class Stopwatch:
    """Measures the seconds of each phase, for a report."""

    def __init__(self) -> None:
        self._laps: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, phase: str) -> None:
        """Count the time since the last lap towards `phase`."""
        now = time.perf_counter()
        self._laps[phase] = self._laps.get(phase, 0.0) + now - self._last
        self._last = now

    def seconds(self) -> dict[str, float]:
        return self._laps | {"total": sum(self._laps.values())}
