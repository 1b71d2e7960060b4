"""State that differs between ranks, marked or not."""

import collections
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import shardkeep as sk
from support.models import assert_same


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def differing(rank):
    last_byte = torch.zeros(1 << 20, dtype=torch.uint8)
    last_byte[-1] = rank == 2
    return {
        "same": torch.arange(5),
        "last_byte": last_byte,
        "tied": last_byte,
        "position": rank,
        "shape": torch.ones(rank + 1),
        "form": [torch.ones(1)] * rank,
        "buffer": Holder(
            {"items": [torch.full((1,), n) for n in range(rank + 1)], f"key{rank}": torch.ones(1)}
        ),
    }


@pytest.mark.parametrize("collective", [True, False])
def test_copies_that_differ_return_to_their_rank(ranks, tmp_path, collective):
    def body(rank):
        saved = differing(rank)
        sk.save(tmp_path, saved, collective=collective)
        torch.distributed.barrier()
        state = {key: torch.full_like(v, 7) if torch.is_tensor(v) else None for key, v in saved.items()}
        sk.load(tmp_path, state | {"buffer": (holder := Holder())}, collective=collective)
        assert_same(holder.state, saved.pop("buffer").state)
        del state["buffer"]
        sk.load(tmp_path, state, collective=collective)
        assert_same(state, saved)

    ranks.run(3, body)
    assert set(sk.inspect(tmp_path).per_rank) == {
        "last_byte",
        "tied",
        "position",
        "shape",
        "form",
        "buffer.items",
    }
    assert sk.read(tmp_path, "position") == {"position": {0: 0, 1: 1, 2: 2}}
    sk.verify(tmp_path)


def test_an_ordered_dict_keeps_each_ranks_order(ranks, tmp_path):
    def body(rank):
        cache = collections.OrderedDict((key, torch.tensor(key)) for key in (rank, 1 - rank))
        sk.save(tmp_path, {"cache": cache})
        sk.load(tmp_path, state := {"cache": None})
        assert state["cache"] == cache

    ranks.run(2, body)


def test_copies_are_judged_anew_at_each_save(ranks, tmp_path):
    def body(rank):
        for step, (a, b) in enumerate([(0, 0), (rank, 0), (0, rank), (rank, rank), (0, 0)]):
            sk.save(tmp_path / str(step), {"a": a, "b": torch.tensor(b), "c": 1})
        sk.save(tmp_path / "5", {"a": rank}, options={"compare_copies": False})

    ranks.run(2, body)
    assert [sk.inspect(tmp_path / str(step)).per_rank for step in range(6)] == [
        (),
        ("a",),
        ("b",),
        ("a", "b"),
        (),
        (),
    ]


def test_buffers_take_the_lowest_ranks(ranks, tmp_path):
    def body(rank):
        norm = nn.BatchNorm1d(1 << 12)
        norm.running_mean.fill_(rank + 1)
        sk.save(tmp_path, norm)

    ranks.run(2, body)
    assert sk.read(tmp_path)["running_mean"].unique().tolist() == [1]


@pytest.mark.parametrize("collective", [True, False])
def test_buffers_return_to_their_rank_where_the_parameters_differ(ranks, tmp_path, collective):
    def body(rank):
        for step, weight in enumerate([rank, rank, 1]):
            stage, fresh = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
            stage.weight.data.fill_(weight)
            stage.running_mean.fill_(rank + 1)
            sk.save(tmp_path / str(step), {"stage": stage, "position": rank}, collective=collective)
            torch.distributed.barrier()
            sk.load(tmp_path / str(step), {"stage": fresh})
            assert fresh.running_mean[0] == (rank + 1 if step < 2 else 1)

    ranks.run(2, body)
    assert sk.inspect(tmp_path / "1").per_rank == ("stage.weight", "stage.running_mean", "position")


def test_different_tensors_on_equal_meshes_are_not_taken_for_replicas(ranks, tmp_path):
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("experts", "tp"))["tp"]

        def expert(value):
            return DTensor.from_local(torch.full((2,), value), mesh, [Shard(0)])

        sk.save(
            tmp_path,
            {"expert": expert(rank), "shared": expert(rank % 2), "marked": sk.PerRank(expert(-rank))},
        )
        state = {"expert": expert(9), "marked": sk.PerRank(expert(9))}
        sk.load(tmp_path, state)
        assert (state["expert"].to_local()[0], state["marked"].value.to_local()[0]) == (rank, -rank)

    ranks.run(4, body)
    assert sk.read(tmp_path, "shared")["shared"].tolist() == [0, 0, 1, 1]
    with pytest.raises(sk.CheckpointError, match="holds 2 elements of expert where 4 are needed"):
        sk.read(tmp_path, "expert")


