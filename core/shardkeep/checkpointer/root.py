"""The steps under one root, as this process alone sees them: listing and deleting. Free of torch."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import msgspec

from shardkeep.backend.format import Format
from shardkeep.backend.store import ObjectInfo, Store, StoreContext, StoreWrapper
from shardkeep.checkpointer.history import Notes, Step
from shardkeep.coordinator.group import alone
from shardkeep.coordinator.operation import Operation
from shardkeep.errors import BackendError, CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from shardkeep.operations.site import Site
from shardkeep.registry.plugins import registry
from shardkeep.registry.target import resolve
from shardkeep.registry.uri import UriLike, parse

T = TypeVar("T")

_STEP = re.compile(r"step-(0|[1-9][0-9]{0,17})/")
_MAX_PASSES = 20


class Root:
    """A location whose folders `step-N` are checkpoints. Under a layer, this is one node's share of it.

    Nothing is asked of the store until a method is called, and no method involves another rank.
    """

    def __init__(self, uri: UriLike, options: Mapping[str, Any] | None = None, timeout: float = 600) -> None:
        self.timeout = timeout
        # Not resolved for writing, since the steps of a read-only store can be listed and restored.
        target = resolve(uri, options)
        self._target = target = target.with_format(target.format or registry().default_format())
        self.options = target.options
        self.layered = target.layer is not None
        with self._opened(alone().begin("open", timeout)) as site:
            self.shared = site.store.shared
            self.place = site.meter.uri
            self.label = site.label
            """The root as far as ranks must agree on it."""
            self.format = site.format_name
            self.manageable = _can_remove(site.format())
            """Whether steps of the format that is written here can carry notes, and be deleted."""
            # A relative path must go on meaning the same after a change of directory.
            path = site.meter.local_path("")
            location = path if path and site.meter.uri == f"{target.scheme}://{path}" else target.location
        self._target = replace(target, location=location)
        schemes = "+".join([*parse(uri).prefixes, target.scheme])
        # Only an alias's own spelling has its options.
        self.uri = os.fspath(uri) if target.alias else f"{schemes}://{location}"
        self._known: dict[int, tuple[list[ObjectInfo], Step]] = {}
        self._lock = threading.Lock()

    def uri_of(self, step: int) -> str:
        return f"{self.uri.removesuffix('/')}/step-{step}"

    def list(self, progress: Callable[[], None] = lambda: None, *, trusting: bool = False) -> Sequence[Step]:
        """Every folder that is named like a step and holds something, ascending.

        With `trusting`, a step that was once found committed is not looked at again.
        """
        action = f"list the steps in {self.uri}"
        with _Local(action, self.timeout, progress) as operation, self._opened(operation) as site:
            before: object = ([], [])
            for _ in range(_MAX_PASSES):
                numbers, steps = self._pass(site, trusting)
                # A trainer may commit a step that this pass has missed, and prune those that it saw.
                now = numbers, [step.number for step in steps]
                if now == before or any(step.status != "incomplete" for step in steps):
                    return steps
                before = now
            raise BackendError(f"Could not {action}: they are pruned faster than they are read. Keep more.")

    def _pass(self, site: Site, trusting: bool) -> tuple[Sequence[int], Sequence[Step]]:
        names = site.operation.watch(lambda: [info.key for info in site.meter.list(recursive=False)])
        numbers = sorted(int(found[1]) for name in names if (found := _STEP.fullmatch(name)))
        with self._lock:
            self._known = {number: self._known[number] for number in numbers if number in self._known}
            steps = {number: step for number, (_, step) in self._known.items() if trusting}
        unknown = [number for number in numbers if number not in steps]
        examined = site.workers.run([partial(self._examine, site.operation, number) for number in unknown])
        steps |= {step.number: step for step in examined if step}
        return numbers, [steps[number] for number in numbers if number in steps]

    def is_checkpoint(self) -> bool:
        """Whether the location itself is a checkpoint of the root's format."""
        with Operation(f"look at {self.uri}", self.timeout) as operation, self._opened(operation) as site:
            found = operation.watch(site.detect)
        return found is not None and found.name == self.format

    def forget(self, step: int | None = None) -> None:
        """Read the index of a step, or of all, again. A store's times may be too coarse to show a change."""
        with self._lock:
            self._known = {} if step is None else {n: k for n, k in self._known.items() if n != step}

    def remove(self, step: int) -> None:
        """Delete a step, committed or not: its commit first, and nothing that its format did not write."""

        def remove(site: Site) -> None:
            site.layer.remove()
            found = site.format().holdings()
            site.store.delete(found.markers)
            site.store.delete([*found.data, *(info.key for save in found.leftovers for info in save)])

        self.forget(step)
        self._deleting(step, remove)

    def clear(self, step: Step, before: float) -> bool:
        """Delete the uncommitted saves of a step that have not written since `before`, if there are any."""

        def clear(site: Site) -> bool:
            if self.layered and step.status == "incomplete":
                now = self._look(site, step.number)
                if now is None or now.status != "incomplete" or now.modified >= before:
                    return False
                site.layer.remove()
                return not any(True for _ in site.meter.list())
            saves = site.format().holdings().leftovers
            keys = [i.key for save in saves if max(i.modified for i in save) < before for i in save]
            site.store.delete(keys)
            return bool(keys)

        return self._deleting(step.number, clear)

    def _deleting(self, step: int, work: Callable[[Site], T]) -> T:
        with Operation(f"prune {self.uri_of(step)}", self.timeout) as operation:
            return self._within(operation, step, work)

    def _examine(self, operation: Operation, number: int) -> Step | None:
        return self._within(operation, number, lambda site: self._look(site, number))

    def _look(self, site: Site, number: int) -> Step | None:
        listing = list(site.meter.list(recursive=False))
        if (known := self._known.get(number)) and known[0] == listing:
            return known[1]
        try:
            # A site of its own, since a layer that has been read from no longer shows the bare location.
            with self._opened(site.operation, number) as reading:
                step = _read(reading, number)
        except _Uncommitted:
            objects = list(site.meter.list())
            size, modified = sum(i.size for i in objects), max((i.modified for i in objects), default=0.0)
            return Step(number, "incomplete", bytes=size, modified=modified) if objects else None
        if step.status == "committed":
            with self._lock:
                self._known[number] = listing, step
        return step

    def _within(self, operation: Operation, step: int, work: Callable[[Site], T]) -> T:
        def run() -> T:
            with self._opened(operation, step) as site:
                return work(site)

        return operation.watch(run)

    @contextmanager
    def _opened(self, operation: Operation, step: int | None = None) -> Iterator[Site]:
        """Unlike `with Site(...)`, an error in the block does not fail the operation."""
        target = self._target
        if step is not None:
            open_root = target.store.factory

            def open_step(context: StoreContext) -> Store:
                return _Folder(open_root(context), f"step-{step}/")

            target = replace(target, store=replace(target.store, factory=open_step))
        site = Site(target, operation)
        try:
            yield site
        finally:
            site.__exit__(None, None, None)


