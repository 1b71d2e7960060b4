"""Exports, checked by the safetensors library and by transformers."""

import copy
import json
import logging
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import shardkeep as sk
from benchmarks.harness import MIB, peak_memory
from shardkeep_backends.safetensors_header import CODES
from shardkeep_backends.stores.filesystem import FileStore
from support.hf_folders import INDEX, blank, logits, names_in, pretrained, read_folder, tensors, tiny_llama
from support.models import LAYOUTS, Net, assert_same, parallelize
from support.versions import needs_torch


def hf(folder):
    return f"hf+file://{folder}"


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def test_every_layout_exports_the_same_bytes(ranks, tmp_path):
    def body(rank):
        for layout in LAYOUTS:
            sk.save(hf(tmp_path / layout), parallelize(Net(), layout), options={"max_shard_size": 1200})

    ranks.run(4, body)
    for layout in LAYOUTS:
        assert_same(read_folder(tmp_path / layout), dict(Net().state_dict()), layout)
        for name in names_in(tmp_path / "plain"):
            assert (tmp_path / layout / name).read_bytes() == (tmp_path / "plain" / name).read_bytes(), layout


PLACEMENTS = {
    "rows": [Shard(0), Shard(0)],
    "columns": [Shard(1), Shard(1)],
    "grid": [Shard(0), Shard(1)],
    "strided": [_StridedShard(0, split_factor=2), Shard(0)],
    "interleaved": [_StridedShard(1, split_factor=3), Replicate()],
    "copies": [Replicate(), Replicate()],
}


def mixed_state(rank=None):
    """Whole, or as a rank of a 2 x 2 mesh has it, with a pipeline stage's tensor of its own."""
    rows = 12 if torch.__version__ < "2.8" else 13  # Older releases refuse uneven strided shards.
    state = dict(zip(PLACEMENTS, tensors(count=6, shape=(rows, 12)).values(), strict=True))
    if rank is not None:
        mesh = init_device_mesh("cpu", (2, 2))
        state = {
            name: distribute_tensor(state[name], mesh, PLACEMENTS[name], src_data_rank=None) for name in state
        }
    stages = {f"stage.{n}": torch.full((3,), n) for n in range(4) if rank in (None, n)}
    return state | stages | {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 4)}


def shards(state):
    """This rank's part of each tensor. Some releases of torch cannot gather every placement above."""
    return {key: getattr(tensor, "_local_tensor", tensor) for key, tensor in state.items()}


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 700}, {"max_shard_size": "2KB"}])
def test_any_shards_scalars_and_stages_are_consolidated(ranks, tmp_path, options):
    ranks.run(4, lambda rank: sk.save(hf(tmp_path), mixed_state(rank), options=options))
    assert_same(read_folder(tmp_path), mixed_state())


def test_per_rank_shards_load_directly_and_consolidate_later(ranks, tmp_path):
    folder = tmp_path / "export"

    def body(rank):
        written = sk.save(hf(folder), mixed_state(rank), options={"consolidate": False}).bytes
        state = blank(mixed_state(rank))
        sk.load(folder, state)
        assert_same(shards(state), shards(mixed_state(rank)))
        return written

    assert all(ranks.run(4, body))
    assert all(name.startswith("sharded/") for name in names_in(folder))
    stored = [tensor for path in folder.rglob("*.safetensors") for tensor in load_file(path).values()]
    assert sum(t.nbytes for t in stored) == sum(t.nbytes for t in mixed_state().values())

    sk.convert(folder, hf(tmp_path / "elsewhere"))
    assert_same(read_folder(tmp_path / "elsewhere"), mixed_state())
    sk.convert(folder / "sharded", hf(folder), overwrite=True)
    assert_same(read_folder(folder), mixed_state())
    assert names_in(folder) == ["model.safetensors"]


@needs_torch("2.9", "DCP cannot read these shards")
def test_dcp_reads_our_per_rank_shards(ranks, tmp_path):
    import torch.distributed.checkpoint as dcp

    ranks.run(4, lambda rank: sk.save(hf(tmp_path), mixed_state(rank), options={"consolidate": False}))
    expected = {name: mixed_state()[name] for name in PLACEMENTS}
    state = blank(expected)
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path / "sharded")), no_dist=True)
    assert_same(state, expected)


