"""Finding plugins, and looking their backends up by name."""

import itertools
import logging
import os
import re
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from importlib.metadata import EntryPoint, entry_points
from typing import Any, TypeVar

import pluggy

from shardkeep.errors import BackendError
from shardkeep.interfaces.dequantizer import DequantizerBackend
from shardkeep.interfaces.plugin import (
    Alias,
    Backend,
    BlockLayerBackend,
    Codec,
    FormatBackend,
    LayerBackend,
    StoreBackend,
    hookimpl,
)
from shardkeep.registry import hooks
from shardkeep.registry.options import suggest
from shardkeep.registry.validation import InvalidPlugin, validate_declarations, validate_plugin

GROUP = "shardkeep"
DISABLE = "SHARDKEEP_DISABLE_PLUGINS"
B = TypeVar("B", bound=Backend)

logger = logging.getLogger("shardkeep")


@dataclass(frozen=True)
class Plugin:
    name: str
    """`distribution:entry point`, or the name that it was registered under."""
    distribution: str | None = None
    """None for a plugin that was registered in this process."""
    version: str = ""
    declarations: Sequence[Backend] = ()
    failure: str | None = None
    disabled: bool = False

    @property
    def entry_point(self) -> str:
        return self.name.partition(":")[2]

    @property
    def absence(self) -> str | None:
        """A sentence that says why the plugin is disabled or failed to load, or None if it is in use."""
        if self.disabled:
            return f"The plugin {self.name} is disabled by {DISABLE}."
        version = f" (version {self.version})" if self.version else ""
        return self.failure and f"The plugin {self.name}{version} failed to load. {self.failure}"


