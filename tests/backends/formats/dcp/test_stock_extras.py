"""Stock DCP folders with zstd, with save plans in the metadata, and with tensor subclasses."""

import pickle
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import shardkeep as sk
from shardkeep.dcp import StorageReader
from support.differential import laid_bare
from support.models import assert_same
from support.subclasses import Coded, distributed

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def plain(seed=0, rows=12):
    return torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed))


def save_compressed(state, folder):
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, _extensions=[ZStandard()]))


def test_a_compressed_folder_is_resharded(ranks, tmp_path):
    def state(seed, size):
        mesh = init_device_mesh("cpu", (size,))
        weight = distribute_tensor(plain(seed, 1000), mesh, [Shard(size % 2)], src_data_rank=None)
        return {"weight": weight, "zeros": torch.zeros(1 << 19) + seed, "notes": {"step": seed}}

    def load(rank):
        sk.load(tmp_path, live := state(1, 3), options={"memory_budget": "16MiB"})
        assert_same(laid_bare(live), laid_bare(state(0, 3)))

    ranks.run(2, lambda rank: save_compressed(state(0, 2), tmp_path))
    ranks.run(3, load)
    assert torch.equal(sk.read(tmp_path)["weight"], plain(0, 1000))
    sk.verify(tmp_path)


@pytest.mark.parametrize("call", [sk.read, sk.verify])
def test_damage_in_a_compressed_folder(tmp_path, call):
    save_compressed({"weight": plain(0, 1000)}, tmp_path)
    data = bytearray((tmp_path / "__0_0.distcp").read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "__0_0.distcp").write_bytes(data)
    with pytest.raises(sk.CorruptCheckpointError, match=r"__0_0\.distcp"):
        call(tmp_path)


def test_without_zstandard_the_refusal_changes_nothing(tmp_path, monkeypatch):
    save_compressed({"weight": plain()}, tmp_path)
    monkeypatch.setitem(sys.modules, "zstandard", None)
    with pytest.raises(sk.CheckpointError, match="extra zstd") as caught:
        sk.load(tmp_path, {"weight": plain(1)})
    assert "undefined" not in str(caught.value)


def test_save_plans_in_the_metadata_need_no_pickle(tmp_path):
    dcp.save(state := {"weight": plain(), "step": 3}, checkpoint_id=tmp_path)
    metadata = dcp.FileSystemReader(tmp_path).read_metadata()
    metadata.all_local_plans = [create_default_local_save_plan(state, True)]
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_same(sk.read(tmp_path), state)


def encode(shard):
    """Like a low-bit optimizer, leave a small shard plain."""
    return Coded.of(shard) if shard.numel() > 8 else shard


def coded(seed, rows):
    torch.serialization.add_safe_globals([Coded])
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    return {"plain": plain(seed), "moment": distributed(plain(seed, rows), mesh, [Shard(0)], encode)}


def load_coded(rank, folder, rows):
    sk.load(folder, live := coded(1, rows))
    assert_same(laid_bare(live), laid_bare(coded(0, rows)))


def test_even_subclass_shards_load_on_any_world_size(ranks, tmp_path):
    ranks.run(2, lambda rank: dcp.save(coded(0, 12), checkpoint_id=tmp_path / "stock"))
    for size in (1, 2, 3):
        ranks.run(size, load_coded, tmp_path / "stock", 12)
    with torch.serialization.safe_globals([Coded]):
        sk.convert(tmp_path / "stock", tmp_path / "native")
    ranks.run(3, load_coded, tmp_path / "native", 12)


@pytest.mark.parametrize("rows", [11, 5], ids=["uneven", "one is plain"])
def test_uneven_subclass_shards_load_with_their_own_sharding(ranks, tmp_path, rows):
    def refused(rank):
        with pytest.raises(
            sk.StateMismatchError, match="moment is a tensor subclass whose saved shards are uneven"
        ):
            load_coded(rank, tmp_path, rows)

    ranks.run(3, lambda rank: dcp.save(coded(0, rows), checkpoint_id=tmp_path))
    ranks.run(3, load_coded, tmp_path, rows)
    ranks.run(2, refused)


def test_a_subclass_that_is_not_declared_safe_stops_only_its_own_key(tmp_path):
    dcp.save({"plain": plain(), "moment": Coded.of(plain())}, checkpoint_id=tmp_path)
    assert_same(sk.read(tmp_path, "plain"), {"plain": plain()})
    live = {"plain": plain(1), "moment": Coded.of(plain(1))}
    with pytest.raises(sk.CheckpointError, match=r"Coded.*allow_pickle"):
        sk.load(tmp_path, live)
    assert torch.equal(live["plain"], plain(1))
    sk.load(tmp_path, live, options={"allow_pickle": True})
    assert_same(laid_bare(live["moment"]), laid_bare(Coded.of(plain())))


def test_the_adapter_refuses_a_subclass_by_name(tmp_path):
    sk.save(tmp_path, state := {"moment": Coded.of(plain())})
    partial_load = dcp.DefaultLoadPlanner(allow_partial_load=True)
    with pytest.raises(CheckpointException, match=r"moment in .* is a tensor subclass"):
        dcp.load(state, storage_reader=StorageReader(tmp_path), planner=partial_load)