class _Local(Operation):
    """An operation of this process alone, whose progress counts for a group's too."""

    def __init__(self, action: str, timeout: float, progress: Callable[[], None]) -> None:
        super().__init__(action, timeout)
        self._progress = progress

    def tick(self) -> None:
        self._progress()
        super().tick()


class _Uncommitted(Exception):
    pass


def _read(site: Site, number: int) -> Step:
    """Only a step of the format that is written here is opened. Any other has no notes, and is not ours."""
    try:
        site.layer.before_read(whole=False)
        if (found := site.detect()) is None:
            raise _Uncommitted
        if found.name != site.format_name:
            return Step(number, "committed", found.name, removable=False)
        details = site.open().details()
        notes = msgspec.convert(details.get("notes", {}), Notes)
    except CheckpointNotFoundError:
        raise _Uncommitted from None
    except (CorruptCheckpointError, msgspec.ValidationError):
        return Step(number, "damaged", site.format_name, _can_remove(site.format()))
    size, created = details.get("stored_bytes", 0), details.get("created", 0.0)
    return Step(number, "committed", site.format_name, _can_remove(site.format()), size, created, notes)


def _can_remove(format: Format) -> bool:
    return type(format).holdings is not Format.holdings


class _Folder(StoreWrapper):
    """A folder of the root's store. A store opened at the folder itself would leave it behind, empty."""

    def __init__(self, inner: Store, folder: str) -> None:
        super().__init__(inner)
        self._folder = folder
        self.uri = inner.where(folder.removesuffix("/"))

    def put(self, key: str, data: Iterable[Any], *, size: int | None = None, exclusive: bool = False) -> None:
        raise CheckpointError(f"{self.where(key)} cannot be written while steps are listed or deleted.")

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        self.inner.read_into(self._name(key), offset, buffers)

    def read(self, key: str, *, limit: int) -> bytearray:
        return self.inner.read(self._name(key), limit=limit)

    def list(self, folder: str = "", *, recursive: bool = True) -> Iterator[ObjectInfo]:
        for info in self.inner.list(self._folder + folder, recursive=recursive):
            yield replace(info, key=info.key.removeprefix(self._folder))

    def delete(self, keys: Sequence[str]) -> None:
        self.inner.delete([self._name(key) for key in keys])

    def stat(self, key: str) -> ObjectInfo | None:
        info = self.inner.stat(self._name(key))
        return info and replace(info, key=key)

    def local_path(self, key: str) -> str | None:
        return self.inner.local_path(self._name(key))

    def _name(self, key: str) -> str:
        return self._folder + key if key else self._folder.removesuffix("/")
