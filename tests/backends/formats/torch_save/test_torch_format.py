"""Monolithic checkpoints: one torch.save file, and loading through one rank."""

import argparse
import zipfile
from unittest import mock

import numpy as np
import pytest
import torch

import shardkeep as sk
from shardkeep.tensors import torch_private
from shardkeep_backends.formats.torch_save.reader import TorchReader
from support.models import Net, adamw, assert_same, gathered, parallelize, train


def sample():
    base = torch.randn(700, 900)
    return {
        "tied": [base, base],
        "views": {
            "t": base.t(),
            "slice": base[3:9, 5::2],
            "row": base[7],
            "conj": torch.randn(3, dtype=torch.cfloat).conj(),
        },
        "small": (torch.tensor(True), torch.empty(0, 3), torch.randn(4).to(torch.float8_e4m3fn)),
        "milestones": {10: 1},
    }


def trained():
    model = Net()
    optimizer = adamw(model)
    train(model, optimizer, 2)
    return model, optimizer


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_reads_what_we_write(tmp_path, mmap):
    state = sample()
    sk.save(f"torch+file://{tmp_path}/x.pt", state)
    loaded = torch.load(tmp_path / "x.pt", weights_only=True, mmap=mmap)
    assert_same(loaded, state)
    assert loaded["tied"][0] is loaded["tied"][1]
    assert not mmap or loaded["views"]["row"].data_ptr() % 64 == 0
    assert zipfile.ZipFile(tmp_path / "x.pt").testzip() is None


@pytest.mark.parametrize("zipped", [True, False])
def test_we_read_what_torch_writes(tmp_path, s3, zipped):
    state, uri = sample(), s3.uri("x.pt")
    if not zipped:
        del state["small"]  # torch's old format can't hold float8
    torch.save(state, tmp_path / "x.pt", _use_new_zipfile_serialization=zipped)
    s3.filesystem().put(str(tmp_path / "x.pt"), uri)
    assert_same(sk.read(tmp_path / "x.pt"), state)
    assert_same(sk.read(uri, options=s3.options | {"memory_budget": "16MiB"}), state)


def test_a_remote_file_is_read_in_ranges(s3):
    state, uri = {"big": torch.randn(1 << 20), "small": torch.randn(5)}, s3.uri("x.pt")
    sk.save(f"torch+{uri}", state, options=s3.options)
    target = {"small": torch.zeros(5)}
    assert sk.load(uri, target, options=s3.options).bytes < 100_000
    assert_same(target["small"], state["small"])


def test_a_sharded_job_writes_a_file_that_plain_torch_resumes_from(ranks, tmp_path):
    def body(rank):
        model = parallelize(Net(), "fsdp2_tp")
        optimizer = adamw(model)
        train(model, optimizer, 2)
        sk.save(f"torch+file://{tmp_path}/x.pt", {"model": model, "optim": optimizer})
        with pytest.raises(sk.CheckpointError, match=r"differs between ranks.*\n.*position"):
            sk.save(f"torch+file://{tmp_path}/y.pt", {"position": rank})
        return gathered(model, optimizer)

    expected = ranks.run(4, body)[0]
    saved, model = torch.load(tmp_path / "x.pt", weights_only=True), Net(seed=5)
    optimizer = adamw(model)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optim"])
    assert_same(gathered(model, optimizer), expected)


@pytest.mark.parametrize("layout", ["fsdp1_hsdp", "fsdp1_mesh", "hsdp", "fsdp2_tp"])
def test_one_rank_restores_a_full_model_and_optimizer(ranks, tmp_path, layout):
    model, optimizer = trained()
    expected = gathered(model, optimizer)
    names = [name for name, _ in model.named_parameters()]
    by_index = optimizer.state_dict()
    by_name = {
        "state": {f"_orig_mod.{names[index]}": state for index, state in by_index["state"].items()},
        "param_groups": [by_index["param_groups"][0] | {"params": [f"_orig_mod.{name}" for name in names]}],
    }
    for file, prefix, saved in [("index.pt", "module.", by_index), ("name.pt", "_orig_mod.", by_name)]:
        torch.save({"model": model.state_dict(prefix=prefix), "optim": saved, "step": 2}, tmp_path / file)
    sk.save(tmp_path / "native", {"model": model, "optim": optimizer, "step": 2})

    def body(rank):
        for name in ("index.pt", "name.pt", "native"):
            model = parallelize(Net(seed=9), layout)
            state = {"model": model, "optim": adamw(model), "step": 0}
            report = sk.load(tmp_path / name if rank == 2 else f"nowhere://{rank}", state, reader=2)
            assert_same(gathered(model, state["optim"]), expected, name)
            assert state["step"] == 2
            assert (report.bytes > 0) == (rank == 2)

    ranks.run(4, body)


def test_per_rank_state_and_errors_come_through_the_reader(ranks, tmp_path):
    def body(rank):
        sk.save(tmp_path, {"mine": sk.PerRank({"seen": torch.full((rank + 1,), rank), "at": rank})})
        state = {"mine": sk.PerRank(None)}
        sk.load(tmp_path if rank else "", state, reader=1)
        assert_same(state["mine"].value, {"seen": torch.full((rank + 1,), rank), "at": rank})
        with pytest.raises(sk.CheckpointNotFoundError, match="absent"):
            sk.load(tmp_path / "absent", state, reader=1)
        with pytest.raises(sk.StateMismatchError, match="missing from the checkpoint: other"):
            sk.load(tmp_path, {"other": 1}, reader=1)
        with pytest.raises(sk.CheckpointError, match="0 to 1"):
            sk.load(tmp_path, state, reader=2)

    ranks.run(2, body)


