"""Everything that a plugin may import. Importing this does not import torch."""

from shardkeep.backend.format import (
    Chunk,
    DecodedChunk,
    Format,
    FormatContext,
    OwnState,
    RawChunk,
    Reader,
    SaveJob,
    Workers,
    WriteItem,
    Writer,
)
from shardkeep.backend.layer import Layer, LayerContext, Peers, Team
from shardkeep.backend.plugin import (
    Backend,
    FormatBackend,
    LayerBackend,
    Option,
    StoreBackend,
    hookimpl,
    parse_count,
    parse_flag,
    parse_seconds,
    parse_size,
    parse_text,
)
from shardkeep.backend.store import (
    Buffer,
    ObjectExistsError,
    ObjectInfo,
    ObjectNotFoundError,
    ObjectTooShortError,
    Store,
    StoreContext,
    StoreWrapper,
)
from shardkeep.backend.trees import build_tree, flatten_tree
from shardkeep.errors import (
    BackendError,
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CoordinationError,
    CorruptCheckpointError,
)
from shardkeep.planner.boxes import Box, whole
from shardkeep.planner.catalog import Catalog, Container, Entry
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.planner.keys import Path, dotted
from shardkeep.planner.merge import root_in
from shardkeep.planner.parts import join_parts

__all__ = [
    "ITEMSIZE",
    "Backend",
    "BackendError",
    "Box",
    "Buffer",
    "Catalog",
    "CheckpointError",
    "CheckpointExistsError",
    "CheckpointNotFoundError",
    "Chunk",
    "Container",
    "CoordinationError",
    "CorruptCheckpointError",
    "DecodedChunk",
    "Entry",
    "Format",
    "FormatBackend",
    "FormatContext",
    "Layer",
    "LayerBackend",
    "LayerContext",
    "ObjectExistsError",
    "ObjectInfo",
    "ObjectNotFoundError",
    "ObjectTooShortError",
    "Option",
    "OwnState",
    "Path",
    "Peers",
    "RawChunk",
    "Reader",
    "SaveJob",
    "Store",
    "StoreBackend",
    "StoreContext",
    "StoreWrapper",
    "Team",
    "Workers",
    "WriteItem",
    "Writer",
    "build_tree",
    "dotted",
    "flatten_tree",
    "hookimpl",
    "join_parts",
    "parse_count",
    "parse_flag",
    "parse_seconds",
    "parse_size",
    "parse_text",
    "root_in",
    "whole",
]
