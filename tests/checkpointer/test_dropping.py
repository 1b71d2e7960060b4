"""`Run.drop`."""

import pytest
import torch

import shardkeep as sk
from support.faults import faulty, files
from support.steps import contents, folders

SIZE = 1 << 19


def state_of(step, rank=0):
    moments = {"first": torch.full((SIZE,), step + 0.5), "own": sk.PerRank(torch.full((SIZE,), rank + 0.0))}
    return {"optim": moments, "model": {"w": torch.full((SIZE,), step + 0.0)}, "data": sk.PerRank(rank)}


def train(root, steps, rank=0, **keywords):
    with sk.Checkpointer(root, **keywords) as ckpt:
        for step in steps:
            ckpt.save(step, state_of(step, rank), {"loss": step})


def stored(folder):
    return sum(map(len, contents(folder).values()))


def test_the_optimizer_goes_and_the_rest_loads(ranks, tmp_path):
    ranks.run(2, lambda rank: train(tmp_path, [1, 2], rank))
    run, before = sk.Run(tmp_path), stored(tmp_path)
    freed = run.drop(1, "optim")
    assert freed >= 3 * 4 * SIZE and stored(tmp_path) == pytest.approx(before - freed, abs=1000)
    sk.verify(uri := tmp_path / "step-1")
    found = sk.read(uri)
    assert found.keys() == {"model", "data"} and found["data"] == {0: 0, 1: 1}
    assert torch.equal(found["model"]["w"], state_of(1)["model"]["w"])
    assert run.steps()[0].metrics == {"loss": 1}
    assert run.drop(1, "optim") == 0 == run.drop(1, "data")
    assert sk.read(sk.convert(uri, tmp_path / "copy").uri).keys() == {"model"}
    with pytest.raises(sk.StateMismatchError, match="optim"):
        sk.load(uri, {"optim": {"first": torch.zeros(SIZE)}})
    train(tmp_path, [3], keep_last=1)
    assert folders(tmp_path) == [3]


def test_in_a_bucket(remote):
    train(root := remote.uri(), [1, 2], options=remote.options)
    assert sk.Run(root, options=remote.options).drop(1, "optim") >= 2 * 4 * SIZE
    assert sk.read(f"{root}/step-1", options=remote.options).keys() == {"model", "data"}


@pytest.mark.parametrize("stop, has_optimizer", [("put", True), ("done", False), ("delete", False)])
def test_an_interrupted_drop_is_whole_or_absent(tmp_path, stop, has_optimizer):
    def fail(operation, key):
        if operation == stop:
            raise sk.BackendError("The link is down.")

    train(tmp_path, [1, 2])
    with faulty(fail), pytest.raises(sk.BackendError):
        sk.Run(f"faulty://{tmp_path}").drop(1, "optim")
    assert ("optim" in sk.read(tmp_path / "step-1")) == has_optimizer
    sk.Run(tmp_path).drop(1, "optim")
    assert not any("optim" in name for name in files(tmp_path / "step-1"))


def test_a_reader_is_told_that_the_step_changed(tmp_path):
    def drop(operation, key):
        if operation == "read" and key.endswith("optim.safetensors"):
            sk.Run(tmp_path).drop(1, "optim")

    train(tmp_path, [1, 2])
    with faulty(drop), pytest.raises(sk.CheckpointChangedError):
        sk.read(f"faulty://{tmp_path}/step-1")


def test_a_new_save_of_the_step_is_whole(tmp_path):
    train(tmp_path, [1, 2])
    sk.Run(tmp_path).drop(1, "optim")
    sk.save(tmp_path / "step-1", state_of(1), overwrite=True)
    assert "optim" in sk.read(tmp_path / "step-1")
    assert not any("dropped" in name for name in files(tmp_path))


def test_refusals_change_nothing(tmp_path):
    weight = torch.ones(3)
    sk.save(tmp_path / "step-0", {"ema": {"w": weight}, "model": {"w": weight}})
    train(tmp_path, [1, 2, 3])
    next((tmp_path / "step-3").rglob("*optim.safetensors")).unlink()
    before, run = contents(tmp_path), sk.Run(tmp_path)
    for step, keys, message in [
        (3, ["optim"], "newest complete step"),
        (2, ["optim"], "newest complete step"),
        (1, ["optimizer"], "It has: optim, model, data"),
        (1, ["optim", "model", "data"], "leave nothing"),
        (1, [], "Name the top-level keys"),
        (0, ["ema"], "model.w is tied to ema.w"),
    ]:
        with pytest.raises(sk.CheckpointError, match=message):
            run.drop(step, *keys)
    assert contents(tmp_path) == before
