"""The requests, bytes and time that the ranks of a repeated save and of a load spend on coordination.

BENCH_PARTS picks some of "real", "light" and "virtual". BENCH_RANKS gives the sizes for the last.
"""

import os
import resource
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import shardkeep as sk
from benchmarks.harness import REPEATS, on_ranks, scratch
from shardkeep.coordinator import hosted
from simulation.scale import RANKS_PER_NODE, Costs, simulate
from support.light_ranks import LightJob
from support.trees import counted_requests

PARTS = os.environ.get("BENCH_PARTS", "real light virtual").split()
LIGHT_RANKS, PROCESSES = 1024, 32


def host_of_node(rank):
    return f"127.0.0.{1 + rank // RANKS_PER_NODE}"


def real(rank, root):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    state = {f"w{n}": DTensor.from_local(torch.ones(2, 8), mesh, [Shard(0)]) for n in range(30)}
    counts = {"save": [], "load": []}
    with mock.patch.object(hosted, "host_of", lambda _: host_of_node(rank)):
        for step in range(REPEATS + 1):
            for name, call in (("save", sk.save), ("load", sk.load)):
                dist.barrier()
                with counted_requests() as counted:
                    call(root / str(step), state)
                counts[name].append(counted.total())
    return {name: statistics.median(each[1:]) for name, each in counts.items()}


def light(process, port):
    """Each thread is a rank with its own connection. Return each call's seconds and most requests."""
    share, job = LIGHT_RANKS // PROCESSES, LightJob(LIGHT_RANKS)
    stores = {
        process * share + n: dist.TCPStore("127.0.0.1", port, is_master=False, wait_for_workers=False)
        for n in range(share)
    }
    coordinators = [job.coordinator(store, rank) for rank, store in stores.items()]
    hosts = {id(store): host_of_node(rank) for rank, store in stores.items()}
    figures = {}

    def owner(client):
        """A rank has its own client of the job's store, and its own record of the keys in each other."""
        return next(
            each.rank
            for each in coordinators
            if client is each.kv
            or any(store and client._pieces is store._pieces for store in (each.tree.own, each.tree.parent))
        )

    def on_all(call):
        dist.barrier()
        start = time.perf_counter()
        list(threads.map(call, coordinators))
        dist.barrier()
        return time.perf_counter() - start

    with ThreadPoolExecutor(share) as threads, mock.patch.object(hosted, "host_of", lambda s: hosts[id(s)]):
        on_all(job.save)
        assert all(each.tree for each in coordinators)
        for name, call in (("save", job.save), ("load", job.load)):
            with counted_requests(owner) as counted:
                seconds = on_all(call)
            most = torch.tensor(max(counted[rank, "job"] + counted[rank, "tree"] for rank in stores))
            dist.all_reduce(most, dist.ReduceOp.MAX)
            figures[name] = seconds, int(most)
    return figures


def server_cost(rank):
    """The CPU seconds that a TCPStore's process spends on a small request, and on a byte that it sends."""
    server = hosted.start_server(public=False) if rank == 0 else None
    dist.broadcast_object_list(port := [server and server.port])
    client, large = hosted.connect(("127.0.0.1", port[0]), 10), 4 << 20
    client.set("large", bytes(large))

    def cost(request, count):
        dist.barrier()
        start = time.process_time()
        for _ in range(count if rank else 0):
            request()
        dist.barrier()
        return (time.process_time() - start) / count

    return cost(partial(client.add, "n", 1), 50_000), cost(partial(client.get, "large"), 100) / large


def main():
    # torch looks up the name of each store that it connects to. This keeps those queries from being sent.
    os.environ["RES_OPTIONS"] = "attempts:0"
    if "real" in PARTS:
        print(f"\nRank 0's requests, with real ranks and {RANKS_PER_NODE} on each node")
        for size in (8, 16, 32):
            with scratch() as root:
                print(f"  {size:>7} ranks: {on_ranks(size, real, root)}", flush=True)
    if "light" in PARTS:
        print(f"\n{LIGHT_RANKS:,} lightweight ranks with real TCPStores, all on this machine's cores")
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        job_store = hosted.start_server(public=False)
        for name, (seconds, requests) in on_ranks(PROCESSES, light, job_store.port).items():
            print(f"  {name}: {seconds:.2f} s, and at most {requests} requests from one rank", flush=True)
    if "virtual" in PARTS:
        request, byte = on_ranks(2, server_cost)
        print(f"\nOn the virtual clock, with {request * 1e6:.1f} us a request and {byte * 1e9:.2f} ns a byte")
        for size in map(int, os.environ.get("BENCH_RANKS", "1024 16384 100000").split()):
            for name, figures in simulate(size, Costs(request=request, byte=byte)).items():
                print(
                    f"  {size:>7} ranks, {name:<10} {figures.seconds:7.3f} s; at most {figures.requests} "
                    f"requests and {figures.sent / 1e6:.1f} MB from one rank; {figures.job_store} requests "
                    "to the job's store",
                    flush=True,
                )
