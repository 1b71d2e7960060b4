"""SmolLM2-135M (Hugging Face, Apache-2.0), quantized by compressed-tensors and loaded into FSDP2."""

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM
from xxhash import xxh3_64_intdigest

import shardkeep as sk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS = {
    "attention": {
        "targets": ["re:.*self_attn.*_proj"],
        "weights": {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]},
    },
    "mlp": {
        "targets": ["Linear"],
        "weights": {"num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": False},
    },
}


def calibrate(module):
    settings, weight = module.quantization_scheme.weights, module.weight.data
    rows, columns = settings.block_structure or (1, settings.group_size)
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
    cells = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scale, zero = calculate_qparams(cells.amin((1, 3)), cells.amax((1, 3)), settings)
    module.weight_scale.data.copy_(scale)
    if not settings.symmetric:
        module.weight_zero_point.data.copy_(zero)


def digest(tensor):
    return xxh3_64_intdigest(tensor.detach().contiguous().view(torch.uint8).numpy())


def test_smollm2_loads_into_fsdp2_as_compressed_tensors_decompresses_it(ranks, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    original = model.model.layers[7].mlp.up_proj.weight.data.float()
    names = list(model.state_dict())
    apply_quantization_config(model, QuantizationConfig(config_groups=GROUPS, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path, max_shard_size="30MB")
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    expected = model.state_dict()
    assert 0 < (expected["model.layers.7.mlp.up_proj.weight"] - original).norm() < 0.15 * original.norm()
    details = sk.inspect(tmp_path).details
    assert details["scheme"] == "fp8 block 128x128, packed int4 group 64 asymmetric"
    assert len(details["quantized"]) == 30 * 7

    def body(rank):
        config = AutoConfig.from_pretrained(tmp_path)
        del config.quantization_config
        with torch.device("meta"):
            sharded = AutoModelForCausalLM.from_config(config)
        mesh = init_device_mesh("cpu", (2,))
        for part in (*sharded.model.layers, sharded):
            fully_shard(part, mesh=mesh)
        report = sk.load(tmp_path, sharded.to_empty(device="cpu"))
        return report.bytes, {
            name: digest(tensor.to_local()) for name, tensor in sharded.state_dict().items()
        }

    for rank, (count, digests) in enumerate(ranks.run(2, body)):
        assert digests == {name: digest(expected[name].chunk(2)[rank]) for name in names}
        assert count < 0.52 * details["stored_bytes"]
