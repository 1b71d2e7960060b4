"""Deletes one step of a root, or the unfinished saves in its folder."""

import math
import os
from contextlib import suppress

import msgspec

from shardkeep.checkpointer.history import Step
from shardkeep.checkpointer.root import Root, read_step, stored_objects
from shardkeep.coordinator.operation import Operation
from shardkeep.errors import RootTakenOverError
from shardkeep.interfaces.format import StoredObjects
from shardkeep.interfaces.store import ObjectNotStoredError, Store
from shardkeep.operations.fence import Fence
from shardkeep.operations.marks import append_marks, log_keys, marks_among, read_marks, temporaries_among
from shardkeep.operations.session import Session


def remove_step(
    root: Root,
    number: int,
    expected: Step | None = None,
    fence: Fence | None = None,
    parent: Operation | None = None,
    before: float = math.inf,
) -> int | None:
    """Delete a step, committed or not: its commit first, and nothing that its format did not write.

    Return its size. If the folder no longer holds the `expected` save, or its marks have changed,
    delete nothing and return None.
    An uncommitted save that has written since `before` stays, since it may be about to commit.
    """

    def remove(session: Session) -> int | None:
        # The store's answers are recorded and replayed, so the delete applies to the checked save.
        session.store.start()
        size = 0
        if expected:
            # A layer that has been read from hides the bare location, so it gets a session of its own.
            now = root.look(session.operation, number, ()) if root.layered else read_step(session, number, ())
            if now is None or not expected.is_same_save(now):
                return None
            size = now.bytes
        with session.fenced(fence, root.target):
            marks = _close_marks(root, session, expected)
            if marks is None:
                return None
            session.layer.remove()
            found = stored_objects(session)
            if expected:
                # With no layer, this replays the format's own listing and costs no request.
                listing = (session.meter if root.layered else session.store).list(recursive=False)
                marks += temporaries_among((info.key for info in listing), expected.save)
            session.store.delete(found.markers)
            # Marks are stored with no layer, so through one they need a request of their own.
            own, apart = ([], marks) if root.layered else (marks, [])
            session.store.delete([*found.data, *_ended_saves(found, before), *own])
            session.meter.delete(apart)
        return size

    return root.within(f"prune {root.uri_of(number)}", f"step-{number}", remove, parent)


def clear_unfinished(
    root: Root, step: Step, before: float, fence: Fence | None = None, parent: Operation | None = None
) -> bool:
    """Delete the uncommitted saves of a step that have not written since `before`, if there are any."""
    if step.status == "incomplete" and step.notes.attempt:
        # An incomplete step with notes is the late manifest of a cancelled save. All of it is removed.
        as_stored = msgspec.structs.replace(step, status="committed")
        return remove_step(root, step.number, as_stored, fence, parent) is not None

    def clear(session: Session) -> bool:
        with session.fenced(fence, root.target):
            if root.layered and step.status == "incomplete":
                now = root.look(session.operation, step.number, ())
                if now is None or now.status != "incomplete" or now.modified >= before:
                    return False
                session.layer.remove()
            session.store.start()
            # Marks that were listed before the step was found to have no commit belong to a deleted save.
            marks = _listed_marks(session) if step.status == "incomplete" else []
            found = stored_objects(session)
            keys = _ended_saves(found, before)
            session.store.delete(keys)
            if not found.markers:
                session.meter.delete(marks)
                keys += marks
        if root.layered and step.status == "incomplete":
            return not any(True for _ in session.meter.list())
        return bool(keys)

    return root.within(f"prune {root.uri_of(step.number)}", f"step-{step.number}", clear, parent)


def remove_empty_folders(root: Root, number: int, parent: Operation | None) -> None:
    """Remove a step's empty folders on a disk, which a kill in the middle of a prune can leave."""

    def remove(store: Store) -> None:
        path = store.local_path(f"step-{number}")
        for folder, _, _ in os.walk(path, topdown=False) if path and not os.path.islink(path) else ():
            with suppress(OSError):
                os.rmdir(folder)

    root.run("prune", remove, parent)


def _close_marks(root: Root, session: Session, expected: Step | None) -> list[str] | None:
    """Refuse further marks on a step, and return the keys of its marks. None if it has unread ones."""
    if expected is None:
        return _listed_marks(session)
    marks = expected.marks
    if not root.shared or marks.deleting:
        return log_keys(expected.save, marks.count)
    try:
        closed = append_marks(session.meter, expected.save, msgspec.structs.replace(marks, deleting=True))
    except RootTakenOverError:
        raise
    except ObjectNotStoredError:
        # A full disk must not keep a prune from freeing space.
        closed = read_marks(session.meter, expected.save).count == marks.count
    return log_keys(expected.save, marks.count + 1) if closed else None


def _listed_marks(session: Session) -> list[str]:
    return marks_among(info.key for info in session.meter.list(recursive=False))


def _ended_saves(found: StoredObjects, before: float) -> list[str]:
    """Return the keys of the uncommitted saves that have not written since `before`."""
    return [i.key for save in found.leftovers if all(i.modified < before for i in save) for i in save]
