"""Converting nested Python objects to catalog entries and back, for formats that store such objects.

Most of these functions import torch when they are called.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardkeep.planner.boxes import Box
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.flat_keys import nested_catalog
from shardkeep.planner.keys import Path as KeyPath


def flatten_tree(
    tree: Mapping[Any, Any], *, allow_pickle: bool = False
) -> tuple[Catalog, dict[KeyPath, Any]]:
    """Return the catalog of a nested state, and each entry's tensor or encoded value by path.

    Tensors may be on the meta device. Raises `CheckpointError` for an object that cannot be saved.
    """
    from shardkeep.state.plain import flatten

    return flatten(tree, allow_pickle)


def flatten_subclass(
    entry: Entry, shards: Sequence[tuple[Box, Any]]
) -> dict[Entry, bytes | list[tuple[Box, int, Callable[[Any], Any]]]] | None:
    """Return the entries that replace `entry` if its shards are subclasses that hold codes and scales.

    `shards` gives each box with its tensor, which may be on the meta device. One tensor may stand for all
    shards that are alike. A new entry maps to its encoded value, or to its pieces. A piece is a box, the
    index of a shard, and a function that takes that shard's tensor and returns the piece's.
    """
    from shardkeep.state import foreign_subclasses

    return foreign_subclasses.flatten(entry, shards)


def build_tree(
    catalog: Catalog, leaves: Mapping[KeyPath, Any], *, allow_pickle: bool = False
) -> dict[Any, Any]:
    """Rebuild the nested state from `leaves`: encoded bytes for each value, any object for each tensor.

    An optimizer's state comes out keyed by parameter name, in the layout that `Optimizer.load_state_dict`
    takes.
    """
    from shardkeep.state.plain import build

    return build(catalog, leaves, allow_pickle)


def encode_value(value: Any, path: KeyPath, *, allow_pickle: bool = False, opaque: bool = False) -> bytes:
    """Encode one Python value, including any tensors inside it. `path` names it in error messages.

    With `opaque`, `value` is bytes that other code serialized. Loading that key raises an error that names
    it.
    """
    from shardkeep.state import objects, values

    return objects.encode(values.Opaque(value) if opaque else value, path, allow_pickle=allow_pickle)


def decode_value(data: bytes, path: KeyPath, *, allow_pickle: bool = False) -> tuple[Any, bool]:
    """Decode bytes from `encode_value`. Return the value, and whether it is opaque."""
    from shardkeep.state import objects, values

    value = values.decode(data, path, allow_pickle=allow_pickle, allow_opaque=True)
    if type(value) is values.Opaque:
        return bytes(value), True
    return objects.Reviver(None, strict=False).revive(value), False


def to_dcp_keys(
    catalog: Catalog,
    values: Mapping[KeyPath, bytes],
    groups: Mapping[str, Sequence[tuple[int, Sequence[str] | None]]] | None = None,
    *,
    allow_pickle: bool = False,
) -> dict[str, tuple[KeyPath, Any]]:
    """Map each flat key that torch.distributed.checkpoint (DCP) would give this state to its path and leaf.

    `values` holds the encoded values by path. In the result, each tensor is represented by the `Entry` that
    stores it, even inside a leaf such as a tuple. Per-rank state is left out. Optimizers appear in both
    layouts of `get_state_dict`; `groups` may give the size and `param_names` of each parameter group, by the
    optimizer's key. A `flattened` catalog needs no `values`, and its values stay entries too.
    """
    from shardkeep.state import flattening

    return flattening.flat_leaves(catalog, values, groups or {}, allow_pickle)


def from_dcp_keys(entries: Sequence[Entry], planner_data: object) -> Catalog:
    """Build a catalog from entries whose paths are flat DCP keys, `(key,)`, nested as `planner_data` says."""
    return nested_catalog(entries, planner_data)
