"""Exporting FP8: what transformers would compute, from any sharding."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, LlamaConfig, LlamaForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Quantize

import shardkeep as sk
from backends.formats.quantized.samples import FP8, NAME, SCHEMES, assert_bits, fp8_oracle, grid
from support.models import Net, parallelize


def hfq(folder):
    return f"hfq+file://{folder}"


def stored(folder):
    return {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


def quantized(folder):
    return {name for name, tensor in stored(folder).items() if tensor.dtype == FP8}


def declaration(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def quantize(weight, block=(128, 128)):
    """By transformers, which takes only whole blocks. Zeros don't change a block's scale."""
    *_, rows, columns = weight.shape
    padded = nn.functional.pad(weight, (0, -columns % block[1], 0, -rows % block[0]))
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
    codes, scales = Fp8Quantize(quantizer).convert({NAME: padded}).values()
    return codes[..., :rows, :columns], scales


def llama(tied):
    sizes = {"vocab_size": 200, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=tied)).bfloat16()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("shape", "block"),
    [((576, 300), (128, 128)), ((1, 1), (128, 128)), ((700, 2100), (128, 64)), ((3, 130, 70), (32, 32))],
)
def test_codes_and_scales_are_those_of_transformers(shape, block, dtype, tmp_path):
    weight = (torch.randn(shape) * torch.rand(shape[-1]) ** 4).to(dtype)
    weight[..., : block[0], block[1] : 2 * block[1]] = 0
    before = weight.clone()
    sk.save(
        hfq(tmp_path),
        {NAME: weight},
        options={"block_size": block, "quantize": NAME, "memory_budget": "16MiB"},
    )
    codes, scales = quantize(weight, block)
    assert scales.shape == grid(shape, block)
    assert_bits(stored(tmp_path)[NAME], codes)
    assert_bits(stored(tmp_path)[f"{NAME}_scale_inv"], scales)
    assert_bits(weight, before)
    assert declaration(tmp_path)["weight_block_size"] == list(block)
    assert_bits(sk.read(tmp_path)[NAME], fp8_oracle(codes, scales, block).to(dtype))


@pytest.mark.parametrize("peak", [1e-44, 1e-38, 1e-35, 3.4e38])
def test_extreme_weights_stay_finite(peak, tmp_path):
    weight = torch.tensor([[peak, -peak, 0.0]])
    sk.save(hfq(tmp_path), {NAME: weight})
    torch.testing.assert_close(sk.read(tmp_path)[NAME], weight, rtol=1 / 16, atol=1e-40)


@pytest.mark.parametrize("tied", [True, False])
def test_transformers_loads_the_export(tied, tmp_path):
    model = llama(tied)
    sk.save(hfq(tmp_path), model, options={"max_shard_size": "200KB"})
    projections = {name for name in model.state_dict() if name.endswith("_proj.weight")}
    assert quantized(tmp_path) == projections and len(projections) == 14
    assert ("lm_head.weight" in stored(tmp_path)) != tied
    assert declaration(tmp_path) == {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head", "model.embed_tokens"],
    }
    theirs, info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    ours = llama(tied)
    sk.load(tmp_path, ours)
    for name, weight in model.state_dict().items():
        expected = fp8_oracle(*quantize(weight)).bfloat16() if name in projections else weight
        assert_bits(ours.state_dict()[name], expected)
        assert_bits(theirs.state_dict()[name], expected)


def test_the_files_are_the_same_from_any_sharding_and_from_convert(ranks, tmp_path):
    layouts = ["fsdp2", "tp", "hsdp", "fsdp2_tp", "fsdp1", "ddp"]
    options = {"block_size": 16, "max_shard_size": 10_000}

    def body(rank):
        for layout in layouts:
            sk.save(hfq(tmp_path / layout), parallelize(Net(width=42), layout), options=options)
        sk.save(tmp_path / "native", {"model": parallelize(Net(width=42), "fsdp2"), "step": 1})
        group = torch.distributed.group.WORLD
        sk.convert(
            tmp_path / "native",
            hfq(tmp_path / "converted"),
            subtree="model",
            group=group,
            dst_options=options,
        )

    ranks.run(4, body)
    sk.save(hfq(tmp_path / "alone"), Net(width=42), options=options)
    assert len(quantized(tmp_path / "alone")) == 4 and len(files(tmp_path / "alone")) > 4
    for name in [*layouts, "converted"]:
        assert files(tmp_path / name) == files(tmp_path / "alone"), name


def test_an_embedding_is_known_by_its_type_on_any_pipeline_stage(ranks, tmp_path):
    def stages():
        torch.manual_seed(0)
        return {"a": nn.Linear(4, 4), "b": nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4))}

    def body(rank):
        name, stage = list(stages().items())[rank]
        sk.save(hfq(tmp_path / "stages"), {name: torch.compile(stage, backend="eager")})

    ranks.run(2, body)
    sk.save(hfq(tmp_path / "alone"), nn.ModuleDict(stages()))
    assert quantized(tmp_path / "stages") == {"a.weight", "b.1.weight"}
    assert files(tmp_path / "stages") == files(tmp_path / "alone")


def test_what_is_quantized_by_default_and_on_request(tmp_path):
    linear = ["l.0.mlp.gate_proj", "l.0.attention.output.dense", "l.0.mlp.shared_experts.up_proj", "l.1.wq"]
    others = ["tok_embeddings", "transformer.wte", "emb.0", "l.0.mlp.gate", "l.0.q_norm", "output", "lm_head"]
    state = {f"{module}.weight": torch.randn(4, 4) for module in linear + others}
    state |= {
        "l.1.experts.down_proj": torch.randn(2, 4, 4),
        "l.1.A_log": torch.randn(4, 4),
        "l.1.wq.bias": torch.randn(4),
    }
    state |= {"twin.weight": state["lm_head.weight"], "ids.weight": torch.ones(4, 4, dtype=torch.int64)}
    sk.save(hfq(tmp_path), state)
    assert quantized(tmp_path) == {f"{module}.weight" for module in linear}
    assert set(declaration(tmp_path)["modules_to_not_convert"]) == {*others, "l.1.experts", "twin", "ids"}
    for name, tensor in sk.read(tmp_path).items():
        assert torch.equal(tensor, state[name]) != (name in quantized(tmp_path))

    sk.save(
        hfq(tmp_path),
        state,
        overwrite=True,
        options={"quantize": ["*.experts", "output"], "unquantized": "l.0"},
    )
    assert quantized(tmp_path) == {"l.1.wq.weight", "l.1.experts.down_proj", "output.weight"}


def test_parameters_that_are_named_like_scales_come_back(tmp_path):
    own = {f"layer.{name}": torch.randn(4, 4) for name in ("scale", "q_scale", "input_scale")}
    sk.save(hfq(tmp_path), {NAME: torch.randn(4, 4), **own})
    state = sk.read(tmp_path)
    for name, tensor in own.items():
        assert_bits(state[name], tensor)


def test_a_weight_that_two_linear_layers_share(tmp_path):
    weight = torch.randn(4, 4)
    sk.save(hfq(tmp_path), {"a.weight": weight, "b.weight": weight})
    state = {"a.weight": torch.empty(4, 4), "b.weight": torch.empty(4, 4)}
    sk.load(tmp_path, state)
    for loaded in state.values():
        assert_bits(loaded, fp8_oracle(*quantize(weight)))


@pytest.mark.parametrize(
    ("state", "options", "named"),
    [
        ({"norm.weight": torch.ones(4)}, {}, "quantize nothing"),
        ({NAME: torch.ones(4, 4)}, {"unquantized": "layr.weight"}, "Did you mean 'layer.weight'"),
        ({NAME: torch.ones(4, 4)}, {"block_size": (128, 0)}, "block_size"),
        ({NAME: torch.ones(4, 4)}, {"quantize": 3}, "quantize"),
        ({NAME: torch.ones(4, 4), "b.weight": torch.ones(4, 4, dtype=FP8)}, {}, "already quantized"),
        ({NAME: torch.ones(4, 4), f"{NAME}_scale_inv": torch.ones(1, 1)}, {}, "already quantized"),
    ],
)
def test_a_refused_export_leaves_the_old_one(state, options, named, tmp_path):
    sk.save(hfq(tmp_path), {NAME: torch.randn(4, 4)})
    before = files(tmp_path)
    with pytest.raises(sk.CheckpointError, match=named):
        sk.save(hfq(tmp_path), state, overwrite=True, options=options)
    assert files(tmp_path) == before


def test_one_file_has_no_place_for_the_config(tmp_path):
    with pytest.raises(sk.CheckpointError, match="needs a folder"):
        sk.save(hfq(tmp_path / "model.safetensors"), {NAME: torch.ones(4, 4)})


def test_a_weight_that_is_not_finite_fails_every_rank_and_commits_nothing(ranks, tmp_path):
    def body(rank):
        for value in ("nan", "inf", "-inf"):
            model = Net()
            model.blocks[1].up.weight.data[-1, -1] = float(value)
            with pytest.raises(sk.CheckpointError, match=r"blocks\.1\.up\.weight holds NaN or infinity"):
                sk.save(hfq(tmp_path / value), parallelize(model, "fsdp2"))

    ranks.run(2, body)
    for value in ("nan", "inf", "-inf"):
        with pytest.raises(sk.CheckpointNotFoundError):
            sk.read(tmp_path / value)


def test_plain_and_quantized_exports_replace_each_other(tmp_path):
    state = {NAME: torch.randn(4, 4), "ids": torch.ones(2, dtype=torch.int32)}
    for prefix in ("hf", "hfq", "hf"):
        sk.save(f"{prefix}+file://{tmp_path}", state, overwrite=True)
        assert sk.inspect(tmp_path).format == prefix
        assert torch.equal(sk.read(tmp_path)[NAME], state[NAME]) == (prefix == "hf")
    with pytest.raises(sk.CheckpointExistsError):
        sk.save(hfq(tmp_path), state)


def test_another_scheme_converts_to_fp8(tmp_path):
    sample = SCHEMES["nvfp4 modelopt"]((130, 160))
    sample.write(tmp_path / "in")
    (tmp_path / "in/hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    (tmp_path / "in/tokenizer.json").write_text("{}")
    sk.convert(tmp_path / "in", hfq(tmp_path / "out"))
    assert set(files(tmp_path / "out")) == {"config.json", "model.safetensors", "tokenizer.json"}
    assert_bits(stored(tmp_path / "out")[NAME], quantize(sample.oracle().bfloat16())[0])


def test_a_background_export_writes_the_same_files(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4))
    sk.save(hfq(tmp_path / "now"), model)
    sk.async_save(hfq(tmp_path / "later"), model).result(60)
    assert quantized(tmp_path / "later") == {"1.weight"}
    assert files(tmp_path / "later") == files(tmp_path / "now")


def test_an_export_to_a_bucket(remote):
    uri, weight = remote.uri(), torch.randn(200, 300)
    sk.save(f"hfq+{uri}", {NAME: weight}, options=remote.options)
    assert_bits(sk.read(uri, options=remote.options)[NAME], fp8_oracle(*quantize(weight)))
