"""When a Checkpointer saves, what it refuses, and what it tells."""

import logging
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import shardkeep as sk
from shardkeep.backend import Alias, hookimpl
from shardkeep.registry.plugins import registry
from support import gated
from support.steps import fill, folders, resume, state_at


def test_steps_are_committed_ones_in_numeric_order(gate):
    with sk.Checkpointer(gate.uri("run")) as ckpt:
        assert ckpt.restore(state_at(0)) is None and ckpt.steps() == [] and ckpt.restored is None
        for step in (0, np.int64(9), torch.tensor(10)):
            assert ckpt.save(step, state_at(int(step)))
        ckpt.wait()
        with gate.holding("put", "shardkeep.json"):
            ckpt.save(100, state_at(100))
            gate.await_arrival()
            assert ckpt.steps() == [0, 9, 10]
    assert ckpt.steps() == [0, 9, 10, 100]
    assert sk.read(gate.uri("run/step-9"))["step"] == 9
    with pytest.raises(sk.CheckpointError, match="is closed"):
        ckpt.save(101, state_at(101))


@pytest.mark.parametrize("store", ["memory", "s3", "gcs"])
def test_on_other_stores(request, store):
    server = None if store == "memory" else request.getfixturevalue(store)
    root, options = (server.uri("run"), server.options) if server else ("memory://steps/run/", None)
    fill(root, [1, 2, 3], keep_last=2, options=options)
    assert sk.Checkpointer(root, options=options).steps() == [2, 3]
    assert resume(root, options=options) == (3, 0)
    if server:
        assert not [name for name in server.filesystem().find(root) if "step-1" in name]


def test_a_root_that_is_an_alias_keeps_the_options_of_the_alias(gate, s3):
    class Site:
        @hookimpl
        def shardkeep_backends(self):
            return [Alias("team", prefix, options=s3.options)]

    prefix = s3.uri()
    registry().register(Site(), "site")
    fill("team://run", [1, 2], keep_last=1)
    assert resume("team://run") == resume(f"{prefix}/run", options=s3.options) == (2, 0)


def test_a_relative_root_stays_where_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with sk.Checkpointer("run #1", keep_last=1) as ckpt:
        monkeypatch.chdir("/")
        ckpt.save(1, state_at(1))
        ckpt.save(2, state_at(2))
    assert folders(tmp_path / "run #1") == [2]


@pytest.mark.parametrize(("calls", "saved"), [(range(1, 26), [10, 20]), (range(0, 36, 7), [0, 14, 21, 35])])
def test_an_interval_by_steps(tmp_path, calls, saved):
    with sk.Checkpointer(tmp_path, every_steps=10) as ckpt:
        assert [step for step in calls if ckpt.save(step, state_at(step))] == saved
        assert ckpt.save(37, state_at(37), force=True)
    assert ckpt.steps() == [*saved, 37]


def test_an_interval_by_seconds(tmp_path):
    with sk.Checkpointer(tmp_path, every_seconds=0.5) as ckpt:
        assert not ckpt.save(1, state_at(1))
        time.sleep(0.5)
        assert ckpt.save(2, state_at(2)) and not ckpt.save(3, state_at(3))


def test_without_a_restore_a_step_must_be_above_the_newest(tmp_path):
    fill(tmp_path, [10, 20])
    with sk.Checkpointer(tmp_path, every_steps=10, keep_last=1) as ckpt:
        for step in (1, 10, 20):
            with pytest.raises(sk.CheckpointExistsError, match=r"newest step there is 20.*restore"):
                ckpt.save(step, state_at(step, run=1))
        assert folders(tmp_path) == [10, 20]
        ckpt.save(30, state_at(30))
        for step in (30, 25):
            with pytest.raises(sk.CheckpointExistsError, match="newest step there is 30"):
                ckpt.save(step, state_at(step, run=1), force=True)
    assert resume(tmp_path) == (30, 0)


def test_a_failed_save_is_raised_by_the_next_and_may_be_tried_again(gate):
    with sk.Checkpointer(gate.uri("run"), keep_last=1) as ckpt:
        ckpt.save(1, state_at(1))
        with gate.failing("put", "step-2"):
            ckpt.save(2, state_at(2))
            with pytest.raises(sk.BackendError, match=r"(?s)step-2 failed.*Step 3 was not saved"):
                ckpt.save(3, state_at(3))
        assert ckpt.steps() == [1]
        ckpt.save(2, state_at(2))
    assert folders(gate.folder / "run") == [2]


