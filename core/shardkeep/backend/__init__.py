"""Everything that a plugin may import. Importing this does not import torch."""

from shardkeep.backend.configuration import Alias, Defaults
from shardkeep.backend.dequantizer import DequantizerBackend, DequantizerContext, QuantizedWeight, StoredPart
from shardkeep.backend.events import Event
from shardkeep.backend.format import (
    Chunk,
    DecodedChunk,
    Format,
    FormatContext,
    Holdings,
    OwnState,
    RawChunk,
    Reader,
    SaveJob,
    Workers,
    WriteItem,
    Writer,
)
from shardkeep.backend.layer import Calls, Channel, Layer, LayerContext, Team
from shardkeep.backend.plugin import (
    API_VERSION,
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
from shardkeep.backend.registration import Registration, register_plugin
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
from shardkeep.backend.trees import (
    build_tree,
    decode_value,
    encode_value,
    flatten_tree,
    from_dcp_keys,
    to_dcp_keys,
)
from shardkeep.errors import (
    BackendError,
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CoordinationError,
    CorruptCheckpointError,
)
from shardkeep.planner.boxes import Box, Shape
from shardkeep.planner.catalog import Catalog, Container, Entry
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.planner.keys import Path as KeyPath
from shardkeep.planner.keys import dotted

__all__ = [
    "API_VERSION",
    "ITEMSIZE",
    "Alias",
    "Backend",
    "BackendError",
    "Box",
    "Buffer",
    "Calls",
    "Catalog",
    "Channel",
    "CheckpointError",
    "CheckpointExistsError",
    "CheckpointNotFoundError",
    "Chunk",
    "Container",
    "CoordinationError",
    "CorruptCheckpointError",
    "DecodedChunk",
    "Defaults",
    "DequantizerBackend",
    "DequantizerContext",
    "Entry",
    "Event",
    "Format",
    "FormatBackend",
    "FormatContext",
    "Holdings",
    "KeyPath",
    "Layer",
    "LayerBackend",
    "LayerContext",
    "ObjectExistsError",
    "ObjectInfo",
    "ObjectNotFoundError",
    "ObjectTooShortError",
    "Option",
    "OwnState",
    "QuantizedWeight",
    "RawChunk",
    "Reader",
    "Registration",
    "SaveJob",
    "Shape",
    "Store",
    "StoreBackend",
    "StoreContext",
    "StoreWrapper",
    "StoredPart",
    "Team",
    "Workers",
    "WriteItem",
    "Writer",
    "build_tree",
    "decode_value",
    "dotted",
    "encode_value",
    "flatten_tree",
    "from_dcp_keys",
    "hookimpl",
    "parse_count",
    "parse_flag",
    "parse_seconds",
    "parse_size",
    "parse_text",
    "register_plugin",
    "to_dcp_keys",
]

# Former names, until the last built-in backend has moved to the present ones.
from shardkeep.backend.trees import to_dcp_keys as flat_leaves
from shardkeep.errors import bullets, nearest
from shardkeep.planner.boxes import any_overlap, whole
from shardkeep.planner.flat_keys import nested_catalog
from shardkeep.planner.keys import Path
from shardkeep.planner.merge import root_in
from shardkeep.planner.parts import join_parts

__all__ += ["Path", "any_overlap", "bullets", "flat_leaves", "join_parts", "nearest", "nested_catalog"]
__all__ += ["root_in", "whole"]