def test_the_reader_streams_within_the_budget(ranks, tmp_path):
    sk.save(tmp_path, {"w": torch.ones(48 << 20)})

    def body(rank):
        from benchmarks.harness import peak_memory

        state = {"w": torch.zeros(48 << 20)}
        options = {"memory_budget": "32MiB", "exchange": False}
        peak = peak_memory(lambda: sk.load(tmp_path, state, reader=0, options=options))
        assert bool(state["w"].all())
        return peak

    assert max(ranks.run(3, body)) < 32 << 20


def test_groups_of_other_sizes_are_not_matched_by_position(tmp_path):
    model, optimizer = trained()
    torch.save({"optim": optimizer.state_dict()}, tmp_path / "x.pt")
    with pytest.raises(sk.StateMismatchError, match=r"groups of \[16\] parameters, but has groups of \[2\]"):
        sk.load(tmp_path / "x.pt", {"optim": adamw(model.head)})


def test_a_file_runs_no_code_unless_allowed(tmp_path):
    torch.save({"args": argparse.Namespace(lr=1)}, tmp_path / "x.pt")
    with pytest.raises(sk.CheckpointError, match=r"argparse\.Namespace.*allow_pickle"):
        sk.read(tmp_path / "x.pt")
    assert sk.read(tmp_path / "x.pt", options={"allow_pickle": True}) == {"args": argparse.Namespace(lr=1)}
    with pytest.raises(sk.CheckpointError, match=r"seen holds a type that torch\.load"):
        sk.save(f"torch+file://{tmp_path}/y.pt", {"seen": np.arange(3)})
    assert [path.name for path in tmp_path.iterdir()] == ["x.pt"]


def test_damage_and_existing_files(tmp_path):
    file, uri = tmp_path / "x.pt", f"torch+file://{tmp_path}/x.pt"
    file.write_text("notes")
    with pytest.raises(sk.CheckpointExistsError):
        sk.save(uri, {"w": torch.ones(9000)})
    sk.save(uri, {"w": torch.ones(9000)}, overwrite=True)
    sk.verify(file)
    data = bytearray(file.read_bytes())
    data[20000] ^= 1
    file.write_bytes(data)
    with pytest.raises(sk.CorruptCheckpointError, match="data/0 fails its checksum"):
        sk.verify(file)
    file.write_bytes(data[:30000])
    with pytest.raises(sk.CorruptCheckpointError, match=r"x\.pt is damaged"):
        sk.read(file)


@pytest.fixture(params=["this_torch", "as_before_2_11"])
def either_loader(request, monkeypatch):
    if request.param == "as_before_2_11":
        monkeypatch.setattr(torch_private, "_META_LOAD_SKIPS_DATA", False)


def test_a_local_file_is_read_in_ranges_and_keeps_its_ties(tmp_path, either_loader):
    big = torch.randn(1 << 20)
    state = sample() | {"big": big, "again": big.detach(), "args": argparse.Namespace(lr=1)}
    torch.save(state, file := tmp_path / "x.pt")
    options = {"allow_pickle": True}
    assert sk.load(file, {"milestones": {}}, options=options).bytes < 100_000
    assert_same(sk.read(file, options=options), state)
    sk.convert(file, tmp_path / "native", src_options=options, dst_options=options)
    assert sum(f.stat().st_size for f in (tmp_path / "native").rglob("*.safetensors")) < 10 << 20


@pytest.mark.parametrize(
    ("value", "content"),
    [
        (argparse.Namespace(mean=torch.arange(3.0)), lambda value: value.mean),
        ({torch.arange(3.0)}, lambda value: next(iter(value))),
        (torch.Generator().manual_seed(3), lambda value: value.get_state()),
    ],
    ids=["object", "set", "generator"],
)
def test_a_tensor_inside_another_object_keeps_its_data(tmp_path, either_loader, value, content):
    torch.save({"w": torch.ones(2), "value": value}, tmp_path / "x.pt")
    loaded = sk.read(tmp_path / "x.pt", options={"allow_pickle": True})
    assert_same([loaded["w"], content(loaded["value"])], [torch.ones(2), content(value)])


def test_a_file_from_a_big_endian_machine(tmp_path):
    swapped = torch.from_numpy(np.arange(5, dtype="<f4").byteswap())
    with mock.patch("sys.byteorder", "big"):
        torch.save({"w": swapped}, tmp_path / "x.pt")
    assert sk.read(tmp_path / "x.pt")["w"].tolist() == [0, 1, 2, 3, 4]


def test_a_file_that_is_overwritten_in_place_during_a_load_is_an_error_and_no_crash(tmp_path):
    torch.save({"w": torch.ones(1 << 20)}, file := tmp_path / "x.pt")
    locate = TorchReader.locate

    def overwrite_first(reader, wanted):
        file.write_bytes(b"")
        return locate(reader, wanted)

    with (
        mock.patch.object(TorchReader, "locate", overwrite_first),
        pytest.raises(sk.CheckpointError, match=r"x\.pt"),
    ):
        sk.load(file, {"w": torch.zeros(1 << 20)})
