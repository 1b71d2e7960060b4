"""Being the one writer of a root.

A writer takes a root over by storing the next claim with an exclusive put. Every older writer checks for
that claim before each commit and delete, and stops. It may already have passed the check, though, so one
request of it can still arrive at any time. Three rules make that request harmless:

1. Before it writes a step, a writer records the step in its index, and then checks that it is still the
   newest. So its successor knows of every commit that may still arrive.
2. The successor deletes the objects of those saves, and marks them as cancelled. If the step has an earlier
   commit, the successor first has the format reaffirm that commit under the new epoch.
3. A save at a number that was used before is marked as `repeated`, and the format commits it in a way that
   a late put or delete of the manifest does not undo.

A writer whose own save has failed takes the root over again, since that save's last request may arrive too.
"""

import os
import socket
import time
from collections.abc import Collection
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from shardkeep.checkpointer.history import Step, Timeline
from shardkeep.checkpointer.index import RootIndex, latest_epoch, remove_indexes_before, write_index
from shardkeep.checkpointer.listing import list_steps
from shardkeep.checkpointer.root import Root
from shardkeep.checkpointer.step_removal import clear_unfinished
from shardkeep.coordinator.operation import Operation
from shardkeep.errors import BackendError, CheckpointError, RootTakenOverError
from shardkeep.interfaces.store import ObjectExistsError, ObjectNotFoundError, ObjectNotStoredError, Store
from shardkeep.operations.fence import Claim, Fence, claim_key, read_claim

_PREDECESSORS = 3


