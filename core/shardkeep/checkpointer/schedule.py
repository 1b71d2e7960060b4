"""When to save and when to stop, decided alike on every rank without any rank waiting for another.

Clocks and signals differ between ranks. So the first rank to reach each call writes the verdict for that
call on the kv, and the others read it: one request to the key-value store for each rank and call. A
rank that must stop takes the earliest call that is still open.

A verdict names its step, so that a rank which has left out or repeated a call gets back in step.
"""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from enum import Enum
from types import FrameType
from typing import Any

import msgspec

from shardkeep.coordinator.kv import KeyValueStore
from shardkeep.errors import CheckpointError

logger = logging.getLogger("shardkeep")


class Verdict(Enum):
    GO_ON = "go"
    SAVE = "save"
    STOP = "stop"


_decode = msgspec.msgpack.Decoder(tuple[Verdict, int | None]).decode


class Sigterm:
    """Notes SIGTERM in place of dying from it, until `close`."""

    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise CheckpointError("With save_on_sigterm, make the Checkpointer in the main thread.")
        self.received = False
        self._open = True
        self._pid = os.getpid()
        self._before: Any = signal.signal(signal.SIGTERM, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        before = self._before
        listening = self._open and os.getpid() == self._pid
        self.received |= listening
        if isinstance(before, Sigterm):
            # Another Checkpointer's, which must hear of it too.
            if not listening or before.is_heard():
                before(number, frame)
        elif not listening and callable(before):
            before(number, frame)
        elif not listening and before != signal.SIG_IGN:
            # A forked worker has inherited this handler, and must still die when it is told to.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def is_heard(self) -> bool:
        return self._open or (isinstance(self._before, Sigterm) and self._before.is_heard())

    def close(self) -> None:
        self._open = False
        # Otherwise this handler stays, and passes the signal on.
        installed: object = signal.getsignal(signal.SIGTERM)
        if threading.current_thread() is threading.main_thread() and installed is self:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if self._before is None else self._before)


class Schedule:
    """The part of a `Checkpointer`'s policy that depends on time and signals."""

    def __init__(self, every_seconds: float | None, sigterm: Sigterm | None) -> None:
        self._every_seconds = every_seconds
        self._sigterm = sigterm
        self._saved_at = time.monotonic()
        self._kv: KeyValueStore | None = None
        self._name = ""
        self._calls = 0
        self._swept = 0
        self._announced = False
        self._stopped = False
        self._sweeping = threading.Lock()

    def join(self, kv: KeyValueStore, name: str) -> None:
        """Decide with a group from now on. `name` is the same on all of its ranks, and new."""
        if self._kv is None and (self._every_seconds is not None or self._sigterm is not None):
            self._kv, self._name = kv, name

    def restart_clock(self) -> None:
        self._saved_at = time.monotonic()

    def decide(self, step: int) -> Verdict:
        """Every rank calls this at each step, and gets the same verdicts."""
        late = self._every_seconds is not None and time.monotonic() - self._saved_at >= self._every_seconds
        verdict = Verdict.SAVE if late else Verdict.GO_ON
        if self._sigterm and self._sigterm.received and not self._announced and not self._stopped:
            self._announced = True
            logger.warning("Received SIGTERM. All ranks will save the next step that they can agree on.")
            ahead = self._calls
            while self._claim(ahead, Verdict.STOP, None)[0] is not Verdict.STOP:
                ahead += 1
            if ahead == self._calls:
                verdict = Verdict.STOP
        while True:
            agreed, decided_at = self._claim(self._calls, verdict, step)
            if decided_at is not None and decided_at > step:
                # Only this rank repeats its step. The verdict is for its next call.
                return Verdict.GO_ON
            self._calls += 1
            if decided_at in (None, step):
                self._stopped |= agreed is Verdict.STOP
                return agreed

    def sweeper(self) -> Callable[[], None]:
        """A function that deletes the verdicts so far, for when every rank is known to have read them."""
        calls = self._calls

        def sweep() -> None:
            with self._sweeping:
                start, self._swept = self._swept, max(calls, self._swept)
            if self._kv:
                self._kv.delete([self._key(call) for call in range(start, calls)])

        return sweep

    def _claim(self, call: int, verdict: Verdict, step: int | None) -> tuple[Verdict, int | None]:
        """The verdict that stands for a call, and its step. That is None if it was decided in advance."""
        if self._kv is None:
            return verdict, step
        return _decode(self._kv.claim(self._key(call), msgspec.msgpack.encode((verdict, step))))

    def _key(self, call: int) -> str:
        return f"{self._name}/verdict/{call}"


def require_seconds(value: object) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int | float) or not value > 0):
        raise CheckpointError(f"every_seconds must be a number above 0, not {value!r}.")
