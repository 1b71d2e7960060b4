"""A real Checkpointer, and a real scrape. Nothing here imports the plugin: installing it is enough."""

import subprocess
import sys
import time
from collections import Counter
from http.client import HTTPConnection

import pytest
import torch
from prometheus_client import start_http_server
from prometheus_client.parser import text_string_to_metric_families

import shardkeep as sk

STATE = {"weight": torch.ones(1000)}


@pytest.fixture
def scrape():
    server, _ = start_http_server(0, "127.0.0.1")

    def scrape():
        connection = HTTPConnection("127.0.0.1", server.server_port, timeout=30)
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
        connection.close()
        return Counter(
            {
                (sample.name.removeprefix("shardkeep_"), *sorted(sample.labels.values())): sample.value
                for family in families
                for sample in family.samples
            }
        )

    yield scrape
    server.shutdown()
    server.server_close()


def test_saves_prunes_and_restores_are_exported(tmp_path, scrape):
    before, start = scrape(), time.time()
    durable = sk.Tier(tmp_path / "durable", every_steps=20)
    with sk.Checkpointer(tmp_path / "main", keep_last=1, durable=durable) as checkpointer:
        for step in (10, 20, 30):
            checkpointer.save(step, STATE)
            checkpointer.wait()
    with sk.Checkpointer(tmp_path / "main") as checkpointer:
        assert checkpointer.restore(dict(STATE)) == 30
    after = scrape()
    added = after - before
    assert added["events_total", "0", "main", "staged"] == 3
    assert added["events_total", "0", "committed", "main"] == 3
    assert added["events_total", "0", "committed", "durable"] == 1
    assert added["events_total", "0", "main", "pruned"] == 2
    assert added["events_total", "0", "main", "restored"] == 1
    assert added["bytes_total", "0", "committed", "main"] >= 3 * 4000
    assert added["duration_seconds_count", "0", "committed", "main"] == 3
    assert 0 < added["duration_seconds_sum", "0", "committed", "main"] < time.time() - start
    assert after["last_step", "0", "committed", "main"] == 30
    assert after["last_step", "0", "committed", "durable"] == 20
    assert start <= after["last_timestamp_seconds", "0", "committed", "main"] <= time.time()
    assert ("failures_total", "0", "durable", "save") in after
    assert not added["failures_total", "0", "main", "save"]


def test_a_failed_save_counts_as_nothing_else(tmp_path, scrape):
    (tmp_path / "step-1").write_text("A file is in the way.")
    before = scrape()
    with pytest.raises(sk.CheckpointError), sk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, STATE)
    added = scrape() - before
    assert added["failures_total", "0", "main", "save"] == 1
    assert not added["events_total", "0", "committed", "main"]


def test_loading_the_plugin_does_not_import_the_client():
    code = "import sys, shardkeep_prometheus; assert 'prometheus_client' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