class Registry:
    """The plugins of this process. If one fails to load, the others stay usable."""

    def __init__(self) -> None:
        self.manager = pluggy.PluginManager(GROUP)
        self.manager.add_hookspecs(hooks)
        # This list is replaced and never mutated, so that other threads can iterate over it without a lock.
        self.plugins: Sequence[Plugin] = ()
        named = (item.partition(":") for item in os.environ.get(DISABLE, "").replace(",", " ").split())
        self._disabled = {(_canonical(distribution), name) for distribution, _, name in named}

    def load_entry_points(self) -> None:
        # Sorted, so that every rank has the same order whatever its file system's is.
        points = sorted(entry_points(group=GROUP), key=lambda p: (p.dist.name if p.dist else "", p.name))
        for point in points:
            self._load(point)

    def register(self, plugin: object, name: str | None = None) -> str:
        """Add a plugin that is not installed, and return its name."""
        if isinstance(plugin, list | tuple | Backend):
            plugin = _Declared([plugin] if isinstance(plugin, Backend) else plugin)
        with _lock:
            taken = {known.name for known in self.plugins}
            if name is None:
                name = base = getattr(plugin, "__name__", None) or type(plugin).__name__
                numbers = itertools.count(2)
                while name in taken:
                    name = f"{base}-{next(numbers)}"
            if name in taken or self.manager.is_registered(plugin):
                raise BackendError(f"The plugin {self.manager.get_name(plugin) or name} is already there.")
            try:
                self._add(Plugin(name), plugin)
            except Exception as error:
                raise BackendError(Plugin(name, failure=_explained(error)).absence) from error
        return name

    def unregister(self, name: str) -> None:
        with _lock:
            self.manager.unregister(name=name)
            self.plugins = [plugin for plugin in self.plugins if plugin.name != name]

    def scheme(self, scheme: str) -> StoreBackend | Alias:
        """Return the store or the alias for a URI scheme. Stores and aliases share one namespace."""
        stores = self.declared(StoreBackend)
        claims: list[tuple[Plugin, str, StoreBackend | Alias]]
        claims = [(plugin, name, store) for plugin, store in stores for name in store.schemes]
        claims += [(plugin, alias.scheme, alias) for plugin, alias in self.declared(Alias)]
        claimed = any(name == scheme and self.may_claim(plugin, name) for plugin, name, _ in claims)
        # Fall back to stores that accept any scheme, unless this scheme's own plugin failed to load: the
        # fallback could write the data somewhere else.
        if not claimed and not any(p.failure and p.entry_point == scheme for p in self.plugins):
            claims += [(plugin, scheme, s) for plugin, s in stores if s.accepts and s.accepts(scheme)]
        return self._only(claims, "store", scheme)

    def store(self, scheme: str) -> StoreBackend:
        if isinstance(found := self.scheme(scheme), Alias):
            raise BackendError(f"{scheme}:// is an alias, and not a store.")
        return found

    def prefix(self, prefix: str) -> FormatBackend | LayerBackend | BlockLayerBackend:
        """Return the format or the layer for a URI prefix. Formats and layers share one namespace.

        A block layer yields to another kind of the same name, whose URIs worked before block layers existed.
        """
        named: list[tuple[Plugin, FormatBackend | LayerBackend | BlockLayerBackend]]
        named = [*self.declared(FormatBackend), *self.declared(LayerBackend)]
        if not any(b.name == prefix and self.may_claim(plugin, prefix) for plugin, b in named):
            named += self.declared(BlockLayerBackend)
        return self._only([(plugin, b.name, b) for plugin, b in named], "format or layer", prefix)

    def block_layer(self, name: str) -> BlockLayerBackend:
        return self._only([(p, b.name, b) for p, b in self.declared(BlockLayerBackend)], "layer", name)

    def codec(self, name: str) -> Codec:
        return self._only([(plugin, c.name, c) for plugin, c in self.declared(Codec)], "codec", name)

    def default_format(self) -> FormatBackend:
        defaults = [
            (p, b) for p, b in self.declared(FormatBackend) if self.may_claim(p, b.name) and b.default
        ]
        if len(defaults) == 1:
            return defaults[0][1]
        if defaults:
            raise _conflict_error(
                "the default format", [(plugin, backend.name) for plugin, backend in defaults]
            )
        raise BackendError(" ".join(["No plugin provides the default format.", *self.absences()]))

    def formats(self) -> list[FormatBackend]:
        """All formats, in the order that detection tries them."""
        return sorted(self.provided(FormatBackend), key=lambda b: (-b.priority, b.name))

    def is_installed(self, backend: Backend) -> bool:
        """Whether an entry point provides this backend, so that another process would find it too."""
        return any(backend is b for p in self.plugins if p.distribution for b in p.declarations)

    def provided(self, kind: type[B]) -> list[B]:
        """Return the backends of this kind that are not disabled."""
        return [b for plugin, b in self.declared(kind) if self.may_claim(plugin, getattr(b, "name", ""))]

    def declared(self, kind: type[B]) -> list[tuple[Plugin, B]]:
        return [(plugin, b) for plugin in self.plugins for b in plugin.declarations if isinstance(b, kind)]

    def may_claim(self, plugin: Plugin, name: str) -> bool:
        """Whether `plugin` may provide `name`, which SHARDKEEP_DISABLE_PLUGINS=distribution:name forbids."""
        return (_canonical(plugin.distribution or ""), name) not in self._disabled

    def _load(self, point: EntryPoint) -> None:
        distribution, version = (point.dist.name, point.dist.version) if point.dist else ("unknown", "")
        record = Plugin(f"{distribution}:{point.name}", distribution, version)
        if not (self.may_claim(record, "") and self.may_claim(record, point.name)):
            self.plugins = [*self.plugins, replace(record, disabled=True)]
            return
        try:
            plugin = point.load()
            # A module may have an entry point for each of its schemes.
            if not self.manager.is_registered(plugin):
                self._add(record, plugin)
        except (Exception, SystemExit) as error:
            record = replace(record, failure=_explained(error))
            self.plugins = [*self.plugins, record]
            # Warn now: a plugin that only sets defaults or observes events is never looked up by name, so no
            # later error would mention it.
            logger.warning("%s", record.absence)
            logger.debug("The traceback of %s:", record.name, exc_info=True)

    def _add(self, record: Plugin, plugin: object) -> None:
        validate_plugin(plugin, self.manager)
        if not isinstance(plugin, Hashable):
            plugin = _Hashable(plugin)
        others = self.manager.get_plugins()
        try:
            self.manager.register(plugin, record.name)
            declarations = validate_declarations(
                self.manager.subset_hook_caller("shardkeep_backends", others)()
            )
        except BaseException:
            if self.manager.is_registered(plugin):
                self.manager.unregister(plugin)
            raise
        guarded = [_guarded(record, declaration) for declaration in declarations]
        self.plugins = [*self.plugins, replace(record, declarations=guarded)]

    def _only(self, claims: Sequence[tuple[Plugin, str, B]], kind: str, name: str) -> B:
        """Return the one backend that claims `name`.

        Raise `BackendError` if there is none, or more than one.
        """
        standing = [claim for claim in claims if self.may_claim(claim[0], claim[1])]
        found = [(plugin, backend) for plugin, claimed, backend in standing if claimed == name]
        if len(found) == 1:
            return found[0][1]
        if found:
            raise _conflict_error(f"the {kind} {name!r}", [(plugin, name) for plugin, _ in found])
        own = [plugin.absence for plugin in self.plugins if plugin.absence and plugin.entry_point == name]
        own += [f"{DISABLE} takes it from {plugin.name}." for plugin, claimed, _ in claims if claimed == name]
        if own:
            raise BackendError(" ".join([f"The {kind} {name!r} cannot be used.", *own]))
        known = suggest(name, [claimed for _, claimed, _ in standing])
        raise BackendError(" ".join([f"No plugin provides the {kind} {name!r}.", known, *self.absences()]))

    def absences(self) -> list[str]:
        return [plugin.absence for plugin in self.plugins if plugin.absence]


