"""inspect, verify, diff and convert."""

import json
import math
import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import shardkeep as sk
from support.faults import flip

NAN, INF = math.nan, math.inf


@pytest.fixture
def saved(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256, bias=False))
    model[1].weight = model[0].weight
    sk.save(tmp_path / "saved", {"model": model, "step": 7, "data": sk.PerRank(torch.ones(2))})
    return tmp_path / "saved"


@pytest.fixture
def diff(run, tmp_path):
    def diff(first, second, *arguments):
        sk.save(tmp_path / "a", first, overwrite=True)
        sk.save(tmp_path / "b", second, overwrite=True)
        return run("diff", tmp_path / "a", tmp_path / "b", *arguments)

    return diff


def test_inspect_draws_a_tree(run, saved):
    outcome = run("inspect", saved)
    assert outcome.rows[0].startswith(f"file://{saved}: native format, 1 rank, saved 20")
    assert outcome.rows[1:] == [
        "model 257.0 KiB 3 keys",
        "0 257.0 KiB 2 keys",
        "weight [256, 256] float32 256.0 KiB",
        "bias [256] float32 1.0 KiB",
        "1.weight [256, 256] float32 tied to model.0.weight",
        "step value",
        "data per rank",
        "3 tensors of 257.0 KiB, and 2 other keys.",
    ]
    assert "\n    bias" in outcome.out
    assert run("inspect", saved, "--depth", 1).rows[1:3] == ["model 257.0 KiB 3 keys", "step value"]
    assert run("inspect", saved, "-k", "*.bias", "--json").json["entries"] == [
        {
            "key": "model.0.bias",
            "kind": "tensor",
            "shape": [256],
            "dtype": "float32",
            "bytes": 1024,
            "tied_to": None,
        }
    ]


@pytest.mark.parametrize("finite", [[], ["--finite"]])
def test_verify_names_the_damage(run, saved, finite):
    assert run("verify", saved, *finite, "--json").json["ok"]
    largest = max(saved.rglob("*.safetensors"), key=lambda file: file.stat().st_size)
    flip(largest, 100_000)
    outcome = run("verify", saved, *finite)
    assert outcome.code == 4 and largest.name in outcome.rows[0] and "model.0.weight" in outcome.rows[0]
    (saved / "shardkeep.json").write_text("{")
    outcome = run("verify", saved, *finite, "--json")
    assert (outcome.code, outcome.json["ok"], len(outcome.json["damage"])) == (4, False, 1)


def test_verify_finds_nan_and_inf_on_request_and_reads_once(run, tmp_path, monkeypatch):
    large = torch.zeros(3, 1_000_000)
    large[0, 0], large[2, -1], large[1, 5] = NAN, NAN, -INF
    odd = {
        str(d)[6:]: torch.tensor([1, NAN]).to(d)
        for d in (torch.bfloat16, torch.float8_e4m3fn, torch.complex64)
    }
    fine = {"overflows": torch.full((9,), 3e38), "ints": torch.arange(3), "empty": torch.ones(0), "nan": NAN}
    sk.save(tmp_path, {"large": large, **odd, **fine, "own": sk.PerRank({"x": torch.tensor(INF)})})
    assert run("verify", tmp_path).code == 0
    outcome = run("verify", tmp_path, "--finite", "--json", "-o", "memory_budget=16MiB")
    assert outcome.code == 1
    assert [tuple(found.values()) for found in outcome.json["non_finite"]] == [
        ("large", None, 2, 1),
        *((key, None, 1, 0) for key in odd),
        ("own.x", 0, 0, 1),
    ]
    preadv, sizes = os.preadv, []

    def counting(*arguments):
        sizes.append(size := preadv(*arguments))
        return size

    monkeypatch.setattr(os, "preadv", counting)
    run("verify", tmp_path, "--finite", "-o", "memory_budget=64MiB")
    assert large.nbytes < sum(sizes) < 1.1 * large.nbytes


def test_diff_names_each_kind_of_difference(diff):
    same = torch.tensor([NAN, INF, 0.0])
    first = {"same": same, "gone": torch.ones(1), "shape": torch.ones(2), "dtype": torch.tensor([1.001, 2])}
    second = {
        "same": torch.tensor([NAN, INF, -0.0]),
        "shape": torch.ones(3),
        "dtype": first["dtype"].bfloat16(),
    }
    first |= {
        "moved": torch.zeros(4),
        "step": 1,
        "kind": 1,
        "equal": {"a": [1]},
        "own": sk.PerRank(torch.ones(2)),
    }
    second |= {"moved": torch.tensor([0, 0.5, -2, 0]), "step": 2, "kind": torch.ones(()), "equal": {"a": [1]}}
    outcome = diff(first, second | {"new": "x", "own": sk.PerRank(torch.zeros(2))})
    assert outcome.code == 1
    assert outcome.rows == [
        "gone only in the first: float32 [1]",
        "shape float32 [2] -> float32 [3]",
        "dtype float32 [2] -> bfloat16 [2], 1 of 2 elements differ, largest difference 0.00100005",
        "moved 2 of 4 elements differ, largest difference 2",
        "step 1 -> 2",
        "kind 1 -> float32 []",
        "own (rank 0) 2 of 2 elements differ, largest difference 1",
        'new only in the second: "x"',
        "Different: 8 of 10 keys. The largest difference is 2.",
    ]


