"""One save that has left the caller: its future, and its turn."""

from __future__ import annotations

import copy
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING

from shardkeep.coordinator.failure import public_kind
from shardkeep.coordinator.operation import POLL, Operation
from shardkeep.errors import CheckpointError
from shardkeep.reports import SaveReport

if TYPE_CHECKING:
    from shardkeep.operations.save import Planned


class Watcher:
    """Hears how one save goes. Only `before_write` may raise."""

    def staged(self, size: int, seconds: float) -> None:
        """In the caller's thread, once the snapshot is taken."""

    def before_write(self, planned: Planned, operation: Operation) -> Planned:
        """In the background, in the save's turn: the plan to write. An error fails the save on every rank."""
        return planned

    def committed(self, report: SaveReport) -> None:
        """In the background, before the future is done."""

    def failed(self, error: BaseException) -> None:
        """In the background, before the future is done."""

    def follow_up(self) -> None:
        """After a commit. The snapshot is free by now, but the lane's next save waits for this."""


class PendingSave(Future[SaveReport]):
    """A future that knows whether anybody has asked for its outcome."""

    def __init__(self, name: str, before: PendingSave | None, watcher: Watcher | None) -> None:
        super().__init__()
        self.name = name
        self.collected = False
        self.error: BaseException | None = None
        self._before = before
        self._watcher = watcher or Watcher()
        self._followed_up = threading.Event()
        if watcher is None:
            # The next save need not wait for the user's callbacks, which may well wait for it.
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
        """`operation` is the one that `work` carries out, unless another process does."""
        self._operation = operation
        # A daemon, so that Ctrl-C can still end an exit that is waiting for it.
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
        """Whether its thread still has something to do, be it only a callback."""
        return self._thread is not None and self._thread.is_alive()

    def join(self) -> None:
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self, work: Callable[[], SaveReport]) -> None:
        try:
            report = work()
        except BaseException as raised:
            self._operation = None
            # Even a save that fails early ends in its turn, since the next one waits for this one alone.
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
    """A copy of `error` without its frames, through which whoever keeps it would keep the snapshot."""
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
    """Count a wait as progress, here and for the other ranks. What is waited for has a timeout of its own."""
    operation.tick()
    operation.check()
