"""How one operation's messages reach rank 0 (`reduce`), and how its replies reach all ranks (`broadcast`).

Children append their messages to one key of their parent, and count them in another. So a parent makes the
same number of requests for any number of children. It merges equal messages before it passes them on.

Rank 0 also keeps each reply in the job's store. A rank that gets none from its route looks there, and so a
route only has to be fast: the outcome of a round never depends on it.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from shardkeep.coordinator.hosted import HostedStore
from shardkeep.coordinator.kv import KeyValueStore, pauses, piece_size
from shardkeep.coordinator.operation import IoThread
from shardkeep.coordinator.tree import Builder, Tree
from shardkeep.errors import CoordinationError

Bundle = list[tuple[bytes, list[tuple[int, int]]]]
"""Messages, each with the runs of ranks that sent it."""

_MAX_APPENDED = 1 << 20
"""A longer bundle gets a key of its own, and only its sender's rank is appended."""
_ARRAY = b"\xdd"
"""In msgpack, this byte and a count of 4 bytes turn concatenated items into an array."""
_ALL, _STOP = b"all", b""
_CHILD = 1 << 32
"""A counter of departures has the children above this bit, and all ranks of their subtrees below it."""
_RELEASE = 1.0
"""Seconds that a failed operation waits for its threads to return from the stores."""

_decode_appended = msgspec.msgpack.Decoder(list[Bundle | int]).decode
_decode_bundle = msgspec.msgpack.Decoder(Bundle).decode


class Route(ABC):
    """`prefix` starts the keys of the operation."""

    def __init__(self, operation: Builder, size: int, prefix: str) -> None:
        self._operation = operation
        self._rank = operation.rank
        self._size = size
        self._prefix = prefix

    @abstractmethod
    def reduce(self, round: int, message: bytes) -> list[bytes] | None:
        """On rank 0: return every rank's message, or None if some rank has failed."""

    @abstractmethod
    def exchange(self, round: int, message: bytes) -> bytes | None:
        """On another rank: send `message` on. Return the reply, or None if it is only in the job's store."""

    def broadcast(self, round: int, reply: bytes) -> None:  # noqa: B027
        """Pass on a reply that this rank has put into the job's store, or has found there."""

    def release(self, round: int) -> None:  # noqa: B027
        """After a failure: wake the ranks and threads that wait in this round, to look at the job's store."""

    @abstractmethod
    def leave(self, round: int, patience: float, missing: int) -> bool:
        """Report that this rank needs no more keys, after waiting up to `patience` for the ranks below it.

        Return whether all ranks have left, which only rank 0 can know. `missing` are known to be absent.
        """

    def _post(self, kv: KeyValueStore, round: int, bundle: Bundle) -> int:
        """Return how many children have posted now."""
        encoded = msgspec.msgpack.encode(bundle)
        if len(encoded) > min(_MAX_APPENDED, piece_size()):
            kv.put(f"{self._prefix}/{round}/{self._rank}", encoded)
            encoded = msgspec.msgpack.encode(self._rank)
        kv.append(f"{self._prefix}/{round}/messages", encoded)
        return kv.add(f"{self._prefix}/{round}/count", 1)

    def _take(self, kv: KeyValueStore, round: int, children: int) -> list[Bundle]:
        """Return the bundles, once all children have posted, and delete them."""
        key = f"{self._prefix}/{round}"
        posted = _decode_appended(_ARRAY + children.to_bytes(4) + kv.appended(f"{key}/messages"))
        apart = [f"{key}/{rank}" for rank in posted if isinstance(rank, int)]
        bundles = [
            *(item for item in posted if not isinstance(item, int)),
            *map(_decode_bundle, kv.get(apart)),
        ]
        kv.delete([f"{key}/messages", f"{key}/count", *apart])
        return bundles

    def _own(self, message: bytes) -> Bundle:
        return [(message, [(self._rank, self._rank + 1)])]

    def _by_rank(self, message: bytes, bundles: Iterable[Bundle]) -> list[bytes]:
        messages = [message] * self._size
        for bundle in bundles:
            for other, runs in bundle:
                for start, stop in runs:
                    messages[start:stop] = [other] * (stop - start)
        return messages


class FlatRoute(Route):
    """Rank 0 is the parent of all, in the job's store. Ranks poll, since they share their client of it."""

    def __init__(self, operation: Builder, size: int, prefix: str, kv: KeyValueStore) -> None:
        super().__init__(operation, size, prefix)
        self._kv = kv

    def reduce(self, round: int, message: bytes) -> list[bytes]:
        children = self._size - 1
        self._operation.poll_until(lambda: self._kv.add(f"{self._prefix}/{round}/count", 0) >= children)
        return self._by_rank(message, self._take(self._kv, round, children))

    def exchange(self, round: int, message: bytes) -> None:
        self._post(self._kv, round, self._own(message))

    def leave(self, round: int, patience: float, missing: int) -> bool:
        key, deadline = f"{self._prefix}/left", time.monotonic() + patience
        if self._rank:
            self._kv.add(key, 1)
            return False
        for _ in pauses(self._size):
            left = self._kv.add(key, 0) + 1
            if left >= self._size - missing or time.monotonic() > deadline:
                break
        if left == self._size:
            self._kv.delete([key, f"{self._prefix}/{round}/messages", f"{self._prefix}/{round}/count"])
        return left == self._size


