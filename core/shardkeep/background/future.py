"""The future of one background save, with the thread that runs it after the save before it has ended."""

from __future__ import annotations

import copy
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import wait
from typing import TYPE_CHECKING

from shardkeep.coordinator.failure import public_kind
from shardkeep.coordinator.operation import POLL, Operation
from shardkeep.errors import CheckpointError
from shardkeep.reports import SaveFuture, SaveReport

if TYPE_CHECKING:
    from shardkeep.engine.overlap import Overlap
    from shardkeep.operations.save import PlannedSave


class Watcher:
    """Callbacks for the stages of one background save. Only `before_write` may raise."""

    def staged(self, size: int, seconds: float) -> None:
        """Called in the caller's thread, just before the call returns."""

    def before_write(self, planned: PlannedSave, operation: Operation) -> PlannedSave:
        """Return the plan to write. Called in the background, after the previous save in the queue has ended.

        An error raised here fails the save on every rank.
        """
        return planned

    def committed(self, report: SaveReport) -> None:
        """Called in the background after the commit, before the future is done."""

    def failed(self, error: BaseException) -> None:
        """Called in the background after a failure, before the future is done."""

    def follow_up(self) -> None:
        """Called after a committed save's future is done. The next save in the queue waits for this call."""


class PendingSave(SaveFuture):
    """The future of a background save. `collected` says whether the program has been given its outcome."""

    def __init__(
        self, name: str, before: PendingSave | None, watcher: Watcher | None, overlap: Overlap
    ) -> None:
        super().__init__()
        self.overlap = overlap
        self.staged = overlap.staged
        self.name = name
        self.collected = False
        self.error: BaseException | None = None
        self._before = before
        self._watcher = watcher or Watcher()
        self._followed_up = threading.Event()
        if watcher is None:
            # With no watcher, the next save waits only for this future and not for the user's callbacks on
            # it. Such a callback may itself wait for the next save.
            self._followed_up.set()
        self._thread: threading.Thread | None = None
        self._operation: Operation | None = None
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> SaveReport:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.collected = True
        return error

    def start(self, work: Callable[[], SaveReport], operation: Operation | None) -> None:
        """Run `work` in a new thread.

        `operation` is for `give_up`, and is None if a worker process writes.
        """
        self._operation = operation
        # The thread is a daemon, so that Ctrl-C can end the program while it waits for the save at exit.
        self._thread = threading.Thread(target=self._run, args=(work,), name="shardkeep-save", daemon=True)
        self._thread.start()

    def give_up(self) -> None:
        """Fail the save, unless it is committing."""
        if operation := self._operation:
            operation.give_up()

    def await_turn(self, operation: Operation | None = None) -> None:
        """Wait for the save before this one."""
        while self._before and not self._before.settle(POLL):
            if operation:
                keep_alive(operation)
        self._before = None

    def settle(self, timeout: float | None = None) -> bool:
        """Wait until the save and its follow-up are over, and return whether they are."""
        return not wait([self], timeout).not_done and self._followed_up.wait(timeout)

    def running_on(self) -> bool:
        """Return whether the save's thread is still alive, even if only to run a callback."""
        return self._thread is not None and self._thread.is_alive()

    def join(self) -> None:
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self, work: Callable[[], SaveReport]) -> None:
        try:
            report = work()
        except BaseException as raised:
            self._operation = None
            # A save that fails early still waits for the previous save. The next save waits only for this
            # one, and must not overtake that earlier one.
            self.await_turn()
            self.error = error = _detached(raised)
            self._watcher.failed(error)
            self.set_exception(error)
        else:
            self._operation = None
            self._watcher.committed(report)
            self.set_result(report)
            self._watcher.follow_up()
        finally:
            self._followed_up.set()


def _detached(error: BaseException, depth: int = 8) -> BaseException:
    """Return a copy of `error` without its traceback, whose frames would keep the snapshot in memory."""
    try:
        twin = copy.copy(error)
    except Exception:
        twin = public_kind(error)(f"{type(error).__name__}: {error}")
    if not isinstance(error, CheckpointError):
        place = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        twin.__notes__ = [*getattr(error, "__notes__", ()), f"Raised in the background at:\n{place}"]
    if error.__cause__ is not None and depth:
        twin.__cause__ = _detached(error.__cause__, depth - 1)
    return twin


def keep_alive(operation: Operation) -> None:
    """Report progress to all ranks during a wait that has its own timeout. Raise if the operation failed."""
    operation.tick()
    operation.check()
