"""State that belongs to a data-parallel rank, when the tensor-parallel degree changes."""

import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import shardkeep as sk
from support.models import assert_same


def mesh_of(dp):
    return init_device_mesh("cpu", (dp, dist.get_world_size() // dp), mesh_dim_names=("dp", "tp"))["dp"]


class KeyedLoader:
    """Files its position under its data-parallel rank, as torchtitan's loader does."""

    def __init__(self, rank, position=None):
        self.key, self.position = f"dp_rank_{rank}", position

    def state_dict(self):
        return {self.key: pickle.dumps(self.position), "epoch": 0 if self.position is None else 3}

    def load_state_dict(self, state):
        assert state.keys() == {self.key, "epoch"} and state["epoch"] == 3
        self.position = pickle.loads(state[self.key])


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    """Two data-parallel ranks, of two tensor-parallel ranks each."""
    uri = tmp_path_factory.mktemp("dp2-tp2")

    def body(rank):
        mesh, dp = mesh_of(2), rank // 2
        state = {
            "keyed": KeyedLoader(dp, 10 + dp),
            "marked": sk.PerRank(KeyedLoader(dp, 10 + dp)),
            "nested": {"loaders": {f"dp_rank_{dp}": 10 + dp}, "step": 1},
            "conflict": {f"dp_rank_{dp}": rank},
            "mesh": sk.PerRank({"seen": [torch.tensor(10 + dp)], "rng": sk.RNG()}, group=mesh),
            "group": sk.PerRank(10 + dp, group=mesh.get_group()),
            "disagreeing": sk.PerRank(rank, group=mesh),
            "ungrouped": sk.PerRank([torch.tensor(rank)]),
        }
        sk.save(uri, state)
        live = {key: sk.PerRank(None, group=mesh) for key in ("group", "disagreeing", "ungrouped")}
        sk.load(uri, live)
        assert_same([marker.value for marker in live.values()], [10 + dp, rank, [torch.tensor(rank)]])

    ranks.run(4, body)
    return uri


@pytest.mark.parametrize("options", [None, {"on_resize": "first"}])
def test_dicts_that_are_keyed_by_rank_need_no_marker(ranks, saved, options):
    def body(rank):
        nested = {"loaders": {f"dp_rank_{rank}": 0}, "step": 0}
        state = {"keyed": KeyedLoader(rank), "marked": sk.PerRank(KeyedLoader(rank)), "nested": nested}
        sk.load(saved, state, options=options)
        assert nested == {"loaders": {f"dp_rank_{rank}": 10 + rank}, "step": 1}
        return state["keyed"].position, state["marked"].value.position

    assert ranks.run(2, body) == [(10, 10), (11, 11)]


def test_no_ranks_position_is_dropped_or_made_up(saved):
    with pytest.raises(sk.StateMismatchError, match=r"unexpected in the checkpoint: keyed\.dp_rank_1"):
        sk.load(saved, {"keyed": KeyedLoader(0)})
    sk.load(saved, state := {"keyed": KeyedLoader(1)}, allow_unexpected="keyed.dp_rank_0")
    assert state["keyed"].position == 11
    for state in ({"keyed": KeyedLoader(2)}, {"nested": {}}, {"conflict": {"dp_rank_0": 0}}):
        with pytest.raises(sk.StateMismatchError, match="is each rank's own, saved on 4 ranks"):
            sk.load(saved, state)


@pytest.mark.filterwarnings("ignore:The random generators")
def test_a_marker_follows_its_group(ranks, saved):
    def body(rank):
        mesh = mesh_of(2)
        seen = {"seen": [torch.tensor(0)], "rng": sk.RNG()}
        state = {"mesh": sk.PerRank(seen, group=mesh), "group": sk.PerRank(0, group=mesh.get_group())}
        sk.load(saved, state)
        with pytest.raises(sk.StateMismatchError, match=r"disagreeing\.rank_0_of_2 is each rank's own"):
            sk.load(saved, {"disagreeing": sk.PerRank(0, group=mesh)})
        return seen["seen"][0].item(), state["group"].value

    assert ranks.run(2, body) == [(10, 10), (11, 11)]
    assert sk.read(saved, "group") == {"group": {"rank_0_of_2": 10, "rank_1_of_2": 11}}


def test_the_same_ranks_in_another_arrangement(ranks, saved):
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("tp", "dp"))["dp"]
        sk.load(saved, state := {"group": sk.PerRank(0, group=mesh)})
        with pytest.raises(sk.StateMismatchError, match="differed between ranks that had the same rank in"):
            sk.load(saved, {"disagreeing": sk.PerRank(0, group=mesh)})
        return state["group"].value

    assert ranks.run(4, body) == [10, 11, 10, 11]


def test_on_resize_applies_when_the_group_changes_size(ranks, saved):
    def body(rank):
        def loaded(on_resize):
            sk.load(saved, {"group": (marker := sk.PerRank(0, on_resize, group=dist.group.WORLD))})
            return marker.value

        with pytest.raises(
            sk.StateMismatchError, match=r"group is each rank's own, saved on 2 ranks.* has 4"
        ):
            loaded(None)
        return [loaded(policy) for policy in ("keep", "first", lambda *arguments: arguments)]

    assert ranks.run(4, body) == [[0, 10, ([10, 11], rank, 4)] for rank in range(4)]


def test_a_recovered_rank_keeps_the_value_of_its_own_position(ranks):
    def body(rank):
        state = {"data": sk.PerRank(rank, group=dist.group.WORLD), "step": 5 - rank}
        sk.recover(state, source=0, target=1)
        return state["data"].value, state["step"]

    assert ranks.run(2, body) == [(0, 5), (1, 5)]


def test_a_group_of_another_type_is_refused():
    with pytest.raises(sk.CheckpointError, match=r"group must be a process group or a device mesh.*'dp'"):
        sk.PerRank(1, group="dp")