def test_wait_and_close_raise_a_failure_but_hide_no_other_error(gate):
    with gate.failing("put"):
        ckpt = sk.Checkpointer(gate.uri("run"))
        for finish in (ckpt.wait, ckpt.close):
            ckpt.save(1, state_at(1))
            with pytest.raises(sk.BackendError, match="step-1 failed"):
                finish()
        ckpt.close()
        with pytest.raises(ZeroDivisionError) as caught, sk.Checkpointer(gate.uri("run")) as ckpt:
            ckpt.save(1, state_at(1))
            raise ZeroDivisionError
    assert "step-1 failed" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"keep_last": 0}, "keep_last must be"),
        ({"keep_every": 2.5}, "keep_every must be"),
        ({"keep_best": 1}, "keep_best and metric go together"),
        ({"keep_best": 1, "metric": "loss", "mode": "low"}, "mode must be"),
        ({"pinned": 5}, "pinned must be"),
        ({"pinned": ["5"]}, "A step must be"),
        ({"every_steps": True}, "every_steps must be"),
        ({"every_seconds": float("nan")}, "every_seconds must be"),
        ({"durable": "s3://bucket"}, "durable must be a Tier"),
        ({"timeout": 0}, "timeout must be"),
        ({"options": {"executer": "thread"}}, "Did you mean 'executor'"),
    ],
)
def test_bad_settings_are_refused_at_once(tmp_path, keywords, message):
    with pytest.raises(sk.CheckpointError, match=message):
        sk.Checkpointer(tmp_path, **keywords)


def test_bad_steps_metrics_and_formats_are_refused(tmp_path):
    with pytest.raises(sk.CheckpointError, match="cannot keep its steps in the torch format"):
        sk.Checkpointer(f"torch+file://{tmp_path}")
    with sk.Checkpointer(tmp_path) as ckpt:
        for step in (-1, 1.0, "3", True, state_at(1), 10**18):
            with pytest.raises(sk.CheckpointError, match="A step must be"):
                ckpt.save(step, state_at(1))
        for metrics in (0.5, {"loss": "0.5"}, {"loss": torch.ones(2)}, {1: 0.5}):
            with pytest.raises(sk.CheckpointError, match="metrics must"):
                ckpt.save(1, state_at(1), metrics)
    assert folders(tmp_path) == []


def test_events_go_to_observers_and_to_the_log(gate, caplog):
    caplog.set_level(logging.INFO, "shardkeep")
    with sk.Checkpointer(gate.uri("run"), keep_last=1) as ckpt:
        for step in (1, 2):
            ckpt.save(step, state_at(step))
            ckpt.wait()
        with gate.failing("put"), pytest.raises(sk.BackendError):
            ckpt.save(3, state_at(3))
            ckpt.wait()
        ckpt.restore(state_at(0))
    story = "staged 1, committed 1, staged 2, committed 2, pruned 1, staged 3, failed 3, restored 2"
    assert ", ".join(f"{event.kind} {event.step}" for event in gated.events) == story
    for event in gated.events:
        assert (event.uri, event.tier, event.rank) == (gate.uri(f"run/step-{event.step}"), "main", 0)
        if event.kind == "failed":
            assert isinstance(event.error, sk.BackendError) and event.action == "save"
        else:
            assert event.bytes >= 1200 and event.seconds > 0
    assert [record.event for record in caplog.records] == gated.events
    assert [record.levelname for record in caplog.records].count("ERROR") == 1
    assert ckpt.restored == gated.events[-1]


def test_an_observer_that_raises_stops_nothing(gate, caplog):
    class Broken:
        @hookimpl
        def shardkeep_event(self, event):
            raise RuntimeError("no")

    registry().register(Broken(), "broken")
    fill(gate.uri("run"), [1, 2], keep_last=1)
    assert folders(gate.folder / "run") == [2] and len(gated.events) == 5
    assert "The observer broken failed on a staged event" in caplog.text


def test_listing_and_deleting_steps_needs_no_torch(tmp_path):
    fill(tmp_path, [1, 2])
    script = f"""
import sys, shardkeep as sk
from shardkeep.checkpointer.root import Root
from shardkeep.checkpointer.step_removal import remove_step
remove_step(Root({str(tmp_path)!r}), 1)
with sk.Checkpointer({str(tmp_path)!r}) as ckpt:
    assert ckpt.steps() == [2]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
