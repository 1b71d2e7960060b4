"""Checkpoints of format version 1 open in every later release. Never write version_1/ again."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardkeep as sk
from release import version_1_states as states
from release.version_1_states import SAVED
from shardkeep.cli import main
from shardkeep.dcp import StorageReader

STORED = Path(__file__).with_name("version_1")
PICKLE = {"allow_pickle": True}


def spelt(value):
    """A form that is equal only for equal types, order and bits."""
    if hasattr(value, "local_shards"):
        return spelt([shard.tensor for shard in value.local_shards()])
    if hasattr(value, "to_local"):
        return spelt(value.to_local())
    if isinstance(value, torch.Tensor):
        # Most rare dtypes cannot be copied, but those are saved contiguous.
        flat = value.detach().contiguous().view(-1)
        return value.dtype, tuple(value.shape), flat.view(torch.uint8).tolist() if flat.numel() else []
    if isinstance(value, sk.PerRank):
        return spelt(value.value)
    if isinstance(value, sk.RNG):
        return "RNG"
    if isinstance(value, torch.optim.Optimizer):
        groups = [(group["lr"], group["betas"]) for group in value.param_groups]
        moments = [value.state[p] for group in value.param_groups for p in group["params"]]
        return groups, [{key: spelt(tensor) for key, tensor in fields.items()} for fields in moments]
    if hasattr(value, "state_dict"):
        return spelt(value.state_dict())
    if isinstance(value, dict):
        items = [(repr(key), spelt(item)) for key, item in value.items()]
        return type(value), getattr(value, "default_factory", None), items
    if isinstance(value, list | tuple) or hasattr(value, "maxlen"):
        return type(value), getattr(value, "maxlen", None), [spelt(item) for item in value]
    return type(value), repr(value)


def assert_equal(actual, expected):
    assert actual.keys() == expected.keys()
    assert [key for key in expected if spelt(actual[key]) != spelt(expected[key])] == []


@pytest.mark.parametrize("name", ["plain", "flattened", "sharded", "rank_local", "root/step-25"])
def test_it_is_version_1_and_undamaged(name):
    assert json.loads((STORED / name / "shardkeep.json").read_bytes())["version"] == 1
    sk.verify(STORED / name, options=PICKLE)


def test_plain():
    state = states.trained(0) | states.leaves(0)
    lacking = [f"dtypes.{name}" for name in states.DTYPES if not hasattr(torch, name)]
    sk.load(STORED / "plain", state, options=PICKLE, allow_unexpected=lacking)
    assert_equal(state, states.trained(SAVED) | states.leaves(SAVED))
    expected = states.leaves(SAVED)
    keys = [*(f"dtypes.{name}" for name in expected["dtypes"]), *(expected.keys() - {"dtypes"})]
    assert_equal(sk.read(STORED / "plain", keys, options=PICKLE), expected)


def test_what_came_through_dcps_calls():
    sk.load(STORED / "flattened", state := states.flattened(0))
    assert_equal(state, states.flattened(SAVED))
    # To DCP's own planner, the key 30 was "30".
    dcp.load(
        state := states.flattened(0) | {"at": {"30": 0}}, storage_reader=StorageReader(STORED / "flattened")
    )
    assert_equal(state, states.flattened(SAVED) | {"at": {"30": SAVED}})


def test_our_records_in_a_dcp_folder():
    sk.load(STORED / "dcp", state := states.trained(0) | {"at": {}})
    assert_equal(state, states.trained(SAVED) | {"at": {30: SAVED}})


def test_our_record_of_ties_in_a_hugging_face_folder():
    model = states.trained(0)["model"]
    model[2].weight = torch.nn.Parameter(torch.zeros(5, 3))
    sk.load(STORED / "hf", model)
    assert spelt(model) == spelt(states.trained(SAVED)["model"])


@pytest.mark.parametrize("name", ["sharded", "rank_local"])
def test_shards_add_up_in_one_process(name):
    state = sk.read(STORED / name)
    assert_equal(state["tensors"], states.whole_tensors(SAVED))
    assert_equal(state["own"], {rank: states.own(rank, SAVED) for rank in range(states.RANKS)})


@pytest.mark.parametrize(
    ("name", "lost"), [("sharded", ""), ("rank_local", ""), *(("peer", n) for n in "abc")]
)
def test_each_rank_gets_its_own_back(name, lost, ranks, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    if lost:
        shutil.rmtree(folder / lost)

    def draws():
        return random.random(), np.random.random(), torch.rand(1).item()

    def body(rank):
        state, node = states.distributed(rank, 0), states.NODES[rank]
        states.seed_generators(0)
        if name == "peer":
            sk.load(f"peer+file://{folder}/{node}", state, options={"node": node})
        else:
            sk.load(folder, state)
        drawn = draws()
        assert_equal(state, states.distributed(rank, SAVED))
        states.seed_generators(SAVED)
        assert drawn == draws()

    ranks.run(states.RANKS, body)


def test_a_root_keeps_its_rollback_pins_and_metrics(tmp_path, capsys):
    root = shutil.copytree(STORED / "root", tmp_path / "root")
    assert main(["ls", str(root), "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["steps"]
    assert [(row["step"], row["metrics"]["loss"], row["pinned"], row["superseded"]) for row in rows] == [
        (10, 3.5, True, False),
        (20, 1.5, False, False),
        (25, None, False, False),
        (30, 0.5, False, True),
    ]
    with sk.Checkpointer(root, keep_best=1, metric="loss") as checkpointer:
        state = states.step(0)
        assert checkpointer.restore(state) == 25
        assert_equal(state, states.step(25))
        checkpointer.save(40, state, {"loss": 2.0})
    assert sorted(folder.name for folder in root.glob("step-*")) == ["step-10", "step-20", "step-40"]
