"""Listing the steps of a Checkpointer's roots as a collective, so that all ranks get the same result."""

import secrets
from collections.abc import Sequence
from functools import partial

import msgspec
from msgspec import Struct

from shardkeep.checkpointer.history import Step, Timeline, union
from shardkeep.checkpointer.listing import list_steps
from shardkeep.checkpointer.root import Root
from shardkeep.coordinator.group import Coordinator
from shardkeep.errors import BackendError
from shardkeep.planner.ranks import describe
from shardkeep.system.interrupts import interrupts_deferred


class View(Struct, frozen=True):
    """What is found in one root."""

    steps: list[Step] = []
    """The steps, in ascending order."""
    epoch: int = 0
    """The epoch of the root's latest writer."""
    other_folders: list[str] = []


_decode_views = msgspec.msgpack.Decoder(list[View]).decode


class Discovery(Struct, frozen=True):
    views: list[View]
    """One view for each root."""
    name: str = ""
    """A random name, the same on every rank and new for each discovery."""

    @property
    def everything(self) -> list[Step]:
        return [step for view in self.views for step in view.steps]

    @property
    def timeline(self) -> Timeline:
        return Timeline.of(self.everything)

    def numbers(self) -> list[int]:
        """The steps that are committed in any root, and not superseded."""
        return sorted({step.number for step in self.timeline.live(self.everything)})


@interrupts_deferred()
def discover(
    coordinator: Coordinator,
    roots: Sequence[Root],
    *,
    collective: bool = True,
    exact: bool = False,
    wanted: int | None = None,
) -> Discovery:
    """Collective: list the roots. Rank 0 lists a shared root, and each rank lists its own node's disk.

    `exact` and `wanted` are passed to `list_steps`.
    """
    action = f"list the steps in {' and '.join(root.label for root in roots)}"
    with coordinator.begin(action, roots[0].timeout, collective=collective) as operation:

        def look(root: Root) -> View:
            listing = list_steps(root, operation, exact=exact, wanted=wanted)
            return View(listing.steps, listing.epoch, listing.other_folders)

        def decide(messages: list[bytes]) -> bytes:
            nodes = [_decode_views(message) for message in sorted(set(messages))]
            views = [
                look(root) if root.shared else _joined([node[index] for node in nodes])
                for index, root in enumerate(roots)
            ]
            # Sealing defers a Ctrl-C until the operation ends. A rank that left now would miss the save that
            # the other ranks start next.
            operation.seal()
            return msgspec.msgpack.encode(Discovery(views, secrets.token_hex(8)))

        def require_one_view(root: Root, messages: list[bytes]) -> bytes:
            """Raise if only other ranks see a step. Return a non-empty reply if rank 0 now sees it too."""
            seeing = [rank for rank, message in enumerate(messages) if message[0]]
            if seeing and not _any_committed(look(root)):
                raise BackendError(
                    f"Rank 0 finds no checkpoint in {root.uri}, but there is one on {describe(seeing)}. "
                    "Every rank must reach the same storage there. Check that it is mounted on every node."
                )
            return b"again" if seeing else b""

        mine = msgspec.msgpack.encode([View() if root.shared else look(root) for root in roots])
        discovery = msgspec.msgpack.decode(operation.agree(mine, decide), type=Discovery)
        if operation.size > 1:
            for root, view in zip(roots, discovery.views, strict=True):
                if root.shared and not _any_committed(view):
                    # Rank 0 has found no step. The other ranks look too, in case rank 0 lacks the mount and
                    # training would wrongly start from zero.
                    seen = operation.rank > 0 and _any_committed(look(root))
                    if operation.agree(bytes([seen]), partial(require_one_view, root)):
                        discovery = msgspec.msgpack.decode(operation.agree(mine, decide), type=Discovery)
        return discovery


def _joined(nodes: Sequence[View]) -> View:
    others = sorted({name for node in nodes for name in node.other_folders})
    return View(union(node.steps for node in nodes), max(node.epoch for node in nodes), others)


def _any_committed(view: View) -> bool:
    return any(step.status != "incomplete" for step in view.steps)
