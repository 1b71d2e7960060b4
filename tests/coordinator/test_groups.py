"""Groups, meshes and replicas."""

import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardkeep as sk
from support.faults import faulty
from support.models import CPU, Net, adamw, assert_same, fsdp1, gathered, parallelize, train


def size_of(root):
    return sum(path.stat().st_size for path in root.rglob("*") if path.is_file())


def test_a_group_without_rank_zero_whose_outsiders_never_call(ranks, tmp_path):
    full = torch.randn(64, 512)

    def body(rank):
        group = dist.new_group([1, 3])
        if rank not in (1, 3):
            with pytest.raises(sk.CheckpointError, match=f"Global rank {rank} is not in the group"):
                sk.save(tmp_path, {}, group=group)
            return
        mesh = DeviceMesh.from_group(group, "cpu")

        def state(values, mine):
            return {
                "w": distribute_tensor(values, mesh, [Shard(0)]),
                "copy": values.clone(),
                "me": sk.PerRank(mine),
            }

        sk.save(tmp_path, state(full, rank), group=group)
        for reader in (None, 1):
            target = state(torch.zeros_like(full), None)
            report = sk.load(tmp_path, target, group=group, reader=reader)
            assert_same((target["w"], target["copy"], target["me"].value), (full, full, rank))
        assert (report.bytes > 0) == (rank == 3)

    ranks.run(4, body)
    assert sk.read(tmp_path, "me") == {"me": {0: 1, 1: 3}}


def test_one_replica_can_save_and_load_by_itself(ranks, tmp_path):
    full = torch.randn(6, 4)

    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        saved, target = (
            distribute_tensor(t, mesh, [Replicate(), Shard(0)]) for t in (full, torch.zeros(6, 4))
        )
        with pytest.raises(sk.CheckpointError, match=r"mesh of 2 dimensions.*get_group"):
            sk.save(tmp_path, {"w": saved}, group=mesh)
        if rank >= 2:
            sk.save(tmp_path, {"w": saved}, group=mesh.get_group("shard"))
        dist.barrier()
        sk.load(tmp_path, {"w": target}, group=mesh["shard"])
        assert_same(target, full)

    ranks.run(4, body)


def with_other_groups_per_layer(model):
    rows, columns = init_device_mesh("cpu", (2, 2)).get_all_groups()
    hybrid = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_id": CPU}
    model.blocks[0] = FullyShardedDataParallel(model.blocks[0], (rows, columns), **hybrid)
    return FullyShardedDataParallel(model, (columns, rows), **hybrid)


def with_tp_on_one_layer(model):
    mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("replicate", "shard", "tp"))
    parallelize_module(model.blocks[0], mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fully_shard(model.blocks[0], mesh=mesh["replicate", "shard"])
    return fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))


@pytest.mark.parametrize("wrap", [with_other_groups_per_layer, with_tp_on_one_layer])
def test_layers_may_use_different_meshes_and_groups(ranks, tmp_path, wrap):
    model = Net(width=64)
    optimizer = adamw(model)
    train(model, optimizer, 1)
    sk.save(tmp_path / "plain", {"model": model, "optim": optimizer})

    def body(rank):
        model = wrap(Net(seed=1, width=64))
        state = {"model": model, "optim": adamw(model)}
        sk.load(tmp_path / "plain", state)
        sk.save(tmp_path / "mixed", state)
        return train(model, state["optim"], 2, start=1)

    losses = ranks.run(4, body)[0]
    assert_same(sk.read(tmp_path / "mixed"), sk.read(tmp_path / "plain"))
    assert size_of(tmp_path / "mixed") < 1.1 * size_of(tmp_path / "plain")
    assert losses == pytest.approx(train(model, optimizer, 2, start=1), rel=1e-3)


@pytest.mark.parametrize("layout", ["hsdp", "fsdp1_hsdp", "ddp"])
def test_each_byte_is_written_once_and_read_once(ranks, tmp_path, layout):
    def body(rank):
        model, fresh = (parallelize(Net(seed, width=256), layout) for seed in (0, 1))
        written = sk.save(tmp_path, model).bytes
        shared = sk.load(tmp_path, fresh).bytes
        assert_same(gathered(fresh, [])["model"], gathered(model, [])["model"])
        return written, shared, sk.load(tmp_path, fresh, options={"exchange": False}).bytes

    written, shared, alone = (
        sum(counts) / size_of(tmp_path) for counts in zip(*ranks.run(4, body), strict=True)
    )
    assert (written, shared, alone) == pytest.approx((1, 1, 4 if layout == "ddp" else 2), rel=0.01)


@pytest.mark.parametrize("size", [3, 4])
def test_very_many_replicas_exchange_in_subgroups_that_each_read_once(ranks, tmp_path, size):
    saved = {f"t{n}": torch.randn(n * 100 + 1, 300) for n in range(12)}
    sk.save(tmp_path, saved)

    def body(rank):
        state = {key: torch.zeros_like(tensor) for key, tensor in saved.items()}
        with mock.patch("shardkeep.engine.exchange.MAX_SUBGROUP_SIZE", 2):
            read = sk.load(tmp_path, state).bytes
        assert_same(state, saved)
        return read / size_of(tmp_path)

    shares = ranks.run(size, body)
    assert sum(shares) == pytest.approx(2, rel=0.01) and max(shares[-2:]) < 0.75


