"""Every scheme gives its oracle's bits."""

import json
import subprocess
import sys

import pytest
import torch
from compressed_tensors.quantization import QuantizationScheme
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import shardkeep as sk
from backends.formats.quantized.samples import (
    FP8,
    NAME,
    SCHEMES,
    assert_bits,
    compressed,
    compressed_config,
    fp8_block,
    fp8_codes,
    fp8_config,
    fp8_oracle,
    modelopt,
    mxfp4,
    write_folder,
)
from support.hub import run_hub
from support.versions import needs_torch

FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def read(folder, name=NAME, dtype=torch.float32, **options):
    return sk.read(folder, options={"dtype": dtype, **options})[name]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_dtype_is_the_float32_product_rounded_once(scheme, tmp_path):
    sample = SCHEMES[scheme]((579, 352))
    sample.write(tmp_path)
    expected = sample.oracle()
    for dtype in FLOATS if expected.dtype == torch.float32 else [expected.dtype]:
        state = {sample.name: torch.empty(expected.shape, dtype=dtype)}
        assert sk.load(tmp_path, state).format == "hfq"
        assert_bits(state[sample.name], expected.to(dtype))
        assert_bits(read(tmp_path, sample.name, dtype), expected.to(dtype))
    if sample.direct:
        assert_bits(sk.read(tmp_path)[sample.name], sample.direct())


@pytest.mark.parametrize("shape", [(576, 576), (192, 320), (1, 1), (129, 1), (3, 200, 130), (0, 128)])
def test_fp8_blocks_at_the_edges_are_short(shape, tmp_path):
    sample = fp8_block(shape)
    assert_bits(read(sample.write(tmp_path)), sample.oracle())


@pytest.mark.parametrize("nans", [[], [0x7F], [0xFF], [0x7F, 0xFF]])
@pytest.mark.parametrize("scale", [0.37, -1.5, 0.0, 1e-42, 2.0**-126, 1e36, 3e38, float("inf"), float("nan")])
def test_all_256_fp8_codes(nans, scale, tmp_path):
    codes = torch.tensor(
        [[code for code in range(256) if code & 0x7F != 0x7F] + nans], dtype=torch.uint8
    ).view(FP8)
    scales = torch.tensor([[scale, scale]])
    write_folder(tmp_path, {NAME: codes, f"{NAME}_scale_inv": scales}, fp8_config())
    for dtype in (torch.float32, torch.bfloat16):
        assert_bits(read(tmp_path, dtype=dtype), fp8_oracle(codes, scales).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz])
def test_other_kinds_of_fp8(dtype, tmp_path):
    codes, scales = torch.arange(256, dtype=torch.uint8).view(2, 128).view(dtype), torch.rand(1, 1)
    write_folder(tmp_path, {NAME: codes, f"{NAME}_scale_inv": scales}, fp8_config())
    assert_bits(read(tmp_path), fp8_oracle(codes, scales))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_all_256_exponents_of_an_fp8_scale(dtype, tmp_path):
    codes, scales = fp8_codes((256, 32)), torch.arange(256, dtype=torch.uint8).view(256, 1).view(dtype)
    write_folder(tmp_path, {NAME: codes, f"{NAME}_scale_inv": scales}, fp8_config((1, 32), scale_fmt="ue8m0"))
    assert_bits(read(tmp_path), Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32))


@needs_torch("2.13", "the oracle's ldexp may give NaN for zero times 2^128")
def test_all_256_exponents_of_mxfp4(tmp_path):
    sample = mxfp4((2, 320, 200), exponents=(0, 256))
    assert len(sample.tensors[f"{sample.name}_scales"].unique()) == 256
    assert_bits(read(sample.write(tmp_path), sample.name), sample.oracle())


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shape", [(13, 101), (1, 3), (3, 9, 16)])
def test_packed_words_may_end_half_full(bits, shape, tmp_path):
    sample = compressed(shape, "pack-quantized", num_bits=bits, strategy="channel", symmetric=len(shape) == 3)
    assert_bits(read(sample.write(tmp_path)), sample.oracle())