@pytest.fixture(scope="module")
def saved_on_three(ranks, tmp_path_factory):
    uri = tmp_path_factory.mktemp("three")

    def body(rank):
        loader = Holder({"seen": torch.full((2,), rank + 1)})
        sk.save(
            uri,
            {"data": sk.PerRank(loader), "n": sk.PerRank(rank + 1), "implicit": rank + 1, "rng": sk.RNG()},
        )
        state = {"n": sk.PerRank(None)}
        sk.load(uri, state)
        assert state["n"].value == rank + 1

    ranks.run(3, body)
    return uri


def test_another_world_size_is_an_error_until_told_what_to_do(saved_on_three):
    with pytest.raises(
        sk.StateMismatchError, match=r"(?s)n is each rank's own, saved on 3.*implicit is.*on_resize"
    ):
        sk.load(saved_on_three, {"n": sk.PerRank(0), "implicit": 0})


@pytest.mark.parametrize(
    ("policy", "expected"), [("keep", 0), ("first", 1), (lambda saved, rank, size: sum(saved) + size, 7)]
)
def test_on_resize(saved_on_three, policy, expected):
    state = {"n": sk.PerRank(0, on_resize=policy), "implicit": 0}
    sk.load(saved_on_three, state, options={"on_resize": policy})
    assert (state["n"].value, state["implicit"]) == (expected, expected)


def test_on_resize_can_merge_an_objects_states(saved_on_three):
    def merge(saved, rank, size):
        return {"seen": torch.cat([state["seen"] for state in saved])}

    sk.load(saved_on_three, {"data": sk.PerRank(loader := Holder(), on_resize=merge)})
    assert loader.state["seen"].tolist() == [1, 1, 2, 2, 3, 3]


def test_generators_keep_their_state_on_a_resize_and_say_so(saved_on_three):
    before = torch.get_rng_state()
    with pytest.warns(UserWarning, match="keep their live state"):
        sk.load(saved_on_three, {"rng": sk.RNG()})
    assert torch.equal(torch.get_rng_state(), before)


def test_per_rank_state_in_a_torch_file_does_not_go_to_every_rank(ranks, tmp_path):
    uri = f"torch+file://{tmp_path}/file"
    sk.save(uri, {"rng": sk.RNG(), "data": sk.PerRank({"seen": torch.ones(1), "at": 6})})

    def body(rank):
        before = torch.manual_seed(rank).get_state()
        with pytest.raises(sk.StateMismatchError, match="data is each rank's own, saved on 1"):
            sk.load(uri, {"data": sk.PerRank({})})
        data = sk.PerRank({}, on_resize=lambda saved, rank, size: saved[0] | {"at": saved[0]["at"] + rank})
        with pytest.warns(UserWarning, match="keep their live state"):
            sk.load(uri, {"rng": sk.RNG(), "data": data})
        assert torch.equal(torch.get_rng_state(), before)
        assert_same(data.value, {"seen": torch.ones(1), "at": 6 + rank})

    ranks.run(2, body)


def mixture(mesh, amax, how):
    """Experts with a buffer and a quantizer, beside a norm. `mesh` shards the experts, and then all."""
    experts = nn.Module()
    experts.weight = nn.Parameter(torch.ones(4, 4))
    experts.quantizer = nn.Module()
    model = nn.ModuleDict({"experts": experts, "norm": nn.BatchNorm1d(4)})
    for part in (experts, experts.quantizer):
        part.register_buffer("amax", torch.tensor([amax]))
    model.norm.running_mean.fill_(amax)
    if how in ("experts", "experts that FSDP2 ignores"):
        experts.weight = nn.Parameter(DTensor.from_local(torch.ones(2, 4), mesh, [Shard(0)]))
    if how in ("FSDP2", "experts that FSDP2 ignores"):
        ignored = {experts.weight} if how != "FSDP2" else set()
        model = fully_shard(nn.Sequential(*model.values()), mesh=mesh, ignored_params=ignored)
    return nn.Sequential(*model.values()) if isinstance(model, nn.ModuleDict) else model


@pytest.mark.parametrize("how", ["experts", "experts that FSDP2 ignores", "FSDP2"])
def test_buffers_beside_sharded_experts_return_to_their_rank(ranks, tmp_path, how):
    def body(rank):
        mesh = init_device_mesh("cpu", (2,))
        sk.save(tmp_path, mixture(mesh, 10.0 + rank, how))
        sk.load(tmp_path, fresh := mixture(mesh, 0.0, how))
        return fresh[0].amax.item(), fresh[0].quantizer.amax.item()

    assert ranks.run(2, body) == [(10, 10), (10, 10) if how == "FSDP2" else (11, 11)]
    with warnings.catch_warnings(record=True, action="always") as caught:
        sk.load(tmp_path, whole := mixture(None, 0.0, "whole"))
    assert whole[0].amax == 10
    assert any("buffer 0.amax differed between the 2" in str(w.message) for w in caught) == (how != "FSDP2")
