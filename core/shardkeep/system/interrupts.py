"""Defers Ctrl-C to a point where an operation can be aborted cleanly.

Python raises `KeyboardInterrupt` between any two instructions: inside a lock's bookkeeping, between a commit
and the removal of what it replaces, or during clean-up. So the first Ctrl-C only sets a flag, and the
operation raises `KeyboardInterrupt` at its next wait. A second Ctrl-C raises it at once.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_deferring = False
_noted = False


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Defer the first Ctrl-C in this block. If the block does not raise it, raise it when the block ends.

    Does nothing outside the main thread, or if the program has installed its own SIGINT handler.
    """
    global _deferring, _noted
    if not _in_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    raised = False
    try:
        _deferring, _noted = True, False
        signal.signal(signal.SIGINT, _note)
        yield
    except KeyboardInterrupt:
        raised = True
        raise
    finally:
        if _stop_deferring() and not raised:
            raise KeyboardInterrupt


def is_interrupted() -> bool:
    """Whether a deferred Ctrl-C is pending. Always False outside the main thread."""
    return _noted and _in_main_thread()


def _note(number: int, frame: FrameType | None) -> None:
    global _noted
    if _noted or not _deferring:
        _noted = False
        raise KeyboardInterrupt
    _noted = True


def _stop_deferring() -> bool:
    global _deferring, _noted
    _deferring = False
    noted, _noted = _noted, False
    if signal.getsignal(signal.SIGINT) is _note:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    return noted


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


# Restore normal Ctrl-C in a forked child: a data loader's `state_dict` may fork its workers during a save.
os.register_at_fork(after_in_child=_stop_deferring)
