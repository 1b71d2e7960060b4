"""How version_1/ was made: `cd tests && python -m release.write_version_1`. It replaces nothing."""

import math
from pathlib import Path

import torch.distributed.checkpoint as dcp

import shardkeep as sk
from release import version_1_states as states
from release.version_1_states import SAVED
from shardkeep.dcp import StorageWriter
from shardkeep.planner import balance
from support.ranks import RankPool

FOLDER = Path(__file__).with_name("version_1")


def write_alone(folder):
    sk.save(folder / "plain", states.trained(SAVED) | states.leaves(SAVED), options={"allow_pickle": True})
    dcp.save(states.flattened(SAVED), storage_writer=StorageWriter(folder / "flattened"))
    # Other tools' formats, to which Shardkeep adds records of its own.
    sk.save(f"dcp+file://{folder}/dcp", states.trained(SAVED) | {"at": {30: SAVED}})
    sk.save(f"hf+file://{folder}/hf", states.trained(SAVED)["model"])

    with sk.Checkpointer(folder / "root") as checkpointer:
        for number, loss in [(10, 3.5), (20, 1.5), (30, 0.5)]:
            checkpointer.save(number, states.step(number), {"loss": loss}, pin=number == 10)
    with sk.Checkpointer(folder / "root") as checkpointer:
        checkpointer.restore(states.step(0), 20)
        checkpointer.save(25, states.step(25), {"loss": math.nan})


def write_together(rank, folder):
    state, node = states.distributed(rank, SAVED), states.NODES[rank]
    states.seed_generators(SAVED)
    # Replicas then write a small tensor in parts, as they otherwise do only from 8 MiB on.
    balance.MIN_PART = 16
    sk.save(folder / "sharded", state)
    sk.save(folder / "rank_local", state, collective=False)
    sk.save(f"peer+file://{folder}/peer/{node}", state, options={"node": node})


if __name__ == "__main__":
    FOLDER.mkdir()
    write_alone(FOLDER)
    pool = RankPool()
    try:
        pool.run(states.RANKS, write_together, FOLDER)
    finally:
        pool.close()
