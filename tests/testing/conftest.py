import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

EXAMPLES = Path(__file__).parents[2] / "docs/examples"


@pytest.fixture(scope="session")
def flat():
    return SimpleNamespace(**runpy.run_path(EXAMPLES / "shardkeep_flat.py"))


@pytest.fixture(scope="session")
def twice():
    return SimpleNamespace(**runpy.run_path(EXAMPLES / "shardkeep_twice.py"))


@pytest.fixture(scope="session")
def deflate():
    return SimpleNamespace(**runpy.run_path(EXAMPLES / "shardkeep_deflate.py"))
