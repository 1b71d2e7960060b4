"""`GroupOperation`: an operation of several ranks, which agree through rounds.

In a round each rank sends rank 0 a message, and rank 0 replies to all. `routes` carries both. While a rank
waits, it also polls the job's store for a failure posted by any rank, and for a heartbeat counter that ranks
increment when they make progress. The larger the group, the less often each rank polls.

A round has the same outcome on every rank: rank 0 posts the reply by compare-and-set, and a rank that times
out posts `_ABORTED` to the same key in the same way. Only the first of the two writes takes effect.
"""

from __future__ import annotations

import math
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, cached_property, partial
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from shardkeep.coordinator import hosted
from shardkeep.coordinator.failure import Failure, failure_of
from shardkeep.coordinator.kv import POLLS_PER_SECOND, pauses
from shardkeep.coordinator.member import OPERATIONS_PER_CALL, Call, Member
from shardkeep.coordinator.operation import POLL, IoThread, Operation
from shardkeep.coordinator.peers import Handler, Peers
from shardkeep.coordinator.roll_call import RollCall
from shardkeep.coordinator.routes import FlatRoute, Route, TreeRoute
from shardkeep.coordinator.rpc import OnDemandEndpoint, PreconnectedEndpoint, RequestClient, request_server
from shardkeep.coordinator.tree import build_tree, group_into_nodes
from shardkeep.errors import CheckpointError, CoordinationError, bullets
from shardkeep.interfaces.layer import Answer, Calls
from shardkeep.planner.ranks import describe

T = TypeVar("T")

_GRACE = 2.0
"""Seconds to wait for a response that only requires the other ranks to poll, beyond two polls."""
_NEXT_CALL = 5.0
"""Seconds that a rank which may have omitted a call waits for another rank to start its next call."""
_REPLY, _COMPRESSED, _ABORTED = b"+", b"z", b"-"
_LONG_REPLY = 64 << 10
"""In a tree, a longer reply is compressed, because a parent sends it to each of its children."""


class _FirstMessage(Struct, array_like=True, gc=False):
    """A rank's message in the first round: `payload`, plus what the ranks compare before they cooperate."""

    action: bytes
    collectives: int
    link_generation: int
    payload: bytes


_decode_first_message = msgspec.msgpack.Decoder(_FirstMessage).decode