@pytest.mark.parametrize("scale", ["layer.scale", "layer.weight_scale", "layer.qscale_weight"])
def test_other_names_for_an_fp8_scale(scale, tmp_path):
    sample = fp8_block((200, 300))
    gain = torch.rand(1, 1)
    tensors = {NAME: sample.tensors[NAME], scale: sample.tensors[f"{NAME}_scale_inv"]}
    write_folder(tmp_path, tensors | {"norm.weight": torch.ones(2, 2), "norm.scale": gain}, sample.config)
    state = sk.read(tmp_path, options={"dtype": "float32"})
    assert set(state) == {NAME, "norm.weight", "norm.scale"}
    assert_bits(state[NAME], sample.oracle())
    assert_bits(state["norm.scale"], gain)


@pytest.mark.parametrize(
    ("shape", "scales"),
    [((5, 7), ()), ((5, 7), (1,)), ((5, 7), (5, 1)), ((3, 5, 7), (3, 1, 1)), ((3, 5, 7), ())],
)
def test_fp8_without_blocks(shape, scales, tmp_path):
    codes, scales = fp8_codes(shape), torch.rand(scales)
    write_folder(tmp_path, {NAME: codes, f"{NAME}_scale_inv": scales}, fp8_config(None))
    assert_bits(read(tmp_path), fp8_oracle(codes, scales, None))


def test_the_block_size_is_the_configs_or_else_the_options_and_never_a_guess(tmp_path):
    # Blocks of 96 and of 128 give the same grid here.
    sample = fp8_block((192, 192), block=(96, 96))
    assert_bits(read(sample.write(tmp_path), block_size=128), sample.oracle())
    (tmp_path / "config.json").unlink()
    for uri in (f"hfq+file://{tmp_path}", f"hfq+file://{tmp_path}/model.safetensors"):
        assert_bits(read(uri, block_size=96), sample.oracle())
        assert_bits(read(uri, block_size=(96, 128)), fp8_oracle(*sample.tensors.values(), (96, 128)))
        with pytest.raises(sk.BackendError, match=r"layer\.weight .*block_size"):
            read(uri)


def test_mxfp4_needs_no_config(tmp_path):
    sample = mxfp4((2, 64, 5))
    write_folder(tmp_path, sample.tensors, None)
    assert_bits(read(f"hfq+file://{tmp_path}", sample.name), sample.oracle())


