"""Where the ranks of a new link tell each other their addresses."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardkeep.coordinator.operation import POLL


class Rendezvous(dist.Store):
    """Keys of the kv's store, waited for by polling until `check` raises.

    A store's own wait would block the kv, and could not be ended when the operation fails. A new
    client for each link would cost the store a connection, and this rank a DNS query that can take seconds.
    """

    def __init__(self, store: Any, prefix: str, check: Callable[[], None]) -> None:
        super().__init__()
        self._store = dist.PrefixStore(prefix, store)
        self.check_operation = check

    def set(self, key: str, value: Any) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store.get(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        start = time.monotonic()
        while not self._store.check(keys):
            self.check_operation()
            time.sleep(min((time.monotonic() - start) / 10, POLL))
