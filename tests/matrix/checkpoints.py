"""Writes a checkpoint of each kind, or checks those that other versions wrote.

cd tests && python -m matrix.checkpoints write FOLDER
cd tests && python -m matrix.checkpoints read FOLDER...
"""

import random
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

import shardkeep as sk
from release import version_1_states as states
from release.test_version_1 import PICKLE, assert_equal, spelt
from release.version_1_states import SAVED
from shardkeep.dcp import StorageWriter
from support.ranks import RankPool


def everything(seed):
    state = states.trained(seed) | states.leaves(seed)
    state["dtypes"].pop("float4_e2m1fn_x2", None)  # torch 2.7 lacks it.
    return state


def weights(seed):
    return {"weight": states.noise("weight", seed, 5, 3), "bias": states.noise("bias", seed, 3)}


def exact_in_fp8():
    """The largest value is FP8's own, so the scale is 1."""
    weight = torch.arange(128 * 128).remainder(15).view(128, 128).bfloat16()
    weight[0, 0] = 448
    return {"layers.0.mlp.up_proj.weight": weight}


def in_blocks(state):
    """The tensors of which each rank holds one block, as DCP requires."""
    return {name: tensor for name, tensor in state["tensors"].items() if name != "strided"}


def draws():
    return random.random(), np.random.random(), torch.rand(1).item()


def write_alone(folder):
    sk.save(folder / "native", everything(SAVED), options=PICKLE)
    sk.save(f"dcp+file://{folder}/dcp", states.trained(SAVED))
    sk.save(f"torch+file://{folder}/ours.pt", weights(SAVED))
    sk.save(f"hf+file://{folder}/hf", weights(SAVED))
    sk.save(f"hfq+file://{folder}/fp8", exact_in_fp8())
    dcp.save(weights(SAVED), storage_writer=StorageWriter(folder / "adapter"))
    dcp.save(weights(SAVED), checkpoint_id=folder / "stock")
    torch.save(weights(SAVED), folder / "stock.pt")
    with sk.Checkpointer(folder / "root") as checkpointer:
        checkpointer.save(10, states.step(10))


def write_together(rank, folder):
    state = states.distributed(rank, SAVED)
    states.seed_generators(SAVED)
    sk.save(folder / "sharded", state)
    dcp.save(in_blocks(state), checkpoint_id=folder / "stock_sharded")


def read_alone(folder):
    sk.load(folder / "native", state := everything(0), options=PICKLE)
    assert_equal(state, everything(SAVED))
    sk.load(folder / "dcp", state := states.trained(0))
    assert_equal(state, states.trained(SAVED))
    for name in ("ours.pt", "hf", "adapter", "stock", "stock.pt"):
        sk.load(folder / name, state := weights(0))
        assert_equal(state, weights(SAVED))
    assert_equal(sk.read(folder / "fp8"), exact_in_fp8())
    assert_equal(sk.read(folder / "sharded")["tensors"], states.whole_tensors(SAVED))
    with sk.Checkpointer(folder / "root") as checkpointer:
        state = states.step(0)
        assert checkpointer.restore(state) == 10
    assert_equal(state, states.step(10))

    # torch's own loaders read what Shardkeep wrote in torch's formats.
    assert_equal(torch.load(folder / "ours.pt"), weights(SAVED))
    dcp.load({"model": (model := states.trained(0)["model"])}, checkpoint_id=folder / "dcp")
    assert spelt(model) == spelt(states.trained(SAVED)["model"])


def read_together(rank, folder):
    state, expected = states.distributed(rank, 0), states.distributed(rank, SAVED)
    sk.load(folder / "sharded", state)
    drawn = draws()
    assert_equal(state, expected)
    states.seed_generators(SAVED)
    assert drawn == draws()
    sk.load(folder / "stock_sharded", tensors := in_blocks(states.distributed(rank, 0)))
    assert_equal(tensors, in_blocks(expected))


if __name__ == "__main__":
    alone, together = {"write": (write_alone, write_together), "read": (read_alone, read_together)}[
        sys.argv[1]
    ]
    with closing(RankPool()) as pool:
        for folder in map(Path, sys.argv[2:]):
            alone(folder)
            pool.run(states.RANKS, together, folder)
            print(folder.name)
