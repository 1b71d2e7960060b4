"""The layer interface: extra copies, kept by wrapping a store."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from shardkeep.backend.format import Workers
from shardkeep.backend.store import Buffer, Store, StoreWrapper

Handler = Callable[[int, bytes], Buffer]
"""Answers a request from another rank. The buffer must stay unchanged until the service ends."""


class Peers(Protocol):
    """Point-to-point requests among some ranks, while all of them serve."""

    def ask(self, rank: int, request: bytes, into: memoryview | None = None) -> memoryview:
        """The answer of `rank`'s handler, received in place when `into` is given. Thread-safe.

        A `CheckpointError` that the handler raises is raised here, and the service goes on.
        """


class Team(Protocol):
    """The ranks of one save or load. Every wait is bounded by the call's timeout."""

    rank: int
    size: int

    def agree(self, message: bytes, decide: Callable[[list[bytes]], bytes]) -> bytes:
        """Collective: rank 0 passes every rank's message to `decide`, and all get the result."""

    def serve(self, ranks: Iterable[int], handler: Handler) -> AbstractContextManager[Peers]:
        """Collective over `ranks`: answer each other's requests until all have left the block."""


@dataclass(frozen=True)
class LayerContext:
    """What a layer's factory is given."""

    store: Store
    options: Mapping[str, Any]
    workers: Workers
    team: Team


class Layer(StoreWrapper):
    """A store with collective steps. Each is called on every rank, in the same order."""

    def __init__(self, context: LayerContext) -> None:
        super().__init__(context.store)
        self.context = context

    def before_write(self) -> None:
        """Before a save looks at the store or writes to it."""

    def before_commit(self) -> None:
        """After this rank has written its objects. The save commits only if this returns everywhere."""

    def after_commit(self) -> None:
        """After rank 0 has committed and tidied."""

    def before_read(self) -> None:
        """Before a load opens the checkpoint."""

    def after_read(self) -> None:
        """After every rank has read what it needs."""
