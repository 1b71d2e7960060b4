"""`transfer` moves live state between sets of ranks, in any sharding."""

import os
import signal
import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardkeep as sk
from coordinator.test_failures import fails
from shardkeep.coordinator.group import coordinator_of
from shardkeep.engine.live_reader import LiveSource
from shardkeep.planner.negotiation import Negotiation
from shardkeep.transforms import Concat, Transpose
from support.gated import eventually
from support.models import Net, adamw, assert_same, train
from support.trees import as_tree

SIDES = {"senders": [0, 1], "receivers": [2, 3]}


def weights(step=1):
    generator = torch.Generator().manual_seed(step)
    shapes = {"large": (1025, 2050), "odd": (3, 5, 7), "row": (1, 4), "scalar": (), "empty": (0, 3)}
    return {name: torch.randn(shape, generator=generator) * step for name, shape in shapes.items()}


def placed(state, mesh, dim):
    """With "plain", each rank has whole tensors."""

    def place(tensor):
        placement = Replicate() if dim is None or tensor.ndim < 2 else Shard(dim)
        return distribute_tensor(tensor, mesh, [placement], src_data_rank=None)

    return state if dim == "plain" else {key: place(tensor) for key, tensor in state.items()}


def own_mesh(rank, *sides):
    meshes = [DeviceMesh("cpu", side) for side in sides]
    return next((mesh for mesh, side in zip(meshes, sides, strict=True) if rank in side), None)


@pytest.mark.parametrize("wanted", [0, 1, "plain"])
@pytest.mark.parametrize("held", [0, 1, None, "plain"])
def test_any_sharding_to_any_other_with_each_byte_sent_once_for_each_replica(ranks, held, wanted):
    def body(rank):
        mesh = own_mesh(rank, *SIDES.values())
        for step in (1, 2):
            state = placed(weights(step if rank < 2 else 0), mesh, held if rank < 2 else wanted)
            with mock.patch.object(
                Negotiation, "accept", autospec=True, side_effect=Negotiation.accept
            ) as rounds:
                report = sk.transfer(state, **SIDES)
            assert_same(state, weights(step))
        return report.bytes, rounds.call_count

    received, rounds = zip(*ranks.run(4, body), strict=True)
    size = sum(tensor.nbytes for tensor in weights().values())
    assert sum(received) == pytest.approx(size * (2 if wanted == "plain" else 1), abs=8) and set(rounds) == {
        1
    }


@pytest.mark.parametrize(("senders", "receivers"), [([1, 2, 3], [0]), ([3], [0, 2]), ([1, 3], [2])])
def test_a_trained_model_and_its_optimizer_reach_plain_ranks(ranks, senders, receivers):
    def body(rank):
        mesh, model = own_mesh(rank, senders), Net(seed=int(rank in receivers))
        if rank not in senders + receivers:
            return (
                fails(sk.CheckpointError, "neither", sk.transfer, {}, senders=senders, receivers=receivers)
                and None
            )
        optimizer = adamw(fully_shard(model, mesh=mesh) if mesh else model)
        state = {"model": model, "optim": optimizer, "step": 0, "mine": sk.PerRank(rank)}
        if mesh:
            train(model, optimizer, 2)
            state["step"] = 2
        with as_tree(rank):
            sk.transfer(state, senders=senders, receivers=receivers)
        assert (state["step"], state["mine"].value) == (2, rank)
        return train(model, optimizer, 2, start=2)

    losses = ranks.run(4, body)
    assert all(losses[rank] == pytest.approx(losses[senders[0]], rel=1e-4) for rank in receivers)


def test_renames_transforms_and_casts(ranks):
    saved = {
        "q": torch.randn(6, 8),
        "k": torch.randn(2, 8),
        "out": torch.randn(4, 6),
        "head": torch.randn(2, 2),
    }
    expected = {"qk": torch.cat([saved["q"], saved["k"]]), "out": saved["out"].t(), "lm_head": saved["head"]}
    expected = {key: tensor.bfloat16().contiguous() for key, tensor in expected.items()}

    def body(rank):
        mesh = own_mesh(rank, *SIDES.values())
        if rank < 2:
            return sk.transfer(placed(saved, mesh, 0), **SIDES).bytes
        state = placed({key: torch.zeros_like(tensor) for key, tensor in expected.items()}, mesh, 1)
        transforms = [Concat(["q", "k"], "qk"), Transpose("out")]
        report = sk.transfer(state, **SIDES, rename={"head": "lm_head"}, transforms=transforms)
        assert_same(state, expected)
        return report.bytes

    assert sum(ranks.run(4, body)) == sum(tensor.nbytes for tensor in expected.values())


