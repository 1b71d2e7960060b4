import pytest

from support import gated
from support.held import held_store


@pytest.fixture
def gate(tmp_path):
    with gated.installed(tmp_path) as gate:
        yield gate


@pytest.fixture
def store():
    with held_store() as control:
        yield control
