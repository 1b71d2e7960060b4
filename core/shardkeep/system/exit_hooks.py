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
        # Use threading's exit hooks, since a multiprocessing child skips atexit. They run last in, first out,
        # so importing the thread pool module first makes `_finish` run before pools are shut down. Cloud
        # clients need a pool to resolve host names.
        importlib.import_module("concurrent.futures.thread")
        getattr(threading, "_register_atexit", atexit.register)(_finish)
    except RuntimeError:
        _begun = True


def has_begun() -> bool:
    """Whether the interpreter is already exiting, so that it is too late to `watch` new work."""
    return _begun


def _finish() -> None:
    global _begun
    _begun = True
    for work in list(_watched):
        work.at_exit()


# A forked child has none of the parent's background threads, so it must not wait for their work.
os.register_at_fork(after_in_child=_watched.clear)
