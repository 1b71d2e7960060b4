"""Snapshots for background saves: a job's tensors are copied into buffers that later saves reuse."""

import gc
import mmap
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from shardkeep.coordinator.operation import Operation
from shardkeep.engine.device_waits import await_device
from shardkeep.engine.gathering import Gatherer
from shardkeep.engine.job import Job
from shardkeep.engine.overlap import Overlap
from shardkeep.errors import CheckpointError
from shardkeep.interfaces.format import OwnState, WriteItem
from shardkeep.planner.boxes import Shape, whole
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.planner.keys import Path
from shardkeep.system.forks import Descriptor, map_file
from shardkeep.tensors.devices import Device, accelerators_of, device_of
from shardkeep.tensors.memory import DTYPES, copy
from shardkeep.tensors.shards import Leaf, Shard

SHARED_MEMORY = "/dev/shm"
_ALIGNMENT = 64
_SLAB = 32 << 20
"""The size of one copy. It bounds a conversion's memory on the device, and lets training's copies pass."""
_MADV_WIPEONFORK = 18

Form = tuple[Shape, str]
"""A tensor's shape and dtype."""


def all_items(job: Job) -> Iterator[WriteItem]:
    yield from job.items
    for own in job.own:
        yield from own.items


def tensors_of(job: Job) -> list[WriteItem]:
    return [item for item in all_items(job) if item.entry.kind == "tensor"]


def form_of(item: WriteItem) -> Form:
    return item.box.sizes, item.entry.dtype


def with_tensors(job: Job, tensors: Sequence[Tensor | None]) -> Job:
    """Return a copy of the job with `tensors` in place of `tensors_of(job)`, and no reference to the old."""
    supply = iter(tensors)

    def swap(items: Sequence[WriteItem]) -> list[WriteItem]:
        return [
            WriteItem(i.entry, i.box, i.nbytes, next(supply), i.index) if i.entry.kind == "tensor" else i
            for i in items
        ]

    items = swap(job.items)
    own = [OwnState(state.rank, state.catalog, swap(state.items)) for state in job.own]
    # The new gatherer has only the pieces that this rank writes. It fetches all others from their writers'
    # snapshots, because this rank's live copies may have changed.
    source = Gatherer(job.catalog, _leaves(items), job.rank, job.slab)
    return replace(job, items=items, own=own, source=source)


def _leaves(items: Sequence[WriteItem]) -> dict[Path, Leaf]:
    leaves: dict[Path, Leaf] = {}
    for item in items:
        if isinstance(item.data, bytes):
            leaves[item.entry.path] = Leaf(item.entry, item.data)
        elif (leaf := leaves.get(item.entry.path)) and isinstance(leaf.data, tuple):
            leaf.data += (Shard(item.box, item.data),)
        else:
            leaves[item.entry.path] = Leaf(item.entry, (Shard(item.box, item.data),))
    return leaves


