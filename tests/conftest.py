import pytest
from hypothesis import settings

from shardkeep.background.saver import default_saver

pytest_plugins = ["support.servers", "support.ranks"]
# These need large libraries or much time, and run only when the folder is named.
collect_ignore = ["architectures", "libraries", "trainers"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_saver():
    """No test inherits another's buffers, process or errors."""
    yield
    default_saver().close()
    default_saver.cache_clear()
