"""Retrying object store requests: which failures are retried, for how long, and what counts as a stall."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from shardkeep.backend import Backoff
from shardkeep_backends.stores.object_store.failures import Cause, RequestFailure

T = TypeVar("T")

log = logging.getLogger("shardkeep.object_store")

FIRST_CONTACT_SECONDS = 15.0
"""The shorter retry limit for an endpoint or credentials that have never worked in this process.

The cause is then more likely a wrong setting than an outage.
"""
_FIRST_STALL = 30.0
_CHECKSUM_ATTEMPTS = 3


class RetryState(Backoff):
    """The backoff for one request, plus which failures to retry and a timer that detects a stall."""

    def __init__(self, timeout: float, what: str, on_activity: Callable[[], None] = lambda: None) -> None:
        super().__init__(timeout, what, logger=log)
        self.timeout = timeout
        self._on_activity = on_activity
        self._active = time.monotonic()
        self._stall = min(_FIRST_STALL, timeout / 3)
        self._refused_checksums = 0

    def record_activity(self) -> None:
        """Restart the stall timer, because bytes were sent or received."""
        self._active = time.monotonic()
        self._on_activity()

    def record_progress(self) -> None:
        """Restart the stall timer and the timeout, because no later attempt must repeat the work so far."""
        self.record_activity()
        self.reset()

    def pause_after(self, failure: RequestFailure, *, answered_before: bool) -> float:
        """Return the seconds to wait before the next attempt. Raise `failure` if there should be none."""
        if failure.cause is Cause.CHECKSUM:
            self._refused_checksums += 1
            if self._refused_checksums == _CHECKSUM_ATTEMPTS:
                raise failure
        elif failure.cause not in (Cause.TRANSIENT, Cause.UNREACHABLE, Cause.NO_CREDENTIALS):
            raise failure
        if self.failing_since is None:
            self.failing_since = self._active
        never_reached = failure.cause in (Cause.UNREACHABLE, Cause.NO_CREDENTIALS) and not answered_before
        pause = self.next_pause(min(self.timeout, FIRST_CONTACT_SECONDS) if never_reached else None)
        if pause is None:
            failure.effort = (
                f" in {self.attempts} attempts over {time.monotonic() - self.failing_since:.1f} s"
            )
            raise failure
        self._on_activity()
        return pause

    async def watch(self, attempt: Awaitable[T]) -> T:
        """Await one attempt, and cancel it if no bytes are sent or received for too long."""
        loop = asyncio.get_running_loop()
        self._active = time.monotonic()
        allowed = self._stall
        if self.failing_since is not None:
            left = self.failing_since + self.timeout - self._active
            allowed = min(allowed, max(left, self.timeout / 20))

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
            # The next attempt gets twice as long, since the service may just be slow, as when it joins the
            # parts of a huge object.
            self._stall *= 2
            raise RequestFailure(Cause.TRANSIENT, f"no answer for {allowed:.1f} s") from None
        finally:
            timer.cancel()