class _LeftBehind(Exception):
    """Ends a first round in which the other ranks have already timed out waiting for this one."""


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
        self._interval = max(POLL / 2, min(self.size * 4 / POLLS_PER_SECOND, timeout / 8))
        """The seconds between two polls. The ranks' polls are spread evenly over it."""
        self._polled_at = time.monotonic() - self._interval * self.rank / self.size
        self._may_be_behind = False
        self._missing: tuple[int, ...] = ()
        self._waiting = False

    @property
    def number(self) -> int:
        """The operation's unique number, which is equal on all ranks after the call's first round."""
        return self._call.number + self._index

    def agree(self, message: bytes, decide: Callable[[list[bytes]], bytes]) -> bytes:
        if self._round:
            return self._exchange(message, decide)
        if self._index or not self._member.builds_tree:
            return self._first_round(message, decide)
        self.tick()
        host = self.wait_for(partial(hosted.host_of, self._kv.store))
        nodes = self._first_round(host.encode(), group_into_nodes)
        build_tree(self, self._kv, self._key("tree"), host, nodes, self._member.use_tree)
        del self._route
        return self._exchange(message, decide)

    def poll_until(self, done: Callable[[], bool]) -> None:
        """Wait for other ranks, and raise if the operation fails or stalls meanwhile."""
        with self._waiting_for_ranks():
            for _ in pauses(self.size):
                if done():
                    return
                self.check()

    def wait_for(self, work: Callable[[], T]) -> T:
        """Like `poll_until`, for a wait that blocks. Unlike `watch`, it leaves an error to the caller."""
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

        IoThread(run).start()
        with self._waiting_for_ranks():
            while True:
                with suppress(TimeoutError):
                    result.exception(POLL)
                    break
                self.check()
        return result.result()

    def is_connected(self, ranks: Sequence[int]) -> bool:
        return self._member.has_link(tuple(ranks), self._link_generation)

    def try_to_connect(self, subgroups: Iterable[Sequence[int]]) -> str | None:
        attempt, problem = self.aside(), ""
        # Connecting blocks, so all ranks connect their subgroups in sorted order to avoid a deadlock.
        for ranks in sorted(map(tuple, subgroups)):
            try:
                attempt.watch(partial(self._member.link, ranks, self._link_generation, attempt))
            except CheckpointError as error:
                # An error that says why comes before a timeout, which may only follow from it.
                waited = f"2Rank {self.rank} could not connect to {describe(ranks)} in {attempt.timeout:g} s."
                problem = f"1{error}" if isinstance(error, CoordinationError) else waited
                break
        first = self.agree(problem.encode(), lambda problems: min(filter(None, problems), default=b""))
        if first:
            self._member.retire_links(self._link_generation)
        return first[1:].decode() or None

    def connected(self, ranks: Iterable[int], answer: Answer) -> AbstractContextManager[Calls]:
        members = tuple(sorted(ranks))
        assert self._round, "the ranks agree on the link generation in the first round"
        sequence = self._serve_counts[members] = self._serve_counts.get(members, -1) + 1
        link = self.watch(lambda: self._member.link(members, self._link_generation, self))
        return PreconnectedEndpoint(self, answer, link, self.number * 16 + sequence).running()

    @contextmanager
    def serve(self, ranks: Iterable[int], handler: Handler) -> Iterator[Peers]:
        with self.connected(ranks, request_server(self, handler)) as calls:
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
        if self._error is None and now - self._polled_at >= self._interval:
            self._polled_at = now
            self._poll_group()
        super().check()

    def fail(self, error: BaseException) -> BaseException:
        with self._lock:
            if self._error is not None:
                return self._error
            self._member.retire_links(self._link_generation)
            self._member.has_timed_out |= bool(self._missing)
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
            if self._error:
                self._route.release(self._round)
            patience = _GRACE + 2 * self._interval if self._error else self.timeout
            if self._route.leave(self._round, patience, len(self._missing)):
                keys = [self._key(name) for name in ("beats", "commit", f"{self._round - 1}/reply")]
                failed = [self._key("failure"), self._key(f"{self._round}/reply"), *self._roll_call.keys]
                self._kv.delete([*keys, *failed])

    def _key(self, name: str, calls_ahead: int = 0) -> str:
        return f"{self._member.launch.name}/{self.number + calls_ahead * OPERATIONS_PER_CALL}/{name}"

    @cached_property
    def _route(self) -> Route:
        if tree := self._member.tree:
            return TreeRoute(self, self.size, self._member.tree_prefix + self._key("round"), tree)
        return FlatRoute(self, self.size, self._key("round"), self._kv)

    @cached_property
    def _roll_call(self) -> RollCall:
        return RollCall(self._kv, self._key("stall"), self.rank)

    def _first_round(self, message: bytes, decide: Callable[[list[bytes]], bytes]) -> bytes:
        """Run a round that also checks that all ranks are in the same call."""

        def decide_first(messages: list[bytes]) -> bytes:
            openings = [*map(cache(_decode_first_message), messages)]
            _require_one_action([opening.action for opening in openings])
            reply = decide([opening.payload for opening in openings])
            return max(opening.link_generation for opening in openings).to_bytes(8) + reply

        action = self.action.encode(errors="backslashreplace")
        opening = _FirstMessage(action, self._call.collectives, self._member.link_generation, message)
        self.tick()
        exchange = partial(self._exchange, msgspec.msgpack.encode(opening), decide_first)
        reply = exchange() if self._index else self._in_step(opening, exchange)
        self._link_generation = int.from_bytes(reply[:8])
        return reply[8:]

    def _in_step(self, opening: _FirstMessage, exchange: Callable[[], bytes]) -> bytes:
        """Run a call's first round, under a later number if this rank has omitted calls.

        In a tree, a rank finds that out only when it polls. Otherwise every call would start with a request
        from each rank to the job's store.
        """
        looks_first = self.rank == 0 or self._member.tree is None
        while True:
            if looks_first:
                self._skip_omitted_calls(opening)
            announced = self._key(f"opening/{self.rank}") if self._member.has_timed_out else None
            if announced:
                self._kv.put(announced, msgspec.msgpack.encode(replace(opening, payload=b"")))
            self._may_be_behind = bool(self.joins_next or (self.rank and self._member.tree))
            try:
                reply = exchange()
            except _LeftBehind:
                self._route.release(self._round)
                looks_first = True
                continue
            finally:
                self._may_be_behind = False
            if announced:
                self._member.has_timed_out = False
                self._kv.delete([announced])
            return reply

    def _exchange(self, message: bytes, decide: Callable[[list[bytes]], bytes]) -> bytes:
        """Run one round: send `message`, and return the reply that `decide` computes on rank 0."""
        self.tick()
        key = self._key(f"{self._round}/reply")
        if self.rank:
            reply = self._await_reply(message, key)
        elif (messages := self._route.reduce(self._round, message)) is None:
            reply = _ABORTED
        elif self._kv.put_once(key, reply := self._packed(decide(messages))):
            self._route.broadcast(self._round, reply)
            self._kv.delete([self._key(f"{self._round - 1}/reply")] if self._round else [])
        else:
            reply = _ABORTED
        if reply == _ABORTED:
            # The rank that aborted the round posts its reason next, and this wait raises that failure.
            self._polled_at = -math.inf
            self.poll_until(lambda: False)
        self._round += 1
        self._progress_at = time.monotonic()
        return zlib.decompress(reply[1:]) if reply.startswith(_COMPRESSED) else reply[1:]

    def _packed(self, reply: bytes) -> bytes:
        is_long = self._member.tree and len(reply) > _LONG_REPLY
        return _COMPRESSED + zlib.compress(reply, 1) if is_long else _REPLY + reply

    def _await_reply(self, message: bytes, key: str) -> bytes:
        try:
            if reply := self._route.exchange(self._round, message):
                return reply
            if isinstance(self._route, TreeRoute):
                # The tree gives no reply only after a failure, so that is looked for at once.
                self._polled_at = -math.inf
            self.poll_until(lambda: self._kv.has(key))
        except CoordinationError:
            if self._error or self._kv.put_once(key, _ABORTED):
                raise
            # The reply came after the timeout but before the abort, and other ranks may have acted on it.
            self._missing = ()
        self._route.broadcast(self._round, reply := self._kv.get([key])[0])
        return reply

    @contextmanager
    def _waiting_for_ranks(self) -> Iterator[None]:
        self._waiting = True
        try:
            yield
        finally:
            self._waiting = False

    def _skip_omitted_calls(self, mine: _FirstMessage) -> None:
        """Advance this call's number past calls that the other ranks made and this rank provably omitted.

        If the others timed out waiting for this rank under this number, this rank either is late for that
        call or never made it. A different action or `_calls_behind` proves the latter. Without proof this
        raises their failure, since joining their next call late would mix two steps in one checkpoint.
        """
        while (failure := self._failure()) and self.rank in failure.missing:
            is_free = failure.signature != self.action or (
                self.joins_next and self.joins_next(failure.missing)
            )
            omitted = 1 if is_free else self._calls_behind(failure, mine)
            if not omitted:
                self._missing = failure.missing
                raise failure.error()
            for _ in range(omitted):
                self._call.number = self._member.next_number()
            for name in ("_route", "_roll_call"):
                vars(self).pop(name, None)

    def _calls_behind(self, failure: Failure, mine: _FirstMessage) -> int:
        """Return how many calls this rank is behind the rank that posted `failure`, or 0 without proof.

        All ranks issue torch collectives in the same order. So a later call of that rank is this rank's
        current call if both have the same action and the same count of preceding collectives. After
        its timeout, that rank puts both into the job's store at each call.
        """
        ahead, deadline = 1, time.monotonic() + min(_NEXT_CALL, self.timeout)
        collectives = failure.collectives
        for _ in pauses(1):
            if collectives >= mine.collectives or time.monotonic() > deadline:
                break
            if self._kv.has(key := self._key(f"opening/{failure.rank}", ahead)):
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
        """Raise a failure that any rank has posted, exchange heartbeats, and answer a roll call."""
        if failure := self._failure():
            if self._may_be_behind and self.rank in failure.missing:
                raise _LeftBehind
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
        # Ranks start a roll call only after a stall, so polling for one any earlier is wasted.
        if time.monotonic() - self._progress_at > self.timeout / 2:
            self._roll_call.answer_if_called(waiting=self._waiting)

    def _stalled(self) -> CheckpointError:
        """Return the error for a timeout, after a roll call that lasts for at least two polls of every rank.

        Only the first few callers read the answers. The others wait longer, for the failure that those post.
        """
        is_first = self._roll_call.call(waiting=self._waiting)
        patience = min(_GRACE, max(self.timeout / 4, 5 * POLL)) + 2 * self._interval
        deadline = time.monotonic() + (patience if is_first else 2 * patience)
        answers: dict[int, bool] = {}
        is_over = False
        while len(answers) < self.size and not is_over:
            time.sleep(POLL if is_first else max(POLL, self._interval))
            if failure := self._failure():
                self._missing = failure.missing
                return failure.error()
            is_over = time.monotonic() >= deadline
            if is_first or is_over:
                answers = self._roll_call.answers()
        absent = [rank for rank in range(self.size) if rank not in answers]
        if absent:
            self._missing = tuple(absent)
            return CoordinationError(
                f"Could not {self.action}: no response from {describe(absent)} for {self.timeout:g} s. "
                + self.advice
            )
        if not self._waiting:
            return super()._stalled()
        late = [rank for rank, waiting in answers.items() if not waiting] or [0]
        return CoordinationError(
            f"Could not {self.action}: {describe(late)} made no progress for {self.timeout:g} s. "
            "Check the storage and the network there, or raise timeout."
        )


def _require_one_action(actions: list[bytes]) -> None:
    if len(set(actions)) > 1:
        by_action: dict[bytes, list[int]] = {}
        for rank, action in enumerate(actions):
            by_action.setdefault(action, []).append(rank)
        lines = [f"{describe(ranks)}: {action.decode()}" for action, ranks in by_action.items()]
        raise CoordinationError(
            f"Every rank must make the same call with the same URI, but they differ:{bullets(lines[:16])}"
        )
