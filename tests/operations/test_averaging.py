"""`convert` of a list of checkpoints."""

import pytest
import torch

import shardkeep as sk
from benchmarks.harness import MIB, peak_memory
from shardkeep.transforms import Transpose
from support.models import assert_same


def state(seed, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(300, 500), torch.nn.BatchNorm1d(500)).to(dtype)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(seed + 1):
        model(torch.randn(4, 300, dtype=dtype)).square().sum().backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer, "step": seed}


def mean(states, key):
    return torch.stack([each["model"].state_dict()[key].double() for each in states]).sum(0) / len(states)


def test_floats_are_averaged_and_the_rest_is_that_of_the_last(tmp_path):
    states = [state(0), state(1, torch.float32), state(2)]
    uris = [f"{format}+file://{tmp_path}/{format}" for format in ("dcp", "torch", "native")]
    for uri, each in zip(uris, states, strict=True):
        sk.save(uri, each)
    sk.convert(uris, tmp_path / "mean")
    sk.load(tmp_path / "mean", loaded := state(5))
    for key in ("0.weight", "1.running_var"):
        assert_same(loaded["model"].state_dict()[key], mean(states, key).bfloat16())
    assert loaded["step"] == 2 and loaded["model"][1].num_batches_tracked == 3
    assert all(each["step"] == 3 for each in loaded["optimizer"].state.values())

    export = f"hf+file://{tmp_path}/export"
    sk.convert(uris, export, subtree="model", dtype="float32", transforms=[Transpose("0.weight")])
    assert_same(sk.read(export)["0.weight"], mean(states, "0.weight").float().T)


def test_averaging_stays_within_the_memory_budget(tmp_path):
    for number in range(3):
        sk.save(tmp_path / str(number), {"w": torch.full((4096, 4096), number, dtype=torch.bfloat16)})

    def average():
        uris = [tmp_path / str(number) for number in range(3)]
        sk.convert(uris, tmp_path / "mean", overwrite=True, dst_options={"memory_budget": "16MiB"})

    average()
    assert peak_memory(average) <= 16 * MIB
    assert sk.read(tmp_path / "mean")["w"].eq(1).all()


@pytest.mark.parametrize(
    ("first", "last", "message"),
    [
        ({"a": torch.ones(2)}, {"b": torch.ones(2)}, r"m\.b is missing"),
        ({"a": torch.ones(2), "b": torch.ones(2)}, {"b": torch.ones(2)}, r"m\.a is only here"),
        ({"a": torch.ones(3)}, {"a": torch.ones(2)}, r"m\.a is float32 \(3,\), and not float32 \(2,\)"),
        (*[{"a": torch.ones(2, 2, dtype=torch.int8)}] * 2, "has quantized tensors"),
    ],
)
def test_checkpoints_that_differ_in_form_are_refused(tmp_path, first, last, message):
    sk.save(tmp_path / "first", {"m": first})
    sk.save(tmp_path / "last", {"m": last})
    with pytest.raises(sk.StateMismatchError, match=message):
        sk.convert([tmp_path / "first", tmp_path / "last"], tmp_path / "mean")
    assert not (tmp_path / "mean").exists()
