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
from shardkeep.errors import BackendError, CheckpointError, CoordinationError
from shardkeep.registry.target import resolve
from shardkeep.registry.uri import BARE_PATH_SCHEME, UriLike
from shardkeep.reports import SaveReport

logger = logging.getLogger("shardkeep")

_COMMITTED, _FAILED = 1 << 21, 1 << 42
"""The counter has three fields of 21 bits: the ranks that have finished, have committed and have failed."""
_WAIT_AT_EXIT = 5.0


class Attempt:
    """One rank's side of a save with `collective=False`.

    Create it first, so that a failed call counts too.
    """

    def __init__(self, coordinator: Coordinator, uri: UriLike, timeout: float) -> None:
        self._coordinator = coordinator
        self._timeout = timeout
        # Saves are counted for each location, so that one which a rank leaves out affects no other.
        self._number = coordinator.next_part(_location_of(uri))
        self._label = ""
        self._key = ""

    def identify(self, label: str, save_id: str | None) -> str:
        """Return the id that all parts of the save to `label` share. `save_id` overrides the default."""
        if not save_id:
            launch = self._coordinator.launch.join(f"save {label}", self._timeout, collective=False)
            save_id = f"{launch}-{self._number}-{label}"
        self._label = label
        self._key = f"parts/{xxhash.xxh3_128_hexdigest(ascii((label, save_id)).encode())}"
        return save_id

    def fail(self) -> None:
        """Count this rank as failed. The caller raises the error."""
        with suppress(CoordinationError):
            self._count(_FAILED)

    def finish(self, committed: bool) -> None:
        """Count this rank's part as written. Raise `BackendError` if all parts are, and no rank committed."""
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
        """Log an error if the other ranks never finish.

        At exit, this non-daemon thread waits a few seconds.
        """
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


def _location_of(uri: UriLike) -> str:
    """Return one text for all spellings of a URI, without opening its store. A bad URI fails later."""
    with suppress(CheckpointError, OSError):
        target = resolve(uri, None)
        if target.scheme == BARE_PATH_SCHEME:
            return os.path.realpath(os.path.expanduser(target.location))
        return os.path.normpath(target.location)
    return ""


def attempt_of(coordinator: Coordinator, collective: bool, uri: UriLike, timeout: float) -> Attempt | None:
    """Return an `Attempt` if several ranks save with `collective=False`, and otherwise None."""
    return Attempt(coordinator, uri, timeout) if not collective and coordinator.size > 1 else None


def counted(attempt: Attempt | None, write: Callable[[], SaveReport]) -> SaveReport:
    """Call `write`, and add its outcome to the counter of `attempt`, if there is one."""
    if attempt is None:
        return write()
    try:
        report = write()
    except BaseException:
        attempt.fail()
        raise
    attempt.finish(report.committed)
    return report