def test_per_rank_shards_with_a_part_missing_are_refused(ranks, tmp_path):
    ranks.run(
        2, lambda rank: sk.save(hf(tmp_path), {f"s{rank}": torch.ones(2)}, options={"consolidate": False})
    )
    next(tmp_path.rglob("shard-00002*")).unlink()
    with pytest.raises(sk.CorruptCheckpointError, match=r"shard-00002.* is absent"):
        sk.read(tmp_path)
    (tmp_path / "sharded" / "shardkeep-shards.json").unlink()
    with pytest.raises(sk.CheckpointNotFoundError, match="incomplete"):
        sk.read(tmp_path)


def test_per_rank_shards_keep_the_config_and_the_ties(tmp_path):
    model = tiny_llama()
    for _ in range(2):
        sk.save(hf(tmp_path), model, overwrite=True, options={"consolidate": False})
    sk.convert(tmp_path / "sharded", hf(tmp_path / "whole"))
    assert "lm_head.weight" not in read_folder(tmp_path / "whole")
    assert torch.equal(logits(pretrained(tmp_path / "whole")), logits(model))


def test_files_are_balanced_over_the_ranks_by_bytes(ranks, tmp_path):
    state = {f"w{n}": torch.ones(size << 10) for n, size in enumerate([1, 1, 1, 1, 2, 6, 3, 3])}
    options = {"weight_map": {name: number + 1 for number, name in enumerate(state)}}
    written = ranks.run(3, lambda rank: sk.save(hf(tmp_path), state, options=options).bytes)
    assert [count // 4096 for count in written] == [6, 6, 6]
    assert_same(read_folder(tmp_path), state)


def test_every_dtype_and_form_is_exact_and_aligned(tmp_path):
    noise = torch.randint(0, 256, (3, 40), dtype=torch.uint8)
    dtypes = [
        getattr(torch, name)
        for name in [*CODES, "float4_e2m1fn_x2"]
        if name != "bool" and hasattr(torch, name)
    ]
    state = {"flags": noise[0, :3] > 99} | {
        str(d): noise[:, : 5 * d.itemsize].clone().view(d) for d in dtypes
    }
    state |= {"transposed": torch.randn(3, 5).T, "one": torch.randn(4, 4)[1:2, 2], 'ü"\n': torch.ones(1)}
    sk.save(hf(tmp_path), state)
    assert_same(read_folder(tmp_path), state)
    assert_same(sk.read(tmp_path), state)
    data = (tmp_path / "model.safetensors").read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    assert header["__metadata__"] == {"format": "pt"}
    assert all((length + header[n]["data_offsets"][0]) % t.itemsize == 0 for n, t in state.items())


def test_an_export_leaves_the_storage_resizable(tmp_path):
    weight = nn.Parameter(torch.ones(1 << 17))
    sk.save(hf(tmp_path), {"weight": weight})
    assert weight.untyped_storage().resizable()


def test_shards_have_standard_names_and_keep_to_the_size(tmp_path):
    state = {name: torch.ones(size) for name, size in {"a": 100, "b": 150, "big": 900, "c": 1}.items()}
    sk.save(hf(tmp_path), state, options={"max_shard_size": "1KB"})
    files = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    assert names_in(tmp_path) == [*files, INDEX]
    assert [sorted(load_file(tmp_path / file)) for file in files] == [["a", "b"], ["big"], ["c"]]


def test_a_weight_map_places_each_tensor(tmp_path):
    weight_map = {name: f"{'even' if n % 2 else 'odd'}.safetensors" for n, name in enumerate(tensors())}
    sk.save(hf(tmp_path), tensors(), options={"weight_map": weight_map | {"gone": "gone.safetensors"}})
    assert_same(read_folder(tmp_path), tensors())
    assert json.loads((tmp_path / INDEX).read_text())["weight_map"] == weight_map


def test_a_uri_that_names_a_file_gives_one_file(tmp_path):
    path = tmp_path / "lora.safetensors"
    sk.save(hf(path), tensors())
    with pytest.raises(sk.CheckpointExistsError):
        sk.save(hf(path), tensors(1))
    sk.save(hf(path), tensors(2), overwrite=True)
    assert names_in(tmp_path) == [path.name]
    assert_same(load_file(path), tensors(2))


A, B = torch.ones(2), torch.zeros(2)


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({"a": A, "step": 3}, {}, "(?s)only tensors.*step"),
        ({}, {}, "no tensors|only tensors"),
        ({"a": A.to(torch.complex128)}, {}, "a has the dtype complex128"),
        ({"a.b": A, "a": {"b": B}}, {}, r"both be named a\.b"),
        ({"__metadata__": A}, {}, "reserved"),
        ({"a": A, "b": B}, {"weight_map": {"a": 1}}, "(?s)no file for these.*b"),
        ({"a": A}, {"weight_map": {"a": "../a.safetensors"}}, "'weight_map' must be"),
        ({"a": A}, {"weight_map": {"a": "config.json"}}, "'weight_map' must be"),
        ({"a": A, "b": B}, {"weight_map": {"a": "model.safetensors", "b": 1}}, "that file and no other"),
        ({"a": A}, {"weight_map": {"a": 1}, "max_shard_size": 5}, "not both"),
        ({"a": A}, {"weight_map": {"a": 1}, "consolidate": False}, "when you consolidate"),
        ({"a": A}, {"max_shard_size": "big"}, "'max_shard_size' must be"),
        ({"a": A}, {"side_files": "/no/such/folder"}, "no file to copy"),
        ({"a": A}, {"side_files": True}, "'side_files' must be"),
    ],
)
def test_what_cannot_be_exported_is_refused_before_the_old_export_is_touched(
    tmp_path, state, options, message
):
    sk.save(hf(tmp_path), tensors())
    with pytest.raises(sk.CheckpointError, match=message):
        sk.save(hf(tmp_path), state, overwrite=True, options=options)
    assert_same(read_folder(tmp_path), tensors())


