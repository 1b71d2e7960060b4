"""`annotate`, `hold`, `follow`, `copy` and `drop`."""

import json
import sys

import pytest

import shardkeep as sk
from support.steps import fill, folders


@pytest.fixture
def root(tmp_path):
    fill(tmp_path / "run", [1, 2, 3])
    return tmp_path / "run"


def test_annotate_feeds_ls_and_prune(run, root):
    assert run("annotate", root, 1, "--metric", "val/loss=0.5", "--json").json["metrics"] == {"val/loss": 0.5}
    assert run("annotate", root, 2, "--pin").out.endswith("step-2: pinned\n")
    assert [row.rpartition(" ")[2] for row in run("ls", root).rows[1:3]] == ["val/loss=0.5", "pinned"]
    run("prune", root, "--keep-best", 1, "--metric", "val/loss", "--yes")
    assert folders(root) == [1, 2, 3]
    assert run("prune", root, "--delete", 2, "--yes").code == 0 and folders(root) == [1, 3]


@pytest.mark.parametrize("arguments, code", [((1,), 2), ((1, "--metric", "loss"), 2), ((9, "--pin"), 3)])
def test_annotate_refuses(run, root, arguments, code):
    assert run("annotate", root, *arguments).code == code


def test_hold_lasts_as_long_as_its_command(run, root):
    prune = [sys.executable, "-m", "shardkeep", "prune", root, "--keep-last", 1, "--yes"]
    assert run("hold", root, 1, "--", *prune).code == 0 and folders(root) == [1, 3]
    assert run("hold", root, 1, "--", "sh", "-c", "exit 9").code == 9
    assert "Cannot run" in run("hold", root, 1, "--", root / "absent").err
    assert not any(step["held"] for step in run("ls", root, "--json").json["steps"])


def test_follow_prints_steps_or_runs_a_command(run, root, tmp_path):
    lines = run("follow", root, "--after", 1, "--idle", 0.01, "--json").out.splitlines()
    assert [json.loads(line)["step"] for line in lines] == [2, 3]
    script = f"echo {{step}} {{uri}} >> {tmp_path}/seen; test {{step}} != 2"
    assert run("follow", root, "--", "sh", "-c", script).code == 1
    assert (tmp_path / "seen").read_text() == "".join(f"{n} file://{root}/step-{n}\n" for n in (1, 2))


def test_copy_and_drop(run, root, s3):
    options = [f"--dst-option=storage_options.{name}={value}" for name, value in s3.storage_options.items()]
    assert run("drop", root, 1, "run").code == 0
    uri = s3.uri()
    assert run("copy", root, uri, *options, "--json").json == {"copied": [1, 2, 3]}
    assert sk.read(f"{uri}/step-1", options=s3.options).keys() == {"w", "step"}
    sk.delete(root / "step-1")
    assert run("copy", root, uri, *options, "--mirror").out.startswith("Copied 0 steps")
    assert [info.step for info in sk.Run(uri, options=s3.options).steps()] == [2, 3]
