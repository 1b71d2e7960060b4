"""Atomic commits, damage, and the format as docs/format.md gives it."""

import itertools
import json
import os
import shutil
import struct
import time

import pytest
import torch
import xxhash
from safetensors import safe_open

import shardkeep as sk
from support.faults import files, flip
from support.models import assert_same


def sample(seed):
    torch.manual_seed(seed)
    return {"model": {"w": torch.randn(700, 1000)}, "optim": {"m": torch.randn(300, 1000)}, "step": seed}


def data_file(root, label):
    [found] = root.glob(f"*/*-{label}.safetensors")
    return found


def test_an_existing_checkpoint_is_refused_and_then_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    sk.save(tmp_path, sample(0))
    foreign = data_file(tmp_path, "model").with_name("notes.txt")
    foreign.write_text("mine too")
    before = files(tmp_path)
    with pytest.raises(sk.CheckpointExistsError, match="overwrite=True"):
        sk.save(tmp_path, sample(1))
    assert files(tmp_path) == before
    sk.save(tmp_path, sample(1), overwrite=True)
    assert_same(sk.read(tmp_path), sample(1))
    assert len(files(tmp_path)) == len(before) and foreign.exists()


def test_data_and_folders_are_synced_before_the_commit_and_the_commit_after(tmp_path, monkeypatch):
    events, fsync, link = [], os.fsync, os.link
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "link", lambda *paths: (events.append("commit"), link(*paths)))
    root = tmp_path / "new" / "run"
    sk.save(root, sample(0))
    commit = events.index("commit")
    assert {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))} <= set(events[:commit])
    assert root.stat().st_ino in events[commit:]


def test_abandoned_saves_go_only_when_long_stale(tmp_path):
    for name in ("recent", "stale"):
        sk.save(tmp_path / name, sample(0))
    recent, stale = (
        shutil.move(data_file(tmp_path / name, "model").parent, tmp_path / "run" / f"shardkeep-{digit * 32}")
        for name, digit in [("recent", "a"), ("stale", "b")]
    )
    (stale / "README").write_text("foreign")
    for path in stale.iterdir():
        os.utime(path, (0, time.time() - 25 * 3600))
    with pytest.raises(sk.CheckpointNotFoundError, match="no committed checkpoint"):
        sk.read(tmp_path / "run")
    sk.save(tmp_path / "run", sample(1))
    assert (len(files(recent)), files(stale)) == (3, ["README"])


