import pytest

from support import gated


@pytest.fixture
def gate(tmp_path):
    with gated.installed(tmp_path) as gate:
        yield gate
