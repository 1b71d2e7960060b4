"""Where a path stands in a catalog's order, by which the manifest says what each object holds."""

from shardkeep.backend import Catalog, KeyPath


class Positions(dict[KeyPath, int]):
    """The position of each entry. A path below an `own` entry has that entry's, and any other has -1."""

    def __init__(self, catalog: Catalog) -> None:
        super().__init__((entry.path, position) for position, entry in enumerate(catalog.entries))

    def __missing__(self, path: KeyPath) -> int:
        return next((self[path[:n]] for n in range(1, len(path)) if path[:n] in self), -1)
