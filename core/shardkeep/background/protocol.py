"""The messages between a trainer and its worker process.

Each save has a socket of its own. The trainer sends a `Handshake`, the worker answers `READY`, and the
trainer sends a `SaveRequest`. The worker then sends heartbeats (`BEAT`) and log lines (`Logged`), and at the
end a `SaveReport` or an error. Pickle is safe here, because only these two processes hold the sockets.
"""

from __future__ import annotations

import os
import pickle
import select
import socket
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardkeep.system.forks import forks_delayed, keep_file_from_forks

if TYPE_CHECKING:
    from shardkeep.coordinator.worker_group import RankSpec
    from shardkeep.operations.save import PlannedSave
    from shardkeep.reports import Stopwatch

READY, BEAT = "ready", "beat"
NEW_SAVE, STOP = b"s", b"q"
"""Commands on the control socket. `NEW_SAVE` carries the file descriptor of the save's own socket."""
_PREFIX = 8


@dataclass(frozen=True)
class Handshake:
    rank_spec: RankSpec | None
    """None when this rank works alone."""
    number: int
    action: str
    timeout: float


@dataclass(frozen=True)
class TargetSpec:
    """A URI, with everything that affects where it leads, as it was when the save was called."""

    uri: str
    """The URI, with any alias expanded."""
    options: bytes
    """Every option in force, pickled. Aliases and defaults may be registered only in the trainer."""
    folder: str | None
    """The working directory. None when it has been deleted."""
    environment: dict[str, str]


@dataclass(frozen=True)
class SaveRequest:
    target_spec: TargetSpec
    planned: PlannedSave
    """The plan without its tensors. Those are in shared memory, whose descriptor is sent with the message."""
    clock: Stopwatch


@dataclass(frozen=True)
class Logged:
    level: int
    message: str


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Connected sockets that forked children do not get. Close them with `close_socket`."""
    with forks_delayed():
        pair = socket.socketpair()
        for end in pair:
            keep_file_from_forks(end)
    return pair


def close_socket(end: socket.socket) -> None:
    with forks_delayed():
        end.close()


class Connection:
    """One end of a save's socket. Raises `OSError` or `EOFError` when the other end is gone or stuck."""

    def __init__(self, connection: socket.socket, timeout: float | None) -> None:
        connection.settimeout(timeout)
        self._socket = connection
        self._sending = threading.Lock()

    def send(self, payload: bytes, descriptor: int | None = None) -> None:
        with self._sending:
            descriptors = [] if descriptor is None else [descriptor]
            socket.send_fds(self._socket, [len(payload).to_bytes(_PREFIX)], descriptors)
            self._socket.sendall(payload)

    def say(self, message: object) -> None:
        self.send(pickle.dumps(message))

    def has_news(self, timeout: float) -> bool:
        # poll is used because select.select fails on descriptors above 1023.
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return bool(poller.poll(timeout * 1000))

    def receive(self) -> tuple[bytearray, int | None]:
        prefix, descriptors, _, _ = socket.recv_fds(self._socket, _PREFIX, 1)
        try:
            size = int.from_bytes(prefix + self._exactly(_PREFIX - len(prefix)))
            return self._exactly(size), descriptors[0] if descriptors else None
        except BaseException:
            for descriptor in descriptors:
                os.close(descriptor)
            raise

    def hear(self) -> Any:
        return pickle.loads(self.receive()[0])

    def close(self) -> None:
        close_socket(self._socket)

    def _exactly(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self._socket.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return data
