"""Saves and loads on a local disk, beside DCP, safetensors, torch-checkpointing and the limit.

BENCH_PARTS picks some of "one", "two", "small" and "memory".
"""

import ctypes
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
from torch_checkpointing import CheckpointManager
from torch_checkpointing.config import SyncCheckpointSaverConfig
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

import shardkeep as sk
from benchmarks.harness import (
    GIB,
    MIB,
    SHAPES,
    llama_state,
    on_ranks,
    peak_memory,
    race,
    random_state,
    report,
    scratch,
)

PARTS = os.environ.get("BENCH_PARTS", "one two small memory").split()
DCP_THREADS = (1, 4)
RAW_THREADS = (2, 4, 8)
RAW_PIECE = 8 * MIB
_START_WRITEBACK = 2
_sync_file_range = ctypes.CDLL(None).sync_file_range


def local_tensors(state):
    return {name: t.to_local() if hasattr(t, "to_local") else t for name, t in state.items()}


def batches_of(state):
    """The state's own memory, in lists of about `RAW_PIECE` bytes that one system call takes."""
    batches, size = [[]], 0
    for tensor in local_tensors(state).values():
        memory = tensor.view(torch.uint8).numpy().reshape(-1)
        for start in range(0, len(memory), RAW_PIECE):
            if size >= RAW_PIECE or len(batches[-1]) == 1024:
                batches, size = [*batches, []], 0
            batches[-1].append(piece := memory[start : start + RAW_PIECE])
            size += len(piece)
    return batches


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def in_parallel(threads, work, batches, folder, rank):
    """Each thread has a file of its own."""
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda n: work(folder / f"{rank}-{n}", batches[n::threads]), range(threads)))


def raw_write(path, batches):
    path.parent.mkdir(exist_ok=True)
    with open(path, "wb", buffering=0) as file:
        for batch in batches:
            os.writev(file.fileno(), batch)
            _sync_file_range(file.fileno(), ctypes.c_int64(0), ctypes.c_int64(0), _START_WRITEBACK)
        os.fsync(file.fileno())


def raw_read(path, batches):
    with open(path, "rb", buffering=0) as file:
        assert all(os.readv(file.fileno(), batch) == sum(map(len, batch)) for batch in batches)


def torch_checkpointing():
    storage = LocalFileSystemStorageConfig(use_direct_io=False)
    return CheckpointManager.Config(save=SyncCheckpointSaverConfig(), storage_config=storage).build()


def savers(state, root, rank):
    """Each writes durably into the folder of its name."""
    batches = batches_of(state)

    def safetensors(folder):
        folder.mkdir(exist_ok=True)
        save_file(local_tensors(state), folder / str(rank))
        sync(folder / str(rank))

    def with_dcp(threads, folder):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, thread_count=threads))

    def with_manager(manager, folder):
        manager.save(str(folder), {"model": state})
        for path in folder.rglob("*"):
            sync(path)

    contenders = {
        "shardkeep": lambda folder: sk.save(folder, state),
        **{f"DCP, {threads} threads": partial(with_dcp, threads) for threads in DCP_THREADS},
        "safetensors": safetensors,
        **{f"raw, {n} threads": partial(in_parallel, n, raw_write, batches, rank=rank) for n in RAW_THREADS},
    }
    if dist.get_world_size() == 1:
        contenders["torch-checkpointing"] = partial(with_manager, torch_checkpointing())
    return {name: partial(save, root / name) for name, save in contenders.items()}


def loaders(state, root, rank):
    batches, tensors = batches_of(state), local_tensors(state)

    def safetensors():
        with safe_open(root / "safetensors" / str(rank), "pt") as file:
            for name, tensor in tensors.items():
                tensor.copy_(file.get_tensor(name))

    contenders = {
        "shardkeep": partial(sk.load, root / "shardkeep", state),
        "DCP": partial(dcp.load, state, checkpoint_id=root / "DCP, 1 threads"),
        "safetensors": safetensors,
        **{
            (name := f"raw, {n} threads"): partial(in_parallel, n, raw_read, batches, root / name, rank)
            for n in RAW_THREADS
        },
    }
    if dist.get_world_size() == 1:
        path = str(root / "torch-checkpointing")
        contenders["torch-checkpointing"] = partial(torch_checkpointing().load, path, into={"model": state})
    return contenders


