"""Seeded histories of jobs under faults: they repeat exactly, and break no invariant."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest

import shardkeep as sk
from shardkeep.coordinator import operation
from shardkeep_backends.formats.native.writer import NativeWriter
from simulation import invariants
from simulation.runner import replay, run, run_in_processes
from support import soak


@pytest.mark.slow
def test_a_history_does_not_depend_on_those_before_it():
    assert run(range(60)).digest == run(reversed(range(60))).digest


@pytest.mark.slow
def test_histories_are_the_same_in_other_processes():
    expected = f"digest: {run(range(60)).digest:016x}"
    path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, sys.path)])
    for hash_seed in ("1", "2"):
        printed = subprocess.run(
            [sys.executable, "-m", "simulation", "--histories", "60"],
            env=os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": path},
            capture_output=True,
            text=True,
        )
        assert expected in printed.stdout.splitlines(), printed.stderr


def test_the_product_has_its_real_threads_and_clock_afterwards(tmp_path):
    run(range(5))
    assert operation.time is time
    assert issubclass(operation.IoThread, threading.Thread)
    with sk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"value": 7})
    assert sk.read(tmp_path / "step-1") == {"value": 7}


def test_a_commit_that_stores_nothing_is_found_and_replayed():
    def without_commit():
        return mock.patch.object(NativeWriter, "commit", lambda *_: None)

    summary = run(range(200), without_commit(), until={invariants.NEWEST})
    [seed] = summary.seeds[invariants.NEWEST]
    report = replay(seed, without_commit()).describe()
    assert report == summary.examples[invariants.NEWEST].describe()
    assert f"--seed {seed}" in report
    assert invariants.NEWEST in report


@pytest.mark.slow
@pytest.mark.timeout(soak.count(600, 4 * 3600))
def test_no_history_breaks_an_invariant():
    summary = run_in_processes(range(100_000), os.cpu_count()) if soak.LONG else run(range(1500))
    assert not summary.seeds, summary.describe()
    print(summary.describe())