@pytest.mark.parametrize(
    "wrap", [lambda model: model, partial(torch.compile, backend="eager"), checkpoint_wrapper]
)
def test_transformers_loads_the_export_with_tied_weights_once(tmp_path, wrap):
    model = tiny_llama()
    model.generation_config.max_new_tokens = 7
    before = copy.deepcopy(model.config)
    sk.save(hf(tmp_path), wrap(model), options={"max_shard_size": "8KB"})
    assert read_folder(tmp_path).keys() == model.state_dict().keys() - {"lm_head.weight"}
    loaded = pretrained(tmp_path)
    assert torch.equal(logits(loaded), logits(model))
    assert (loaded.generation_config.max_new_tokens, loaded.config.architectures) == (7, ["LlamaForCausalLM"])
    assert model.config == before


def test_the_config_is_found_below_ddp_and_fsdp1(ranks, tmp_path):
    def body(rank):
        model = nn.Sequential(nn.Linear(2, 2))
        model.config = {"width": 2}
        sk.save(
            hf(tmp_path / "ddp"), torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
        )
        sk.save(hf(tmp_path / "holder"), nn.Sequential(model))
        sk.save(hf(tmp_path / "fsdp1"), FullyShardedDataParallel(model, device_id=torch.device("cpu")))

    ranks.run(2, body)
    assert config_in(tmp_path / "ddp") == config_in(tmp_path / "fsdp1") == {"width": 2}
    assert names_in(tmp_path / "holder") == ["model.safetensors"]


