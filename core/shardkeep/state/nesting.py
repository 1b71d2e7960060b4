"""Reads saved entries into new objects, and rebuilds the nested containers that they came from."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from shardkeep.engine.reading import Fill, Loader
from shardkeep.interfaces.format import Reader
from shardkeep.planner.boxes import whole
from shardkeep.planner.casting import casts
from shardkeep.planner.catalog import Catalog, own_holders
from shardkeep.planner.entries import Container, Entry
from shardkeep.planner.keys import Part, Path
from shardkeep.planner.merge import root_in
from shardkeep.state import values
from shardkeep.tensors.memory import DTYPES, allocate


class _Inner(dict[Part, Any]):
    """A dict that `nest` created for an inner node, as opposed to a saved value that is a dict."""


def nest(leaves: Iterable[tuple[Path, Any]], containers: Mapping[Path, Container], root: Path = ()) -> Any:
    """Build the object at `root` from the leaves at or below it.

    A sequence with gaps becomes a dict by index.
    """
    top = _Inner()
    for path, leaf in leaves:
        if len(path) == len(root):
            return leaf
        node = top
        for part in path[len(root) : -1]:
            if part not in node:
                node[part] = _Inner()
            node = node[part]
        node[path[-1]] = leaf
    return _build(top, root, containers)


def _build(node: _Inner, path: Path, containers: Mapping[Path, Container]) -> Any:
    children = {
        values.from_part(part): _build(child, (*path, part), containers) if type(child) is _Inner else child
        for part, child in node.items()
    }
    container = containers.get(path)
    if container is None or container.kind == "optimizer":
        return children
    if container.kind == "ordered_dict":
        return OrderedDict(children)
    if children.keys() != set(range(len(children))):
        return children
    items = [children[index] for index in range(len(children))]
    if container.kind == "deque":
        return deque(items, container.limit)
    return items if container.kind == "list" else tuple(items)


def read_leaves(
    loader: Loader,
    reader: Reader,
    entries: Sequence[Entry],
    *,
    allow_pickle: bool,
    dtypes: Mapping[Path, str] | None = None,
) -> list[tuple[Path, Any]]:
    """Read tensor and value entries into new CPU objects. Tied entries share one tensor.

    `dtypes` has the dtype of each tensor that is to be converted.
    """
    by_path = {entry.path: entry for entry in reader.catalog.entries} if any(e.alias for e in entries) else {}
    loaded: dict[Path, Any] = {}
    fills = []
    for entry in entries:
        source = by_path[entry.alias] if entry.alias else entry
        if source.kind == "tensor" and source.path not in loaded:
            name = (dtypes or {}).get(source.path, source.dtype)
            tensor = loaded[source.path] = allocate(source.shape, DTYPES[name])
            if tensor.numel():
                fills.append(Fill(source, whole(source.shape), tensor))
    encoded = [entry for entry in entries if entry.kind == "value"]
    for entry, data in zip(encoded, loader.read_values(reader, encoded), strict=True):
        loaded[entry.path] = values.decode(data, entry.path, allow_pickle=allow_pickle)
    loader.read(reader, fills)
    return [(entry.path, loaded[entry.alias or entry.path]) for entry in entries]


def walk_own(
    reader: Reader, entries: Sequence[Entry], include: Callable[[int], bool] | None = None
) -> Iterator[tuple[int, Reader, list[Entry]]]:
    """Walk the per-rank state that was saved under the `own` entries in `entries`, in rank order.

    Yields each rank, the reader of its per-rank state, and that reader's entries below the `own` entries.
    A rank for which `include` returns False is skipped without being read.
    """
    roots = {entry.path for entry in entries if entry.kind == "own"}
    for rank in own_holders(reader.catalog, entries):
        if include is None or include(rank):
            own = reader.own(rank)
            yield rank, own, [entry for entry in own.catalog.entries if root_in(roots, entry.path)]


def read_own(
    loader: Loader,
    reader: Reader,
    root: Path,
    rank: int,
    *,
    allow_pickle: bool,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """Read the subtree that `rank` saved under the `own` entry at `root`, into new objects.

    With `options`, tensors are converted as `dtype` and `keep_dtype` say.
    """
    own = reader.own(rank)
    if own not in _subtree_indexes:
        _subtree_indexes[own] = _SubtreeIndex(own.catalog)
    index = _subtree_indexes[own]
    entries = index.below.get(root, ())
    dtypes = casts(entries, options) if options else None
    leaves = read_leaves(loader, own, entries, allow_pickle=allow_pickle, dtypes=dtypes)
    return nest(leaves, index.containers, root)


class _SubtreeIndex:
    """A catalog's entries by path prefix, so that `read_own` does not scan the catalog on every call."""

    def __init__(self, catalog: Catalog) -> None:
        self.containers = {container.path: container for container in catalog.containers}
        self.below: dict[Path, list[Entry]] = {}
        for entry in catalog.entries:
            for length in range(1, len(entry.path) + 1):
                self.below.setdefault(entry.path[:length], []).append(entry)


_subtree_indexes: WeakKeyDictionary[Reader, _SubtreeIndex] = WeakKeyDictionary()
