"""Adds a timeout to calls to the job's key-value store.

The store's client blocks for as long as TCP retransmits, which is many minutes after a network failure.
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
    """Runs functions one at a time in a background thread, so that the calling thread can stop waiting."""

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._started = False
        self._overdue: Future[Any] | None = None

    def call(self, function: Callable[[], Any], timeout: float) -> Any:
        """Return `function()`, or raise `TimeoutError` if it takes over `timeout` seconds.

        While a function that timed out is still running, further calls raise at once.
        """
        with self._lock:
            if not self._started:
                threading.Thread(
                    target=_run, args=(self._requests,), name="shardkeep-kv", daemon=True
                ).start()
                weakref.finalize(self, self._requests.put, None).atexit = False
                self._started = True
        if self._overdue is None or self._overdue.done():
            result: Future[Any] = Future()
            self._requests.put((function, result))
            # If the whole process was suspended during the first wait, the second lets the thread catch up.
            for seconds in (timeout, _AFTER_FREEZE):
                with suppress(TimeoutError):
                    return result.result(seconds)
            self._overdue = result
        raise TimeoutError(f"no answer for {timeout:g} s")


def _run(requests: "queue.SimpleQueue[_Request | None]") -> None:
    while (request := requests.get()) is not None:
        _answer(*request)
        # The request holds the store's client. If this daemon thread were the last to release that, the C++
        # destructor could run while the interpreter exits, which aborts the process.
        del request


def _answer(function: Callable[[], Any], result: "Future[Any]") -> None:
    try:
        result.set_result(function())
    except Exception as error:
        result.set_exception(error)
