"""transformers models load and export in their published layout. `make architectures` covers all classes."""

import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardkeep as sk
from shardkeep.transforms import Resize
from support.hf_folders import logits, pretrained, read_folder, tiny_llama, tiny_mixtral
from support.models import assert_same

needs_version_5 = pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 fuses nothing")


def on_meta(build, *arguments, **settings):
    with torch.device("meta"):
        return build(*arguments, **settings)


def parallel(model, layout):
    layers = model.model.layers
    if layout == "ddp":
        layers[0] = checkpoint_wrapper(layers[0])
        return torch.compile(nn.parallel.DistributedDataParallel(model))
    if layout == "fsdp1":
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    mesh = init_device_mesh("cpu", (2,))
    for layer in layers:
        if layout == "fsdp2":
            fully_shard(layer, mesh=mesh)
            continue
        parallelize_module(layer.self_attn, mesh, {"q_proj": ColwiseParallel(), "o_proj": RowwiseParallel()})
        for module in layer.modules():
            if hasattr(module, "gate_up_proj"):
                module.gate_up_proj = nn.Parameter(distribute_tensor(module.gate_up_proj, mesh, [Shard(1)]))
                module.down_proj = nn.Parameter(distribute_tensor(module.down_proj, mesh, [Shard(2)]))
    return fully_shard(model, mesh=mesh) if layout == "fsdp2" else model


@pytest.mark.parametrize(
    ("layout", "meta"), [("ddp", 0), ("fsdp1", 0), ("fsdp2", 0), ("fsdp2", 1), ("tp", 0), ("tp", 1)]
)
def test_a_parallel_model_loads_and_exports_the_published_layout(ranks, tmp_path, layout, meta):
    if meta and transformers.__version__ < "5":
        pytest.skip("transformers 4 does not initialise the rotary frequencies")
    saved = tiny_mixtral(tie_word_embeddings=True)
    saved.save_pretrained(tmp_path / "theirs")
    expected, output = saved.state_dict(), logits(saved)

    def body(rank):
        with torch.device("meta" if meta else "cpu"):
            model = tiny_mixtral(1, tie_word_embeddings=True)
        model = parallel(model, layout)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "These", module="shardkeep")
            sk.load(tmp_path / "theirs", model)
        if layout in ("fsdp2", "tp"):
            assert_same(dict(model.state_dict()), dict(expected))
            assert_same(model.model.rotary_emb.inv_freq, saved.model.rotary_emb.inv_freq)
        if layout in ("fsdp1", "fsdp2"):
            torch.testing.assert_close(logits(model), output)
        sk.save(f"hf+file://{tmp_path}/ours", model)

    ranks.run(2, body)
    # The state dict of FSDP1 has a separate copy of each tied weight.
    twice = {"lm_head.weight": expected["lm_head.weight"]} if layout == "fsdp1" else {}
    assert_same(read_folder(tmp_path / "ours"), read_folder(tmp_path / "theirs") | twice)
    torch.testing.assert_close(logits(pretrained(tmp_path / "ours")), output)


def test_pipeline_stages_load_and_export_one_folder(ranks, tmp_path):
    tiny_mixtral(tie_word_embeddings=True).save_pretrained(tmp_path / "theirs")

    def body(rank):
        model = tiny_mixtral(1, tie_word_embeddings=True)
        model.model.layers[1 - rank] = nn.Identity()
        if rank:
            model.model.embed_tokens = None
        else:
            model.lm_head = model.model.norm = None
        sk.load(tmp_path / "theirs", model)
        sk.save(f"hf+file://{tmp_path}/ours", model)

    ranks.run(2, body)
    expected = read_folder(tmp_path / "theirs")
    assert_same(
        read_folder(tmp_path / "ours"), expected | {"lm_head.weight": expected["model.embed_tokens.weight"]}
    )


def test_a_model_inside_a_state_or_another_module_is_converted_too(tmp_path):
    (saved := tiny_mixtral()).save_pretrained(tmp_path)
    for wrap in (dict, nn.ModuleDict):
        sk.load(tmp_path, wrap({"policy": (model := tiny_mixtral(1))}), rename={"": "policy."})
        assert_same(model.state_dict(), saved.state_dict())


def test_a_folder_with_the_keys_of_the_state_dict_loads_and_can_be_written(tmp_path):
    sk.save(f"hf+file://{tmp_path}", saved := tiny_mixtral(), options={"library_layout": False})
    assert_same(read_folder(tmp_path), dict(saved.state_dict()))
    sk.load(tmp_path, model := tiny_mixtral(1))
    assert_same(model.state_dict(), saved.state_dict())


def test_a_conversion_with_a_model_changes_the_layout_in_both_directions(tmp_path):
    (saved := tiny_mixtral()).save_pretrained(theirs := tmp_path / "theirs")
    sk.save(tmp_path / "step", {"model": saved, "step": 3})
    for name, model in (("meta", on_meta(tiny_mixtral)), ("config", theirs)):
        sk.convert(tmp_path / "step", f"hf+file://{tmp_path}/{name}", subtree="model", model=model)
        assert_same(read_folder(tmp_path / name), read_folder(theirs))
        torch.testing.assert_close(logits(pretrained(tmp_path / name)), logits(saved))
    sk.convert(theirs, tmp_path / "native", model=theirs)
    assert_same(sk.read(tmp_path / "native"), dict(saved.state_dict()))
    with pytest.raises(sk.CheckpointError, match=r"config\.json does not exist"):
        sk.convert(theirs, tmp_path / "other", model=tmp_path / "step")


