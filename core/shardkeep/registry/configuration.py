"""Chooses each option's value: from the call, else the environment, else plugins, else its default."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from shardkeep.errors import BackendError, CheckpointError
from shardkeep.interfaces.plugin import (
    Alias,
    BlockLayerBackend,
    Defaults,
    FormatBackend,
    LayerBackend,
    Option,
    StoreBackend,
)
from shardkeep.registry.options import CORE_OPTIONS, resolve_options, suggest
from shardkeep.registry.plugins import registry
from shardkeep.registry.scopes import Scope
from shardkeep.registry.text import Text, from_environment, variable_of, warn_of_misspelt_variables

_MERGED = "storage_options"
"""This option is merged key by key, so that a call can add credentials to an endpoint set by a plugin."""
_CALL = "the call"

Specificity = tuple[int, int]
"""Orders plugins' defaults, the highest winning: (level of the scope, number of path parts matched)."""
_EVERYWHERE, _PREFIXED, _FIRST_SPELLING = 0, 1, 2


@dataclass(frozen=True)
class Spelling:
    """One way to write a location: with the store's own scheme, or with an alias that expands to it."""

    schemes: Collection[str]
    location: str
    alias: Alias | None = None


@dataclass(frozen=True)
class Settings:
    values: Mapping[str, Any] = field(repr=False)
    sources: Mapping[str, Sequence[str]]
    """For each option, the sources of its value, highest precedence first. Empty for its own default."""


@dataclass(frozen=True)
class _Candidate:
    """A value that one source gives for an option."""

    source: str
    value: Any = field(repr=False)
    specificity: Specificity | None = None
    """Set for a plugin's default. None for the call and the environment."""


def settle(
    given: Mapping[str, Any] | None,
    declared: Iterable[Option] = (),
    spellings: Sequence[Spelling] = (),
    prefixes: Collection[str] = (),
) -> Settings:
    """Choose and check the value of each core option and each option in `declared`.

    `spellings` and `prefixes` (format and layer names) select the plugin defaults that apply. `spellings` run
    from the store's own URI to the one that the caller wrote, and later ones take precedence.
    """
    declared = list(declared)
    if not isinstance(given, Mapping | None):
        raise CheckpointError(f"options must be a mapping, not {type(given).__name__}.")
    given = given or {}
    names = every_option()
    warn_of_misspelt_variables(names)
    defaults = sorted(_defaults(spellings, prefixes), key=lambda found: found[0], reverse=True)
    for _, source, options in defaults:
        if unknown := [name for name in options if name not in names]:
            raise BackendError(f"Unknown option {unknown[0]!r} in {source}. {suggest(unknown[0], names)}")
    chosen, sources = dict(given), {}
    for name, option in {option.name: option for option in (*declared, *CORE_OPTIONS)}.items():
        candidates = [
            _Candidate(_CALL, given.get(name)),
            _Candidate(variable_of(name), from_environment(name)),
        ]
        candidates += [
            _Candidate(source, options.get(name), specificity) for specificity, source, options in defaults
        ]
        candidates = [candidate for candidate in candidates if candidate.value is not None]
        if name != _MERGED:
            candidates = [
                c
                for c in candidates
                if c is candidates[0] or (c.specificity and c.specificity == candidates[0].specificity)
            ]
        _require_agreement(name, candidates)
        for number, candidate in enumerate(candidates):
            value = _checked(option, candidate)
            chosen[name] = _merged(chosen[name], value) if number else value
        sources[name] = [candidate.source for candidate in candidates]
    for name in given.keys() - sources.keys():
        _refuse_option_of_absent_layer(name)
    return Settings(resolve_options(chosen, declared), sources)


def _refuse_option_of_absent_layer(name: str) -> None:
    layers: list[LayerBackend | BlockLayerBackend]
    layers = [*registry().provided(LayerBackend), *registry().provided(BlockLayerBackend)]
    for layer in layers:
        if any(option.name == name for option in layer.options):
            raise CheckpointError(
                f"Unknown option {name!r}. It belongs to the {layer.name} layer, which the URI does not "
                f"name. For a folder, write {layer.name}+file://PATH."
            )


def every_option() -> set[str]:
    """Return the names of all options that core or any backend declares."""
    plugins = registry()
    backends: list[StoreBackend | FormatBackend | LayerBackend | BlockLayerBackend]
    backends = [*plugins.provided(StoreBackend), *plugins.formats(), *plugins.provided(LayerBackend)]
    backends += plugins.provided(BlockLayerBackend)
    return {option.name for options in (CORE_OPTIONS, *(b.options for b in backends)) for option in options}


def _defaults(
    spellings: Sequence[Spelling], prefixes: Collection[str]
) -> Iterator[tuple[Specificity, str, Mapping[str, Any]]]:
    for plugin, defaults in registry().declared(Defaults):
        scope, source = Scope.of(defaults.match), f"the defaults of {plugin.name} for {defaults.match}"
        if scope.kind == "all":
            yield (_EVERYWHERE, 0), source, defaults.options
        elif scope.kind == "prefix" and scope.name in prefixes:
            yield (_PREFIXED, 0), source, defaults.options
        for level, spelling in enumerate(spellings, _FIRST_SPELLING):
            if scope.holds(spelling.schemes, spelling.location):
                yield (level, len(scope.parts)), source, defaults.options
    for plugin, alias in registry().declared(Alias):
        for level, spelling in enumerate(spellings, _FIRST_SPELLING):
            if spelling.alias is alias:
                yield (level, -1), f"the alias {alias.scheme}:// of {plugin.name}", alias.options


def _require_agreement(name: str, candidates: Sequence[_Candidate]) -> None:
    """Raise if two equally specific defaults conflict, so that plugin order never decides a value."""
    for one, other in pairwise(candidates):
        tied = one.specificity and one.specificity == other.specificity
        if tied and _merged(one.value, other.value) != _merged(other.value, one.value):
            raise BackendError(
                f"Option {name!r} has one value in {one.source}, and another in {other.source}. "
                "Change one of them, or disable its plugin."
            )


def _checked(option: Option, candidate: _Candidate) -> Any:
    value = candidate.value.value_for(option) if isinstance(candidate.value, Text) else candidate.value
    try:
        option.parse(value)
    except (ValueError, TypeError) as expected:
        # The value is left out: it may hold a secret.
        where = "" if candidate.source == _CALL else f", which comes from {candidate.source},"
        raise CheckpointError(f"Option {option.name!r}{where} must be {expected}.") from None
    return value


def _merged(stronger: Any, weaker: Any) -> Any:
    if not (isinstance(stronger, Mapping) and isinstance(weaker, Mapping)):
        return stronger
    return {**weaker, **{key: _merged(value, weaker.get(key)) for key, value in stronger.items()}}
