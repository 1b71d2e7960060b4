"""Converts nested plain data, as `torch.save` files hold it, to a catalog and back. See `backend.trees`."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardkeep.errors import CheckpointError
from shardkeep.planner.boxes import whole
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Container, Entry
from shardkeep.planner.keys import Path, dotted
from shardkeep.state import foreign_subclasses, module_metadata, values
from shardkeep.state.nesting import nest
from shardkeep.state.optimizer_naming import EMPTY_GROUPS, GROUPS, STATE, alike, split_by_sizes
from shardkeep.state.subclasses import dtype_of
from shardkeep.state.tree import children_of, container_of, holds_live, is_container
from shardkeep.tensors.memory import DTYPE_NAMES
from shardkeep.tensors.shards import is_composite, is_sharded, memory_of


def flatten(tree: Mapping[Any, Any], allow_pickle: bool) -> tuple[Catalog, dict[Path, Any]]:
    """Return the catalog of `tree`, and for each path its tensor or its encoded value."""
    entries: list[Entry] = []
    containers: list[Container] = []
    leaves: dict[Path, Any] = {}
    tied: dict[Hashable, Path] = {}

    def add(node: Any, path: Path) -> None:
        if isinstance(node, Tensor):
            if not is_sharded(node) and is_composite(node):
                add_composite(node, path)
                return
            if is_sharded(node) or node.layout is not torch.strided or node.dtype not in DTYPE_NAMES:
                raise CheckpointError(f"{dotted(path)} is a sharded or nested tensor, which can't be read.")
            tied_to = tied.setdefault(memory_of(node), path) if node.numel() else path
            entries.append(
                Entry(
                    path,
                    DTYPE_NAMES[node.dtype],
                    tuple(node.shape),
                    alias=None if tied_to is path else tied_to,
                )
            )
            leaves[path] = node
        elif not path or (is_container(node) and holds_live(node)):
            if path and (container := container_of(node, path)):
                containers.append(container)
            notes = module_metadata.Notes(node, str, path, allow_pickle)
            for part, child in children_of(node, path):
                start = len(entries)
                add(child, (*path, part))
                if notes.exist and (metadata := notes.of(str(part))) is not None:
                    entries[start:] = module_metadata.attach(entries[start:], len(path), metadata)
        else:
            entries.append(Entry(path, kind="value"))
            leaves[path] = values.encode(node, path, allow_pickle=allow_pickle)

    def add_composite(tensor: Tensor, path: Path) -> None:
        outer = Entry(path, dtype_of(tensor), tuple(tensor.shape))
        for entry, data in (foreign_subclasses.flatten(outer, [(whole(outer.shape), tensor)]) or {}).items():
            if isinstance(data, bytes):
                entries.append(entry)
                leaves[entry.path] = data
            else:
                [(_, _, find)] = data
                add(find(tensor), entry.path)

    try:
        add(tree, ())
    except RecursionError:
        raise CheckpointError("The state contains itself, or is nested too deeply.") from None
    return Catalog(entries, containers), leaves


def build(catalog: Catalog, leaves: Mapping[Path, Any], allow_pickle: bool) -> dict[Any, Any]:
    """Rebuild the nested data from a catalog and its leaves, with optimizers in torch's layout."""
    decoded = [
        (
            e.path,
            values.decode(leaves[e.path], e.path, allow_pickle=allow_pickle)
            if e.kind == "value"
            else leaves[e.path],
        )
        for e in catalog.entries
    ]
    tree: dict[Any, Any] = nest(decoded, {container.path: container for container in catalog.containers})
    for container in catalog.containers:
        if container.kind == "optimizer":
            _to_torch_layout(item_at(tree, container.path), container.groups)
    return module_metadata.with_metadata(tree, catalog.entries, allow_pickle)


def item_at(tree: Any, path: Path) -> Any:
    for part in path:
        tree = tree[values.from_part(part)]
    return tree


def _to_torch_layout(optimizer: dict[Any, Any], sizes: Sequence[int]) -> None:
    """Turn the optimizer's `param_groups`, saved by parameter name, into torch's list of groups, in place."""
    by_name, empty = optimizer.get(GROUPS, {}), optimizer.pop(EMPTY_GROUPS, {})
    optimizer.setdefault(STATE, {})
    members = split_by_sizes(list(by_name), sizes)
    if members is None or not all(alike(by_name[names[0]], by_name[n]) for names in members for n in names):
        # The saved sizes do not apply, as after merging pipeline stages. Make one group of each run of
        # consecutive parameters with equal hyperparameters.
        runs: list[list[Any]] = []
        for name, group in by_name.items():
            if not runs or not alike(by_name[runs[-1][0]], group):
                runs.append([])
            runs[-1].append(name)
        members = list(runs)
    optimizer[GROUPS] = [
        (by_name[names[0]] if names else empty.get(index, {})) | {"params": list(names)}
        for index, names in enumerate(members)
    ]
