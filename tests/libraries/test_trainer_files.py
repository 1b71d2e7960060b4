"""Checkpoints that Lightning and Megatron wrote, and models that Fabric wraps."""

from unittest import mock

import pytest
import torch
from torch import nn

import shardkeep as sk
from support.differential import save_both_ways, trained
from support.models import assert_same

TRUSTING = {"allow_pickle": True}


def test_a_lightning_checkpoint_with_an_omegaconf_configuration(tmp_path):
    import lightning
    from omegaconf import OmegaConf

    class Model(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config, logger=False)
            self.layer = nn.Linear(2, 2)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    config = OmegaConf.create(
        {"optim": {"lr": 0.1, "betas": [0.9, "${..lr}"]}, "data": {"root": "${hydra:cwd}"}}
    )
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(saved := Model(config), torch.utils.data.DataLoader(torch.ones(1, 2)))
    trainer.save_checkpoint(tmp_path / "last.ckpt")

    with pytest.raises(sk.CheckpointError, match="allow_pickle") as caught:
        sk.load(tmp_path / "last.ckpt", {"state_dict": Model(config)})
    assert type(caught.value) is sk.CheckpointError
    sk.convert(tmp_path / "last.ckpt", tmp_path / "native", src_options=TRUSTING, dst_options=TRUSTING)
    for name in ("last.ckpt", "native"):
        live = {"state_dict": Model(config), "hyper_parameters": None}
        sk.load(tmp_path / name, live, options=TRUSTING)
        assert_same(live["state_dict"].state_dict(), saved.state_dict())
        assert OmegaConf.to_container(live["hyper_parameters"]) == OmegaConf.to_container(config)


def test_fabrics_wrapper_leaves_no_trace_in_the_keys(tmp_path):
    from lightning import Fabric

    def build(seed, setup=Fabric(accelerator="cpu").setup):  # noqa: B008
        torch.manual_seed(seed)
        model = nn.Linear(2, 2)
        return dict(zip(["model", "optim"], setup(model, torch.optim.Adam(model.parameters())), strict=True))

    def step(state, number):
        state["model"](torch.randn(2)).sum().backward()
        state["optim"].step()
        state["optim"].zero_grad()

    unbroken = save_both_ways(tmp_path, build, step)
    assert set(sk.read(tmp_path / "native")["optim"]["state"]) == {"weight", "bias"}
    for state in (build(1), build(1, lambda *both: both)):
        sk.load(tmp_path / "native", state)
        assert_same(trained(state, step, range(3, 6)), unbroken)


def test_a_megatron_folder(ranks, tmp_path):
    weight = torch.randn(4, 3)

    def save(rank):
        from megatron.core import dist_checkpointing
        from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor

        state = {
            "weight": ShardedTensor.from_rank_offsets("decoder.weight", weight.chunk(2)[rank], (0, rank, 2)),
            "rng": ShardedObject("rng", {"seed": rank}, (2,), (rank,)),
        }
        with mock.patch("torch.cuda.synchronize"), mock.patch("torch.cuda.current_device", lambda: "cpu"):
            dist_checkpointing.save(state, str(tmp_path))

    ranks.run(2, save)
    assert sk.inspect(tmp_path).format == "dcp"
    read = sk.read(tmp_path)
    assert torch.equal(read["decoder.weight"], weight)
    assert read["rng/shard_1_2"] == [{"seed": 1}]
