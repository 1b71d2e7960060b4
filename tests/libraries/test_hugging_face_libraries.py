"""PEFT, diffusers and sentence-transformers open what Shardkeep writes, and the other way round."""

import json
import warnings

import diffusers
import peft
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer, models
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep as sk
from support.hf_folders import logits, names_in, tiny_llama, tiny_mixtral
from support.models import assert_same

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(r=2, task_type="CAUSAL_LM", **ATTENTION),
    "dora": lambda: peft.LoraConfig(r=2, use_dora=True, **ATTENTION),
    "modules to save": lambda: peft.LoraConfig(r=2, modules_to_save=["lm_head", "norm"], **ATTENTION),
    "embeddings": lambda: peft.LoraConfig(r=2, target_modules=["embed_tokens", "o_proj"]),
    "trainable tokens": lambda: peft.LoraConfig(r=2, trainable_token_indices=[3, 5], **ATTENTION),
    "ia3": lambda: peft.IA3Config(feedforward_modules=[], **ATTENTION),
    "loha": lambda: peft.LoHaConfig(r=2, **ATTENTION),
    "vera": lambda: peft.VeraConfig(r=2, **ATTENTION),
}


def adapted(kind, seed=0, build=tiny_mixtral, name="default"):
    return peft.get_peft_model(build(seed), ADAPTERS[kind](), name).eval()


def trained(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.rand_like(parameter) / 10)
    return model


def adapter_config(folder):
    settings = json.loads((folder / "adapter_config.json").read_text())
    return {key: sorted(value) if isinstance(value, list) else value for key, value in settings.items()}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_export_is_the_adapter_folder_that_peft_writes(tmp_path, kind):
    model = trained(adapted(kind))
    model.save_pretrained(tmp_path / "theirs")
    with warnings.catch_warnings(action="error"):
        sk.save(f"hf+file://{tmp_path}/ours", model)
    assert names_in(tmp_path / "ours") == ["adapter_config.json", "adapter_model.safetensors"]
    assert_same(*(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "theirs")))
    assert adapter_config(tmp_path / "ours") == adapter_config(tmp_path / "theirs")
    assert torch.equal(
        logits(peft.PeftModel.from_pretrained(tiny_mixtral(), tmp_path / "ours")), logits(model)
    )


@pytest.mark.filterwarnings("ignore:This adapter was initialised")
@pytest.mark.parametrize("order", [("base", "adapter"), ("adapter", "base")], ids=" then ".join)
@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_base_model_and_an_adapter_load_with_no_rename(tmp_path, kind, order):
    tiny_mixtral().save_pretrained(tmp_path / "base")
    (saved := trained(adapted(kind))).save_pretrained(tmp_path / "adapter")
    model = adapted(kind, seed=1, name="other")
    for name in order:
        sk.load(tmp_path / name, model)
    assert torch.equal(logits(model), logits(saved))


def test_a_base_model_also_fills_the_copies_that_will_be_trained(tmp_path):
    tiny_mixtral().save_pretrained(tmp_path)
    sk.load(tmp_path, model := adapted("modules to save", seed=1))
    assert torch.equal(logits(model), logits(tiny_mixtral()))


def test_a_sharded_peft_model_on_the_meta_device_loads_and_exports(ranks, tmp_path):
    tiny_mixtral().save_pretrained(tmp_path / "base")
    (saved := trained(adapted("modules to save"))).save_pretrained(tmp_path / "adapter")
    state, expected, config = dict(saved.state_dict()), logits(saved), ADAPTERS["modules to save"]()

    untrained = logits(tiny_mixtral())

    def body(rank):
        with torch.device("meta"):
            model = peft.get_peft_model(tiny_mixtral(), config).eval()
        mesh = init_device_mesh("cpu", (2,))
        for module in (*model.base_model.model.model.layers, model):
            fully_shard(module, mesh=mesh)
        sk.load(tmp_path / "base", model)
        torch.testing.assert_close(logits(model), untrained)
        for module in model.modules():
            getattr(module, "reshard", lambda: None)()
        sk.load(tmp_path / "adapter", model)
        sk.async_save(f"hf+file://{tmp_path}/ours", model).result()
        assert_same(dict(model.state_dict()), state)
        torch.testing.assert_close(logits(model), expected)

    ranks.run(2, body)
    assert_same(*(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "adapter")))


