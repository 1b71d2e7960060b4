"""An operation of a whole group, carried out in rounds on the kv.

In a round each rank posts a message, and rank 0 posts the reply. Every wait also watches for a
failure that any rank has posted, and for progress that any rank reports.

A round ends in the same way on every rank: rank 0 posts the reply by compare-and-set, and a rank that gives
up posts `_ABORTED` to the same key. Only the first of the two takes effect.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from shardkeep.coordinator.failure import Failure, failure_of
from shardkeep.coordinator.kv import LOOKS_PER_SECOND, pauses
from shardkeep.coordinator.link import Service
from shardkeep.coordinator.member import OPERATIONS_PER_CALL, Call, Member
from shardkeep.coordinator.operation import POLL, Operation
from shardkeep.coordinator.peers import Handler, Peers
from shardkeep.coordinator.rpc import RpcEndpoint
from shardkeep.errors import CheckpointError, CoordinationError, bullets
from shardkeep.interfaces.layer import Answer, Calls
from shardkeep.planner.ranks import describe

_GRACE = 2.0
"""Seconds to wait for ranks that only have to look at the kv."""
_NEXT_CALL = 5.0
"""Seconds that a rank which has left a call out waits for the others to make their next."""
_REPLY, _ABORTED = b"+", b"-"


class _Opening(Struct, array_like=True, gc=False):
    """A rank's message in the first round."""

    action: bytes
    collectives: int
    link_generation: int
    payload: bytes


_decode_opening = msgspec.msgpack.Decoder(_Opening).decode


