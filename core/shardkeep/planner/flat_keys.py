"""Rebuilds nested paths from the flat dotted keys of torch.distributed.checkpoint (DCP)."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Container, Entry
from shardkeep.planner.keys import Path, dotted
from shardkeep.planner.limits import MAX_DEPTH

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def spells_integer(key: object) -> bool:
    return isinstance(key, str) and _INTEGER.fullmatch(key) is not None


def recorded_path(key: str, planner_data: object) -> Path:
    """Return the nested path that DCP's default planner recorded for `key`, or `(key,)` if there is none."""
    path = planner_data.get(key) if isinstance(planner_data, dict) else None
    if isinstance(path, tuple) and 0 < len(path) <= MAX_DEPTH and {type(part) for part in path} <= {str, int}:
        short = all(isinstance(part, str) or part.bit_length() < 63 for part in path)
        return path if short and dotted(path) == key else (key,)
    return (key,)


def nested_catalog(entries: Sequence[Entry], planner_data: object) -> Catalog:
    """Build a catalog from entries with flat paths `(key,)`, nesting them as `planner_data` records.

    The dotted form of each new path equals the entry's flat key.
    """
    order = {key: index for index, key in enumerate(planner_data if isinstance(planner_data, dict) else ())}
    entries = sorted(entries, key=lambda entry: order.get(entry.path[0], len(order)))
    paths = [recorded_path(str(entry.path[0]), planner_data) for entry in entries]
    inner = {path[:length] for path in paths for length in range(1, len(path))}
    # A key can be a leaf on one rank and a container on another. The keys below such a key stay flat.
    if clashes := inner.intersection(paths):
        paths = [(dotted(p),) if any(p[:n] in clashes for n in range(1, len(p))) else p for p in paths]
    lengths: dict[Path, int] = {}
    for path in paths:
        for depth, part in enumerate(path):
            if depth and isinstance(part, int):
                lengths[path[:depth]] = max(lengths.get(path[:depth], 0), part + 1)
    paths = _with_positions(paths, [path[:-1] for path in lengths if path[-1] == "param_groups"])
    tops = {top: index for index, top in enumerate(dict.fromkeys(path[0] for path in paths))}
    nested = [replace(entry, path=path) for entry, path in zip(entries, paths, strict=True)]
    return Catalog(
        sorted(nested, key=lambda entry: tops[entry.path[0]]),
        [Container(path, "list", length) for path, length in lengths.items()],
        flattened=True,
    )


def _with_positions(paths: list[Path], optimizers: list[Path]) -> list[Path]:
    """Convert the keys of each optimizer's `state` from digit strings back to integers.

    DCP turns the key 0 into "0", which `Optimizer.load_state_dict` would silently ignore.
    """
    states = {(*root, "state") for root in optimizers}
    if not states:
        return paths
    found = [[n for n in range(1, len(path)) if path[:n] in states] for path in paths]
    pairs = list(zip(paths, found, strict=True))
    named = {path[:n] for path, depths in pairs for n in depths if not spells_integer(path[n])}
    numbered = []
    for path, depths in pairs:
        parts = list(path)
        for n in (n for n in depths if path[:n] not in named):
            parts[n] = int(str(path[n]))
        numbered.append(tuple(parts))
    return numbered
