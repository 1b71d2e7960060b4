"""When to repeat a request, and when to give up."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from shardkeep_backends.stores.object_store.failures import Cause, RequestFailure

T = TypeVar("T")

log = logging.getLogger("shardkeep.object_store")

FIRST_CONTACT_SECONDS = 15.0
"""An endpoint that has never answered is more likely misspelt than down, so it is not waited for as long."""
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 10.0
_FIRST_STALL = 30.0
_WARN_AFTER = 5.0
_jitter = random.SystemRandom()
"""Not the global generator: its state is the training run's, and is seeded alike on every rank."""


class RetryState:
    """The attempts at one request. It ends when they have got no further for `timeout` seconds."""

    def __init__(self, timeout: float, what: str, pulse: Callable[[], None] = lambda: None) -> None:
        self.attempts = 1
        self._timeout = timeout
        self._what = what
        self._pulse = pulse
        self._active = time.monotonic()
        self._stuck_since: float | None = None
        self._pause = _FIRST_PAUSE
        self._stall = min(_FIRST_STALL, timeout / 3)
        self._warned = False

    def moved(self) -> None:
        """Bytes were sent or received, so this attempt has not stalled."""
        self._active = time.monotonic()
        self._pulse()

    def advanced(self) -> None:
        """Work was done that no later attempt has to repeat."""
        self.moved()
        self._stuck_since = None
        self._pause = _FIRST_PAUSE

    def pause_after(self, failure: RequestFailure, *, answered_before: bool) -> float:
        """Seconds to wait before the next attempt. Raises `failure` if there should be none."""
        if failure.cause not in (Cause.TRANSIENT, Cause.UNREACHABLE):
            raise failure
        if self._stuck_since is None:
            self._stuck_since = self._active
        stuck = time.monotonic() - self._stuck_since
        limit = self._timeout
        if failure.cause is Cause.UNREACHABLE and not answered_before:
            limit = min(limit, FIRST_CONTACT_SECONDS)
        if stuck >= 0.95 * limit:
            failure.effort = f" in {self.attempts} attempts over {stuck:.1f} s"
            raise failure
        if stuck > _WARN_AFTER and not self._warned:
            self._warned = True
            log.warning(
                "%s has been failing for %.0f s. Retrying for up to %.0f s.", self._what, stuck, limit
            )
        # The jitter keeps thousands of throttled ranks from coming back at the same moment.
        pause = min(_jitter.uniform(self._pause / 2, self._pause), 0.95 * limit - stuck)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self.attempts += 1
        self._pulse()
        return pause

    async def watch(self, attempt: Awaitable[T]) -> T:
        """Await one attempt, and cancel it if nothing moves for too long."""
        loop = asyncio.get_running_loop()
        self._active = time.monotonic()
        allowed = self._stall
        if self._stuck_since is not None:
            left = self._stuck_since + self._timeout - self._active
            allowed = min(allowed, max(left, self._timeout / 20))

        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            idle = time.monotonic() - self._active
            if idle >= allowed:
                limit.reschedule(loop.time())
            else:
                timer = loop.call_later(allowed - idle, check)

        timer = loop.call_later(allowed, check)
        try:
            async with asyncio.timeout(None) as limit:
                return await attempt
        except TimeoutError:
            if not limit.expired():
                raise
            # The store may be slow and not stuck, as when it joins the parts of a huge object.
            self._stall *= 2
            raise RequestFailure(Cause.TRANSIENT, f"no answer for {allowed:.1f} s") from None
        finally:
            timer.cancel()
