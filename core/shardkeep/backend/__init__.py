"""Everything that a plugin may import. Importing this does not import torch."""

from shardkeep.backend.committing import commit_by_put
from shardkeep.backend.registration import Registration, register_plugin
from shardkeep.backend.retry import Backoff
from shardkeep.backend.torch_archives import archive_offset, dcp_storage_info, load_to_meta
from shardkeep.backend.trees import (
    build_tree,
    decode_value,
    encode_value,
    flatten_subclass,
    flatten_tree,
    from_dcp_keys,
    to_dcp_keys,
)
from shardkeep.engine.ranges import missing_as_corrupt, read_ranges
from shardkeep.errors import (
    BackendError,
    CheckpointChangedError,
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CoordinationError,
    CorruptCheckpointError,
)
from shardkeep.interfaces.block_layer import Block, BlockLayer
from shardkeep.interfaces.checked_json import decode_checked_json, encode_checked_json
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
    StoredObjects,
    SupportsSavePart,
    SupportsStoredObjects,
    Workers,
    WriteItem,
    Writer,
)
from shardkeep.interfaces.layer import Calls, Channel, Layer, LayerContext, RankGroup, Team
from shardkeep.interfaces.plugin import (
    API_VERSION,
    Alias,
    Backend,
    BlockLayerBackend,
    Codec,
    Defaults,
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
from shardkeep.system.forks import Descriptor as FileDescriptor
from shardkeep.system.forks import keep_mapping_from_forks

__all__ = [
    "API_VERSION",
    "ITEMSIZE",
    "Alias",
    "Backend",
    "BackendError",
    "Backoff",
    "Block",
    "BlockLayer",
    "BlockLayerBackend",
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
    "Codec",
    "Container",
    "CoordinationError",
    "CorruptCheckpointError",
    "DecodedChunk",
    "Defaults",
    "DequantizerBackend",
    "DequantizerContext",
    "Entry",
    "Event",
    "FileDescriptor",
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
    "StoredObjects",
    "StoredPart",
    "SupportsSavePart",
    "SupportsStoredObjects",
    "Team",
    "Workers",
    "WriteItem",
    "Writer",
    "archive_offset",
    "build_tree",
    "commit_by_put",
    "dcp_storage_info",
    "decode_checked_json",
    "decode_value",
    "dotted",
    "encode_checked_json",
    "encode_value",
    "flatten_subclass",
    "flatten_tree",
    "from_dcp_keys",
    "hookimpl",
    "keep_mapping_from_forks",
    "load_to_meta",
    "missing_as_corrupt",
    "parse_count",
    "parse_flag",
    "parse_seconds",
    "parse_size",
    "parse_text",
    "read_ranges",
    "register_plugin",
    "to_dcp_keys",
]
# The recorded public surface describes a class under its first name here, which for this one is `Team`.
__all__ += ["RankGroup"]