def test_receivers_may_each_take_a_part_but_together_must_take_all(ranks):
    def body(rank):
        keys = [["a", "b"], ["c"], ["a", "c"], ["b"]][rank]
        state = {"model": {key: torch.full((3,), ord(key) * (rank < 2)) for key in keys}}
        fewer = {"model": {}} if rank == 3 else state
        fails(
            sk.StateMismatchError,
            "unexpected in the checkpoint: model.b",
            sk.transfer,
            {"model": {"a": torch.zeros(3, dtype=torch.int64)}} if rank == 3 else fewer,
            **SIDES,
        )
        assert rank < 2 or not any(tensor.any() for tensor in state["model"].values())
        sk.transfer(state, **SIDES)
        assert all(tensor.tolist() == [ord(key)] * 3 for key, tensor in state["model"].items())

    ranks.run(4, body)


def test_copies_that_differ_between_senders_are_refused(ranks):
    def body(rank):
        state = {"w": torch.full((4,), float(rank))}
        fails(sk.StateMismatchError, r"(?s)differ between the senders.*- w", sk.transfer, state, **SIDES)
        assert state["w"][0] == rank

    ranks.run(4, body)


@pytest.mark.slow
@pytest.mark.parametrize("tree", [False, True])
@pytest.mark.parametrize("absent", [[3], [2, 3], [0, 1], [0], [1]], ids=str)
def test_after_a_call_that_some_ranks_left_out_the_next_sends_the_present_state(ranks, absent, tree):
    def body(rank):
        mesh, store = own_mesh(rank, *SIDES.values()), coordinator_of(None).kv
        # The order of a list does not matter.
        sides = {name: its[:: (-1) ** rank] for name, its in SIDES.items()}
        with as_tree(rank) if tree else nullcontext():
            for step in range(1, 5):
                state = placed({"w": torch.full((4, 4), float(step * (rank < 2)))}, mesh, 0)
                if step != 2:
                    sk.transfer(state, **sides, timeout=20)
                    assert state["w"].to_local().eq(step).all()
                    continue
                if rank not in absent:
                    fails(
                        sk.CoordinationError, "name the same ranks", sk.transfer, state, **sides, timeout=0.5
                    )
                # Only a sender that was absent without the other needs a collective of the whole group.
                store.add("failed", 1)
                eventually(lambda: store.add("failed", 0) == 4)
                if absent in ([0], [1]):
                    dist.barrier()

    ranks.run(4, body)


def test_an_overflow_in_a_cast_is_reported(ranks):
    def body(rank):
        state = {"w": torch.zeros(2, dtype=torch.float16) if rank else torch.full((2,), 1e6)}
        if rank:
            sk.transfer(state, senders=[0], receivers=[1])
        else:
            with pytest.warns(UserWarning, match="w has finite values that become infinite"):
                sk.transfer(state, senders=[0], receivers=[1])

    ranks.run(2, body)


def test_a_senders_failure_reaches_both_sides_and_the_next_call_works(ranks):
    def body(rank):
        mesh = own_mesh(rank, *SIDES.values())
        state = placed(weights(int(rank < 2)), mesh, int(rank < 2))
        find = LiveSource._find if rank != 1 else mock.Mock(side_effect=MemoryError("no room"))
        with mock.patch.object(LiveSource, "_find", find):
            error = fails(sk.CheckpointError, "no room", sk.transfer, state, **SIDES)
        assert ("undefined" in str(error)) == (rank >= 2)
        sk.transfer(state, **SIDES)
        assert_same(state, weights())

    ranks.run(4, body)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_sender_is_named(ranks, fate):
    def body(rank):
        state = placed(weights(), own_mesh(rank, *SIDES.values()), 0)
        dist.barrier()
        find = LiveSource._find if rank != 1 else lambda *_: (os.kill(os.getpid(), fate), time.sleep(60))
        with mock.patch.object(LiveSource, "_find", find):
            fails(sk.CoordinationError, "rank 1", sk.transfer, state, **SIDES, timeout=2)

    ranks.run(4, body, dead=[1])


@pytest.mark.parametrize(
    ("senders", "receivers", "message"),
    [
        ([0], [0], "both have rank 0"),
        ([], [0], "one or more"),
        (0, [0], "takes a list"),
        ([0], [1], "0 to 0"),
    ],
)
def test_bad_ranks_are_refused(senders, receivers, message):
    with pytest.raises(sk.CheckpointError, match=message):
        sk.transfer({}, senders=senders, receivers=receivers)
