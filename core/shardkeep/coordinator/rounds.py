"""An operation of a whole group, carried out in rounds on the board.

In a round each rank posts a message, and rank 0 posts the reply. Every wait also watches for a
failure that any rank has posted, and for progress that any rank reports.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING

import msgspec

from shardkeep.backend.layer import Answer, Calls
from shardkeep.coordinator.calls import Switchboard
from shardkeep.coordinator.failure import Failure, failure_of
from shardkeep.coordinator.link import Service
from shardkeep.coordinator.operation import POLL, Operation
from shardkeep.coordinator.peers import Handler, Peers
from shardkeep.errors import CheckpointError, CoordinationError, bullets
from shardkeep.planner.ranks import describe

if TYPE_CHECKING:
    from shardkeep.coordinator.group import Coordinator

_GRACE = 2.0
"""Seconds to wait for ranks that only have to look at the board."""
_LOOKS_PER_SECOND = 20_000
"""What all waiting ranks together may ask of the store."""


class GroupOperation(Operation):
    def __init__(self, coordinator: Coordinator, action: str, timeout: float) -> None:
        super().__init__(action, timeout, coordinator.rank, coordinator.size)
        self._coordinator = coordinator
        self._board = coordinator.board
        self.number = coordinator.next_number()
        self._launch = self._board.launch()
        self._round = 0
        self._epoch = 0
        self._services: dict[tuple[int, ...], int] = {}
        self._switchboards = 0
        self._lock = threading.RLock()
        self._ticked = False
        self._beats = 0
        self._looked_at = time.monotonic()
        self._missing: tuple[int, ...] = ()
        self._waiting = False

    def agree(self, message: bytes, decide: Callable[[list[bytes]], bytes]) -> bytes:
        if self._round:
            return self._exchange(message, decide)

        def decide_first(envelopes: list[bytes]) -> bytes:
            opened = [msgspec.msgpack.decode(envelope) for envelope in envelopes]
            _require_one_action([action for action, _, _ in opened])
            reply = decide([payload for _, _, payload in opened])
            return max(epoch for _, epoch, _ in opened).to_bytes(8) + reply  # type: ignore[no-any-return]

        action = self.action.encode(errors="backslashreplace")
        envelope = msgspec.msgpack.encode((action, self._coordinator.epoch, message))
        reply = self._exchange(envelope, decide_first)
        self._epoch = int.from_bytes(reply[:8])
        return reply[8:]

    @contextmanager
    def serve(self, ranks: Iterable[int], handler: Handler) -> Iterator[Peers]:
        members = tuple(sorted(ranks))
        assert self._round, "the first round tells every rank which links are still good"
        sequence = self._services[members] = self._services.get(members, -1) + 1
        link = self.watch(lambda: self._coordinator.link(members, self._epoch, self))
        service = Service(link, self, self.number * 16 + sequence, handler)
        try:
            yield service
            self.watch(service.finish)
        except BaseException as error:
            # First the reason, so that the ranks whose connection now breaks can report it.
            self.fail(error)
            service.abort()
            raise

    def listen(self, answer: Answer) -> AbstractContextManager[Calls]:
        assert self._round, "the first round tells every rank which links are still good"
        self._switchboards += 1
        return Switchboard(
            self,
            self._board,
            self._key(f"calls{self._switchboards}"),
            self.number * 4 + self._switchboards,
            lambda *pair: self._coordinator.link(pair, self._epoch, self, "calls"),
            self._pauses,
        ).listening(answer)

    def tick(self) -> None:
        self._ticked = True
        super().tick()

    def check(self) -> None:
        now = time.monotonic()
        if self._error is None and now - self._looked_at >= max(POLL / 2, self.size * 4 / _LOOKS_PER_SECOND):
            self._looked_at = now
            self._look()
        super().check()

    def fail(self, error: BaseException) -> BaseException:
        with self._lock:
            if self._error is not None:
                return self._error
            self._coordinator.failed(self.number)
            mine = msgspec.msgpack.encode(failure_of(error, self.rank, self.action, self._missing))
            with suppress(CoordinationError):
                first = self._board.claim(self._key("failure"), mine)
                if first != mine:
                    self._error = msgspec.msgpack.decode(first, type=Failure).error()
            return super().fail(error)

    def seal(self) -> None:
        self.tick()
        if self._board.claim(self._key("commit"), b"yes") != b"yes":
            self._look()
            raise CoordinationError(f"Could not {self.action}: another rank gave up before the commit.")

    def unseal(self) -> None:
        self._board.put(self._key("commit"), b"no")

    def abandon(self) -> bool:
        try:
            return self._board.claim(self._key("commit"), b"no") != b"yes"
        except CoordinationError:
            return False

    def close(self) -> None:
        """Rank 0 often hosts the store, so it stays until the others have read its last word."""
        with suppress(CoordinationError):
            if self.rank:
                self._board.add(self._key("left"), 1)
                return
            deadline = time.monotonic() + (_GRACE if self._error else self.timeout)
            for _ in self._pauses():
                left = self._board.add(self._key("left"), 0) + 1
                if left == self.size:
                    keys = [self._key(name) for name in ("left", "beats", "commit", "failure", "roll")]
                    self._board.delete([*keys, *self._round_keys(self._round - 1)])
                    if self._error:
                        self._board.delete(self._round_keys(self._round))
                if left >= self.size - len(self._missing) or time.monotonic() > deadline:
                    return

    def _key(self, name: str, ahead: int = 0) -> str:
        return f"{self._launch}/{self.number + ahead}/{name}"

    def _round_keys(self, number: int) -> list[str]:
        return [self._key(f"{number}/{name}") for name in (*range(self.size), "count", "reply")]

    def _exchange(self, message: bytes, decide: Callable[[list[bytes]], bytes]) -> bytes:
        self.tick()
        if self._round == 0:
            self._catch_up()
        while not self._post_and_wait(message):
            pass
        self._waiting = False
        reply_key = self._key(f"{self._round}/reply")
        if self.rank == 0:
            reply = decide(self._board.get(self._round_keys(self._round)[: self.size]))
            self._board.put(reply_key, reply)
            if self._round:
                self._board.delete(self._round_keys(self._round - 1))
        else:
            [reply] = self._board.get([reply_key])
        self._round += 1
        self._progress_at = time.monotonic()
        return reply

    def _post_and_wait(self, message: bytes) -> bool:
        """False when the launch turned out to be a dead one, and the message must be posted again."""
        count = self._key(f"{self._round}/count")
        self._board.put(self._key(f"{self._round}/{self.rank}"), message)
        self._board.add(count, 1)
        reply = self._key(f"{self._round}/reply")
        self._waiting = True
        relaunch_at = time.monotonic() + _GRACE / 4
        for _ in self._pauses():
            if self._board.has(reply) if self.rank else self._board.add(count, 0) >= self.size:
                break
            if self._round == 0 and time.monotonic() > relaunch_at:
                relaunch_at = time.monotonic() + _GRACE / 4
                if self._launch != (launch := self._board.launch()):
                    self._launch = launch
                    return False
            self.check()
        return True

    def _pauses(self) -> Iterator[None]:
        """Poll quickly at first, and more slowly the longer the wait and the larger the group."""
        start = time.monotonic()
        floor = self.size / _LOOKS_PER_SECOND
        while True:
            yield
            time.sleep(max(floor, min((time.monotonic() - start) / 20, POLL / 5)))

    def _catch_up(self) -> None:
        """Skip operations that the others gave up on because this rank never made that call."""
        while (failure := self._failure()) and self.rank in failure.missing:
            if failure.signature == self.action:
                # Either this is that same call, late, or the others are about to try it again.
                signs = [self._key(name, ahead=1) for name in ("0/count", "failure")]
                deadline = time.monotonic() + min(_GRACE, self.timeout)
                for _ in self._pauses():
                    if any(map(self._board.has, signs)):
                        break
                    if time.monotonic() > deadline:
                        raise failure.error()
            self.number = self._coordinator.next_number()

    def _failure(self) -> Failure | None:
        posted = self._board.claimed(self._key("failure"))
        return None if posted is None else msgspec.msgpack.decode(posted, type=Failure)

    def _look(self) -> None:
        if failure := self._failure():
            with self._lock:
                self._missing = failure.missing
                self._coordinator.failed(self.number)
                self._error = self._error or failure.error()
            raise self._error
        ticked, self._ticked = self._ticked, False
        beats = self._board.add(self._key("beats"), int(ticked))
        if beats != self._beats:
            self._beats = beats
            self._progress_at = time.monotonic()
        # Only a stall needs a roll call, so there is no use in looking for one before.
        stalling = time.monotonic() - self._progress_at > self.timeout / 2
        if stalling and self._board.has(self._key("roll")):
            self._board.add(self._key(f"roll/{self.rank}"), 1)

    def _stalled(self) -> CheckpointError:
        """Tell ranks that are gone from ranks that are there but stuck on their storage."""
        everyone = range(self.size)
        self._board.add(self._key("roll"), 1)
        self._board.add(self._key(f"roll/{self.rank}"), 1)
        deadline = time.monotonic() + min(_GRACE, max(self.timeout / 4, 5 * POLL))
        absent = list(everyone)
        while absent and time.monotonic() < deadline:
            time.sleep(POLL)
            if failure := self._failure():
                self._missing = failure.missing
                return failure.error()
            absent = [rank for rank in absent if not self._board.has(self._key(f"roll/{rank}"))]
        if absent:
            self._missing = tuple(absent)
            return CoordinationError(
                f"Could not {self.action}: no word from {describe(absent)} for {self.timeout:g} s. "
                "Every rank of the group must make this call; look for a rank that has died or is elsewhere."
            )
        if not self._waiting:
            return super()._stalled()
        late = [r for r in everyone if not self._board.has(self._key(f"{self._round}/{r}"))] or [0]
        return CoordinationError(
            f"Could not {self.action}: {describe(late)} made no progress for {self.timeout:g} s. "
            "Check the storage and the network there, or raise timeout."
        )


def _require_one_action(actions: list[bytes]) -> None:
    by_action: dict[bytes, list[int]] = {}
    for rank, action in enumerate(actions):
        by_action.setdefault(action, []).append(rank)
    if len(by_action) > 1:
        lines = [f"{describe(ranks)}: {action.decode()}" for action, ranks in by_action.items()]
        raise CoordinationError(
            f"Every rank must make the same call with the same URI, but they differ:{bullets(lines[:16])}"
        )
