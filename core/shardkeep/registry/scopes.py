"""Parses the `match` of a plugin's `Defaults`, and tests which URIs it covers."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from shardkeep.errors import CheckpointError
from shardkeep.registry.uri import BARE_PATH_SCHEME, NAME, parse


@dataclass(frozen=True)
class Scope:
    kind: Literal["all", "prefix", "location"]
    name: str = ""
    """The format or layer name of a "prefix" scope, or the scheme of a "location" scope."""
    parts: tuple[str, ...] = ()

    @classmethod
    def of(cls, match: str) -> "Scope":
        if match == "*":
            return cls("all")
        if isinstance(match, str) and (found := re.fullmatch(rf"({NAME})(\+|://)?", match)):
            return cls("prefix" if found[2] == "+" else "location", found[1].lower())
        uri = parse(match)
        if uri.prefixes or (uri.scheme is None and not uri.location.startswith(("/", "~"))):
            raise CheckpointError(
                f'{match!r} is none of "*", a format or layer ("hf+"), a scheme ("s3"), a URI with no '
                'format or layer ("s3://bucket/team"), or an absolute path.'
            )
        scheme = uri.scheme or BARE_PATH_SCHEME
        return cls("location", scheme, _parts(scheme, uri.location))

    def holds(self, schemes: Collection[str], location: str) -> bool:
        """Whether `location` is at or below this scope's path.

        Whole parts are compared: `run-1` excludes `run-10`.
        """
        if self.kind != "location" or self.name not in schemes:
            return False
        try:
            return not self.parts or _parts(self.name, location)[: len(self.parts)] == self.parts
        except FileNotFoundError:
            # The path is relative to a deleted working directory. Opening the store reports that.
            return False


def _parts(scheme: str, location: str) -> tuple[str, ...]:
    if scheme == BARE_PATH_SCHEME:
        location = os.path.abspath(os.path.expanduser(location))
    return tuple(part for part in location.split("/") if part)
