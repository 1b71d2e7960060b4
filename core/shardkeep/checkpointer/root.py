"""Reading and marking the steps under one root, with no other rank involved and without torch."""

import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import msgspec

from shardkeep.checkpointer.folder_store import FolderStore
from shardkeep.checkpointer.history import Notes, Step
from shardkeep.coordinator.failure import explain
from shardkeep.coordinator.group import alone
from shardkeep.coordinator.operation import Operation
from shardkeep.errors import (
    BackendError,
    CheckpointChangedError,
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
)
from shardkeep.interfaces.format import StoredObjects, SupportsStoredObjects
from shardkeep.interfaces.store import Store, StoreContext
from shardkeep.operations.fence import FOLDER, Fence
from shardkeep.operations.marks import Marks, append_marks, marks_among, read_marks
from shardkeep.operations.session import Session
from shardkeep.registry.plugins import registry
from shardkeep.registry.target import resolve
from shardkeep.registry.uri import UriLike, parse

T = TypeVar("T")

_STEP = re.compile(r"step-(0|[1-9][0-9]{0,17})/")


class Root:
    """A location whose folders `step-N` are checkpoints. Under a layer, this is one node's share of it.

    Nothing is asked of the store until a method is called, and no method involves another rank.
    A method's progress counts for its `parent` operation, and it ends if that one fails.
    """

    def __init__(self, uri: UriLike, options: Mapping[str, Any] | None = None, timeout: float = 600) -> None:
        self.timeout = timeout
        # Not resolved for writing, since the steps of a read-only store can be listed and restored.
        target = resolve(uri, options)
        self.target = target = target.with_format(target.format or registry().default_format())
        self.given = options
        self.options = target.options
        self.block_layers = {layer.name for layer in target.block_layers}
        self.layered = bool(target.layers)
        """Whether a layer may keep its own objects, or change the store's view. Block layers do not."""
        with self._opened(alone().begin("open", timeout)) as session:
            self.shared = session.store.shared
            self.place = session.meter.uri
            self.label = session.label
            """The root's URI as it must match on all ranks."""
            self.format = session.format_name
            self.can_reuse = session.format.incremental
            self.manageable = isinstance(session.format, SupportsStoredObjects)
            """Whether the root's format can store notes and delete steps, as a Checkpointer needs."""
            # A relative path is made absolute, so that a later change of directory does not move the root.
            path = session.meter.local_path("")
            location = path if path and session.meter.uri == f"{target.scheme}://{path}" else target.location
        self.location = location
        self.target = replace(target, location=location)
        schemes = "+".join([*parse(uri).prefixes, target.scheme])
        # A URI with an alias is kept as it was written, because the alias's options apply only to that form.
        self.uri = os.fspath(uri) if target.alias else f"{schemes}://{location}"

    def uri_of(self, step: int) -> str:
        return f"{self.uri.removesuffix('/')}/step-{step}"

    def location_of(self, step: int) -> str:
        return f"{self.location.removesuffix('/')}/step-{step}"

    def uri_to_load(self, step: Step) -> str:
        """Return the step's URI with its format as a prefix.

        Detection would need a listing, which may lag.
        """
        named = self.target.format
        assert named is not None
        uri = self.uri_of(step.number)
        unnamed = named.default and named.name not in parse(uri).prefixes
        return f"{named.name}+{uri}" if unnamed and step.format == named.name else uri

    def run(self, verb: str, work: Callable[[Store], T], parent: Operation | None) -> T:
        """Run `work` on the root's store, within the timeout."""
        return self.within(f"{verb} {self.uri}", None, lambda session: work(session.meter), parent)

    def folders(self, parent: Operation | None) -> tuple[list[int], list[str]]:
        """The numbers of the folders that are named `step-N`, ascending, and the names of the others."""

        def list_folders(store: Store) -> list[str]:
            names = [info.key for info in store.list(recursive=False) if info.key.endswith("/")]
            return names + [f"{name}/" for name in _dangling_links(store.local_path(""))]

        names = self.run("list the steps in", list_folders, parent)
        numbers = sorted(int(found[1]) for name in names if (found := _STEP.fullmatch(name)))
        return numbers, [name[:-1] for name in names if name != FOLDER and not _STEP.fullmatch(name)]

    def examine(
        self, numbers: Iterable[int], cancelled: Collection[str], parent: Operation | None
    ) -> dict[int, Step | None]:
        """Read these steps. An empty or absent folder gives None. `cancelled` is from the root's index."""
        if not (numbers := sorted(numbers, reverse=True)):
            return {}

        def examine_one(operation: Operation, number: int) -> Step | None:
            start = time.monotonic()
            try:
                return self.look(operation, number, cancelled)
            except Exception as error:
                operation.raise_if_failed()
                # A failure this slow means that the store is down, so every other step would take as long.
                if time.monotonic() - start > self.timeout / 2:
                    raise
                return Step(number, "unreadable", problem=explain(error, f"read {self.uri_of(number)}"))

        def examine_all(session: Session) -> list[Step | None]:
            return session.workers.run(
                [partial(examine_one, session.operation, number) for number in numbers]
            )

        found = self.within(f"list the steps in {self.uri}", None, examine_all, parent)
        return dict(zip(numbers, found, strict=True))

    def step(self, number: int, parent: Operation | None = None) -> Step | None:
        """Read one step. Unlike `examine`, this raises if the store fails."""
        action = f"read {self.uri_of(number)}"
        return self.within(action, None, lambda session: self.look(session.operation, number, ()), parent)

    def committed(self, number: int) -> Step:
        """Read one step, and raise unless it is committed."""
        step = self.step(number)
        if step is None or step.status == "incomplete":
            raise CheckpointNotFoundError(f"There is no step {number} in {self.uri}.")
        if step.status != "committed":
            raise CorruptCheckpointError(f"Step {number} is {step.status}: {step.problem}")
        return step

    def mark(self, step: Step, marks: Marks) -> bool:
        """Append to the marks that `step` was read with. Return False if they have changed since."""
        action, folder = f"mark {self.uri_of(step.number)}", f"step-{step.number}"
        return self.within(
            action, folder, lambda session: append_marks(session.meter, step.save, marks), None
        )

    def drop(self, step: Step, keys: Collection[str]) -> int:
        """Call `Format.drop` on a step, if its folder still holds that save."""

        def drop(session: Session) -> int:
            if step.format != self.format:
                raise CheckpointError(f"{uri} is in the {step.format} format, and is never changed.")
            session.store.start()
            if not step.is_same_save(read_step(session, step.number, ())):
                raise CheckpointChangedError(f"{uri} has just been replaced or removed.")
            save_id = session.open().details().get("id", "")
            session.store.stop()
            return session.format.drop(save_id, keys)

        uri = self.uri_of(step.number)
        return self.within(f"drop keys from {uri}", f"step-{step.number}", drop, None)

    def format_at(self, folder: str, parent: Operation | None) -> str | None:
        """The format of the checkpoint in a folder of the root, if any. "" is the root itself."""

        def detect(session: Session) -> str | None:
            session.layer.before_read(whole=False)
            return found.name if (found := session.detect()) else None

        return self.within(f"look at {self.uri}", folder or None, detect, parent)

    def require_folder(self, parent: Operation | None) -> None:
        """Raises `BackendError` if the root looks empty only because it cannot be a folder."""

        def check(store: Store) -> None:
            path = store.local_path("")
            while path and not os.path.lexists(path):
                path = os.path.dirname(path)
            if path and not os.path.exists(path):
                raise BackendError(
                    f"Cannot look for steps in {self.uri}: {path} is a link to {os.readlink(path)}, which "
                    "does not exist. Check that it is mounted."
                )
            if not os.path.isdir(path) if path else store.stat(""):
                raise BackendError(
                    f"Cannot look for steps in {self.uri}: {path or 'it'} is a file, and not a folder. "
                    "To read one checkpoint, use load."
                )

        self.run("look at", check, parent)

    def is_whole(self, step: Step, parent: Operation | None) -> bool:
        """Whether a step of the root's format has all of its objects, with sound headers."""

        def check(session: Session) -> bool:
            try:
                session.layer.before_read(whole=False)
                return not session.open().check()
            except (CheckpointNotFoundError, CorruptCheckpointError):
                return False

        return self.within(f"check {self.uri_of(step.number)}", f"step-{step.number}", check, parent)

    def reaffirm(self, step: Step, fence: Fence, parent: Operation | None) -> bool:
        """Call `Format.reaffirm` on a step. Return False if that is not possible for the step."""
        if step.status != "committed" or step.format != self.format or self.layered:
            return False

        def reaffirm(session: Session) -> bool:
            with session.fenced(fence, self.target):
                return session.format.reaffirm(fence.epoch)

        return self.within(f"take over {self.uri}", f"step-{step.number}", reaffirm, parent)

    def look(self, operation: Operation, number: int, cancelled: Collection[str]) -> Step | None:
        """Read one step, as a part of an operation that is already running."""
        with self._opened(operation, f"step-{number}") as session:
            session.store.start()
            if step := read_step(session, number, cancelled):
                can_be_marked = self.shared and step.status == "committed" and step.removable
                return step.marked(read_marks(session.meter, step.save)) if can_be_marked else step
            if not (objects := list(session.meter.list())):
                if (
                    (path := session.meter.local_path(""))
                    and os.path.islink(path)
                    and not os.path.exists(path)
                ):
                    return Step(number, "damaged", removable=False, problem=f"{path} is a dangling link.")
                return None
            # A pruned folder that holds only the user's files is marked as not removable, so prunes skip it.
            ours = self.layered or not self.manageable or bool(marks_among(info.key for info in objects))
            # A plugin may find its objects through its index, which an unfinished save lacks.
            with suppress(CheckpointNotFoundError):
                ours = ours or bool(stored_objects(session).leftovers)
                if not ours:
                    # The recorded listing may predate the first write, so the format is asked again. If the
                    # folder changes meanwhile, that answer is unreliable too.
                    session.store.start()
                    found = stored_objects(session)
                    ours = bool(found.markers or found.leftovers) or objects != list(session.meter.list())
        size, modified = sum(info.size for info in objects), max(info.modified for info in objects)
        return Step(number, "incomplete", removable=ours, bytes=size, modified=modified)

    def within(
        self, action: str, folder: str | None, work: Callable[[Session], T], parent: Operation | None
    ) -> T:
        """Run `work` on a session in `folder`, or in the root if that is None, within the timeout."""
        with _ChildOperation(action, self.timeout, parent) as operation:

            def run() -> T:
                with self._opened(operation, folder) as session:
                    return work(session)

            return operation.watch(run)

    @contextmanager
    def _opened(self, operation: Operation, folder: str | None = None) -> Iterator[Session]:
        """Open a session on the root or on one of its folders. An error in the block spares the operation."""
        target = self.target
        if folder is not None:
            open_root = target.store.factory

            def open_folder(context: StoreContext) -> Store:
                return FolderStore(open_root(context), f"{folder}/")

            target = replace(target, store=replace(target.store, factory=open_folder))
        session = Session(target, operation)
        try:
            yield session
        finally:
            session.__exit__(None, None, None)