def test_an_adapter_that_transformers_added_exports_and_loads(tmp_path):
    saved, model = tiny_llama(), tiny_llama()
    for each in (saved, model):
        each.add_adapter(ADAPTERS["lora"]())
    sk.save(f"hf+file://{tmp_path}", trained(saved))
    assert torch.equal(logits(peft.PeftModel.from_pretrained(tiny_llama(), tmp_path)), logits(saved))
    sk.load(tmp_path, model)
    assert torch.equal(logits(model), logits(saved))


def test_a_training_checkpoint_of_a_peft_model_converts_to_an_adapter(tmp_path):
    tiny_mixtral().save_pretrained(tmp_path / "base")
    sk.save(tmp_path / "step", {"model": (saved := trained(adapted("lora")))})
    export = f"hf+file://{tmp_path}/adapter"
    with pytest.raises(sk.CheckpointError, match="is the key of a PEFT model"):
        sk.convert(tmp_path / "step", export, subtree="model", dst_options={"side_files": tmp_path / "base"})
    sk.convert(tmp_path / "step", export, subtree="model", model=adapted("lora", 1))
    assert torch.equal(
        logits(peft.PeftModel.from_pretrained(tiny_mixtral(), tmp_path / "adapter")), logits(saved)
    )


def test_all_keys_of_a_peft_model_can_still_be_exported_and_loaded(tmp_path):
    sk.save(
        f"hf+file://{tmp_path}",
        saved := trained(adapted("modules to save")),
        options={"library_layout": False},
    )
    sk.load(tmp_path, model := adapted("modules to save", 1))
    assert_same(model.state_dict(), saved.state_dict())


def test_an_adapter_does_not_replace_the_base_model_in_its_folder(tmp_path, caplog):
    tiny_llama().save_pretrained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    sk.save(
        f"hf+file://{tmp_path}",
        adapted("lora", build=tiny_llama),
        overwrite=True,
        options={"dtype": "float16"},
    )
    assert {path: path.read_bytes() for path in before} == before and "model.safetensors" in caplog.text


