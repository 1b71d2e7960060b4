"""The versions that pyproject.toml allows and the README names are the ones that are tested."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from support.manual import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECLARED = [PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()]
ALLOWED = {r.name: r.specifier for group in DECLARED for r in map(Requirement, group)}
SETS = re.findall(r"(\w+)\) python=(\S+) torch=(\S+)", (ROOT / ".ci/environment").read_text())


def pins(file):
    return dict(re.findall(r"(?m)^(\w+)==(\S+)", (ROOT / file).read_text()))


def test_each_lower_bound_is_in_the_oldest_set():
    [(python, torch)] = [versions for name, *versions in SETS if name == "oldest"]
    tested = pins("requirements-oldest.txt") | {"torch": torch}
    bounds = {name: s.version for name, allowed in ALLOWED.items() for s in allowed if s.operator == ">="}
    assert {name: Version(Version(bounds[name]).base_version) for name in ALLOWED} == {
        name: Version(tested[name]) for name in ALLOWED
    }
    assert PROJECT["requires-python"] == f">={python}"


@pytest.mark.parametrize(
    "build", ["2.7.0a0+79aa17489c.nv25.04", "2.8.0a0+5228986c39.nv25.06", "2.9.1+rocm6.4"]
)
def test_a_vendors_torch_is_accepted(build):
    assert ALLOWED["torch"].contains(build)


def test_the_readme_names_the_tested_sets():
    rows = re.findall(r"(?m)^\| (\w+) \| (3\.\d+) \| (\S+) \|", (ROOT / "README.md").read_text())
    assert sorted(rows) == sorted([*SETS, ("usual", "3.11", pins("requirements-torch.txt")["torch"])])
