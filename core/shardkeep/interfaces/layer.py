"""The layer interface: a wrapper around a store that can communicate between ranks, as for replication."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from shardkeep.interfaces.format import Workers
from shardkeep.interfaces.store import Buffer, Store, StoreWrapper


class Channel(Protocol):
    """An ordered, two-way message stream between two ranks. Each end is used by one thread.

    Each `start_` method returns a function that waits for the transfer. Leave the buffer alone until that
    function has returned.
    """

    def start_send(self, data: Buffer) -> Callable[[], None]:
        """Begin to send a message."""

    def start_receive(self, into: memoryview) -> Callable[[], None]:
        """Begin to receive the next message into `into`, which must have exactly the message's size."""

    def send(self, data: Buffer) -> None:
        self.start_send(data)()

    def receive(self, into: memoryview) -> None:
        self.start_receive(into)()


Answer = Callable[[int, bytes, Channel], None]
"""Handles one call in its own thread, given the caller's rank, the request and the channel.

An exception fails the operation.
"""


class Calls(Protocol):
    """Makes calls to ranks inside `RankGroup.listen`. Two ranks connect only if one calls the other."""

    def call(self, rank: int, request: bytes) -> AbstractContextManager[Channel]:
        """Open a channel to `rank`'s `Answer`. Thread-safe. An error in the block fails the operation."""


class RankGroup(Protocol):
    """The ranks of one save or load. The operation's timeout bounds every wait."""

    rank: int
    size: int

    def agree(self, message: bytes, decide: Callable[[list[bytes]], bytes]) -> bytes:
        """Collective: rank 0 passes every rank's message to `decide`, and all get the result."""

    def listen(self, answer: Answer) -> AbstractContextManager[Calls]:
        """Collective: serve calls with `answer` during the block, and yield an object that makes calls.

        Call `agree` after the last call and before leaving the block, so that no rank stops serving too
        early.
        """


Team = RankGroup
"""An alias of `RankGroup`."""


@dataclass(frozen=True)
class LayerContext:
    """What a layer's factory is given."""

    store: Store
    options: Mapping[str, Any]
    workers: Workers
    team: RankGroup
    """An alias of `group`."""

    @property
    def group(self) -> RankGroup:
        """The ranks that take part in this save or load."""
        return self.team


class Layer(StoreWrapper):
    """A store wrapper with hooks that core calls on every rank, in the same order.

    Before the first hook, the layer must show this rank's location unchanged. `close` is called last, even
    after a failure. A hook may block only inside `context.workers` or `context.group`, where the timeout
    applies.
    """

    def __init__(self, context: LayerContext) -> None:
        super().__init__(context.store)
        self.context = context

    def use_base(self, base: "Layer") -> None:
        """Before an incremental save: `base` is this layer at the earlier checkpoint, ready for reading."""

    def before_write(self, overwrite: bool) -> None:
        """Before a save looks at the store or writes to it."""

    def before_commit(self) -> None:
        """After this rank has written its objects. The save commits only if this returns everywhere."""

    def after_commit(self) -> None:
        """After rank 0 has committed and cleaned up. A layer that deferred the commit completes it here."""

    def before_read(self, whole: bool = True) -> None:
        """Before the checkpoint is opened. If `whole` is False, the caller may read only a part of it."""

    def after_read(self) -> None:
        """After every rank of a load has read what it needs."""

    def remove(self) -> None:
        """Delete the layer's objects at this rank's location, the commit marker first. Not collective."""
