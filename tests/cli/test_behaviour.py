"""What all subcommands share, and `backends`."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import shardkeep as sk
from shardkeep.backend import Alias, Defaults, Option, StoreBackend, parse_text, register_plugin
from shardkeep.cli import main
from shardkeep.cli.exits import Exit
from shardkeep.cli.settings import options_from

HOSTILE = "[red]x[/]\x1b]0;title\x07\x9b2J\u202e\nforged"
SHOWN = r"[red]x[/]\x1b]0;title\x07\x9b2J\u202e\nforged"
COMMAND = [sys.executable, "-m", "shardkeep"]


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        (["inspect"], 2, "Missing argument"),
        (["insect", "x"], 2, "No such command"),
        (["ls", "x", "--jsn"], 2, "--json"),
        (["inspect", "x", "-o", "hunter2"], 2, "name=value"),
        (["inspect", "x", "-o", "threads=hunter2"], 2, "'threads' must be a whole number"),
        (["inspect", "x", "-o", "thread=1"], 2, "Did you mean 'threads'"),
        (["inspect", "absent", "--json"], 3, "no committed checkpoint"),
        (["inspect", "damaged"], 4, "shardkeep.json"),
        (["convert", "saved", "damaged"], 5, "--overwrite"),
        (["convert", "saved", "hf+file://out"], 2, "other"),
        (["verify", "s33://x"], 6, "Did you mean 's3'"),
        (["inspect", "buggy://x"], 7, "ZeroDivisionError"),
        (["ls", "buggy://x"], 7, "ZeroDivisionError"),
    ],
)
def test_an_error_is_one_line_with_its_exit_code(run, tmp_path, monkeypatch, arguments, code, text):
    monkeypatch.chdir(tmp_path)
    sk.save("saved", {"one": sk.PerRank(1), "other": sk.PerRank(2)})
    Path("damaged").mkdir()
    Path("damaged/shardkeep.json").write_text("{")
    with register_plugin(StoreBackend(["buggy"], lambda context: 1 / 0)):
        outcome = run(*arguments)
    assert (outcome.code, outcome.out) == (code, "")
    assert re.fullmatch(r"shardkeep: error: .*\n", outcome.err) and text in outcome.err
    assert "hunter2" not in outcome.err and r"\n" not in outcome.err


def test_a_traceback_can_be_asked_for(tmp_path):
    with pytest.raises(sk.CheckpointNotFoundError):
        main(["--traceback", "inspect", str(tmp_path)])
    with pytest.raises(sk.CheckpointNotFoundError):
        main(["inspect", str(tmp_path), "--traceback"])


def test_a_slip_points_at_the_subcommands_help(run):
    assert run("ls", "somewhere", "-x").err.endswith("-x. See shardkeep ls --help.\n")
    assert "--keep-last" in run("prune", "-h").out
    assert "--keep-best 2 --metric loss" in run("prune", "somewhere", "--keep-best", 1).err


def test_a_name_that_only_looks_like_a_format_gets_a_warning(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sk.save("source", {"weight": torch.ones(1)})
    for name in ("model.pt", "hf+export", "file://model.safetensors"):
        assert "is a folder in the native format" in run("convert", "source", name).err
    for name in ("copy", "torch+file://other.pt", "native+file://meant.pt"):
        assert run("convert", "source", name).err == ""


def test_every_exit_code_is_documented():
    page = (Path(__file__).parents[2] / "docs/command.md").read_text()
    assert [code for code in Exit if f"| {code.value} |" not in page] == []


def test_text_from_a_checkpoint_is_only_text(run, tmp_path):
    with sk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {HOSTILE: torch.tensor([torch.nan])}, {HOSTILE: 1})
        checkpointer.save(2, {"value": HOSTILE})
    one, two = tmp_path / "step-1", tmp_path / "step-2"
    for arguments in (
        ["ls", tmp_path],
        ["inspect", one],
        ["verify", one, "--finite"],
        ["diff", one, two],
        ["convert", one, tmp_path / "out", "--subtree", "absent"],
    ):
        for flags in ([], ["--json"]):
            outcome = run(*arguments, *flags)
            printed = outcome.out + outcome.err
            assert printed.replace("\n", "").isprintable() and "\nforged" not in printed
            assert flags or SHOWN in printed
    assert run("inspect", one, "--json").json["entries"][0]["key"] == HOSTILE


def test_help_ls_and_inspect_do_without_torch(tmp_path):
    sk.save(tmp_path / "step-1", {"weight": torch.ones(3), "step": 1})
    script = Path(sys.executable).with_name("shardkeep")
    for command, text in [
        ([script, "--help"], "prune"),
        ([*COMMAND, "ls", tmp_path], "committed"),
        ([*COMMAND, "inspect", tmp_path / "step-1"], "float32"),
    ]:
        environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
        done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert text in done.stdout and "typer" in imported and not imported & {"torch", "numpy"}


def test_a_closed_pipe_is_no_error(tmp_path):
    sk.save(tmp_path, {"step": 1})
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, "inspect", tmp_path], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    "arguments",
    [
        "verify step-1",
        "verify step-1 --finite",
        "diff step-1 step-2",
        "convert step-1 out",
        "prune . --keep-last 1 --yes",
    ],
)
def test_long_work_shows_a_bar_only_on_a_terminal(run, tmp_path, monkeypatch, arguments):
    def prepare(name):
        for step in (1, 2):
            sk.save(tmp_path / name / f"step-{step}", {"weight": torch.ones(1000)})
        monkeypatch.chdir(tmp_path / name)

    prepare("piped")
    assert run(*arguments.split()).err == ""
    prepare("terminal")
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    with open(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        outcome = run(*arguments.split(), "--json")
    drawn = b""
    with suppress(OSError):
        while piece := os.read(ours, 1 << 16):
            drawn += piece
    os.close(ours)
    assert outcome.code == 0 and outcome.json and b"100%" in drawn


def test_dotted_options_build_a_mapping():
    assignments = ['s={"a": 1}', "s.port=21", 's.pin="21"', "s.v=1.10", "s.url=http://h/?a=b", "s.c.on=true"]
    assert options_from(assignments) == {
        "s": {"a": 1, "port": 21, "pin": "21", "v": "1.10", "url": "http://h/?a=b", "c": {"on": True}}
    }


def test_backends_shows_packages_options_and_their_sources(run, monkeypatch):
    monkeypatch.setenv("SHARDKEEP_REPLICAS", "2")
    monkeypatch.setenv("SHARDKEEP_VAULT_TOKEN", "hunter2")
    site = [
        Alias("team", "s3://bucket/runs", {"storage_options": {"pin": "hunter2"}}),
        Defaults("s3", {"threads": 32}),
        StoreBackend(["vault", "memory"], None, [Option("vault_token", parse_text, None, "Opens it.")]),
    ]
    with register_plugin(site, "site"):
        text, listed = run("backends"), run("backends", "--json")
        chosen = run("backends", "hf+team://run", "-o", "storage_options.key=hunter2", "--json")
    rows = {(row["kind"], row["name"]): row for row in listed.json["backends"]}

    def options(row):
        return {option["name"]: (option["value"], *option["sources"]) for option in row["options"]}

    assert rows["format", "hf"]["package"] == rows["dequantizer", "fp8"]["package"] == "shardkeep"
    assert options(rows["layer", "peer"])["replicas"] == (2, "SHARDKEEP_REPLICAS")
    assert options(rows["layer", "peer"])["repair"] == (True, "default")
    assert options(rows["store", "s3"])["threads"] == (32, "the defaults of site for s3")
    assert "shardkeep:memory and site" in rows["store", "memory"]["error"]
    assert chosen.json["uri"] == "s3://bucket/runs/run" and chosen.json["format"]["name"] == "hf"
    assert options(chosen.json)["storage_options"][1:] == ("the call", "the alias team:// of site")
    assert "alias team:// -> s3://bucket/runs (site)" in text.rows
    assert "vault_token (hidden) SHARDKEEP_VAULT_TOKEN Opens it." in text.rows
    assert "hunter2" not in text.out + listed.out + chosen.out
