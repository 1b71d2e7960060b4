"""Tensor subclasses that keep their elements in another form. tests/libraries has torchao's own."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardkeep as sk
from support.differential import laid_bare
from support.models import assert_same
from support.subclasses import Coded, Unsliceable, distributed


def plain(seed=0, rows=12):
    return torch.randn(rows, 6, generator=torch.Generator().manual_seed(seed))


def assert_identical(actual, expected):
    assert_same(laid_bare(actual), laid_bare(expected))


def layer(weight):
    module = nn.Module()
    module.weight = module.tied = nn.Parameter(weight, requires_grad=False)
    return module


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


SAVES = {
    "native": lambda path, state: sk.save(path, state),
    "background": lambda path, state: sk.async_save(path, state).result(),
    "half": lambda path, state: sk.save(path, state, options={"dtype": "float16"}),
    "torch": lambda path, state: sk.save(f"torch+file://{path}", state),
    "dcp": lambda path, state: sk.save(f"dcp+file://{path}", state),
}


@pytest.mark.parametrize("how", SAVES)
def test_inner_tensors_come_back_bit_for_bit(tmp_path, how):
    def state(seed):
        nested = Coded.of(plain(seed))
        nested.scale = Coded.of(nested.scale, 2)
        return {
            "model": layer(Coded.of(plain(seed))),
            "nested": nested,
            "app": Holder([Coded.of(plain(seed))]),
        }

    def contents(state):
        return state["model"].weight, state["nested"], state["app"].state

    SAVES[how](tmp_path / "saved", saved := state(0))
    live = state(1)
    codes = live["model"].weight.codes
    sk.load(tmp_path / "saved", live)
    assert_identical(contents(live), contents(saved))
    assert live["model"].weight.codes is codes
    sk.convert(tmp_path / "saved", tmp_path / "copy", dtype="bfloat16")
    sk.load(tmp_path / "copy", live := state(1))
    assert_identical(contents(live), contents(saved))


def test_a_file_from_torch_save_keeps_the_inner_tensors(tmp_path):
    torch.save(layer(Coded.of(plain(0), offset=0.25)).state_dict(), tmp_path / "model.pt")
    with torch.serialization.safe_globals([Coded]):
        sk.load(tmp_path / "model.pt", live := layer(Coded.of(plain(1))))
    assert_identical(live.weight, Coded.of(plain(0), offset=0.25))


FORMS = {"plain": torch.clone, "blocks of 4": Coded.of, "blocks of 6": lambda tensor: Coded.of(tensor, 6)}


@pytest.mark.parametrize("saved", FORMS)
@pytest.mark.parametrize("live", FORMS)
def test_another_form_is_converted_as_load_state_dict_converts_it(tmp_path, saved, live):
    sk.save(tmp_path, source := layer(FORMS[saved](plain())))
    expected, ours = layer(FORMS[live](plain(1))), layer(FORMS[live](plain(1)))
    expected.load_state_dict(source.state_dict())
    with torch.serialization.safe_globals([Coded]):
        sk.load(tmp_path, ours)
    assert_identical(ours.weight, expected.weight)


def test_mismatches_are_found_before_anything_changes(tmp_path):
    sk.save(tmp_path, {"w": Coded.of(plain()), "other": torch.ones(1)})
    state = {"w": Coded.of(plain(rows=2)), "new": Coded.of(plain()), "other": torch.zeros(1)}
    with pytest.raises(sk.StateMismatchError, match=r"(?s)w has shape \(2, 6\).*missing.*: new"):
        sk.load(tmp_path, state)
    with pytest.raises(sk.StateMismatchError, match=r"w holds a .*Coded, and .*add_safe_globals"):
        sk.load(tmp_path, state | {"w": None}, allow_missing="new")
    assert state["other"] == 0
    sk.load(tmp_path, state, allow_missing=["w", "new"], allow_unexpected="w")
    assert_identical((state["w"], state["other"]), (Coded.of(plain(rows=2)), torch.ones(1)))


@pytest.mark.parametrize(
    "damage",
    [
        lambda parts: parts["__inner__"].pop("scale"),
        lambda parts: parts.update(__subclass__=(1, 2)),
        lambda parts: parts.update(__subclass__=(*parts["__subclass__"][:3], ((2, 7, 1),))),
        lambda parts: parts.update(__subclass__=(*parts["__subclass__"][:3], ((1 << 40, 0, 1),))),
    ],
)
def test_parts_that_do_not_fit_their_description_are_damage(tmp_path, damage):
    sk.save(tmp_path / "whole", {"w": Coded.of(plain())})
    damage((parts := sk.read(tmp_path / "whole"))["w"])
    sk.save(tmp_path / "damaged", parts)
    with pytest.raises(sk.CorruptCheckpointError, match="description"):
        sk.load(tmp_path / "damaged", {"w": Coded.of(plain())})


def job(seed, mesh_shape, encode=Coded.of, rows=12, dim=0):
    """A composite weight, and a plain parameter with composite optimizer state. Seed 0 has stepped."""
    weight, moment, parameter = encode(plain(seed, rows)), encode(plain(5, rows)), plain(seed, rows)
    if mesh_shape:
        mesh = init_device_mesh("cpu", mesh_shape)
        placements = [Replicate()] * (len(mesh_shape) - 1) + [Shard(dim)]
        weight, moment = (distributed(plain(n, rows), mesh, placements, encode) for n in (seed, 5))
        parameter = distribute_tensor(parameter, mesh, placements, src_data_rank=None)
    optimizer = torch.optim.SGD([parameter])
    if not seed:
        optimizer.state[parameter] = {"moment": moment}
    return {"weight": weight, "parameter": parameter, "optim": optimizer}


def assert_loads(uri, *how, without=(), **more):
    live, expected = (
        {k: v for k, v in job(seed, *how, **more).items() if k not in without} for seed in (1, 0)
    )
    with torch.serialization.safe_globals([Coded, Unsliceable]):
        sk.load(uri, live)
    for state in (live, expected):
        state["optim"] = list(state["optim"].state.values()) if "optim" in state else None
    assert_identical(live, expected)


@pytest.mark.parametrize(("before", "after"), [((2,), (3,)), ((2, 2), (2,)), ((2,), ()), ((), (2,))])
def test_blocks_are_resharded(ranks, tmp_path, before, after):
    ranks.run(torch.Size(before).numel(), lambda rank: sk.async_save(tmp_path, job(0, before)).result())
    ranks.run(torch.Size(after).numel(), lambda rank: assert_loads(tmp_path, after))
    assert sk.inspect(tmp_path).per_rank == ()


def test_a_subclass_that_cannot_slice_is_resharded_by_the_live_shapes(ranks, tmp_path):
    ranks.run(2, lambda rank: sk.save(tmp_path, job(0, (2,), Unsliceable.of)))
    assert_loads(tmp_path, (), Unsliceable.of, without=["optim"])
    with pytest.raises(sk.StateMismatchError, match=r"moment was saved as 2 shard.*cannot be sliced"):
        assert_loads(tmp_path, (), Unsliceable.of)
    with pytest.raises(sk.StateMismatchError, match="another block size"):
        assert_loads(tmp_path, (), lambda tensor: Unsliceable.of(tensor, 8), without=["optim"])


def mixed(shard):
    return Coded.of(shard, 6) if len(shard) > 2 else shard


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        (
            {"rows": 5, "encode": lambda shard: Coded.of(shard, 6)},
            "weight is a tensor subclass that had uneven",
        ),
        ({"rows": 5, "encode": mixed}, "weight is each rank's own"),
        ({"encode": lambda shard: Coded.of(shard, 4, shard.mean().item())}, "its offset differs between"),
        ({"dim": 1}, "its codes is not cut in proportion along dimension 1"),
    ],
)
def test_what_cannot_be_resharded_loads_as_it_was_and_says_why(ranks, tmp_path, how, reason):
    def body(rank):
        for collective in (True, False):
            sk.save(tmp_path / str(collective), job(0, (2,), **how), collective=collective)
            torch.distributed.barrier()
            assert_loads(tmp_path / str(collective), (2,), **how)

    ranks.run(2, body)
    with pytest.raises(sk.StateMismatchError, match=reason):
        assert_loads(tmp_path / "True", (), **how)


def test_a_boundary_inside_a_block_is_refused(ranks, tmp_path):
    sk.save(tmp_path, job(0, (), lambda tensor: Coded.of(tensor, 24)))

    def body(rank):
        with pytest.raises(sk.StateMismatchError, match="cannot be resharded this way"):
            assert_loads(tmp_path, (2,), without=["weight"])

    ranks.run(2, body)


def test_a_replica_recovers_them(ranks, tmp_path):
    def body(rank):
        with torch.serialization.safe_globals([Coded]):
            sk.recover(state := job(rank, ()), source=0, target=1)
        return laid_bare([state["weight"], list(state["optim"].state.values())])

    assert_same(*ranks.run(2, body))
