"""Ctrl-C: a real SIGINT at random moments of a call, to one rank or to all."""

import os
import random
import signal
import threading
import time
from contextlib import contextmanager

import pytest
import torch

import shardkeep as sk
from shardkeep.background.saver import default_saver
from shardkeep.system import exit_hooks
from soak import aftermath
from soak.aftermath import ending_of, examine, report, run_undisturbed
from soak.scenarios import BLANK, NEW, SCENARIOS, Scenario, barrier, rank
from support.faults import faulty, files
from support.gated import eventually
from support.soak import LONG, count

CASES = [
    *(("disk", name, 2) for name in ("overwrite", "async", "hf", "torch", "peer", "prune", "rank-local")),
    *(("disk", name, 1) for name in ("overwrite", "dcp")),
    ("s3", "multipart", 1),
]
QUICK = [("disk", "overwrite", 2)]


@contextmanager
def interrupt_after(seconds):
    """The clock starts once the product has taken the signal over. Before that, this rank has not made the
    call, and Python raises the signal wherever it likes."""
    over, sending = threading.Event(), threading.Lock()

    def send():
        while signal.getsignal(signal.SIGINT) is signal.default_int_handler and not over.wait(0.0002):
            pass
        if not over.wait(seconds):
            with sending:
                if not over.is_set():
                    os.kill(os.getpid(), signal.SIGINT)

    def end():
        with sending:
            over.set()
        thread.join()

    thread = threading.Thread(target=send)
    thread.start()
    try:
        yield
    finally:
        end()


def interrupted(call, seconds):
    if seconds is None:
        return ending_of(call)

    def disturbed():
        with interrupt_after(seconds):
            call()

    return ending_of(disturbed)


def interrupt_in_turn(scenario, place, trials):
    undisturbed, _ = run_undisturbed(scenario, place / "warm")
    _, seconds = run_undisturbed(scenario, place / "timed")
    results = []
    for number, (victims, share) in enumerate(trials):
        scenario.prepare(here := place / str(number))
        ending = interrupted(lambda: scenario.act(here), share * seconds if rank() in victims else None)
        # A background save that has begun goes on. Only the wait for it was interrupted.
        aftermath.await_no_threads()
        # It may have failed through another rank's Ctrl-C, which the next one would then report.
        ending_of(default_saver().raise_uncollected)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert place.server or not aftermath.open_files(here)
        results.append((ending, examine(scenario, here)))
    return undisturbed, results


@pytest.mark.parametrize(("place", "name", "size"), CASES if LONG else QUICK, indirect=["place"])
def test_an_interrupted_save_is_all_or_nothing(launcher, place, name, size):
    scenario, chance, outcomes = SCENARIOS[name], random.Random(name), []
    trials = [
        (range(size) if chance.random() < 0.5 else [chance.randrange(size)], chance.random() ** 2)
        for _ in range(count(3, 10 if place.server else 30))
    ]
    by_rank = launcher.run(size, interrupt_in_turn, scenario, place, trials)
    undisturbed = by_rank[0][0]
    for trial, *results in zip(trials, *(results for _, results in by_rank), strict=True):
        endings, remains = zip(*results, strict=True)
        case = (trial, endings, remains[0])
        errors = [ending.error for ending in endings if ending.error]
        assert not errors or any(isinstance(error, KeyboardInterrupt) for error in errors), case
        done = not errors if scenario.call == "alone" else len(errors) < size
        outcome = undisturbed.judge(scenario, remains, reported_done=done, case=case)
        assert not remains[0].uploads, case
        assert not undisturbed.litter(remains[0]) or scenario.call == "alone", case
        outcomes.append(f"{outcome} {'when interrupted' if errors else 'before the signal'}")
    report(f"Ctrl-C {place.kind}:{name}, {size} ranks", outcomes)


def test_an_interrupted_load_leaves_the_tensors_alone_once_it_has_raised(launcher, place):
    def body(scenario, shares):
        scenario.act(place)
        start = time.perf_counter()
        assert scenario.found(place) == NEW
        seconds, endings = time.perf_counter() - start, []
        for number, share in enumerate(shares):
            state = scenario.state(BLANK)
            barrier()
            delay = share * seconds if number % 3 in (rank(), 2) else None
            endings.append(interrupted(lambda: sk.load(place.folder / "run", state), delay))  # noqa: B023
            weight = state["up.weight"].to_local()
            assert endings[-1].error or scenario.seed_of(state) == NEW
            weight.zero_()
            aftermath.await_no_threads()
            assert not weight.any() and not aftermath.open_files(place)
        assert scenario.found(place) == NEW
        return endings

    chance = random.Random(0)
    shares = [chance.random() / 2 for _ in range(count(4, 60))]
    outcomes = []
    for endings in zip(*launcher.run(2, body, Scenario(rows=24576), shares), strict=True):
        errors = [ending.error for ending in endings if ending.error]
        assert not errors or any(isinstance(error, KeyboardInterrupt) for error in errors), endings
        outcomes.append("interrupted" if errors else "done before the signal")
    report("Ctrl-C in a load", outcomes)


@pytest.mark.parametrize(
    ("moment", "presses", "loads"),
    [("write", 1, 0), ("commit", 1, 1), ("delete", 1, 1), ("write", 2, 0)],
)
def test_a_first_ctrl_c_waits_for_the_commit_or_the_clean_up(launcher, tmp_path, moment, presses, loads):
    def body():
        sk.save(tmp_path, {"step": 0})
        left = iter([presses])

        def press(operation, key):
            now = "commit" if (operation, key) == ("put", "shardkeep.json") else operation
            for _ in range(next(left, 0) if now == moment else 0):
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.3)
            # Longer than the product waits between two looks at the signal.
            time.sleep(0.15 * (operation == "delete"))

        with faulty(press), pytest.raises(KeyboardInterrupt):
            sk.save(f"faulty://{tmp_path}", {"step": 1, "w": torch.ones(3)}, overwrite=True)
        aftermath.await_no_threads()

    launcher.run(1, body)
    assert sk.read(tmp_path)["step"] == loads
    assert len(files(tmp_path)) == 2 or presses > 1


def test_a_programs_own_handler_is_left_alone(launcher, tmp_path):
    def body():
        heard = []
        signal.signal(signal.SIGINT, lambda *_: heard.append(True))
        with faulty(lambda operation, key: operation == "put" and os.kill(os.getpid(), signal.SIGINT)):
            sk.save(f"faulty://{tmp_path}", {"step": 1})
        return heard

    assert launcher.run(1, body)[0] and sk.read(tmp_path) == {"step": 1}


def test_ctrl_c_during_the_exit_gives_up_the_saves_that_it_waits_for(launcher, tmp_path):
    def body():
        sk.save(tmp_path, {"step": 0})
        presses = iter([True])

        def slow(operation, key):
            if operation == "write":
                eventually(exit_hooks.has_begun)
                if next(presses, False):
                    time.sleep(0.3)
                    os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.5)

        with faulty(slow):
            sk.async_save(f"faulty://{tmp_path}", {"step": 1, "w": torch.ones(1 << 24)}, overwrite=True)
            with pytest.raises(KeyboardInterrupt):
                # What the interpreter calls when it exits.
                exit_hooks._finish()
            return files(tmp_path)

    assert len(launcher.run(1, body)[0]) == 2 and sk.read(tmp_path) == {"step": 0}
