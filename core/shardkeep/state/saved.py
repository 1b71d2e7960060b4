"""Indexes a checkpoint by the paths of the live state, for one rank's load."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from msgspec import Struct
from torch import Tensor

from shardkeep.engine.reading import Loader
from shardkeep.engine.view_reader import ViewReader
from shardkeep.interfaces.format import Chunk, DecodedChunk, Reader
from shardkeep.planner.boxes import Box, whole
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Container, Entry
from shardkeep.planner.keys import OddKey, Path, dotted
from shardkeep.planner.merge import root_in
from shardkeep.state import values
from shardkeep.state.modules import without_wrappers
from shardkeep.state.objects import TYPE
from shardkeep.state.renaming import Renamer
from shardkeep.state.tree import children_of, container_of, holds_live, is_container
from shardkeep.tensors.memory import DTYPE_NAMES, copy

_UNREAD: Any = object()
_TYPE = TYPE.encode()
_VIEW = "\0view"


class SavedLeaf(Struct, gc=False):
    """One tensor or value of the checkpoint, and whether the load has used it."""

    path: Path
    """Its path in the checkpoint, before any renaming."""
    entry: Entry
    """The entry that has the data. For a tied tensor, this is the entry that it is an alias of."""
    reader: Reader
    index: int
    """The catalog index of this leaf, or, if it is `inner`, of the entry that contains it."""
    inner: bool = False
    """Whether it is part of an `own` entry or of an expanded value, and so known only to this rank."""
    value: Any = _UNREAD
    used: bool = False
    joined: tuple[int, ...] = ()
    """For a view of several saved tensors, the catalog indexes of those other than `index`."""

    @property
    def has_gaps(self) -> bool:
        """Whether this is a view that leaves some of its elements undefined."""
        return isinstance(self.reader, ViewReader) and self.reader.views[self.entry.path].has_gaps

    @property
    def identity(self) -> Path:
        """A path that is equal on all ranks for this leaf, and differs from that of any other leaf."""
        return (_VIEW, *self.path) if isinstance(self.reader, ViewReader) else self.path


class Saved:
    """The saved leaves that one rank can load, after renaming and with its per-rank state included."""

    def __init__(
        self,
        reader: Reader,
        loader: Loader,
        renamer: Renamer,
        rank: int,
        world_size: int,
        *,
        allow_pickle: bool,
    ) -> None:
        self.reader = reader
        self.catalog = reader.catalog
        self.leaves: dict[Path, SavedLeaf] = {}
        """The leaves, by renamed path."""
        self.containers: dict[Path, Container] = {}
        self.kept: set[Path] = set()
        """The paths of per-rank subtrees that are not loaded, and keep their live value."""
        self.problems: list[str] = []
        self.opened: set[int] = set()
        """The indexes of catalog entries that count as used, because their inner leaves are checked instead.
        """
        self.dropped: dict[Path, SavedLeaf] = {}
        """The leaves that `drop` removed."""
        self.dropped_for: set[Path] = set()
        """The paths of the live tensors that those leaves did not fit."""
        self.taken: list[Path] = []
        self.left: list[Path] = []
        """The items of merged per-rank dicts that this rank loads, and those that another rank must load."""
        self.transformed = False
        self.split: list[tuple[Path, SavedLeaf]] = []
        """The leaves that a transform made from a saved tensor together with other leaves."""
        self.rank = rank
        self.resized = world_size != self.catalog.world_size
        self.world_size = world_size
        self._wrapped: dict[Path, str] = {}
        self.loader = loader
        self._renamer = renamer
        self.allow_pickle = allow_pickle
        self.paths = renamer.paths(self.catalog)
        """The renamed path of each entry of the catalog."""
        self._add(
            reader, [(i, e, self.paths[i]) for i, e in enumerate(self.catalog.entries) if e.kind != "own"]
        )

    def add_own(self, rank: int, roots: Mapping[Path, int]) -> None:
        """Add what `rank` saved under the `own` entries in `roots`, which gives each one's catalog index."""
        own = self.reader.own(rank)
        found = zip(own.catalog.entries, self._renamer.paths(own.catalog), strict=True)
        self._add(own, [(roots[root], e, path) for e, path in found if (root := root_in(roots, e.path))])

    def discard(self, paths: Sequence[Path]) -> None:
        """Remove these leaves. They count as used."""
        self.opened.update(self.leaves.pop(path).index for path in paths)
        self._forget_indexes()

    def move_subtree(self, old: Path, new: Path) -> None:
        def moved(path: Path) -> Path:
            return (*new, *path[len(old) :]) if path[: len(old)] == old else path

        self.containers = {moved(path): container for path, container in self.containers.items()}
        self.move({path: moved(path) for path, _ in self.under(old)})

    def read_values(self, leaves: Sequence[SavedLeaf]) -> None:
        """Read the encoded values of these leaves in one batch per reader, and cache them in the leaves."""
        by_reader: dict[int, list[SavedLeaf]] = {}
        for leaf in leaves:
            if leaf.entry.kind == "value" and leaf.value is _UNREAD:
                by_reader.setdefault(id(leaf.reader), []).append(leaf)
        for batch in by_reader.values():
            encoded = self.loader.read_values(batch[0].reader, [leaf.entry for leaf in batch])
            for leaf, data in zip(batch, encoded, strict=True):
                leaf.value = data

    def value(self, leaf: SavedLeaf) -> Any:
        """Return a leaf's Python value: a newly decoded object, unless `insert` supplied it."""
        if isinstance(leaf.value, _Decoded):
            return leaf.value.value
        self.read_values([leaf])
        return values.decode(leaf.value, leaf.path, allow_pickle=self.allow_pickle)

    def read_box(self, leaf: SavedLeaf, box: Box) -> Tensor:
        """Read part of a saved tensor now, into a new CPU tensor."""
        return self.loader.read_box(leaf.reader, leaf.entry, box, leaf.entry.dtype)

    def may_hold_objects(self, path: Path, leaf: SavedLeaf) -> bool:
        """Whether a leaf that has been read may contain, or be part of, the plain form of an object."""
        if isinstance(leaf.value, bytes) and _TYPE in leaf.value:
            return True
        return isinstance(leaf.value, _Decoded) or path[-1] == TYPE or OddKey in map(type, path)

    def locate(self, path: Path) -> Path | None:
        """Return the path of the saved leaf or subtree that matches a path of the state, or None.

        An equal path is preferred, and then one with the same dotted key, ignoring wrapper prefixes if need
        be.
        """
        if path in self.leaves or path in self._below or path in self.kept:
            return path
        return self._by_key.get(dotted(path)) or self._by_key.get(self._wrapped.get(path) or dotted(path))

    def accept_wrapped(self, path: Path, wrapped: Path) -> None:
        """Let `locate` find `path` under its name in a wrapped module's `state_dict()`, as torch saves it."""
        self._wrapped[path] = _unwrapped(wrapped)

    def drop(self, misfits: Mapping[Path, Path]) -> None:
        """Hide the saved tensor of each live path in `misfits`, so that its key is missing and unexpected."""
        self.dropped |= {at: leaf for found in misfits.values() for at, leaf in self.under(found)}
        self.leaves = {at: leaf for at, leaf in self.leaves.items() if at not in self.dropped}
        self.dropped_for.update(misfits)
        self._forget_indexes()

    def under(self, path: Path) -> list[tuple[Path, SavedLeaf]]:
        """The leaves at or below a path that `locate` returned."""
        if path in self.leaves:
            return [(path, self.leaves[path])]
        return [(found, self.leaves[found]) for found in self._below.get(path, ())]

    def was_held(self, leaf: SavedLeaf) -> bool:
        """Whether the saving rank with this rank's number had the leaf."""
        return leaf.inner or self.catalog.holds(self.catalog.entries[leaf.index], self.rank)

    def is_per_rank(self, path: Path) -> bool:
        """Whether something at or below a path differed between the ranks that saved it."""
        return any(leaf.inner and leaf.reader is not self.reader for _, leaf in self.under(path))

    def expand_value(self, path: Path) -> None:
        """If a container was saved at `path` as one value, replace that leaf with a leaf for each item."""
        leaf = self.leaves.get(path)
        if leaf is None or leaf.entry.kind != "value" or not is_container(value := self.value(leaf)):
            return
        del self.leaves[path]
        if not leaf.inner:
            self.opened.add(leaf.index)
        for part, child in children_of(value, path):
            self.insert((*path, part), child, leaf.index)
        self._forget_indexes()

    def move(self, paths: Mapping[Path, Path]) -> None:
        """Move leaves to new paths."""
        if paths:
            self.leaves = {paths.get(path, path): leaf for path, leaf in self.leaves.items()}
            self._forget_indexes()

    def replace_leaves(self, old: Collection[Path], new: Mapping[Path, SavedLeaf]) -> None:
        self.leaves = {path: leaf for path, leaf in self.leaves.items() if path not in old} | dict(new)
        self._forget_indexes()

    def renamed(self) -> dict[str, str]:
        """Return the new key for each saved key that `rename` or a transform changed."""
        if not self._renamer.active and not self.transformed:
            return {}
        moves = [(entry.path, path) for entry, path in zip(self.catalog.entries, self.paths, strict=True)]
        moves += [(leaf.path, path) for path, leaf in self.leaves.items() if leaf.inner]
        return {dotted(old): dotted(new) for old, new in moves if dotted(old) != dotted(new)}

    def _add(self, reader: Reader, found: Sequence[tuple[int, Entry, Path]]) -> None:
        catalog = reader.catalog
        by_path = {e.path: e for e in catalog.entries} if any(e.alias for _, e, _ in found) else {}
        inner = reader is not self.reader
        for index, entry, path in found:
            leaf = SavedLeaf(entry.path, by_path[entry.alias] if entry.alias else entry, reader, index, inner)
            if (other := self.leaves.setdefault(path, leaf)) is not leaf:
                self.problems.append(
                    f"rename gives both {dotted(other.path)} and {dotted(leaf.path)} one key"
                )
        self.containers |= self._renamer.containers(catalog, [(entry.path, path) for _, entry, path in found])
        self._forget_indexes()

    def insert(self, path: Path, value: Any, index: int) -> None:
        """Add an in-memory object to `leaves` at `path`, as if it were part of the catalog entry `index`."""
        if isinstance(value, Tensor):
            entry = Entry(path, DTYPE_NAMES[value.dtype], tuple(value.shape))
            self.leaves[path] = SavedLeaf(path, entry, _TensorReader(entry, value), index, True)
        elif is_container(value) and holds_live(value):
            if container := container_of(value, path):
                self.containers[path] = container
            for part, child in children_of(value, path):
                self.insert((*path, part), child, index)
        else:
            self.leaves[path] = SavedLeaf(
                path, Entry(path, kind="value"), self.reader, index, True, _Decoded(value)
            )
        self._forget_indexes()

    def _forget_indexes(self) -> None:
        self.__dict__.pop("_below", None)
        self.__dict__.pop("_by_key", None)

    @cached_property
    def _below(self) -> dict[Path, list[Path]]:
        below: dict[Path, list[Path]] = {}
        for path in self.leaves:
            for length in range(1, len(path)):
                below.setdefault(path[:length], []).append(path)
        return below

    @cached_property
    def _by_key(self) -> dict[str, Path]:
        paths = [*self._below, *self.leaves, *self.kept]
        # Keys from `torch.save` often have wrapper prefixes, so index both forms. The exact key wins.
        return {_unwrapped(path): path for path in paths} | {dotted(path): path for path in paths}


def _unwrapped(path: Path) -> str:
    names = []
    for part in path:
        name = without_wrappers(str(part))
        while name.startswith("module."):
            name = name.removeprefix("module.")
        names.append(name)
    return ".".join(names)


class _Decoded(Struct):
    """Wraps a leaf's value that is already a Python object, to tell it from encoded bytes."""

    value: Any


class _TensorReader(Reader):
    """A `Reader` that serves one tensor from memory."""

    def __init__(self, entry: Entry, tensor: Tensor) -> None:
        self.catalog = Catalog([entry])
        box = whole(entry.shape)
        self._chunk = DecodedChunk(box, lambda part, out: copy(out, tensor.detach()[part.within(box)]))

    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        return [[self._chunk] for _ in wanted]
