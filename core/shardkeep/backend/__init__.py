"""Everything that a plugin may import. Importing this does not import torch."""

from shardkeep.backend.registration import Registration, register_plugin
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
    CheckpointChangedError,
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CoordinationError,
    CorruptCheckpointError,
)
from shardkeep.interfaces.configuration import Alias, Defaults
from shardkeep.interfaces.dequantizer import (
    DequantizerBackend,
    DequantizerContext,
    QuantizedWeight,
    StoredPart,
)
from shardkeep.interfaces.events import Event
from shardkeep.interfaces.format import (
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
from shardkeep.interfaces.layer import Calls, Channel, Layer, LayerContext, Team
from shardkeep.interfaces.plugin import (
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
from shardkeep.interfaces.store import (
    Buffer,
    ObjectExistsError,
    ObjectInfo,
    ObjectNotFoundError,
    ObjectNotStoredError,
    ObjectTooShortError,
    Store,
    StoreContext,
    StoreWrapper,
)
from shardkeep.planner.boxes import Box, Shape
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.planner.entries import Container, Entry
from shardkeep.planner.keys import Path as KeyPath
from shardkeep.planner.keys import dotted
from shardkeep.system.forks import Descriptor, keep_mapping_from_forks

# For the built-in backends, which are released together with core. These are not part of the plugin API.
_Descriptor = Descriptor
_keep_mapping_from_forks = keep_mapping_from_forks
del Descriptor, keep_mapping_from_forks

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
    "CheckpointChangedError",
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
    "ObjectNotStoredError",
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
