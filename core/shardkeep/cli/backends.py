"""`shardkeep backends`: shows the installed plugins, their options, and the source of each option's value."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from shardkeep.backend import API_VERSION
from shardkeep.cli.output import Result, table
from shardkeep.cli.settings import options_from
from shardkeep.errors import CheckpointError
from shardkeep.interfaces.dequantizer import DequantizerBackend
from shardkeep.interfaces.plugin import (
    Alias,
    Backend,
    Codec,
    Defaults,
    FormatBackend,
    Option,
    StoreBackend,
)
from shardkeep.registry.configuration import Settings, Spelling, every_option, settle
from shardkeep.registry.options import CORE_OPTIONS, suggest
from shardkeep.registry.plugins import Plugin, registry
from shardkeep.registry.target import resolve

_SECRET = re.compile(r"secret|token|passw|credential|auth|(^|_)key($|_)")
_HIDDEN = "(hidden)"
_KINDS = ["store", "alias", "format", "layer", "dequantizer", "defaults"]

Row = dict[str, Any]


def everything(assignments: Sequence[str] | None) -> Result:
    """List all plugins and backends, with their options."""
    given, known = options_from(assignments), every_option()
    if unknown := sorted(set(given) - known):
        raise CheckpointError(f"Unknown option {unknown[0]!r}. {suggest(unknown[0], known)}")
    plugins = registry().plugins
    backends = [row for p in plugins for declared in p.declarations for row in _rows(p, declared, given)]
    backends.sort(key=lambda row: (_KINDS.index(row["kind"]), row["name"]))
    core = _settled(partial(settle, _among(given, ())), CORE_OPTIONS, given)
    states = [
        {
            "name": p.name,
            "package": p.distribution,
            "version": p.version or None,
            "status": _status(p),
            "error": p.failure,
        }
        for p in plugins
    ]

    def lines() -> Iterator[str]:
        yield "Every URI"
        yield from _details(core)
        for row in backends:
            target = f" -> {row['target']}" if row["kind"] == "alias" else ""
            owner = f"{row['plugin']} {row['version']}" if row["package"] else row["plugin"]
            yield f"{row['kind']} {row['spelling']}{target}  ({owner})"
            yield from _details(row)
        yield from (plugin.absence for plugin in plugins if plugin.absence)

    return Result(
        {"api_version": API_VERSION, "plugins": states, "core": core, "backends": backends}, lines()
    )


def of_uri(uri: str, assignments: Sequence[str] | None) -> Result:
    """Show the backends and options that apply to one URI, without contacting its store.

    If the URI names no format, show the default one, which a save would use.
    """
    target = resolve(uri, options_from(assignments))
    format = target.format or registry().default_format()
    owners = {id(backend): plugin.name for plugin in registry().plugins for backend in plugin.declarations}
    chosen = [("store", target.store), ("format", format), *(("layer", layer) for layer in target.all_layers)]
    rows = [
        (kind, {"name": getattr(b, "name", target.scheme), "plugin": owners[id(b)]}) for kind, b in chosen
    ]
    # "layer" is the first of "layers".
    used = {**dict(rows[:3]), "layers": [row for _, row in rows[2:]]}
    declared = [*CORE_OPTIONS, *target.store.options, *format.options]
    declared += [option for layer in target.all_layers for option in layer.options]
    options = _options(target.settings(format), declared, target.given or {})
    place = f"{target.scheme}://{target.location}"
    lines = [place, *(f"{kind} {row['name']}  ({row['plugin']})" for kind, row in rows)]
    return Result({"uri": place, **used, "options": options}, [*lines, *_details({"options": options})])


def _status(plugin: Plugin) -> str:
    return "disabled" if plugin.disabled else "failed" if plugin.failure else "loaded"


def _rows(plugin: Plugin, declared: Backend, given: Mapping[str, Any]) -> Iterator[Row]:
    def row(kind: str, name: str, spelling: str, details: Row) -> Row:
        owner = {"plugin": plugin.name, "package": plugin.distribution, "version": plugin.version or None}
        if not registry().may_claim(plugin, name):
            details = {"options": [], "error": "Disabled."}
        return {"kind": kind, "name": name, "spelling": spelling, **owner, **details}

    def store(scheme: str, options: Sequence[Option]) -> Settings:
        schemes = registry().store(scheme).schemes
        return settle(_among(given, options), options, [Spelling(schemes, "")])

    def prefix(name: str, options: Sequence[Option]) -> Settings:
        registry().prefix(name)
        return settle(_among(given, options), options, prefixes=[name])

    if isinstance(declared, StoreBackend):
        for scheme in declared.schemes:
            details = _settled(partial(store, scheme, declared.options), declared.options, given)
            yield row("store", scheme, f"{scheme}://", details)
        if declared.accepts:
            details = _settled(
                partial(settle, _among(given, declared.options), declared.options), declared.options, given
            )
            yield row("store", "*", "*://", details)
    elif isinstance(declared, Alias):
        details = _settled(partial(_of_alias, declared, given), (), given)
        yield row("alias", declared.scheme, f"{declared.scheme}://", {"target": declared.target, **details})
    elif isinstance(declared, Defaults):
        options = [_option(name, value, [plugin.name], "") for name, value in declared.options.items()]
        yield row("defaults", declared.match, f"for {declared.match}", {"options": options, "error": None})
    elif isinstance(declared, DequantizerBackend | Codec):
        kind = "codec" if isinstance(declared, Codec) else "dequantizer"
        yield row(kind, declared.name, declared.name, {"options": [], "error": None})
    else:
        details = _settled(partial(prefix, declared.name, declared.options), declared.options, given)
        kind = "format" if isinstance(declared, FormatBackend) else "layer"
        yield row(kind, declared.name, f"{declared.name}+", details)


def _of_alias(alias: Alias, given: Mapping[str, Any]) -> Settings:
    target = resolve(f"{alias.scheme}://-", _among(given, ()))
    return target.settings(target.format)


def _among(given: Mapping[str, Any], options: Sequence[Option]) -> dict[str, Any]:
    return {o.name: given[o.name] for o in (*CORE_OPTIONS, *options) if o.name in given}


def _settled(attempt: Callable[[], Settings], declared: Sequence[Option], given: Mapping[str, Any]) -> Row:
    """Return a row with the options from `attempt()`, or with its error.

    Users run this command to diagnose problems, so one backend's error must not end the listing.
    """
    try:
        return {"options": _options(attempt(), declared, given), "error": None}
    except CheckpointError as error:
        return {"options": [], "error": str(error)}


def _options(settings: Settings, declared: Iterable[Option], given: Mapping[str, Any]) -> list[Row]:
    """Return rows for the `declared` options, and for others whose source here is not the usual one."""
    helps = {option.name: option.help for option in declared}
    general = settle(_among(given, ())).sources
    return [
        _option(name, value, settings.sources[name], helps.get(name, ""))
        for name, value in settings.values.items()
        if name in helps or settings.sources[name] != general.get(name, [])
    ]


def _option(name: str, value: object, sources: Sequence[str], help: str) -> Row:
    return {
        "name": name,
        "value": _masked(name, value),
        "sources": list(sources) or ["default"],
        "help": help,
    }


def _masked(name: str, value: object) -> object:
    """Return `value` with likely secrets hidden. A mapping shows only its keys."""
    if isinstance(value, Mapping):
        return dict.fromkeys(value, _HIDDEN)
    secret = _SECRET.search(name) or name == "storage_options" or re.search(r"://[^/]*@", str(value))
    return _HIDDEN if secret and value is not None else value


def _details(row: Row) -> list[str]:
    def shown(value: object) -> str:
        return f"{{{', '.join(map(str, value))}}}" if isinstance(value, Mapping) else str(value)

    cells = [["", o["name"], shown(o["value"]), ", ".join(o["sources"]), o["help"]] for o in row["options"]]
    return [*table(cells), *([f"  {row['error']}"] if row.get("error") else [])]
