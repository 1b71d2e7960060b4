"""Validates a plugin and its declarations before they are used. Each check raises `InvalidPlugin`."""

import inspect
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import get_args

import pluggy

from shardkeep.errors import CheckpointError
from shardkeep.interfaces.dequantizer import DequantizerBackend
from shardkeep.interfaces.plugin import API_VERSION, Alias, Backend, Codec, Defaults, Option, StoreBackend
from shardkeep.registry import hooks
from shardkeep.registry.options import CORE_OPTIONS, suggest
from shardkeep.registry.scopes import Scope
from shardkeep.registry.uri import NAME, parse

_HOOKS = [name for name in vars(hooks) if name.startswith("shardkeep_")]


class InvalidPlugin(Exception):
    """Says what is wrong with a plugin, in a sentence that starts with "It"."""


def validate_plugin(plugin: object, manager: pluggy.PluginManager) -> None:
    version = getattr(plugin, "SHARDKEEP_API_VERSION", 1)
    if version != API_VERSION:
        raise InvalidPlugin(
            f"It was written for version {version!r} of shardkeep.backend, and this is version "
            f"{API_VERSION}. Install versions of the two that go together."
        )
    if inspect.isclass(plugin) or inspect.isroutine(plugin):
        raise InvalidPlugin("It is a class or a function. Give the module, or an object, that has the hooks.")
    marked = {name: how for name in dir(plugin) if (how := manager.parse_hookimpl_opts(plugin, name))}
    for name, how in marked.items():
        if (hook := how.get("specname") or name) not in _HOOKS and not how.get("optionalhook"):
            raise InvalidPlugin(f"It has the unknown hook {hook!r}. {suggest(hook, _HOOKS)}")
        if how.get("wrapper") or how.get("hookwrapper"):
            raise InvalidPlugin(f"It makes {name} a wrapper, and no plugin may wrap another.")
    for name in _HOOKS:
        if name not in marked and inspect.isroutine(getattr(plugin, name, None)):
            raise InvalidPlugin(f"It has {name} without the decorator @shardkeep.backend.hookimpl.")
    if not marked:
        raise InvalidPlugin(f"It has no hook. Mark {' or '.join(_HOOKS)} with @shardkeep.backend.hookimpl.")


def validate_declarations(results: Iterable[object]) -> list[Backend]:
    """Validate what a plugin's `shardkeep_backends` hooks returned, and return it as one list."""
    declarations: list[Backend] = []
    for result in results:
        if not isinstance(result, Iterable):
            raise InvalidPlugin(
                f"It returns a {type(result).__name__} from shardkeep_backends, and not a list."
            )
        declarations += result
    for declaration in declarations:
        _validate(declaration)
    return declarations


def _validate(declaration: Backend) -> None:
    if not isinstance(declaration, Backend):
        kinds = ", ".join(kind.__name__ for kind in get_args(Backend))
        raise InvalidPlugin(f"It declares {_described(declaration)}, which is none of {kinds}.")
    if isinstance(declaration, Alias | Defaults):
        _validate_configuration(declaration)
    elif isinstance(declaration, StoreBackend):
        if isinstance(declaration.schemes, str) or not isinstance(declaration.schemes, Collection):
            raise InvalidPlugin(f"It gives the schemes {declaration.schemes!r}, where a list is expected.")
        for scheme in declaration.schemes:
            _validate_name(scheme)
        _validate_options(declaration.options)
    elif isinstance(declaration, Codec):
        named = isinstance(declaration.name, str) and isinstance(declaration.type, type | str)
        if not (named and callable(declaration.encode) and callable(declaration.decode)):
            raise InvalidPlugin("It declares a Codec that is not a name, a class and two functions.")
    elif not isinstance(declaration, DequantizerBackend):
        _validate_name(declaration.name)
        _validate_options(declaration.options)
        if not isinstance(getattr(declaration, "priority", 0), int):
            raise InvalidPlugin(
                f"It gives the {declaration.name} format a priority that is not a whole number."
            )


def _described(declaration: object) -> str:
    if inspect.isclass(declaration):
        return f"the class {declaration.__name__}"
    return f"a {type(declaration).__name__}"


def _validate_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(NAME, name) or name != name.lower():
        raise InvalidPlugin(
            f"It declares the name {name!r}, which no URI can have. Use lower-case letters, and after the "
            "first also digits, '_', '-' and '.'."
        )


def _validate_options(options: Sequence[Option]) -> None:
    if not isinstance(options, Sequence) or not all(isinstance(option, Option) for option in options):
        raise InvalidPlugin("It declares options that are not a list of Option.")
    for option in options:
        if not isinstance(option.name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", option.name):
            raise InvalidPlugin(
                f"It declares the option {option.name!r}. Use lower-case letters, digits and '_'."
            )
        if any(option.name == core.name for core in CORE_OPTIONS):
            raise InvalidPlugin(
                f"It declares the option {option.name!r}, which core has. Every backend gets that."
            )


def _validate_configuration(declaration: Alias | Defaults) -> None:
    if not isinstance(declaration.options, Mapping):
        raise InvalidPlugin(f"It gives {type(declaration).__name__} options that are not a mapping.")
    try:
        if isinstance(declaration, Defaults):
            Scope.of(declaration.match)
            return
        _validate_name(declaration.scheme)
        target = parse(declaration.target)
    except CheckpointError as error:
        raise InvalidPlugin(f"It has an unusable {type(declaration).__name__}. {error}") from None
    if target.scheme is None and not target.location.startswith(("/", "~")):
        raise InvalidPlugin(f"It points {declaration.scheme}:// at a relative path. Give an absolute one.")
