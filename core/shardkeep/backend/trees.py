"""Nested Python objects to catalog entries and back, for formats that store such objects themselves.

Most of these import torch when they are called.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.flat_keys import nested_catalog
from shardkeep.planner.keys import Path as KeyPath


def flatten_tree(
    tree: Mapping[Any, Any], *, allow_pickle: bool = False
) -> tuple[Catalog, dict[KeyPath, Any]]:
    """The catalog of nested containers, and for each entry its tensor or its encoded value.

    Tensors may be on the meta device. Raises `CheckpointError` for what a state may not hold.
    """
    from shardkeep.state.plain import flatten

    return flatten(tree, allow_pickle)


def build_tree(
    catalog: Catalog, leaves: Mapping[KeyPath, Any], *, allow_pickle: bool = False
) -> dict[Any, Any]:
    """Nested containers from each entry's leaf: encoded bytes for a value, and any object for a tensor.

    Optimizers get torch's own layout, by parameter name, which `Optimizer.load_state_dict` takes.
    """
    from shardkeep.state.plain import build

    return build(catalog, leaves, allow_pickle)


def encode_value(value: Any, path: KeyPath, *, allow_pickle: bool = False, opaque: bool = False) -> bytes:
    """One value's encoded bytes. Tensors inside it are copied in. `path` is for messages.

    With `opaque`, `value` is bytes that somebody else serialized: a load refuses them, by key.
    """
    from shardkeep.state import values

    return values.encode(values.Opaque(value) if opaque else value, path, allow_pickle=allow_pickle)


def decode_value(data: bytes, path: KeyPath, *, allow_pickle: bool = False) -> tuple[Any, bool]:
    """The inverse of `encode_value`: the value, and whether it is opaque."""
    from shardkeep.state import values

    value = values.decode(data, path, allow_pickle=allow_pickle, allow_opaque=True)
    return (bytes(value), True) if type(value) is values.Opaque else (value, False)


def to_dcp_keys(
    catalog: Catalog,
    values: Mapping[KeyPath, bytes],
    groups: Mapping[str, Sequence[tuple[int, Sequence[str] | None]]] | None = None,
    *,
    allow_pickle: bool = False,
) -> dict[str, tuple[KeyPath, Any]]:
    """The path and leaf under each key that torch.distributed.checkpoint would give this state.

    Each tensor is the `Entry` that has its bytes, also inside a leaf such as a tuple. Per-rank state is
    left out. Optimizers get both of `get_state_dict`'s layouts; `groups` may give, by key, the size and the
    `param_names` of each of their groups. `values` are the encoded values. A catalog that is `flattened`
    already needs none: its values stay entries too.
    """
    from shardkeep.state import flattening

    return flattening.flat_leaves(catalog, values, groups or {}, allow_pickle)


def from_dcp_keys(entries: Sequence[Entry], planner_data: object) -> Catalog:
    """A catalog of entries whose paths are such flat keys, `(key,)`, nested as DCP's `planner_data` says."""
    return nested_catalog(entries, planner_data)