def test_what_an_adapter_folder_cannot_express_is_named(tmp_path):
    model = adapted("lora")
    model.add_adapter("second", ADAPTERS["lora"]())
    model.get_base_model().lm_head.requires_grad_()
    with pytest.warns(UserWarning) as caught:
        sk.save(f"hf+file://{tmp_path}/lora", model)
    assert ["'second'" in str(caught[0].message), "lm_head.weight" in str(caught[1].message)] == [True, True]
    louder = peft.get_peft_model(tiny_mixtral(), peft.LoraConfig(r=2, lora_alpha=64, **ATTENTION))
    with pytest.warns(UserWarning, match="saved with lora_alpha=8, but the model has 64"):
        sk.load(tmp_path / "lora", louder)
    tiny_mixtral().save_pretrained(tmp_path / "base")
    with pytest.warns(UserWarning, match="initialised from the base model's weights"):
        sk.load(tmp_path / "base", adapted("dora", 1))
    prompted = peft.get_peft_model(
        tiny_llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(sk.CheckpointError, match="adapter with a PromptTuningConfig cannot be applied"):
        sk.save(f"hf+file://{tmp_path}/prompt", prompted)


def test_an_adapter_with_added_tokens_loads(tmp_path):
    tiny_llama(tied=False).save_pretrained(tmp_path / "base")

    def grown():
        model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
        model.resize_token_embeddings(60)
        return peft.get_peft_model(
            model, peft.LoraConfig(modules_to_save=["embed_tokens", "lm_head"], **ATTENTION)
        )

    (saved := trained(grown())).save_pretrained(tmp_path / "theirs")
    sk.save(f"hf+file://{tmp_path}/ours", saved)
    for name in ("theirs", "ours"):
        sk.load(tmp_path / name, model := grown())
        assert torch.equal(logits(model), logits(saved))


def test_loads_that_would_undo_an_adapter_are_named(tmp_path):
    tiny_mixtral().save_pretrained(tmp_path / "base")
    adapted("embeddings").save_pretrained(tmp_path / "adapter")
    sk.load(tmp_path / "adapter", model := adapted("embeddings"))
    with pytest.warns(UserWarning, match="(?s)Load the adapter again.*embed_tokens"):
        sk.load(tmp_path / "base", model)
    model.merge_adapter()
    with pytest.raises(sk.StateMismatchError, match="unmerge_adapter"):
        sk.load(tmp_path / "adapter", model)
    with torch.device("meta"):
        model = peft.get_peft_model(tiny_mixtral(), ADAPTERS["ia3"]())
    with pytest.warns(UserWarning, match="(?s)stay on the meta device.*ia3_l"):
        sk.load(tmp_path / "base", model)


def unet(seed=0):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return diffusers.UNet2DModel(sample_size=8, norm_num_groups=4, **blocks)


def opened(folder, kind=diffusers.UNet2DModel):
    model, info = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    return model.state_dict()


@pytest.mark.parametrize("size", ["5GB", "20KB"])
def test_diffusers_opens_an_export_a_conversion_and_an_overwrite(tmp_path, size):
    options, theirs = {"max_shard_size": size}, tmp_path / "theirs"
    unet().save_pretrained(theirs, **options)
    unet(2).half().save_pretrained(theirs, variant="fp16", **options)
    sk.save(f"hf+file://{tmp_path}/export", unet(), options=options)
    assert json.loads((tmp_path / "export/config.json").read_text()) == json.loads(
        (theirs / "config.json").read_text()
    )
    sk.convert(theirs, f"hf+file://{tmp_path}/copy", dst_options=options)
    sk.save(tmp_path / "step", {"unet": unet()})
    sk.convert(
        tmp_path / "step",
        f"hf+file://{tmp_path}/from step",
        subtree="unet",
        dst_options={"side_files": theirs},
    )
    for name in ("export", "copy", "from step"):
        assert_same(opened(tmp_path / name), unet().state_dict())
    sk.load(theirs, half := unet(3).half(), options={"variant": "fp16"})
    assert_same(half.state_dict(), unet(2).half().state_dict())
    sk.save(f"hf+file://{theirs}", unet(1).state_dict(), overwrite=True)
    assert_same(opened(theirs), unet(1).state_dict())


def test_a_diffusers_model_keeps_what_it_declares_in_float32(tmp_path):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "ffn_dim": 8, "num_layers": 1}
    (model := diffusers.WanTransformer3DModel(**sizes)).save_pretrained(tmp_path / "theirs")
    expected = type(model).from_pretrained(tmp_path / "theirs", torch_dtype=torch.bfloat16).state_dict()
    sk.save(f"hf+file://{tmp_path}/export", model, options={"dtype": "bfloat16"})
    sk.convert(tmp_path / "theirs", f"hf+file://{tmp_path}/copy", dtype="bfloat16")
    for name in ("export", "copy"):
        assert_same(sk.read(tmp_path / name), dict(expected))


def test_sentence_transformers_opens_a_conversion_with_all_its_stages(tmp_path):
    """all-MiniLM-L6-v2 is by the Sentence Transformers project, under Apache-2.0."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    published = SentenceTransformer(name, device="cpu")
    published.append(models.Dense(384, 16))
    published.save(str(tmp_path / "dense"))
    hub = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    for number, source in enumerate((hub, str(tmp_path / "dense"))):
        sk.convert(source, f"hf+file://{tmp_path}/{number}")
        expected, actual = (SentenceTransformer(f, device="cpu") for f in (source, f"{tmp_path}/{number}"))
        assert list(map(type, actual)) == list(map(type, expected))
        assert (actual.encode("A checkpoint.") == expected.encode("A checkpoint.")).all()


def test_a_sentence_transformer_exports_and_loads_as_its_own_folder(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, other = (SentenceTransformer(name, device="cpu") for _ in range(2))
    model.save(str(tmp_path / "theirs"))
    sk.save(f"hf+file://{tmp_path}/ours", trained(model), options={"side_files": tmp_path / "theirs"})
    sk.load(tmp_path / "ours", other)
    for each in (other, SentenceTransformer(str(tmp_path / "ours"), device="cpu")):
        assert (each.encode("A checkpoint.") == model.encode("A checkpoint.")).all()
    model.append(models.Dense(384, 16))
    with pytest.raises(sk.CheckpointError, match=r"(?s)own save\(\).*linear\.weight"):
        sk.save(f"hf+file://{tmp_path}/dense", model)
