"""Writing folders for stock `dcp.load`."""

import logging
import os
import pickle
from collections import Counter, deque

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import shardkeep as sk
from support.models import Net, adamw, assert_same, gathered, parallelize, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def sample(seed=0):
    torch.manual_seed(seed)
    base = torch.randn(700, 900)
    return {
        "tied": [base, base],
        "views": {"t": base.t(), "row": base[7].bfloat16(), "none": torch.empty(0, 3)},
        "hidden": (torch.randn(2), {3: torch.randn(())}, seed),
        "recent": deque([torch.randn(1)], 4),
        "log": {"runs": [{"loss": seed + 0.5}], "shape": (seed, 2), "seen": {seed}},
    }


def same(actual, expected):
    assert_same(actual | {"recent": list(actual["recent"])}, expected | {"recent": list(expected["recent"])})


def test_stock_load_reads_what_we_write(tmp_path):
    sk.save(f"dcp+file://{tmp_path}", sample())
    dcp.load(live := sample(1), checkpoint_id=tmp_path)
    same(live, sample())
    dcp_to_torch_save(tmp_path, tmp_path / "whole.pt")
    same(torch.load(tmp_path / "whole.pt", weights_only=False), sample())


def test_we_read_back_what_flattening_would_lose(remote):
    state, uri = sample() | {"more": {1: Counter({2: 3}), "none": {}, "rate": np.float32(2)}}, remote.uri()
    sk.save(f"dcp+{uri}", state, options=remote.options)
    same(read := sk.read(uri, options=remote.options), state)
    assert read["tied"][0] is read["tied"][1]
    sk.verify(uri, options=remote.options)


@pytest.mark.parametrize("flat", [False, True])
def test_stock_code_resumes_a_sharded_job(ranks, tmp_path, flat):
    def build(layout, seed):
        model = parallelize(Net(seed), layout)
        named = list(model.named_parameters())
        # The first two groups are alike, so only the live optimizer knows that they are two.
        groups = [{"params": named[:3]}, {"params": named[3:5]}, {"params": named[5:], "lr": 0.02 + seed}]
        optimizer = torch.optim.AdamW(groups, lr=0.01, foreach=False)
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1 + seed)

    def save(rank):
        model, optimizer, scheduler = build("fsdp2_tp", 0)
        train(model, optimizer, 2)
        scheduler.step()
        sk.save(f"dcp+file://{tmp_path}", {"model": model, "optim": optimizer, "sched": scheduler})
        return gathered(model, optimizer), optimizer.state_dict()["param_groups"], scheduler.state_dict()

    def load(rank):
        model, optimizer, scheduler = build("fsdp2", 1)
        options = StateDictOptions(flatten_optimizer_state_dict=flat)
        weights, state = get_state_dict(model, optimizer, options=options)
        dcp.load({"model": weights, "optim": state, "sched": scheduler}, checkpoint_id=tmp_path)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options)
        return gathered(model, optimizer), optimizer.state_dict()["param_groups"], scheduler.state_dict()

    expected = ranks.run(4, save)[0]
    assert_same(ranks.run(3, load)[0], expected)


def test_conversions_in_both_directions(tmp_path):
    model = Net()
    train(model, optimizer := adamw(model), 2)
    sk.save(tmp_path / "native", {"model": model, "optim": optimizer})
    sk.convert(tmp_path / "native", f"dcp+file://{tmp_path}/ours")
    live = dict(zip(("model", "optim"), get_state_dict(other := Net(1), adamw(other)), strict=True))
    dcp.load(live, checkpoint_id=tmp_path / "ours")
    assert_same((live["model"], live["optim"]), get_state_dict(model, optimizer))

    dcp.save(sample(), checkpoint_id=tmp_path / "stock")
    sk.convert(tmp_path / "stock", f"dcp+file://{tmp_path}/again", src_options={"allow_pickle": True})
    dcp.load(live := sample(1), checkpoint_id=tmp_path / "again")
    same(live, sample())
    sk.convert(tmp_path / "stock", f"torch+file://{tmp_path}/x.pt", keys="hidden")
    assert_same(torch.load(tmp_path / "x.pt", weights_only=True)["hidden"], sample()["hidden"])


