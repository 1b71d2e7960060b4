"""Other libraries' optimizers, adapters and models resume as their own `load_state_dict` resumes them."""

import pytest
import torch
from torch import nn

import shardkeep as sk
from support.differential import assert_resumes, save_both_ways, trained
from support.models import assert_same


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64))


def step(state, number):
    getattr(state["optim"], "train", lambda: None)()
    state["model"](torch.randn(4, 64)).square().mean().backward()
    state["optim"].step()
    state["optim"].zero_grad()


@pytest.mark.parametrize("name", ["AdamWScheduleFree", "SGDScheduleFree", "RAdamScheduleFree"])
def test_schedule_free(ranks, tmp_path, name):
    def build(seed):
        import schedulefree

        return {
            "model": (model := network(seed)),
            "optim": getattr(schedulefree, name)(model.parameters(), lr=0.01),
        }

    assert_resumes(ranks, tmp_path, build, step, sources=("native", "0.pt"))


@pytest.mark.parametrize("name", ["AdamW8bit", "Lion8bit", "AdamW32bit"])
def test_bitsandbytes_optimizers(ranks, tmp_path, name):
    def build(seed):
        from bitsandbytes import optim

        return {"model": (model := network(seed)), "optim": getattr(optim, name)(model.parameters(), lr=0.01)}

    assert_resumes(ranks, tmp_path, build, step, sources=("native", "0.pt"))


def test_accelerates_optimizer_wrapper(ranks, tmp_path):
    def build(seed):
        from accelerate import Accelerator

        model = network(seed)
        model, optimizer = Accelerator(cpu=True).prepare(model, torch.optim.AdamW(model.parameters()))
        return {"model": model, "optim": optimizer}

    unbroken = save_both_ways(tmp_path, build, step)
    sk.load(tmp_path / "native", state := build(1))
    assert_same(trained(state, step, range(3, 6)), unbroken)


def language_model(seed):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True))


def language_step(state, number):
    tokens = torch.randint(32, (2, 5))
    state["model"](input_ids=tokens, labels=tokens).loss.backward()
    state["optim"].step()
    state["optim"].zero_grad()


@pytest.mark.parametrize("use_dora", [False, True])
def test_peft_adapters(ranks, tmp_path, use_dora):
    def build(seed):
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"], use_dora=use_dora)
        model = get_peft_model(language_model(seed), config)
        return {"model": model, "optim": torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)}

    assert_resumes(ranks, tmp_path, build, language_step, sources=("native", "0.pt"))


def test_a_transformers_model_that_is_built_on_the_meta_device(ranks, tmp_path):
    def build(seed):
        if seed:
            with torch.device("meta"):
                model = language_model(seed)
            model.to_empty(device="cpu").tie_weights()
            # Its frequencies are not in the state dict.
            model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
        else:
            model = language_model(seed)
        return {"model": model, "optim": torch.optim.AdamW(model.parameters())}

    assert_resumes(ranks, tmp_path, build, language_step, sources=("native", "0.pt"))
