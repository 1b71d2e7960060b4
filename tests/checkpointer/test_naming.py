"""A run's root, `root/latest` and `root/min:METRIC` name a step wherever a checkpoint is read."""

import pytest
import torch

import shardkeep as sk
from support.steps import corrupt, fill, state_at

SCORES = {1: {"loss": 3.0, "eval/acc": 0.5}, 2: {"loss": 1.0, "eval/acc": 0.1}, 3: {"loss": 1.0}, 4: None}
NAMES = {"": 4, "/": 4, "/latest": 4, "/min:loss": 2, "/max:loss": 1, "/max:eval/acc": 1, "/min:eval/acc": 2}


def scored(root, **keywords):
    with sk.Checkpointer(root, **keywords) as steps:
        for step, metrics in SCORES.items():
            steps.save(step, state_at(step), metrics)


@pytest.mark.parametrize("name", NAMES)
def test_every_reading_call_takes_the_name(tmp_path, name):
    scored(tmp_path / "run")
    uri, step = f"{tmp_path}/run{name}", NAMES[name]
    assert sk.load(uri, state := state_at(0)).uri.endswith(f"step-{step}") and state["step"] == step
    assert sk.read(uri, iter(["step"])) == {"step": step}
    assert sk.inspect(uri).uri.endswith(f"step-{step}")
    sk.convert(uri, tmp_path / "copy")
    assert sk.read(tmp_path / "copy")["step"] == step
    corrupt(tmp_path / "run", step)
    with pytest.raises(sk.CorruptCheckpointError, match=f"step-{step}"):
        sk.verify(uri)


def test_in_a_bucket(remote):
    scored(root := remote.uri("run"), options=remote.options)
    for name, step in NAMES.items():
        assert sk.read(root + name, "step", options=remote.options) == {"step": step}


def test_two_names_are_averaged(tmp_path):
    scored(tmp_path / "run")
    sk.convert([f"{tmp_path}/run/min:loss", tmp_path / "run"], tmp_path / "mean", keys="w")
    assert torch.equal(sk.read(tmp_path / "mean")["w"], state_at(3)["w"])


def test_unfinished_and_superseded_steps_are_not_the_latest(tmp_path):
    fill(tmp_path, [1, 2, 3])
    with sk.Checkpointer(tmp_path) as steps:
        steps.restore(state_at(0), 1)
        steps.save(2, state_at(2, run=1))
        steps.save(5, state_at(5, run=1))
    (tmp_path / "step-5/shardkeep.json").unlink()
    assert sk.read(tmp_path, ["step", "run"]) == {"step": 2, "run": 1}


def test_a_damaged_newest_step_is_reported(tmp_path):
    fill(tmp_path, [1, 2])
    corrupt(tmp_path, 2, "manifest")
    with pytest.raises(sk.CorruptCheckpointError, match="step-2"):
        sk.read(tmp_path)


def test_a_checkpoint_stored_under_the_name_comes_first(tmp_path):
    fill(tmp_path, [1])
    sk.save(tmp_path / "latest", state_at(9))
    assert sk.read(tmp_path / "latest")["step"] == 9


def test_names_that_match_nothing(tmp_path):
    scored(tmp_path / "run")
    with pytest.raises(sk.CheckpointNotFoundError, match=r"'los'.*eval/acc, loss"):
        sk.read(tmp_path / "run/min:los")
    with pytest.raises(sk.CheckpointNotFoundError, match="other/latest"):
        sk.read(tmp_path / "other/latest")


@pytest.mark.parametrize("keywords", [{}, {"reader": 1}, {"collective": False}])
def test_all_ranks_load_the_same_step(ranks, tmp_path, keywords):
    scored(tmp_path)

    def body(rank):
        found = []
        for name in ("", "/min:loss"):
            sk.load(f"{tmp_path}{name}", state := state_at(0), **keywords)
            found.append(state["step"])
        with pytest.raises(sk.CheckpointNotFoundError):
            sk.load(tmp_path / "other", state, **keywords)
        return found

    assert ranks.run(2, body) == [[4, 2]] * 2
