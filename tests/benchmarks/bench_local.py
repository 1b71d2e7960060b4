"""Saves and loads on a local disk, beside DCP, safetensors and the disk itself."""

import os
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save_file

import shardkeep as sk
from benchmarks.harness import GIB, MIB, llama_state, on_ranks, peak_memory, race, report, scratch

DCP_THREADS = (1, 2, 4)


def local_tensors(state):
    return {name: t.to_local() if hasattr(t, "to_local") else t for name, t in state.items()}


def as_bytes(state):
    return [tensor.view(torch.uint8).numpy().reshape(-1) for tensor in local_tensors(state).values()]


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def savers(state, root, rank):
    """Each writes durably into the folder of its name."""
    buffers = as_bytes(state)

    def raw(folder):
        folder.mkdir(exist_ok=True)
        with open(folder / str(rank), "wb", buffering=0) as file:
            for start in range(0, len(buffers), 1024):
                os.writev(file.fileno(), buffers[start : start + 1024])
            os.fsync(file.fileno())

    def safetensors(folder):
        folder.mkdir(exist_ok=True)
        save_file(local_tensors(state), folder / str(rank))
        sync(folder / str(rank))

    def with_dcp(threads, folder):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, thread_count=threads))

    contenders = {
        "shardkeep": lambda folder: sk.save(folder, state),
        **{f"DCP, {threads} threads": partial(with_dcp, threads) for threads in DCP_THREADS},
        "safetensors + fsync": safetensors,
        "raw write + fsync": raw,
    }
    return {name: partial(save, root / name) for name, save in contenders.items()}


def loaders(state, root, rank):
    buffers = as_bytes(state)
    pool = ThreadPoolExecutor(torch.get_num_threads())

    def raw():
        step = max(len(buffers) // 64, 1)
        batches = [buffers[start : start + step] for start in range(0, len(buffers), step)]
        with open(root / "raw write + fsync" / str(rank), "rb") as file:
            offset, reads = 0, []
            for batch in batches:
                reads.append(pool.submit(os.preadv, file.fileno(), batch, offset))
                offset += sum(map(len, batch))
            assert sum(read.result() for read in reads) == offset

    def safetensors():
        with safe_open(root / "safetensors + fsync" / str(rank), "pt") as file:
            for name, tensor in local_tensors(state).items():
                tensor.copy_(file.get_tensor(name))

    return {
        "shardkeep": partial(sk.load, root / "shardkeep", state),
        "DCP": partial(dcp.load, state, checkpoint_id=root / "DCP, 1 threads"),
        "safetensors, no checksums": safetensors,
        "raw preadv, no checksums": raw,
    }


def clear(root, rank, name):
    dist.barrier()
    if rank == 0:
        shutil.rmtree(root / name, ignore_errors=True)
        os.sync()


def evict(root, name):
    for path in root.rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def llama(rank, root):
    ranks = dist.get_world_size()
    state = llama_state(shard_dim=0 if ranks > 1 else None)
    saves = race(savers(state, root, rank), before=partial(clear, root, rank))
    loads = race(loaders(state, root, rank))
    if ranks == 1:
        return saves, loads, race(loaders(state, root, rank), before=partial(evict, root))
    columns = loaders(llama_state(shard_dim=1), root, rank)
    columns["shardkeep, threads=1"] = partial(columns["shardkeep"], options={"threads": 1})
    return saves, loads, race({name: columns[name] for name in ("shardkeep", "shardkeep, threads=1", "DCP")})


def small(rank, root):
    state = {f"layers.{n}.weight": torch.randn(2048).to(torch.bfloat16) for n in range(20_000)}
    saves = race(savers(state, root, rank), before=partial(clear, root, rank), repeats=3, warm_up=False)
    return saves, race(loaders(state, root, rank), repeats=3, warm_up=False)


def memory(rank, root):
    """The hard case: nothing can be written from or read into the tensors' own memory."""
    sk.save(root / "imports", {"w": torch.ones(1)})
    sk.load(root / "imports", {"w": torch.ones(1)})
    peaks = {}
    for size in (GIB, 3 * GIB):
        state = {name: tensor.t() for name, tensor in llama_state(size).items()}
        for budget in (256, 32):
            options = {"memory_budget": budget * MIB}
            saved = peak_memory(partial(sk.save, root / "m", state, options=options))
            peaks[size, budget] = saved, peak_memory(partial(sk.load, root / "m", state, options=options))
            shutil.rmtree(root / "m")
    return peaks


def measure(ranks, body):
    def quietly(rank, root):
        warnings.simplefilter("ignore")
        return body(rank, root)

    with scratch() as root:
        return on_ranks(ranks, quietly, root)


def main():
    parts = os.environ.get("BENCH_PARTS", "1 2 small memory").split()
    for ranks, load_target in [(1, 5), (2, 2)]:
        if str(ranks) in parts:
            saves, loads, harder = measure(ranks, llama)
            report(f"Durable save of 1 GiB, {ranks} rank(s)", saves, {"DCP": 1.15, "raw": 0.91})
            report(f"Warm load of 1 GiB, {ranks} rank(s)", loads, {"DCP": load_target})
            if ranks == 1:
                report("Load of 1 GiB that is not in the page cache, 1 rank", harder)
            else:
                report("Warm load of 1 GiB, 2 ranks, rows to columns", harder, {"DCP": 2})
    if "small" in parts:
        saves, loads = measure(1, small)
        report("Durable save of 20,000 tensors of 4 KiB", saves, {"DCP": 12})
        report("Warm load of 20,000 tensors of 4 KiB", loads, {"DCP": 25})
    if "memory" in parts:
        print("\nExtra memory with transposed tensors")
        for (size, budget), peaks in measure(1, memory).items():
            save, load = (peak / MIB for peak in peaks)
            verdict = "met" if max(save, load) < budget else "MISSED"
            print(
                f"  {size // GIB} GiB, budget {budget} MiB: save {save:.0f}, load {load:.0f} MiB: {verdict}"
            )
