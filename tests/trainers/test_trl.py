"""TRL's `SFTTrainer`. An unbroken run without Shardkeep is the judge."""

import pytest
import torch
import torch.distributed as dist

from support.launch import as_torchrun, kill_in_save
from support.steps import folders


def fine_tune(rank, folder, ours=True, resume=None):
    as_torchrun()
    from accelerate.state import AcceleratorState
    from datasets import Dataset
    from peft import LoraConfig
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    from shardkeep.integrations.transformers import attach

    AcceleratorState._reset_state(True)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(64)}, unk_token="w0"))
    steps = {
        "max_steps": 6,
        "save_steps": 1,
        "save_total_limit": 2,
        "logging_steps": 1,
        "learning_rate": 0.01,
    }
    trainer = SFTTrainer(
        LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes)),
        SFTConfig(
            str(folder),
            use_cpu=True,
            bf16=False,
            per_device_train_batch_size=6 // dist.get_world_size(),
            report_to=[],
            disable_tqdm=True,
            **steps,
        ),
        train_dataset=Dataset.from_dict({"input_ids": torch.randint(2, 64, (36, 8)).tolist()}),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1", pad_token="w0"),
        peft_config=LoraConfig(r=2, task_type="CAUSAL_LM"),
    )
    (attach(trainer, timeout=10) if ours else trainer).train(resume_from_checkpoint=resume)
    return {line["step"]: line["loss"] for line in trainer.state.log_history if "loss" in line}


def test_a_killed_run_resumes_exactly_and_on_other_ranks(ranks, tmp_path):
    unbroken = ranks.run(2, fine_tune, tmp_path / "stock", False)[0]
    kill_in_save(ranks, 2, 4, fine_tune, tmp_path / "run")
    resized = ranks.run(3, fine_tune, tmp_path / "resized", True, tmp_path / "run/step-3")[0]
    assert resized == pytest.approx(unbroken, rel=1e-3)
    assert ranks.run(2, fine_tune, tmp_path / "run", True, True)[0] == unbroken
    assert folders(tmp_path / "run") == [5, 6]
