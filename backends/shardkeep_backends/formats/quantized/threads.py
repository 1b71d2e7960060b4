"""Limits the CPU use of (de)quantization: single-threaded torch operations on cache-sized tiles."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from shardkeep.backend import Workers

_TILE = 1 << 19
"""Elements in a tile. Threads with smaller tiles would spend their time waiting for the GIL."""
_BYTES_PER_ELEMENT = 8
"""Working memory for one element: a float32, plus the intermediate integers."""

_symbols = ctypes.CDLL(None) if os.name == "posix" else None
_set_omp_threads = getattr(_symbols, "omp_set_num_threads", lambda size: None)


def tile_size(workers: Workers) -> int:
    """Return the elements per tile: `_TILE`, or fewer if their working memory would exceed one slab."""
    return min(_TILE, workers.slab // _BYTES_PER_ELEMENT)


@contextmanager
def on_one_core() -> Iterator[None]:
    """Wait for a free CPU core, and run this thread's torch operations without intra-op parallelism.

    There may be more I/O threads than cores, and running them all would evict each other's tiles from the
    cache. This calls OpenMP directly because its setting is per thread, whereas `torch.set_num_threads` would
    also affect training.
    """
    before = torch.get_num_threads()
    with _cores(os.getpid()):
        _set_omp_threads(1)
        try:
            yield
        finally:
            _set_omp_threads(before)


@cache
def _cores(process: int) -> threading.Semaphore:
    """Return a semaphore that counts free cores. Cached by PID, since a forked child may inherit it held."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return threading.Semaphore(count or 1)