def test_the_places_where_a_scheme_is_declared(tmp_path):
    sample = modelopt((8, 32))
    write_folder(tmp_path, sample.tensors, None)
    for config in (
        {"text_config": {"quantization_config": sample.config}},
        {"compression_config": sample.config},
    ):
        (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
        assert_bits(read(tmp_path), sample.oracle())
    (tmp_path / "config.json").write_text('{"quantization_config": null}')
    assert sk.inspect(tmp_path).format == "hf"
    (tmp_path / "hf_quant_config.json").write_text(
        '{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}'
    )
    assert_bits(read(tmp_path), sample.oracle())


def test_each_module_follows_its_own_config_group(tmp_path):
    # The first two differ only in their block size, which the shapes don't show.
    blocks = {"format": "float-quantized", "type": "float", "strategy": "block"}
    samples = {
        ("model.attention", "Linear"): compressed((192, 192), **blocks, block_structure=[128, 128]),
        ("model.mlp.up", "re:.*mlp"): compressed((192, 192), **blocks, block_structure=[96, 96]),
        ("model.mlp.down", "model.mlp.down"): SCHEMES["packed int4 asymmetric group"]((24, 64)),
        ("model.experts.0", r"re:.*experts\.\d"): SCHEMES["nvfp4"]((24, 64)),
        ("model.embed_tokens", "Embedding"): SCHEMES["packed int8 channel"]((24, 64)),
    }
    tensors, groups = {}, {}
    for (module, target), sample in samples.items():
        tensors |= {name.replace("layer", module): tensor for name, tensor in sample.tensors.items()}
        group = sample.config["config_groups"]["group_0"] | {
            "targets": [target],
            "format": sample.config["format"],
        }
        groups[module] = QuantizationScheme(**group)
    state = sk.read(write_folder(tmp_path, tensors, compressed_config("mixed-precision", groups)))
    for (module, _), sample in samples.items():
        assert_bits(state.pop(f"{module}.weight"), sample.oracle().bfloat16())
    assert not state


def test_zero_points_beside_a_symmetric_scheme_and_scales_beside_real_weights(tmp_path):
    sample = SCHEMES["ct fp8 channel"]((6, 32))
    sample.tensors[f"{NAME}_zero_point"] = torch.zeros(6, 1, dtype=FP8)
    assert_bits(read(sample.write(tmp_path)), sample.oracle())
    real = torch.randn(6, 32)
    write_folder(tmp_path, sample.tensors | {NAME: real}, sample.config | {"quantization_status": "frozen"})
    assert list(sk.inspect(tmp_path).tensors) == [NAME]
    assert_bits(read(tmp_path), real)


def test_the_rest_passes_through_and_inspect_shows_the_model(tmp_path):
    sample = mxfp4((2, 64, 5))
    plain = {
        "norm.weight": torch.randn(7),
        "positions": torch.arange(5),
        "mask": torch.ones(2, 2, dtype=torch.uint8),
    }
    activations = {"attention.k_scale": torch.ones(()), "mlp.experts.input_scale": torch.ones(1)}
    plain |= {"mlp.output_scale": torch.randn(1), "num_blocks": torch.tensor(3)}
    config = sample.config | {"kv_cache_scheme": {"num_bits": 8}}
    write_folder(tmp_path, sample.tensors | plain | activations, config, torch_dtype="float16")
    state = sk.read(tmp_path)
    for name, tensor in (plain | {sample.name: sample.oracle().half()}).items():
        assert_bits(state.pop(name), tensor)
    assert not state
    info = sk.inspect(tmp_path)
    assert (info.format, set(info.tensors)) == ("hfq", {sample.name, *plain})
    assert (info.tensors[sample.name].shape, info.tensors[sample.name].dtype) == ((2, 64, 5), "float16")
    assert (info.details["scheme"], info.details["quantized"]) == ("mxfp4", {sample.name: "mxfp4"})
    assert set(info.details["omitted"]) == set(activations)
    sk.verify(tmp_path)


def test_a_repository_on_the_hub(tmp_path):
    sample = SCHEMES["packed int4 asymmetric group"]((20, 64))
    with run_hub() as hub:
        hub.publish("org/model", sample.write(tmp_path / "repo"))
        settings = {"endpoint": hub.endpoint, "cache_dir": tmp_path / "cache", "token": False}
        assert_bits(read("hf://org/model", storage_options=settings), sample.oracle())


def test_inspect_imports_no_torch(tmp_path):
    SCHEMES["packed int4 group"]((5, 64)).write(tmp_path)
    script = (
        "import sys, shardkeep as sk; info = sk.inspect(sys.argv[1]);"
        "print(info.details['scheme'], info.tensors['layer.weight'].shape, 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert printed.strip() == "packed int4 group 32 (5, 64) False"


@pytest.mark.parametrize("prefix", ["", "hf+"])
def test_convert_dequantizes(prefix, tmp_path):
    sample = modelopt((40, 64))
    source = write_folder(
        tmp_path / "q", sample.tensors | {"ids": torch.ones(2, dtype=torch.int32)}, sample.config
    )
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    sk.convert(source, f"{prefix}file://{tmp_path}/out", dtype=torch.float16)
    assert sk.inspect(tmp_path / "out").format == (prefix[:-1] or "native")
    assert_bits(sk.read(tmp_path / "out")[NAME], sample.oracle().half())


def test_a_block_structure_written_as_text(tmp_path):
    sample = SCHEMES["ct fp8 block"]((256, 384))
    weights = sample.config["config_groups"]["group_0"]["weights"]
    weights["block_structure"] = "x".join(map(str, weights["block_structure"]))
    assert_bits(sk.read(sample.write(tmp_path))[sample.name], sample.oracle().bfloat16())
