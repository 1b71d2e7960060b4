"""The option that makes a resume faster when all replicas are on one host."""

import os
from collections.abc import Mapping
from typing import Any


def options_for(uri: str, options: Mapping[str, Any] | None, one_host: bool | None = None) -> dict[str, Any]:
    """Return `options`, with `exchange` off by default if `uri` is a folder and the job has one host.

    The page cache then serves a file to every replica faster than they can send it to each other. If
    `one_host` is None, the variables that torchrun, Accelerate and Ray set decide.
    """
    if one_host is None:
        one_host = os.environ.get("LOCAL_WORLD_SIZE", "unknown") == os.environ.get("WORLD_SIZE")
    is_folder = "://" not in uri or uri.startswith("file://")
    return {**({"exchange": False} if one_host and is_folder else {}), **(options or {})}
