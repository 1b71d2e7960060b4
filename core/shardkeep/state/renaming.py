"""Applies the `rename` argument of a load, which maps saved keys to keys of the live state."""

from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from shardkeep.errors import CheckpointError
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Container
from shardkeep.planner.keys import Path, dotted, respell
from shardkeep.state.optimizer_naming import GROUPS, STATE

Rename = Mapping[str, str] | Callable[[str], str | None]


class Renamer:
    """Renames saved paths.

    A mapping renames a key and everything below it. A function is called with each key, and returns the new
    key, or None to leave it.
    """

    def __init__(self, rename: Rename | None, optimizers: Sequence[Path]) -> None:
        if rename is not None and not isinstance(rename, Mapping) and not callable(rename):
            raise CheckpointError(f"rename must be a mapping or a function, not {type(rename).__name__}.")
        self._rename = rename
        self._optimizers = optimizers
        self.active = bool(rename)
        self._applied: set[str | None] = set()

    def unmatched(self) -> list[str]:
        """Return a phrase for each part of `rename` that has matched none of the paths so far."""
        if isinstance(self._rename, Mapping):
            # An item that longer ones override everywhere has matched too.
            applied = [str(prefix) for prefix in self._applied]
            idle = [key for key in self._rename if key not in self._applied]
            idle = [key for key in idle if not any(_by_prefix({key: key}, other)[1] for other in applied)]
            return [f"rename has {key!r}, which matches no saved key" for key in idle]
        return ["the rename function changes no saved key"] if self.active and not self._applied else []

    def paths(self, catalog: Catalog) -> list[Path]:
        """Return the renamed path of each entry of the catalog."""
        if not self.active:
            return [entry.path for entry in catalog.entries]
        return [
            self._path(entry.path, key) for entry, key in zip(catalog.entries, catalog.keys(), strict=True)
        ]

    def containers(self, catalog: Catalog, moves: Sequence[tuple[Path, Path]]) -> dict[Path, Container]:
        """Return the containers above the entries in `moves`, (saved path, new path) pairs, by new path."""
        saved = {container.path: container for container in catalog.containers}
        found = {}
        for old, new in moves if saved else ():
            for length in range(1, len(old)):
                if container := saved.get(old[:length]):
                    below = len(old) - length
                    path = old[:length] if new[:length] == old[:length] else new[:-below]
                    if path:
                        found[path] = replace(container, path=path)
        return found

    def _path(self, path: Path, key: str) -> Path:
        assert self._rename is not None
        prefix, new = (None, self._rename(key)) if callable(self._rename) else _by_prefix(self._rename, key)
        if prefix is not None or new not in (None, key):
            self._applied.add(prefix)
        if new is None or new == key:
            return path
        if not isinstance(new, str) or not new:
            raise CheckpointError(f"rename must give a key that is a string, but gave {new!r} for {key}.")
        # Parameter names inside an optimizer are not renamed: `SavedNames` finds each parameter's state
        # through the path that its weights were saved under.
        for depth, part in enumerate(path):
            for optimizer in self._optimizers if part in (STATE, GROUPS) else ():
                if f"{new}.".startswith(f"{dotted(optimizer)}.{part}."):
                    return (*optimizer, *path[depth:])
        return respell(path, new.replace("\\.", "."))


def _by_prefix(rename: Mapping[str, str], key: str) -> tuple[str | None, str | None]:
    """Return the longest item of `rename` that matches `key` and the new key, or None for both."""
    end = len(key)
    while end > 0:
        for prefix in (key[: end + 1], key[:end]):
            if prefix in rename:
                new = rename[prefix]
                return prefix, (new + key[len(prefix) :]).lstrip(".") if isinstance(new, str) else new
        end = key.rfind(".", 0, end)
    return ("", f"{rename[''].rstrip('.')}.{key}") if "" in rename else (None, None)
