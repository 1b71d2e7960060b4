"""`GroupOperation`: an operation of several ranks, which agree through rounds in the key-value store.

In a round each rank posts a message, and rank 0 posts the reply. While a rank waits, it also polls for a
failure posted by any rank, and for a heartbeat counter that ranks increment when they make progress.

A round has the same outcome on every rank: rank 0 posts the reply by compare-and-set, and a rank that times
out posts `_ABORTED` to the same key in the same way. Only the first of the two writes takes effect.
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
from shardkeep.coordinator.kv import POLLS_PER_SECOND, pauses
from shardkeep.coordinator.member import OPERATIONS_PER_CALL, Call, Member
from shardkeep.coordinator.operation import POLL, Operation
from shardkeep.coordinator.peers import Handler, Peers
from shardkeep.coordinator.rpc import OnDemandEndpoint, PreconnectedEndpoint, RequestClient, request_server
from shardkeep.errors import CheckpointError, CoordinationError, bullets
from shardkeep.interfaces.layer import Answer, Calls
from shardkeep.planner.ranks import describe

_GRACE = 2.0
"""Seconds to wait for a response that only requires the other ranks to poll the key-value store."""
_NEXT_CALL = 5.0
"""Seconds that a rank which may have omitted a call waits for another rank to start its next call."""
_REPLY, _ABORTED = b"+", b"-"


class _FirstMessage(Struct, array_like=True, gc=False):
    """A rank's message in the first round: `payload`, plus what the ranks compare before they cooperate."""

    action: bytes
    collectives: int
    link_generation: int
    payload: bytes


_decode_first_message = msgspec.msgpack.Decoder(_FirstMessage).decode