class TreeRoute(Route):
    """Each parent hosts a store. A wait blocks in a thread, while the operation watches for failures."""

    def __init__(self, operation: Builder, size: int, prefix: str, tree: Tree) -> None:
        super().__init__(operation, size, prefix)
        self._own_store, self._parent = tree.own, tree.parent
        self._children, self._siblings = tree.spec.place.children, tree.spec.siblings
        self._unblocked = threading.Event()
        self._unblocked.set()

    def reduce(self, round: int, message: bytes) -> list[bytes] | None:
        bundles = self._wait_for(partial(self._collect, round))
        return None if bundles is None else self._by_rank(message, bundles)

    def exchange(self, round: int, message: bytes) -> bytes | None:
        def work() -> bytes | None:
            assert self._parent is not None
            if (bundles := self._collect(round)) is None:
                return None
            with self._parent.client() as parent:
                if self._post(parent, round, _merged([self._own(message), *bundles])) == self._siblings:
                    parent.put(f"{self._prefix}/{round}/posted", _ALL)
            # If the parent dies now, it may have passed the message on, and so the round may still succeed.
            with suppress(CoordinationError), self._parent.client() as parent:
                if reply := parent.get([f"{self._prefix}/{round}/reply"])[0]:
                    self.broadcast(round, reply)
                    return reply
            return None

        reply: bytes | None = self._wait_for(work)
        return reply

    def broadcast(self, round: int, reply: bytes) -> None:
        if self._own_store:
            with self._own_store.client() as own:
                own.put(f"{self._prefix}/{round}/reply", reply)

    def release(self, round: int) -> None:
        def stop(store: HostedStore | None) -> None:
            if store:
                with store.client() as kv:
                    for name in ("posted", "reply"):
                        kv.put_once(f"{self._prefix}/{round}/{name}", _STOP)

        def work() -> None:
            stop(self._own_store)
            stop(self._parent)

        # A thread that returns from a store while the interpreter exits would abort the process.
        if _within(_RELEASE, work):
            self._unblocked.wait(_RELEASE)

    def leave(self, round: int, patience: float, missing: int) -> bool:
        counter, signal, left = f"{self._prefix}/left", f"{self._prefix}/all left", 1

        def await_children(store: HostedStore) -> None:
            with store.client() as own:
                own.get([signal])

        def tell(store: HostedStore) -> None:
            with store.client() as parent:
                if parent.add(counter, _CHILD + left) // _CHILD == self._siblings:
                    parent.put(signal, _ALL)

        if self._own_store:
            in_time = _within(patience, partial(await_children, self._own_store))
            with self._own_store.client() as own:
                left += own.add(counter, 0) % _CHILD
                if in_time:
                    names = (f"{round}/{name}" for name in ("messages", "count", "posted", "reply"))
                    keys = [f"{self._prefix}/{name}" for name in (f"{round - 1}/reply", *names)]
                    own.delete([counter, signal, *keys])
                else:
                    own.put(signal, _STOP)
        if self._parent:
            _within(patience, partial(tell, self._parent))
        return left == self._size

    def _collect(self, round: int) -> list[Bundle] | None:
        if not self._own_store:
            return []
        with self._own_store.client() as own:
            if own.get([key := f"{self._prefix}/{round}/posted"]) != [_ALL]:
                return None
            own.delete([key, f"{self._prefix}/{round - 1}/reply"])
            return self._take(own, round, self._children)

    def _wait_for(self, work: Callable[[], Any]) -> Any:
        unblocked = self._unblocked = threading.Event()

        def run() -> Any:
            try:
                return work()
            finally:
                unblocked.set()

        return self._operation.wait_for(run)


def _merged(bundles: Iterable[Bundle]) -> Bundle:
    """Return each distinct message once, with its runs joined. A barrier stays a few bytes at any level."""
    by_message: dict[bytes, list[tuple[int, int]]] = {}
    for bundle in bundles:
        for message, runs in bundle:
            if (known := by_message.setdefault(message, runs)) is not runs:
                known += runs
    return [(message, _joined(runs) if len(runs) > 1 else runs) for message, runs in by_message.items()]


def _joined(runs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(runs):
        joined.append((joined.pop()[0] if joined and joined[-1][1] == start else start, stop))
    return joined


def _within(seconds: float, work: Callable[[], None]) -> bool:
    """Run `work` in a thread, and return whether it has ended in time. A lost connection ends it too."""
    ended = threading.Event()

    def run() -> None:
        with suppress(CoordinationError):
            work()
        ended.set()

    IoThread(run).start()
    return ended.wait(seconds)
