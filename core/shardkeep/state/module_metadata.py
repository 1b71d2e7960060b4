"""Carries the `_metadata` of a module's state dict, which tells a submodule's load code its saved version.

Each submodule's notes are stored in the entries below it (see `Entry.metadata`). They therefore follow those
entries through a rename, a selection, and the merging of pipeline stages.
"""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from shardkeep.errors import CheckpointError
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path, dotted
from shardkeep.state import values
from shardkeep.state.modules import LiveModule
from shardkeep.state.saved import Saved
from shardkeep.tensors import torch_private

Metadata = tuple[tuple[int, str], ...]
_DEFAULT = {"version": 1}


class Notes:
    """The metadata of one state dict, ready for its entries. `unwrap` gives the saved form of a key."""

    def __init__(self, state_dict: Any, unwrap: Callable[[str], str], path: Path, allow_pickle: bool) -> None:
        noted = torch_private.module_metadata(state_dict)
        self.exist = bool(noted)
        self._encoded = {
            unwrap(_prefix(name)): _encode(notes, (*path, name), allow_pickle)
            for name, notes in noted.items()
            if notes != _DEFAULT
        }

    def of(self, key: str) -> Metadata | None:
        """Return the `Entry.metadata` for an item of the state dict."""
        if not self._encoded:
            return () if self.exist else None
        return tuple((depth, self._encoded[p]) for depth, p in _prefixes(key) if p in self._encoded)


def attach(entries: Iterable[Entry], module_depth: int, metadata: Metadata) -> list[Entry]:
    """Return the entries of one item of a state dict, with its metadata."""
    return [replace(entry, metadata=shifted(metadata, entry.path[module_depth + 1 :])) for entry in entries]


def shifted(metadata: Metadata, below: Path) -> Metadata:
    """Return an item's metadata for an entry at `below` inside that item."""
    more = dotted(below).count(".") + 1 if below else 0
    return tuple((depth + more, notes) for depth, notes in metadata) if more else metadata


def restore(live: LiveModule, saved: Saved, path: Path) -> set[str]:
    """Make a module's load see the saved metadata. Return the prefixes of submodules whose notes differ."""
    if live.loads_by_default or (root := saved.locate(path) if path else ()) is None:
        return set()
    encoded: dict[str, str | None] = {}
    for at, leaf in saved.under(root) if root else saved.leaves.items():
        if leaf.entry.metadata is not None and leaf.entry.path == leaf.path:
            by_depth = dict(leaf.entry.metadata)
            for depth, prefix in _prefixes(dotted(at[len(root) :])):
                encoded[prefix] = encoded.get(prefix) or by_depth.get(depth)
    # A wrapper comes before the module that it wraps, so the later notes under a prefix are the module's.
    encoded = {live.unwrap(prefix): notes for prefix, notes in encoded.items()}
    metadata = live.metadata
    names = {live.unwrap(_prefix(name)): name for name in metadata}
    changed = set()
    for prefix in names.keys() & encoded.keys():
        notes = _decode(encoded[prefix], (*path, prefix), saved.allow_pickle)
        if _encode(notes, path, True) != _encode(metadata[names[prefix]], path, True):
            metadata[names[prefix]] = notes
            changed.add(prefix)
    return changed


def with_metadata(tree: dict[Any, Any], entries: Sequence[Entry], allow_pickle: bool) -> dict[Any, Any]:
    """Return `tree` with the metadata of its entries on the state dicts in it, as `torch.save` keeps it."""
    noted: dict[Path, dict[str, Any]] = {}
    for entry in entries:
        for depth, notes in entry.metadata or ():
            words = str(entry.path[-1]).split(".")
            if depth <= len(words):
                decoded = _decode(notes, entry.path, allow_pickle)
                noted.setdefault(entry.path[:-1], {})[".".join(words[:-depth])] = decoded
    top = {"": tree}
    for path, metadata in noted.items():
        parent: Any = top
        *above, key = ("", *map(values.from_part, path))
        for part in above:
            parent = parent[part]
        if isinstance(parent, dict | list):
            names = (prefix.removesuffix(".") for name in parent[key] for _, prefix in _prefixes(str(name)))
            parent[key] = OrderedDict(parent[key])
            torch_private.set_module_metadata(
                parent[key], {name: dict(_DEFAULT) for name in names} | metadata
            )
    return top[""]


def _prefix(submodule: str) -> str:
    return f"{submodule}." if submodule else ""


def _prefixes(key: str) -> list[tuple[int, str]]:
    """Return the prefix of each submodule above a key, with the number of the key's words below it."""
    words = key.split(".")
    return [(len(words) - count, _prefix(".".join(words[:count]))) for count in range(len(words))]


def _encode(notes: Any, path: Path, allow_pickle: bool) -> str:
    try:
        return values.encode(dict(notes), path, allow_pickle=allow_pickle).decode()
    except CheckpointError as error:
        warnings.warn(f"Of a module's _metadata, only the version is kept. {error}", stacklevel=2)
        return values.encode({"version": notes.get("version")}, path, allow_pickle=False).decode()


def _decode(notes: str | None, path: Path, allow_pickle: bool) -> Any:
    return dict(_DEFAULT) if notes is None else values.decode(notes.encode(), path, allow_pickle=allow_pickle)
