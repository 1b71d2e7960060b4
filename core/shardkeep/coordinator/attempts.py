"""Saves with `collective=False`: the id that their parts share, and a count of the ranks that have finished.

No rank of such a save waits for another, so no rank knows by itself that the save was never committed. Each
therefore adds its outcome to one counter in the key-value store. The last to finish raises if no rank
committed. The first to finish watches the counter from a thread, and logs an error if the rest never come.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import xxhash

from shardkeep.coordinator.group import Coordinator
from shardkeep.coordinator.kv import pauses
from shardkeep.errors import BackendError, CoordinationError
from shardkeep.reports import SaveReport

logger = logging.getLogger("shardkeep")

_COMMITTED, _FAILED = 1 << 21, 1 << 42
"""The counter has three fields of 21 bits: the ranks that have finished, have committed and have failed."""
_WAIT_AT_EXIT = 5.0


class Attempt:
    """One rank's side of one such save. Make it before anything can fail, so that every rank counts it."""

    def __init__(self, coordinator: Coordinator, uri: object, timeout: float) -> None:
        self._coordinator = coordinator
        self._timeout = timeout
        # Counted by the URI's last part, so that a save that one rank leaves out affects no other URI.
        text = os.fspath(uri) if isinstance(uri, os.PathLike) else str(uri)
        self._number = coordinator.next_part(os.path.basename(os.path.normpath(text)))
        self._label = ""
        self._key = ""

    def identify(self, label: str, save_id: str | None) -> str:
        """The id of the save to `label`. `save_id` is the option of that name."""
        if not save_id:
            launch = self._coordinator.launch.join(f"save {label}", self._timeout, collective=False)
            save_id = f"{launch}-{self._number}-{label}"
        self._label = label
        self._key = f"parts/{xxhash.xxh3_128_hexdigest(ascii((label, save_id)).encode())}"
        return save_id

    def fail(self) -> None:
        """This rank could not write its part, and raises the reason itself."""
        with suppress(CoordinationError):
            self._count(_FAILED)

    def finish(self, committed: bool) -> None:
        """This rank has written its part. Raises `BackendError` if all have, and none has committed."""
        try:
            total = self._count(_COMMITTED if committed else 0)
        except CoordinationError as error:
            if not committed:
                logger.warning("Cannot tell whether the other ranks complete %s: %s", self._label, error)
            return
        if total == 1:
            threading.Thread(target=self._watch, name="shardkeep-parts").start()
        elif total == self._coordinator.size:
            raise BackendError(
                f"Every rank has written its part of {self._label}, but no rank could see them all, so "
                "nothing was committed. Every rank must reach the same storage there, with no cache of "
                "absent files. Or leave collective=False out."
            )
        elif total % _COMMITTED == self._coordinator.size and not total % _FAILED // _COMMITTED:
            logger.warning("%s may not be committed: the save failed on another rank.", self._label)

    def _count(self, outcome: int) -> int:
        kv = self._coordinator.kv
        total = kv.add(self._key, 1 + outcome)
        if total % _COMMITTED == self._coordinator.size:
            kv.delete([self._key])
        return total

    def _watch(self) -> None:
        """Not a daemon thread, so that a normal exit gives the other ranks a few seconds to finish."""
        start = time.monotonic()
        deadline = start + self._timeout
        with suppress(CoordinationError):
            for _ in pauses(1, longest=0.2):
                if not self._coordinator.kv.has(self._key):
                    return
                if not threading.main_thread().is_alive():
                    deadline = min(deadline, time.monotonic() + _WAIT_AT_EXIT)
                if time.monotonic() > deadline:
                    logger.error(
                        "%s is not committed: %.0f s after rank %d wrote its part, other ranks still have "
                        "not. With collective=False, every one of the group's %d ranks must call save.",
                        *(self._label, time.monotonic() - start),
                        *(self._coordinator.rank, self._coordinator.size),
                    )
                    return


def attempt_of(coordinator: Coordinator, collective: bool, uri: object, timeout: float) -> Attempt | None:
    """Return an `Attempt` if several ranks save with `collective=False`, and otherwise None."""
    return Attempt(coordinator, uri, timeout) if not collective and coordinator.size > 1 else None


def counted(attempt: Attempt | None, write: Callable[[], SaveReport]) -> SaveReport:
    """Call `write`, and add its outcome to the counter of `attempt`, if there is one."""
    if attempt is None:
        return write()
    try:
        report = write()
    except Exception:
        attempt.fail()
        raise
    attempt.finish(report.committed)
    return report
