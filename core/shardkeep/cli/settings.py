"""Parses the arguments that configure a command: `--option name=value`, and `--transforms`."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardkeep.coordinator.group import alone
from shardkeep.errors import CheckpointError
from shardkeep.operations.inspect import LOCAL_TIMEOUT
from shardkeep.operations.session import Session
from shardkeep.planner.transforms import Transform, invert, parse_transforms
from shardkeep.registry.options import CORE_OPTIONS, suggest
from shardkeep.registry.target import resolve
from shardkeep.registry.text import Text


def options_from(assignments: Iterable[str] | None) -> dict[str, Any]:
    """Parse `name=value` assignments.

    `a.b=1` sets one key of the mapping `a`, and the last assignment wins.
    """
    options: dict[str, Any] = {}
    for assignment in assignments or ():
        name, equals, text = assignment.partition("=")
        if not equals or not all(parts := name.split(".")):
            # Do not quote the argument: it may be a secret whose name was left out.
            raise CheckpointError("An option must be given as name=value, as in --option threads=8.")
        mapping = options
        for part in parts[:-1]:
            inner = mapping.get(part, {})
            inner = mapping[part] = _guessed(inner.text) if isinstance(inner, Text) else inner
            if not isinstance(inner, dict):
                raise CheckpointError(f"Cannot set {name}, since {part} is not a mapping.")
            mapping = inner
        mapping[parts[-1]] = Text(text) if mapping is options else _guessed(text)
    return options


def for_each(
    shared: Sequence[str] | None, *sides: tuple[str, Sequence[str] | None, bool]
) -> list[dict[str, Any]]:
    """Return the options for each of `sides`: a URI, its own assignments, and whether it is written to.

    Each `shared` assignment goes to every URI whose backends declare that option.
    """
    core = {option.name for option in CORE_OPTIONS}
    wanted = set(options_from(shared))
    known, results = set(core), []
    for uri, own, writing in sides:
        names = core
        if wanted - core:
            names = _names(uri, shared or (), own or (), writing)
            known |= names
        results.append(options_from([*_among(names, shared or ()), *(own or ())]))
    if unknown := sorted(wanted - known):
        raise CheckpointError(f"Unknown option {unknown[0]!r}. {suggest(unknown[0], known)}")
    return results


def read_transforms(file: Path | None, inverted: bool) -> list[Transform]:
    """Return the transforms in a JSON file, or those that undo them."""
    if file is None:
        if inverted:
            raise CheckpointError("--invert needs --transforms.")
        return []
    try:
        listed = json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)
    except (OSError, ValueError, RecursionError) as error:
        problem = error
    else:
        return invert(listed) if inverted else parse_transforms(listed)
    raise CheckpointError(f"Cannot read the transforms in {file}: {problem}.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"an object has {repeated[0]!r} twice")
    return dict(pairs)


def _names(uri: str, shared: Sequence[str], own: Sequence[str], writing: bool) -> set[str]:
    """Return the names of the options that a URI accepts.

    This contacts the store if the format must be detected.
    """
    target = resolve(uri, options_from(own), writing=writing)
    if target.format is None:
        target = resolve(uri, options_from([*_among(set(target.options), shared), *own]))
        with (
            alone().begin(f"look at {uri}", LOCAL_TIMEOUT) as operation,
            Session(target, operation) as session,
        ):
            session.layer.before_read(whole=False)
            found = operation.watch(lambda: session.detect(reading=True))
        target = resolve(uri, None).with_format(found)
    return set(target.options)


def _among(names: set[str], assignments: Iterable[str]) -> list[str]:
    return [item for item in assignments if item.partition("=")[0].partition(".")[0] in names]


def _guessed(text: str) -> Any:
    """Parse a value inside a mapping option, which has no declared type, as JSON or else as text.

    A float that would print differently, such as the version "1.10", stays text.
    """
    with suppress(ValueError):
        value = json.loads(text)
        if not isinstance(value, float) or repr(value) == text:
            return value
    return text
