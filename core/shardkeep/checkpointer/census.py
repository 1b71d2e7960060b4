"""The steps of some roots, as a whole group sees them."""

import secrets
from collections.abc import Sequence
from functools import partial

import msgspec
from msgspec import Struct

from shardkeep.checkpointer.history import Step, Timeline, union
from shardkeep.checkpointer.root import Root
from shardkeep.coordinator.group import Coordinator
from shardkeep.coordinator.interrupts import interrupts_deferred
from shardkeep.coordinator.operation import Operation
from shardkeep.errors import BackendError
from shardkeep.planner.ranks import describe

_decode_views = msgspec.msgpack.Decoder(list[list[Step]]).decode


class Census(Struct, frozen=True):
    steps: list[list[Step]]
    """For each root, ascending."""
    name: str = ""
    """The same on every rank, and new each time."""

    @property
    def everything(self) -> list[Step]:
        return [step for steps in self.steps for step in steps]

    @property
    def timeline(self) -> Timeline:
        return Timeline.of(self.everything)

    def numbers(self) -> list[int]:
        """The steps that are committed in any root, and not superseded."""
        return sorted({step.number for step in self.timeline.live(self.everything)})


@interrupts_deferred()
def take_census(coordinator: Coordinator, roots: Sequence[Root], *, collective: bool = True) -> Census:
    """Rank 0 lists a shared root for all. Of a root on each node's own disk, they take the union."""
    action = f"list the steps in {' and '.join(root.label for root in roots)}"
    with coordinator.begin(action, roots[0].timeout, collective=collective) as operation:

        def decide(messages: list[bytes]) -> bytes:
            views = [_decode_views(message) for message in set(messages)]
            steps = [
                list(_listing(operation, root)) if root.shared else union(view[index] for view in views)
                for index, root in enumerate(roots)
            ]
            # From here Ctrl-C waits. A rank that left now would miss the save that the others go on to.
            operation.seal()
            return msgspec.msgpack.encode(Census(steps, secrets.token_hex(8)))

        mine = msgspec.msgpack.encode([[] if root.shared else _listing(operation, root) for root in roots])
        census = msgspec.msgpack.decode(operation.agree(mine, decide), type=Census)
        if operation.size > 1:
            for root, steps in zip(roots, census.steps, strict=True):
                if root.shared and not _any_committed(steps):
                    # Starting from zero cannot be undone, so it does not rest on one rank's word.
                    seen = operation.rank > 0 and _any_committed(_listing(operation, root))
                    if operation.agree(bytes([seen]), partial(_require_one_view, operation, root)):
                        census = msgspec.msgpack.decode(operation.agree(mine, decide), type=Census)
        return census


def _listing(operation: Operation, root: Root) -> Sequence[Step]:
    return operation.watch(partial(root.list, operation.tick))


def _any_committed(steps: Sequence[Step]) -> bool:
    return any(step.status != "incomplete" for step in steps)


def _require_one_view(operation: Operation, root: Root, messages: list[bytes]) -> bytes:
    """Not empty when a step has been committed since rank 0 looked."""
    seeing = [rank for rank, message in enumerate(messages) if message[0]]
    if seeing and not _any_committed(_listing(operation, root)):
        raise BackendError(
            f"Rank 0 finds no checkpoint in {root.uri}, but there is one on {describe(seeing)}. "
            "Every rank must reach the same storage there. Check that it is mounted on every node."
        )
    return b"again" if seeing else b""
