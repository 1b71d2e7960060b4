"""Reading a checkpoint whole, into new objects."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shardkeep.engine.reading import Loader
from shardkeep.errors import StateMismatchError
from shardkeep.operations.inspect import is_implied, opened
from shardkeep.planner import ranks
from shardkeep.planner.keys import Path, dotted, matcher
from shardkeep.planner.selection import select
from shardkeep.registry.uri import UriLike
from shardkeep.state.nesting import nest, read_leaves, read_own
from shardkeep.state.survey import items_of


def read(uri: UriLike, keys: str | Iterable[str] | None, options: Mapping[str, Any] | None) -> dict[Any, Any]:
    with opened("read", uri, options) as (site, reader):
        catalog = reader.catalog
        loader = Loader(site.store, site.workers, verify=site.options["verify"])
        how = {"allow_pickle": site.options["allow_pickle"], "dtype": site.options["dtype"]}
        # A dict with no tensors is saved as one value, and a key may name something inside it.
        patterns = [keys] if isinstance(keys, str) else list(keys or ())
        values = (
            {f"{dotted(entry.path)}.": entry for entry in catalog.entries if entry.kind == "value"}
            if keys
            else {}
        )
        inside = {p: entry for p in patterns for prefix, entry in values.items() if p.startswith(prefix)}
        entries = select(
            catalog, None if keys is None else [p for p in patterns if p not in inside], site.store.uri
        )
        entries = [e for e in entries if not is_implied(reader, e) or dotted(e.path) in patterns]
        found = dict(read_leaves(loader, reader, [e for e in entries if e.kind != "own"], **how))
        for entry in entries:
            if entry.kind == "own":
                holders = ranks.unpack(catalog.holders(entry))
                found[entry.path] = {
                    rank: read_own(loader, reader, entry.path, rank, **how) for rank in holders
                }
        leaves = [(entry.path, found[entry.path]) for entry in entries]
        for pattern, entry in inside.items():
            [(path, value)] = read_leaves(loader, reader, [entry], **how)
            if not (matches := list(_within(path, value, pattern))):
                raise StateMismatchError(f"No key of {site.store.uri} matches {pattern!r}.")
            leaves += matches if path not in found else []
        site.operation.watch(reader.confirm)
        state: dict[Any, Any] = nest(leaves, {container.path: container for container in catalog.containers})
        return state


def _within(path: Path, value: Any, pattern: str) -> Iterator[tuple[Path, Any]]:
    if matcher(pattern)(dotted(path)):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for part, child in items_of(value, path):
            yield from _within((*path, part), child, pattern)
