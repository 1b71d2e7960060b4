"""Links: Shardkeep's own gloo groups, which carry the point-to-point messages of `rpc`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardkeep.coordinator.operation import POLL, Operation
from shardkeep.errors import CoordinationError
from shardkeep.interfaces.store import Buffer
from shardkeep.planner.ranks import describe
from shardkeep.tensors.memory import bytes_as_tensor

_FOREVER = timedelta(days=365)
"""Disables gloo's timeout, which would also end a healthy long wait. `Operation.check` detects stalls."""
_GREETING_TAG, _SEVER_TAG = 1 << 30, 3 << 29
"""The first of two ranges of tags that `rpc` never uses. No message is sent with those of the second."""


class _Rendezvous(dist.Store):
    """The store through which the ranks of a new link exchange addresses: a prefix of the group's store.

    `wait` polls and watches `operation`, because the real store's `wait` would block the shared client
    and could not be ended when the operation fails. A separate client for each link would cost the store a
    connection, and this rank a DNS query that can take seconds.
    """

    def __init__(self, store: Any, prefix: str, operation: Operation) -> None:
        super().__init__()
        self._store = dist.PrefixStore(prefix, store)
        self.operation = operation

    def set(self, key: str, value: Any) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store.get(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        start = time.monotonic()
        while not self._store.check(keys):
            self.operation.raise_if_failed()
            time.sleep(min((time.monotonic() - start) / 10, POLL))
        self.operation.tick()


class Link:
    """A gloo group among `ranks`. Unlike `new_group`, creating one involves no rank outside `ranks`."""

    def __init__(
        self, store: Any, prefix: str, ranks: tuple[int, ...], rank: int, operation: Operation
    ) -> None:
        self.ranks = ranks
        self._index = {member: index for index, member in enumerate(ranks)}
        self._rendezvous = _Rendezvous(store, prefix, operation)
        # Gloo connects through each named interface, and a message's tag selects one of them.
        self._interfaces = range(os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1)
        timeout = timedelta(seconds=2 * operation.timeout + 5)
        try:
            self._group: Any = dist.ProcessGroupGloo(self._rendezvous, self._index[rank], len(ranks), timeout)
            self._greet()
        except RuntimeError as error:
            operation.raise_if_failed()
            reason = str(error).partition("\n")[0]
            raise CoordinationError(
                f"Rank {rank} could not connect to {describe(set(ranks) - {rank})} ({reason}). If the host "
                "name does not lead to the network between the nodes, set GLOO_SOCKET_IFNAME."
            ) from error
        # Later operations reuse the link, so drop its reference to this operation.
        del self._rendezvous.operation

    def start_send(self, rank: int, tag: int, data: Buffer) -> Callable[[], None]:
        """Start a send and return a function that waits for it. Gloo drops a send that is not waited for."""
        return self._start(self._group.send, rank, tag, data)

    def start_receive(self, rank: int, tag: int, into: memoryview) -> Callable[[], None]:
        return self._start(self._group.recv, rank, tag, into)

    def sever(self) -> None:
        """Break the link, which makes all waits on it raise, on this rank and on the others.

        Gloo closes a group's connections when any wait times out, so this lets a receive time out.
        """
        # Try every rank: a receive from a disconnected rank fails at once, without timing out.
        for interface, index in self._connections():
            with suppress(RuntimeError):
                probe = bytes_as_tensor(bytearray(1))
                self._group.recv([probe], index, _SEVER_TAG + interface).wait(timedelta(milliseconds=1))

    def _greet(self) -> None:
        """Exchange a byte over every connection.

        With TORCH_GLOO_LAZY_INIT, gloo makes a connection at its first use, and holds a lock while it waits
        for the other rank. If that happened later, and that rank had died, `sever` would wait for the lock.
        """
        works = [
            method([bytes_as_tensor(bytearray(1))], index, _GREETING_TAG + interface)
            for interface, index in self._connections()
            for method in (self._group.send, self._group.recv)
        ]
        for work in works:
            work.wait()

    def _connections(self) -> list[tuple[int, int]]:
        others = [index for index in range(len(self.ranks)) if index != self._group.rank()]
        return [(interface, index) for interface in self._interfaces for index in others]

    def _start(self, method: Callable[..., Any], rank: int, tag: int, buffer: Buffer) -> Callable[[], None]:
        if not len(buffer):
            return lambda: None
        with self._reporting_loss_of(rank):
            work = method([bytes_as_tensor(buffer)], self._index[rank], tag)

        def wait() -> None:
            with self._reporting_loss_of(rank):
                work.wait(_FOREVER)

        return wait

    @contextmanager
    def _reporting_loss_of(self, rank: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise CoordinationError(
                f"Lost the connection to rank {rank}. It has died or cannot be reached; restart the job."
            ) from error
