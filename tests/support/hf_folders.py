"""Hugging Face folders, made and read by the safetensors library and transformers."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

INDEX = "model.safetensors.index.json"
MARKER = "shardkeep-incomplete.json"


def tensors(seed=0, count=4, shape=(8, 6)):
    generator = torch.Generator().manual_seed(seed)
    return {f"layers.{n}.weight": torch.randn(shape, generator=generator) for n in range(count)}


def blank(state):
    return {name: torch.zeros_like(tensor) for name, tensor in state.items()}


def write_folder(folder, state, files=2, index=INDEX):
    """The tensors, dealt out to a number of files with standard names, or to files with the given ones."""
    if isinstance(files, int):
        files = [f"model-{n + 1:05d}-of-{files:05d}.safetensors" for n in range(files)]
    weight_map = {name: files[n % len(files)] for n, name in enumerate(state)}
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        save_file({name: state[name] for name in state if weight_map[name] == file}, folder / file)
    if index:
        metadata = {"total_size": sum(tensor.nbytes for tensor in state.values())}
        (folder / index).write_text(
            json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2) + "\n"
        )
    return folder


def read_folder(folder):
    """Every tensor of a finished export, which must be listed exactly by its index and stored once."""
    files = {path.name: load_file(path) for path in Path(folder).glob("*.safetensors")}
    state = {name: tensor for held in files.values() for name, tensor in held.items()}
    assert len(state) == sum(map(len, files.values()))
    assert not (folder / MARKER).exists()
    if list(files) == ["model.safetensors"]:
        assert not (folder / INDEX).exists()
        return state
    index = json.loads((folder / INDEX).read_text())
    assert index["weight_map"] == {name: file for file, held in files.items() for name in held}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in state.values())
    return state


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def tiny_llama(seed=0, tied=True):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"vocab_size": 51, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=tied)).eval()


def pretrained(folder, **keywords):
    """The model as transformers loads it, which must be with every weight from the files."""
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **keywords)
    assert not any(info.values()), info
    return model


@torch.no_grad()
def logits(model):
    return model(torch.arange(3, 15).view(1, -1)).logits


def tiny_mixtral(seed=0, **settings):
    """Its published layout has a tensor for each expert, and other names than its state dict."""
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(seed)
    sizes = {"vocab_size": 51, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 11}
    return MixtralForCausalLM(MixtralConfig(**sizes | settings)).eval()