class GroupOperation(Operation):
    """This rank's part in operation number `index` of the collective `call`."""

    def __init__(self, member: Member, call: Call, index: int, action: str, timeout: float) -> None:
        super().__init__(action, timeout, member.rank, member.size)
        self._member = member
        self._kv = member.kv
        self._call = call
        self._index = index
        self._round = 0
        self._link_generation = 0
        self._serve_counts: dict[tuple[int, ...], int] = {}
        self._listen_count = 0
        self._lock = threading.RLock()
        self._ticked = False
        self._beats = 0
        self._polled_at = time.monotonic()
        self._missing: tuple[int, ...] = ()
        self._waiting = False

    @property
    def number(self) -> int:
        """The operation's unique number, which is equal on all ranks after the call's first round."""
        return self._call.number + self._index

    def agree(self, message: bytes, decide: Callable[[list[bytes]], bytes]) -> bytes:
        if self._round:
            return self._exchange(message, decide)

        def decide_first(messages: list[bytes]) -> bytes:
            openings = [*map(_decode_first_message, messages)]
            _require_one_action([opening.action for opening in openings])
            reply = decide([opening.payload for opening in openings])
            return max(opening.link_generation for opening in openings).to_bytes(8) + reply

        action = self.action.encode(errors="backslashreplace")
        opening = _FirstMessage(action, self._call.collectives, self._member.link_generation, message)
        self.tick()
        if self._index == 0:
            self._skip_omitted_calls(opening)
        reply = self._exchange(msgspec.msgpack.encode(opening), decide_first)
        self._link_generation = int.from_bytes(reply[:8])
        return reply[8:]

    @contextmanager
    def serve(self, ranks: Iterable[int], handler: Handler) -> Iterator[Peers]:
        members = tuple(sorted(ranks))
        assert self._round, "the ranks agree on the link generation in the first round"
        sequence = self._serve_counts[members] = self._serve_counts.get(members, -1) + 1
        link = self.watch(lambda: self._member.link(members, self._link_generation, self))
        number = self.number * 16 + sequence
        with PreconnectedEndpoint(self, request_server(self, handler), link, number).running() as calls:
            yield RequestClient(calls)

    def listen(self, answer: Answer) -> AbstractContextManager[Calls]:
        assert self._round, "the ranks agree on the link generation in the first round"
        self._listen_count += 1
        return OnDemandEndpoint(
            self,
            answer,
            self._kv,
            self._key(f"calls{self._listen_count}"),
            self.number * 4 + self._listen_count,
            lambda *pair: self._member.link(pair, self._link_generation, self, "calls"),
        ).running()

    def tick(self) -> None:
        self._ticked = True
        super().tick()

    def check(self) -> None:
        now = time.monotonic()
        if self._error is None and now - self._polled_at >= max(POLL / 2, self.size * 4 / POLLS_PER_SECOND):
            self._polled_at = now
            self._poll_group()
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
            self._poll_group()
            raise CoordinationError(f"Could not {self.action}: another rank gave up before the commit.")

    def unseal(self) -> None:
        self._kv.put(self._key("commit"), b"no")

    def abandon(self) -> bool:
        try:
            return self._kv.claim(self._key("commit"), b"no") != b"yes"
        except CoordinationError:
            return False

    def close(self) -> None:
        """End the operation. Rank 0 waits for the others to end it, and then deletes the operation's keys.

        Rank 0 often hosts the store, so it must not exit before the others have read its last reply.
        """
        with suppress(CoordinationError):
            if self.rank:
                self._kv.add(self._key("left"), 1)
                return
            deadline = time.monotonic() + (_GRACE if self._error else self.timeout)
            for _ in self._pauses():
                left = self._kv.add(self._key("left"), 0) + 1
                if left == self.size:
                    keys = [self._key(name) for name in ("left", "beats", "commit", "failure", "liveness")]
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
        """Run one round: post `message`, and return the reply that `decide` computes on rank 0."""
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
            # The rank that aborted the round posts its reason next, and this wait raises that failure.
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

    def _skip_omitted_calls(self, mine: _FirstMessage) -> None:
        """Advance this call's number past calls that the other ranks made and this rank provably omitted.

        If the others timed out waiting for this rank under this number, this rank either is late for that
        call or never made it. A different action or `_calls_behind` proves the latter. Without proof this
        raises their failure, since joining their next call late would mix two steps in one checkpoint.
        """
        while (failure := self._failure()) and self.rank in failure.missing:
            omitted = 1 if failure.signature != self.action else self._calls_behind(failure, mine)
            if not omitted:
                self._missing = failure.missing
                raise failure.error()
            for _ in range(omitted):
                self._call.number = self._member.next_number()

    def _calls_behind(self, failure: Failure, mine: _FirstMessage) -> int:
        """Return how many calls this rank is behind the rank that posted `failure`, or 0 without proof.

        All ranks issue torch collectives in the same order. So a later call of that rank is this rank's
        current call if both have the same action and the same count of preceding collectives.
        """
        ahead, deadline = 1, time.monotonic() + min(_NEXT_CALL, self.timeout)
        collectives = failure.collectives
        for _ in self._pauses():
            if collectives >= mine.collectives or time.monotonic() > deadline:
                break
            if self._kv.has(key := self._key(f"0/{failure.rank}", ahead)):
                theirs = _decode_first_message(self._kv.get([key])[0])
                if (theirs.action, theirs.collectives) == (mine.action, mine.collectives):
                    self._progress_at = time.monotonic()
                    return ahead
                ahead, collectives = ahead + 1, theirs.collectives
        return 0

    def _failure(self) -> Failure | None:
        posted = self._kv.claimed(self._key("failure"))
        return None if posted is None else msgspec.msgpack.decode(posted, type=Failure)

    def _poll_group(self) -> None:
        """Raise a failure that any rank has posted, exchange heartbeats, and answer a liveness check."""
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
        # Ranks start a liveness check only after a stall, so polling for one any earlier is wasted.
        stalling = time.monotonic() - self._progress_at > self.timeout / 2
        if stalling and self._kv.has(self._key("liveness")):
            self._kv.add(self._key(f"liveness/{self.rank}"), 1)

    def _stalled(self) -> CheckpointError:
        """Return the error for a timeout. A liveness check tells absent ranks from ranks stuck on I/O.

        This rank sets the `liveness` key, and each rank that is still polling responds with its own key.
        """
        everyone = range(self.size)
        self._kv.add(self._key("liveness"), 1)
        self._kv.add(self._key(f"liveness/{self.rank}"), 1)
        deadline = time.monotonic() + min(_GRACE, max(self.timeout / 4, 5 * POLL))
        absent = list(everyone)
        while absent and time.monotonic() < deadline:
            time.sleep(POLL)
            if failure := self._failure():
                self._missing = failure.missing
                return failure.error()
            absent = [rank for rank in absent if not self._kv.has(self._key(f"liveness/{rank}"))]
        if absent:
            self._missing = tuple(absent)
            return CoordinationError(
                f"Could not {self.action}: no response from {describe(absent)} for {self.timeout:g} s. "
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
