"""Loading safetensors beside safe_open and DCP's reader, and consolidating shards beside DCP's."""

import os
import shutil
import statistics
import subprocess
import time
import warnings
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.checkpoint._consolidate_hf_safetensors import (
    consolidate_safetensors_files,
    consolidate_safetensors_files_on_every_rank,
)

import shardkeep as sk
from benchmarks.harness import REPEATS, llama_shapes, llama_state, on_ranks, race, report, scratch

WRITERS = 4
"""The ranks that wrote the shards."""
FILES = 2
"""The whole files that they are consolidated into."""
DCP_THREADS = (1, 2)


def loading():
    with scratch() as folder:
        state = llama_state()
        save_file(state, folder / "model.safetensors")
        os.sync()

        @torch.no_grad()
        def with_safe_open():
            with safe_open(folder / "model.safetensors", "pt") as file:
                for name, tensor in state.items():
                    tensor.copy_(file.get_tensor(name))

        def with_dcp(threads):
            dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder), threads))

        contenders = {
            "shardkeep": lambda: sk.load(folder, state),
            "safe_open + copy_": with_safe_open,
            **{f"DCP's HF reader, {threads} threads": partial(with_dcp, threads) for threads in DCP_THREADS},
        }
        report("Load 1 GiB of safetensors, warm cache", race(contenders), {"safe_open": 1 / 1.1})


def file_numbers():
    """Each tensor's file, in halves of about the same size."""
    sizes = {name: torch.Size(shape).numel() for name, shape in llama_shapes().items()}
    numbers, position = {}, 0
    for name, size in sizes.items():
        numbers[name] = 1 + (position + size // 2) * FILES // sum(sizes.values())
        position += size
    return numbers


def write_shards(rank, folder, dim):
    writer = dcp.HuggingFaceStorageWriter(str(folder), file_numbers(), save_distributed=True)
    dcp.save(llama_state(shard_dim=dim), storage_writer=writer)


def consolidating(rank, root, repeats):
    """DCP and cp leave their output in the page cache, so they get the fsync that we do.

    That makes the disk the limit. With BENCH_DIR on a tmpfs, fsync is free and the work itself shows.
    """
    shards, out, numbers = root / "shards", root / "out", file_numbers()
    group = dist.group.WORLD if dist.is_initialized() else None

    before_fsync = {}

    def with_dcp(threads):
        consolidate = consolidate_safetensors_files_on_every_rank if group else consolidate_safetensors_files
        start = time.perf_counter()
        consolidate(str(shards), str(out), numbers, threads)
        before_fsync.setdefault(f"before its fsync: DCP, {threads} threads", []).append(
            time.perf_counter() - start
        )

    def with_cp():
        files = sorted(shards.glob("*.safetensors"))[rank :: group.size() if group else 1]
        subprocess.run(["cp", "--reflink=never", *files, out], check=True)

    def durably(work):
        work()
        for path in out.iterdir():
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    def clear(name):
        if rank == 0:
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir()
            os.sync()

    dcps = {
        f"DCP, {threads} threads": partial(with_dcp, threads) for threads in DCP_THREADS[: 1 if group else 2]
    }
    contenders = {
        "shardkeep": lambda: sk.convert(
            shards, f"hf+file://{out}", group=group, dst_options={"weight_map": numbers}
        ),
        **{f"{name} + fsync": partial(durably, work) for name, work in dcps.items()},
        "cp + fsync": partial(durably, with_cp),
    }
    seconds = race(contenders, before=clear, repeats=repeats)
    return seconds | {name: statistics.median(times[1:]) for name, times in before_fsync.items()}


def consolidation(kind, repeats=REPEATS):
    dim, target = {"row": (0, 1.5), "column": (1, 5)}[kind]
    with scratch() as root:
        on_ranks(WRITERS, write_shards, root / "shards", dim)
        title = f"Consolidate 1 GiB of {kind} shards from {WRITERS} ranks into {FILES} files"
        report(f"{title}, in one process", consolidating(0, root, repeats), {"DCP": target})
        report(f"{title}, on {FILES} ranks", on_ranks(FILES, consolidating, root, repeats), {"DCP": target})


def main():
    warnings.filterwarnings("ignore", module="torch")
    loading()
    consolidation("row")
    consolidation("column")
