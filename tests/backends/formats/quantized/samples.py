"""Quantized weights in every scheme, each with another library's decoding of it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from compressed_tensors.compressors import (
    NaiveQuantizationCompressor,
    NVFP4PackedCompressor,
    PackedQuantizationCompressor,
)
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FP8 = torch.float8_e4m3fn
NAME = "layer.weight"


@dataclass
class Sample:
    tensors: dict
    config: dict
    oracle: Callable[[], torch.Tensor]
    """The weight in float32, or in bfloat16 where the oracle gives nothing else."""
    name: str = NAME
    direct: Callable[[], torch.Tensor] | None = None
    """The oracle as its users call it for bfloat16, where that is another call."""

    def write(self, folder):
        return write_folder(folder, self.tensors, self.config)


def write_folder(folder, tensors, quantization, *, files=None, **config):
    """`files` gives the number of a tensor's file, from its name."""
    folder.mkdir(parents=True, exist_ok=True)
    if files is None:
        save_file(tensors, folder / "model.safetensors")
    else:
        weight_map = {name: f"part-{files(name)}.safetensors" for name in tensors}
        for file in set(weight_map.values()):
            save_file({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
        index = {"metadata": {}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if quantization is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": quantization, **config}))
    return folder


def assert_bits(actual, expected):
    """Equal in every bit, signed zeros included. Torch's own casts differ on which NaN they give."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(actual.isnan(), expected.isnan())
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    same = actual.contiguous().view(integers) == expected.contiguous().view(integers)
    assert (same | expected.isnan()).all(), (
        f"{(~same).sum()} differ, first at {(~same).nonzero()[0].tolist()}"
    )


def random_bytes(shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def fp8_codes(shape):
    """Every code but the two NaNs."""
    return (random_bytes(shape, 0, 127) | random_bytes(shape, 0, 2) << 7).view(FP8)


def grid(shape, block):
    return (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))


def fp8_config(block=(128, 128), **more):
    return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block, **more}


def fp8_oracle(codes, scales, block=(128, 128)):
    return _dequantize_fp8_weight(codes, scales, block, torch.float32)


def fp8_block(shape, scale_dtype=torch.float32, block=(128, 128)):
    codes = fp8_codes(shape)
    if scale_dtype.itemsize == 1:
        exact = random_bytes(grid(shape, block), 110, 130).view(torch.float8_e8m0fnu)
        scales, config = exact.view(scale_dtype), fp8_config(block, scale_fmt="ue8m0")
    else:
        scales = exact = (torch.rand(grid(shape, block)) / 100 + 1e-4).to(scale_dtype)
        config = fp8_config(block)
    tensors = {NAME: codes, f"{NAME}_scale_inv": scales}
    return Sample(tensors, config, partial(fp8_oracle, codes, exact, block))


def compressed_config(format, groups):
    return QuantizationConfig(
        config_groups=groups, format=format, quantization_status="compressed"
    ).model_dump(mode="json")


def compressed(shape, format, scale_dtype=torch.bfloat16, **settings):
    """Compressed by compressed-tensors itself, from weights that span all codes."""
    arguments = QuantizationArgs(**settings)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = PackedQuantizationCompressor if format == "pack-quantized" else NaiveQuantizationCompressor
    cell = {"channel": (1, shape[-1]), "group": (1, arguments.group_size), "block": arguments.block_structure}
    cells = (1,) if settings["strategy"] == "tensor" else grid(shape, cell[settings["strategy"]])
    half = 1 << (arguments.num_bits - 1)
    state = {
        "weight": torch.randn(shape) * half / 100,
        "weight_scale": (torch.rand(cells) / 100 + 0.005).to(scale_dtype),
    }
    if not arguments.symmetric:
        state["weight_zero_point"] = torch.randint(-half, half, cells, dtype=torch.int8)
    stored = compressor.compress(state, scheme)
    # It computes in the dtype of the scale.
    exact = stored | {"weight_scale": stored["weight_scale"].float()}
    return Sample(
        {f"layer.{name}": tensor.contiguous() for name, tensor in stored.items()},
        compressed_config(format, {"group_0": scheme}),
        lambda: compressor.decompress(exact, scheme)["weight"],
        direct=lambda: compressor.decompress(stored, scheme)["weight"],
    )


def mxfp4(shape, exponents=(110, 135)):
    """`shape` is the model's: experts, in, out."""
    experts, columns, rows = shape
    blocks = random_bytes((experts, rows, columns // 32, 16))
    scales = random_bytes(blocks.shape[:-1], *exponents)
    name = "mlp.experts.down_proj"
    oracle = partial(convert_moe_packed_tensors, blocks, scales, dtype=torch.float32)
    tensors = {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return Sample(tensors, {"quant_method": "mxfp4"}, oracle, name, partial(oracle, dtype=torch.bfloat16))


_NVFP4 = QuantizationArgs(num_bits=4, type="float", strategy="tensor_group", group_size=16)


def _nvfp4_parts(shape):
    return random_bytes((shape[0], shape[1] // 2)), random_bytes(grid(shape, (1, 16)), 0, 127).view(FP8)


def nvfp4(shape):
    scheme = QuantizationScheme(targets=["Linear"], weights=_NVFP4)
    codes, scales = _nvfp4_parts(shape)
    stored = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": torch.tensor([3217.3])}
    return Sample(
        {f"layer.{name}": tensor for name, tensor in stored.items()},
        compressed_config("nvfp4-pack-quantized", {"group_0": scheme}),
        lambda: NVFP4PackedCompressor.decompress(stored, scheme)["weight"],
    )


def modelopt(shape):
    (codes, scales), second = _nvfp4_parts(shape), torch.tensor(1 / 3217.3)

    def oracle():
        values = unpack_fp4_from_uint8(codes, *shape, torch.float32)
        return dequantize(values, scales.float() * second, args=_NVFP4)

    tensors = {NAME: codes, f"{NAME}_scale": scales, f"{NAME}_scale_2": second}
    return Sample(tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, oracle)


_STRATEGIES = {
    "tensor": {},
    "channel": {},
    "group": {"group_size": 32},
    "block": {"block_structure": [128, 64]},
}
_KINDS = {
    "ct fp8": {"format": "float-quantized", "type": "float", "num_bits": 8},
    "ct int8": {"format": "int-quantized", "num_bits": 8},
    "ct int8 asymmetric": {"format": "int-quantized", "num_bits": 8, "symmetric": False},
    **{
        f"packed int{bits}{word}": {"format": "pack-quantized", "num_bits": bits, "symmetric": not word}
        for bits in (4, 8)
        for word in ("", " asymmetric")
    },
}

SCHEMES = {
    "fp8 f32": fp8_block,
    "fp8 bf16": partial(fp8_block, scale_dtype=torch.bfloat16),
    "fp8 e8m0": partial(fp8_block, scale_dtype=torch.float8_e8m0fnu),
    "fp8 e8m0 bytes": partial(fp8_block, scale_dtype=torch.uint8),
    "fp8 1x32": partial(fp8_block, scale_dtype=torch.uint8, block=(1, 32)),
    **{
        f"{kind} {strategy}": partial(compressed, **settings, strategy=strategy, **sizes)
        for kind, settings in _KINDS.items()
        for strategy, sizes in _STRATEGIES.items()
    },
    "mxfp4": lambda shape: mxfp4((2, shape[1], shape[0])),
    "nvfp4": nvfp4,
    "nvfp4 modelopt": modelopt,
}
"""Each makes a `Sample` from (out, in), where `in` is a multiple of 32."""
