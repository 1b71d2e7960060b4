"""The key-value stores that the inner ranks of the tree host, and the clients of one of them.

Each is a `torch.distributed.TCPStore`. Its server is a thread that needs no GIL, so it answers while the rank
trains.
"""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from typing import Any

from shardkeep.coordinator.kv import KeyValueStore
from shardkeep.errors import CoordinationError

Address = tuple[str, int]
LOOPBACK = "127.0.0.1"
CONNECT_TIMEOUT = 10.0
_WITH_LOOKUP = timedelta(minutes=2)
"""For torch's own connect, which also waits for a reverse DNS lookup. That can take many seconds."""
_FOREVER = timedelta(days=20)
"""Disables the client's timeout, since `Operation.check` detects stalls. It must fit 31 bits, in ms."""


def start_server(*, public: bool) -> Any:
    """Return a new store on a free port. Unless it is `public`, only this host can reach it."""
    from torch.distributed import TCPStore

    from shardkeep.tensors.torch_private import LIBUV_TAKES_A_SOCKET

    if public:
        return TCPStore(LOOPBACK, 0, is_master=True, wait_for_workers=False)
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=LIBUV_TAKES_A_SOCKET,
    )


def connect(address: Address, timeout: float) -> Any:
    from torch.distributed import TCPStore

    # torch retries a refused connection until its timeout, and logs each attempt. This fails at once.
    socket.create_connection(address, timeout).close()
    client = TCPStore(*address, is_master=False, timeout=_WITH_LOOKUP, wait_for_workers=False)
    client.set_timeout(_FOREVER)
    return client


def host_of(job_store: Any) -> str:
    """Return this host's address on the network that leads to the job's store, or else its name."""
    from shardkeep.tensors.torch_private import innermost_store

    server = innermost_store(job_store)
    with suppress(AttributeError, OSError):
        family, kind, _, _, address = socket.getaddrinfo(server.host, server.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            # Connecting a datagram socket only looks up the route, and sends nothing.
            probe.connect(address)
            if not (host := probe.getsockname()[0]).startswith(("127.", "::1")):
                return str(host)
    return socket.gethostname()


class HostedStore:
    """The store of `rank`. A client serves one request at a time, so each thread borrows its own."""

    def __init__(self, rank: int, address: Address) -> None:
        self.rank = rank
        self.address = address
        self._idle: list[_Client] = []
        self._pieces: dict[str, int] = {}

    @contextmanager
    def client(self, connect_timeout: float = CONNECT_TIMEOUT) -> Iterator[KeyValueStore]:
        """Lend a client whose `get` waits for its keys. No request has a timeout."""
        try:
            client = self._idle.pop()
        except IndexError:
            client = _Client(self, self._pieces, connect_timeout)
        try:
            yield client
        except CoordinationError:
            # The other connections are probably broken too. Later requests make new ones.
            self._idle.clear()
            raise
        self._idle.append(client)


class _Client(KeyValueStore):
    def __init__(self, hosted: HostedStore, pieces: dict[str, int], connect_timeout: float) -> None:
        super().__init__(None, hosted.rank)
        self._address = hosted.address
        self._pieces = pieces
        self._connect_timeout = connect_timeout

    @cached_property
    def store(self) -> Any:
        return self._call(connect, self._address, self._connect_timeout)

    def _call(self, method: Callable[..., Any], *arguments: object) -> Any:
        try:
            return method(*arguments)
        except (RuntimeError, OSError) as error:
            reason = str(error).partition("\n")[0]
            raise CoordinationError(
                f"Lost the connection to rank {self._rank} at {self._address[0]} ({reason}). It has died or "
                "cannot be reached."
            ) from error
