"""What a plugin declares: its backends and their options, default option values, and aliases."""

import builtins
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pluggy

from shardkeep.interfaces.block_layer import BlockLayer
from shardkeep.interfaces.dequantizer import DequantizerBackend
from shardkeep.interfaces.format import Format, FormatContext
from shardkeep.interfaces.layer import Layer, LayerContext
from shardkeep.interfaces.store import ObjectInfo, Store, StoreContext

API_VERSION = 1
"""The version of `shardkeep.backend`. It changes only when existing plugins would break.

A plugin states the version that it was written for in `SHARDKEEP_API_VERSION`. The default is 1.
"""

hookimpl = pluggy.HookimplMarker("shardkeep")
"""Marks a plugin's hook functions."""


@dataclass(frozen=True)
class Option:
    """Declares one key that callers may pass in `options`."""

    name: str
    parse: Callable[[Any], Any]
    """Returns the value to use, or raises `ValueError` with a description of the values that it accepts."""
    default: Any
    help: str


@dataclass(frozen=True)
class StoreBackend:
    """A store, for the URIs `scheme://...`."""

    schemes: Sequence[str]
    factory: Callable[[StoreContext], Store]
    options: Sequence[Option] = ()
    accepts: Callable[[str], bool] | None = None
    """Called with a scheme that no store lists in `schemes`. Returns whether this store handles it."""
    read_only: bool = False
    in_process: bool = False
    """Whether the objects live in this process's memory, where no other process can see them."""


@dataclass(frozen=True)
class FormatBackend:
    """A format, for the URIs `name+scheme://...`."""

    name: str
    factory: Callable[[FormatContext], Format]
    detect: Callable[[Store, Mapping[str, ObjectInfo]], bool]
    """Returns whether the location holds this format, given its top-level listing (key `""` for one file)."""
    options: Sequence[Option] = ()
    priority: int = 0
    """Detection tries higher priorities first."""
    default: bool = False
    """Whether a save uses this format when its URI names none."""
    family: str = ""
    """Formats that name the same family lay out their objects alike, and can overwrite each other."""
    detect_readable: Callable[[Store, Mapping[str, ObjectInfo]], bool] | None = None
    """Like `detect`, for files that the format can read but does not write. A save ignores them."""


@dataclass(frozen=True)
class LayerBackend:
    """A layer, for the URIs `[format+]name+scheme://...`."""

    name: str
    factory: Callable[[LayerContext], Layer]
    options: Sequence[Option] = ()


@dataclass(frozen=True)
class BlockLayerBackend:
    """A layer that changes bytes, for the same URIs. `factory` takes the value of every option."""

    name: str
    """Stored with each object, so it must never change."""
    factory: Callable[[Mapping[str, Any]], BlockLayer]
    options: Sequence[Option] = ()


@dataclass(frozen=True)
class Defaults:
    """Default options for matching URIs. A call's options and `SHARDKEEP_*` variables override them."""

    match: str
    """`"*"` for all, a format or layer (`"hf+"`), a scheme (`"s3"`), or a prefix (`"s3://bucket/team"`)."""
    options: Mapping[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Alias:
    """Makes `scheme://run-7` mean `run-7` below `target`, with these default options."""

    scheme: str
    target: str
    """A URI or an absolute path. It may name a format and layers."""
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Codec:
    """Lets a state hold values of one more class, without pickle."""

    name: str
    """Stored with each value, so it must never change."""
    type: builtins.type | str
    """The exact class, or its `module.qualified_name`, which needs no import."""
    encode: Callable[[Any], Any]
    """Returns a value that can be saved."""
    decode: Callable[[Any], Any]
    """Returns the object for such a value. The value comes from a checkpoint, so check it."""


Backend = (
    StoreBackend
    | FormatBackend
    | LayerBackend
    | BlockLayerBackend
    | DequantizerBackend
    | Codec
    | Alias
    | Defaults
)
"""Anything that the hook `shardkeep_backends` may return."""


def parse_flag(value: Any) -> bool:
    """Accept True or False."""
    if not isinstance(value, bool):
        raise ValueError("True or False")
    return value


def parse_count(value: Any) -> int:
    """Accept a whole number, 1 or more."""
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError("a whole number, 1 or more")
    return value


def parse_seconds(value: Any) -> float:
    """Accept a number of seconds above 0."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError("a number of seconds above 0")
    return float(value)


def parse_text(value: Any) -> str:
    """Accept a string that is not empty."""
    if not isinstance(value, str) or not value:
        raise ValueError("a string that is not empty")
    return value


def parse_size(value: Any) -> int:
    """Accept a number of bytes, or text such as "5GB" (powers of 1000) or "256MiB" (powers of 1024)."""
    if isinstance(value, str) and (
        found := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", value.lower())
    ):
        number, prefix, binary = found.groups()
        value = int(float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0))
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError('a number of bytes, or a size such as "256MiB" or "5GB"')
    return value
