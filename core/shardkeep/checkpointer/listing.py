"""Listing the steps of a root, while a trainer may be committing and pruning there."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from shardkeep.checkpointer.history import Step, Timeline
from shardkeep.checkpointer.index import RootIndex, latest_epoch, read_index
from shardkeep.checkpointer.root import Root
from shardkeep.coordinator.operation import Operation
from shardkeep.errors import BackendError

_MAX_PASSES = 20


@dataclass(frozen=True)
class Listing:
    steps: list[Step]
    """Every folder that is named like a step and holds something, ascending."""
    epoch: int
    """The epoch of the root's latest writer."""
    index: RootIndex
    other_folders: list[str]


def list_steps(
    root: Root, parent: Operation | None = None, *, exact: bool = True, wanted: int | None = None
) -> Listing:
    """List a root's steps. With `exact`, every step's manifest is read.

    Without it, only those are read that can affect a restore: the newest live step, all above it,
    and `wanted`. The other steps come from the root's index.
    """
    epoch = root.run("list the steps in", latest_epoch, parent)
    index = (
        root.run("list the steps in", lambda s: read_index(s, epoch), parent) if root.shared else RootIndex()
    )
    # A step that was incomplete is read again, because a delayed commit may have completed it since.
    remembered = {
        step.number: step for step in index.steps if step.status != "incomplete" or not step.removable
    }
    # The last steps that the index names are read even if a cached listing does not show them yet.
    recent = {number for number in (index.latest, *index.begun.values()) if number >= 0}
    read: dict[int, Step | None] = {}
    before = None
    for _ in range(_MAX_PASSES):
        listed, others = root.folders(parent)
        numbers = sorted({*listed, *recent})
        unread = {n for n in numbers if exact or n in recent or n == wanted or n not in remembered}
        while True:
            read |= root.examine(unread - read.keys(), index.cancelled, parent)
            # A step that is neither listed nor readable is taken as pruned, unless it would be the newest.
            steps = [
                step
                for step in _merged(numbers, read, remembered)
                if step.status != "unreadable" or step.number in listed or step.number == numbers[-1]
            ]
            newest = _newest(steps)
            unread = {step.number for step in steps if step.number >= newest}
            if unread <= read.keys():
                break
        # A listed step with no commit may have been pruned just now, after a newer commit that this pass has
        # missed. So the pass is repeated until two in a row agree.
        doubtful = [n for n in listed if n > newest and (not (s := read.get(n)) or s.status == "incomplete")]
        if not doubtful or (listed, doubtful) == before:
            return Listing(steps, epoch, index, others)
        before = listed, doubtful
        read = _without(read, doubtful)
    raise BackendError(f"The steps in {root.uri} are pruned faster than they are read. Keep more.")


def _merged(
    numbers: list[int], read: Mapping[int, Step | None], remembered: Mapping[int, Step]
) -> list[Step]:
    steps = []
    for number in numbers:
        old = remembered.get(number)
        if step := read.get(number, old):
            # An unreadable step keeps the rollbacks that the index has for it. Otherwise the steps that it
            # superseded would be restored in its place.
            steps.append(replace(step, notes=old.notes) if old and step.status == "unreadable" else step)
    return steps


def _newest(steps: list[Step]) -> int:
    live = Timeline.of(steps).live(steps)
    return max((step.number for step in live if step.status == "committed"), default=-1)


def _without(read: Mapping[int, Step | None], numbers: Collection[int]) -> dict[int, Step | None]:
    return {number: step for number, step in read.items() if number not in numbers}
