"""Pauses Python's cyclic garbage collector during short saves and loads.

A save or a load creates a few objects per tensor. None is garbage, but enough of them trigger a full
collection, which takes a tenth of a second or more in a process that has imported torch.

A pause raises the collector's first threshold. It does not call `gc.disable`, because it could not then tell
whether the program had also disabled the collector during the pause.
"""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST = 1.0
"""The longest pause, in seconds. A longer call can afford a collection, and its store client may need one."""
_PAUSED = (1 << 30) + 1
"""A threshold that is never reached, and that no program would choose."""

_lock = threading.RLock()
_owner: object = None
"""The token of the current pause. A pause that begins during another does not extend it."""
_programs_threshold = gc.get_threshold()[0]


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause automatic garbage collection for this block, or for `_LONGEST` seconds if that is shorter."""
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
    """End the pause in a forked child, which has no timer thread and may never leave the paused block."""
    global _lock
    _lock = threading.RLock()
    _resume(_owner)


os.register_at_fork(after_in_child=_resume_in_child)
