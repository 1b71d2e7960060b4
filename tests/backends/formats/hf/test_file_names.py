"""Folders with variants, pickles, other libraries' file names, and more than weights in them."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import shardkeep as sk
from support.hf_folders import blank, names_in, tensors, tiny_llama, write_folder
from support.models import assert_same

DIFFUSERS = "diffusion_pytorch_model"


def write_pickles(folder, state, index=True):
    files = [f"pytorch_model-0000{number}-of-00002.bin" for number in (1, 2)]
    weight_map = {name: files[n % 2] for n, name in enumerate(state)}
    for file in files:
        torch.save({name: state[name] for name in state if weight_map[name] == file}, folder / file)
    if index:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("form", ["one file", "before torch 1.6", "index", "no index"])
def test_a_folder_of_pickles_loads(ranks, tmp_path, form):
    state = tensors() | {"strided": torch.randn(6, 8).T}
    torch.save({"lr": 1}, tmp_path / "training_args.bin")
    if "index" in form:
        write_pickles(tmp_path, state, form == "index")
    else:
        torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=form == "one file")

    def body(rank):
        loaded = blank(state)
        assert sk.load(tmp_path, loaded).format == "hf"
        assert_same(loaded, state)

    ranks.run(2, body)
    sk.convert(tmp_path, f"hf+file://{tmp_path}/out")
    assert names_in(tmp_path / "out") == ["model.safetensors"]
    assert_same(sk.read(tmp_path / "out"), state)


@pytest.mark.parametrize("index", [True, False])
def test_an_absent_pickle_is_named(tmp_path, index):
    write_pickles(tmp_path, tensors(), index)
    (tmp_path / "pytorch_model-00002-of-00002.bin").unlink()
    with pytest.raises(sk.CorruptCheckpointError, match="00002.bin is absent" if index else "lacks file 2"):
        sk.read(tmp_path)


def test_safetensors_come_before_pickles_and_a_pickle_does_not_block_a_save(tmp_path):
    torch.save(tensors(1), tmp_path / "pytorch_model.bin")
    sk.save(f"hf+file://{tmp_path}", tensors(2))
    assert_same(sk.read(tmp_path), tensors(2))


@pytest.mark.parametrize("size", ["5GB", "8KB"])
def test_a_variant_that_transformers_saved_is_read_only_on_request(tmp_path, size):
    main, other = tiny_llama(0), tiny_llama(1).half()
    other.save_pretrained(tmp_path, variant="fp16", max_shard_size=size)
    assert_same(sk.read(tmp_path)["model.norm.weight"], other.model.norm.weight)
    other.save_pretrained(tmp_path, variant="ema", max_shard_size=size)
    with pytest.raises(sk.CheckpointError, match="Choose one with the option variant: ema, fp16"):
        sk.read(tmp_path)
    main.save_pretrained(tmp_path / "main", max_shard_size=size)
    for file in (tmp_path / "main").iterdir():
        file.rename(tmp_path / file.name)
    for expected, options in ((main, {}), (other, {"variant": "fp16"})):
        sk.load(tmp_path, model := tiny_llama(2).to(expected.dtype), options=options)
        assert_same(model.state_dict(), expected.state_dict())
    with pytest.raises(sk.CheckpointNotFoundError, match=r"variant 'bf16'\. Its variants are: ema, fp16"):
        sk.read(tmp_path, options={"variant": "bf16"})


def test_the_older_names_of_a_diffusers_variant(tmp_path):
    files = [f"{DIFFUSERS}-0000{number}-of-00002.fp16.safetensors" for number in (1, 2)]
    write_folder(tmp_path, tensors(1), files, f"{DIFFUSERS}.safetensors.fp16.index.json")
    save_file(tensors(0), tmp_path / f"{DIFFUSERS}.safetensors")
    assert_same(sk.read(tmp_path), tensors(0))
    assert_same(sk.read(tmp_path, options={"variant": "fp16"}), tensors(1))


@pytest.mark.parametrize("stem", [DIFFUSERS, "adapter_model", "pytorch_lora_weights", "consolidated"])
def test_a_conversion_and_an_overwrite_keep_the_name_of_the_weights(tmp_path, stem):
    (source := tmp_path / "source").mkdir()
    save_file(tensors(0), source / (name := f"{stem}.safetensors"), {"alpha": "8"})
    sk.convert(source, f"hf+file://{tmp_path}/copy", dtype="bfloat16")
    assert safe_open(tmp_path / "copy" / name, "pt").metadata() == {"format": "pt", "alpha": "8"}
    with pytest.warns(UserWarning, match="no place for the metadata .* left out: alpha"):
        sk.convert(source, tmp_path / "native")
    sk.save(f"hf+file://{source}", tensors(1), overwrite=True)
    assert names_in(source) == names_in(tmp_path / "copy") == [name]
    assert_same(sk.read(source), tensors(1))


def test_an_adapter_is_never_split_into_files_that_peft_does_not_read(tmp_path):
    save_file(tensors(), tmp_path / "adapter_model.safetensors")
    with pytest.raises(sk.CheckpointError, match=r"adapter_model\.safetensors reads only one file"):
        sk.convert(tmp_path, f"hf+file://{tmp_path}/copy", dst_options={"max_shard_size": 200})


def test_an_overwrite_keeps_and_names_other_copies_of_the_weights(tmp_path, caplog):
    others = ["adapter_model.safetensors", "consolidated.safetensors", "model.fp16.safetensors"]
    for name in ("model.safetensors", *others):
        save_file(tensors(0), tmp_path / name)
    torch.save({}, tmp_path / "training_args.bin")
    sk.save(f"hf+file://{tmp_path}", tensors(1), overwrite=True)
    assert f"on top of them: {', '.join(others)}. Remove" in caplog.text
    assert names_in(tmp_path) == [*others, "model.safetensors", "training_args.bin"]


def test_a_conversion_names_what_it_leaves_behind(tmp_path, caplog):
    source = write_folder(tmp_path / "source", tensors())
    for name in (
        "head.pt",
        "pytorch_model.bin",
        "optimizer.pt",
        "voices/a.npy",
        "speech_tokenizer/vocab.txt",
    ):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("x")
    sk.convert(source, f"hf+file://{tmp_path}/copy")
    assert "leaves behind head.pt, voices/. " in caplog.text
    assert names_in(tmp_path / "copy") == ["model.safetensors", "speech_tokenizer/vocab.txt"]


def test_an_export_does_not_replace_the_config_of_another_models_pickles(tmp_path):
    torch.save((old := tiny_llama(tied=False)).state_dict(), tmp_path / "pytorch_model.bin")
    old.config.save_pretrained(tmp_path)
    with pytest.raises(sk.CheckpointExistsError, match="differs in tie_word_embeddings"):
        sk.save(f"hf+file://{tmp_path}", tiny_llama())
    assert names_in(tmp_path) == ["config.json", "pytorch_model.bin"]
    sk.save(f"hf+file://{tmp_path}", old)
