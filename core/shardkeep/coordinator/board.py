"""The control channel: small messages through the group's key-value store.

The store needs no connections between ranks and no device, and survives any timeout, so it serves
jobs whose only backend is NCCL and can always tell who is missing.
"""

import os
import secrets
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from shardkeep.coordinator.courier import Courier
from shardkeep.errors import CoordinationError

T = TypeVar("T")

_PIECE = 4 << 20
"""A TCPStore refuses values over 8 MiB."""
_BATCH = 1024
_LEAST_PATIENCE = 5.0
_LAUNCH = "shardkeep/launch"


class Board:
    """Keys under `shardkeep/` in a `torch.distributed.Store`. No call waits for another rank."""

    def __init__(self, store: Any, rank: int) -> None:
        self.store = store
        self.patience = 600.0
        """Seconds to wait for the store itself: the timeout of the latest operation."""
        self._courier = Courier()
        self._rank = rank
        self._launch = ""
        self._lock = threading.Lock()
        self._pieces: dict[str, int] = {}

    def launch(self) -> str:
        """A nonce that the ranks of this launch share, and that no earlier launch had.

        torchrun keeps one store across restarts, so keys of a dead launch may still be there. A rank
        that finds its own number already signed in, or that was restarted since, replaces the nonce.
        """
        restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
        with self._lock:
            expected = b""
            while True:
                fresh = f"{restarts}-{secrets.token_hex(8)}".encode()
                current: str = self._call(self.store.compare_set, _LAUNCH, expected, fresh).decode()
                if current == self._launch:
                    return self._launch
                outdated = int(current.partition("-")[0]) < restarts
                if not outdated and self.add(f"{current}/joined/{self._rank}", 1) == 1:
                    self._launch = current
                    return self._launch
                expected = current.encode()

    def put(self, key: str, value: bytes) -> None:
        extra = max(len(value) - 1, 0) // _PIECE
        for index in range(1, extra + 1):
            self._call(
                self.store.set, f"shardkeep/{key}+{index}", value[index * _PIECE : (index + 1) * _PIECE]
            )
        if extra:
            self._pieces[key] = extra
        self._call(self.store.set, f"shardkeep/{key}", extra.to_bytes(4) + value[:_PIECE])

    def get(self, keys: Sequence[str]) -> list[bytes]:
        """The values of keys that `put` has stored."""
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

    def claim(self, key: str, value: bytes) -> bytes:
        """Set the key unless it is set, and return what it holds now."""
        return bytes(self._call(self.store.compare_set, f"shardkeep/{key}", b"", value))

    def claimed(self, key: str) -> bytes | None:
        return bytes(self._call(self.store.get, f"shardkeep/{key}")) if self.has(key) else None

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            for name in (key, *(f"{key}+{n}" for n in range(1, self._pieces.pop(key, 0) + 1))):
                self._call(self.store.delete_key, f"shardkeep/{name}")

    def _call(self, method: Callable[..., Any], *arguments: object) -> Any:
        try:
            return self._courier.call(partial(method, *arguments), max(self.patience, _LEAST_PATIENCE))
        except (RuntimeError, TimeoutError) as error:
            reason = str(error).partition("\n")[0]
            raise CoordinationError(
                f"Rank {self._rank} lost the job's key-value store ({reason}). The process that hosts it, "
                "global rank 0 or its torchrun agent, has died or cannot be reached. Restart the job."
            ) from error