class Owner:
    """One rank's ownership of a root, from one restore until the next. One thread at a time may use it.

    `epoch` is the root's latest epoch at that restore. Only the next epoch may be claimed, so a job that was
    frozen during another's takeover cannot take the root back. `writer` names the `Checkpointer`.
    """

    def __init__(self, root: Root, epoch: int, writer: str, steps: list[Step]) -> None:
        self.root = root
        self.fence = Fence(root.location, epoch)
        self.holds_root = False
        self.steps = {step.number: step for step in steps}
        """The root's steps as this writer knows them, by number. They are stored in the index."""
        self.read: set[int] = set()
        """The steps whose manifests this rank has written or read. It knows the rest from the index."""
        self.proven = -1
        """The step that the job last loaded or committed here, or -1. Newer live steps never expire."""
        self._passed_over: list[Step] = []
        self._may_prove = False
        self._epoch_at_restore = epoch
        self.has_pruned = False
        """Whether a prune has run since the takeover. The previous writer may have left expired steps."""
        self.has_failed = False
        """Whether a save has failed. The disk may be full, so leftovers are then searched for more widely."""
        self.abandoned: set[int] = set()
        """The steps whose uncommitted saves are known to have ended, and can be deleted."""
        self.index = RootIndex()
        self._writer = writer
        self._older_indexes = False

    def note_restore(self, loaded: int, passed_over: list[Step]) -> None:
        """`loaded` is the restored step if it came from this root, and otherwise -1."""
        self.proven, self._passed_over, self._may_prove = loaded, passed_over, True

    def prove_newest(self, parent: Operation | None) -> None:
        """Make the newest step `proven` if it is whole, so that the steps before it can expire.

        That is needed if the job restored from the other root, or if a save that raised has committed all
        the same. A plain save is never proven, nor a step that the restore found damaged or rolled back past.
        """
        steps = list(self.steps.values())
        live = [
            step
            for step in Timeline.of(steps).live(steps)
            if step.status == "committed" and step.notes.attempt
        ]
        newest = max(live, key=lambda step: step.number, default=None)
        if newest is None or newest.number <= self.proven or not (self._may_prove and self.root.shared):
            return
        if not any(map(newest.is_same_save, self._passed_over)) and self.root.is_whole(newest, parent):
            self.proven = newest.number

    def require_first_claim(self, parent: Operation | None) -> set[str]:
        """From any thread: claim the root, and return the last few writers that this one has replaced.

        Raises `RootTakenOverError` if another writer is the newest.
        """

        def claim(store: Store) -> set[str]:
            epoch = self._claim_after(store, self._epoch_at_restore, ())
            latest = latest_epoch(store)
            if _writer_of(store, latest) != self._writer:
                Fence(self.root.location, latest - 1).check(store)
            return {_writer_of(store, earlier) for earlier in range(max(epoch - _PREDECESSORS, 1), epoch)}

        return self.root.run("take over", claim, parent)

    def take_over(self, parent: Operation | None, replacing: Collection[str] = ()) -> None:
        """Claim the next epoch, and settle the unfinished saves of earlier ones.

        Raises `RootTakenOverError` if another writer has claimed it first, unless that one is in `replacing`.
        """
        try:
            self._take_over(parent, replacing)
        except RootTakenOverError:
            raise
        except ObjectNotStoredError:
            # The leftovers of a killed save may fill the disk so that not even the claim fits.
            for number in list_steps(self.root, parent, exact=False).index.begun.values():
                clear_unfinished(self.root, Step(number, "incomplete"), time.time(), self.fence, parent)
            self._take_over(parent, replacing)

    def begin(self, number: int, attempt: str, parent: Operation) -> bool:
        """Record a save in the index before it writes. Return whether its step number was used before."""
        repeated = self.root.shared and number <= self.index.highest
        self.index.begun[attempt] = number
        self.index.highest = max(self.index.highest, number)
        self._store_index(parent)
        self.root.run("save to", self.fence.check, parent)
        return repeated

    def note_commit(self, step: Step) -> None:
        if self.root.shared:
            self.steps[step.number] = step
        else:
            # On a node's own disk the step is read back, since only rank 0 knows the committed notes.
            self.steps.pop(step.number, None)
        self.read.add(step.number)
        self.proven = step.number
        if step.notes.repeated:
            # If the step replaced a damaged manifest, the format could not find and delete the old objects.
            self.abandoned.add(step.number)
        else:
            self.abandoned.discard(step.number)
        self.index.latest = step.number
        del self.index.begun[step.notes.attempt]

    def note_failure(self, number: int) -> None:
        self._may_prove = self.has_failed = True
        if self.root.shared:
            self.holds_root = False
        else:
            # Nodes cannot agree on a new epoch here, and need none: the peer layer never reuses a name.
            self.abandoned.add(number)

    def remove_older_indexes(self) -> None:
        if self._older_indexes:
            with suppress(CheckpointError):
                self.root.run("prune", lambda store: remove_indexes_before(store, self.fence.epoch), None)
                self._older_indexes = False

    def _take_over(self, parent: Operation | None, replacing: Collection[str]) -> None:
        epoch = self.root.run(
            "take over", lambda s: self._claim_after(s, self.fence.epoch, replacing), parent
        )
        self.fence = Fence(self.root.location, epoch)
        if self.root.shared:
            listing = list_steps(self.root, parent, exact=False)
            self.root.run("take over", self.fence.check, parent)
            self.steps = {step.number: step for step in listing.steps}
            self.index = replace(listing.index, highest=max([listing.index.highest, *self.steps]))
            # After a failure, cancelled saves are cleared again, since a delayed put may be filling the disk.
            again = {a: n for a, n in self.index.cancelled.items() if self.has_failed and n in self.steps}
            ended = [self._end(*save, parent) for save in (self.index.begun | again).items()]
            self.abandoned |= {*self.index.abandoned, *(number for number in ended if number is not None)}
            # A step that is committed in the index but not in the listing may have been only partly pruned.
            were, are = (
                {s.number for s in steps if s.status == "committed"}
                for steps in (self.index.steps, listing.steps)
            )
            self.abandoned |= were - are
            self._store_index(parent)
            self._older_indexes = self.fence.epoch > 1
        self.holds_root, self.has_pruned = True, False

    def _claim_after(self, store: Store, epoch: int, replacing: Collection[str]) -> int:
        """Claim the first free epoch after `epoch`, and return it. Only claims of `replacing` are skipped."""
        data = msgspec.json.encode(Claim(self._writer, socket.gethostname(), os.getpid(), time.time()))
        if not self.root.shared and (local := latest_epoch(store)) < epoch:
            # This node has missed some epochs. The number after its own latest is claimed too, because that
            # is the one that its last writer checks.
            store.put(claim_key(local + 1), [data], size=len(data))
        first, is_first_claim = epoch, epoch == self._epoch_at_restore
        while True:
            epoch += 1
            with suppress(ObjectExistsError):
                store.put(claim_key(epoch), [data], size=len(data), exclusive=True)
            # The claim is read back. An existing one may be ours, from another rank of this node or from a
            # put whose reply was lost. And on a store with no exclusive put, another may have replaced ours.
            writer = _writer_of(store, epoch)
            if writer == self._writer:
                return epoch
            # The writer at the time of the restore claims a new epoch after each of its failed saves.
            if not writer or not (
                writer in replacing or (is_first_claim and writer == _writer_of(store, first))
            ):
                Fence(self.root.location, epoch - 1).check(store)
                raise BackendError(f"{store.where(claim_key(epoch))} was written, but cannot be read back.")

    def _end(self, attempt: str, number: int, parent: Operation | None) -> int | None:
        """Settle a save of an earlier epoch. Returns its step, if the leftovers there can now be deleted."""
        step = self.steps.get(number)
        if step and step.status == "unreadable":
            return None
        self.index.begun.pop(attempt, None)
        if step and step.status == "committed" and step.notes.attempt == attempt:
            self.index.latest = number
            # The save has committed, but its writer may have died before it stored the epoch copy.
            protected = not step.notes.repeated or self.root.reaffirm(step, self.fence, parent)
            return number if protected else None
        if step and step.status != "incomplete" and not self.root.reaffirm(step, self.fence, parent):
            return None
        self.index.cancelled[attempt] = number
        return number

    def _store_index(self, parent: Operation | None) -> None:
        # A node's own disk has no index: several ranks would write it at once, and it holds few steps.
        if self.root.shared:
            index = replace(
                self.index, steps=list(self.steps.values()), abandoned=self.abandoned & self.steps.keys()
            )
            self.root.run("save to", lambda store: write_index(store, self.fence.epoch, index), parent)


def _writer_of(store: Store, epoch: int) -> str:
    """Return who holds an epoch. Empty if its claim is damaged, or absent as on a node that missed it."""
    with suppress(ObjectNotFoundError):
        if claim := read_claim(store, epoch):
            return claim.writer
    return ""
