"""The hooks that plugins implement. Hooks resolve, configure and observe; no bytes pass through them."""

from collections.abc import Iterable

import pluggy

from shardkeep.backend.plugin import Backend

hookspec = pluggy.HookspecMarker("shardkeep")


@hookspec
def shardkeep_backends() -> Iterable[Backend]:  # type: ignore[empty-body]
    """Return the stores, formats and layers that this plugin provides."""
