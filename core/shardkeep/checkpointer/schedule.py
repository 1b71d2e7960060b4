"""Deciding when to save by the clock or on SIGTERM, alike on every rank and with no rank waiting.

Clocks and signals differ between ranks. So for each `save` call, the first rank to get there writes its
verdict to the key-value store by compare-and-set, and the others follow that verdict. A rank that has
received SIGTERM writes STOP for the first call that has no verdict yet. In a large group, only one rank of
each node asks the job's store.

A verdict includes its step number, so that a rank which has left out or repeated a call can tell.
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

from shardkeep.coordinator.member import Member
from shardkeep.errors import CheckpointError

logger = logging.getLogger("shardkeep")


class Verdict(Enum):
    GO_ON = "go"
    SAVE = "save"
    STOP = "stop"


_decode = msgspec.msgpack.Decoder(tuple[Verdict, int | None]).decode


class Sigterm:
    """A SIGTERM handler that only sets `received`. It is installed until `close`."""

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
            # The previous handler belongs to another Checkpointer, which gets the signal too.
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
        # If another handler has been installed since, this one stays in its chain and passes signals on.
        installed: object = signal.getsignal(signal.SIGTERM)
        if threading.current_thread() is threading.main_thread() and installed is self:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if self._before is None else self._before)


class Schedule:
    """The part of a `Checkpointer`'s policy that depends on time and signals."""

    def __init__(self, every_seconds: float | None, sigterm: Sigterm | None) -> None:
        self._every_seconds = every_seconds
        self._sigterm = sigterm
        self._saved_at = time.monotonic()
        self._member: Member | None = None
        self._name = ""
        self._calls = 0
        self._swept = 0
        self._announced = False
        self._stopped = False
        self._sweeping = threading.Lock()

    def join(self, member: Member, name: str) -> None:
        """From now on, share verdicts with the group of `member`.

        `name` is new, and the same on all ranks.
        """
        if self._member is None and (self._every_seconds is not None or self._sigterm is not None):
            self._member, self._name = member, name

    def restart_clock(self) -> None:
        self._saved_at = time.monotonic()

    def decide(self, step: int) -> Verdict:
        """Return the verdict for this call. Every rank calls this at each step, and gets the same one."""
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
                # The others have moved on to a later step, so this call is a repeat. It is not counted.
                return Verdict.GO_ON
            self._calls += 1
            if decided_at in (None, step):
                self._stopped |= agreed is Verdict.STOP
                return agreed

    def sweeper(self) -> Callable[[], None]:
        """Return a function that deletes the verdicts so far. Call it once every rank has read them."""
        calls = self._calls

        def sweep() -> None:
            with self._sweeping:
                start, self._swept = self._swept, max(calls, self._swept)
            if member := self._member:
                keys = [self._key(call) for call in range(start, calls)]
                member.kv.delete(keys if member.rank == 0 else [])
                if member.tree:
                    member.tree.forget_claims(keys)

        return sweep

    def _claim(self, call: int, verdict: Verdict, step: int | None) -> tuple[Verdict, int | None]:
        """Propose a verdict for a call. Return the one that won and its step, which is None for an early
        STOP.
        """
        if (member := self._member) is None:
            return verdict, step
        key, value = self._key(call), msgspec.msgpack.encode((verdict, step))
        if member.tree:
            return _decode(member.tree.claim_for_node(member.kv, key, value))
        return _decode(member.kv.claim(key, value))

    def _key(self, call: int) -> str:
        return f"{self._name}/verdict/{call}"


def require_seconds(value: object, name: str = "every_seconds") -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int | float) or not value > 0):
        raise CheckpointError(f"{name} must be a number above 0, not {value!r}.")
