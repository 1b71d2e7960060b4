"""Finishing background work when the interpreter exits."""

import atexit
import importlib
import os
import threading
import weakref
from typing import Protocol


class Unfinished(Protocol):
    def at_exit(self) -> None: ...


_watched: weakref.WeakSet[Unfinished] = weakref.WeakSet()
_registered = False
_begun = False


def watch(work: Unfinished) -> None:
    """Have `work.at_exit` called at a normal exit, if `work` is still alive then."""
    global _registered, _begun
    _watched.add(work)
    if _registered:
        return
    _registered = True
    try:
        # This must run before thread pools are shut down, since cloud clients resolve names in one, and
        # also in a multiprocessing child, which skips atexit. Threading's own hooks run last in, first out.
        importlib.import_module("concurrent.futures.thread")
        getattr(threading, "_register_atexit", atexit.register)(_finish)
    except RuntimeError:
        _begun = True


def has_begun() -> bool:
    """Whether it is too late to leave anything to the exit."""
    return _begun


def _finish() -> None:
    global _begun
    _begun = True
    for work in list(_watched):
        work.at_exit()


# A forked child has none of the threads that it would wait for.
os.register_at_fork(after_in_child=_watched.clear)
