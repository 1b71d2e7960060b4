"""What the `dtype` option leaves in float32."""

import json

import pytest
import torch
import transformers

import shardkeep as sk

BIAS = "model.layers.0.mlp.gate.e_score_correction_bias"


def deepseek():
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "moe_intermediate_size": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 8, "q_lora_rank": 8}
    experts = {"n_routed_experts": 8, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
    return transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**sizes, **experts))


def in_float32(uri):
    return {key for key, tensor in sk.read(uri).items() if tensor.dtype is torch.float32}


@pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 declares nothing for DeepSeek")
def test_the_declaration_of_a_model_holds_on_every_route(tmp_path):
    model, half = deepseek(), {"dtype": "bfloat16"}
    assert BIAS not in sk.save(f"hf+file://{tmp_path}/export", model, options=half).cast
    sk.save(tmp_path / "native", model, options=half)
    sk.save(tmp_path / "exact", {"model": model})
    sk.convert(tmp_path / "exact", f"hf+file://{tmp_path}/from native", subtree="model", **half)
    sk.save(tmp_path / "flat", model.state_dict())
    sk.convert(tmp_path / "flat", tmp_path / "with model", model=model, **half)
    sk.save(f"hfq+file://{tmp_path}/fp8", model, options={"block_size": 4})
    sk.convert(tmp_path / "fp8", f"hf+file://{tmp_path}/dequantized", **half)
    model.save_pretrained(tmp_path / "theirs")
    theirs = type(model).from_pretrained(tmp_path / "theirs", **half).state_dict()
    expected = {key for key, tensor in theirs.items() if tensor.dtype is torch.float32}
    assert BIAS in expected
    for name in ("export", "native", "from native", "with model", "dequantized"):
        assert in_float32(tmp_path / name) == expected, name
    assert sk.read(tmp_path / "fp8", BIAS, options=half)[BIAS].dtype is torch.float32


def test_a_declaration_for_float16_does_not_hold_for_bfloat16(tmp_path):
    config = transformers.T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    (model := transformers.T5EncoderModel(config)).save_pretrained(tmp_path / "t5")
    for dtype in ("float16", "bfloat16"):
        sk.save(tmp_path / dtype, model, options={"dtype": dtype})
        expected = type(model).from_pretrained(tmp_path / "t5", dtype=dtype).state_dict()
        assert in_float32(tmp_path / dtype) == {k for k, t in expected.items() if t.dtype is torch.float32}
    assert in_float32(tmp_path / "float16")


def test_scales_of_codes_and_listed_keys_are_kept(tmp_path):
    codes = torch.ones(2, 2).to(torch.float8_e4m3fn)
    state = {"a.weight": codes, "a.weight_scale_inv": torch.ones(1, 1), "a.bias": torch.ones(2)}
    state |= {"norm.scale": torch.ones(2), "router.bias": torch.ones(2)}
    sk.save(tmp_path / "saved", state, options={"dtype": "bfloat16", "keep_dtype": "router"})
    assert in_float32(tmp_path / "saved") == {"a.weight_scale_inv", "router.bias"}
    with pytest.warns(UserWarning, match="'ruoter', in the option keep_dtype, matches no key"):
        sk.convert(
            tmp_path / "saved", tmp_path / "copy", dtype="float16", dst_options={"keep_dtype": ["ruoter"]}
        )
    assert in_float32(tmp_path / "copy") == {"a.weight_scale_inv"}


def test_the_few_float32_tensors_of_an_unknown_model_are_converted_with_a_warning(tmp_path):
    sk.save(
        f"hf+file://{tmp_path}/a", {"weight": torch.ones(64, dtype=torch.bfloat16), "gate": torch.ones(2)}
    )
    (tmp_path / "a/config.json").write_text(json.dumps({"architectures": ["Unreleased"]}))
    with pytest.warns(UserWarning, match="(?s)only these tensors in float32.*gate"):
        sk.convert(tmp_path / "a", tmp_path / "b", dtype="bfloat16")
    assert not in_float32(tmp_path / "b")
