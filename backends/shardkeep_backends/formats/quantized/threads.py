"""How one of the engine's threads does arithmetic: by itself, on tiles that stay in its cache."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from shardkeep.backend import Workers

_TILE = 1 << 19
_BYTES_PER_ELEMENT = 8
"""A float32, and the integers that it is made from."""

_symbols = ctypes.CDLL(None) if os.name == "posix" else None
_set_team_size = getattr(_symbols, "omp_set_num_threads", lambda size: None)


def tile_size(workers: Workers) -> int:
    """Elements to work on at once. Smaller tiles spend their time in Python, waiting for its lock."""
    return min(_TILE, workers.slab // _BYTES_PER_ELEMENT)


@contextmanager
def alone() -> Iterator[None]:
    """Take a core, and keep torch from starting a team of threads under this one.

    Threads beyond the cores would only push each other's tiles out of the cache, so they wait here, once
    they have read. `torch.set_num_threads` would also change the training's own threads, while OpenMP's
    setting is per thread.
    """
    before = torch.get_num_threads()
    with _cores(os.getpid()):
        _set_team_size(1)
        try:
            yield
        finally:
            _set_team_size(before)


@cache
def _cores(process: int) -> threading.Semaphore:
    """One for each process, since a fork copies a semaphore but not the threads that would release it."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return threading.Semaphore(count or 1)
