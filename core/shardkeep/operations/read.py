"""Implements `shardkeep.read`, which reads a checkpoint into new CPU objects without a live state."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

from shardkeep.engine.reading import Loader
from shardkeep.errors import CorruptCheckpointError, StateMismatchError
from shardkeep.interfaces.format import Reader
from shardkeep.operations.inspect import is_implied, opened
from shardkeep.operations.layout import with_declared_dtypes
from shardkeep.planner import ranks
from shardkeep.planner.boxes import whole
from shardkeep.planner.casting import casts, warn_of_idle_patterns
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path, dotted, matcher
from shardkeep.planner.selection import select
from shardkeep.registry.uri import UriLike
from shardkeep.state.nesting import nest, read_leaves, read_own, walk_own
from shardkeep.state.objects import Reviver
from shardkeep.state.tree import children_of
from shardkeep.system.gc_pause import gc_paused

_LARGE = 64 << 20


@gc_paused()
def read(uri: UriLike, keys: str | Iterable[str] | None, options: Mapping[str, Any] | None) -> dict[Any, Any]:
    with opened("read", uri, options) as (session, reader):
        catalog = reader.catalog
        loader = Loader(session.store, session.workers, verify=session.options["verify"])
        allow_pickle = session.options["allow_pickle"]
        declared = with_declared_dtypes(reader, session, session.options).entries
        warn_of_idle_patterns(declared, session.options)
        how = {"allow_pickle": allow_pickle, "dtypes": casts(declared, session.options)}
        # A dict with no tensors is saved as one value, and a key may name something inside it.
        patterns = dict.fromkeys([keys] if isinstance(keys, str) else keys or ())
        inside = _inside_values(patterns, catalog.entries)
        entries = select(
            catalog, None if keys is None else [p for p in patterns if p not in inside], session.store.uri
        )
        entries = [e for e in entries if not is_implied(reader, e) or dotted(e.path) in patterns]
        _require_stored(reader, entries, session.store.uri)
        found = dict(read_leaves(loader, reader, [e for e in entries if e.kind != "own"], **how))
        for _, own, wanted in walk_own(reader, entries):
            _require_stored(own, wanted, session.store.uri)
        for entry in entries:
            if entry.kind == "own":
                holders = ranks.Listed(catalog.holders(entry))
                found[entry.path] = {
                    rank: read_own(
                        loader, reader, entry.path, rank, allow_pickle=allow_pickle, options=session.options
                    )
                    for rank in holders
                }
        leaves = [(entry.path, found[entry.path]) for entry in entries]
        for pattern, entry in inside.items():
            [(path, value)] = read_leaves(loader, reader, [entry], **how)
            if not (matches := list(_within(path, value, pattern))):
                raise StateMismatchError(f"No key of {session.store.uri} matches {pattern!r}.")
            leaves += matches if path not in found else []
        session.operation.watch(reader.confirm)
        state: dict[Any, Any] = nest(leaves, {container.path: container for container in catalog.containers})
        return cast(dict[Any, Any], Reviver(None, strict=False).revive(state))


def _inside_values(patterns: Collection[str], entries: Iterable[Entry]) -> dict[str, Entry]:
    """Return the patterns that name something inside a value entry, each mapped to that entry."""
    values = {dotted(entry.path): entry for entry in entries if entry.kind == "value"} if patterns else {}
    prefixes = ((p, p[:end]) for p in patterns for end, char in enumerate(p) if char == ".")
    return {pattern: values[prefix] for pattern, prefix in prefixes if prefix in values}


def _require_stored(reader: Reader, entries: Sequence[Entry], uri: str) -> None:
    """Raise unless the stored chunks of each large tensor add up to its shape.

    This runs before allocation, because a damaged index can claim any shape.
    """
    paths = {e.alias or e.path for e in entries if e.kind == "tensor" and e.nbytes > _LARGE}
    if not paths:
        return
    large = [entry for entry in reader.catalog.entries if entry.path in paths]
    for entry, chunks in zip(large, reader.locate([(e, whole(e.shape)) for e in large]), strict=True):
        if sum(chunk.box.numel for chunk in chunks) != whole(entry.shape).numel:
            raise CorruptCheckpointError(
                f"The pieces of {dotted(entry.path)} in {uri} do not add up to its shape {entry.shape}."
            )


def _within(path: Path, value: Any, pattern: str) -> Iterator[tuple[Path, Any]]:
    """Yield the items inside a decoded value whose keys match `pattern`."""
    if matcher(pattern)(dotted(path)):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for part, child in children_of(value, path):
            yield from _within((*path, part), child, pattern)
