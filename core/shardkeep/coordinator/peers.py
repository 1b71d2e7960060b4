"""Requests and answers among ranks, as the engine sees them."""

from collections.abc import Callable
from typing import Protocol

from shardkeep.interfaces.store import Buffer

Handler = Callable[[int, bytes], Buffer]
"""Answers a request from another rank. The buffer must stay unchanged until the service ends."""


class Peers(Protocol):
    """Point-to-point requests among some ranks, while all of them serve."""

    def ask(self, rank: int, request: bytes, into: memoryview | None = None) -> memoryview:
        """The answer of `rank`'s handler, received in place when `into` is given. Thread-safe.

        A `CheckpointError` that the handler raises is raised here, and the service goes on.
        """
