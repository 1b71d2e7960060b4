"""Nested Python objects to catalog entries and back, for formats that store such objects themselves.

These import torch when they are called.
"""

from collections.abc import Mapping
from typing import Any

from shardkeep.planner.catalog import Catalog
from shardkeep.planner.keys import Path


def flatten_tree(tree: Mapping[Any, Any], *, allow_pickle: bool = False) -> tuple[Catalog, dict[Path, Any]]:
    """The catalog of nested containers, and for each entry its tensor or its encoded value.

    Tensors may be on the meta device. Raises `CheckpointError` for what a state may not hold.
    """
    from shardkeep.state.plain import flatten

    return flatten(tree, allow_pickle)


def build_tree(catalog: Catalog, leaves: Mapping[Path, Any], *, allow_pickle: bool = False) -> dict[Any, Any]:
    """Nested containers from each entry's leaf: encoded bytes for a value, and any object for a tensor.

    Optimizers get torch's own layout, by parameter name, which `Optimizer.load_state_dict` takes.
    """
    from shardkeep.state.plain import build

    return build(catalog, leaves, allow_pickle)
