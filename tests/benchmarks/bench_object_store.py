"""Saving to and loading from MinIO on the loopback interface, beside DCP's fsspec writer and reader."""

import math
import os
from collections import Counter
from contextlib import ExitStack

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

import shardkeep as sk
from benchmarks.harness import (
    MIB,
    REPEATS,
    llama_shapes,
    llama_state,
    minio_server,
    on_ranks,
    peak_memory,
    race,
    random_state,
    report,
)
from support.proxy import Proxy

SIZE = 512 * MIB
LATENCY = 0.03
OURS, DCP = "shardkeep", "DCP, 4 threads, read cache off"


def save(name, uri, state, server):
    if name == OURS:
        sk.save(uri, state, options=server.options)
    else:
        writer = FsspecWriter(uri, thread_count=4, sync_files=False, **server.storage_options)
        dcp.save(state, storage_writer=writer)


def load(name, uri, state, server):
    if name == OURS:
        sk.load(uri, state, options=server.options)
    else:
        dcp.load(state, storage_reader=FsspecReader(uri, default_cache_type="none", **server.storage_options))


def time_both(rank, minio, routes, shapes=None):
    """The medians of each step. `routes` gives the server to use for each step and contender."""
    state = random_state(shapes or llama_shapes(SIZE))
    loaded = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    uris = {}

    def new_location(name):
        if name in uris:
            minio.filesystem().rm(uris[name], recursive=True)
        uris[name] = minio.uri()

    def contenders(step, target):
        return {n: lambda n=n: step(n, uris[n], target, routes[step.__name__, n]) for n in (OURS, DCP)}

    def check_and_clear(name):
        if name == DCP:  # It follows our load.
            assert all(torch.equal(loaded[key], state[key]) for key in state)
        for tensor in loaded.values():
            tensor.zero_()

    seconds = {"save": race(contenders(save, state), before=new_location)}
    seconds["load"] = race(contenders(load, loaded), before=check_and_clear)
    minio.filesystem().rm(list(uris.values()), recursive=True)
    return seconds


def extra_memory(rank, name, minio):
    # A small checkpoint first, so that imports and clients are not counted.
    for state in ({"small": torch.ones(1)}, llama_state(SIZE)):
        uri = minio.uri()
        peak = peak_memory(lambda: (save(name, uri, state, minio), load(name, uri, state, minio)))  # noqa: B023
    minio.filesystem().rm(uri, recursive=True)
    return peak


def steps():
    return [(step, name) for step in ("save", "load") for name in (OURS, DCP)]


def direct(minio, title):
    seconds = on_ranks(1, time_both, minio, dict.fromkeys(steps(), minio))
    report(f"Save, {title}", seconds["save"], {"DCP": 1.4})
    report(f"Load, {title}", seconds["load"], {"DCP": 4})


def smaller(minio, title):
    for count, shape in ((10, (5632, 2048)), (160, (512, 1408))):
        shapes = {f"w{n}": shape for n in range(count)}
        seconds = on_ranks(1, time_both, minio, dict.fromkeys(steps(), minio), shapes)
        size = 2 * sum(map(math.prod, shapes.values())) / MIB
        report(f"Load, {size:.0f} MiB in {len(shapes)} tensors", seconds["load"], {"DCP": 5})


def rows_to_columns(minio, title):
    def body(rank, uri):
        sk.save(uri, llama_state(SIZE, shard_dim=0), options=minio.options)
        state, counts = llama_state(SIZE, shard_dim=1), {}

        def load(**options):
            counts[bool(options)] = torch.tensor(sk.load(uri, state, options=minio.options | options).bytes)

        seconds = race({OURS: load, "each rank reads whole rows": lambda: load(exchange=False)})
        for count in counts.values():
            dist.all_reduce(count)
        size = sum(tensor.nbytes for tensor in state.values())
        return seconds, [int(count) / size for count in counts.values()]

    seconds, (shared, alone) = on_ranks(4, body, minio.uri())
    report("Load of rows as columns on 4 ranks", seconds)
    print(f"  read: {shared:.3f} times the tensors' bytes (target 1.15), and {alone:.3f} without sharing")


def delayed(minio, title):
    with ExitStack() as stack:
        proxies = {step: stack.enter_context(Proxy(minio.endpoint, LATENCY)) for step in steps()}
        seconds = on_ranks(1, time_both, minio, {step: minio.at(p.endpoint) for step, p in proxies.items()})
    for step, medians in seconds.items():
        report(f"{step.title()}, {title}, {LATENCY * 1000:.0f} ms added to each request", medians)
        for name in medians:
            methods = Counter(request.method for request in proxies[step, name].requests)
            kinds = ", ".join(
                f"{count / (REPEATS + 1):g} {method}" for method, count in methods.most_common()
            )
            print(f"  {name:<44}{methods.total() / (REPEATS + 1):9g} requests ({kinds})")


def memory(minio, title):
    print(f"\nPeak extra memory of a save and a load, {title}; the budget is 256 MiB")
    for name in (OURS, DCP):
        print(f"  {name:<44}{on_ranks(1, extra_memory, name, minio) / MIB:9.0f} MiB", flush=True)


def main():
    size = 2 * sum(map(math.prod, llama_shapes(SIZE).values()))
    with minio_server() as minio:
        for part in (direct, smaller, rows_to_columns, delayed, memory):
            if part.__name__ in os.environ.get("BENCH_PARTS", part.__name__).split():
                part(minio, f"{size / MIB:.0f} MiB on MinIO, 1 rank")
