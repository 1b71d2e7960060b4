"""GPTQ, AWQ and bitsandbytes folders, packed and dequantized by those libraries themselves."""

import importlib
import json
import sys
from types import ModuleType

import bitsandbytes
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, zeros

import shardkeep as sk
from backends.formats.quantized.samples import assert_bits, write_folder
from support.hf_folders import logits

NAME = "layer.weight"
SMALL = {"memory_budget": "16MiB"}


def without_init(module):
    """Import a module of a package in requirements-oracles.txt, without running any `__init__`."""
    top, *words = module.split(".")
    if top not in sys.modules:
        folder = f"{sys.prefix}/oracles/{top}"
        for count in range(len(words)):
            package = sys.modules[name] = ModuleType(name := ".".join([top, *words[:count]]))
            package.__path__ = ["/".join([folder, *words[:count]])]
    return importlib.import_module(module)


def gptq(bits=4, group=64, desc_act=False, shape=(352, 1152)):
    outputs, inputs = shape
    layer = without_init("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(
        bits, group, inputs, outputs, False
    )
    size = inputs if group < 0 else group
    index = (torch.randperm(inputs) if desc_act else torch.arange(inputs)) // size
    scales = (torch.rand(outputs, inputs // size) + 0.5).half().float()
    points = torch.randint(1, 1 << bits, scales.shape).float()
    linear = nn.Linear(inputs, outputs, bias=False)
    linear.weight.data = (torch.randint(1 << bits, shape) - points[:, index]) * scales[:, index]
    layer.pack(linear, scales, points, index.int())
    # The layer's output for the identity matrix is its weight.
    layer.scales = layer.scales.float()
    expected = layer(torch.eye(inputs)).T + 0.0
    assert torch.equal(expected, linear.weight)
    tensors = {f"layer.{name}": tensor for name, tensor in layer.half().state_dict().items()}
    return (
        tensors,
        {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": desc_act},
        expected,
    )


def awq(group=64):
    words = torch.randint(-(1 << 31), 1 << 31, (1152 + 1152 // group, 43), dtype=torch.int32)
    codes, points, scales = words[:1152], words[1152:].clone(), torch.rand(1152 // group, 344).half()
    expected = (
        without_init("awq.utils.packing_utils").dequantize_gemm(codes, points, scales.float(), 4, group).T
    )
    tensors = {"layer.qweight": codes, "layer.qzeros": points, "layer.scales": scales}
    return tensors, {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}, expected


def four_bits(shape=(350, 1152), **settings):
    codes, state = bitsandbytes.functional.quantize_4bit(
        torch.randn(shape), **{"quant_type": "nf4", **settings}
    )
    tensors = {NAME: codes} | {f"{NAME}.{name}": part for name, part in state.as_dict(packed=True).items()}
    expected = bitsandbytes.functional.dequantize_4bit(codes, state)
    return tensors, {"quant_method": "bitsandbytes", "load_in_4bit": True}, expected


SAMPLES = {
    **{f"gptq {bits} bits": lambda bits=bits: gptq(bits) for bits in (2, 4, 8)},
    "gptq one group": lambda: gptq(group=-1),
    "gptq activation order": lambda: gptq(desc_act=True),
    "awq": awq,
    "awq group 128": lambda: awq(128),
    "nf4": four_bits,
    "fp4": lambda: four_bits(quant_type="fp4", blocksize=128),
    "nf4 nested": lambda: four_bits(compress_statistics=True),
    "nf4 blocks that span rows": lambda: four_bits((352, 1000), compress_statistics=True),
    "nf4 stored as bfloat16": lambda: four_bits(quant_storage=torch.bfloat16),
}


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_weight_is_what_its_library_computes_in_any_sharding(sample, ranks, tmp_path):
    torch.manual_seed(0)
    tensors, config, expected = SAMPLES[sample]()
    write_folder(tmp_path, tensors, config)
    assert torch.equal(sk.read(tmp_path, options=SMALL)[NAME], expected.bfloat16())

    def body(rank):
        mesh = init_device_mesh("cpu", (3,))
        for dim in (0, 1):
            state = {NAME: zeros(expected.shape, device_mesh=mesh, placements=[Shard(dim)])}
            sk.load(tmp_path, state, options=SMALL)
            assert torch.equal(state[NAME].full_tensor(), expected)

    ranks.run(3, body)


def test_gptq_version_2_has_its_zero_points_as_they_are(tmp_path):
    tensors, config, expected = gptq()
    tensors["layer.qzeros"] += 0x11111111
    write_folder(tmp_path, tensors, config | {"checkpoint_format": "gptq_v2"})
    assert torch.equal(sk.read(tmp_path)[NAME], expected.bfloat16())


def test_gptq_settings_for_one_module_are_taken_from_its_shapes(tmp_path):
    tensors, config, expected = gptq(bits=8, group=32)
    write_folder(
        tmp_path, tensors, config | {"bits": 4, "group_size": 128, "dynamic": {"+:layer": {"bits": 8}}}
    )
    assert torch.equal(sk.read(tmp_path)[NAME], expected.bfloat16())


def test_an_old_gptq_folder_of_pickles_with_a_config_of_its_own(tmp_path):
    tensors, config, expected = gptq(desc_act=True)
    tensors["layer.scales"] = tensors["layer.scales"].T.contiguous().T
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    del config["quant_method"]
    (tmp_path / "quantize_config.json").write_text(json.dumps(config))
    assert torch.equal(sk.read(f"hfq+file://{tmp_path}")[NAME], expected.bfloat16())


def test_a_gptq_config_that_denies_the_activation_order_is_refused(tmp_path):
    tensors, config, _ = gptq(desc_act=True)
    write_folder(tmp_path, tensors, config | {"desc_act": False})
    with pytest.raises(sk.CorruptCheckpointError, match=r"layer\.g_idx is in activation order"):
        sk.read(tmp_path)


@pytest.mark.parametrize("nested", [False, True])
def test_a_model_that_transformers_quantized_to_nf4(tmp_path, nested):
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=128, intermediate_size=192, num_hidden_layers=2, num_attention_heads=2
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "plain")
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )
    quantized = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path / "plain", quantization_config=settings
    )
    quantized.save_pretrained(tmp_path / "nf4")
    expected = quantized.dequantize(torch.float32)

    sk.convert(tmp_path / "nf4", f"hf+file://{tmp_path}/again")
    actual = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "again")
    for name, tensor in expected.state_dict().items():
        assert_bits(actual.state_dict()[name], tensor)
    assert torch.equal(logits(actual), logits(expected))
