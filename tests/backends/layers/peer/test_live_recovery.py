"""`sk.recover`: a healthy rank's state goes straight into a rejoining rank's."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import init_from_local_shards

import shardkeep as sk
from backends.layers.peer.cluster import assert_is, make_state, noisy_wire
from benchmarks.harness import peak_memory
from support import models


def assorted(seed):
    torch.manual_seed(seed)
    tied = torch.randn(5)
    return {
        "large": torch.randn(3, 1 << 20),
        "transposed": torch.randn(300, 200).t(),
        "small": [torch.randn(n).to(dtype) for n in range(4) for dtype in (torch.bfloat16, torch.float64)],
        "flags": torch.rand(3) < 0.5,
        "scalar": torch.tensor(seed),
        "tied": (tied, tied),
        "history": list(range(seed + 1)),
        "step": seed,
    }


def test_two_ranks_recover_in_place_while_the_others_go_on(ranks, tmp_path):
    def body(rank):
        state = assorted(rank)
        memory = state["large"].data_ptr()
        if rank != 1:
            for _ in range(2):
                report = sk.recover(state, source=2, target=0)
            assert (report.bytes > state["large"].nbytes) == (rank == 0)
        models.assert_same(state, assorted(1 if rank == 1 else 2))
        assert state["large"].data_ptr() == memory
        # The rank that took no part is still in step with the two.
        sk.save(tmp_path, {"step": 1})

    ranks.run(3, body)


def replicas(rank, layout):
    """A trained job, and this rank's own: ranks 0 and 1 are the healthy replica, and 2 and 3 start afresh."""
    nets = [models.parallelize(models.Net(seed), layout) for seed in range(2)]
    trained, fresh = ({"model": net, "optim": models.adamw(net)} for net in nets)
    models.train(*trained.values(), 2)
    return trained, trained if rank < 2 else fresh


def test_a_fresh_hsdp_replica_gets_the_weights_and_moments_of_the_healthy_one(ranks):
    def local(job):
        return [
            {
                name: t.to_local() if t.ndim else t
                for name, t in (job["optim"].state[p] | {"weight": p}).items()
            }
            for p in job["model"].parameters()
        ]

    def body(rank):
        trained, state = replicas(rank, "hsdp")
        sk.recover(state, source=rank % 2, target=rank % 2 + 2, timeout=30)
        models.assert_same(local(state), local(trained))

    ranks.run(4, body)


def test_fsdp1_recovers_its_weights_and_refuses_its_optimizer(ranks):
    def body(rank):
        trained, state = replicas(rank, "fsdp1_hsdp")
        pair = {"source": rank % 2, "target": rank % 2 + 2, "timeout": 30}
        with pytest.raises(sk.CheckpointError, match="Cannot recover optim: FSDP1"):
            sk.recover(state, **pair)
        sk.recover(state["model"], **pair)
        models.assert_same([*state["model"].parameters()], [*trained["model"].parameters()])

    ranks.run(4, body)


def test_sharded_tensors_are_filled_shard_by_shard(ranks):
    def body(rank):
        replica, _ = dist.new_subgroups(1)

        def sharded(seed):
            rows = torch.arange(40.0).view(10, 4) * seed
            cuts = [(0, 3), (3, 10)] if rank else [(0, 6), (6, 10)]
            shards = [LocalShard.from_tensor_and_offsets(rows[a:b].clone(), [a, 0], rank) for a, b in cuts]
            return init_from_local_shards(shards, 10, 4, process_group=replica)

        state = {"table": sharded(1 - rank)}
        sk.recover(state, source=0, target=1)
        found = torch.cat([shard.tensor for shard in state["table"].local_shards()])
        assert torch.equal(found, torch.arange(40.0).view(10, 4))

    ranks.run(2, body)


def test_the_target_keeps_what_is_its_own_and_may_differ_on_purpose(ranks):
    def body(rank):
        torch.manual_seed(rank)
        generator = torch.get_rng_state()
        state = {"data": sk.PerRank({"at": rank}), "rng": sk.RNG(), "step": 7 - rank}
        state |= {"new": torch.zeros(2).double(), "extra": 1} if rank else {"old": torch.ones(2)}
        report = sk.recover(state, source=0, target=1, rename={"old": "new"}, allow_missing=["extra"])
        assert state["step"] == 7 and state["data"].value == {"at": rank}
        assert torch.equal(torch.get_rng_state(), generator)
        assert not rank or state["new"].tolist() == [1, 1]
        return report

    report = ranks.run(2, body)[1]
    assert (set(report.missing), report.cast) == ({"extra", "data", "rng"}, ("new",))


def test_a_source_that_does_not_fit_changes_nothing(ranks):
    def body(rank):
        state = make_state(rank)
        with pytest.raises(sk.StateMismatchError, match=r"model\.weight: the source holds other shards"):
            sk.recover(state, source=0, target=1)
        assert_is(state, rank)
        state = {"a": torch.full((2,), rank), "b": torch.zeros(2 + rank)}
        with pytest.raises(sk.StateMismatchError, match=r"b has shape \(3,\)"):
            sk.recover(state, source=0, target=1)
        assert state["a"].tolist() == [rank, rank]

    ranks.run(2, body)


def test_damage_on_the_wire_is_noticed_and_a_second_try_works(ranks):

    def body(rank):
        state = assorted(rank)
        with (
            noisy_wire(),
            pytest.raises(sk.CorruptCheckpointError, match="damaged on its way") as raised,
        ):
            sk.recover(state, source=1, target=0)
        assert ("now undefined" in str(raised.value)) == (rank == 0)
        sk.recover(state, source=1, target=0)
        models.assert_same(state, assorted(1))

    ranks.run(2, body)


def test_wrong_calls_fail_clearly_and_in_time(ranks):
    def body(rank):
        state = {"step": rank}
        for source, target, message in [(0, 3, "0 to 2, not 3"), (1, 1, "both rank 1")]:
            with pytest.raises(sk.CheckpointError, match=message):
                sk.recover(state, source=source, target=target)
        if rank == 2:
            with pytest.raises(sk.CheckpointError, match="neither the source nor the target"):
                sk.recover(state, source=0, target=1)
            start = time.monotonic()
            with pytest.raises(sk.CoordinationError, match=r"(?s)no response from rank 0.*group's rank 1"):
                sk.recover(state, source=2, target=1, timeout=0.5)
            assert time.monotonic() - start < 5
        else:
            with pytest.raises(sk.CoordinationError, match="the same call"):
                sk.recover(state, source=rank, target=1 - rank)
            with pytest.raises(sk.CheckpointError, match="and not dtype"):
                sk.recover(state, source=0, target=1, options={"dtype": "float16"})
        assert state == {"step": rank}

    ranks.run(3, body)


def test_neither_rank_makes_a_second_copy_of_the_state(ranks):
    def body(rank):
        state = {"dense": torch.full((64 << 20,), 1 - rank).byte()}
        state["strided"] = torch.full((4096, 4096), 1.0 - rank).t()
        options = {"memory_budget": "32MiB"}
        peak = peak_memory(lambda: sk.recover(state, source=0, target=1, options=options))
        assert all(tensor.all() for tensor in state.values())
        return peak

    assert max(ranks.run(2, body)) < 32 << 20
