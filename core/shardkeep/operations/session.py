"""A URI opened for one operation: its store, layer, threads and format."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from types import TracebackType
from typing import Any, Self

from shardkeep.coordinator.operation import Operation
from shardkeep.engine.replay import ReplayStore
from shardkeep.engine.workers import MeteredStore, Pool
from shardkeep.errors import (
    CheckpointChangedError,
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
)
from shardkeep.interfaces.format import Format, FormatContext, Reader, StoredObjects, SupportsStoredObjects
from shardkeep.interfaces.plugin import FormatBackend
from shardkeep.interfaces.store import ObjectInfo, ObjectNotFoundError, ObjectTooShortError, Store
from shardkeep.operations.fence import Fence
from shardkeep.operations.layers import NEEDS, LayerStack
from shardkeep.planner.entries import intern_fields
from shardkeep.registry.plugins import registry
from shardkeep.registry.target import Target
from shardkeep.registry.uri import UriLike


class Session:
    def __init__(self, target: Target, operation: Operation) -> None:
        self.target = target
        self.operation = operation
        bare = target.open_store(operation.timeout, lambda: self.workers.tick())
        self.workers: Pool = Pool(operation, target.options, bare.concurrency)
        self.meter = MeteredStore(bare, self.workers.tick)
        self.layer = LayerStack(target, self.meter, self.workers, operation)
        self.store = _FormatStore(self.layer.store)
        self._has_old_needs = False
        self._reader: Reader | None = None
        self._replaced: StoredObjects | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is not None:
            # The failure is posted before the layer closes its connections, so that other ranks report the
            # cause.
            self.operation.fail(error)
        if self._reader:
            self._reader.close()
        self.store.close()

    @property
    def options(self) -> Mapping[str, Any]:
        return self.target.options

    @property
    def format_name(self) -> str:
        return self.target.format.name if self.target.format else ""

    @property
    def label(self) -> str:
        """The URI as it must match on all ranks. It omits the location if each rank may have its own."""
        format = self.target.format
        names = [*([format.name] if format and not format.default else []), *self.layer.names]
        return "+".join([*names, self.store.uri if self.store.shared else f"{self.target.scheme}://"])

    @property
    def uri(self) -> str:
        """The location with its layers, as reports give it."""
        # A layer may have put its own name into the store's URI.
        schemes, separator, location = self.store.uri.partition("://")
        others = [scheme for scheme in schemes.split("+") if scheme not in self.layer.names]
        return "+".join([*self.layer.names, *others]) + separator + location

    def leave_a_core(self) -> None:
        """For a background save: unless `threads` is set, use one thread fewer than there are cores.

        Each thread that writes to a file system keeps a core busy, and training needs one.
        """
        if self.options["threads"] is None and self.meter.local_path("") is not None:
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            self.workers.threads = max(1, min(self.workers.threads, cores - 1))

    @cached_property
    def format(self) -> Format:
        """The format that the URI names, or that `open` has detected."""
        assert self.target.format is not None
        return self.target.format.factory(self._context())

    def _context(self) -> FormatContext:
        return _RegistryContext(self.store, self.options, self.workers, registry().provided, self.open_store)

    def detect(self, *, reading: bool = False) -> FormatBackend | None:
        """Return the format of the checkpoint at this URI, or None if there is none."""
        return self._detect(self._listing(), reading)

    def require_room(self, overwrite: bool) -> None:
        """Raise `CheckpointExistsError` if a checkpoint is here that this save may not or cannot replace."""
        listing = self._listing()
        found, ours = self._detect(listing, reading=False), self.target.format
        self._has_old_needs = NEEDS in listing
        assert ours is not None
        if found and not overwrite:
            raise CheckpointExistsError(
                f"{self.store.uri} already holds a {found.name} checkpoint. "
                "Choose another URI, or pass overwrite=True."
            )
        if found is None or (found.family or found.name) == (ours.family or ours.name):
            return
        if found.priority < ours.priority:
            with suppress(NotImplementedError):
                if isinstance(other := found.factory(self._context()), SupportsStoredObjects):
                    self._replaced = other.stored_objects()
                    return
        raise CheckpointExistsError(
            f"{self.store.uri} holds a {found.name} checkpoint, which the {ours.name} format "
            "cannot replace. Choose another URI, or remove that checkpoint first."
        )

    def remove_replaced(self) -> None:
        """After a commit: remove the checkpoint of another format that `require_room` found."""
        if self._has_old_needs:
            self.layer.forget_old_needs()
        if self._replaced:
            self.store.delete(self._replaced.markers)
            self.store.delete(self._replaced.data)

    @contextmanager
    def fenced(self, fence: Fence | None, via: Target | None = None) -> Iterator[None]:
        """In the block, each put and delete first checks that no later writer has taken over the root.

        The root is opened with the backends of `via`, by default this session's.
        """
        if fence is None:
            yield
            return
        target = replace(via or self.target, location=fence.root)
        with closing(target.open_store(self.operation.timeout, self.workers.tick)) as root:
            unguarded, self.meter.guard = self.meter.guard, partial(fence.check, root)
            try:
                yield
            finally:
                self.meter.guard = unguarded

    def open(self, *, together: bool = False, steps: deque[Callable[[], None]] | None = None) -> Reader:
        """Open the checkpoint. With `together` this is collective, and only rank 0 asks the store.

        `steps` then run first, as in `Operation.agree_after`.
        """
        if not together or self.operation.size == 1:
            if steps:
                self.operation.barrier(steps)
            return self.operation.watch(self._open)

        def record(_: list[bytes]) -> bytes:
            self.store.start()
            self.operation.watch(self._open)
            return bytes([self.layer.blocks.active]) + self.store.stop()

        recorded = self.operation.agree_after(steps or deque(), bytes, record)
        if self._reader is None:
            self.layer.blocks.active |= bool(recorded[0])
            self.store.start(recorded[1:])
            self.operation.watch(self._open)
            self.store.stop()
        assert self._reader is not None
        return self._reader

    def open_store(self, uri: UriLike) -> Store:
        """Open the store at another URI. The caller must close it."""
        return self.target.beside(uri).open_store(self.operation.timeout, self.workers.tick)

    def _listing(self) -> dict[str, ObjectInfo]:
        listing = {info.key: info for info in self.store.list(recursive=False)}
        return listing or ({"": single} if (single := self.store.stat("")) else {})

    def _detect(self, listing: Mapping[str, ObjectInfo], reading: bool) -> FormatBackend | None:
        tests = [(backend, backend.detect) for backend in registry().formats()]
        tests += [(b, b.detect_readable) for b, _ in tests if reading and b.detect_readable]
        return next((backend for backend, test in tests if listing and test(self.store, listing)), None)

    def _open(self) -> Reader:
        blocks, named = self.layer.blocks, self.target.format
        was_active = blocks.active
        try:
            reader = self._open_once()
            if blocks.active == was_active:
                return reader
            reader.close()
        except CheckpointError as error:
            if blocks.active == was_active:
                if isinstance(error, CorruptCheckpointError):
                    self.layer.require_needed()
                raise
        # The checkpoint has block layers that the URI does not name. The sizes that the format saw before
        # that was known are those of the envelopes, so it starts again.
        self.store.forget()
        self.target = replace(self.target, format=named)
        vars(self).pop("format", None)
        return self._open_once()

    def _open_once(self) -> Reader:
        if self.target.format is None:
            listing = self._listing()
            found = self._detect(listing, reading=True)
            if found is None:
                if NEEDS in listing:
                    self.layer.require_needed()
                names = ", ".join(list(listing)[:5]) + (", ..." if len(listing) > 5 else "")
                there = "It is a file of no known format." if "" in listing else f"It holds only {names}."
                raise CheckpointNotFoundError(
                    f"There is no committed checkpoint at {self.store.uri}. "
                    f"{there if listing else 'Nothing is there.'} Check the URI, and that the save finished."
                )
            self.target = self.target.with_format(found)
        self._reader = self.format.open()
        if problem := self._reader.catalog.problem():
            raise CorruptCheckpointError(f"The index of {self.store.uri} has {problem}.")
        intern_fields(self._reader.catalog.entries)
        self.store.on_missing = self._raise_if_changed
        return self._reader

    def _raise_if_changed(self) -> None:
        """Called when an object is missing.

        Raise `CheckpointChangedError` if the commit is gone or replaced.
        """
        assert self._reader is not None and self.target.format is not None
        # The inner store, so that the reads of this check do not call it again.
        store = self.store.inner
        context = replace(self._context(), store=store)
        try:
            with closing(self.target.format.factory(context).open()) as current:
                now, then = current.details(), self._reader.details()
                # The size differs if entries have been dropped.
                if all(now.get(name) == then.get(name) for name in ("id", "stored_bytes")):
                    # The commit is unchanged, so the checkpoint is damaged. Later missing objects skip this
                    # check.
                    self.store.on_missing = None
                    return
        except CheckpointNotFoundError:
            pass
        except CheckpointError:
            return
        raise CheckpointChangedError(
            f"{store.uri} was replaced or removed during the read, as when a trainer prunes a step. "
            "Read it again, or read a newer one."
        ) from None


class _RegistryContext(FormatContext):
    def absent_plugins(self) -> list[str]:
        return registry().absences()


class _FormatStore(ReplayStore):
    """The store that a format is given."""

    on_missing: Callable[[], None] | None = None
    """Called when a read finds its object missing or short. It may raise a more exact error."""

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        try:
            super().read_into(key, offset, buffers)
        except (ObjectNotFoundError, ObjectTooShortError):
            if on_missing := self.on_missing:
                on_missing()
            raise