def test_a_tie_that_transformers_does_not_know_is_written_twice(tmp_path):
    model = tiny_llama(tied=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    sk.save(hf(tmp_path / "live"), model)
    sk.save(tmp_path / "native", model)
    sk.convert(tmp_path / "native", hf(tmp_path / "converted"), dst_options={"side_files": tmp_path / "live"})
    for name in ("live", "converted"):
        assert torch.equal(logits(pretrained(tmp_path / name)), logits(model))


def test_any_tie_is_stored_once_and_comes_back(tmp_path):
    sk.save(hf(tmp_path), {"lm_head.weight": A, "embed": A, "other": A})
    assert list(read_folder(tmp_path)) == ["embed"]
    state = {name: torch.zeros(2) for name in ("lm_head.weight", "embed", "other")}
    assert sk.load(tmp_path, state).tied == ("lm_head.weight", "other")
    assert all(torch.equal(tensor, A) for tensor in state.values())


def test_dtype_converts_the_weights_and_the_config(tmp_path):
    model = tiny_llama()
    report = sk.save(hf(tmp_path), model, options={"dtype": torch.bfloat16})
    assert "model.norm.weight" in report.cast
    assert config_in(tmp_path)["dtype"] == "bfloat16"
    expected = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    assert_same(pretrained(tmp_path, dtype="auto").state_dict(), expected)


def test_a_background_export_holds_the_weights_of_its_start(tmp_path):
    model = tiny_llama()
    expected = logits(model)
    future = sk.async_save(hf(tmp_path), model)
    nn.init.zeros_(model.model.norm.weight)
    future.result()
    assert torch.equal(logits(pretrained(tmp_path)), expected)


def test_other_kinds_of_config(tmp_path, caplog):
    @dataclass
    class Settings:
        width: int = 3

    model = nn.Linear(3, 3)
    for name, model.config in {"class": Settings(), "dict": {"width": 3}, "odd": {"act": nn.ReLU}}.items():
        with caplog.at_level(logging.WARNING):
            sk.save(hf(tmp_path / name), model)
    assert config_in(tmp_path / "class") == config_in(tmp_path / "dict") == {"width": 3}
    assert names_in(tmp_path / "odd") == ["model.safetensors"]
    assert "left out of the export" in caplog.text


def test_side_files_are_copied_but_never_weights(tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    (base / "additional_chat_templates").mkdir(parents=True)
    copied = ["additional_chat_templates/tools.jinja", "modeling.py", "tokenizer.json", "tokenizer.model"]
    for name in [*copied, INDEX, "model.safetensors", "pytorch_model.bin", ".gitattributes", "../notes.md"]:
        (base / name).write_text(name)
    config = {"model_type": "x", "torch_dtype": "bfloat16", "quantization_config": {"quant_method": "fp8"}}
    (base / "config.json").write_text(json.dumps(config))
    sk.save(hf(out), tensors(), options={"side_files": [base, tmp_path / "notes.md"]})
    assert names_in(out) == sorted([*copied, "config.json", "model.safetensors", "notes.md"])
    assert all((out / name).read_text() == name for name in copied)
    assert config_in(out) == {"model_type": "x", "torch_dtype": "float32"}

    sk.save(hf(out), tiny_llama(), overwrite=True, options={"side_files": base})
    assert config_in(out)["model_type"] == "llama"
    (base / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(sk.CorruptCheckpointError, match=r"tokenizer\.model is a Git LFS pointer"):
        sk.save(hf(out), tensors(), overwrite=True, options={"side_files": base})
    assert "model.norm.weight" in read_folder(out)


def test_exports_to_buckets(ranks, remote, tmp_path):
    uri = remote.uri()

    def body(rank):
        for options in ({"consolidate": False}, {"max_shard_size": 2000}):
            sk.save(f"hf+{uri}", mixed_state(rank), overwrite=True, options=remote.options | options)
            state = blank(mixed_state(rank))
            sk.load(uri, state, options=remote.options)
            assert_same(shards(state), shards(mixed_state(rank)))

    ranks.run(4, body)
    remote.filesystem().get(f"{uri}/", str(tmp_path), recursive=True)
    assert_same(read_folder(tmp_path), mixed_state())
    assert not (tmp_path / "sharded").exists()


def test_an_export_through_a_spool_file(tmp_path):
    sk.save(hf(tmp_path / "out"), tensors(), options={"spool": True, "spool_dir": tmp_path / "spool"})
    assert_same(read_folder(tmp_path / "out"), tensors())


@pytest.mark.parametrize("dim", [0, 1])
def test_a_tensor_larger_than_the_budget_goes_in_few_large_writes(ranks, tmp_path, dim):
    def big():
        return torch.arange(1 << 25, dtype=torch.int32).view(1 << 15, 1 << 10)

    def body(rank):
        mesh = init_device_mesh("cpu", (2,))
        sk.save(hf(tmp_path / "warm"), {"w": distribute_tensor(torch.ones(4, 4), mesh, [Shard(dim)])})
        state = {"w": distribute_tensor(big(), mesh, [Shard(dim)], src_data_rank=None)}
        sizes, put = [], FileStore.put

        def counting(self, key, data, **keywords):
            put(self, key, (sizes.append(len(buffer)) or buffer for buffer in data), **keywords)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(FileStore, "put", counting)
            peak = peak_memory(lambda: sk.save(hf(tmp_path), state, options={"memory_budget": "32MiB"}))
        loading = peak_memory(lambda: sk.load(tmp_path, state, options={"memory_budget": "32MiB"}))
        return max(peak, loading), len(sizes)

    for peak, writes in ranks.run(2, body):
        assert peak < 32 * MIB
        assert writes < 300
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert torch.equal(file.get_tensor("w"), big())
