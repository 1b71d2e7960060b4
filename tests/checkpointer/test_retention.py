"""What a Checkpointer deletes, and when."""

import os
import shutil
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardkeep as sk
from shardkeep.checkpointer.history import Notes, Step, Timeline
from shardkeep.checkpointer.retention import Retention
from support import gated
from support.steps import contents, corrupt, fill, folders, state_at

LOSSES = [5, 1, float("nan"), 4, 2, float("-inf"), 2, 9, 8, 7]


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ({}, range(1, 11)),
        ({"keep_last": 3}, [8, 9, 10]),
        ({"keep_every": 4}, [4, 8, 10]),
        ({"keep_best": 2, "metric": "loss"}, [2, 5, 10]),
        ({"keep_best": 1, "metric": "loss", "mode": "max"}, [8, 10]),
        (
            {"keep_last": 2, "keep_every": 6, "keep_best": 1, "metric": "loss", "pinned": [1]},
            [1, 2, 6, 9, 10],
        ),
    ],
)
def test_rules_compose_and_survive_restarts(tmp_path, rules, kept):
    for steps in ([1, 2, 3], [4], range(5, 11)):
        with sk.Checkpointer(tmp_path, **rules) as ckpt:
            for step in steps:
                ckpt.save(step, state_at(step), {"loss": torch.tensor(LOSSES[step - 1])})
    assert ckpt.steps() == folders(tmp_path) == list(kept)


def test_a_pin_is_stored_with_its_step(tmp_path):
    with sk.Checkpointer(tmp_path, every_steps=100) as ckpt:
        assert ckpt.save(1, state_at(1), pin=True)
    fill(tmp_path, [2, 3], keep_last=1)
    assert folders(tmp_path) == [1, 3]


def test_pruning_follows_the_commit_in_the_background_and_takes_the_manifest_first(gate):
    root = gate.folder / "run"
    fill(root, [1])
    with sk.Checkpointer(gate.uri("run"), keep_last=1) as ckpt, gate.holding("delete"):
        with gate.holding("put", "shardkeep.json"):
            ckpt.save(2, state_at(2))
            gate.await_arrival()
            assert ckpt.steps() == [1]
        gated.eventually(lambda: ckpt.steps() == [1, 2])
        assert ckpt.save(3, state_at(3)) and not gated.deleted
    assert gated.deleted[0] == f"{root}/step-1/shardkeep.json" and folders(root) == [3]


def test_a_failed_delete_warns_and_is_finished_later(gate, caplog):
    with sk.Checkpointer(gate.uri("run"), keep_last=1) as ckpt:
        ckpt.save(1, state_at(1))
        with gate.failing("delete", ".safetensors"):
            ckpt.save(2, state_at(2))
            ckpt.wait()
        [record] = caplog.records
        assert (record.levelname, record.event.action, record.event.step) == ("WARNING", "prune", 1)
        assert ckpt.steps() == [2]
        ckpt.save(3, state_at(3))
    assert folders(gate.folder / "run") == [3]


def test_a_damaged_step_takes_no_place_from_a_sound_one(tmp_path):
    fill(tmp_path, [1, 2])
    corrupt(tmp_path, 2, "manifest")
    fill(tmp_path, [3], keep_last=2)
    assert folders(tmp_path) == [1, 2, 3]


def test_nothing_foreign_is_deleted(tmp_path):
    fill(tmp_path, [1])
    for name in ("step-100.backup", "step-01", "best"):
        shutil.copytree(tmp_path / "step-1", tmp_path / name)
    (tmp_path / "step-0").mkdir()
    save = next((tmp_path / "step-1").glob("shardkeep-*")).name
    for name in ("notes.txt", "step-0/weights.bin", "step-1/eval.json", f"step-1/{save}/mine.safetensors"):
        (tmp_path / name).write_text("mine")
        os.utime(tmp_path / name, (0, 0))
    foreign = {
        p: data for p, data in contents(tmp_path).items() if data == b"mine" or "step-1" not in p.parts
    }
    fill(tmp_path, [200, 201], keep_last=1)
    assert {
        path: data for path, data in contents(tmp_path).items() if "step-201" not in path.parts
    } == foreign


def abandon(root, step, age=1):
    sk.save(root / f"step-{step}", state_at(step))
    (root / f"step-{step}" / "shardkeep.json").rename(root / f"step-{step}" / ".shardkeep.json.0a1b.tmp")
    for path in (root / f"step-{step}").rglob("*"):
        os.utime(path, (time.time() - age,) * 2)


def test_abandoned_saves_go_once_they_cannot_be_in_progress(tmp_path):
    for step in (3, 5, 8):
        abandon(tmp_path, step)
    abandon(tmp_path, 9, age=2 * 24 * 3600)
    fill(tmp_path, [5])
    assert folders(tmp_path) == [5, 8] and len(list((tmp_path / "step-5").iterdir())) == 2


def test_another_writers_save_in_progress_is_left_alone(gate):
    with sk.Checkpointer(gate.uri("run"), keep_last=1) as ckpt:
        # File times may lag the clock by a tick.
        time.sleep(0.02)
        with gate.holding("put", "step-2/shardkeep.json"):
            other = sk.async_save(gate.uri("run/step-2"), state_at(2))
            gate.await_arrival()
            ckpt.save(3, state_at(3))
            ckpt.wait()
        other.result()
    sk.verify(gate.uri("run/step-2"))


def test_what_our_own_failed_save_left_goes_after_the_next_commit(gate):
    with sk.Checkpointer(gate.uri("run")) as ckpt:
        with gate.failing("put", "shardkeep.json"), gate.failing("delete"), pytest.raises(sk.BackendError):
            ckpt.save(1, state_at(1))
            ckpt.wait()
        assert folders(gate.folder / "run") == [1]
        ckpt.save(2, state_at(2))
    assert folders(gate.folder / "run") == [2]


@given(
    st.lists(
        st.tuples(st.none() | st.integers(0, 5), st.integers(1, 3), st.booleans()), min_size=1, max_size=25
    ),
    st.integers(1, 3),
)
def test_through_any_rollbacks_and_missed_prunings_the_last_saves_stay_and_win(moves, keep_last):
    stored, lineage = {}, []
    for clock, (back, stride, prunes) in enumerate(moves):
        timeline = Timeline.of(stored.values())
        live = sorted(step.number for step in timeline.live(stored.values()))
        if back is not None and live:
            base = live[back % len(live)]
            timeline = timeline.going_on_from(base, stored.values())
            lineage = [number for number in lineage if number <= base]
        lineage.append(number := max(lineage, default=0) + stride)
        # The clocks of restarted jobs may run backwards.
        stored[number] = Step(number, "committed", modified=-clock, notes=Notes(rollbacks=timeline.rollbacks))
        newest = [number for number in lineage if number in stored]
        if prunes:
            for step in Retention(keep_last=keep_last).expired(list(stored.values())):
                del stored[step.number]
            assert sorted(stored) == (newest := newest[-keep_last:])
        assert sorted(step.number for step in Timeline.of(stored.values()).live(stored.values())) == newest
