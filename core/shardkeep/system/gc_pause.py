"""Keeping Python's cycle collector out of short saves and loads.

They make a few objects for every tensor. None is garbage, but enough of them set off a walk of the
whole heap, which in a process that has imported torch takes a tenth of a second or more.

A pause raises the collector's first threshold. It leaves `gc.enable` and `gc.disable` to the program,
since a `gc.disable()` that the program made during a pause could not be told from the pause's own.
"""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST = 1.0
"""Seconds. A longer call can afford the collector, and its store's client may need it."""
_PAUSED = (1 << 30) + 1
"""A threshold that is never reached, and that no program would choose."""

_lock = threading.RLock()
_owner: object = None
"""Identifies the pause in force. One that begins meanwhile does not prolong it."""
_programs_threshold = gc.get_threshold()[0]


@contextmanager
def gc_paused() -> Iterator[None]:
    token = object()
    timer = threading.Timer(_LONGEST, _resume, [token])
    timer.daemon = True
    try:
        if _pause(token):
            timer.start()
        yield
    finally:
        _resume(token)
        timer.cancel()


def _pause(token: object) -> bool:
    global _owner, _programs_threshold
    with _lock:
        if _owner is not None or not gc.isenabled():
            return False
        if (threshold := gc.get_threshold()[0]) != _PAUSED:
            _programs_threshold = threshold
        _owner = token
        gc.set_threshold(_PAUSED)
        return True


def _resume(token: object) -> None:
    global _owner
    with _lock:
        if _owner is token:
            # Any other threshold was set by the program during the pause, and stays.
            if gc.get_threshold()[0] == _PAUSED:
                gc.set_threshold(_programs_threshold)
            _owner = None


def _resume_in_child() -> None:
    """A forked child has no timer thread, and a worker never returns from the call that paused."""
    global _lock
    _lock = threading.RLock()
    _resume(_owner)


os.register_at_fork(after_in_child=_resume_in_child)
