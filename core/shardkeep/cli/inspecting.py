"""`shardkeep inspect`: shows a checkpoint's keys as a tree, with shapes, dtypes and sizes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from shardkeep.checkpointer.naming import with_steps
from shardkeep.cli.output import Result, counted, moment, size, table
from shardkeep.cli.settings import options_from
from shardkeep.operations.inspect import is_implied, opened
from shardkeep.planner.entries import Entry
from shardkeep.planner.selection import select

_DEEPEST = 64
"""The deepest level of the tree. It bounds the recursion, since a key may hold any number of dots."""


@dataclass
class _Node:
    children: dict[str, "_Node"] = field(default_factory=dict)
    leaves: list[dict[str, Any]] = field(default_factory=list)
    """The row of the entry whose key ends at this node, if there is one."""
    bytes: int = 0
    count: int = 0


def run(uri: str, assignments: Sequence[str] | None, keys: Sequence[str], depth: int | None) -> Result:
    options = options_from(assignments)
    return with_steps(partial(_inspect, options=options, keys=keys, depth=depth), [(uri, options)])


def _inspect(uri: str, options: dict[str, Any], keys: Sequence[str], depth: int | None) -> Result:
    with opened("inspect", uri, options) as (session, reader):
        catalog = reader.catalog
        key_of = dict(zip((entry.path for entry in catalog.entries), catalog.keys(), strict=True))
        entries = [e for e in select(catalog, keys or None, session.store.uri) if not is_implied(reader, e)]
        details = reader.details()
        facts = {"uri": session.store.uri, "format": session.format_name, "world_size": catalog.world_size}
    rows = [_row(key_of[e.path], e, key_of[e.alias] if e.alias else None) for e in entries]
    total = sum(row["bytes"] for row in rows)

    def lines() -> Iterator[str]:
        created = details.get("created")
        about = [f"{facts['format']} format", counted(catalog.world_size, "rank")]
        about += [f"saved {moment(created)}"] if isinstance(created, float) else []
        about += [str(details[name]) for name in ("model_type", "scheme") if details.get(name)]
        yield f"{facts['uri']}: {', '.join(about)}"
        yield from table(_draw(_tree(rows), "", depth or _DEEPEST), right=[3])
        tensors = sum(row["kind"] == "tensor" for row in rows)
        others = f", and {counted(len(rows) - tensors, 'other key')}" if len(rows) > tensors else ""
        yield f"{counted(tensors, 'tensor')} of {size(total)}{others}."

    return Result(facts | {"bytes": total, "entries": rows, "details": details}, lines())


def _row(key: str, entry: Entry, tied_to: str | None) -> dict[str, Any]:
    tensor = entry.kind == "tensor"
    return {
        "key": key,
        "kind": "per_rank" if entry.kind == "own" else entry.kind,
        "shape": entry.shape if entry.dtype else None,
        "dtype": entry.dtype or None,
        "bytes": entry.nbytes if tensor and tied_to is None else 0,
        "tied_to": tied_to,
    }


def _tree(rows: Sequence[dict[str, Any]]) -> _Node:
    root = _Node()
    for row in rows:
        node = root
        for part in _parts(row["key"]):
            node = node.children.setdefault(part, _Node())
            node.bytes += row["bytes"]
            node.count += 1
        node.leaves.append(row)
    return root


def _parts(key: str) -> list[str]:
    """Split a key at its unescaped dots."""
    return re.split(r"(?<!\\)\.", key, maxsplit=_DEEPEST - 1)


def _draw(parent: _Node, indent: str, depth: int) -> Iterator[list[str]]:
    for name, node in parent.children.items():
        levels = depth - 1
        while levels and len(node.children) == 1 and not node.leaves:
            [(part, node)] = node.children.items()
            name, levels = f"{name}.{part}", levels - 1
        for row in node.leaves:
            note = {"value": "value", "per_rank": "per rank"}.get(row["kind"], "")
            stored = size(row["bytes"]) if row["kind"] == "tensor" and not row["tied_to"] else ""
            shape = "" if row["shape"] is None else str(list(row["shape"]))
            note = f"tied to {row['tied_to']}" if row["tied_to"] else note
            yield [indent + name, shape, row["dtype"] or "", stored, note]
        if node.children:
            below = node.bytes - sum(row["bytes"] for row in node.leaves)
            yield [indent + name, "", "", size(below), counted(node.count - len(node.leaves), "key")]
            if levels:
                yield from _draw(node, indent + "  ", levels)
