"""Synchronization and autograd bookkeeping for a load that writes directly into live tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from shardkeep.tensors.memory import synchronize


@contextmanager
def overwriting(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Wrap a block in which I/O threads write into `tensors`, bypassing the caller's streams and autograd.

    The devices are synchronized before and after. The tensors' version counters are then incremented, so that
    autograd sees the in-place change.
    """
    synchronize(tensors)
    yield
    synchronize(tensors)
    torch.autograd.graph.increment_version([tensor for tensor in tensors if not tensor.is_inference()])
