"""Any nesting, with stock DCP as the oracle for its keys."""

import tempfile
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

import shardkeep as sk
from shardkeep.dcp import StorageReader
from support.models import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

KEYS = st.sampled_from(["a", "b", "5", 0, 1, -2, 2.5, None])
NODES = st.recursive(
    st.integers(1, 9) | st.integers(1, 9).map(lambda n: torch.full((2,), n)),
    lambda nodes: (
        st.lists(nodes, max_size=3) | st.tuples(nodes, nodes) | st.dictionaries(KEYS, nodes, max_size=3)
    ),
    max_leaves=8,
)


def zeroed(node):
    if isinstance(node, dict):
        return {key: zeroed(child) for key, child in node.items()}
    return type(node)(map(zeroed, node)) if isinstance(node, list | tuple) else node * 0


@settings(max_examples=30)
@given(NODES)
def test_keys_are_dcps_and_a_load_restores_the_state(node):
    state = {"top": node, "step": 1}
    with tempfile.TemporaryDirectory() as folder:
        stock = dcp.save(state, checkpoint_id=f"{folder}/stock")
        sk.save(f"dcp+file://{folder}/ours", state)
        sk.save(f"{folder}/native", state)
        assert dcp.FileSystemReader(f"{folder}/ours").read_metadata().planner_data == stock.planner_data
        assert StorageReader(f"{folder}/native").read_metadata().planner_data == stock.planner_data
        for name in ("stock", "ours"):
            with warnings.catch_warnings(action="error"):
                sk.load(f"{folder}/{name}", live := zeroed(state))
            assert_same(live, state)
