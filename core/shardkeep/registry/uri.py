"""Parsing `[format+][layer+]store://location`."""

import os
import re
from dataclasses import dataclass

from shardkeep.errors import CheckpointError

UriLike = str | os.PathLike[str]

BARE_PATH_SCHEME = "file"
NAME = r"[A-Za-z][A-Za-z0-9_.-]*"
_SCHEMES = re.compile(rf"((?:{NAME}\+)*{NAME})://(.*)", re.DOTALL)
_COLLAPSED = re.compile(rf"(?:{NAME}\+)*[A-Za-z][A-Za-z0-9_.-]+:/(?!/)")
_PASSWORD = re.compile(r"[^/@:]*:(?!\d*/)[^@]*@")
"""Matches `user:password@`. The password may contain slashes, but `host:port/` and `C:/` do not match."""
_MAX_LENGTH = 4096


@dataclass(frozen=True)
class Uri:
    prefixes: tuple[str, ...]
    """The format and the layer, where they are named."""
    scheme: str | None
    """None for a bare path."""
    location: str
    """Empty only if the URI ends in `://`, which is valid for an alias."""


def parse(uri: UriLike) -> Uri:
    """Split a URI. Nothing in the location is special or decoded: `#`, `?` and `%` are plain characters."""
    text = os.fspath(uri) if isinstance(uri, os.PathLike) else uri
    if not isinstance(text, str):
        raise CheckpointError(
            f"The URI must be a string or a path, not {type(uri).__name__}. It is the first argument."
        )
    # These messages leave the text out, since it may hold a password.
    if len(text) > _MAX_LENGTH:
        raise CheckpointError(f"The URI has {len(text)} characters, where the limit is {_MAX_LENGTH}.")
    if "\0" in text:
        raise CheckpointError(f"The URI holds a NUL character, at position {text.index(chr(0))}.")
    try:
        os.fsencode(text)
    except UnicodeEncodeError as error:
        raise CheckpointError(f"The URI holds no valid character at position {error.start}.") from None
    found = _SCHEMES.fullmatch(text)
    if found is None:
        if not text:
            raise CheckpointError("The URI is empty. Give a path, or store://location.")
        if collapsed := _COLLAPSED.match(text):
            shown = f"{collapsed[0]}..." if _PASSWORD.match(text, collapsed.end()) else text
            raise CheckpointError(
                f"{shown!r} looks like a URI that lost a slash, as happens in pathlib.Path. Pass URIs "
                "as strings, or put ./ in front if this is a local folder."
            )
        return Uri((), None, text)
    *prefixes, scheme = found[1].lower().split("+")
    if _PASSWORD.match(found[2]):
        raise CheckpointError(
            f"The {scheme}:// URI holds a password, which would end up in logs. "
            'Give credentials in options["storage_options"].'
        )
    return Uri(tuple(prefixes), scheme, found[2])
