"""A checkpoint written under any set of versions loads under the others. `make matrix` installs the sets."""

import subprocess
import sys

import pytest

from support.manual import ROOT

pytestmark = [pytest.mark.matrix, pytest.mark.timeout(1200)]
PYTHONS = {name: ROOT / ".tools" / name / "bin/python" for name in ("oldest", "middle", "newest")}
PYTHONS["usual"] = sys.executable


def run(name, *arguments):
    command = [PYTHONS[name], "-m", "matrix.checkpoints", *arguments]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # Some builds of gloo print to stdout too.
    return [word for word in done.stdout.split() if word in PYTHONS]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    for name in PYTHONS:
        run(name, "write", folder / name)
    return folder


@pytest.mark.parametrize("reader", PYTHONS)
def test_it_loads_what_the_others_wrote(written, reader):
    others = [name for name in PYTHONS if name != reader]
    assert run(reader, "read", *(written / name for name in others)) == others
