"""The retry schedule for a store's requests: exponential backoff with jitter, up to a timeout."""

import logging
import random
import time

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 10.0
_WARN_AFTER = 5.0
_jitter = random.SystemRandom()
"""The global generator is avoided: its state belongs to the training run, and may be equal on all ranks."""


class Backoff:
    """Decides how long to pause between the attempts at one request, and when to give up.

    It never sleeps, so threads and coroutines can both use it. `what` names the request in the warning
    that `logger` gets after five seconds of failures.
    """

    attempts: int
    """The number of the current attempt, starting at 1."""
    failing_since: float | None
    """The `time.monotonic()` from which the timeout counts. None until an attempt has failed."""

    def __init__(self, timeout: float, what: str, *, logger: logging.Logger | None = None) -> None:
        self.attempts = 1
        self.failing_since = None
        self._timeout = timeout
        self._what = what
        self._logger = logger or logging.getLogger("shardkeep")
        self._started = time.monotonic()
        self._pause = _FIRST_PAUSE
        self._warned = False

    def reset(self) -> None:
        """Restart the timeout and the pauses. Call this after progress that no later attempt must repeat."""
        self._started = time.monotonic()
        self.failing_since = None
        self._pause = _FIRST_PAUSE

    def next_pause(self, timeout: float | None = None) -> float | None:
        """Record a failed attempt. Return the seconds to wait before the next, or None to give up.

        `timeout` replaces the constructor's for this one decision.
        """
        if self.failing_since is None:
            self.failing_since = self._started
        elapsed = time.monotonic() - self.failing_since
        limit = self._timeout if timeout is None else timeout
        # Giving up slightly early lets the store's error arrive before the operation's own timeout.
        left = 0.95 * limit - elapsed
        if left <= 0:
            return None
        if elapsed > _WARN_AFTER and not self._warned:
            self._warned = True
            self._logger.warning(
                "%s has been failing for %.0f s. Retrying for up to %.0f s.", self._what, elapsed, limit
            )
        # The jitter keeps thousands of throttled ranks from retrying at the same moment.
        pause = min(_jitter.uniform(self._pause / 2, self._pause), left)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self.attempts += 1
        return pause
