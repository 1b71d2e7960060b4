"""Loading folders that others wrote, as people really have them."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardkeep as sk
from shardkeep_backends.formats.hf.reader import HfReader
from support.hf_folders import INDEX, blank, logits, tensors, tiny_llama, write_folder
from support.models import assert_same
from support.versions import needs_torch

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "a" * 64 + "\nsize 269060552\n"
STATE = tensors()


def assert_loads(uri, expected=STATE, **keywords):
    state = blank(expected)
    assert sk.load(uri, state, **keywords).format == "hf"
    assert_same(state, expected)


@pytest.mark.parametrize(
    ("files", "index"),
    [
        (["model.safetensors"], None),
        (["model.safetensors"], INDEX),
        (3, INDEX),
        (3, None),
        (["part one #1.safetensors", "ünï[2].safetensors"], INDEX),
        (["a.safetensors", "b.safetensors"], None),
        (["weights/a.safetensors", "./b.safetensors"], INDEX),
        ([f"model-0000{n}-of-00002.safetensors" for n in range(3)], None),
        ([f"model.safetensors-0000{n}-of-000002.safetensors" for n in (1, 2)], None),
        (["a.safetensors", "b.safetensors"], "diffusion_pytorch_model.safetensors.index.json"),
    ],
)
def test_any_naming_loads(tmp_path, files, index):
    assert_loads(write_folder(tmp_path, STATE, files, index))
    sk.verify(tmp_path)


@pytest.mark.parametrize("name", ["weights.safetensors", "9f86d081884c7d65"])
def test_a_single_file_loads(tmp_path, name):
    save_file(STATE, tmp_path / name)
    assert_loads(tmp_path / name)


def test_a_bucket_loads_as_a_folder_and_by_file(tmp_path, remote):
    uri = remote.uri()
    for path in write_folder(tmp_path, STATE).iterdir():
        with remote.filesystem().open(f"{uri}/{path.name}", "wb") as file:
            file.write(path.read_bytes())
    assert_loads(uri, options=remote.options)
    assert_loads(f"{uri}/{FIRST}", dict(list(STATE.items())[::2]), options=remote.options)


def test_the_caches_symlinks_load(tmp_path):
    blobs, snapshot = write_folder(tmp_path / "blobs", STATE), tmp_path / "snapshots" / "0123"
    snapshot.mkdir(parents=True)
    for number, path in enumerate(list(blobs.iterdir())):
        path.rename(blobs / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    assert_loads(snapshot)
    (snapshot / SECOND).resolve().unlink()
    with pytest.raises(sk.CorruptCheckpointError, match=f"{SECOND} is absent"):
        sk.read(snapshot)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_from_windows_loads(tmp_path, encoding):
    write_folder(tmp_path, STATE, ["é.safetensors", "b.safetensors"])
    (tmp_path / "config.json").write_text('{\n"model_type": "mamba", "time_step_limit": [0, Infinity]}')
    for path in tmp_path.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=1, ensure_ascii=False)
        path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert_loads(tmp_path)
    assert sk.inspect(tmp_path).details["model_type"] == "mamba"


@pytest.mark.parametrize(("files", "index"), [(2, INDEX), (2, None), (["model.safetensors"], None)])
def test_stray_files_are_ignored(tmp_path, files, index):
    write_folder(tmp_path, STATE, files, index)
    write_folder(tmp_path / "checkpoint-500", tensors(1))
    for name in ("consolidated.safetensors", "adapter_model.safetensors"):
        save_file(tensors(1), tmp_path / name)
    for name in ("._model.safetensors", ".DS_Store", "pytorch_model.bin", f"{FIRST}.incomplete"):
        (tmp_path / name).write_bytes(b"\0\5\x16\7")
    assert_loads(tmp_path)


def test_a_single_file_beats_the_index_as_in_transformers_but_not_silently(tmp_path, caplog):
    write_folder(tmp_path, tensors(1))
    save_file(STATE, tmp_path / "model.safetensors")
    assert_loads(tmp_path)
    assert "left over" in caplog.text


def test_the_index_decides_between_copies_and_hides_no_tensor(tmp_path):
    write_folder(tmp_path, STATE)
    extra = {"unlisted": torch.ones(2)}
    save_file(tensors(1) | dict(list(STATE.items())[1::2]) | extra, tmp_path / SECOND)
    assert_loads(tmp_path, STATE | extra)


def edit_index(folder, **changes):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"] |= changes
    (folder / INDEX).write_text(json.dumps(index))


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


DAMAGE = {
    f"{FIRST} is a Git LFS pointer.*git lfs pull": lambda f: (f / FIRST).write_text(LFS),
    f"{INDEX} is a Git LFS pointer": lambda f: (f / INDEX).write_text(LFS),
    f"{FIRST} is a web page": lambda f: (f / FIRST).write_text("<!DOCTYPE html><html>"),
    f"puts ghost in {FIRST}, which does not hold it": lambda f: edit_index(f, ghost=FIRST),
    f"{SECOND} is absent, though {INDEX} names it": lambda f: (f / SECOND).unlink(),
    "not a file within the folder": lambda f: edit_index(f, ghost="../other/model.safetensors"),
    "it names 3": lambda f: edit_index(f, ghost=3),
    "not JSON": lambda f: edit(f / INDEX, lambda data: data[:40]),
    "it is empty": lambda f: (f / INDEX).write_text(""),
    'no "weight_map"': lambda f: (f / INDEX).write_text("{}"),
    "config.json is damaged": lambda f: (f / "config.json").write_text("[]"),
    "only 0 bytes": lambda f: (f / FIRST).write_text(""),
    "truncated, with": lambda f: edit(f / FIRST, lambda data: data[:-1]),
    "truncated, at byte 30 of its header": lambda f: edit(f / FIRST, lambda data: data[:30]),
    "too long": lambda f: edit(f / FIRST, lambda data: data + b"\n"),
    "does not start as a safetensors file": lambda f: (f / FIRST).write_bytes(b"PK\3\4" * 99),
    "header is not valid": lambda f: edit(f / FIRST, lambda data: data.replace(b"shape", b"shope")),
    "offsets of layers.0": lambda f: edit(f / FIRST, lambda data: data.replace(b"[8,6]", b"[8,7]")),
    "lacks file 2 of those 2": lambda f: [(f / name).unlink() for name in (INDEX, SECOND)],
    "more than one save": lambda f: [write_folder(f, tensors(1), 3), (f / INDEX).unlink()],
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_before_anything_changes(tmp_path, message):
    DAMAGE[message](write_folder(tmp_path, STATE))
    state = blank(STATE)
    with pytest.raises(sk.CorruptCheckpointError, match=message):
        sk.load(tmp_path, state)
    assert_same(state, blank(STATE))


def test_verify_names_every_damaged_file_and_a_lone_pointer(tmp_path):
    write_folder(tmp_path, STATE)
    (tmp_path / FIRST).write_text(LFS)
    (tmp_path / SECOND).unlink()
    with pytest.raises(sk.CorruptCheckpointError, match=f"(?s){FIRST}.*LFS.*{SECOND}"):
        sk.verify(tmp_path)
    with pytest.raises(sk.CorruptCheckpointError, match="LFS"):
        sk.read(tmp_path / FIRST)


def test_two_versions_of_a_model_with_no_index_are_refused(tmp_path):
    save_file(STATE, tmp_path / "last.safetensors")
    save_file(tensors(1), tmp_path / "ema.safetensors")
    with pytest.raises(sk.CorruptCheckpointError, match=r"more than once, in ema\.safetensors, last"):
        sk.read(tmp_path)


def test_a_folder_with_no_weights_is_not_found(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(sk.CheckpointNotFoundError, match=r"holds only config\.json"):
        sk.read(f"hf+file://{tmp_path}")


@pytest.mark.parametrize("operation", ["load", "read", "convert"])
def test_an_overwrite_during_the_read_is_noticed(tmp_path, monkeypatch, operation):
    folder, locate = write_folder(tmp_path / "in", STATE), HfReader.locate

    def locate_then_replace(self, wanted):
        found = locate(self, wanted)
        shutil.move(write_folder(tmp_path / "new", tensors(1)) / SECOND, folder / SECOND)
        return found

    monkeypatch.setattr(HfReader, "locate", locate_then_replace)
    arguments = {"load": [blank(STATE)], "read": [], "convert": [tmp_path / "out"]}[operation]
    with pytest.raises(sk.CorruptCheckpointError, match="replaced or removed during the read"):
        getattr(sk, operation)(folder, *arguments)
    with pytest.raises(sk.CheckpointNotFoundError):
        sk.inspect(tmp_path / "out")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model, folder = tiny_llama(), tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder, max_shard_size="8KB")
    return model, folder


@pytest.mark.parametrize("tied", [True, False])
def test_an_omitted_head_is_filled_from_the_embedding(llama, tied):
    model = tiny_llama(seed=1, tied=tied)
    assert sk.load(llama[1], model).tied == ("lm_head.weight",)
    assert torch.equal(logits(model), logits(llama[0]))


def test_read_and_inspect_show_what_the_files_hold(llama):
    stored = llama[0].state_dict()
    head = stored.pop("lm_head.weight")
    assert_same(sk.read(llama[1]), dict(stored))
    assert sk.inspect(llama[1]).tensors.keys() == stored.keys()
    assert_same(sk.read(llama[1], "lm_head.weight"), {"lm_head.weight": head})


def test_the_last_pipeline_stage_gets_its_tied_head(ranks, llama):
    expected, folder = dict(llama[0].state_dict()), llama[1]

    def body(rank):
        mine = {name: t for name, t in expected.items() if ("lm_head" in name or ".1." in name) == bool(rank)}
        state = blank(mine)
        report = sk.load(folder, state)
        assert_same(state, mine)
        return report.tied

    assert ranks.run(2, body) == [(), ("lm_head.weight",)]


def test_a_tie_needs_no_config_when_the_tensors_share_memory(tmp_path):
    save_file({"out": torch.ones(3)}, tmp_path / "model.safetensors")
    shared = torch.zeros(3)
    assert sk.load(tmp_path, {"in": shared, "out": shared}).tied == ("in",)
    assert shared.tolist() == [1, 1, 1]


@pytest.mark.parametrize("setting", [{"tie_word_embeddings": False}, {}])
def test_a_head_that_is_not_tied_is_missing(tmp_path, llama, setting):
    folder = shutil.copytree(llama[1], tmp_path / "copy")
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **setting}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(sk.StateMismatchError, match=r"missing from the checkpoint: lm_head\.weight"):
        sk.load(folder, tiny_llama(tied=False))


def test_rename_a_new_head_and_a_cast_show_in_the_report(llama):
    model = nn.ModuleDict({"backbone": tiny_llama(1).model.bfloat16(), "score": nn.Linear(16, 2, bias=False)})
    score = model.score.weight.clone()
    report = sk.load(llama[1], model, rename={"model": "backbone"}, allow_missing=["score.*"])
    expected = {name: tensor.bfloat16() for name, tensor in llama[0].model.state_dict().items()}
    assert_same(model.backbone.state_dict(), expected)
    assert torch.equal(model.score.weight, score)
    assert (report.missing, report.unexpected) == (("score.weight",), ())
    assert set(report.cast) == {f"backbone.{name}" for name in expected}


def test_each_rank_reads_only_its_rows(ranks, tmp_path):
    state = tensors(shape=(256, 256))
    write_folder(tmp_path, state)

    def body(rank):
        mesh = init_device_mesh("cpu", (4,))
        mine = {name: distribute_tensor(t, mesh, [Shard(0)]) for name, t in blank(state).items()}
        report = sk.load(tmp_path, mine)
        assert_same(mine, state)
        return report.bytes

    quarter = sum(tensor.nbytes for tensor in state.values()) // 4
    assert all(quarter <= count < quarter + 2000 for count in ranks.run(4, body))


def test_one_rank_reads_for_all(ranks, llama):
    expected, folder = dict(llama[0].state_dict()), llama[1]

    def body(rank):
        state = blank(expected)
        sk.load(folder if rank else "/nowhere", state, reader=1)
        assert_same(state, expected)

    ranks.run(2, body)


@needs_torch("2.9", "DCP cannot write these shards")
def test_dcps_unconsolidated_shards_load(ranks, tmp_path):
    state = tensors(count=3, shape=(7, 6)) | {"few": torch.randn(1, 4), "scalar": torch.tensor(3.0)}
    placements = [[Shard(0), Shard(1)], [Shard(1), Replicate()], [Replicate()] * 2, [Shard(0), Replicate()]]

    def body(rank):
        import torch.distributed.checkpoint as dcp

        mesh = init_device_mesh("cpu", (2, 2))
        sharded = {n: distribute_tensor(state[n], mesh, p) for n, p in zip(state, placements, strict=False)}
        mapping = {name: 1 + number % 2 for number, name in enumerate(state)}
        writer = dcp.HuggingFaceStorageWriter(str(tmp_path), mapping, save_distributed=True)
        dcp.save(state | sharded, storage_writer=writer)

    ranks.run(4, body)
    assert_loads(tmp_path, state)
    shutil.copy(next(tmp_path.glob("shard-00002*")), stale := tmp_path / f"shard-00009-{FIRST}")
    with pytest.raises(sk.CorruptCheckpointError, match="more than once"):
        sk.read(tmp_path)
    for path in [stale, *tmp_path.glob("shard-00002*")]:
        path.unlink()
    with pytest.raises(sk.CorruptCheckpointError, match="A file is missing"):
        sk.read(tmp_path)


def test_inspect_needs_neither_torch_nor_the_hub_library(tmp_path):
    code = f"""import sys, shardkeep
assert len(shardkeep.inspect({str(write_folder(tmp_path, STATE))!r}).tensors) == 4
assert not {{"torch", "huggingface_hub"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)
