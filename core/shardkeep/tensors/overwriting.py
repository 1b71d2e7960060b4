"""Changing live tensors behind torch's back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from shardkeep.tensors.memory import synchronize


@contextmanager
def overwriting(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Around reads into these tensors, which go past the caller's streams and past autograd."""
    synchronize(tensors)
    yield
    synchronize(tensors)
    torch.autograd.graph.increment_version([tensor for tensor in tensors if not tensor.is_inference()])
