"""The layer interface: extra copies, kept by wrapping a store."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from shardkeep.interfaces.format import Workers
from shardkeep.interfaces.store import Buffer, Store, StoreWrapper


class Channel(Protocol):
    """Ordered messages between the two ends of one call, for one thread at each end.

    A `start_` method returns a function that waits for the message. Until then its buffer is in use.
    """

    def start_send(self, data: Buffer) -> Callable[[], None]:
        """Begin to send a message."""

    def start_receive(self, into: memoryview) -> Callable[[], None]:
        """Begin to receive, in place, the next message, which has exactly this size."""

    def send(self, data: Buffer) -> None:
        self.start_send(data)()

    def receive(self, into: memoryview) -> None:
        self.start_receive(into)()


Answer = Callable[[int, bytes, Channel], None]
"""Takes a call, in a thread of its own, given the caller and its request. An error fails the operation."""


class Calls(Protocol):
    """Calls to ranks that listen. Only ranks that call each other get connected."""

    def call(self, rank: int, request: bytes) -> AbstractContextManager[Channel]:
        """A channel to `rank`'s `Answer`. Thread-safe. An exception in the block fails the operation."""


class Team(Protocol):
    """The ranks of one save or load. Every wait is bounded by the call's timeout."""

    rank: int
    size: int

    def agree(self, message: bytes, decide: Callable[[list[bytes]], bytes]) -> bytes:
        """Collective: rank 0 passes every rank's message to `decide`, and all get the result."""

    def listen(self, answer: Answer) -> AbstractContextManager[Calls]:
        """Collective: take calls and make them. An `agree` must come between the last call and the end."""


@dataclass(frozen=True)
class LayerContext:
    """What a layer's factory is given."""

    store: Store
    options: Mapping[str, Any]
    workers: Workers
    team: Team


class Layer(StoreWrapper):
    """A store with collective steps. Each is called on every rank, in the same order.

    Until the first step it shows this rank's location as it is. `close` follows the last, even a failed one.
    A step blocks only inside `workers` or `team`, where the timeout can see it.
    """

    def __init__(self, context: LayerContext) -> None:
        super().__init__(context.store)
        self.context = context

    def before_write(self, overwrite: bool) -> None:
        """Before a save looks at the store or writes to it."""

    def before_commit(self) -> None:
        """After this rank has written its objects. The save commits only if this returns everywhere."""

    def after_commit(self) -> None:
        """After rank 0 has committed and tidied. A layer that has held that commit back completes it here."""

    def before_read(self, whole: bool = True) -> None:
        """Before the checkpoint is opened. Without `whole`, a part of it may be all that is needed."""

    def after_read(self) -> None:
        """After every rank of a load has read what it needs."""

    def remove(self) -> None:
        """Not collective: delete what the layer keeps at this rank's location, its commit first."""
