"""Fine-tune SmolLM2-135M-Instruct with FSDP2 and AdamW on 4 CPU ranks, then resume from a checkpoint on 2.

It needs transformers, and downloads the model (Apache 2.0, by Hugging Face) on its first run.
"""

import functools

import resume
import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "A checkpoint is a copy of the training state.",
    "Each rank writes only the shards that it holds.",
    "The manifest is written last, and commits the save.",
    "A job may resume on another number of ranks.",
]


def build():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.learning_rate = 2e-5
    return model, model.model.layers


@functools.cache
def batch():
    from transformers import AutoTokenizer

    return torch.tensor([ids[:8] for ids in AutoTokenizer.from_pretrained(MODEL)(TEXTS).input_ids])


def loss_of(model, step, rank, ranks):
    tokens = batch().chunk(ranks)[rank]
    return model(tokens, labels=tokens).loss


if __name__ == "__main__":
    resume.main(build, loss_of, steps=3, save_at=1)
