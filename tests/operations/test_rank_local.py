"""collective=False: no rank waits for another."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import Shard, init_from_local_shards
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

import shardkeep as sk
from support.models import Net, adamw, assert_same, gathered, parallelize, train


def in_turn(rank, call):
    """Each rank calls while all the others are blocked elsewhere."""
    for turn in reversed(range(dist.get_world_size())):
        if turn == rank:
            result = call()
        dist.barrier()
    return result


@pytest.mark.parametrize("layout", ["hsdp", "ddp", "tp_replicas"])
def test_parts_add_up_to_a_checkpoint_for_any_layout(ranks, tmp_path, layout):
    def save(rank):
        model = parallelize(Net(width=128), layout)
        optimizer = adamw(model)
        train(model, optimizer, 1)

        def part():
            with pytest.raises(sk.CheckpointNotFoundError):
                sk.inspect(tmp_path)
            return sk.save(
                tmp_path, {"model": model, "optim": optimizer, "me": sk.PerRank(rank)}, collective=False
            )

        return in_turn(rank, part), gathered(model, optimizer)

    def load(rank):
        model = parallelize(Net(seed=1, width=128), "fsdp2")
        state = {"model": model, "optim": adamw(model)}
        in_turn(rank, lambda: sk.load(tmp_path, state, collective=False))
        return gathered(model, state["optim"])

    reports, (expected, *_) = zip(*ranks.run(4, save), strict=True)
    assert [report.committed for report in reports] == [True, False, False, False]
    assert_same(ranks.run(3, load)[0], expected)
    assert sk.read(tmp_path, "me") == {"me": {0: 0, 1: 1, 2: 2, 3: 3}}
    sk.verify(tmp_path)
    copies = sum(report.bytes for report in reports) / sk.inspect(tmp_path).bytes
    assert copies == pytest.approx({"hsdp": 1, "ddp": 4, "tp_replicas": 2}[layout], rel=0.05)


def test_parts_of_two_launches_never_make_a_checkpoint(ranks, tmp_path):
    for alive in (0, 1):
        ranks.run(
            2, lambda rank, alive: rank == alive and sk.save(tmp_path, {"n": rank}, collective=False), alive
        )
    with pytest.raises(sk.CheckpointNotFoundError):
        sk.read(tmp_path)


def test_parts_of_two_attempts_never_make_a_checkpoint(ranks, tmp_path):
    def body(rank):
        def attempt(step, **keywords):
            return sk.save(tmp_path, {"step": step}, collective=False, overwrite=True, **keywords).committed

        attempt(0)
        dist.barrier()
        if rank == 0:
            attempt(1)
        else:
            with pytest.raises(sk.CheckpointError, match="not supported"):
                attempt(object())
            attempt(2)
        dist.barrier()
        assert sk.read(tmp_path) == {"step": 0}
        dist.barrier()
        if rank == 0:
            assert attempt(2)
        dist.barrier()
        assert sk.read(tmp_path) == {"step": 2}
        dist.barrier()
        assert in_turn(rank, lambda: attempt(3, options={"save_id": "run-7/3"})) == (rank == 0)
        with pytest.raises(sk.CheckpointExistsError, match="Each attempt needs its own"):
            attempt(4, options={"save_id": "run-7/3"})

    ranks.run(2, body)
    assert sk.read(tmp_path) == {"step": 3}


def test_replicas_that_are_not_what_they_claim_are_refused(ranks, tmp_path):
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("experts", "replicate"))["replicate"]
        state = {"expert": DTensor.from_local(torch.full((2,), rank // 2), mesh, [Replicate()])}

        def part():
            if rank:
                return sk.save(tmp_path, state, collective=False)
            with pytest.raises(sk.CheckpointError, match="one and the same tensor under expert"):
                return sk.save(tmp_path, state, collective=False)

        in_turn(rank, part)

    ranks.run(4, body)
    assert not (tmp_path / "shardkeep.json").exists()


def test_irregular_shards_add_up_too(ranks, tmp_path):
    full = torch.arange(12.0).view(4, 3)

    def body(rank):
        start, stop = ((0, 1), (1, 4))[rank]
        shard = Shard.from_tensor_and_offsets(full[start:stop].clone(), [start, 0], rank)
        sk.save(tmp_path, {"w": init_from_local_shards([shard], 4, 3)}, collective=False)

    ranks.run(2, body)
    assert torch.equal(sk.read(tmp_path)["w"], full)
