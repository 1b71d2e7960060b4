"""Snapshots for background saves: a job's tensors are copied into buffers that later saves reuse."""

import gc
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from shardkeep.engine.gathering import Gatherer
from shardkeep.engine.job import Job
from shardkeep.errors import CheckpointError
from shardkeep.interfaces.format import OwnState, WriteItem
from shardkeep.planner.boxes import Shape
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.planner.keys import Path
from shardkeep.system.forks import Descriptor, map_file
from shardkeep.tensors.memory import DTYPES, copy
from shardkeep.tensors.shards import Leaf, Shard

SHARED_MEMORY = "/dev/shm"
_ALIGNMENT = 64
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
        self._blocks: list[Tensor] = []

    def tensors(self, forms: list[Form]) -> list[Tensor]:
        if forms != self._forms:
            self._forms, self._tensors = [], []
            self._tensors = self._place(forms) if forms else []
            self._forms = forms
        return self._tensors

    def release(self) -> None:
        storages = [weakref.ref(block.untyped_storage()) for block in self._blocks]
        self._forms, self._tensors, self._blocks = [], [], []
        # A failed save's traceback holds the buffers in a reference cycle, and trainers often disable
        # automatic garbage collection. So collect now.
        if any(storage() is not None for storage in storages):
            gc.collect()

    def _place(self, forms: list[Form]) -> list[Tensor]:
        size = max(sum(map(_room, forms)), _ALIGNMENT)
        if not self._blocks or len(self._blocks[0]) < size:
            self.release()
            self._blocks = [self._allocate(size)]
        return lay_out(self._blocks[0], forms)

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

    def tensors(self, forms: list[Form]) -> list[Tensor]:
        # A forked child has this object but not its memory, so it allocates its own.
        if self._file and self._allocated_by != os.getpid():
            self.release()
        return super().tensors(forms)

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


class PinnedBuffer(HostBuffer):
    """Page-locked memory, in several blocks because torch rounds each allocation up to a power of two."""

    def _place(self, forms: list[Form]) -> list[Tensor]:
        used = [0] * len(self._blocks)
        remaining = sum(map(_room, forms))
        tensors: dict[int, Tensor] = {}
        for index, form in sorted(enumerate(forms), key=lambda pair: -_room(pair[1])):
            room = max(_room(form), _ALIGNMENT)
            fits = (n for n, block in enumerate(self._blocks) if used[n] + room <= len(block))
            if (number := next(fits, len(used))) == len(used):
                power = max(remaining.bit_length() - 1, (room - 1).bit_length())
                self._blocks.append(self._allocate(1 << power))
                used.append(0)
            tensors[index] = _view(self._blocks[number], used[number], form)
            used[number] += room
            remaining -= room
        return [tensors[index] for index in range(len(forms))]

    def _allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


class Stage:
    """The buffers of one snapshot at a time. With `shared`, another process can read it after `share`."""

    def __init__(self, *, shared: bool) -> None:
        self.shared = shared
        self._host = SharedBuffer() if shared else HostBuffer()
        self._pinned = PinnedBuffer()
        self._streams: dict[torch.device, torch.Stream] = {}
        self._unshared: list[tuple[Tensor, Tensor]] = []

    def snapshot(self, job: Job, alive: Callable[[], None]) -> Job:
        """Copy all that `job` writes. When this returns, the live tensors are no longer looked at."""
        items = tensors_of(job)
        accelerator = torch.accelerator.current_accelerator()
        kind = accelerator.type if accelerator else None
        remote = [n for n, item in enumerate(items) if not item.data.is_cpu and item.data.device.type == kind]
        local = sorted(set(range(len(items))).difference(remote))
        hosted = range(len(items)) if self.shared else local
        # Buffers made in inference mode could not be filled outside it.
        with torch.inference_mode(False), torch.no_grad(), ExitStack() as transfers:
            pinned = self._pinned.tensors([form_of(items[n]) for n in remote])
            targets = dict(zip(hosted, self._host.tensors([form_of(items[n]) for n in hosted]), strict=True))
            self._start_transfers(transfers, [(pinned[i], items[n].data) for i, n in enumerate(remote)])
            for n in local:
                copy(targets[n], items[n].data)
                alive()
        self._unshared = [(targets[n], pinned[i]) for i, n in enumerate(remote)] if self.shared else []
        targets = dict(zip(remote, pinned, strict=True)) | targets
        return with_tensors(job, [targets[n] for n in range(len(items))])

    def share(self) -> int | None:
        """Return the descriptor of the shared-memory file with the snapshot, or None if it has no tensors."""
        assert isinstance(self._host, SharedBuffer)
        # The device-neutral API cannot pin shared memory, so this second copy is made behind training.
        for target, pinned in self._unshared:
            copy(target, pinned)
        return self._host.descriptor()

    def release(self) -> None:
        self._unshared = []
        self._host.release()
        self._pinned.release()

    def _start_transfers(self, transfers: ExitStack, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """Queue the copies on a side stream of each device. Leaving `transfers` waits for them."""
        by_device: dict[torch.device, list[tuple[Tensor, Tensor]]] = {}
        for pair in pairs:
            by_device.setdefault(pair[1].device, []).append(pair)
        for device, copies in by_device.items():
            if device not in self._streams:
                self._streams[device] = torch.Stream(device=device)
            stream = self._streams[device]
            stream.wait_stream(torch.accelerator.current_stream(device))
            transfers.callback(stream.synchronize)
            with stream:
                for target, source in copies:
                    if source.dtype == target.dtype and source.is_contiguous():
                        target.copy_(source, non_blocking=True)
                    else:
                        copy(target, source)


def _amount(size: int) -> str:
    return f"{size / (1 << 20):,.1f} MiB"
