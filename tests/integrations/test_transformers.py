"""transformers' `Trainer`. An unbroken run without Shardkeep is the judge."""

import os
from dataclasses import dataclass, field, replace

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from peft import LoraConfig, get_peft_model
from transformers import EarlyStoppingCallback, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import shardkeep as sk
from shardkeep.integrations.transformers import attach
from support.launch import as_torchrun, kill_in_save
from support.steps import corrupt, folders

pytestmark = pytest.mark.slow

TOKENS = torch.randint(64, (36, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]
BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "learning_rate": 0.05}


@dataclass
class Job:
    folder: os.PathLike
    resume: object = None
    keywords: dict | None = field(default_factory=lambda: {"timeout": 10})
    """For `attach`. With None, the Trainer saves by itself."""
    arguments: dict = field(default_factory=dict)
    dropout: float = 0.1
    lora: bool = False
    callbacks: tuple = ()

    def train(self):
        AcceleratorState._reset_state(True)
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=64, attention_dropout=self.dropout, **sizes))
        if self.lora:
            model = get_peft_model(model, LoraConfig(r=2, lora_dropout=0.1))
        size = dist.get_world_size() if dist.is_initialized() else 1
        defaults = {"max_steps": 8, "save_steps": 2, "save_total_limit": 2, "learning_rate": 0.01}
        arguments = TrainingArguments(
            str(self.folder),
            use_cpu=True,
            per_device_train_batch_size=6 // size,
            logging_steps=1,
            report_to=[],
            disable_tqdm=True,
            **defaults | self.arguments,
        )
        trainer = Trainer(
            model, arguments, train_dataset=DATA, eval_dataset=OTHER, callbacks=[*self.callbacks]
        )
        if self.keywords is not None:
            attach(trainer, **self.keywords)
        trainer.train(resume_from_checkpoint=self.resume)
        return trainer


OTHER = [{"input_ids": row.flip(0), "labels": row.flip(0)} for row in TOKENS[:6]]


def losses(trainer):
    return {line["step"]: line["loss"] for line in trainer.state.log_history if "loss" in line}


def train(rank, job):
    as_torchrun()
    trainer = job.train()
    return losses(trainer), trainer.model.state_dict()


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_killed_run_resumes_exactly(ranks, tmp_path):
    job = Job(tmp_path / "run", resume=True)
    unbroken = ranks.run(2, train, Job(tmp_path / "stock", keywords=None))[0]
    kill_in_save(ranks, 2, 3, train, replace(job, resume=None))
    assert sk.inspect(job.folder).uri.endswith("step-4")
    assert_same(ranks.run(2, train, job)[0], unbroken)
    assert folders(job.folder) == [6, 8]


def test_a_run_resumes_on_other_ranks(ranks, tmp_path):
    job = Job(tmp_path / "run", dropout=0, arguments={"save_total_limit": None})
    unbroken = ranks.run(2, train, job)[0][0]
    resized = replace(job, folder=tmp_path / "resized", resume=job.folder / "step-6")
    assert ranks.run(3, train, resized)[0][0] == pytest.approx(unbroken, rel=1e-3)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("background", [False, True])
def test_the_best_model_is_kept_and_loaded(tmp_path, lora, background):
    job = Job(tmp_path / "run", keywords={"background": background}, arguments=BEST, lora=lora)
    stock, ours = replace(job, folder=tmp_path / "stock", keywords=None).train(), job.train()
    best = stock.state.best_global_step
    assert best < 8 and folders(job.folder) == sorted({best, 6, 8})
    assert ours.state.best_model_checkpoint == f"{job.folder}/step-{best}"
    assert_same(ours.model.state_dict(), stock.model.state_dict())
    resumed = replace(job, resume=job.folder / "step-6").train()
    assert losses(resumed) == losses(stock)
    assert_same(resumed.model.state_dict(), stock.model.state_dict())
    assert all("lora" in key for key in sk.inspect(job.folder).tensors if key.startswith("model")) == lora


def test_callbacks_keep_their_state(tmp_path):
    arguments = BEST | {
        "restore_callback_states_from_checkpoint": True,
        "max_steps": 20,
        "save_total_limit": 9,
    }
    job = Job(tmp_path, arguments=arguments, callbacks=[EarlyStoppingCallback(3)])
    stop = job.train().state.global_step
    job = replace(job, resume=tmp_path / f"step-{stop - 2}", callbacks=[EarlyStoppingCallback(3)])
    assert job.train().state.global_step == stop < 20


def test_a_run_that_the_trainer_began_goes_on(tmp_path):
    unbroken = Job(tmp_path, keywords=None).train()
    os.rename(tmp_path / "checkpoint-8", tmp_path / "aside")
    resumed = Job(tmp_path, resume=True).train()
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())
    assert folders(tmp_path) == [8]


@pytest.mark.parametrize("part", ["manifest", "weights"])
def test_a_damaged_step_is_passed_over(tmp_path, caplog, part):
    unbroken = Job(tmp_path).train()
    corrupt(tmp_path, 8, part)
    resumed = Job(tmp_path, resume=True).train()
    assert "step-8" in caplog.text
    assert losses(resumed) == losses(unbroken)
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())


def test_two_ranks_pass_over_damaged_weights(ranks, tmp_path):
    unbroken = ranks.run(2, train, Job(tmp_path))[0]
    corrupt(tmp_path, 8, "weights")
    assert_same(ranks.run(2, train, Job(tmp_path, resume=True))[0], unbroken)


def test_a_new_run_does_not_replace_an_old_one(tmp_path):
    Job(tmp_path).train()
    with pytest.raises(sk.CheckpointExistsError, match="resume_from_checkpoint=True"):
        Job(tmp_path).train()


def test_in_a_bucket(s3, tmp_path):
    job = Job(tmp_path, keywords={"root": (root := s3.uri("run")), "options": s3.options}, arguments=BEST)
    unbroken = job.train()
    resumed = replace(job, resume=f"{root}/step-6").train()
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())
    assert folders(tmp_path) == []
