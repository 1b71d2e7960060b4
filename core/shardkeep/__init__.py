"""Save and load distributed PyTorch training state."""

import importlib
import typing

from shardkeep.api import (
    async_save,
    convert,
    delete,
    inspect,
    load,
    read,
    recover,
    save,
    transfer,
    verify,
    wait,
)
from shardkeep.checkpointer import Checkpointer, Run, Tier
from shardkeep.coordinator.group import ALONE
from shardkeep.errors import (
    BackendError,
    CheckpointChangedError,
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CoordinationError,
    CorruptCheckpointError,
    RootTakenOverError,
    StateMismatchError,
)
from shardkeep.interfaces.events import Event
from shardkeep.reports import CheckpointInfo, LoadReport, SaveReport, StepInfo, TensorInfo
from shardkeep.state.markers import RNG, PerRank, Trainable

__all__ = [
    "ALONE",
    "RNG",
    "BackendError",
    "CheckpointChangedError",
    "CheckpointError",
    "CheckpointExistsError",
    "CheckpointInfo",
    "CheckpointNotFoundError",
    "Checkpointer",
    "CoordinationError",
    "CorruptCheckpointError",
    "Event",
    "LoadReport",
    "PerRank",
    "RootTakenOverError",
    "Run",
    "SaveReport",
    "StateMismatchError",
    "StepInfo",
    "TensorInfo",
    "Tier",
    "Trainable",
    "async_save",
    "convert",
    "delete",
    "inspect",
    "load",
    "read",
    "recover",
    "save",
    "transfer",
    "verify",
    "wait",
]

# Hidden from type checkers, which would otherwise accept every misspelt name.
if not typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """These modules are imported at their first use, which keeps `import shardkeep` quick."""
        if name in ("dcp", "transforms"):
            return importlib.import_module(f"shardkeep.{name}")
        raise AttributeError(f"module 'shardkeep' has no attribute {name!r}")