def test_dcp_reads_an_hsdp_checkpoint_twice(ranks, tmp_path):
    def body(rank):
        def bytes_read():
            with open("/proc/self/io") as counters:
                return int(counters.readline().split()[1])

        mesh = init_device_mesh("cpu", (2, 2))
        state = {
            f"w{n}": distribute_tensor(torch.randn(1024, 1024), mesh, [Replicate(), Shard(0)])
            for n in range(4)
        }
        counts = []
        for save, load in [
            (
                lambda: dcp.save(state, checkpoint_id=tmp_path / "dcp"),
                lambda: dcp.load(state, checkpoint_id=tmp_path / "dcp"),
            ),
            (lambda: sk.save(tmp_path / "ours", state), lambda: sk.load(tmp_path / "ours", state)),
        ]:
            save()
            before = bytes_read()
            load()
            counts.append(bytes_read() - before)
        return counts

    totals = [sum(counts) / (16 << 20) for counts in zip(*ranks.run(4, body), strict=True)]
    assert totals == pytest.approx([2, 1], rel=0.05)


def test_the_exchange_handles_casts_strides_and_many_small_tensors(ranks, tmp_path):
    saved = {f"t{n}": torch.randn(n % 7 + 1, 30) for n in range(3000)} | {"big": torch.randn(3001, 2000)}
    sk.save(tmp_path, saved)

    def body(rank):
        kinds = [torch.float64, torch.bfloat16, torch.float32]
        state = {key: torch.zeros(t.shape[::-1], dtype=kinds[len(t) % 3]).t() for key, t in saved.items()}
        sk.load(tmp_path, state, options={"memory_budget": "16MiB"})
        assert all(torch.equal(state[key], tensor.to(state[key].dtype)) for key, tensor in saved.items())

    ranks.run(3, body)


def test_a_hundred_saves_make_no_more_groups_or_keys_than_one(ranks, tmp_path):
    def body(rank):
        made, gloo = [], dist.ProcessGroupGloo
        dist.ProcessGroupGloo = lambda *arguments: made.append(1) or gloo(*arguments)
        state, counts = {"a": torch.ones(1 << 13), "b": torch.ones(1 << 13)}, []
        try:
            for _ in range(100):
                sk.save(tmp_path, state, overwrite=True)
                sk.load(tmp_path, state)
                counts.append((len(made), dist.distributed_c10d._get_default_store().num_keys()))
        finally:
            dist.ProcessGroupGloo = gloo
        return counts

    counts = ranks.run(2, body)[0]
    assert counts[0][0] == counts[-1][0] == 1
    assert counts[-1][1] < counts[0][1] + 10


def test_the_jobs_own_group_carries_nothing_and_nothing_is_pickled(ranks, tmp_path):
    """torch's fake backend stands in for NCCL: a collective on it would return garbage."""

    def body(rank):
        from unittest import mock

        import torch.testing._internal.distributed.fake_pg

        store = dist.PrefixStore("fake", dist.distributed_c10d._get_default_store())
        dist.destroy_process_group()
        dist.init_process_group("fake", store=store, rank=rank, world_size=2)
        saved = {"w": torch.arange(1e4), "v": torch.arange(2e4), "me": rank}
        state = {"w": torch.zeros(10_000), "v": torch.zeros(20_000), "me": None}
        with mock.patch.multiple(pickle, dumps=None, loads=None, Pickler=None, Unpickler=None):
            sk.save(tmp_path, saved)
            sk.load(tmp_path, state)
        assert_same(state, saved)

    ranks.run(2, body)


def test_a_cached_plan_takes_one_round_and_one_ranks_change_is_noticed(ranks, tmp_path):
    def body(rank):
        from unittest import mock

        from shardkeep.planner.negotiation import Negotiation

        state, rounds = {"w": torch.ones(4), "lr": rank}, []
        for step in range(5):
            if step == 3 and rank == 1:
                state["late"] = torch.full((2,), 7)
            with mock.patch.object(
                Negotiation, "accept", autospec=True, side_effect=Negotiation.accept
            ) as accept:
                sk.save(tmp_path / str(step), state)
            rounds.append(accept.call_count)
        return rounds

    rounds = ranks.run(3, body)[0]
    assert [count == 1 for count in rounds] == [False, True, True, False, True]
    assert sk.read(tmp_path / "3")["late"].tolist() == [7, 7]


def test_a_rank_reads_only_the_headers_that_it_needs(ranks, tmp_path):
    def body(rank):
        state = {"w": distribute_tensor(torch.randn(8, 4), init_device_mesh("cpu", (4,)), [Shard(0)])}
        sk.save(tmp_path, state)
        keys = set()
        with faulty(lambda operation, key: keys.add(key.rpartition("/")[2])):
            sk.load(f"faulty://{tmp_path}", state)
        return keys

    expected = [{f"{rank:05}-0-state.safetensors"} for rank in range(4)]
    assert ranks.run(4, body) == [expected[0] | {"shardkeep.json"}, *expected[1:]]


def test_fsdp1_optimizers_on_a_part_of_the_world(ranks, tmp_path):
    def body(rank):
        group = dist.new_group([1, 2])
        if rank == 0:
            return

        def state(seed, use_orig_params):
            model = fsdp1(Net(seed), process_group=group, use_orig_params=use_orig_params)
            train(model, optimizer := adamw(model), 1)
            return {"model": model, "optim": optimizer}

        saved, target = state(0, True), state(1, True)
        sk.save(tmp_path / "original", saved, group=group)
        sk.load(tmp_path / "original", target, group=group)
        assert train(*target.values(), 2) == train(*saved.values(), 2)
        with pytest.raises(sk.CheckpointError, match="use_orig_params=True"):
            sk.save(tmp_path / "flat", state(0, False), group=group)

    ranks.run(3, body)
