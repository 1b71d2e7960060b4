import pytest

from support.ranks import RankPool


@pytest.fixture(scope="module")
def ranks():
    """A framework changes global state, which the shared pool should not inherit."""
    pool = RankPool()
    yield pool
    pool.close()
