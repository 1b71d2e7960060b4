"""What Shardkeep logs, for ranks and other places that pytest's `caplog` does not reach."""

import logging
from contextlib import contextmanager

from shardkeep.backend import hookimpl, register_plugin


@contextmanager
def logged():
    """The messages that Shardkeep logs in the block, at the level of a warning or above."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("shardkeep").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("shardkeep").removeHandler(handler)


@contextmanager
def observed():
    """The events that this rank gives to plugins in the block."""
    events = []

    class Observer:
        @hookimpl
        def shardkeep_event(self, event):
            events.append(event)

    with register_plugin(Observer(), "observer"):
        yield events
