"""Resolves a URI and its options to a `Target`, and opens the target's store."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from shardkeep.errors import BackendError, CheckpointError
from shardkeep.interfaces.block_layer import BlockLayer
from shardkeep.interfaces.plugin import (
    Alias,
    BlockLayerBackend,
    FormatBackend,
    LayerBackend,
    Option,
    StoreBackend,
)
from shardkeep.interfaces.store import Buffer, Store, StoreContext, TransparentWrapper
from shardkeep.registry.configuration import Settings, Spelling, settle
from shardkeep.registry.options import CORE_OPTIONS
from shardkeep.registry.plugins import registry
from shardkeep.registry.uri import BARE_PATH_SCHEME, Uri, UriLike, parse
from shardkeep.system.spool import spool_file
from shardkeep.system.working_directory import IS_GONE, working_directory

# A store's timeout is this fraction of the operation's, so that the store's more specific error comes first.
_STORE_SHARE_OF_TIMEOUT = 0.8


@dataclass(frozen=True)
class Target:
    """The store, layer and format backends that a URI selects, with the options checked for them."""

    scheme: str
    """The store's scheme. Aliases are already expanded, here and in `location`."""
    location: str
    store: StoreBackend
    all_layers: Sequence[LayerBackend | BlockLayerBackend]
    """Those of the URI, and then those of its alias."""
    format: FormatBackend | None
    """None if the URI names no format and none has been detected yet."""
    given: Mapping[str, Any] | None = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)
    spellings: Sequence[Spelling] = ()

    @property
    def alias(self) -> Alias | None:
        """The alias that the URI was written with, if any. Its options apply only to URIs written with it."""
        return self.spellings[-1].alias

    @property
    def layers(self) -> list[LayerBackend]:
        return [layer for layer in self.all_layers if isinstance(layer, LayerBackend)]

    @property
    def block_layers(self) -> list[BlockLayerBackend]:
        return [layer for layer in self.all_layers if isinstance(layer, BlockLayerBackend)]

    def block_layer(self, name: str) -> BlockLayer:
        """Open a layer that an object names and the URI does not. It gets no options from the call."""
        backend = registry().block_layer(name)
        return backend.factory(settle(None, backend.options, self.spellings, [name]).values)

    def settings(self, format: FormatBackend | None) -> Settings:
        """Return the option values for use with `format`, or with any format if it is None."""
        formats = [format] if format else registry().formats()
        declared: list[Option] = [option for backend in formats for option in backend.options]
        declared += [*self.store.options, *(option for layer in self.all_layers for option in layer.options)]
        prefixes = [backend.name for backend in (format, *self.all_layers) if backend]
        return settle(self.given, declared, self.spellings, prefixes)

    def with_format(self, format: FormatBackend | None) -> "Target":
        """This target with its options checked for `format`, or for every format when it is None."""
        if format:
            # This lookup raises if two plugins claim the format's name, as it would had the URI named it.
            registry().prefix(format.name)
        return replace(self, format=format, options=self.settings(format).values)

    def beside(self, uri: UriLike) -> "Target":
        """Resolve another URI that the same call uses.

        With the same scheme and alias, it inherits the call's core and store options. Otherwise it inherits
        only the memory budget.
        """
        other = resolve(uri, {"memory_budget": self.options["memory_budget"]})
        if (other.scheme, other.alias) != (self.scheme, self.alias):
            return other
        names = {option.name for option in (*CORE_OPTIONS, *self.store.options)}
        return resolve(uri, {name: value for name, value in (self.given or {}).items() if name in names})

    def open_store(self, timeout: float, progress: Callable[[], None] = lambda: None) -> Store:
        """Open the store, without any layer.

        It gets half of the memory budget, and the engine the other half.
        """
        memory = self.options["memory_budget"] // 2
        context = StoreContext(
            self.scheme, self.location, self.options, timeout * _STORE_SHARE_OF_TIMEOUT, memory, progress
        )
        try:
            store = self.store.factory(context)
        except FileNotFoundError as error:
            # os.getcwd raises this with no file name, whichever store or library called it.
            if error.filename is not None or working_directory() is not None:
                raise
            raise BackendError(
                f"Cannot open {self.scheme}://{self.location}: {IS_GONE}. Give an absolute path."
            ) from error
        return _SpoolingStore(store, context) if self.options["spool"] else store


