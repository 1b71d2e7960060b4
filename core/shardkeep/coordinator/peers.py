"""The request-and-reply interface of `Operation.serve`. `rpc` implements it."""

from collections.abc import Callable
from typing import Protocol

from shardkeep.interfaces.store import Buffer

Handler = Callable[[int, bytes], Buffer]
"""Returns the reply, given the asking rank and its request. The reply must not change until `serve` ends."""


class Peers(Protocol):
    """Sends requests to the other ranks of an `Operation.serve` block."""

    def ask(self, rank: int, request: bytes, into: memoryview | None = None) -> memoryview:
        """Return the reply of `rank`'s handler, received directly into `into` if given. Thread-safe.

        A `CheckpointError` that the handler raises is raised here, and `rank` keeps answering requests.
        """
