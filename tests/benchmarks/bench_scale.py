"""Planning and metadata for 300 tensors on simulated ranks, beside DCP's planner."""

import pickle
import statistics
import time
import tracemalloc

import torch
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from benchmarks.harness import report
from shardkeep.planner import layouts, ranks
from support.simulation import SHAPE, TENSORS, name_of, simulate


def dcp_local_plan(rank, world_size):
    rows = SHAPE[0] // world_size
    items = []
    for number in range(TENSORS):
        chunk = ChunkStorageMetadata(torch.Size((rank * rows, 0)), torch.Size((rows, SHAPE[1])))
        data = TensorWriteData(chunk, TensorProperties(torch.bfloat16), torch.Size(SHAPE))
        index = MetadataIndex(f"model.{name_of(number)}", chunk.offsets)
        items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
    return SavePlan(items, planner_data={})


def with_dcp(world_size):
    """Seconds for rank 0's global plan alone, with no pickling of messages, and the bytes of .metadata."""
    plans = [dcp_local_plan(rank, world_size) for rank in range(world_size)]
    start = time.perf_counter()
    plans, metadata = DefaultSavePlanner().create_global_plan(plans)
    seconds = time.perf_counter() - start
    size = 2 * SHAPE[0] * SHAPE[1] // world_size + 1577
    metadata.storage_data = {
        item.index: _StorageInfo(file, number * size, size)
        for file, plan in ((f"__{rank}_0.distcp", plan) for rank, plan in enumerate(plans))
        for number, item in enumerate(plan.items)
    }
    return seconds, len(pickle.dumps(metadata))


def first_save(world_size):
    for module in (layouts, ranks):
        for function in vars(module).values():
            getattr(function, "cache_clear", int)()
    return simulate(world_size)


def peak(world_size):
    tracemalloc.start()
    first_save(world_size)
    size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return size


def main():
    runs = {size: [first_save(size) for _ in range(5)] for size in (1024, 16384)}
    seconds, size = with_dcp(1024)
    ours = statistics.median(run.coordinator + run.rank for run in runs[1024])
    report("Planning a first save, 1,024 simulated ranks", {"shardkeep": ours, "DCP": seconds}, {"DCP": 30})
    manifest = len(runs[1024][0].manifest)
    print(f"  metadata: {manifest:,} bytes; DCP's has {size:,}, {size / manifest:.0f}x as many (target 50x)")
    share = statistics.median(run.coordinator for run in runs[16384])
    contenders = {"shardkeep": share, "DCP, 256 ranks": with_dcp(256)[0]}
    report("The coordinator's share, 16,384 simulated ranks", contenders, {"DCP": 0.34})
    small, large = peak(1024), peak(16384)
    print(f"  peak memory: {small / 1e6:.1f} MB at 1,024 ranks, {large / 1e6:.1f} MB at 16 times as many")
