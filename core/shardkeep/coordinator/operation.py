"""One save or load, seen from one rank: agreement, progress, and failure."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from types import TracebackType
from typing import Self, TypeVar

from shardkeep.coordinator.failure import explain, public_kind
from shardkeep.coordinator.peers import Handler, Peers
from shardkeep.errors import BackendError, CheckpointError
from shardkeep.interfaces.layer import Answer, Calls
from shardkeep.system.interrupts import is_interrupted

T = TypeVar("T")

POLL = 0.1
"""Seconds between two looks at whether the operation has failed or stalled."""
_WIND_DOWN = 5.0
_CLEAN_UP_TIMEOUT = 30.0


class IoThread(threading.Thread):
    """A thread that may block on a store or a peer, because another thread watches the operation.

    It is a daemon, so that a store that hangs for good cannot keep the process from exiting.
    """

    def __init__(self, work: Callable[[], object]) -> None:
        super().__init__(target=work, name="shardkeep-io", daemon=True)


class Operation:
    """An operation of this process alone. `GroupOperation` adds the other ranks.

    Leaving the `with` block through an exception fails the operation, and raises a `CheckpointError`.
    """

    def __init__(self, action: str, timeout: float, rank: int = 0, size: int = 1) -> None:
        self.action = action
        """Such as "save file:///run". Ranks that agree on anything must have the same."""
        self.timeout = timeout
        self.rank = rank
        self.size = size
        self._error: BaseException | None = None
        self._sealed = False
        self._progress_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
            return
        first = self.fail(error)
        self.close()
        if first is not error and isinstance(error, Exception):
            raise first from first.__cause__

    def agree(self, message: bytes, decide: Callable[[list[bytes]], bytes]) -> bytes:
        """Collective: rank 0 passes every rank's message to `decide`, and all get the result."""
        return decide([message])

    def agree_after(
        self,
        steps: deque[Callable[[], None]],
        message: Callable[[], bytes],
        decide: Callable[[list[bytes]], bytes],
    ) -> bytes:
        """`agree`, once every rank has run its steps, which may use collectives of their own.

        A rank that entered such a step alone would hang, so all confirm before each that none has failed.
        """

        def gate(messages: list[bytes]) -> bytes:
            return b"+" + decide([m[1:] for m in messages]) if all(messages) else b""

        while not (reply := self.agree(b"" if steps else b"+" + message(), gate)):
            if steps:
                steps.popleft()()
        return reply[1:]

    def barrier(self, steps: deque[Callable[[], None]] | None = None) -> None:
        """Collective: returns once every rank has come this far, and run its steps, without an error."""
        self.agree_after(steps or deque(), bytes, lambda _: b"")

    def serve(self, ranks: Iterable[int], handler: Handler) -> AbstractContextManager[Peers]:
        raise CheckpointError(f"Cannot {self.action}: this needs collectives among several ranks.")

    def listen(self, answer: Answer) -> AbstractContextManager[Calls]:
        raise CheckpointError(f"Cannot {self.action}: there is no other rank to call.")

    def tick(self) -> None:
        """Note progress. Raises once the operation has failed, which is how I/O threads stop."""
        self._progress_at = time.monotonic()
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if self._error is not None:
            raise self._error

    def check(self) -> None:
        """Raise if the operation has failed or is interrupted, or nothing has moved for `timeout` seconds."""
        self.raise_if_failed()
        self._heed_interrupt()
        if time.monotonic() - self._progress_at > self.timeout:
            raise self._stalled()

    def watch(self, work: Callable[[], T]) -> T:
        """Run blocking work in a thread, so that a hung store or a failure elsewhere still ends the wait."""
        if isinstance(threading.current_thread(), IoThread):
            return work()
        results: list[T] = []
        # Not `join`: when a signal interrupts that, Python takes the thread for ended.
        ended = threading.Event()

        def run() -> None:
            try:
                results.append(work())
            except BaseException as error:
                self.fail(error)
            finally:
                ended.set()

        self.tick()
        self._heed_interrupt()
        thread = IoThread(run)
        try:
            thread.start()
            while not ended.wait(POLL):
                self.check()
        except BaseException as error:
            self.fail(error)
            # The caller's tensors should be left alone by the time that it sees the error.
            stalled = time.monotonic() - self._progress_at > self.timeout
            if thread.ident and ended.wait(POLL if stalled else min(_WIND_DOWN, self.timeout)):
                thread.join()
            raise
        thread.join()
        if not results:
            self.check()
        return results[0]

    def fail(self, error: BaseException) -> BaseException:
        """Fail the operation, and return the error to raise: the first one, if this is not it."""
        if self._error is None:
            self._error = error
            if isinstance(error, Exception) and not isinstance(error, CheckpointError):
                self._error = public_kind(error)(explain(error, self.action))
                self._error.__cause__ = error
        return self._error

    def aside(self) -> "Operation":
        """An operation for clean-up, which can fail without failing this one, and the other way round."""
        return _Aside(self)

    def seal(self) -> None:
        """On rank 0, just before the commit. From here on `abandon` is False. Raises if it is too late."""
        self.tick()
        self._sealed = True

    def unseal(self) -> None:
        """On rank 0, when it is certain that the commit did not happen."""
        self._sealed = False

    def abandon(self) -> bool:
        """Give the commit up. Returns whether it is certain that nothing was committed, or will be."""
        return not self._sealed

    def give_up(self) -> None:
        """From any thread: fail the operation, unless its commit has begun."""
        if self.abandon():
            self.fail(CheckpointError(f"Could not {self.action}: it was interrupted."))

    def close(self) -> None:
        """End the operation on this rank."""

    def _heed_interrupt(self) -> None:
        # Once the commit has begun, the quickest clean end is to finish.
        if is_interrupted() and self.abandon():
            raise KeyboardInterrupt

    def _stalled(self) -> CheckpointError:
        return BackendError(
            f"Could not {self.action}: the storage made no progress for {self.timeout:g} s. "
            "Check that it is reachable, or raise timeout."
        )


class _Aside(Operation):
    def __init__(self, parent: Operation) -> None:
        # It gives up first, and keeps the ranks that wait for it from giving up meanwhile.
        super().__init__(parent.action, min(parent.timeout / 2, _CLEAN_UP_TIMEOUT))
        self._parent = parent

    def check(self) -> None:
        if self._parent._error is None:
            with suppress(CheckpointError):
                self._parent.tick()
                self._parent.check()
        super().check()

    def _heed_interrupt(self) -> None:
        """The clean-up is what a first Ctrl-C waits for."""
