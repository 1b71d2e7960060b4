"""Makes the catalog of a save or a conversion that writes views of its tensors."""

from msgspec.structs import replace

from shardkeep.errors import StateMismatchError
from shardkeep.planner.balance import balance
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import INNER, Path, beside, dotted
from shardkeep.planner.layouts import replicated
from shardkeep.planner.transforms import Views
from shardkeep.planner.views import View


def tensors_of(catalog: Catalog) -> dict[str, Entry]:
    """Return, by key, the entries that a transform can rearrange. The parts of a subclass are left out."""
    pairs = zip(catalog.keys(), catalog.entries, strict=True)
    return {key: entry for key, entry in pairs if entry.kind == "tensor" and INNER not in entry.path}


def views_of(catalog: Catalog) -> tuple[Views, dict[str, str]]:
    """Return a view of each of `tensors_of`, and for each tied key the key that stores its data."""
    tensors = tensors_of(catalog)
    keys = {entry.path: key for key, entry in tensors.items()}
    ties = {key: keys[entry.alias] for key, entry in tensors.items() if entry.alias in keys}
    return {key: View.of(key, entry.dtype, entry.shape) for key, entry in tensors.items()}, ties


class Relayout:
    """`catalog` with `views` in place of its tensors, for `world_size` ranks to write."""

    def __init__(self, catalog: Catalog, views: Views, world_size: int) -> None:
        self.sources = tensors_of(catalog)
        self.kept: dict[Path, Entry] = {}
        """For each new path whose data is that of an old entry, that entry. Aliases are in neither dict."""
        self.views: dict[Path, View] = {}
        self.origins = {key: view.sources for key, view in views.items() if view.sources != (key,)}
        """For each new key, the old keys that it is made from."""
        self._originals, self._ties = views_of(catalog)
        self._holders: dict[View, Path] = {}
        # Of tied tensors, the one that stored the data before stores it again.
        ordered = sorted(views.items(), key=lambda item: item[1].sources[0] in self._ties)
        made = {key: self._entry(key, view, len(catalog.layouts)) for key, view in ordered}
        # Any rank can fetch a view, so views are balanced as replicated tensors are.
        layouts = [*catalog.layouts, replicated(((0, world_size),))]
        fetched = {key: entry for key, entry in made.items() if entry.path in self.views}
        spread = balance(Catalog(list(fetched.values()), layouts=layouts, world_size=world_size))
        made.update(zip(fetched, spread.entries, strict=True))

        replacing: dict[Path, list[Entry]] = {entry.path: [] for entry in self.sources.values()}
        for key, view in views.items():
            replacing[self.sources[view.sources[0]].path].append(made[key])
        self.kept |= {entry.path: entry for entry in catalog.entries if entry.path not in replacing}
        entries = [new for entry in catalog.entries for new in replacing.get(entry.path, [entry])]
        tops = {top: index for index, top in enumerate(dict.fromkeys(entry.path[0] for entry in entries))}
        entries.sort(key=lambda entry: tops[entry.path[0]])
        inner = {entry.path[:length] for entry in entries for length in range(1, len(entry.path))}
        seen: set[Path] = set()
        for entry in entries:
            if entry.path in seen or entry.path in inner:
                raise StateMismatchError(
                    f"A transform gives a tensor the key {dotted(entry.path)}, which is taken."
                )
            seen.add(entry.path)
        containers = [container for container in catalog.containers if container.path in inner]
        self.catalog = replace(catalog, entries=entries, containers=containers, layouts=layouts)

    def _entry(self, key: str, view: View, layout: int) -> Entry:
        first = self.sources[view.sources[0]]
        is_renamed = view == self._originals[view.sources[0]]
        path = self.sources[key].path if key in self.sources else beside(first.path, key)
        data = view.with_sources(self._ties)
        if is_renamed:
            stored = self.sources[data.sources[0]]
            metadata = first.metadata if path == first.path else None
            entry = replace(stored, path=path, metadata=metadata, keep_float32=first.keep_float32)
        else:
            entry = Entry(path, view.dtype, view.shape, device=first.device, layout=layout)
            entry = replace(entry, keep_float32=first.keep_float32)
        if (holder := self._holders.setdefault(data, path)) != path:
            return replace(entry, alias=holder)
        if is_renamed:
            self.kept[path] = stored
        else:
            self.views[path] = data
        return entry