def one_copy(state):
    pairs = [(tensor, tensor.clone()) for tensor in local_tensors(state).values()]
    return {"one copy_": lambda: [tensor.copy_(source) for tensor, source in pairs]}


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


def on_one_rank(rank, root, shapes, repeats):
    state = random_state(shapes)
    saves = race(savers(state, root, rank), before=partial(clear, root, rank), **repeats)
    return saves, race(loaders(state, root, rank) | one_copy(state), **repeats)


def cold(rank, root):
    state = llama_state()
    for save in savers(state, root, rank).values():
        save()
    return race(loaders(state, root, rank), before=partial(evict, root), repeats=3, warm_up=False)


def on_two_ranks(rank, root, shapes):
    rows = random_state(shapes, shard_dim=0)
    saves = savers(rows, root, rank)
    if shapes == SHAPES["1 GiB Llama"]:
        saves = race(saves, before=partial(clear, root, rank))
    else:
        saves = [save() for save in saves.values()] and None
    columns = loaders(random_state(shapes, shard_dim=1), root, rank)
    return (
        saves,
        race(loaders(rows, root, rank)),
        race({name: columns[name] for name in ("shardkeep", "DCP")}),
    )


def transposed():
    """The hard case: nothing can be written from or read into the tensors' own memory."""
    return {name: tensor.t() for name, tensor in llama_state(3 * GIB).items()}


def many_tensors():
    return {f"layers.{n // 100}.experts.{n % 100}.weight": torch.ones(8) for n in range(200_000)}


def extra_memory(make_state, budget):
    """The save and the load each have a fresh process, so that neither reuses what the other has freed."""

    def peak(rank, root, call):
        call(root / "imports", {"w": torch.ones(1)})
        return peak_memory(
            partial(call, root / "state", make_state(), options={"memory_budget": budget * MIB})
        )

    with scratch() as root:
        save, load = (on_ranks(1, peak, root, call) / MIB for call in (sk.save, sk.load))
    verdict = "met" if max(save, load) <= budget else "MISSED"
    print(
        f"  {make_state.__name__}: save {save:.0f} MiB, load {load:.0f} MiB; budget {budget} MiB: {verdict}"
    )


def measure(ranks, body, *arguments):
    def quietly(rank, root):
        warnings.simplefilter("ignore")
        return body(rank, root, *arguments)

    with scratch() as root:
        return on_ranks(ranks, quietly, root)


def main():
    for name, shapes in SHAPES.items() if "one" in PARTS else ():
        saves, loads = measure(1, on_one_rank, shapes, {})
        report(f"Durable save, {name}", saves, {"DCP": 1.15})
        report(f"Warm load straight after those saves, {name}", loads, {"DCP": 5, "one copy_": 0.8})
    if "one" in PARTS:
        report("Load that is not in the page cache, 1 GiB Llama", measure(1, cold))
    for name, shapes in SHAPES.items() if "two" in PARTS else ():
        saves, loads, columns = measure(2, on_two_ranks, shapes)
        if saves:
            report(f"Durable save on 2 ranks, {name}", saves, {"DCP": 1.15})
        report(f"Warm load on 2 ranks, {name}", loads, {"DCP": 2})
        report(f"Warm load on 2 ranks, rows to columns, {name}", columns, {"DCP": 2})
    if "small" in PARTS:
        shapes = {f"layers.{n}.weight": (2048,) for n in range(20_000)}
        saves, loads = measure(1, on_one_rank, shapes, {"repeats": 3, "warm_up": False})
        report("Durable save, 20,000 tensors of 4 KiB", saves, {"DCP": 12})
        report("Warm load, 20,000 tensors of 4 KiB", loads, {"DCP": 40})
    if "memory" in PARTS:
        print("\nExtra memory")
        for make_state, budget in ((transposed, 256), (transposed, 32), (many_tensors, 256)):
            extra_memory(make_state, budget)