@needs_version_5
@pytest.mark.parametrize(("absent", "message"), [(4, r"lacks \S+experts\.4\.w\d\.weight"), (10, "has shape")])
def test_a_folder_that_lacks_an_expert_is_refused(tmp_path, absent, message):
    tiny_mixtral().save_pretrained(tmp_path)
    kept = {key: t for key, t in read_folder(tmp_path).items() if f"experts.{absent}." not in key}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(sk.StateMismatchError, match=message):
        sk.load(tmp_path, tiny_mixtral(1))


@needs_version_5
def test_a_conversion_that_computes_is_refused_by_name(tmp_path, monkeypatch):
    from transformers.core_model_loading import Concatenate

    tiny_mixtral().save_pretrained(tmp_path)
    convert = Concatenate.convert
    monkeypatch.setattr(
        Concatenate, "convert", lambda *a, **k: {n: t * 2 for n, t in convert(*a, **k).items()}
    )
    with pytest.raises(sk.StateMismatchError, match=r"MixtralForCausalLM cannot be applied.*computes mul"):
        sk.load(tmp_path, tiny_mixtral(1))


def test_the_base_model_prefix_and_the_ignore_lists_apply(tmp_path):
    (saved := tiny_llama()).save_pretrained(tmp_path)
    old = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    save_file(read_folder(tmp_path) | old, tmp_path / "model.safetensors")
    report = sk.load(tmp_path, base := transformers.LlamaModel(saved.config))
    assert_same(base.state_dict(), saved.model.state_dict())
    assert report.unexpected == tuple(old)


def test_a_meta_model_keeps_its_parameters_and_initialises_what_is_missing(tmp_path):
    (saved := tiny_llama(tied=False)).save_pretrained(tmp_path)
    model = on_meta(transformers.LlamaForSequenceClassification, saved.config)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(sk.StateMismatchError, match=r"missing from the checkpoint: score\.weight"):
        sk.load(tmp_path, model)
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    keywords = {"allow_missing": ["score"], "allow_unexpected": ["lm_head"]}
    if transformers.__version__ < "5":
        with pytest.warns(UserWarning, match=r"(?s)stay on the meta device.*inv_freq"):
            sk.load(tmp_path, model, **keywords)
    else:
        sk.load(tmp_path, model, **keywords)
    assert_same(model.model.state_dict(), saved.model.state_dict())
    assert 0.005 < model.score.weight.std() < 0.05
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))


@needs_version_5
def test_the_new_rows_of_a_meta_model_are_initialised(tmp_path):
    (saved := tiny_mixtral(tie_word_embeddings=True)).save_pretrained(tmp_path)
    model = on_meta(tiny_mixtral, vocab_size=64, tie_word_embeddings=True)
    sk.load(tmp_path, model, transforms=[Resize("model.embed_tokens.weight", 51, 64)])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight[:51], saved.lm_head.weight)
    assert 0.005 < model.lm_head.weight[51:].std() < 0.05


@needs_version_5
def test_after_to_empty_tied_weights_are_filled_and_uninitialised_buffers_are_named(tmp_path):
    (saved := tiny_mixtral(tie_word_embeddings=True)).save_pretrained(tmp_path)
    model = on_meta(tiny_mixtral, tie_word_embeddings=True).to_empty(device="cpu")
    model.model.rotary_emb.inv_freq.zero_()
    with pytest.warns(UserWarning, match=r"(?s)to_empty.*model\.rotary_emb\.inv_freq"):
        report = sk.load(tmp_path, model)
    assert_same(model.state_dict(), saved.state_dict())
    assert report.tied == ("lm_head.weight",)


@needs_version_5
def test_an_fp8_export_quantizes_each_expert_and_loads_again(tmp_path):
    options = {"block_size": 8, "unquantized": ["*.layers.0.mlp.experts"]}
    sk.save(f"hfq+file://{tmp_path}", saved := tiny_mixtral(), options=options)
    stored = load_file(tmp_path / "model.safetensors")
    name = "model.layers.{}.block_sparse_moe.experts.10.w1.weight"
    assert [stored[name.format(n)].dtype for n in (0, 1)] == [torch.float32, torch.float8_e4m3fn]
    sk.load(tmp_path, model := tiny_mixtral(1))
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), atol=0.005, rtol=0.07)


@pytest.mark.parametrize(
    ("subtree", "settings", "message"),
    [
        (None, {}, r"missing from the checkpoint: model\.embed_tokens"),
        ("policy", {"num_hidden_layers": 3}, r"missing from the checkpoint: model\.layers\.2"),
        ("policy", {"vocab_size": 64}, r"has shape \(64, 16\), but was saved with \(51, 16\)"),
    ],
)
def test_a_conversion_refuses_a_model_that_the_checkpoint_does_not_fit(tmp_path, subtree, settings, message):
    sk.save(tmp_path / "step", {"policy": tiny_mixtral()})
    with pytest.raises(sk.StateMismatchError, match=message):
        sk.convert(
            tmp_path / "step", f"hf+file://{tmp_path}/out", subtree=subtree, model=tiny_mixtral(**settings)
        )
    assert not (tmp_path / "out").exists()


def test_exports_that_from_pretrained_would_not_open_come_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="LlamaForCausalLM under the prefix 'policy.'"):
        sk.save(f"hf+file://{tmp_path}/wrapped", nn.ModuleDict({"policy": tiny_llama()}))
    with pytest.warns(UserWarning, match="Resize does not change config.json"):
        sk.save(
            f"hf+file://{tmp_path}/cropped", tiny_llama(), transforms=[Resize("*embed_tokens.weight", 48, 51)]
        )
