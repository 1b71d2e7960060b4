"""All that Shardkeep needs of a device beyond torch's operators. No other module tells devices apart.

It uses the device's module, such as `torch.cuda` or `torch.xpu`. What a module lacks is left out: the CPU has
nothing to wait for, and only CUDA's and ROCm's can pin existing memory.
"""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

logger = logging.getLogger("shardkeep")

_FOR_ALL_DEVICES = 1
"""The flag `cudaHostRegisterPortable`."""
_UNPIN_TIMEOUT = 5.0


class Device:
    """One device. A method that returns a function leaves it to the caller to wait, under a timeout."""

    def __init__(self, device: torch.device) -> None:
        self.name = device
        self._module: Any = None if device.type == "cpu" else getattr(torch, device.type, None)
        self.has_queue = hasattr(self._module, "synchronize")
        """Whether operators may still be running when their calls return."""
        self.has_streams = hasattr(self._module, "Stream")

    def synchronize(self) -> None:
        """Wait for the work on all streams."""
        if self.has_queue:
            self._module.synchronize(*[self.name] * self.has_streams)

    def current_stream(self) -> Callable[[], None]:
        """Return a function that waits for the stream on which this thread queues its work."""
        return self._module.current_stream(self.name).synchronize if self.has_streams else self.synchronize

    @contextmanager
    def side_stream(self) -> Iterator[Callable[[], None]]:
        """Queue the block's work apart from training's. Yield a function that waits for it."""
        if not self.has_streams:
            yield self.synchronize
            return
        # The device is selected first. Otherwise leaving the stream would create a context on device 0.
        with self._module.device(self.name), self._module.stream(self._side_stream):
            yield self._side_stream.synchronize

    def pinned(self, block: Tensor) -> Tensor:
        """Return `block`'s host memory, page-locked until the result and its views are freed.

        Unlike torch's pinned allocator, this takes shared memory, rounds no size up, and caches nothing.
        """
        if not hasattr(self._module, "cudart"):
            return block
        if error := self._call("cudaHostRegister", None, block.data_ptr(), block.nbytes, _FOR_ALL_DEVICES):
            logger.warning("Cannot pin the snapshot's memory (error %s), so copies to it are slower.", error)
            return block
        array = block.numpy()
        weakref.finalize(array, self._unpin, block, os.getpid()).atexit = False
        return torch.from_numpy(array)

    @cached_property
    def _side_stream(self) -> Any:
        return self._module.Stream(self.name)

    def _unpin(self, block: Tensor, owner: int) -> None:
        # No thread can start while the interpreter exits, and the exit unpins the memory anyway.
        with suppress(RuntimeError):
            if os.getpid() == owner:
                self._call("cudaHostUnregister", _UNPIN_TIMEOUT, block.data_ptr(), keeps=block)

    def _call(self, name: str, timeout: float | None, *arguments: int, keeps: object = None) -> int:
        """Call CUDA's runtime, and return its error code. `keeps` stays alive until the call has ended.

        It runs in a new thread, because CUDA would report a failure again at this thread's next kernel.
        """
        codes = [-1]

        def call(_: object) -> None:
            with self._module.device(self.name):
                codes.append(int(getattr(self._module.cudart(), name)(*arguments)))

        thread = threading.Thread(target=call, args=(keeps,), name="shardkeep-pin", daemon=True)
        thread.start()
        thread.join(timeout)
        return codes[-1]


device_of = cache(Device)


def accelerators_of(tensors: Iterable[Tensor]) -> list[Device]:
    """Return the devices of `tensors` that queue their work."""
    # A ShardedTensor has `device`, but raises for `is_cpu`.
    devices = (device_of(each) for each in {tensor.device for tensor in tensors} if each.type != "cpu")
    return [device for device in devices if device.has_queue]
