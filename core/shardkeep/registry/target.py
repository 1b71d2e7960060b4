"""A URI with its options, resolved to backends."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardkeep.backend.plugin import FormatBackend, LayerBackend, Option, StoreBackend
from shardkeep.backend.store import Store, StoreContext
from shardkeep.errors import BackendError
from shardkeep.registry.options import resolve_options
from shardkeep.registry.plugins import registry
from shardkeep.registry.spooling import SpoolingStore
from shardkeep.registry.uri import UriLike, parse

_BARE_PATH_SCHEME = "file"
# A store gives up a little before the watchdog would, so the error that surfaces is the store's own.
_STORE_SHARE_OF_TIMEOUT = 0.8


@dataclass(frozen=True)
class Target:
    scheme: str
    location: str
    store: StoreBackend
    layer: LayerBackend | None
    format: FormatBackend | None
    """None until it is detected."""
    given: Mapping[str, Any] | None
    options: Mapping[str, Any]

    def with_format(self, format: FormatBackend | None) -> "Target":
        """This target with its options checked for `format`, or for every format when it is None."""
        formats = [format] if format else registry().formats()
        declared: list[Option] = [*self.store.options, *(self.layer.options if self.layer else ())]
        declared += [option for backend in formats for option in backend.options]
        return replace(self, format=format, options=resolve_options(self.given, declared))

    def open_store(self, timeout: float, progress: Callable[[], None] = lambda: None) -> Store:
        """The bare store. It gets half of the memory budget, and the engine the other half."""
        memory = self.options["memory_budget"] // 2
        context = StoreContext(
            self.scheme, self.location, self.options, timeout * _STORE_SHARE_OF_TIMEOUT, memory, progress
        )
        store = self.store.factory(context)
        return SpoolingStore(store, context) if self.options["spool"] else store


def resolve(uri: UriLike, options: Mapping[str, Any] | None, *, writing: bool = False) -> Target:
    """Choose the backends. For `writing`, a URI that names no format gets the default one."""
    parsed = parse(uri)
    scheme = parsed.scheme or _BARE_PATH_SCHEME
    store = registry().store(scheme)
    if writing and store.read_only:
        raise BackendError(f"The {scheme}:// store is read-only. Save to a folder or a bucket instead.")
    prefixes = [registry().prefix(name) for name in parsed.prefixes]
    formats = [backend for backend in prefixes if isinstance(backend, FormatBackend)]
    layers = [backend for backend in prefixes if isinstance(backend, LayerBackend)]
    if prefixes != [*formats[:1], *layers[:1]]:
        raise BackendError(
            f"{'+'.join(parsed.prefixes)}+{scheme}:// is not of the form [format+][layer+]store://."
        )
    format = formats[0] if formats else registry().default_format() if writing else None
    target = Target(scheme, parsed.location, store, layers[0] if layers else None, None, options, {})
    return target.with_format(format)
