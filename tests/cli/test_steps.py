"""ls and prune."""

import os
import time

import pytest
import torch

import shardkeep as sk
from shardkeep.backend import BackendError, StoreBackend, register_plugin
from shardkeep_backends.stores.filesystem import FileStore
from support.faults import faulty, files

STATE = {"weight": torch.ones(1000)}


@pytest.fixture
def root(tmp_path):
    """Steps 10 (pinned) to 50, an hf step 5, a stale save at 15 and a fresh one at 60."""
    with sk.Checkpointer(tmp_path) as checkpointer:
        for step, loss in [(10, 5), (15, 5), (20, 1), (30, 3), (40, 4), (50, 2), (60, 2)]:
            checkpointer.save(step, STATE, {"loss": loss}, pin=step == 10)
    for step in (15, 60):
        (tmp_path / f"step-{step}/shardkeep.json").unlink()
    for file in (tmp_path / "step-15").rglob("*"):
        os.utime(file, (0, time.time() - 2 * 24 * 3600))
    sk.save(f"hf+file://{tmp_path}/step-5", STATE)
    (tmp_path / "train.log").write_text("")
    return tmp_path


def steps_with(outcome, **facts):
    return [row["step"] for row in outcome.json["steps"] if facts.items() <= row.items()]


def test_ls_shows_steps_sizes_times_and_incomplete_saves(run, root):
    outcome = run("ls", root, "--json")
    assert steps_with(outcome, status="committed") == [5, 10, 20, 30, 40, 50]
    assert steps_with(outcome, status="incomplete") == [15, 60]
    assert steps_with(outcome, format="hf") == [5]
    for row in outcome.json["steps"]:
        assert 4000 < row["bytes"] < 6000
        assert abs(time.time() - row["time"] - (row["step"] == 15) * 2 * 24 * 3600) < 600
    rows = run("ls", root).rows
    assert rows[2].startswith("10 committed native 4.") and rows[2].endswith("pinned loss=5")
    assert rows[-1] == "Also there: train.log"


def test_ls_shows_damage_and_rollbacks(run, root):
    (root / "step-20/shardkeep.json").write_text("{")
    assert run("ls", root / "step-20").rows[1].startswith(". damaged")
    with sk.Checkpointer(root) as checkpointer:
        checkpointer.restore(dict(STATE), step=30)
        checkpointer.save(35, STATE)
    outcome = run("ls", root, "--json")
    assert (steps_with(outcome, status="damaged"), steps_with(outcome, superseded=True)) == ([20], [40, 50])


def test_ls_takes_one_checkpoint_a_read_only_store_or_nothing(run, root):
    sk.save(f"torch+file://{root}/one.pt", STATE)
    assert run("ls", root / "step-10").rows[1].startswith(". committed native")
    assert run("ls", root / "one.pt", "--json").json["steps"][0]["bytes"] == (root / "one.pt").stat().st_size
    with register_plugin(StoreBackend(["archive"], FileStore, read_only=True)):
        assert len(run("ls", f"archive://{root}", "--json").json["steps"]) == 8
        assert run("prune", f"archive://{root}", "--keep-last", 1, "--yes").code == 6
    assert run("ls", root / "absent").code == run("prune", root / "step-10").code == 3


def test_prune_is_a_dry_run_unless_confirmed(run, root):
    (root / "step-30/notes.txt").write_text("Somebody else's.")
    before, rules = files(root), ["--keep-last", 1, "--keep-best", 1, "--metric", "loss"]
    assert steps_with(run("prune", root, *rules, "--json"), action="would_delete") == [15, 30, 40]
    assert run("prune", root, *rules).rows[-1].startswith("A dry run: --yes would delete 3 steps of 8 (1")
    assert files(root) == before
    assert steps_with(run("prune", root, *rules, "--yes", "--json"), action="deleted") == [15, 30, 40]
    gone = ("step-15/", "step-30/shardkeep", "step-40/")
    assert files(root) == [name for name in before if not name.startswith(gone)]


@pytest.mark.parametrize(
    ("rules", "doomed"),
    [
        ([], [15]),
        (["--keep-every", 20, "--pinned", 15], [30]),
        (["--keep-best", 2, "--metric", "loss", "--mode", "max", "--pinned", 30], [15, 20]),
        (["-o", "stale_after=0.001"], [15, 60]),
    ],
)
def test_prune_follows_the_checkpointers_rules(run, root, rules, doomed):
    assert steps_with(run("prune", root, *rules, "--json"), action="would_delete") == doomed


def test_prune_deletes_nothing_on_a_slip(run, root):
    before = files(root)
    for rules in (
        ["--keep-best", 1, "--metric", "los"],
        ["--keep-last", 0],
        ["--keep-last", 1, "--pinned", 31],
    ):
        assert run("prune", root, *rules, "--yes").code == 2
    assert files(root) == before


def test_prune_goes_on_after_a_step_that_it_cannot_delete(run, root):
    refusals = iter([BackendError("Denied.")])

    def refuse_once(operation, key):
        if operation == "delete" and (error := next(refusals, None)):
            raise error

    with faulty(refuse_once):
        outcome = run("prune", f"faulty://{root}", "--keep-last", 2, "--yes", "--json")
    assert (outcome.code, outcome.err) == (6, "shardkeep: error: Denied.\n")
    assert (steps_with(outcome, action="failed"), steps_with(outcome, action="deleted")) == ([20], [15, 30])


def test_a_root_names_its_latest_step(run, tmp_path):
    with sk.Checkpointer(root := tmp_path / "run") as steps:
        for step in (1, 2):
            steps.save(step, {"w": torch.full((4,), float(step))}, {"loss": step})
    assert run("inspect", root, "--json").json["uri"].endswith("step-2")
    assert run("verify", f"{root}/min:loss", "--json").json["uri"].endswith("step-1")
    assert run("convert", root, tmp_path / "copy", "--average", f"{root}/min:loss").code == 0
    assert sk.read(tmp_path / "copy")["w"].tolist() == [1.5] * 4
    assert [run("diff", f"{root}/latest", root / f"step-{n}").code for n in (1, 2)] == [1, 0]


def test_delete(run, tmp_path):
    sk.save(tmp_path / "one", {"step": 1})
    assert [run("delete", tmp_path / "one").code for _ in range(2)] == [0, 3]
    assert not (tmp_path / "one").exists()