def test_a_load_verifies_checksums(tmp_path):
    sk.save(f"dcp+file://{tmp_path}", {"w": torch.ones(9000)})
    [file] = tmp_path.glob("*.distcp")
    data = bytearray(file.read_bytes())
    data[20000] ^= 1
    file.write_bytes(data)
    with pytest.raises(sk.CorruptCheckpointError, match="in w, fails its checksum"):
        sk.read(tmp_path)


def test_metadata_that_another_tool_edited_is_read_as_it_stands(tmp_path, caplog):
    sk.save(f"dcp+file://{tmp_path}", {"w": torch.ones(3), "step": 1})
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    del metadata.state_dict_metadata["step"]
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with caplog.at_level(logging.WARNING, "shardkeep"):
        assert_same(sk.read(tmp_path), {"w": torch.ones(3)})
    assert "has been changed" in caplog.text


def test_an_overwrite_is_atomic_and_removes_only_what_it_replaces(tmp_path):
    uri = f"dcp+file://{tmp_path}"
    dcp.save({"w": torch.zeros(3)}, checkpoint_id=tmp_path)
    stale, young = (tmp_path / f"__0_0.{digit * 32}.distcp" for digit in "ab")
    for file in (stale, young, notes := tmp_path / "notes.txt"):
        file.write_text("x")
    for file in (stale, notes):
        os.utime(file, (0, 0))
    before = set(tmp_path.iterdir())
    with pytest.raises(sk.CheckpointExistsError):
        sk.save(uri, {"w": torch.ones(3)})
    with pytest.raises(sk.CheckpointError, match=r"flattens two keys of this state to a\.b"):
        sk.save(uri, {"w": torch.ones(3), "a.b": 1, "a": {"b": 2}}, overwrite=True)
    assert set(tmp_path.iterdir()) == before

    sk.save(uri, {"w": torch.ones(3)}, overwrite=True)
    assert set(tmp_path.iterdir()) & before == {tmp_path / ".metadata", young, notes}
    dcp.load(live := {"w": torch.zeros(3)}, checkpoint_id=tmp_path)
    assert_same(live, {"w": torch.ones(3)})


def test_state_that_differs_between_ranks_is_refused(ranks, tmp_path):
    def body(rank):
        with pytest.raises(sk.CheckpointError, match=r"differs between ranks.*\n.*position"):
            sk.save(f"dcp+file://{tmp_path}", {"position": rank})

    ranks.run(2, body)


def test_a_checkpointer_keeps_steps_that_trainers_recognise(ranks, tmp_path):
    def body(rank):
        model = parallelize(Net(), "fsdp2")
        state = {"model": model, "optim": adamw(model), "hidden": (torch.ones(2), 1)}
        with sk.Checkpointer(f"dcp+file://{tmp_path}", keep_last=2) as checkpointer:
            for step in range(3):
                train(model, state["optim"], 1, step)
                checkpointer.save(step, state)
                checkpointer.wait()
            expected = gathered(model, state["optim"])
            train(model, state["optim"], 1)
            assert checkpointer.restore(state) == 2
        assert_same(gathered(model, state["optim"]), expected)

    ranks.run(2, body)
    assert len(list(tmp_path.glob("*/.metadata"))) == 2
    assert {file.parent for file in tmp_path.rglob("*.distcp")} == {
        m.parent for m in tmp_path.glob("*/.metadata")
    }


def test_a_rate_that_is_a_tensor(tmp_path):
    def build(rate):
        model = Net()
        return model, torch.optim.AdamW(model.parameters(), lr=torch.tensor(rate), foreach=False)

    model, optimizer = build(0.25)
    train(model, optimizer, 1)
    sk.save(f"dcp+file://{tmp_path}", {"model": model, "optim": optimizer})
    dcp.load(live := {"optim": get_state_dict(*build(0.5))[1]}, checkpoint_id=tmp_path)
    assert_same(live["optim"], get_state_dict(model, optimizer)[1])


def test_an_optimizer_in_both_layouts_at_once_still_loads(tmp_path):
    model = Net()
    train(model, optimizer := adamw(model), 1)
    sk.save(f"dcp+file://{tmp_path}/ours", {"model": model, "optim": optimizer})
    dcp_to_torch_save(tmp_path / "ours", tmp_path / "whole.pt")
    sk.load(tmp_path / "whole.pt", {"model": (other := Net(1)), "optim": (fresh := adamw(other))})
    assert_same(fresh.state_dict(), optimizer.state_dict())