def _room(form: Form) -> int:
    return -(-prod(form[0]) * ITEMSIZE[form[1]] // _ALIGNMENT) * _ALIGNMENT


def _view(block: Tensor, offset: int, form: Form) -> Tensor:
    shape, dtype = form
    return block[offset : offset + prod(shape) * ITEMSIZE[dtype]].view(DTYPES[dtype]).view(shape)


def lay_out(block: Tensor, forms: Sequence[Form]) -> list[Tensor]:
    """Return tensors of these shapes and dtypes that lie one after the other in `block`."""
    tensors, offset = [], 0
    for form in forms:
        tensors.append(_view(block, offset, form))
        offset += _room(form)
    return tensors


def map_shared(descriptor: int) -> Tensor:
    """Map the file of a `SharedBuffer` into this process, as a tensor of bytes."""
    return torch.frombuffer(map_file(descriptor), dtype=torch.uint8)


class HostBuffer:
    """Memory for a list of tensors. It is kept for the next list, and grows when that needs more."""

    def __init__(self) -> None:
        self._forms: list[Form] = []
        self._tensors: list[Tensor] = []
        self._block: Tensor | None = None
        self._pinned_by: Device | None = None

    def tensors(self, forms: list[Form], device: Device | None = None) -> list[Tensor]:
        """With a `device`, the memory is pinned for copies from it."""
        if device and not self._pinned_by:
            self.release()
        if forms != self._forms:
            self._forms, self._tensors = [], []
            self._tensors = lay_out(self._block_for(forms, device), forms) if forms else []
            self._forms = forms
        return self._tensors

    def release(self) -> None:
        storage = weakref.ref(self._block.untyped_storage()) if self._block is not None else lambda: None
        self._forms, self._tensors, self._block, self._pinned_by = [], [], None, None
        # A failed save's traceback holds the buffers in a reference cycle, and trainers often disable
        # automatic garbage collection. So collect now.
        if storage() is not None:
            gc.collect()

    def _block_for(self, forms: list[Form], device: Device | None) -> Tensor:
        size = max(sum(map(_room, forms)), _ALIGNMENT)
        if self._block is None or len(self._block) < size:
            self.release()
            block = self._allocate(size)
            self._block, self._pinned_by = device.pinned(block) if device else block, device
        return self._block

    def _allocate(self, size: int) -> Tensor:
        try:
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except OSError as error:
            raise CheckpointError(
                f"There is no memory for a snapshot of {_amount(size)} ({error.strerror}). "
                "Free some, or use the blocking save, which needs no copy."
            ) from None
        if sys.platform == "linux":
            # Huge pages fill several times faster. WIPEONFORK keeps the buffer out of forked data loader
            # workers, which would otherwise cause a copy-on-write fault on every page of the next snapshot.
            for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
                with suppress(OSError):
                    memory.madvise(advice)
        return torch.frombuffer(memory, dtype=torch.uint8)


class SharedBuffer(HostBuffer):
    """Memory that another process can map. Its file has no name, so no crash can leave it behind."""

    _file: Descriptor | None = None
    _allocated_by = 0

    def descriptor(self) -> int | None:
        return self._file.fileno() if self._file else None

    def tensors(self, forms: list[Form], device: Device | None = None) -> list[Tensor]:
        # A forked child has this object but not its memory, so it allocates its own.
        if self._file and self._allocated_by != os.getpid():
            self.release()
        return super().tensors(forms, device)

    def release(self) -> None:
        super().release()
        if self._file:
            self._file.close()
            self._file = None

    def _allocate(self, size: int) -> Tensor:
        try:
            with Descriptor.temporary(SHARED_MEMORY) as descriptor:
                # The space is reserved first, since touching a page that /dev/shm cannot supply raises
                # SIGBUS.
                os.posix_fallocate(descriptor, 0, size)
                block = map_shared(descriptor)
                self._file, self._allocated_by = Descriptor(lambda: os.dup(descriptor)), os.getpid()
        except OSError as error:
            free = ""
            with suppress(OSError):
                status = os.statvfs(SHARED_MEMORY)
                free = f", which has {_amount(status.f_bavail * status.f_frsize)} free"
            raise CheckpointError(
                f"This rank's snapshot needs {_amount(size)} of {SHARED_MEMORY}{free} ({error.strerror}). "
                'Enlarge it (in Docker, with --shm-size), or use options={"executor": "thread"}.'
            ) from None
        return block


class Stage:
    """The buffer of one snapshot at a time. With `shared`, another process can read it."""

    def __init__(self, *, shared: bool) -> None:
        self.shared = shared
        self._buffer = SharedBuffer() if shared else HostBuffer()

    def snapshot(self, job: Job, operation: Operation, overlap: Overlap) -> Job:
        """Copy all that `job` writes, except what `overlap` takes on. Return a job for the copies."""
        items = tensors_of(job)
        device = next(iter(accelerators_of(item.data for item in items)), None)
        # Buffers made in inference mode could not be filled outside it.
        with torch.inference_mode(False):
            targets = self._buffer.tensors([*map(form_of, items)], device)
            pairs = zip(targets, items, strict=True)
            self.copy(
                [(t, i.data) for t, i in pairs if not overlap.defer(i.entry.path, t, i.data)], operation
            )
        return with_tensors(job, targets)

    def copy(self, pairs: Sequence[tuple[Tensor, Tensor]], operation: Operation) -> None:
        """Copy each source to its target in the buffer, on a side stream of its device."""
        by_device: dict[torch.device, list[tuple[Tensor, Tensor]]] = {}
        for pair in pairs:
            by_device.setdefault(pair[1].device, []).append(pair)
        waits = []
        try:
            # The CPU comes last, so that the accelerators copy meanwhile.
            for device in sorted(map(device_of, by_device), key=lambda device: not device.has_queue):
                with device.side_stream() as synchronize:
                    waits.append((device, synchronize))
                    for target, source in by_device[device.name]:
                        _copy_in_slabs(target, source, operation)
            for device, synchronize in waits:
                await_device(operation, device, synchronize)
        except BaseException:
            # A queued copy may still run, and must not write into a later snapshot.
            if any(device.has_queue for device, _ in waits):
                self.release()
            raise

    def descriptor(self) -> int | None:
        """Return the descriptor of the shared-memory file with the snapshot, or None if it has no tensors."""
        assert isinstance(self._buffer, SharedBuffer)
        return self._buffer.descriptor()

    def release(self) -> None:
        self._buffer.release()


def _copy_in_slabs(target: Tensor, source: Tensor, operation: Operation) -> None:
    operation.tick()
    operation.check()
    if source.nbytes <= _SLAB:
        copy(target, source, non_blocking=True)
        return
    box = whole(tuple(target.shape))
    for slab in box.slabs(_SLAB // source.element_size()):
        copy(target[part := slab.within(box)], source.detach()[part], non_blocking=True)


def _amount(size: int) -> str:
    return f"{size / (1 << 20):,.1f} MiB"
