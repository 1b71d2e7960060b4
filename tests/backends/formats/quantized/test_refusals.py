"""Codes never become floats without their scales, and what cannot be decoded is named."""

import re

import pytest
import torch

import shardkeep as sk
from backends.formats.quantized.samples import NAME, SCHEMES, assert_bits, fp8_block, fp8_config, write_folder

ONE_OF_EACH = ["fp8 f32", "ct fp8 block", "ct int8 asymmetric channel", "packed int4 asymmetric group"]
ONE_OF_EACH += ["mxfp4", "nvfp4", "nvfp4 modelopt"]

DAMAGE = {
    "missing": lambda name, tensor: {},
    "misnamed": lambda name, tensor: {f"{name}x": tensor},
    "misshapen": lambda name, tensor: {name: torch.stack([tensor, tensor])},
    "mistyped": lambda name, tensor: {name: torch.ones(tensor.shape, dtype=torch.int16)},
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("scheme", ONE_OF_EACH)
def test_a_damaged_part_is_named_before_the_state_changes(scheme, damage, tmp_path):
    sample = SCHEMES[scheme]((200, 160))
    state = {sample.name: torch.zeros_like(sample.oracle())}
    for name, tensor in sample.tensors.items():
        others = {key: value for key, value in sample.tensors.items() if key != name}
        write_folder(tmp_path, others | DAMAGE[damage](name, tensor), sample.config)
        is_codes = name == sample.name or name.endswith(("_packed", "_blocks"))
        with pytest.raises(sk.CorruptCheckpointError, match=re.escape(sample.name if is_codes else name)):
            sk.load(tmp_path, state, allow_missing=["*"], allow_unexpected=["*"])
    assert not state[sample.name].any()


@pytest.mark.parametrize(
    ("scheme", "scale", "shape"),
    [
        ("fp8 f32", "_scale_inv", (2, 5)),
        ("fp8 f32", "_scale_inv", (4, 2)),
        ("fp8 f32", "_scale_inv", (10,)),
        ("fp8 f32", "_scale_inv", ()),
        ("ct int8 channel", "_scale", (1, 576)),
        ("ct fp8 tensor", "_scale", (576, 1)),
    ],
)
def test_a_scale_that_would_broadcast_is_still_misshapen(scheme, scale, shape, tmp_path):
    sample = SCHEMES[scheme]((576, 256))
    write_folder(tmp_path, sample.tensors | {NAME + scale: torch.ones(shape)}, sample.config)
    with pytest.raises(sk.CorruptCheckpointError, match=rf"{NAME}{scale} .* has {re.escape(str(shape))}"):
        sk.read(tmp_path)


def test_codes_that_were_cast_to_floats_are_not_taken_for_weights(tmp_path):
    sample = fp8_block((4, 4))
    write_folder(tmp_path, sample.tensors | {NAME: sample.tensors[NAME].bfloat16()}, sample.config)
    with pytest.raises(sk.CorruptCheckpointError, match="weight_scale_inv belongs to no quantized weight"):
        sk.read(tmp_path)


def _changed(scheme, weights=(), **changes):
    config = SCHEMES[scheme]((8, 32)).config
    config["config_groups"]["group_0"]["weights"].update(weights)
    return config | changes


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "hqq"}, "'hqq'"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"load_in_8bit": True}, "bitsandbytes.*8-bit"),
        ({"bits": 4, "group_size": 64}, "does not name"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "W4A16_AWQ"),
        (fp8_config(expert_dtype="fp4"), "fp4"),
        (_changed("packed int4 group", format="marlin-24"), "marlin-24"),
        (_changed("packed int4 group", {"num_bits": 3}), "int3"),
        (_changed("packed int4 group", sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (_changed("packed int4 group", transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (_changed("packed int4 group", {"strategy": "attn_head"}), "attn_head"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_schemes_are_refused_by_name(config, named, tmp_path):
    write_folder(tmp_path, SCHEMES["packed int4 group"]((8, 32)).tensors, config)
    for call in (sk.read, sk.inspect):
        with pytest.raises(sk.BackendError, match=named) as caught:
            call(tmp_path)
        assert str(tmp_path) in str(caught.value) and "hf+" in str(caught.value)


@pytest.mark.parametrize(
    ("scheme", "extra"),
    [("packed int4 group", "layer.weight_g_idx"), ("nvfp4 modelopt", "layer.pre_quant_scale")],
)
def test_a_tensor_that_changes_the_formula_is_not_ignored(scheme, extra, tmp_path):
    sample = SCHEMES[scheme]((8, 32))
    write_folder(tmp_path, sample.tensors | {extra: torch.arange(32)}, sample.config)
    with pytest.raises(sk.BackendError, match=extra):
        sk.read(tmp_path)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ("fp8", "not a JSON object"),
        (fp8_config([128]), "weight_block_size"),
        (fp8_config([0, 128]), "weight_block_size"),
        (_changed("ct fp8 block", {"block_structure": [0, 1]}), "block_structure"),
        (_changed("ct fp8 block", config_groups={}), NAME),
        (_changed("ct fp8 block", format="pack-quantized") | {"config_groups": []}, "config_groups"),
        (_changed("packed int8 block"), f"{NAME} .* pack-quantized"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_makes_no_sense(config, named, tmp_path):
    write_folder(tmp_path, SCHEMES["ct fp8 block"]((8, 32)).tensors, config)
    with pytest.raises(sk.CorruptCheckpointError, match=named):
        sk.read(tmp_path)


@pytest.mark.parametrize("scheme", ONE_OF_EACH)
@pytest.mark.parametrize("declared", [True, False])
def test_the_plain_format_keeps_codes_as_codes(scheme, declared, tmp_path):
    sample = SCHEMES[scheme]((8, 32))
    write_folder(tmp_path / "q", sample.tensors, sample.config if declared else None)
    uri = f"{'hf+' if declared else ''}file://{tmp_path}/q"
    codes = max(sample.tensors, key=lambda name: sample.tensors[name].nbytes)
    with pytest.raises(sk.StateMismatchError, match=re.escape(codes)):
        sk.load(uri, {codes: torch.zeros(sample.tensors[codes].shape)}, allow_unexpected=["*"])
    sk.convert(uri, tmp_path / "copy", dtype="float32")
    for state in (sk.read(uri, options={"dtype": "float32"}), sk.read(tmp_path / "copy")):
        assert_bits(state[codes], sample.tensors[codes])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_a_dequantized_weight_is_not_rounded_back_to_codes(dtype, tmp_path):
    with pytest.raises(sk.StateMismatchError, match=NAME):
        sk.load(fp8_block((4, 4)).write(tmp_path), {NAME: torch.empty(4, 4, dtype=dtype)})
