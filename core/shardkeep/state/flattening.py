"""Flattens a state the way torch.distributed.checkpoint (DCP) does, into one leaf for each dotted key.

DCP descends into every mapping, and into every list that holds a mapping or a tensor. Anything else is one
leaf, even a tuple of tensors. Keys become strings, mappings lose their types, and empty mappings vanish.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from shardkeep.errors import CheckpointError
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path, dotted
from shardkeep.state.optimizer_naming import GROUPS, MEMBERSHIP
from shardkeep.state.plain import build, item_at

Groups = Sequence[tuple[int, Sequence[str] | None]]
"""For each parameter group of an optimizer: its number of parameters, and its `param_names` if any."""


def flat_leaves(
    catalog: Catalog, encoded: Mapping[Path, bytes], groups: Mapping[str, Groups], allow_pickle: bool
) -> dict[str, tuple[Path, Any]]:
    """Return the path and the leaf for each DCP key of a catalog. Implements `backend.to_dcp_keys`."""
    by_path = {entry.path: entry for entry in catalog.entries}
    entries = [entry for entry in catalog.entries if entry.kind != "own"]
    if catalog.flattened:
        lists = {container.path for container in catalog.containers if container.kind == "list"}
        return _by_key(
            (
                tuple(p if e.path[:n] in lists else str(p) for n, p in enumerate(e.path)),
                by_path[e.alias or e.path],
            )
            for e in entries
        )
    leaves = {e.path: encoded[e.path] if e.kind == "value" else by_path[e.alias or e.path] for e in entries}
    inner = {entry.path[:length] for entry in entries for length in range(len(entry.path))}
    containers = [container for container in catalog.containers if container.path in inner]
    tree = build(replace(catalog, entries=entries, containers=containers), leaves, allow_pickle)
    for container in containers:
        if container.kind == "optimizer":
            node = item_at(tree, container.path)
            node[GROUPS] = _regrouped(node[GROUPS], groups.get(dotted(container.path), ()))
            node |= _by_parameter(node[GROUPS])
    return _by_key(_leaves(tree, ()))


def _by_key(leaves: Iterable[tuple[Path, Any]]) -> dict[str, tuple[Path, Any]]:
    flat: dict[str, tuple[Path, Any]] = {}
    for path, leaf in leaves:
        if (key := dotted(path)) in flat:
            raise CheckpointError(
                f"torch.distributed.checkpoint flattens two keys of this state to {key}. Rename one."
            )
        flat[key] = path, leaf
    return flat


def flattens_to_nothing(node: Any) -> bool:
    """Whether DCP's flattening yields no leaf for this object, as for an empty dict."""
    return next(_leaves(node, ()), None) is None


def _leaves(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    children: Iterable[tuple[str | int, Any]]
    if isinstance(node, Mapping):
        children = ((str(key), child) for key, child in node.items())
    elif _is_flattened_list(node):
        children = enumerate(node)
    else:
        yield path, node
        return
    for part, child in children:
        yield from _leaves(child, (*path, part))


def _is_flattened_list(node: Any) -> bool:
    return isinstance(node, list) and any(
        isinstance(x, Mapping | Tensor | Entry) or _is_flattened_list(x) for x in node
    )


def _regrouped(merged: list[dict[str, Any]], live: Groups) -> list[dict[str, Any]]:
    """Split `merged` into the live optimizer's groups, and add the `param_names` that a catalog omits.

    Return `merged` unchanged if the live groups do not fit it.
    """
    members = [(name, group) for group in merged for name in group["params"]]
    if sum(size for size, _ in live) != len(members):
        return merged
    remaining = iter(members)
    groups = []
    for size, names in live:
        taken = list(islice(remaining, size))
        if not taken or taken[0][1] is not taken[-1][1]:
            return merged
        listed = ([name for name, _ in taken], names)
        groups.append(taken[0][1] | {f: list(v) for f, v in zip(MEMBERSHIP, listed, strict=True) if v})
    return groups


def _by_parameter(groups: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the `param_groups.<name>.<field>` keys that `flatten_optimizer_state_dict=True` expects.

    The `state` keys need no such copy, because their dotted form is the same in both layouts.
    """
    return {
        f"{GROUPS}.{name}.{field}": value
        for group in groups
        for name in group["params"]
        if isinstance(name, str) and not name.isdigit()
        for field, value in group.items()
        if field != "params"
    }