class _Declared:
    """A plugin made from a list of backend declarations."""

    __name__ = "in-process"

    def __init__(self, declarations: Iterable[Backend]) -> None:
        self._declarations = list(declarations)

    @hookimpl
    def shardkeep_backends(self) -> list[Backend]:
        return self._declarations


class _Hashable:
    """A hashable proxy for a plugin object, such as a dataclass, since pluggy keeps plugins in sets."""

    def __init__(self, plugin: object) -> None:
        vars(self).update({name: getattr(plugin, name) for name in dir(plugin) if name.startswith(GROUP)})


def _canonical(distribution: str) -> str:
    return re.sub(r"[-_.]+", "-", distribution).lower()


def _explained(error: BaseException) -> str:
    return (
        str(error)
        if isinstance(error, InvalidPlugin)
        else f"{type(error).__name__}: {str(error).rstrip('.')}."
    )


def _conflict_error(what: str, claims: Sequence[tuple[Plugin, str]]) -> BackendError:
    owners = " and ".join(plugin.name for plugin, _ in claims)
    ways = [f"{DISABLE}={plugin.distribution}:{name}" for plugin, name in claims if plugin.distribution]
    advice = f", or disable it with {' or '.join(dict.fromkeys(ways))}" if ways else ""
    return BackendError(f"The plugins {owners} each provide {what}. Remove one{advice}.")


def _guarded(plugin: Plugin, declaration: Backend) -> Backend:
    """Wrap a declaration's callbacks, so that an `ImportError` from a lazy import names its plugin.

    `accepts` and `detect` then log a warning and return False. The other callbacks raise `BackendError`.
    """

    def late(function: Callable[..., Any], *, asking: bool = False) -> Any:
        def call(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except ImportError as error:
                message = replace(plugin, failure=_explained(error)).absence
                if not asking:
                    raise BackendError(message) from error
                logger.warning("%s", message)
                return False

        return call

    if isinstance(declaration, DequantizerBackend):
        weights = declaration.weights
        return replace(declaration, weights=wraps(weights)(late(lambda context: list(weights(context)))))
    if isinstance(declaration, StoreBackend) and declaration.accepts:
        declaration = replace(declaration, accepts=late(declaration.accepts, asking=True))
    if isinstance(declaration, FormatBackend):
        readable = declaration.detect_readable and late(declaration.detect_readable, asking=True)
        detect = late(declaration.detect, asking=True)
        declaration = replace(declaration, detect=detect, detect_readable=readable)
    if isinstance(declaration, StoreBackend | FormatBackend | LayerBackend | BlockLayerBackend):
        return replace(declaration, factory=late(declaration.factory))
    return declaration


_lock = threading.RLock()
_registry: Registry | None = None


def registry() -> Registry:
    """This process's registry, with the installed plugins loaded on first use."""
    global _registry
    with _lock:
        if _registry is None:
            # Set first, since a plugin may ask for it while it is imported.
            _registry = Registry()
            try:
                _registry.load_entry_points()
            except BaseException:
                _registry = None
                raise
        return _registry
