"""Keeping Python's cycle collector out of short saves and loads.

They make a few objects for every tensor. None is garbage, but enough of them set off a walk of the
whole heap, which in a process that has imported torch takes a tenth of a second or more.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST = 1.0
"""Seconds. A longer call can afford the collector, and its store's client may need it."""


@contextmanager
def collector_paused() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    resume = threading.Timer(_LONGEST, gc.enable)
    resume.daemon = True
    gc.disable()
    try:
        resume.start()
        yield
    finally:
        resume.cancel()
        gc.enable()
