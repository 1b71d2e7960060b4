"""`Accelerator.save_state` and `load_state`. An unbroken run is the judge."""

import os

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration
from torch import nn
from torch.utils.data import DataLoader

import shardkeep as sk
from shardkeep.integrations.accelerate import attach
from support.launch import as_torchrun, kill_in_save
from support.steps import corrupt, folders

pytestmark = pytest.mark.slow

DATA = torch.linspace(-1, 1, 24 * 8).reshape(24, 8).sin()


class Progress:
    epoch = 0

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


def loop(folder, resume=False, epochs=5, *, dropout=0.1, ours=True, background=False, numbered=True):
    AcceleratorState._reset_state(True)
    torch.manual_seed(0)
    accelerator = Accelerator(
        cpu=True,
        project_config=ProjectConfiguration(str(folder), automatic_checkpoint_naming=numbered, total_limit=2),
        dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True, split_batches=True),
    )
    if ours:
        attach(accelerator, background=background, timeout=10)
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(dropout), nn.Linear(16, 8))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    model, optimizer, scheduler, loader = accelerator.prepare(
        model, optimizer, scheduler, DataLoader(DATA, 12, shuffle=True)
    )
    accelerator.register_for_checkpointing(progress := Progress())
    if resume:
        accelerator.load_state(None if resume is True else resume)
    losses = {}
    while progress.epoch < epochs:
        for number, batch in enumerate(loader):
            accelerator.backward(loss := (model(batch) - batch).square().mean())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            losses[progress.epoch, number] = accelerator.gather(loss.detach()).mean().item()
        progress.epoch += 1
        accelerator.save_state(None if numbered else os.path.join(folder, "state"))
    # `end_training` would also destroy the process group, which belongs to the test's pool.
    accelerator.state.destroy_process_group = lambda: None
    accelerator.end_training()
    return losses


def on_ranks(rank, keywords):
    as_torchrun()
    losses = loop(**keywords)
    dist.barrier()
    return losses


def since(epoch, losses):
    return {key: loss for key, loss in losses.items() if key[0] >= epoch}


def test_a_step_with_damaged_weights_is_passed_over(tmp_path):
    unbroken = loop(tmp_path)
    corrupt(tmp_path / "checkpoints", 4, "weights")
    assert loop(tmp_path, resume=True) == since(4, unbroken)
    sk.verify(tmp_path / "checkpoints/step-4")


def test_a_new_run_in_a_used_folder_is_told_to_load_the_state(tmp_path):
    loop(tmp_path, epochs=2)
    with pytest.raises(sk.CheckpointExistsError, match=r"call accelerator\.load_state\(\) first"):
        loop(tmp_path)
    assert folders(tmp_path / "checkpoints") == [0, 1]


def test_a_killed_run_resumes_exactly(ranks, tmp_path):
    unbroken = ranks.run(2, on_ranks, {"folder": tmp_path / "whole"})[0]
    job = {"folder": tmp_path / "run", "background": True}
    kill_in_save(ranks, 2, 3, on_ranks, job)
    assert ranks.run(2, on_ranks, job | {"resume": True})[0] == since(2, unbroken)
    assert folders(tmp_path / "run/checkpoints") == [3, 4]


def test_a_run_resumes_on_other_ranks(ranks, tmp_path):
    unbroken = ranks.run(2, on_ranks, {"folder": tmp_path / "whole", "dropout": 0})[0]
    job = {"folder": tmp_path / "run", "dropout": 0}
    ranks.run(2, on_ranks, job | {"epochs": 2})
    assert ranks.run(3, on_ranks, job | {"resume": True})[0] == pytest.approx(since(2, unbroken), rel=1e-4)


@pytest.mark.parametrize("background", [False, True])
def test_a_named_folder(tmp_path, background):
    unbroken = loop(tmp_path / "stock", ours=False)
    loop(tmp_path, epochs=2, background=background, numbered=False)
    assert loop(tmp_path, tmp_path / "state", numbered=False) == since(2, unbroken)


def test_a_run_that_accelerate_began_goes_on(tmp_path):
    for name in ("stock", "run"):
        loop(tmp_path / name, epochs=2, ours=False)
    assert loop(tmp_path / "run", True, 3) == loop(tmp_path / "stock", True, 3, ours=False)
    assert {epoch for epoch, _ in loop(tmp_path / "run", True)} == {3, 4}
