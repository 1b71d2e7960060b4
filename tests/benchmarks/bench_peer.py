"""Peer replication on 2 ranks, beside torch's stager, raw gloo and MinIO.

Each rank has a folder of its own as its node's disk. Both share this machine's cores and one real disk.
BENCH_PARTS picks some of "save", "transfer" and "recovery".
"""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch.distributed.checkpoint.staging import _ReplicationStager

import shardkeep as sk
from benchmarks.harness import GIB, llama_state, minio_server, on_ranks, race, report, scratch
from shardkeep.backend import Store
from shardkeep.coordinator.group import coordinator_of
from shardkeep.tensors.memory import host_bytes
from shardkeep_backends.layers.peer.transport import PGTransport

PARTS = os.environ.get("BENCH_PARTS", "save transfer recovery").split()
TIMEOUT = timedelta(minutes=5)


def node(root, rank):
    return {"uri": f"peer+file://{root}/node{rank}/run", "options": {"node": f"node{rank}"}}


def saves(rank, root):
    state = llama_state(GIB, shard_dim=0)
    disk = root / f"node{rank}"
    stager = _ReplicationStager(dist.group.WORLD, TIMEOUT, storage_dir=str(disk))

    def write_twice():
        for copy in range(2):
            with open(disk / f"raw{copy}", "wb", buffering=0) as file:
                for tensor in state.values():
                    file.write(host_bytes(tensor.to_local()))
                os.fsync(file.fileno())

    def clear(name):
        shutil.rmtree(disk)
        disk.mkdir()
        os.sync()

    contenders = {
        "shardkeep": lambda: sk.save(state=state, **node(root, rank)),
        "_ReplicationStager (no local copy)": lambda: stager.stage(state),
        "write and fsync of both copies, no transfer": write_twice,
    }
    return race(contenders, before=clear)


class Sink(Store):
    """Takes an object's bytes, and keeps none."""

    uri = "sink://"
    read_into = list = delete = stat = None

    def put(self, key, data, *, size=None, exclusive=False):
        for _ in data:
            pass


def transfers(rank):
    state = llama_state(GIB)

    def raw():
        for work in [(dist.irecv if rank else dist.isend)(tensor, 1 - rank) for tensor in state.values()]:
            work.wait()

    def raw_in_turn():
        for tensor in state.values():
            (dist.recv if rank else dist.send)(tensor, 1 - rank)

    def replicate():
        with coordinator_of(None).begin("replicate", 60) as operation:
            operation.barrier()
            transport = PGTransport(Sink(), operation, 8 << 20)
            with transport.connected(), ThreadPoolExecutor(Sink.concurrency) as threads:
                views = [host_bytes(tensor) for tensor in state.values()] if rank == 0 else []
                objects = [views[start :: Sink.concurrency] for start in range(Sink.concurrency)]
                list(
                    threads.map(lambda data: transport.put("object", data, None, [1]), filter(None, objects))
                )
                operation.barrier()

    return race(
        {
            "shardkeep": replicate,
            "raw gloo, all tensors posted at once": raw,
            "raw gloo, one tensor at a time": raw_in_turn,
        }
    )


def recoveries(rank, root, uri, server):
    state = llama_state(GIB, shard_dim=0)
    here = node(root, rank)
    sk.save(state=state, **here)
    sk.save(uri, state, options=server.options)

    def wipe(name):
        if rank == 1 and "intact" not in name:
            shutil.rmtree(root / "node1", ignore_errors=True)
        os.sync()

    def load(**options):
        return lambda: sk.load(here["uri"], state, options=here["options"] | options)

    contenders = {
        "shardkeep": load(),
        "  with both nodes intact": load(),
        "  one node wiped, repair=False": load(repair=False),
        "load from MinIO": lambda: sk.load(uri, state, options=server.options),
    }
    return race(contenders, before=wipe)


def main():
    if "save" in PARTS:
        with scratch() as disk, tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
            for name, root in (("disk", disk), ("/dev/shm", Path(memory))):
                title = f"Replicated save of 1 GiB on 2 ranks, to {name}"
                report(title, on_ranks(2, saves, root), {"_ReplicationStager": 1})
    if "transfer" in PARTS:
        report("Replication of 1 GiB into no store", on_ranks(2, transfers), {"raw gloo": 0.8})
    if "recovery" in PARTS:
        with scratch() as root, minio_server() as server:
            title = "Load of 1 GiB on 2 ranks after one node was wiped, its copies made again (warm cache)"
            report(title, on_ranks(2, recoveries, root, server.uri(), server))
