"""`make gpu-check`: runs Shardkeep on this machine's GPUs, or else on its CPU. It needs no network."""

import multiprocessing
import os
import platform
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from gpu_check import checks, timings

PART_SECONDS, ALL_SECONDS = 150, 450
"""The command ends within eight minutes, even if a check hangs."""


def be_rank(rank, size, backend, functions, folder, failed, barrier):
    warnings.simplefilter("ignore")
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    torch.set_num_threads(max(torch.get_num_threads() // size, 1))
    dist.init_process_group(
        backend,
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=90),
    )
    for number, function in enumerate(functions):
        start = time.perf_counter()
        try:
            function(device, folder / function.__name__)
        except Exception:
            failed[number] = True
            print(f"FAILED  {function.__doc__} On rank {rank}:\n{traceback.format_exc()}", flush=True)
        # This barrier is not the process group's, which a failed check may have broken.
        barrier.wait()
        if rank == 0 and not failed[number]:
            print(f"ok      {function.__doc__} ({time.perf_counter() - start:.1f} s)", flush=True)
    dist.destroy_process_group()
    # DCP's background process would otherwise outlive this one.
    for child in multiprocessing.active_children():
        child.kill()


def run(size, backend, functions, seconds):
    """Return whether all `functions` passed on all ranks."""
    print(f"\n{size} rank(s), {backend}", flush=True)
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + seconds
    failed = context.Array("b", len(functions))
    with tempfile.TemporaryDirectory(prefix="shardkeep-check-", dir=os.environ.get("BENCH_DIR")) as folder:
        arguments = size, backend, functions, Path(folder), failed, context.Barrier(size)
        ranks = [context.Process(target=be_rank, args=(rank, *arguments)) for rank in range(size)]
        for rank in ranks:
            rank.start()
        while (alive := [rank.sentinel for rank in ranks if rank.is_alive()]) and time.monotonic() < deadline:
            if any(rank.exitcode for rank in ranks):
                break
            wait(alive, 1)
        if any(codes := [1 if rank.is_alive() else rank.exitcode for rank in ranks]):
            print(f"FAILED  A rank crashed or ran out of time. The exit codes are {codes}.", flush=True)
        for rank in ranks:
            rank.kill()
            rank.join()
    return not any(codes) and not any(failed)


def main():
    deadline, gpus = time.monotonic() + ALL_SECONDS, torch.cuda.device_count() * torch.cuda.is_available()
    where = f"{gpus} x {torch.cuda.get_device_name(0)}" if gpus else "the CPU, because torch finds no GPU"
    print(f"torch {torch.__version__} and Python {platform.python_version()}, on {where}")
    passed = [
        run(min(gpus, 8) or 2, "nccl" if gpus else "gloo", checks.WITH_COLLECTIVES, PART_SECONDS),
        # NCCL allows one rank for each GPU. These checks need two ranks, which can share one.
        run(2, "gloo", checks.WITHOUT_COLLECTIVES, PART_SECONDS),
    ]
    if not run(1, "cpu:gloo,cuda:nccl" if gpus else "gloo", [timings.compare], deadline - time.monotonic()):
        print("The timings are incomplete. That does not count as a failed check.")
    print(f"\n{'All checks passed' if all(passed) else 'Some checks FAILED'} on {where}.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
