"""Lightning's `Trainer` and `Fabric`. An unbroken run without Shardkeep is the judge."""

import os
import subprocess
import sys
from dataclasses import dataclass, field, replace

import pytest
import torch
import torch.distributed as dist
from lightning import Fabric, LightningModule, Trainer
from lightning.fabric.strategies import ModelParallelStrategy as FabricModelParallel
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import shardkeep as sk
from background.test_overlapped import held
from shardkeep.integrations.lightning import attach, load_from_checkpoint
from support.launch import as_torchrun, kill_in_save
from support.models import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:lightning")]

DATA = torch.linspace(-1, 1, 24 * 8).reshape(24, 8).sin()
VALIDATION = [5.0, 1.0, 4.0, 2.0, 6.0, 7.0]


class Net(LightningModule):
    def __init__(self, width=16):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 8))
        self.losses = {}

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        loss = (self.net(batch) - batch).square().mean()
        self.losses[self.global_step] = self.all_gather(loss.detach()).mean().item()
        self.log("score", VALIDATION[self.current_epoch], on_epoch=True, on_step=False)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


@dataclass
class Job:
    folder: str
    strategy: str = "auto"
    epochs: int = 6
    resume: str | None = None
    keywords: dict | None = field(default_factory=lambda: {"timeout": 10})
    """For `attach`. With None, Lightning saves by itself."""
    callback: dict = field(default_factory=lambda: {"monitor": "score", "save_top_k": 2, "save_last": True})

    def trainer(self):
        size = dist.get_world_size() if dist.is_initialized() else 1
        sharded = self.strategy == "sharded"
        trainer = Trainer(
            accelerator="cpu",
            devices=size,
            strategy=ModelParallelStrategy(size, 1) if sharded else self.strategy,
            max_epochs=self.epochs,
            callbacks=[ModelCheckpoint(self.folder, "{epoch}", **self.callback)],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
        )
        return trainer if self.keywords is None else attach(trainer, **self.keywords)

    def fit(self, module=None):
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        module = module or Net()
        self.trainer().fit(module, DataLoader(DATA[rank::size], 12 // size), ckpt_path=self.resume)
        return module.losses


def fit(rank, job):
    as_torchrun()
    return job.fit()


def since(step, losses):
    return {number: loss for number, loss in losses.items() if number >= step}


@pytest.mark.parametrize("strategy", ["ddp", "sharded"])
def test_a_killed_run_resumes_exactly_and_on_other_ranks(ranks, tmp_path, strategy):
    job = Job(tmp_path / "run", strategy, resume="last", callback={"save_top_k": 1, "save_last": True})
    unbroken = ranks.run(2, fit, replace(job, folder=tmp_path / "stock", keywords=None))[0]
    # The fifth save is the third epoch's. Its failure must keep the second epoch's checkpoint.
    kill_in_save(ranks, 2, 5, fit, job)
    assert sk.read(tmp_path / "run/epoch=1.ckpt", "epoch") == {"epoch": 1}
    resized = replace(job, folder=tmp_path / "resized", resume=tmp_path / "run/last.ckpt")
    assert ranks.run(3, fit, resized)[0] == pytest.approx(since(4, unbroken), rel=1e-4)
    assert ranks.run(2, fit, job)[0] == since(4, unbroken)
    assert sorted(os.listdir(job.folder)) == ["epoch=5.ckpt", "last.ckpt"]


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("last", [True, "link"])
def test_the_same_checkpoints_are_kept_as_without_shardkeep(tmp_path, background, last):
    callback = {"monitor": "score", "save_top_k": 2, "save_last": last}
    stock = Job(tmp_path / "stock", keywords=None, callback=callback)
    ours = Job(tmp_path / "ours", keywords={"background": background}, callback=callback)
    results = [[replace(job, epochs=3).fit(), replace(job, resume="last").fit()] for job in (stock, ours)]
    assert results[0] == results[1]
    assert sorted(os.listdir(ours.folder)) == sorted(os.listdir(stock.folder))
    for name in os.listdir(stock.folder):
        theirs = Net.load_from_checkpoint(stock.folder / name).state_dict()
        torch.testing.assert_close(load_from_checkpoint(Net, ours.folder / name).state_dict(), theirs)


STANDALONE = """
import sys

sys.modules["lightning"] = None  # Importing it now fails.
import lightning_fabric, pytorch_lightning as pl, torch
import shardkeep as sk
from shardkeep.integrations.lightning import attach, load_from_checkpoint

class Net(pl.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.1)

def fit(folder, epochs, module, wrap=attach):
    keep = pl.callbacks.ModelCheckpoint(folder, "{epoch}", save_last=True)
    trainer = wrap(pl.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=[keep], logger=False))
    trainer.fit(module, torch.utils.data.DataLoader(torch.eye(4)), ckpt_path="last")
    return module.layer.weight

unbroken = fit("stock", 4, Net(), lambda trainer: trainer)
fit("run", 2, Net())
assert fit("run", 4, Net(seed=1)).equal(unbroken)
assert sk.read("run/last.ckpt", "epoch") == {"epoch": 3}
assert load_from_checkpoint(Net, "run/last.ckpt").layer.weight.equal(unbroken)

fabric = attach(lightning_fabric.Fabric(accelerator="cpu"))
fabric.save("fabric", {"model": fabric.setup(Net())})
fabric.load("fabric", {"model": (model := fabric.setup(Net(seed=1)))})
assert sk.inspect("fabric").format == "native" and model.layer.weight.equal(Net().layer.weight)
"""


def test_the_standalone_packages(tmp_path):
    subprocess.run([sys.executable, "-c", STANDALONE], cwd=tmp_path, check=True)
    assert sorted(os.listdir(tmp_path / "run")) == sorted(os.listdir(tmp_path / "stock"))


def test_a_run_that_lightning_began_goes_on(tmp_path):
    callback = {"save_top_k": 1, "save_last": True}
    unbroken = Job(tmp_path / "stock", keywords=None).fit()
    Job(tmp_path / "run", epochs=2, keywords=None, callback=callback).fit()
    assert Job(tmp_path / "run", epochs=4, resume="last", callback=callback).fit().keys() == {4, 5, 6, 7}
    assert Job(tmp_path / "run", resume="last", callback=callback).fit() == since(8, unbroken)


def test_in_a_bucket(s3, monkeypatch, tmp_path):
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    unbroken = Job(tmp_path, keywords=None).fit()
    job = Job(s3.uri("run"), callback={"save_top_k": 1, "save_last": True})
    replace(job, epochs=3).fit()
    assert replace(job, resume="last").fit() == since(6, unbroken)
    names = {path.rpartition("/")[2] for path in s3.filesystem().ls(job.folder, refresh=True)}
    assert names == {"epoch=5.ckpt", "last.ckpt"}


def test_hyperparameters_hooks_and_the_best_checkpoint(tmp_path):
    class Hooked(Net):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["extra"] = checkpoint["state_dict"].pop("net.0.bias") + 1

        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["net.0.bias"] = checkpoint["state_dict"].pop("extra") - 1

    unbroken = Job(tmp_path / "stock", keywords=None).fit(Hooked(4))
    Job(tmp_path / "run", epochs=2).fit(Hooked(4))
    resumed = Job(tmp_path / "run", resume="last").fit(Hooked(4))
    assert resumed == pytest.approx(since(4, unbroken), rel=1e-5)
    assert load_from_checkpoint(Hooked, tmp_path / "run/epoch=1.ckpt").net[0].out_features == 4


def fabric_loop(rank, uri, strategy, steps, resume):
    as_torchrun()
    size = dist.get_world_size()
    if strategy == "sharded":
        strategy = FabricModelParallel(
            lambda net, mesh: fully_shard(net, mesh=mesh["data_parallel"]), size, 1
        )
    fabric = attach(Fabric(accelerator="cpu", devices=size, strategy=strategy), timeout=10)
    fabric.launch()
    model = fabric.setup(Net().net)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=0.01))
    state, losses = {"model": model, "optimizer": optimizer, "step": 0}, {}
    if resume:
        assert fabric.load(resume, state) == {"note": "kept"}
    for step in range(state["step"], steps):
        batch = DATA.roll(step, 0)[:12][rank::size]
        fabric.backward(loss := (model(batch) - batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = fabric.all_gather(loss.detach()).mean().item()
        fabric.save(uri, state | {"step": step + 1, "note": "kept"})
    return losses


@pytest.mark.parametrize("strategy", ["ddp", "sharded"])
def test_fabric(ranks, tmp_path, strategy):
    unbroken = ranks.run(2, fabric_loop, tmp_path / "whole", strategy, 5, None)[0]
    kill_in_save(ranks, 2, 3, fabric_loop, saved := tmp_path / "run", strategy, 5, None)
    resized = ranks.run(3, fabric_loop, tmp_path / "resized", strategy, 5, saved)[0]
    assert resized == pytest.approx(since(2, unbroken), rel=1e-4)
    assert ranks.run(2, fabric_loop, saved, strategy, 5, saved)[0] == since(2, unbroken)


@pytest.mark.parametrize("averages", [False, True])
def test_overlapped_staging_stores_the_weights_of_the_step(tmp_path, averages):
    def weights(folder, options):
        callbacks = [ModelCheckpoint(folder, "{epoch}", save_top_k=-1), *[WeightAveraging()] * averages]
        trainer = Trainer(accelerator="cpu", max_epochs=3, callbacks=callbacks, logger=False)
        attach(trainer, options=options).fit(Net(), DataLoader(DATA, 12))
        return [sk.read(folder / f"epoch={n}.ckpt", ["state_dict", "optimizer_states"]) for n in range(3)]

    with held(0.1):
        assert_same(weights(tmp_path / "a", {"staging": "overlapped"}), weights(tmp_path / "b", {}))
