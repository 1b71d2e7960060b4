"""Links: Shardkeep's own gloo groups, which carry the point-to-point messages of `rpc`."""

from __future__ import annotations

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
_SEVER_TAG = 0
"""No message is ever sent with this tag."""


class _Rendezvous(dist.Store):
    """The store through which the ranks of a new link exchange addresses: a prefix of the group's store.

    `wait` polls and calls `check_operation`, because the real store's `wait` would block the shared client
    and could not be ended when the operation fails. A separate client for each link would cost the store a
    connection, and this rank a DNS query that can take seconds.
    """

    def __init__(self, store: Any, prefix: str, check_operation: Callable[[], None]) -> None:
        super().__init__()
        self._store = dist.PrefixStore(prefix, store)
        self.check_operation = check_operation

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


class Link:
    """A gloo group among `ranks`. Unlike `new_group`, creating one involves no rank outside `ranks`."""

    def __init__(
        self, store: Any, prefix: str, ranks: tuple[int, ...], rank: int, operation: Operation
    ) -> None:
        self.ranks = ranks
        self._index = {member: index for index, member in enumerate(ranks)}
        self._rendezvous = _Rendezvous(store, prefix, operation.raise_if_failed)
        timeout = timedelta(seconds=2 * operation.timeout + 5)
        try:
            self._group: Any = dist.ProcessGroupGloo(self._rendezvous, self._index[rank], len(ranks), timeout)
        except RuntimeError as error:
            operation.raise_if_failed()
            reason = str(error).partition("\n")[0]
            raise CoordinationError(
                f"Rank {rank} could not connect to {describe(set(ranks) - {rank})} ({reason}). If the host "
                "name does not lead to the network between the nodes, set GLOO_SOCKET_IFNAME."
            ) from error
        # Later operations reuse the link, so drop its reference to this operation.
        self._rendezvous.check_operation = lambda: None

    def start_send(self, rank: int, tag: int, data: Buffer) -> Callable[[], None]:
        """Start a send and return a function that waits for it. Gloo drops a send that is not waited for."""
        return self._start(self._group.send, rank, tag, data)

    def start_receive(self, rank: int, tag: int, into: memoryview) -> Callable[[], None]:
        return self._start(self._group.recv, rank, tag, into)

    def sever(self) -> None:
        """Break the link, which makes all waits on it raise, on this rank and on the others.

        Gloo closes a group's connections when any wait times out, so this lets a receive time out.
        """
        for index in range(len(self.ranks)):
            # Try every rank: a receive from a disconnected rank fails at once, without timing out.
            if index != self._group.rank():
                with suppress(RuntimeError):
                    probe = bytes_as_tensor(bytearray(1))
                    self._group.recv([probe], index, _SEVER_TAG).wait(timedelta(milliseconds=1))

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