class GroupOperation(Operation):
    """The operation at position `index` of `call`."""

    def __init__(self, member: Member, call: Call, index: int, action: str, timeout: float) -> None:
        super().__init__(action, timeout, member.rank, member.size)
        self._member = member
        self._kv = member.kv
        self._call = call
        self._index = index
        self._round = 0
        self._link_generation = 0
        self._services: dict[tuple[int, ...], int] = {}
        self._rpc_endpoints = 0
        self._lock = threading.RLock()
        self._ticked = False
        self._beats = 0
        self._looked_at = time.monotonic()
        self._missing: tuple[int, ...] = ()
        self._waiting = False

    @property
    def number(self) -> int:
        """The same on every rank from the call's first round on, and another for each operation."""
        return self._call.number + self._index

    def agree(self, message: bytes, decide: Callable[[list[bytes]], bytes]) -> bytes:
        if self._round:
            return self._exchange(message, decide)

        def decide_first(messages: list[bytes]) -> bytes:
            openings = [*map(_decode_opening, messages)]
            _require_one_action([opening.action for opening in openings])
            reply = decide([opening.payload for opening in openings])
            return max(opening.link_generation for opening in openings).to_bytes(8) + reply

        action = self.action.encode(errors="backslashreplace")
        opening = _Opening(action, self._call.collectives, self._member.link_generation, message)
        self.tick()
        if self._index == 0:
            self._skip_omitted_calls(opening)
        reply = self._exchange(msgspec.msgpack.encode(opening), decide_first)
        self._link_generation = int.from_bytes(reply[:8])
        return reply[8:]

    @contextmanager
    def serve(self, ranks: Iterable[int], handler: Handler) -> Iterator[Peers]:
        members = tuple(sorted(ranks))
        assert self._round, "the first round tells every rank which links are still good"
        sequence = self._services[members] = self._services.get(members, -1) + 1
        link = self.watch(lambda: self._member.link(members, self._link_generation, self))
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
        self._rpc_endpoints += 1
        return RpcEndpoint(
            self,
            self._kv,
            self._key(f"calls{self._rpc_endpoints}"),
            self.number * 4 + self._rpc_endpoints,
            lambda *pair: self._member.link(pair, self._link_generation, self, "calls"),
            self._pauses,
        ).listening(answer)

    def tick(self) -> None:
        self._ticked = True
        super().tick()

    def check(self) -> None:
        now = time.monotonic()
        if self._error is None and now - self._looked_at >= max(POLL / 2, self.size * 4 / LOOKS_PER_SECOND):
            self._looked_at = now
            self._look()
        super().check()

    def fail(self, error: BaseException) -> BaseException:
        with self._lock:
            if self._error is not None:
                return self._error
            self._member.retire_links(self._link_generation)
            failure = failure_of(error, self.rank, self.action)
            mine = msgspec.msgpack.encode(
                replace(failure, missing=self._missing, collectives=self._call.collectives)
            )
            with suppress(CoordinationError):
                first = self._kv.claim(self._key("failure"), mine)
                if first != mine:
                    self._error = msgspec.msgpack.decode(first, type=Failure).error()
            return super().fail(error)

    def seal(self) -> None:
        self.tick()
        if self._kv.claim(self._key("commit"), b"yes") != b"yes":
            self._look()
            raise CoordinationError(f"Could not {self.action}: another rank gave up before the commit.")

    def unseal(self) -> None:
        self._kv.put(self._key("commit"), b"no")

    def abandon(self) -> bool:
        try:
            return self._kv.claim(self._key("commit"), b"no") != b"yes"
        except CoordinationError:
            return False

    def close(self) -> None:
        """Rank 0 often hosts the store, so it stays until the others have read its last word."""
        with suppress(CoordinationError):
            if self.rank:
                self._kv.add(self._key("left"), 1)
                return
            deadline = time.monotonic() + (_GRACE if self._error else self.timeout)
            for _ in self._pauses():
                left = self._kv.add(self._key("left"), 0) + 1
                if left == self.size:
                    keys = [self._key(name) for name in ("left", "beats", "commit", "failure", "roll")]
                    self._kv.delete([*keys, *self._round_keys(self._round - 1)])
                    if self._error:
                        self._kv.delete(self._round_keys(self._round))
                if left >= self.size - len(self._missing) or time.monotonic() > deadline:
                    return

    def _key(self, name: str, calls_ahead: int = 0) -> str:
        return f"{self._member.launch.name}/{self.number + calls_ahead * OPERATIONS_PER_CALL}/{name}"

    def _round_keys(self, number: int) -> list[str]:
        return [self._key(f"{number}/{name}") for name in (*range(self.size), "count", "reply")]

    def _exchange(self, message: bytes, decide: Callable[[list[bytes]], bytes]) -> bytes:
        self.tick()
        count, reply_key = self._key(f"{self._round}/count"), self._key(f"{self._round}/reply")
        self._kv.put(self._key(f"{self._round}/{self.rank}"), message)
        self._kv.add(count, 1)
        if self.rank == 0:
            self._wait_until(lambda: self._kv.add(count, 0) >= self.size)
            reply = _REPLY + decide(self._kv.get(self._round_keys(self._round)[: self.size]))
            if not self._kv.put_once(reply_key, reply):
                reply = _ABORTED
            elif self._round:
                self._kv.delete(self._round_keys(self._round - 1))
        else:
            reply = self._await_reply(reply_key)
        if reply == _ABORTED:
            # The rank that aborted the round posts its reason next, and the wait raises that.
            self._wait_until(lambda: False)
        self._round += 1
        self._progress_at = time.monotonic()
        return reply[len(_REPLY) :]

    def _await_reply(self, key: str) -> bytes:
        try:
            self._wait_until(lambda: self._kv.has(key))
        except CoordinationError:
            if self._error or self._kv.put_once(key, _ABORTED):
                raise
            # The reply came after the timeout but before the abort, and other ranks may have acted on it.
            self._missing = ()
        return self._kv.get([key])[0]

    def _wait_until(self, done: Callable[[], bool]) -> None:
        self._waiting = True
        try:
            for _ in self._pauses():
                if done():
                    return
                self.check()
        finally:
            self._waiting = False

    def _pauses(self) -> Iterator[None]:
        return pauses(self.size)

    def _skip_omitted_calls(self, mine: _Opening) -> None:
        """Move on to the others' number, where there is proof that this rank left out the calls between.

        A call that timed out waiting for this rank is either this call, late, or one that this rank never
        made. Taking a late call for the next one would commit two steps as one, so without proof it fails.
        """
        while (failure := self._failure()) and self.rank in failure.missing:
            omitted = 1 if failure.signature != self.action else self._calls_behind(failure, mine)
            if not omitted:
                self._missing = failure.missing
                raise failure.error()
            for _ in range(omitted):
                self._call.number = self._member.next_number()

    def _calls_behind(self, failure: Failure, mine: _Opening) -> int:
        """How many calls later the rank of `failure` makes this one, or 0 if nothing shows that it does.

        Ranks issue collectives in one order. So of two calls with one action, the count of the collectives
        before them tells which is this one.
        """
        ahead, deadline = 1, time.monotonic() + min(_NEXT_CALL, self.timeout)
        collectives = failure.collectives
        for _ in self._pauses():
            if collectives >= mine.collectives or time.monotonic() > deadline:
                break
            if self._kv.has(key := self._key(f"0/{failure.rank}", ahead)):
                theirs = _decode_opening(self._kv.get([key])[0])
                if (theirs.action, theirs.collectives) == (mine.action, mine.collectives):
                    self._progress_at = time.monotonic()
                    return ahead
                ahead, collectives = ahead + 1, theirs.collectives
        return 0

    def _failure(self) -> Failure | None:
        posted = self._kv.claimed(self._key("failure"))
        return None if posted is None else msgspec.msgpack.decode(posted, type=Failure)

    def _look(self) -> None:
        if failure := self._failure():
            with self._lock:
                self._missing = failure.missing
                self._member.retire_links(self._link_generation)
                self._error = self._error or failure.error()
            raise self._error
        ticked, self._ticked = self._ticked, False
        beats = self._kv.add(self._key("beats"), int(ticked))
        if beats != self._beats:
            self._beats = beats
            self._progress_at = time.monotonic()
        # Only a stall needs a roll call, so there is no use in looking for one before.
        stalling = time.monotonic() - self._progress_at > self.timeout / 2
        if stalling and self._kv.has(self._key("roll")):
            self._kv.add(self._key(f"roll/{self.rank}"), 1)

    def _stalled(self) -> CheckpointError:
        """Tell ranks that are gone from ranks that are there but stuck on their storage."""
        everyone = range(self.size)
        self._kv.add(self._key("roll"), 1)
        self._kv.add(self._key(f"roll/{self.rank}"), 1)
        deadline = time.monotonic() + min(_GRACE, max(self.timeout / 4, 5 * POLL))
        absent = list(everyone)
        while absent and time.monotonic() < deadline:
            time.sleep(POLL)
            if failure := self._failure():
                self._missing = failure.missing
                return failure.error()
            absent = [rank for rank in absent if not self._kv.has(self._key(f"roll/{rank}"))]
        if absent:
            self._missing = tuple(absent)
            return CoordinationError(
                f"Could not {self.action}: no word from {describe(absent)} for {self.timeout:g} s. "
                "Every rank of the group must make this call; look for a rank that has died or is elsewhere. "
                "If one has left out an earlier call, a save to another URI brings the ranks back in step."
            )
        if not self._waiting:
            return super()._stalled()
        late = [r for r in everyone if not self._kv.has(self._key(f"{self._round}/{r}"))] or [0]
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
