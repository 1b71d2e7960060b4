import pytest

from shardkeep.background.saver import default_saver
from support import gated


@pytest.fixture
def gate(tmp_path):
    with gated.installed(tmp_path) as gate:
        yield gate


@pytest.fixture(autouse=True)
def fresh_saver():
    """No test inherits another's buffers, process or errors."""
    yield
    default_saver().close()
    default_saver.cache_clear()
