"""Options that arrive as text: from `SHARDKEEP_*` variables, and from the command line."""

import json
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache
from typing import Any

from shardkeep.interfaces.plugin import Option
from shardkeep.registry.plugins import DISABLE

_PREFIX = "SHARDKEEP_"
_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


@dataclass(frozen=True)
class Text:
    """An option's value given as text, to be converted once the option and its parser are known."""

    text: str = field(repr=False)

    def value_for(self, option: Option) -> Any:
        """Return the first interpretation (text, JSON or boolean) that the option's parser accepts.

        If it accepts none, return the text, so that the caller's own parse reports the error.
        """
        for reading in self._readings(option.default):
            with suppress(ValueError, TypeError):
                option.parse(reading)
                return reading
        return self.text

    def _readings(self, default: object) -> list[Any]:
        decoded = []
        with suppress(ValueError):
            decoded.append(json.loads(self.text))
        flag = [_FLAGS[word]] if (word := self.text.strip().lower()) in _FLAGS else []
        # The order matters for a parser that takes anything, such as `bool` or `str`.
        if isinstance(default, bool):
            return flag
        if isinstance(default, str | None) and not any(isinstance(value, list | dict) for value in decoded):
            return [self.text, *decoded, *flag]
        return [*decoded, self.text, *flag]


def variable_of(name: str) -> str:
    return _PREFIX + name.upper()


def from_environment(name: str) -> Text | None:
    """Return the value of the option's `SHARDKEEP_*` variable, or None if that is unset or empty."""
    text = os.environ.get(variable_of(name))
    return Text(text) if text else None


def warn_of_misspelt_variables(names: Iterable[str]) -> None:
    """Warn once about each unknown `SHARDKEEP_*` variable whose name is close to an option's.

    Other unknown variables are ignored, since a user's scripts may use the prefix too.
    """
    if present := {variable for variable in os.environ if variable.startswith(_PREFIX)}:
        known = frozenset([DISABLE, *map(variable_of, names)])
        for variable in present - known:
            _warn_once(variable, known)


@cache
def _warn_once(variable: str, known: frozenset[str]) -> None:
    names = [name.removeprefix(_PREFIX) for name in known]
    if near := get_close_matches(variable.removeprefix(_PREFIX).upper(), names, n=1, cutoff=0.75):
        logging.getLogger("shardkeep").warning(
            "%s names no option, and is ignored. Did you mean %s?", variable, _PREFIX + near[0]
        )
