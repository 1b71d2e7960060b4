"""Runs a test function on several gloo ranks. They are forked, so they start quickly and inherit plugins."""

import importlib
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import TypeVar

import pytest
import torch
import torch.distributed as dist

T = TypeVar("T")

_TIMEOUT = 120


def on_ranks(size: int, body: Callable[[int], T]) -> list[T]:
    """Run `body(rank)` on `size` ranks, and return the results. An exception on any rank fails the test."""
    # Import these before forking, so that each rank does not import them again.
    for module in ("shardkeep.operations.save", "shardkeep.operations.load", "torch._dynamo"):
        importlib.import_module(module)
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe() for _ in range(size)]
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_run, args=(rank, size, folder, body, theirs), daemon=True)
            for rank, (_, theirs) in enumerate(pipes)
        ]
        for process, (_, theirs) in zip(processes, pipes, strict=True):
            process.start()
            theirs.close()
        try:
            return _collect({ours: rank for rank, (ours, _) in enumerate(pipes)})
        finally:
            for process, (ours, _) in zip(processes, pipes, strict=True):
                process.kill()
                process.join()
                ours.close()


def _collect(waiting: dict[Connection, int]) -> list[T]:
    results: dict[int, T] = {}
    deadline = time.monotonic() + _TIMEOUT
    while waiting:
        if not (ready := wait(list(waiting), deadline - time.monotonic())):
            pytest.fail(f"The ranks {sorted(waiting.values())} hang.", pytrace=False)
        connection = next(connection for connection in waiting if connection in ready)
        rank = waiting.pop(connection)
        try:
            succeeded, results[rank] = connection.recv()
        except EOFError:
            pytest.fail(f"Rank {rank} died.", pytrace=False)
        if not succeeded:
            pytest.fail(f"Rank {rank} failed:\n{results[rank]}", pytrace=False)
    return [results[rank] for rank in sorted(results)]


def _run(rank: int, size: int, folder: str, body: Callable[[int], object], connection: Connection) -> None:
    try:
        # The parent's OpenMP threads do not exist here.
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        dist.init_process_group("gloo", init_method=f"file://{folder}/group", rank=rank, world_size=size)
        connection.send((True, body(rank)))
    except BaseException:
        connection.send((False, traceback.format_exc()))
    # Stay alive until the parent kills all ranks: exiting now could break a slower rank's last collective.
    time.sleep(_TIMEOUT)
