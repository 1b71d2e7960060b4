import os

import pytest

from support.ranks import RankPool

# Ray reads these when it is imported. It then listens on the loopback interface, and sends no usage report.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0", GLOO_SOCKET_IFNAME="lo")
os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.1"


@pytest.fixture(scope="module")
def ranks():
    """A framework changes global state, which the shared pool should not inherit."""
    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.getbasetemp() / "datasets"))
