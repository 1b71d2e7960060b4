"""Waiting for an accelerator, under the operation's timeout.

An operation waits for the caller's queued work before it looks at a tensor. After that, any thread may use
the tensor on any stream.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager

import torch
from torch import Tensor

from shardkeep.coordinator.operation import POLL, IoThread, Operation
from shardkeep.engine.step_hook import await_staging
from shardkeep.errors import CheckpointError
from shardkeep.tensors.devices import Device, accelerators_of


def await_devices(operation: Operation, tensors: Iterable[Tensor], *, all_streams: bool = True) -> None:
    """Wait for the work that is queued on the devices of `tensors`, or only on their current streams."""
    for device in accelerators_of(tensors):
        await_device(operation, device, device.synchronize if all_streams else device.current_stream())


def await_device(operation: Operation, device: Device, synchronize: Callable[[], None]) -> None:
    if not device.has_queue:
        return
    ended: Future[None] = Future()

    def run() -> None:
        try:
            synchronize()
            ended.set_result(None)
        except Exception as error:
            ended.set_exception(error)

    deadline = time.monotonic() + operation.timeout
    IoThread(run).start()
    while wait([ended], POLL).not_done:
        if time.monotonic() > deadline:
            raise CheckpointError(
                f"Could not {operation.action}: {device.name} did not finish its queued work in "
                f"{operation.timeout:g} s. A collective there may be waiting for a rank that has died."
            )
        # This counts as progress, so that the other ranks get the error above and not a timeout.
        operation.tick()
        operation.check()
    ended.result()


@contextmanager
def overwriting(operation: Operation, tensors: Sequence[Tensor]) -> Iterator[None]:
    """Wrap a block in which I/O threads write into `tensors`, bypassing the caller's streams and autograd.

    Afterwards the tensors' version counters are incremented, so that autograd sees the in-place change.
    """
    await_staging()
    await_devices(operation, tensors)
    yield
    await_devices(operation, tensors)
    torch.autograd.graph.increment_version([tensor for tensor in tensors if not tensor.is_inference()])
