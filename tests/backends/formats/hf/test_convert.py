"""sk.convert, between formats and stores, alone and in a group."""

from collections import OrderedDict
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import shardkeep as sk
from benchmarks.harness import MIB, peak_memory
from support.hf_folders import (
    blank,
    logits,
    names_in,
    pretrained,
    read_folder,
    tensors,
    tiny_llama,
    write_folder,
)
from support.models import Net, adamw, assert_same, gathered, parallelize, train


def hf(folder):
    return f"hf+file://{folder}"


def training_state(rank, layout="fsdp2_tp", seed=0):
    model = parallelize(Net(seed), layout)
    mesh = init_device_mesh("cpu", (4,))
    own = {"at": rank + seed, "seen": torch.full((rank + 1,), float(seed)), "none": torch.empty(0)}
    return {
        "model": model,
        "optim": adamw(model),
        "step": 7 + seed,
        "data": sk.PerRank(own),
        "noise": torch.full((2,), float(rank + seed)),
        "shard": sk.PerRank(distribute_tensor(torch.arange(6.0) + seed, mesh, [Shard(0)])),
        "stages": {f"s{rank // 2}": torch.full((3,), float(rank // 2 + seed))},
    }


@pytest.fixture(scope="module")
def checkpoint(ranks, tmp_path_factory):
    uri = tmp_path_factory.mktemp("run") / "step-7"

    def body(rank):
        state = training_state(rank)
        train(state["model"], state["optim"], 2)
        sk.save(uri, state)
        return gathered(state["model"], state["optim"])

    return uri, ranks.run(4, body)[0]


@pytest.mark.parametrize("converters", [1, 3, 5])
def test_a_converted_training_checkpoint_resumes_on_every_rank(ranks, checkpoint, tmp_path, converters):
    source, expected = checkpoint
    ranks.run(converters, lambda rank: sk.convert(source, tmp_path, group=dist.group.WORLD))

    def resume(rank):
        state, saved = training_state(rank, "fsdp2", seed=9), training_state(rank, "plain")
        sk.load(tmp_path, state)
        assert_same(gathered(state["model"], state["optim"]), expected)
        for key in ("step", "noise", "stages", "data", "shard"):
            assert_same(*(getattr(side[key], "value", side[key]) for side in (state, saved)), key)

    ranks.run(4, resume)
    sk.verify(tmp_path)


def test_subtree_exports_the_model_alone_without_its_prefix(checkpoint, tmp_path):
    source, expected = checkpoint
    report = sk.convert(source, hf(tmp_path), subtree="model", dtype=torch.bfloat16)
    assert_same(read_folder(tmp_path), {name: t.bfloat16() for name, t in expected["model"].items()})
    assert set(report.cast) == expected["model"].keys()


def test_keys_filter_and_a_subtree_may_lie_deep(checkpoint, tmp_path):
    source, expected = checkpoint
    sk.convert(source, hf(tmp_path), subtree="model.blocks.1", keys=["*.up.*"])
    wanted = {f"up.{name}": expected["model"][f"blocks.1.up.{name}"] for name in ("weight", "bias")}
    assert_same(read_folder(tmp_path), wanted)


def test_per_rank_state_moves_with_its_subtree(ranks, tmp_path):
    def body(rank):
        state = {
            "run": {"w": torch.ones(2), "own": sk.PerRank([torch.full((2,), float(rank)), rank])},
            "x": 1,
        }
        sk.save(tmp_path / "a", state)

    ranks.run(2, body)
    sk.convert(tmp_path / "a", tmp_path / "b", subtree="run", dtype="float16")
    own = {rank: [torch.full((2,), float(rank)).half(), rank] for rank in range(2)}
    assert_same(sk.read(tmp_path / "b"), {"w": torch.ones(2).half(), "own": own})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "(?s)differs between ranks.*data"),
        ({"keys": ["model", "step"]}, "(?s)subtree.*step"),
        ({"subtree": "modle"}, "nothing below 'modle'.*model"),
        ({"subtree": "step"}, "nothing below 'step'"),
        ({"subtree": ["model"]}, "subtree must be"),
        ({"keys": "optimizer"}, "No key .* matches 'optimizer'"),
        ({"keys": []}, "nothing to convert"),
        ({"subtree": "model", "dtype": torch.int8}, "'dtype' must be"),
    ],
)
def test_a_wrong_selection_is_explained_and_writes_nothing(checkpoint, tmp_path, keywords, message):
    with pytest.raises(sk.CheckpointError, match=message):
        sk.convert(checkpoint[0], hf(tmp_path), **keywords)
    assert names_in(tmp_path) == []


def test_values_containers_and_ties_survive(tmp_path):
    shared = torch.randn(3)
    state = {
        "list": [shared, (torch.ones(1), "x")],
        "ordered": OrderedDict(b=shared, a=torch.tensor(1)),
        7: {"nested": {1.5: None}, "empty": torch.empty(0, 2)},
    }
    sk.save(tmp_path / "a", state)
    sk.convert(tmp_path / "a", tmp_path / "b")
    copy = sk.read(tmp_path / "b")
    assert_same(copy, state)
    assert copy["list"][0] is copy["ordered"]["b"]
    assert type(copy["ordered"]) is OrderedDict
    sk.convert(tmp_path / "a", tmp_path / "c", subtree="ordered")
    assert_same(sk.read(tmp_path / "c"), dict(state["ordered"]))
    sk.convert(tmp_path / "a", tmp_path / "d", keys="list.1")
    assert_same(sk.read(tmp_path / "d"), sk.read(tmp_path / "a", "list.1"))


