"""Finding plugins, and looking their backends up by name."""

import threading
from importlib.metadata import entry_points
from typing import TypeVar

import pluggy

from shardkeep.backend.plugin import Backend, FormatBackend, LayerBackend, StoreBackend
from shardkeep.errors import BackendError
from shardkeep.registry import hooks
from shardkeep.registry.options import suggest

GROUP = "shardkeep"
B = TypeVar("B", bound=Backend)


class Registry:
    """The plugins of this process. One that fails to load takes only its own backends with it."""

    def __init__(self) -> None:
        self.manager = pluggy.PluginManager(GROUP)
        self.manager.add_hookspecs(hooks)
        self._backends: dict[str, list[Backend]] = {}
        self._installed: set[str] = set()
        self._failures: list[str] = []

    def load_entry_points(self) -> None:
        for point in entry_points(group=GROUP):
            name = f"{point.dist.name if point.dist else '?'}:{point.name}"
            try:
                self.register(point.load(), name)
                self._installed.add(name)
            except Exception as error:
                self._failures.append(f"The plugin {name} failed to load ({type(error).__name__}: {error}).")

    def register(self, plugin: object, name: str) -> None:
        others = self.manager.get_plugins()
        try:
            self.manager.register(plugin, name)
            self.manager.check_pending()
            provided = self.manager.subset_hook_caller("shardkeep_backends", others)()
            self._backends[name] = [backend for backends in provided for backend in backends]
        except Exception:
            if plugin not in others and self.manager.is_registered(plugin):
                self.manager.unregister(plugin)
            raise

    def unregister(self, name: str) -> None:
        self.manager.unregister(name=name)
        del self._backends[name]

    def store(self, scheme: str) -> StoreBackend:
        stores = self._of(StoreBackend)
        found = [(name, store) for name, store in stores if scheme in store.schemes]
        found = found or [(name, store) for name, store in stores if store.accepts and store.accepts(scheme)]
        return self._only(found, f"store {scheme!r}", scheme, [s for _, b in stores for s in b.schemes])

    def prefix(self, prefix: str) -> FormatBackend | LayerBackend:
        """The format or layer of this name: they share a namespace."""
        named: list[tuple[str, FormatBackend | LayerBackend]]
        named = [*self._of(FormatBackend), *self._of(LayerBackend)]
        found = [(name, backend) for name, backend in named if backend.name == prefix]
        return self._only(found, f"format or layer {prefix!r}", prefix, [b.name for _, b in named])

    def default_format(self) -> FormatBackend:
        formats = self._of(FormatBackend)
        found = [(name, backend) for name, backend in formats if backend.default]
        return self._only(found, "default format", "", [backend.name for _, backend in formats])

    def formats(self) -> list[FormatBackend]:
        """All formats, in the order that detection tries them."""
        return sorted(
            (backend for _, backend in self._of(FormatBackend)), key=lambda b: (-b.priority, b.name)
        )

    def is_installed(self, backend: Backend) -> bool:
        """Whether an entry point provides this backend, so that another process would find it too."""
        return any(backend is b for name in self._installed for b in self._backends.get(name, ()))

    def provided(self, kind: type[B]) -> list[B]:
        return [backend for _, backend in self._of(kind)]

    def _of(self, kind: type[B]) -> list[tuple[str, B]]:
        return [
            (name, b) for name, backends in self._backends.items() for b in backends if isinstance(b, kind)
        ]

    def _only(self, found: list[tuple[str, B]], what: str, name: str, known: list[str]) -> B:
        if not found:
            raise BackendError(
                " ".join([f"No plugin provides the {what}.", suggest(name, known), *self._failures])
            )
        if len(found) > 1:
            owners = " and ".join(owner for owner, _ in found)
            raise BackendError(f"The plugins {owners} each provide the {what}. Uninstall all but one.")
        return found[0][1]


_lock = threading.RLock()
_registry: Registry | None = None


def registry() -> Registry:
    """This process's registry, with the installed plugins loaded on first use."""
    global _registry
    with _lock:
        if _registry is None:
            _registry = Registry()
            _registry.load_entry_points()
        return _registry
