"""The configuration that a plugin can declare: default options, and short names for locations."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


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
    """A URI or an absolute path. It may name a format and a layer."""
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
