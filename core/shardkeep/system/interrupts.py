"""Ctrl-C, taken where an operation can be given up cleanly.

Python raises `KeyboardInterrupt` between any two instructions: within a lock's bookkeeping, between a commit
and the removal of what it replaces, or in the clean-up itself. So the first Ctrl-C is only noted, and the
operation raises it at its next wait. A second is raised at once, wherever that is.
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
    """A Ctrl-C that nothing has raised by the end of the block is raised there.

    A program's own handler is left alone.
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
    """Whether a Ctrl-C is waiting for this thread."""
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


# A data loader's `state_dict` may fork its workers.
os.register_at_fork(after_in_child=_stop_deferring)
