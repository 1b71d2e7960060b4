"""Access to the process group's key-value store, which carries all small control messages between ranks.

Unlike a collective, the store needs no device and no connections between ranks, and still works after a
timeout. So it works in jobs whose only backend is NCCL, and it can show which ranks did not respond.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any, TypeVar

from shardkeep.coordinator.timed_calls import TimedCaller
from shardkeep.errors import CoordinationError

T = TypeVar("T")

_PIECE = 4 << 20
"""Longer values are split over several keys, because a TCPStore refuses values over 8 MiB."""
_SHORT_PIECE = 32 << 10
_BATCH = 1024
_MIN_TIMEOUT = 5.0
POLLS_PER_SECOND = 20_000
"""The limit on how often all waiting ranks together poll the store."""


@cache
def piece_size() -> int:
    """The most bytes of a value that one request may carry."""
    from shardkeep.tensors.torch_private import LIBUV_DROPS_LONG_REQUESTS

    return _SHORT_PIECE if LIBUV_DROPS_LONG_REQUESTS else _PIECE


def pauses(ranks: int, longest: float = 0.02) -> Iterator[None]:
    """Yield forever, sleeping between items, to pace a polling loop that `ranks` ranks run at once.

    The sleep grows with the time waited, up to `longest` seconds, and always respects `POLLS_PER_SECOND`.
    """
    start = time.monotonic()
    while True:
        yield
        time.sleep(max(ranks / POLLS_PER_SECOND, min((time.monotonic() - start) / 20, longest)))


class KeyValueStore:
    """Keys under `shardkeep/` in a `torch.distributed.Store`. No method waits for another rank.

    A key is used in one of four ways: with `put` and `get` for values of any size, with `claim` and
    `claimed` for small values, with `append` and `appended`, or with `add` as a counter.
    """

    def __init__(self, store: Any, rank: int) -> None:
        self._given = store
        self.clones = False
        """Whether to use a clone of the store's client, because other code may block the original."""
        self.timeout = 600.0
        """Seconds to wait for the store to respond. Each new operation sets this to its own timeout."""
        self._caller = TimedCaller()
        self._rank = rank
        self._pieces: dict[str, int] = {}

    @cached_property
    def store(self) -> Any:
        if not self.clones:
            return self._given
        from shardkeep.tensors.torch_private import clone_store

        # A clone connects to the store's host, so it is made under the timeout like any other call.
        return self._call(clone_store, self._given)

    def put(self, key: str, value: bytes) -> None:
        self._call(self.store.set, f"shardkeep/{key}", self._put_tail(key, value))

    def put_once(self, key: str, value: bytes) -> bool:
        """`put` by compare-and-set. Returns False, and changes nothing, if the key has another value."""
        head = self._put_tail(key, value)
        return self.claim(key, head) == head

    def get(self, keys: Sequence[str]) -> list[bytes]:
        """Return the values of `keys`, which `put` or `put_once` must already have stored."""
        values = []
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            heads = self._call(self.store.multi_get, [f"shardkeep/{key}" for key in batch])
            for key, head in zip(batch, heads, strict=True):
                extra = int.from_bytes(head[:4])
                if extra:
                    self._pieces[key] = extra
                rest = (self._call(self.store.get, f"shardkeep/{key}+{n}") for n in range(1, extra + 1))
                values.append(b"".join([head[4:], *rest]))
        return values

    def has(self, key: str) -> bool:
        return bool(self._call(self.store.check, [f"shardkeep/{key}"]))

    def add(self, key: str, amount: int) -> int:
        return int(self._call(self.store.add, f"shardkeep/{key}", amount))

    def claim(self, key: str, value: bytes, replacing: bytes = b"") -> bytes:
        """Set `key` by compare-and-set if it holds `replacing`, and return the key's value afterwards.

        With the default `replacing`, the key is set only if it does not exist.
        """
        return bytes(self._call(self.store.compare_set, f"shardkeep/{key}", replacing, value))

    def claimed(self, key: str) -> bytes | None:
        return self.appended(key) if self.has(key) else None

    def append(self, key: str, value: bytes) -> None:
        self._call(self.store.append, f"shardkeep/{key}", value)

    def appended(self, key: str) -> bytes:
        """Return all that has been appended to `key`, which must exist."""
        return bytes(self._call(self.store.get, f"shardkeep/{key}"))

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            for name in (key, *(f"{key}+{n}" for n in range(1, self._pieces.pop(key, 0) + 1))):
                self._call(self.store.delete_key, f"shardkeep/{name}")

    def _put_tail(self, key: str, value: bytes) -> bytes:
        """Store all pieces of `value` but the first. Return the first, prefixed with the count of others."""
        size = piece_size()
        extra = max(len(value) - 1, 0) // size
        for index in range(1, extra + 1):
            self._call(self.store.set, f"shardkeep/{key}+{index}", value[index * size : (index + 1) * size])
            if size == _SHORT_PIECE:
                # `set` has no reply. Waiting for one keeps two pieces from reaching the server together.
                self.has(key)
        if extra:
            self._pieces[key] = extra
        return extra.to_bytes(4) + value[:size]

    def _call(self, method: Callable[..., Any], *arguments: object) -> Any:
        try:
            return self._caller.call(partial(method, *arguments), max(self.timeout, _MIN_TIMEOUT))
        except (RuntimeError, TimeoutError) as error:
            reason = str(error).partition("\n")[0]
            raise CoordinationError(
                f"Rank {self._rank} lost the job's key-value store ({reason}). The process that hosts it, "
                "global rank 0 or its torchrun agent, has died or cannot be reached. Restart the job."
            ) from error
