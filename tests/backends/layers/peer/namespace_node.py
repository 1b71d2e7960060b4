"""One node of test_namespaces.py. It prints each event as JSON, and waits for its input after "midway"."""

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

import shardkeep as sk
from backends.layers.peer.cluster import Cluster, assert_is, make_state
from shardkeep_backends.stores.filesystem import FileStore

ROWS = 30_000
"""Far more than fits in the sockets' buffers, so that the cut comes in the middle of the transfers."""


def say(**event):
    print(json.dumps(event), flush=True)


def join(address, rank, size):
    dist.init_process_group(
        "gloo", init_method=f"tcp://{address}", rank=rank, world_size=size, timeout=timedelta(seconds=120)
    )


def pausing_put(self, key, data, put=FileStore.put, **keywords):
    def interrupted():
        for number, buffer in enumerate(data):
            if number == 3 and "/00002-" in key and dist.get_rank() == 2:
                say(event="midway")
                sys.stdin.readline()
            yield buffer

    put(self, key, interrupted(), **keywords)


def main(rank, host, root, timeout):
    join(f"{host}:29500", rank, 3)
    cluster = Cluster(root, "abc")
    cluster.named("run/step-1").save(make_state(1))
    state = make_state(2, rows=ROWS)
    with patch.object(FileStore, "put", pausing_put):
        try:
            cluster.named("run/step-2").save(state, timeout=timeout)
            say(event="saved")
        except sk.CheckpointError as error:
            say(event="failed", kind=type(error).__name__, message=str(error), at=time.monotonic())

    dist.destroy_process_group()
    join(f"{host}:29501", rank, 2)
    with sk.Checkpointer(cluster.uri, options=cluster.options()) as ckpt:
        step = ckpt.restore(state := make_state(None))
    assert_is(state, 1)
    say(event="restored", step=step)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(os.environ["RANK"]), sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))
