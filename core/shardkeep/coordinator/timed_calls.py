"""Calls to the job's key-value store that can be given up on.

A store's client blocks for as long as TCP keeps trying, which is many minutes once a link is cut.
"""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

_AFTER_FREEZE = 1.0
_Request = tuple[Callable[[], Any], "Future[Any]"]


class TimedCaller:
    """Makes calls one at a time in a thread of its own."""

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._started = False
        self._overdue: Future[Any] | None = None

    def call(self, function: Callable[[], Any], patience: float) -> Any:
        """The function's result. Raises `TimeoutError` after `patience`, or at once while one is overdue."""
        with self._lock:
            if not self._started:
                threading.Thread(
                    target=_run, args=(self._requests,), name="shardkeep-board", daemon=True
                ).start()
                weakref.finalize(self, self._requests.put, None).atexit = False
                self._started = True
        if self._overdue is None or self._overdue.done():
            result: Future[Any] = Future()
            self._requests.put((function, result))
            # The second wait is for a process that was frozen during the first, along with the thread.
            for seconds in (patience, _AFTER_FREEZE):
                with suppress(TimeoutError):
                    return result.result(seconds)
            self._overdue = result
        raise TimeoutError(f"no answer for {patience:g} s")


def _run(requests: "queue.SimpleQueue[_Request | None]") -> None:
    while (function := requests.get()) is not None:
        call, result = function
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)