@pytest.mark.parametrize(
    ("first", "second", "dtype", "largest"),
    [
        (2**62, 2**62 + 1, torch.int64, 1),
        (-(2**63), 2**63 - 1, torch.int64, 2.0**64),
        (0, 255, torch.uint8, 255),
        (2**64 - 1, 2**64 - 3, torch.uint64, 2),
        (True, False, torch.bool, 1),
        (1, NAN, torch.float32, "nan"),
        (-INF, INF, torch.float16, "inf"),
        (1, 1.5, torch.float8_e4m3fn, 0.5),
        (0, 3 + 4j, torch.complex64, 5),
        (1, 2, getattr(torch, "float4_e2m1fn_x2", torch.bits8), None),
    ],
)
def test_diff_measures_every_dtype_exactly(diff, first, second, dtype, largest):
    def state(last):
        return {"x": torch.tensor([first, last], dtype=dtype if largest else torch.uint8).view(dtype)}

    [found] = diff(state(first), state(second), "--json").json["differences"]
    assert (found["elements"], found["largest"]) == (1, largest)


def test_diff_takes_a_tolerance_and_keys(diff):
    first, second = {"a": torch.zeros(2), "b": 1}, {"a": torch.tensor([0.25, 0]), "b": 2}
    outcome = diff(first, second, "--tolerance", 0.25, "-k", "a")
    assert (outcome.code, outcome.rows) == (0, ["The same: 1 key. The largest difference is 0.25."])
    assert diff(first, second, "--tolerance", 0.2, "-k", "a").code == 1
    assert diff(first, second, "-k", "c").code == diff(first, second, "--first-subtree", "c").code == 2


def test_diff_sees_through_shardings(run, ranks, tmp_path):
    def body(rank):
        for dim in (0, 1):
            weight = torch.arange(3_000_000.0).view(1000, -1)
            weight[999, 7] += 3 * dim
            weight = distribute_tensor(
                weight, init_device_mesh("cpu", (2,)), [Shard(dim)], src_data_rank=None
            )
            sk.save(tmp_path / str(dim), {"weight": weight, "own": sk.PerRank(rank * dim)})

    ranks.run(2, body)
    assert run("diff", tmp_path / "0", tmp_path / "1", "-o", "memory_budget=16MiB").rows[:2] == [
        "weight 1 of 3,000,000 elements differ, largest difference 3",
        "own (rank 1) 0 -> 1",
    ]


def test_convert_exports_a_subtree_that_diff_finds_the_same(run, saved, tmp_path):
    export = tmp_path / "export"
    outcome = run("convert", saved, f"hf+file://{export}", "--subtree", "model", "--json")
    assert (outcome.code, outcome.json["format"]) == (0, "hf")
    assert torch.equal(
        load_file(export / "model.safetensors")["0.weight"], sk.read(saved)["model"]["0.weight"]
    )
    assert run("diff", saved, export, "--first-subtree", "model").code == 0
    refused = run("convert", saved, f"hf+file://{export}", "--subtree", "model")
    assert refused.code == 5 and "--overwrite" in refused.err
    arguments = ["--subtree", "model", "--overwrite", "--dtype", "bfloat16", "-o", "max_shard_size=1KB"]
    assert run("convert", saved, f"hf+file://{export}", *arguments).code == 0
    assert (
        len(set(json.loads((export / "model.safetensors.index.json").read_text())["weight_map"].values())) > 1
    )
    assert {tensor.dtype for tensor in sk.inspect(export).tensors.values()} == {"bfloat16"}


def test_convert_copies_consolidates_and_dequantizes(run, saved, tmp_path):
    weight = sk.read(saved)["model"]["0.weight"]
    assert run("convert", saved, tmp_path / "copy").code == run("diff", saved, tmp_path / "copy").code == 0
    run("convert", saved, f"torch+file://{tmp_path}/one.pt", "-k", "model", "-k", "step")
    assert torch.equal(torch.load(tmp_path / "one.pt")["model"]["0.weight"], weight)
    sk.save(f"hfq+file://{tmp_path}/fp8", {"layer.weight": weight})
    run("convert", tmp_path / "fp8", f"hf+file://{tmp_path}/plain", "--dtype", "float32")
    [restored] = load_file(tmp_path / "plain/model.safetensors").values()
    assert restored.dtype == torch.float32 and 0 < (restored - weight).abs().max() < 0.01


def test_an_option_that_neither_side_has_is_an_error(run, saved, tmp_path):
    outcome = run("convert", saved, tmp_path / "copy", "-o", "max_shard_size=1GB")
    assert outcome.code == 2 and "Unknown option 'max_shard_size'" in outcome.err
    assert not (tmp_path / "copy").exists()


def test_options_make_a_bucket_reachable(run, remote, saved):
    uri, settings = remote.uri(), f"storage_options={json.dumps(remote.options['storage_options'])}"
    assert run("convert", saved, f"{uri}/step-7", "--dst-option", settings).code == 0
    each = [f"-ostorage_options.{k}={json.dumps(v)}" for k, v in remote.options["storage_options"].items()]
    assert [row["step"] for row in run("ls", uri, "--json", *each).json["steps"]] == [7]
    assert run("diff", saved, f"{uri}/step-7", "--second-option", settings).code == 0
