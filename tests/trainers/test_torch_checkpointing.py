"""Folders that the library torch-checkpointing writes."""

import pickle
import shutil

import pytest
import torch
from torch.distributed import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import shardkeep as sk
from support import titan
from support.faults import flip
from support.launch import as_torchrun

PLACEMENTS = {
    "grid": ((7, 5), [Shard(0), Shard(1)]),
    "nested": ((9, 2), [Shard(0), Shard(0)]),
    "strided": ((16, 3), [_StridedShard(0, split_factor=2), Shard(0)]),
    "hybrid": ((3, 40000), [Replicate(), Shard(1)]),
    "scarce": ((1, 4), [Shard(0), Replicate()]),
}
WHOLE = {
    name: torch.arange(0.0, torch.Size(shape).numel()).view(shape) for name, (shape, _) in PLACEMENTS.items()
}


def write(rank, folder):
    from torch_checkpointing.barriers import DefaultStoreBarrierConfig
    from torch_checkpointing.checkpoint_manager import CheckpointManager
    from torch_checkpointing.checkpoint_writer import CheckpointWriterConfig
    from torch_checkpointing.config import SyncCheckpointSaverConfig
    from torch_checkpointing.default_resharder import DefaultResharder
    from torch_checkpointing.schema import ItemSpec
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

    as_torchrun()
    titan.gather_on_cpu()
    mesh = init_device_mesh("cpu", (2, 2))
    model = {name: distribute_tensor(WHOLE[name], mesh, how) for name, (_, how) in PLACEMENTS.items()}
    manager = CheckpointManager.Config(
        items={"model": ItemSpec(requires_copy=True, resharder=DefaultResharder())},
        default=ItemSpec(requires_copy=False),
        save=SyncCheckpointSaverConfig(
            writer_config=CheckpointWriterConfig(barrier_config=DefaultStoreBarrierConfig())
        ),
        storage_config=LocalFileSystemStorageConfig(use_direct_io=False),
    ).build()
    own = {"loader": {f"rank_{rank // 2}": rank // 2}, "seed": {"value": rank}, "noise": {"t": torch.rand(2)}}
    manager.save(str(folder), {"model": model | {"plain": [torch.ones(2), 5]}, **own})
    manager.close()


@pytest.fixture
def folder(ranks, tmp_path, tmp_path_factory):
    if not (written := tmp_path_factory.getbasetemp() / "torch-checkpointing").exists():
        ranks.run(4, write, written)
    return shutil.copytree(written, tmp_path / "step")


def test_every_sharding_is_read(ranks, folder):
    def load(rank):
        mesh = init_device_mesh("cpu", (3,))
        model = {name: distribute_tensor(torch.zeros_like(t), mesh, [Shard(0)]) for name, t in WHOLE.items()}
        sk.load(folder, {"model": model}, allow_unexpected=["model.plain"])
        return {name: tensor.full_tensor() for name, tensor in model.items()}

    torch.testing.assert_close(ranks.run(3, load)[0], WHOLE, rtol=0, atol=0)
    expected = {"model": WHOLE | {"plain": [torch.ones(2), 5]}, "loader": {"rank_0": 0, "rank_1": 1}}
    torch.testing.assert_close(sk.read(folder, ["model", "loader"]), expected, rtol=0, atol=0)


@pytest.mark.parametrize("key", ["seed", "noise"])
def test_what_each_rank_saved_for_itself_is_refused(folder, key):
    with pytest.raises(sk.CheckpointError, match=f"each saved their own {key}"):
        sk.read(folder, key)


def test_a_lost_file_is_named(folder):
    (folder / "model_3.pt").unlink()
    with pytest.raises(sk.CorruptCheckpointError, match=r"model_3\.pt"):
        sk.read(folder, "model")


def test_verify_checks_the_files(folder):
    for path in (*folder.glob("seed_*"), *folder.glob("noise_*")):
        path.unlink()
    sk.verify(folder)
    flip(folder / "model_2.pt", 100_000)
    with pytest.raises(sk.CorruptCheckpointError, match=r"model_2\.pt"):
        sk.verify(folder)


@pytest.mark.parametrize("content, message", [({"version": "3.0"}, "version 3.0"), (len, "damaged")])
def test_other_metadata_is_refused(folder, content, message):
    (folder / "metadata.pkl").write_bytes(pickle.dumps(content))
    with pytest.raises(sk.CheckpointError, match=message):
        sk.inspect(folder)
