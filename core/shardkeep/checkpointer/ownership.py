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
from shardkeep.coordinator.operation import Operation
from shardkeep.errors import CheckpointError, RootTakenOverError
from shardkeep.interfaces.store import ObjectExistsError, ObjectNotStoredError, Store
from shardkeep.operations.fence import Claim, Fence, claim_key, read_claim

_PREDECESSORS = 3


class Owner:
    """One rank's hold on a root, from one look at the root on. One thread at a time may use it.

    `epoch` is the root's at that look. Only the next may be claimed, so a job that has slept through
    another's takeover cannot take the root back. `writer` names the `Checkpointer`.
    """

    def __init__(self, root: Root, epoch: int, writer: str, steps: list[Step]) -> None:
        self.root = root
        self.fence = Fence(root.location, epoch)
        self.holds_root = False
        self.steps = {step.number: step for step in steps}
        """What is known of the root. It is stored as the index."""
        self.read: set[int] = set()
        """The steps that this rank has written or read itself, and does not only know from the index."""
        self.proven = -1
        """The step that the job has last loaded or committed here, or -1. Only below it do steps expire."""
        self._passed_over: list[Step] = []
        self._has_failed = False
        self._first_epoch = epoch + 1
        self.has_pruned = False
        """Since the takeover. Until then, the writer before may have left steps that have expired."""
        self.abandoned: set[int] = set()
        """The steps whose uncommitted saves are known to have ended, and can be deleted."""
        self.index = RootIndex()
        self._writer = writer
        self._older_indexes = False

    def note_restore(self, number: int, steps: list[Step], *, loaded_here: bool) -> None:
        self.proven = number if loaded_here else -1
        # The restore may have found this root's copy of the step damaged, too.
        self._passed_over = [step for step in steps if step.number >= number]

    def require_first_claim(self, parent: Operation | None) -> set[str]:
        """From any thread: claim the root, and return the last few writers that this one has replaced.

        Raises `RootTakenOverError` if another writer is the newest.
        """

        def claim(store: Store) -> set[str]:
            self._claim(store, self._first_epoch)
            self._require_ours(store, latest_epoch(store))
            earlier = range(max(self._first_epoch - _PREDECESSORS, 1), self._first_epoch)
            # A node's disk lacks the claims of the epochs that it has missed.
            found = (read_claim(store, epoch) for epoch in earlier if store.stat(claim_key(epoch)))
            return {claim.writer for claim in found if claim}

        return self.root.run("take over", claim, parent)

    def take_over(self, parent: Operation | None, replacing: Collection[str] = ()) -> None:
        """Raises `RootTakenOverError` if a writer has come first that is not among `replacing`."""

        def skip_replaced(store: Store) -> int:
            epoch = self.fence.epoch
            while store.stat(claim_key(epoch + 1)) and (claim := read_claim(store, epoch + 1)):
                if claim.writer not in replacing:
                    break
                epoch += 1
            return epoch

        if replacing:
            self.fence = Fence(self.root.location, self.root.run("take over", skip_replaced, parent))
        try:
            self._take_over(parent)
        except RootTakenOverError:
            raise
        except ObjectNotStoredError:
            # The disk may be so full of a killed save that not even a claim fits.
            for number in list_steps(self.root, parent, exact=False).index.begun.values():
                self.root.clear(Step(number, "incomplete"), time.time(), self.fence, parent)
            self._take_over(parent)

    def begin(self, number: int, attempt: str, parent: Operation) -> bool:
        """Record a save before it writes anything. Returns whether its number was used before."""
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
            # Only the manifest says whether this node has the step, and what rank 0 noted in it.
            self.steps.pop(step.number, None)
        self.read.add(step.number)
        self.proven = step.number
        if step.notes.repeated:
            # The format has not deleted what the step held before, if its manifest was damaged.
            self.abandoned.add(step.number)
        else:
            self.abandoned.discard(step.number)
        self.index.latest = step.number
        del self.index.begun[step.notes.attempt]

    def note_failure(self, number: int) -> None:
        self._has_failed = True
        if self.root.shared:
            self.holds_root = False
        else:
            # Nodes cannot change their epoch together, and the layer's commits never share a name.
            self.abandoned.add(number)

    def remove_older_indexes(self) -> None:
        if self._older_indexes:
            with suppress(CheckpointError):
                self.root.run("prune", lambda store: remove_indexes_before(store, self.fence.epoch), None)
                self._older_indexes = False

    def _take_over(self, parent: Operation | None) -> None:
        self.root.run("take over", lambda store: self._claim(store, self.fence.epoch + 1), parent)
        self.fence = Fence(self.root.location, self.fence.epoch + 1)
        if self.root.shared:
            listing = list_steps(self.root, parent, exact=False)
            self.root.run("take over", self.fence.check, parent)
            self.steps = {step.number: step for step in listing.steps}
            self.index = replace(listing.index, highest=max([listing.index.highest, *self.steps]))
            ended = [self._end(attempt, number, parent) for attempt, number in [*self.index.begun.items()]]
            self.abandoned |= {*self.index.abandoned, *(number for number in ended if number is not None)}
            # A step that was committed and no longer is has been pruned, perhaps only in part.
            were, are = (
                {s.number for s in steps if s.status == "committed"}
                for steps in (self.index.steps, listing.steps)
            )
            self.abandoned |= were - are
            self._store_index(parent)
            if self._has_failed:
                self._prove_newest(parent)
            self._older_indexes = self.fence.epoch > 1
        self.holds_root, self.has_pruned = True, False

    def _claim(self, store: Store, epoch: int) -> None:
        data = msgspec.json.encode(Claim(self._writer, socket.gethostname(), os.getpid(), time.time()))
        if not self.root.shared and (local := latest_epoch(store)) + 1 < epoch:
            # This node has missed some epochs. Its last writer checks only for the number after its own.
            store.put(claim_key(local + 1), [data], size=len(data))
        with suppress(ObjectExistsError):
            store.put(claim_key(epoch), [data], size=len(data), exclusive=True)
        # A claim that is there may be ours: from another rank of this node, or a put whose reply was lost.
        # And a store with no exclusive put lets a second claim replace the first.
        self._require_ours(store, epoch)

    def _require_ours(self, store: Store, epoch: int) -> None:
        claim = read_claim(store, epoch)
        if claim is None or claim.writer != self._writer:
            Fence(self.root.location, epoch - 1).check(store)

    def _prove_newest(self, parent: Operation | None) -> None:
        """After a failure, a step that has committed unseen may fill the disk, with the one before."""
        steps = list(self.steps.values())
        live = [step for step in Timeline.of(steps).live(steps) if step.status == "committed"]
        newest = max(live, key=lambda step: step.number, default=None)
        unproven = (
            newest and newest.number > self.proven and not any(map(newest.is_same_save, self._passed_over))
        )
        if newest and unproven and self.root.is_whole(newest, parent):
            self.proven = newest.number

    def _end(self, attempt: str, number: int, parent: Operation | None) -> int | None:
        """Settle a save of an earlier epoch. Returns its step, if the leftovers there can now be deleted."""
        step = self.steps.get(number)
        if step and step.status == "unreadable":
            return None
        del self.index.begun[attempt]
        if step and step.status == "committed" and step.notes.attempt == attempt:
            self.index.latest = number
            # Its writer may have stopped before it had protected the commit.
            protected = not step.notes.repeated or self.root.reaffirm(step, self.fence, parent)
            return number if protected else None
        if step and step.status != "incomplete" and not self.root.reaffirm(step, self.fence, parent):
            return None
        self.index.cancelled.add(attempt)
        return number

    def _store_index(self, parent: Operation | None) -> None:
        # Several ranks share a node's disk, and it holds few steps, so it has no index.
        if self.root.shared:
            index = replace(
                self.index, steps=list(self.steps.values()), abandoned=self.abandoned & self.steps.keys()
            )
            self.root.run("save to", lambda store: write_index(store, self.fence.epoch, index), parent)
