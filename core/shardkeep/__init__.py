"""Save and load distributed PyTorch training state."""

from shardkeep.api import convert, inspect, load, read, recover, save, verify
from shardkeep.errors import (
    BackendError,
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CoordinationError,
    CorruptCheckpointError,
    StateMismatchError,
)
from shardkeep.reports import CheckpointInfo, LoadReport, SaveReport, TensorInfo
from shardkeep.state.markers import RNG, PerRank

__all__ = [
    "RNG",
    "BackendError",
    "CheckpointError",
    "CheckpointExistsError",
    "CheckpointInfo",
    "CheckpointNotFoundError",
    "CoordinationError",
    "CorruptCheckpointError",
    "LoadReport",
    "PerRank",
    "SaveReport",
    "StateMismatchError",
    "TensorInfo",
    "convert",
    "inspect",
    "load",
    "read",
    "recover",
    "save",
    "verify",
]