def resolve(uri: UriLike, options: Mapping[str, Any] | None, *, writing: bool = False) -> Target:
    """Return the `Target` of a URI. With `writing`, a URI that names no format gets the default format."""
    parsed = parse(uri)
    if parsed.scheme is None and "+" in parsed.location:
        _warn_of_lost_prefixes(parsed.location)
    target = _expanded(parsed, options, ())
    if writing and target.store.read_only:
        raise BackendError(
            f"The {target.scheme}:// store is read-only. Save to a folder or a bucket instead."
        )
    return target.with_format(target.format or (registry().default_format() if writing else None))


def _warn_of_lost_prefixes(path: str) -> None:
    """Warn of a path such as `encrypt+run`, which only names a folder."""
    *names, _ = path.partition("/")[0].split("+")
    with suppress(CheckpointError):
        if prefixes := "".join(f"{registry().prefix(name).name}+" for name in names):
            warnings.warn(
                f"{path} is a plain path, in which {prefixes} has no effect. To use that, write {prefixes}"
                f"file://{path.removeprefix(prefixes)}. For a folder of this name, put ./ in front.",
                stacklevel=2,
            )


def _expanded(uri: Uri, options: Mapping[str, Any] | None, aliases: tuple[str, ...]) -> Target:
    """Build the target, expanding aliases recursively. `aliases` are those seen so far, to detect a cycle."""
    scheme = uri.scheme or BARE_PATH_SCHEME
    if scheme in aliases:
        raise BackendError(f"The aliases go round in a circle: {' -> '.join([*aliases, scheme])}.")
    found = registry().scheme(scheme)
    format, layers = _prefixes(uri, scheme)
    if isinstance(found, StoreBackend):
        if not uri.location:
            raise CheckpointError(f"The {scheme}:// URI has no location after the ://.")
        spelling = Spelling({scheme, *found.schemes}, uri.location)
        return Target(scheme, uri.location, found, layers, format, options, {}, [spelling])
    base = parse(found.target)
    if base.location and uri.location:
        location = f"{base.location.removesuffix('/')}/{uri.location.lstrip('/')}"
    else:
        location = base.location or uri.location
    target = _expanded(replace(base, location=location), options, (*aliases, scheme))
    spellings = [*target.spellings, Spelling([scheme], uri.location, found)]
    layers = [*(layer for layer in layers if layer not in target.all_layers), *target.all_layers]
    return replace(target, format=format or target.format, all_layers=layers, spellings=spellings)


def _prefixes(uri: Uri, scheme: str) -> tuple[FormatBackend | None, list[LayerBackend | BlockLayerBackend]]:
    prefixes = [registry().prefix(name) for name in uri.prefixes]
    format = prefixes[0] if prefixes and isinstance(prefixes[0], FormatBackend) else None
    layers = [backend for backend in prefixes if not isinstance(backend, FormatBackend)]
    if len({layer.name for layer in layers}) + bool(format) < len(prefixes):
        raise BackendError(
            f"{'+'.join(uri.prefixes)}+{scheme}:// is not of the form [format+][layer+]store://, with any "
            "number of different layers."
        )
    return format, layers


class _SpoolingStore(TransparentWrapper):
    """Implements the `spool` option: writes each object to a local file before passing it to the store."""

    def __init__(self, inner: Store, context: StoreContext) -> None:
        super().__init__(inner)
        self._context = context

    def put(
        self, key: str, data: Iterable[Buffer], *, size: int | None = None, exclusive: bool = False
    ) -> None:
        if isinstance(data, os.PathLike):
            self.inner.put(key, data, size=size, exclusive=exclusive)
            return
        with spool_file(self.where(key), size, self._context.options["spool_dir"]) as file:
            written = 0
            for buffer in data:
                file.write(written, buffer)
                written += memoryview(buffer).nbytes
            if size not in (None, written):
                raise BackendError(f"{self.where(key)} was declared as {size} bytes, and got {written}.")
            file.progress = self._context.progress
            self.inner.put(key, file, size=written, exclusive=exclusive)

    def read(self, key: str, *, limit: int) -> bytearray:
        return self.inner.read(key, limit=limit)