def test_a_model_goes_round_the_formats_with_its_ties_and_side_files(tmp_path):
    model = tiny_llama()
    model.save_pretrained(base := tmp_path / "base")
    (base / "tokenizer.json").write_text("{}")
    sk.convert(base, tmp_path / "native")
    sk.load(tmp_path / "native", tiny_llama(1))
    sk.convert(tmp_path / "native", hf(tmp_path / "back"), dst_options={"side_files": base})
    sk.convert(base, hf(tmp_path / "direct"))
    for name in ("back", "direct"):
        assert names_in(tmp_path / name) == names_in(base)
        assert_same(read_folder(tmp_path / name), load_file(base / "model.safetensors"))
        assert torch.equal(logits(pretrained(tmp_path / name)), logits(model))
    sk.convert(base, hf(tmp_path / "bare"), dst_options={"side_files": []})
    assert names_in(tmp_path / "bare") == ["config.json", "model.safetensors"]
    sk.convert(base, hf(tmp_path / "part"), subtree="model.layers")
    assert names_in(tmp_path / "part") == ["model.safetensors"]


def test_every_store_and_format_in_a_chain(tmp_path, s3, gcs):
    hops = [
        (write_folder(tmp_path / "start", tensors()), None),
        (s3.uri(), s3.options),
        (f"hf+{gcs.uri()}", gcs.options),
        (f"torch+{s3.uri('model.pt')}", s3.options),
        (f"hf+memory://{tmp_path}", None),
        (gcs.uri(), gcs.options),
        (f"hf+{s3.uri('one.safetensors')}", s3.options),
        (hf(tmp_path / "end"), None),
    ]
    for (src, src_options), (dst, dst_options) in pairwise(hops):
        sk.convert(src, dst, src_options=src_options, dst_options=dst_options)
    assert_same(read_folder(tmp_path / "end"), tensors())


@pytest.mark.parametrize("options", [None, {"max_shard_size": "300KB"}, {"consolidate": False}])
def test_a_group_shares_the_work_and_other_ranks_stay_out(ranks, tmp_path, options):
    state = tensors(shape=(256, 256))
    write_folder(tmp_path / "in", state)

    def body(rank):
        group = dist.new_group([1, 2])
        if rank == 0:
            return sk.convert(tmp_path / "in", hf(tmp_path / "alone")).bytes
        dst = hf(tmp_path / "shared") if options else tmp_path / "shared"
        return sk.convert(tmp_path / "in", dst, group=group, dst_options=options).bytes

    assert [count >> 18 for count in ranks.run(3, body)] == [4, 2, 2]
    for name in ("alone", "shared"):
        assert_same(sk.read(tmp_path / name), state)


def test_damage_in_the_source_fails_every_rank_and_commits_nothing(ranks, tmp_path):
    sk.save(tmp_path / "in", tensors(shape=(64, 64)))
    path = next((tmp_path / "in").rglob("*.safetensors"))
    data = bytearray(path.read_bytes())
    data[-1000] ^= 1
    path.write_bytes(data)

    def body(rank):
        with pytest.raises(sk.CorruptCheckpointError, match="checksum"):
            sk.convert(
                tmp_path / "in",
                hf(tmp_path / "out"),
                group=dist.group.WORLD,
                dst_options={"max_shard_size": 1},
            )

    ranks.run(2, body)
    assert names_in(tmp_path / "out") == []


def test_a_conversion_never_destroys_its_source(tmp_path):
    folder, shards = tmp_path / "model", tmp_path / "shards"
    folder.mkdir()
    save_file(tensors(), folder / "model.safetensors")
    (tmp_path / "link").symlink_to(folder)
    sk.save(hf(shards), tensors(), options={"consolidate": False})
    for src, dst, options in [
        (folder, folder, None),
        (tmp_path / "link", folder, None),
        (tmp_path / "link" / "model.safetensors", folder, None),
        (shards / "sharded", shards, {"consolidate": False}),
        (shards, shards / "sharded", None),
    ]:
        with pytest.raises(sk.CheckpointError, match="Choose another destination"):
            sk.convert(src, hf(dst), overwrite=True, dst_options=options)
        assert_same(sk.read(src), tensors())


def test_the_destination_is_replaced_only_when_asked(tmp_path):
    sk.save(tmp_path / "old", tensors(1))
    source = write_folder(tmp_path / "in", tensors())
    with pytest.raises(sk.CheckpointExistsError):
        sk.convert(source, tmp_path / "old")
    sk.convert(source, tmp_path / "old", overwrite=True)
    state = blank(tensors())
    sk.load(tmp_path / "old", state)
    assert_same(state, tensors())


def test_a_tensor_larger_than_the_budget_streams_both_ways(ranks, tmp_path):
    big = torch.arange(1 << 25, dtype=torch.float32).view(2, -1)
    write_folder(tmp_path / "0", {"w": big}, 1)

    def body(rank):
        sk.convert(write_folder(tmp_path / "small", tensors()), hf(tmp_path / "warm"))
        budget = {"memory_budget": "32MiB"}
        return [
            peak_memory(lambda: sk.convert(tmp_path / "0", tmp_path / "1", src_options=budget)),
            peak_memory(lambda: sk.convert(tmp_path / "1", hf(tmp_path / "2"), dst_options=budget)),
        ]

    assert max(ranks.run(1, body)[0]) < 32 * MIB
    assert torch.equal(read_folder(tmp_path / "2")["w"], big)