class _ChildOperation(Operation):
    """An operation of this process alone, within a `parent` that other ranks may take part in."""

    def __init__(self, action: str, timeout: float, parent: Operation | None) -> None:
        super().__init__(action, timeout)
        self._parent = parent

    def tick(self) -> None:
        if self._parent:
            self._parent.tick()
        super().tick()

    def check(self) -> None:
        if self._parent:
            self._parent.check()
        super().check()

    def _raise_if_interrupted(self) -> None:
        if self._parent is None:
            super()._raise_if_interrupted()


def read_step(session: Session, number: int, cancelled: Collection[str]) -> Step | None:
    """Read a step's manifest, or return None if it has none. Another format is detected but not read."""
    name, removable = session.format_name, isinstance(session.format, SupportsStoredObjects)
    try:
        session.layer.before_read(whole=False)
        # The manifest is read by name before any detection, which uses a listing that may lag.
        reader = session.open()
        details = reader.details()
        notes = msgspec.convert(details.get("notes", {}), Notes)
    except CheckpointNotFoundError:
        found = session.detect()
        return (
            Step(number, "committed", found.name, removable=False) if found and found.name != name else None
        )
    except (CorruptCheckpointError, msgspec.ValidationError) as error:
        return Step(number, "damaged", name, removable, problem=str(error))
    size = details.get("stored_bytes", 0)
    created = details.get("created", 0.0) if notes.created is None else notes.created
    # A cancelled save counts as late only if its objects are missing. If they are there, the user had moved a
    # committed step away during the takeover.
    late = notes.attempt in cancelled and bool(reader.check())
    return Step(number, "incomplete" if late else "committed", name, removable, size, created, notes)


def _dangling_links(path: str | None) -> list[str]:
    """Return the names of the dangling symbolic links in a folder, which a store's listing leaves out."""
    if path is None or not os.path.isdir(path):
        return []
    with os.scandir(path) as children:
        return [child.name for child in children if child.is_symlink() and not os.path.exists(child.path)]


def stored_objects(session: Session) -> StoredObjects:
    assert isinstance(session.format, SupportsStoredObjects)
    return session.format.stored_objects()
