"""A wheel and a git URL each install outside the checkout, with no extras, and run the quick start."""

import email
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support.manual import ROOT, blocks_of

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
WITHOUT_EXTRAS = """
import sys

assert sk.__file__.startswith(sys.prefix), sk.__file__
assert sk.dcp.StorageWriter and not hasattr(sk, "dpc")
for format in ("hf", "dcp", "torch"):
    sk.convert("run/step-120", f"{format}+file://{format}", subtree="model")
    assert torch.equal(sk.read(format)["weight"], model.weight)
for scheme, extra, client in [("s3", "s3", "s3fs"), ("gs", "gcs", "gcsfs"), ("hf", "hf", "huggingface_hub")]:
    assert importlib.util.find_spec(client) is None
    try:
        sk.load(f"{scheme}://some/where", state)
    except sk.BackendError as error:
        print(f'pip install "shardkeep[{extra}]"' in str(error) or error)
"""


def run(*command, cwd=None):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH" and not k.startswith("GIT_")}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    run(sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments)


def needed(requirements, extras=(), found=None):
    """The installed distributions that these requirements lead to."""
    found = {} if found is None else found
    for wanted in map(Requirement, requirements):
        applies = not wanted.marker or any(wanted.marker.evaluate({"extra": e}) for e in ("", *extras))
        if applies and (key := (wanted.name, *wanted.extras)) not in found:
            found[key] = distribution(wanted.name)
            needed(found[key].requires or (), wanted.extras, found)
    return found.values()


def environment_in(folder):
    """A new environment with the declared dependencies and nothing else. Links spare installing torch."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for dependency in needed(PROJECT["dependencies"]):
        listed = dependency.read_text("RECORD").splitlines()
        for top in {line.split(",")[0].split("/")[0] for line in listed} - {"..", "__pycache__"}:
            if not (site / top).is_symlink():
                (site / top).symlink_to(dependency.locate_file(top))
    return folder / "bin"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The files that a clone would have, as they are now."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("core", "backends"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Everything"]):
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    pip("wheel", "--no-deps", "--wheel-dir", folder, repository)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_both_packages_and_nothing_else(wheel, repository):
    info = f"shardkeep-{PROJECT['version']}.dist-info"
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.startswith(info)}
        metadata = email.message_from_bytes(archive.read(f"{info}/METADATA"))
    tops = [repository / "core", repository / "backends"]
    assert names == {str(file.relative_to(top)) for top in tops for file in top.rglob("*") if file.is_file()}
    assert {"shardkeep/py.typed", "shardkeep_backends/py.typed"} <= names
    assert wheel.name.endswith("-py3-none-any.whl")
    assert metadata.get_all("Provides-Extra") == ["azure", "gcs", "hf", "s3", "zstd"]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installation_runs_the_quick_start(source, wheel, repository, tmp_path):
    programs = environment_in(tmp_path / "environment")
    # From the wheel, pip must find every requirement met. A build needs the index, for the build backend.
    wanted = ["--no-index", wheel] if source == "wheel" else ["--no-deps", f"git+{repository.as_uri()}"]
    pip("--python", programs / "python", "install", "--no-compile", *wanted)
    quick_start = next(block.text for block in blocks_of("README.md") if block.language == "python")
    program = f"import importlib.util\n{quick_start}{WITHOUT_EXTRAS}"
    assert run(programs / "python", "-c", program, cwd=tmp_path).split() == ["120", "True", "True", "True"]
    assert "weight" in run(programs / "shardkeep", "inspect", "run/step-120", cwd=tmp_path)
