"""Checkpoints with layers, reused objects or digests open in every later release. Never write them again."""

import json
import shutil

import pytest

import shardkeep as sk
from release.write_version_2 import FOLDER, KEY, tuned, weights
from support.models import assert_same


@pytest.mark.parametrize("name", weights())
def test_compressed(name):
    assert json.loads((FOLDER / "zstd" / name / "shardkeep.json").read_bytes())["version"] == 2
    sk.verify(FOLDER / "zstd" / name)
    assert_same(sk.read(FOLDER / "zstd" / name), {name: weights()[name]})


def test_encrypted():
    assert_same(sk.read(f"encrypt+file://{FOLDER}/encrypted", options=KEY), weights(blocks=True))


@pytest.mark.parametrize("name", ["trainable_native", "trainable_dcp", "trainable"])
def test_trainable(name):
    """The folder `trainable` has the same content as `trainable_native`, under version number 1."""
    sk.load(FOLDER / name, {"model": (model := tuned(0))})
    assert_same(model.state_dict(), tuned(7).state_dict())
    with pytest.raises(sk.StateMismatchError, match=r"0\.weight was frozen"):
        sk.load(FOLDER / name, {"model": tuned(0, frozen=2)})


def test_an_incremental_run_goes_on(tmp_path):
    root = shutil.copytree(FOLDER / "incremental", tmp_path / "run")
    assert json.loads((root / "step-2/shardkeep.json").read_bytes())["version"] == 1
    state = {"model": tuned(0, frozen=0)}
    with sk.Checkpointer(root) as checkpointer:
        assert checkpointer.restore(state) == 2
    assert_same(state["model"].state_dict(), tuned(2).state_dict())
    assert sk.save(root / "step-3", state, base=root / "step-2").reused > 0
