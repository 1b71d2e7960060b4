"""Replaces the saved tensors of a load with views of them, which transforms have made."""

from collections import Counter

from msgspec.structs import replace

from shardkeep.engine.view_reader import ViewReader
from shardkeep.planner.keys import INNER, Path, beside, respell, unique_keys
from shardkeep.planner.transforms import Views
from shardkeep.planner.views import View
from shardkeep.state.saved import Saved, SavedLeaf


class SavedViews:
    """The tensors of `saved` that all ranks can read, as views by dotted key."""

    def __init__(self, saved: Saved) -> None:
        self._saved = saved
        paths = [
            path
            for path, leaf in saved.leaves.items()
            if leaf.entry.kind == "tensor" and not leaf.inner and INNER not in path
        ]
        self._paths = dict(zip(unique_keys(paths), paths, strict=True))
        self._leaves = {key: saved.leaves[path] for key, path in self._paths.items()}
        self.views = {key: View.of(key, x.entry.dtype, x.entry.shape) for key, x in self._leaves.items()}
        firsts: dict[Path, str] = {}
        pairs = ((key, firsts.setdefault(leaf.entry.path, key)) for key, leaf in self._leaves.items())
        self.ties = {key: first for key, first in pairs if key != first}
        """For each key that shares its data with an earlier one, that key."""

    def install(self, views: Views) -> None:
        """Make `views` the saved tensors."""
        saved = self._saved
        reader = ViewReader(saved.reader, {key: leaf.entry for key, leaf in self._leaves.items()})
        made = [view for view in views.values() if view != self.views[view.sources[0]]]
        parts = Counter(source for view in made for source in view.sources)
        placed: set[int] = set()
        tied: dict[View, SavedLeaf] = {}
        leaves: dict[Path, SavedLeaf] = {}
        for key, view in views.items():
            source = view.sources[0]
            first, *others = (self._leaves[name] for name in view.sources)
            if view == self.views[source]:
                path = self._paths.get(key) or respell(self._paths[source], key)
                # A second copy of a tensor is reported as tied to the first.
                leaf = replace(first, path=path if first.index in placed else first.path)
            else:
                path = self._paths.get(key) or beside(self._paths[source], key)
                twin = tied.get(data := view.with_sources(self.ties))
                leaf = SavedLeaf(path, twin.entry if twin else reader.add(path, view), reader, first.index)
                leaf.joined = tuple(other.index for other in others)
                tied.setdefault(data, leaf)
                if any(parts[name] > 1 for name in view.sources):
                    saved.split.append((path, leaf))
            if path in leaves or (path in saved.leaves and key not in self._paths):
                saved.problems.append(f"a transform gives a tensor the key {key}, which is taken")
            leaves[path] = leaf
            for index in {leaf.index, *leaf.joined} - placed:
                saved.paths[index] = path
                placed.add(index)
        saved.replace_leaves(set(self._paths.values()), leaves)
        saved.transformed = True