DAMAGE = {
    "data": lambda path: flip(path, 2_500_000),
    "header": lambda path: flip(path, 40),
    "length": lambda path: flip(path, 0),
    "checksums": lambda path: flip(path, -1),
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "emptied": lambda path: os.truncate(path, 0),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_reported_with_its_file(tmp_path, damage):
    sk.save(tmp_path, sample(0))
    DAMAGE[damage](victim := data_file(tmp_path, "model"))
    state = sample(1)
    for call in (sk.verify, sk.read, lambda uri: sk.load(uri, state)):
        with pytest.raises(sk.CorruptCheckpointError, match=victim.name) as raised:
            call(tmp_path)
    # Damage to a header is found before anything is written.
    if "undefined" not in str(raised.value):
        assert_same(state, sample(1))
    assert_same(sk.read(tmp_path, "optim"), {"optim": sample(0)["optim"]})


def test_verify_names_all_that_is_damaged(tmp_path):
    sk.save(tmp_path, sample(0))
    flip(data_file(tmp_path, "model"), 5000)
    data_file(tmp_path, "optim").unlink()
    with data_file(tmp_path, "state").open("ab") as file:
        file.write(b"x")
    with pytest.raises(sk.CorruptCheckpointError) as raised:
        sk.verify(tmp_path)
    assert [str(raised.value).count(f"-{label}.safetensors") for label in ("model", "optim", "state")] == [
        1,
        1,
        1,
    ]


def test_no_byte_of_a_checkpoint_can_change_unnoticed(tmp_path):
    sk.save(tmp_path, {"w": torch.ones(2), "n": sk.PerRank(1)})
    for path in (path for path in tmp_path.rglob("*") if path.is_file()):
        for position in range(path.stat().st_size):
            flip(path, position)
            with pytest.raises(sk.CorruptCheckpointError, match=path.name):
                sk.read(tmp_path)
            flip(path, position)


def test_checksums_can_be_skipped(tmp_path):
    sk.save(tmp_path, sample(0))
    DAMAGE["data"](data_file(tmp_path, "model"))
    assert (sk.read(tmp_path, options={"verify": False})["model"]["w"] != sample(0)["model"]["w"]).sum() == 1


def test_a_newer_version_is_refused_with_its_number(tmp_path):
    envelope = {
        "format": "shardkeep",
        "version": 7,
        "checksum": xxhash.xxh3_64_hexdigest(b"7:{}"),
        "body": {},
    }
    (tmp_path / "shardkeep.json").write_text(json.dumps(envelope))
    for call in (sk.read, lambda uri: sk.save(uri, {}, overwrite=True)):
        with pytest.raises(sk.CheckpointError, match=r"format version 7.*Upgrade"):
            call(tmp_path)


def test_a_copied_folder_loads_even_without_its_optimizer(tmp_path):
    sk.save(tmp_path / "a", sample(0))
    shutil.move(tmp_path / "a", tmp_path / "b")
    data_file(tmp_path / "b", "optim").unlink()
    state = {"model": sample(1)["model"], "step": None}
    sk.load(tmp_path / "b", state)
    assert_same(state, {"model": sample(0)["model"], "step": 0})


def test_a_reader_written_from_the_docs_alone(ranks, tmp_path):
    full = torch.arange(3000.0 * 1000).view(3000, 1000)

    def body(rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        sharded = distribute_tensor(full, init_device_mesh("cpu", (2,)), [Shard(1)])
        sk.save(tmp_path, {"model": {"w": sharded}, "z": torch.ones(2, dtype=torch.complex128), "step": (1,)})

    ranks.run(2, body)
    text = (tmp_path / "shardkeep.json").read_bytes()
    envelope = json.loads(text)
    assert xxhash.xxh3_64_hexdigest(b"1:" + text[text.index(b'"body":') + 7 : -1]) == envelope["checksum"]
    rebuilt, chunks, counts = torch.zeros_like(full), {}, {}
    for rank, label, size, header, checksum, _, _ in envelope["body"]["objects"]:
        number = next(counts.setdefault(rank, itertools.count()))
        path = tmp_path / f"shardkeep-{envelope['body']['id']}" / f"{rank:05}-{number}-{label}.safetensors"
        with safe_open(path, "pt") as file:
            *names, _ = file.offset_keys()
            table, block = (
                file.get_tensor("__checksums__").numpy().tobytes(),
                int(file.metadata()["shardkeep.block"]),
            )
            sums = []
            for name, (key, offsets) in zip(
                names, json.loads(file.metadata()["shardkeep.chunks"]), strict=True
            ):
                tensor = chunks[tuple(key)] = file.get_tensor(name)
                raw = tensor.numpy().tobytes()
                sums += [xxhash.xxh3_64_intdigest(raw[at : at + block]) for at in range(0, len(raw), block)]
                if key == ["model", "w"]:
                    rebuilt[:, offsets[1] : offsets[1] + tensor.shape[1]] = tensor
        assert (path.stat().st_size, table) == (size, struct.pack(f"<{len(sums)}Q", *sums))
        assert xxhash.xxh3_64_hexdigest(path.read_bytes()[:header] + table) == checksum
    assert torch.equal(rebuilt, full)
    assert chunks["z",].shape == (2, 16)
    assert json.loads(chunks["step",].numpy().tobytes()) == {"tuple": [1]}


def test_an_overwrite_leaves_no_other_formats_checkpoint_behind(tmp_path):
    for name in ("dcp", "hf"):
        sk.save(f"{name}+file://{tmp_path}/{name}", {"w": torch.zeros(2)})
    sk.save(tmp_path / "dcp", {"w": torch.ones(2)}, overwrite=True)
    assert all(name.startswith("shardkeep") for name in files(tmp_path / "dcp"))
    with pytest.raises(
        sk.CheckpointExistsError, match="hf checkpoint, which the native format cannot replace"
    ):
        sk.save(tmp_path / "hf", {"w": torch.ones(2)}, overwrite=True)
