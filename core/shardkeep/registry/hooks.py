"""The pluggy hooks that plugins implement. They declare backends and observe events, and carry no data."""

from collections.abc import Iterable

import pluggy

from shardkeep.interfaces.events import Event
from shardkeep.interfaces.plugin import Backend

hookspec = pluggy.HookspecMarker("shardkeep")


@hookspec
def shardkeep_backends() -> Iterable[Backend]:  # type: ignore[empty-body]
    """Return the stores, formats and layers that this plugin provides."""


@hookspec
def shardkeep_event(event: Event) -> None:
    """Observe a `Checkpointer`. Called on every rank and from any thread, so be quick and thread-safe.

    An exception is logged, and stops neither the checkpoint nor the other observers.
    """
