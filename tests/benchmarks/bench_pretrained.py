"""Loading a transformers model beside from_pretrained and safe_open, and what transforms add to a load."""

import os
from functools import partial

import torch
import transformers
from safetensors import safe_open
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, ones

import shardkeep as sk
from benchmarks.harness import llama_state, on_ranks, race, report, scratch
from shardkeep.transforms import Concat, Permute, Stack, Transpose, invert

_SIZES = {"vocab_size": 32000, "hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2}
_MODELS = {
    "Llama": lambda: transformers.LlamaConfig(**_SIZES, intermediate_size=5632, num_hidden_layers=9),
    "Qwen3 MoE, 768 expert tensors": lambda: transformers.Qwen3MoeConfig(
        **_SIZES, num_experts=64, moe_intermediate_size=232, num_hidden_layers=4
    ),
}
_FUSE = [
    Concat(["*.q_proj.weight", "*.k_proj.weight", "*.v_proj.weight"], "*.qkv", [8, 1, 1]),
    Concat(["*.gate_proj.weight", "*.up_proj.weight"], "*.gate_up", [1, 1]),
]
_ROTARY = Permute(["*.q_proj.weight", "*.k_proj.weight"], [-1, 64, 2], [0, 2, 1])


def on_meta(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def touch(model):
    """Write to every page, as training does. from_pretrained maps the file, and only then copies it."""
    for parameter in model.parameters():
        parameter.detach().view(-1)[::1024].neg_()


def whole_model(name):
    config = _MODELS[name]()
    model = on_meta(config).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().fill_(1)

    def ours(then):
        sk.load(folder, fresh := on_meta(config))
        then(fresh)

    def theirs(then):
        then(type(model).from_pretrained(folder))

    def with_safe_open():
        with safe_open(folder / "model.safetensors", "pt") as file:
            return [file.get_tensor(key).clone() for key in file.offset_keys()]

    with scratch() as folder:
        model.save_pretrained(folder)
        os.sync()
        contenders = {
            "shardkeep": partial(ours, touch),
            "from_pretrained": partial(theirs, touch),
            "from_pretrained, with no page written": partial(theirs, lambda _: None),
            "safe_open + clone, with no model": with_safe_open,
        }
        report(f"Build, load and write to 1 GiB of {name}, warm cache", race(contenders))


def experts():
    names = (f"layers.{n}.experts.{e}.{part}" for n in range(4) for e in range(64) for part in ("gate", "up"))
    return {name: torch.ones(512, 2048, dtype=torch.bfloat16) for name in names}


def transformed(rank, folder, transforms, dim):
    """Both loads fill the same number of bytes in the same sharding, and verify checksums."""
    mesh = init_device_mesh("cpu", (2,))

    def sharded(uri):
        shapes = {key: info.shape for key, info in sk.inspect(uri).tensors.items()}
        placed = {key: [Shard(min(dim, len(shape) - 1))] for key, shape in shapes.items()}
        return {
            k: ones(shapes[k], dtype=torch.bfloat16, device_mesh=mesh, placements=placed[k]) for k in shapes
        }

    before, after = sharded(folder / "before"), sharded(folder / "after")
    forward = {
        "shardkeep": partial(sk.load, folder / "before", after, transforms=transforms),
        "plain load": partial(sk.load, folder / "before", before),
    }
    backward = {
        "shardkeep": partial(sk.load, folder / "after", before, transforms=invert(transforms)),
        "plain load": partial(sk.load, folder / "after", after),
    }
    return race(forward), race(backward)


def with_transforms():
    stack = [
        Stack("*.#.gate", "*.gate"),
        Stack("*.#.up", "*.up"),
        Concat(["*.gate", "*.up"], "*.both", [1, 1], 1),
    ]
    cases = {
        "fused qkv and gate_up, row shards": (llama_state, _FUSE, 0),
        "fused qkv and gate_up, column shards": (llama_state, _FUSE, 1),
        "fused, with rotary rows permuted": (llama_state, [_ROTARY, *_FUSE], 0),
        "512 experts stacked and fused": (experts, stack, 0),
        "512 experts stacked, fused and transposed": (experts, [*stack, Transpose("*.both")], 0),
    }
    for title, (state, transforms, dim) in cases.items():
        with scratch() as folder:
            sk.save(folder / "before", state())
            sk.convert(folder / "before", folder / "after", transforms=transforms)
            forward, backward = on_ranks(2, transformed, folder, transforms, dim)
        report(f"Load 1 GiB on 2 ranks: {title}", forward, {"plain": 1 / 1.3})
        report("  and the inverse", backward)


def main():
    transformers.logging.disable_progress_bar()
    for name in _MODELS:
        whole_model(name)
    with_transforms()
