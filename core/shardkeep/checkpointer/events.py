"""Sending a Checkpointer's events to the log and to observer plugins."""

import logging

from shardkeep.interfaces.events import Event
from shardkeep.registry.plugins import registry

logger = logging.getLogger("shardkeep")

_FAILED = {
    "save": (logging.ERROR, "Could not save %s: %s"),
    "restore": (logging.ERROR, "Could not restore %s: %s"),
    "prune": (logging.WARNING, "Could not prune %s, and will try again after the next save: %s"),
}


def announce(event: Event) -> None:
    """Log the event, as the record's attribute `event`, and pass it to each `shardkeep_event` hook."""
    extra = {"event": event}
    if event.kind == "failed":
        level, text = _FAILED[event.action]
        logger.log(level, text, event.uri, event.error, extra=extra)
    else:
        # Only rank 0 logs at INFO, so that a large job does not print a line for every rank.
        level = logging.INFO if event.rank == 0 else logging.DEBUG
        facts = (event.kind.capitalize(), event.uri, event.bytes / (1 << 20), event.seconds)
        logger.log(level, "%s %s (%.1f MiB, %.3f s).", *facts, extra=extra)
    manager = registry().manager
    plugins = manager.get_plugins()
    for observer in manager.hook.shardkeep_event.get_hookimpls():
        try:
            # Each observer is called separately, because one hook call would stop at the first that raises.
            manager.subset_hook_caller("shardkeep_event", plugins - {observer.plugin})(event=event)
        except Exception:
            logger.exception("The observer %s failed on a %s event.", observer.plugin_name, event.kind)
