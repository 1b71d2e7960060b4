"""Shardkeep and its extras can be installed beside other libraries. Only package metadata is fetched."""

import re
import subprocess
import sys

import pytest

from support.manual import ROOT

pytestmark = pytest.mark.matrix
TARGET = ["--python-version=3.12", "--python-platform=x86_64-manylinux_2_39"]


def resolve(requirement, *arguments):
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--no-header", *TARGET, *arguments]
    done = subprocess.run(command, input=requirement, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return re.findall(r"(?m)^\S+==\S+", done.stdout)


@pytest.mark.parametrize(
    "library",
    [
        *("torchtitan", "lightning", "vllm"),
        *("datasets==4.0.0", "datasets==4.*", "datasets"),
        *("transformers==4.57.*", "transformers==5.0.0", "transformers"),
    ],
)
def test_all_extras_resolve_beside(library):
    # Find the newest matching release first, or a conflict would only make the resolver pick an older one.
    [release] = resolve(library, "--no-deps")
    chosen = resolve(release, str(ROOT / "pyproject.toml"), "--all-extras")
    print(
        *(pin for pin in chosen if re.match(r"(torch|s3fs|gcsfs|huggingface-hub)==", pin)), "beside", release
    )
    assert release in chosen
    assert {"s3fs", "gcsfs", "adlfs", "huggingface-hub"} <= {pin.partition("==")[0] for pin in chosen}
