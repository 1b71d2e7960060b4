"""Every example of the manual runs, and every link leads somewhere. docs/development.md has the rules."""

import io
import json
import os
import re
import shlex
import sys
import tomllib
from contextlib import chdir, redirect_stdout
from importlib import import_module

import pytest
import torch.distributed as dist

import shardkeep as sk
from shardkeep.backend import Defaults, register_plugin
from shardkeep.cli import main
from support import stage as staging
from support.hub import run_hub
from support.manual import FENCED, PAGES, ROOT, blocks_of
from support.ranks import RankPool

RUN = {"python", "sh", "console"}
PARSED = {"toml": tomllib.loads, "json": json.loads}
PROSE = {"text", "promql"}
TWO_RANKS = {"docs/peer-replication.md", "docs/transfer.md"}
OWN_PACKAGES = {"docs/ray.md", "docs/torchtitan.md"}
"""tests/trainers/test_examples.py runs these."""
TUTORIAL = ROOT / "plugins/shardkeep-sqlite"


@pytest.fixture(scope="module")
def ranks():
    """Examples register plugins and start threads, which the shared pool should not inherit."""
    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with run_hub() as hub:
        staging.publish_models(hub, tmp_path_factory.mktemp("hub"))
        yield hub


def run_page(rank, page, stage, hub_options):
    blocks = [block for block in blocks_of(page) if block.language in RUN]
    given = staging.names()
    with chdir(stage.folder), register_plugin(Defaults("hf", {"storage_options": hub_options})):
        stage.furnish("".join(block.text for block in blocks), given)
        # A page that starts with a whole program gets no help.
        first = next((block.text for block in blocks if block.language == "python"), "")
        namespace = {} if "import shardkeep as sk" in first else given
        for block in blocks:
            if block.language == "python":
                run_python(page, block, stage, namespace)
            elif block.language == "sh":
                for line in stage.moved(block.text).splitlines():
                    run_line(line)
            else:
                run_console(stage.moved(block.text))
    dist.barrier()
    return len(blocks)


def run_python(page, block, stage, namespace):
    if block.file and (TUTORIAL / block.file).exists():
        pass  # A quotation, which tests/conformance/test_examples.py holds to the tested package.
    elif block.file:
        (stage.folder / block.file).write_text(block.text)
        sys.path.insert(0, str(stage.folder))
        with register_plugin(import_module(block.file.removesuffix(".py"))):
            sys.path.pop(0)
    else:
        exec(compile("\n" * block.line + stage.moved(block.text), ROOT / page, "exec"), namespace)


def run_line(line, codes=(0,)):
    """The command runs in this process, since each start of it would import torch again."""
    for command in line.split(" && "):
        match shlex.split(command, comments=True):
            case []:
                pass
            case ["shardkeep", *arguments]:
                assert main(["--traceback", *arguments]) in codes, line
            case ["export", assignment]:
                os.environ.update([assignment.split("=", 1)])
                assert main(["backends", "memory://probe"]) == 0, line
            case ["make", target, *_]:
                assert re.search(rf"(?m)^{target}:", (ROOT / "Makefile").read_text()), line
            case ["pip", "install", *wanted]:
                for path, extras in re.findall(r"(?:^| )(\.[^ \[]*)(?:\[(.*?)\])?", " ".join(wanted)):
                    project = tomllib.loads((ROOT / path / "pyproject.toml").read_text())["project"]
                    assert all(e in project["optional-dependencies"] for e in re.findall(r"\w+", extras)), (
                        line
                    )
            case ["pytest", *arguments]:
                assert all((ROOT / word).exists() for word in arguments if "/" in word), line
            case ["torchrun", *arguments]:
                import_module("torch.distributed.run").parse_args(arguments)
            case _:
                pytest.fail(f"There is no way to run or check this line: {line}")


def run_console(text):
    def shape(output):
        return [re.sub(r"\d[\d.,]*", "0", line).split() for line in output.splitlines()]

    for command, shown in re.findall(r"(?ms)^\$ (.*?)\n(.*?)(?=^\$ |\Z)", text):
        with redirect_stdout(io.StringIO()) as output:
            run_line(command, codes=(0, 1))
        assert shape(output.getvalue()) == shape(shown), f"{command} prints:\n{output.getvalue()}"


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p not in OWN_PACKAGES and any(b.language in RUN for b in blocks_of(p))]
)
def test_the_examples_run(page, ranks, hub, tmp_path, monkeypatch, request):
    # Not by the names of the fixtures, which would repeat every page against MinIO.
    servers = [request.getfixturevalue(name) for name in ("s3", "gcs")]
    for name, value in (servers[0].environment | servers[1].environment).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
    stage = staging.Stage(tmp_path, {server.scheme: server.uri() for server in servers}, servers[0].endpoint)
    hub_options = {"endpoint": hub.endpoint, "cache_dir": str(tmp_path / "cache")}
    assert all(ranks.run(2 if page in TWO_RANKS else 1, run_page, page, stage, hub_options, timeout=240))


@pytest.mark.parametrize("page", PAGES)
def test_no_block_is_left_out(page):
    for block in blocks_of(page):
        assert block.language in {*RUN, *PARSED, *PROSE}, f"Name the language at line {block.line}."
        PARSED.get(block.language, str)(block.text)


def prose_of(path):
    return FENCED.sub("", path.read_text())


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", prose_of(ROOT / page)):
        target = (ROOT / page).parent / name if name else ROOT / page
        headings = re.findall(r"(?m)^#+ (.*)", prose_of(target)) if anchor and target.exists() else []
        anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        if not target.exists() or (anchor and anchor not in anchors):
            broken.append(f"{name}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES if page.startswith("docs/") and f"]({page})" not in readme] == []


def test_the_api_pages_have_every_name():
    text = "".join((ROOT / "docs" / page).read_text() for page in ("api.md", "state.md"))
    assert [name for name in sk.__all__ if not re.search(rf"`(sk\.)?{name}\b", text)] == []
