"""Applies the `keys`, `subtree` and `dtype` arguments of a read or a conversion to a catalog."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from shardkeep.errors import CheckpointError, StateMismatchError, nearest
from shardkeep.planner.casting import casts
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path, dotted, literal_head, matcher


def select(catalog: Catalog, keys: str | Iterable[str] | None, uri: str) -> list[Entry]:
    """The entries that `keys` matches. A pattern that matches none raises `StateMismatchError`."""
    if keys is None:
        return catalog.entries
    patterns = [keys] if isinstance(keys, str) else list(keys)
    known = catalog.keys()
    ordered = sorted(known)
    for pattern in sorted(set(patterns).difference(known)):
        if not any(map(matcher(pattern), _starting_with(literal_head(pattern), ordered))):
            raise StateMismatchError(
                f"No key of {uri} matches {pattern!r}. {nearest(pattern, known)}".rstrip()
            )
    wanted = matcher(patterns)
    return [entry for entry, key in zip(catalog.entries, known, strict=True) if wanted(key)]


def _starting_with(head: str, ordered: Sequence[str]) -> Iterator[str]:
    later = (ordered[index] for index in range(bisect_left(ordered, head), len(ordered)))
    return takewhile(lambda key: key.startswith(head), later)


class Selection:
    """A catalog of the given entries, with the `subtree` prefix removed and floats converted to `dtype`."""

    def __init__(
        self,
        catalog: Catalog,
        entries: Sequence[Entry],
        subtree: str | None,
        options: Mapping[str, Any],
        uri: str,
    ) -> None:
        if not isinstance(subtree, str | None):
            raise CheckpointError(f'subtree must be one key, such as "model", not {subtree!r}.')
        self._arguments = (subtree, options, uri)
        by_path = {entry.path: entry for entry in catalog.entries}
        self.sources: dict[Path, Entry] = {}
        """For each new path, the entry of the original catalog that has its data."""
        stored: dict[Path, Path] = {}
        moved = {entry.path: path for entry in entries if (path := _below(entry.path, subtree))}
        if subtree is not None and not moved:
            tops = sorted({str(entry.path[0]) for entry in entries})
            raise StateMismatchError(
                f"{uri} has nothing below {subtree!r}. Its top level is: {', '.join(tops[:20])}."
            )
        selected = []
        dtypes = casts(catalog.entries, options)
        for old, path in moved.items():
            entry = by_path[old]
            source = self.sources[path] = by_path[entry.alias or old]
            # If the entry that stores a tied tensor is not selected, its first selected alias stores it.
            holder = stored.setdefault(source.path, moved.get(source.path, path))
            new_dtype = dtypes.get(source.path, entry.dtype)
            selected.append(
                replace(entry, path=path, dtype=new_dtype, alias=None if holder == path else holder)
            )
        inner = {old[:length] for old in moved for length in range(1, len(old))}
        containers = [
            replace(container, path=path)
            for container in catalog.containers
            if container.path in inner and (path := _below(container.path, subtree))
        ]
        self.catalog = replace(catalog, entries=selected, containers=containers)

    def like(self, catalog: Catalog, entries: Sequence[Entry]) -> "Selection":
        """Return a selection of other entries, with the same `subtree` and `dtype`."""
        return Selection(catalog, entries, *self._arguments)


def _below(path: Path, subtree: str | None) -> Path:
    """Return `path` without the `subtree` prefix, or an empty path if it is not below `subtree`."""
    if subtree is None:
        return path
    for length in range(1, len(path) + 1):
        head = dotted(path[:length])
        if head == subtree:
            return path[length:]
        if head.startswith(f"{subtree}."):
            return (head[len(subtree) + 1 :], *path[length:])
    return ()
