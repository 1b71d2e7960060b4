"""Any layout loads into any other. torch's own gathering is the oracle."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import shardkeep as sk
from support.models import LAYOUTS, Net, adamw, assert_same, gathered, parallelize, train
from support.versions import needs_torch


def save_trained(rank, layout, uri):
    model = parallelize(Net(), layout)
    optimizer = adamw(model)
    train(model, optimizer, 2)
    sk.save(uri, {"model": model, "optim": optimizer})
    return gathered(model, optimizer), train(model, optimizer, 2, start=2)


def load_each(rank, layout, sources):
    for uri, (expected, _) in sources.items():
        model = parallelize(Net(seed=9), layout)
        optimizer = adamw(model)
        sk.load(uri, {"model": model, "optim": optimizer})
        assert_same(gathered(model, optimizer), expected, uri.name)
    assert train(model, optimizer, 2, start=2) == pytest.approx(sources[uri][1], rel=1e-4)


@pytest.fixture(scope="module")
def sources(ranks, tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    return {root / layout: ranks.run(4, save_trained, layout, root / layout)[0] for layout in LAYOUTS}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_loads_from_every_other(ranks, sources, layout):
    ranks.run(4, load_each, layout, sources)


@pytest.mark.parametrize(("size", "layout"), [(3, "fsdp2"), (2, "tp"), (3, "fsdp1"), (1, "fsdp2")])
def test_another_world_size(ranks, sources, size, layout):
    some = {uri: source for uri, source in sources.items() if uri.name in ("ddp", "fsdp1_hsdp", "fsdp2_tp")}
    ranks.run(size, load_each, layout, some)


def test_every_layout_reads_whole_in_one_process(sources):
    for uri, (expected, _) in sources.items():
        saved = sk.read(uri)
        assert_same({"model": saved["model"], "state": saved["optim"]["state"]}, expected, uri.name)
        sk.verify(uri)


@pytest.mark.parametrize("rows", [5, 2, 1, 7])
@needs_torch("2.8", "FSDP2 over tensor parallelism needs even shards")
def test_few_rows_under_fsdp2_over_tp_reshard_exactly(ranks, tmp_path, rows):
    full = torch.arange(rows * 4.0).view(rows, 4)

    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

        def build(values):
            layer = nn.Linear(4, rows, bias=False)
            layer.weight = nn.Parameter(distribute_tensor(values, mesh["tp"], [Shard(0)]))
            return fully_shard(layer, mesh=mesh["dp"])

        saved, fresh = build(full), build(torch.zeros_like(full))
        assert isinstance(saved.weight.placements[0], _StridedShard)
        sk.save(tmp_path, saved)
        sk.load(tmp_path, fresh)
        assert torch.equal(fresh.weight.to_local(), saved.weight.to_local())
        for dim in (0, 1):
            flat = distribute_tensor(torch.zeros_like(full), init_device_mesh("cpu", (4,)), [Shard(dim)])
            sk.load(tmp_path, {"weight": flat})
            assert torch.equal(flat.full_tensor(), full)

    ranks.run(4, body)
    assert_same(sk.read(tmp_path), {"weight": full})


def test_two_rows_on_four_ranks_leave_empty_shards(ranks, tmp_path):
    full = torch.arange(6.0).view(2, 3)

    def body(rank):
        mesh = init_device_mesh("cpu", (4,))
        written = sk.save(tmp_path, {"w": distribute_tensor(full, mesh, [Shard(0)])}).bytes
        target = distribute_tensor(torch.zeros(2, 3), mesh, [Shard(0)])
        sk.load(tmp_path, {"w": target})
        assert torch.equal(target.full_tensor(), full)
        return written > 0

    assert ranks.run(4, body) == [True, True, False, False]


def test_a_local_shard_of_several_boxes(ranks, tmp_path):
    full = torch.arange(48.0).view(12, 4)

    def body(rank):
        mesh = init_device_mesh("cpu", (2,))
        mine = torch.cat([third.chunk(2)[rank] for third in full.chunk(3)])

        def strided(local):
            return DTensor.from_local(
                local, mesh, [_StridedShard(0, split_factor=3)], shape=full.shape, stride=(4, 1)
            )

        sk.save(tmp_path / "strided", {"w": strided(mine)})
        sk.save(tmp_path / "columns", {"w": distribute_tensor(full, mesh, [Shard(1)])})
        target = strided(torch.zeros(6, 4))
        sk.load(tmp_path / "columns", {"w": target})
        assert torch.equal(target.to_local(), mine)

    ranks.run(2, body)
    assert_same(sk.read(tmp_path / "strided"), {"w": full})


def test_pipeline_stages_merge_and_split(ranks, tmp_path):
    def stage(names, seed):
        torch.manual_seed(seed)
        return nn.ModuleDict({name: nn.Linear(4, 4) for name in names})

    def save(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
        model = stage(["a", "b"] if rank < 2 else ["c"], rank // 2)
        for layer in model.values():
            fully_shard(layer, mesh=mesh["dp"])
        sk.save(tmp_path, {"model": model, "step": 3})

    def load(rank):
        model = stage([["a"], ["b", "c"]][rank], 7)
        sk.load(tmp_path, {"model": model})
        with pytest.raises(sk.StateMismatchError, match=r"unexpected in the checkpoint: model\.c\.bias"):
            sk.load(tmp_path, {"model": stage([["a"], ["b"]][rank], 7)})
        return dict(model.state_dict())

    ranks.run(4, save)
    first, second = ranks.run(2, load)
    assert_same(first | second, {**stage(["a", "b"], 0).state_dict(), **stage(["c"], 1).state_dict()})


def test_replicated_data_is_written_once_and_shared_by_bytes(ranks, tmp_path):
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2))
        state = {f"w{n}": torch.randn(n, 1 << 12) for n in range(1, 30)} | {"huge": torch.randn(4099, 2048)}
        state["hsdp"] = distribute_tensor(torch.randn(4096, 1024), mesh, [Replicate(), Shard(0)])
        written = sk.save(tmp_path, state).bytes
        assert_same(sk.read(tmp_path), state)
        return written, sum(tensor.numel() * 4 for tensor in state.values())

    written, (total, *_) = zip(*ranks.run(4, body), strict=True)
    assert total < sum(written) < 1.001 * total
    assert max(written) < 1.05 * min(written)


def test_a_rank_reads_only_its_own_bytes(ranks, tmp_path):
    full = torch.randn(8192, 1024)
    sk.save(tmp_path, {"w": full, "other": torch.randn(1 << 20)})

    def body(rank):
        target = distribute_tensor(torch.zeros(8192, 1024), init_device_mesh("cpu", (4,)), [Shard(0)])
        return sk.load(tmp_path, {"w": target}).bytes

    assert all(full.nbytes / 4 <= size < full.nbytes / 4 + 4096 for size in ranks.run(4, body))


def test_what_no_rank_holds_whole_is_refused_by_key(ranks, tmp_path):
    def body(rank):
        mesh = init_device_mesh("cpu", (2,))
        with pytest.raises(sk.CheckpointError, match=r"grads\.w.*Partial"):
            sk.save(tmp_path, {"grads": {"w": DTensor.from_local(torch.ones(2), mesh, [Partial()])}})
        lopsided = DTensor.from_local(torch.ones(1 + 2 * rank), mesh, [Shard(0)], shape=(4,), stride=(1,))
        with pytest.raises(sk.CheckpointError, match=r"lopsided: its local shard has shape"):
            sk.save(tmp_path, {"lopsided": lopsided})
        half = distribute_tensor(torch.ones(4), mesh, [Shard(0)])
        with pytest.raises(sk.CheckpointError, match=r"half: the shards on rank 0 hold 2 of its 4"):
            sk.save(tmp_path, {"half": half} if rank == 0 else {})

    ranks.run(2, body)
    assert not list(tmp_path.iterdir())


@needs_torch("2.8", "LocalShardsWrapper joins its shards by column")
def test_a_subclass_with_the_write_items_protocol(ranks, tmp_path):
    full = torch.arange(32.0).view(8, 4)

    def body(rank):
        from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

        def table(values):
            starts = [2 * rank, 4 + 2 * rank]
            local = LocalShardsWrapper(
                [values[start : start + 2].clone() for start in starts], [(s, 0) for s in starts]
            )
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            return DTensor.from_local(
                local, mesh, [Shard(0)], run_check=False, shape=full.shape, stride=(4, 1)
            )

        sk.save(tmp_path, {"table": table(full)})
        target = table(torch.zeros(8, 4))
        sk.load(tmp_path, {"table": target})
        assert_same(target.to_local().local_shards(), table(full).to_local().local_shards())

    ranks.run(2, body)
    assert_same(sk.read(tmp_path), {"table": full})
