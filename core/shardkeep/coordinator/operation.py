"""`Operation`: tracks one save or load on one rank, and ends it on an error, a stall or an interrupt."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from types import TracebackType
from typing import Self, TypeVar

from shardkeep.coordinator.failure import explain, public_kind
from shardkeep.coordinator.peers import Handler, Peers
from shardkeep.errors import BackendError, CheckpointError
from shardkeep.interfaces.layer import Answer, Calls
from shardkeep.system.interrupts import is_interrupted

T = TypeVar("T")

POLL = 0.1
"""Seconds between checks of whether the operation has failed or stalled."""
_WIND_DOWN = 5.0
"""Seconds that `watch` waits for its thread to stop after a failure."""
_CLEAN_UP_TIMEOUT = 30.0


class IoThread(threading.Thread):
    """A thread that may block on storage or on another rank, while `Operation.watch` enforces the timeout.

    It is a daemon, so that a request that never returns cannot keep the process from exiting.
    """

    def __init__(self, work: Callable[[], object]) -> None:
        super().__init__(target=work, name="shardkeep-io", daemon=True)


class Operation:
    """A save, load or other operation in a single process. `GroupOperation` extends it to several ranks.

    An exception in the `with` block fails the operation. The block then raises the operation's first error,
    as a `CheckpointError`. An exception such as `KeyboardInterrupt` passes through unchanged.
    """

    def __init__(self, action: str, timeout: float, rank: int = 0, size: int = 1) -> None:
        self.action = action
        """What the operation does, such as "save file:///run". It must be equal on all ranks."""
        self.timeout = timeout
        self.rank = rank
        self.size = size
        self.joins_next: Callable[[Sequence[int]], bool] | None = None
        """Whether this rank may join the others' next call, given the ranks that their last call missed."""
        self.advice = (
            "Every rank of the group must make this call; look for a rank that has died or is elsewhere. "
            "If one has left out an earlier call, a save to another URI brings the ranks back in step."
        )
        """Ends the error for absent ranks."""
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
        """Run `steps`, which may use torch collectives, and then `agree` on `message()`.

        The ranks hold a round before each step to confirm that none has failed, because a rank that
        entered a collective alone would hang.
        """

        def gate(messages: list[bytes]) -> bytes:
            return b"+" + decide([*map(cache(lambda m: m[1:]), messages)]) if all(messages) else b""

        while not (reply := self.agree(b"" if steps else b"+" + message(), gate)):
            if steps:
                steps.popleft()()
        return reply[1:]

    def barrier(self, steps: deque[Callable[[], None]] | None = None) -> None:
        """Collective: return once every rank has reached this call and run its `steps` without an error."""
        self.agree_after(steps or deque(), bytes, lambda _: b"")

    def is_connected(self, ranks: Sequence[int]) -> bool:
        """Whether `ranks`, in ascending order, have connections to each other already."""
        return False

    def try_to_connect(self, subgroups: Iterable[Sequence[int]]) -> str | None:
        """Collective: connect each of this rank's subgroups. If any rank cannot, return the reason on all.

        Call it straight after a round, since it waits only briefly. The operation goes on in either case.
        """
        return None

    def connected(self, ranks: Iterable[int], answer: Answer) -> AbstractContextManager[Calls]:
        """Like `serve`, for calls that exchange any messages."""
        raise CheckpointError(f"Cannot {self.action}: there is no other rank to call.")

    def serve(self, ranks: Iterable[int], handler: Handler) -> AbstractContextManager[Peers]:
        """Collective over `ranks`: connect them all, and answer their requests with `handler` in the block.

        Leaving the block waits until all of `ranks` have left it.
        """
        raise CheckpointError(f"Cannot {self.action}: this needs collectives among several ranks.")

    def listen(self, answer: Answer) -> AbstractContextManager[Calls]:
        """Raise, since there is no other rank. `GroupOperation` overrides this for `RankGroup.listen`."""
        raise CheckpointError(f"Cannot {self.action}: there is no other rank to call.")

    def tick(self) -> None:
        """Record progress, which restarts the timeout. Raise after a failure, which stops I/O threads."""
        self._progress_at = time.monotonic()
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if self._error is not None:
            raise self._error

    def check(self) -> None:
        """Raise if the operation has failed or is interrupted, or nothing has moved for `timeout` seconds."""
        self.raise_if_failed()
        self._raise_if_interrupted()
        if time.monotonic() - self._progress_at > self.timeout:
            raise self._stalled()

    def watch(self, work: Callable[[], T]) -> T:
        """Run blocking work in a thread, so that a hung store or a failure elsewhere still ends the wait."""
        if isinstance(threading.current_thread(), IoThread):
            return work()
        results: list[T] = []
        # Wait on an event, because Python marks a running thread as ended if a signal interrupts `join`.
        ended = threading.Event()

        def run() -> None:
            try:
                results.append(work())
            except BaseException as error:
                self.fail(error)
            finally:
                ended.set()

        self.tick()
        self._raise_if_interrupted()
        thread = IoThread(run)
        try:
            thread.start()
            while not ended.wait(POLL):
                self.check()
        except BaseException as error:
            self.fail(error)
            # Let the thread stop, so that it no longer touches the caller's tensors when the error is raised.
            stalled = time.monotonic() - self._progress_at > self.timeout
            if thread.ident and ended.wait(POLL if stalled else min(_WIND_DOWN, self.timeout)):
                thread.join()
            raise
        thread.join()
        if not results:
            self.check()
        return results[0]

    def fail(self, error: BaseException) -> BaseException:
        """Mark the operation as failed, and return its first error, which is the one to raise."""
        if self._error is None:
            self._error = error
            if isinstance(error, Exception) and not isinstance(error, CheckpointError):
                self._error = public_kind(error)(explain(error, self.action))
                self._error.__cause__ = error
        return self._error

    def aside(self) -> "Operation":
        """Return a separate operation for clean-up. A failure of either does not fail the other."""
        return _CleanUp(self)

    def seal(self) -> None:
        """Mark the commit as begun, so that `abandon` returns False. Rank 0 calls this before committing.

        Raises if the operation has failed, or if another rank has abandoned the commit.
        """
        self.tick()
        self._sealed = True

    def unseal(self) -> None:
        """Undo `seal`. Rank 0 calls this when it is certain that the commit did not happen."""
        self._sealed = False

    def abandon(self) -> bool:
        """Try to cancel the commit. Return whether it is certain that nothing was or will be committed."""
        return not self._sealed

    def give_up(self) -> None:
        """Fail the operation as interrupted, unless its commit has begun. Any thread may call this."""
        if self.abandon():
            self.fail(CheckpointError(f"Could not {self.action}: it was interrupted."))

    def close(self) -> None:
        """End the operation on this rank."""

    def _raise_if_interrupted(self) -> None:
        # An interrupt is ignored once the commit has begun, since finishing is the quickest clean exit.
        if is_interrupted() and self.abandon():
            raise KeyboardInterrupt

    def _stalled(self) -> CheckpointError:
        return BackendError(
            f"Could not {self.action}: the storage made no progress for {self.timeout:g} s. "
            "Check that it is reachable, or raise timeout."
        )


class _CleanUp(Operation):
    """A clean-up with a shorter timeout than `parent`, so that it times out first.

    It reports progress to `parent` while it runs, so that the other ranks do not time out waiting.
    """

    def __init__(self, parent: Operation) -> None:
        super().__init__(parent.action, min(parent.timeout / 2, _CLEAN_UP_TIMEOUT))
        self._parent = parent

    def check(self) -> None:
        if self._parent._error is None:
            with suppress(CheckpointError):
                self._parent.tick()
                self._parent.check()
        super().check()

    def _raise_if_interrupted(self) -> None:
        """Ignore the interrupt: after a first Ctrl-C, the clean-up still runs to its end."""
