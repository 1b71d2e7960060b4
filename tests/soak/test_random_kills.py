"""SIGKILL from outside, at random moments of jobs of several ranks."""

import random
import signal
import time

import pytest

from soak import jobs
from soak.aftermath import IMPATIENT, ending_of, examine_all, report, side_by_side, survey
from soak.jobs import KILLED
from soak.scenarios import SCENARIOS, rank
from soak.tripwire import Tripwire
from support.soak import LONG

CASES = [
    ("disk", "save", 2, 60),
    ("disk", "overwrite", 3, 100),
    ("disk", "async", 2, 80),
    ("disk", "prune", 2, 100),
    ("disk", "peer", 3, 60),
    ("disk", "peer-prune", 2, 40),
    ("disk", "incremental", 2, 40),
    ("disk", "peer-incremental", 2, 30),
    ("disk", "zstd", 2, 30),
    ("disk", "hf-overwrite", 2, 30),
    ("s3", "overwrite", 2, 30),
]
"""The store, the scenario, the ranks, and the kills of the long run."""
QUICK = [("disk", "peer-prune", 2, 3)]


def work(scenario, place, position):
    """The test's clock starts with the call, or at this one of rank 0's calls to the store."""
    scenario.prepare(place)
    if rank() or position is None:
        jobs.ready()
        return ending_of(scenario.act, place, IMPATIENT)
    tell = jobs.ready(later=True)
    with Tripwire("store", tell, position).armed() as wire:
        ending = ending_of(scenario.act, place, IMPATIENT)
    if not wire.tripped:
        tell()
    return ending


@pytest.mark.parametrize(("place", "name", "size", "kills"), CASES if LONG else QUICK, indirect=["place"])
def test_a_killed_job_leaves_the_old_or_the_new(launcher, place, name, size, kills):
    scenario, chance = SCENARIOS[name], random.Random(name)
    undisturbed, seconds, calls = launcher.run(size, survey, scenario, "store", place.fresh(), place.fresh())[
        0
    ]

    def trial(case):
        place, victims, position, share = case
        nonlocal seconds
        with launcher.start(size, work, scenario, place, position) as job:
            job.await_ready()
            time.sleep(share * seconds)
            job.signal(victims, signal.SIGKILL)
            endings = job.results()
        # The window follows the machine's load, so that it ends about where the save does.
        if position is None:
            seconds *= 1.04 if KILLED in endings else 0.7
        return place, victims, endings

    def draw():
        victims = range(size) if chance.random() < 0.5 else [chance.randrange(size)]
        # Small states spend most of a call in planning, so most kills are timed from a call to the store.
        if chance.random() < 0.25:
            return place.fresh(), victims, None, chance.random()
        return place.fresh(), victims, chance.randrange(calls.index("put"), len(calls)), chance.random() / 20

    # A kill that comes after the call has returned is not counted.
    hits = []
    while len(hits) < kills:
        results = side_by_side(trial, [draw() for _ in range(kills - len(hits))])
        hits += [result for result in results if KILLED in result[2]]
    remains = zip(*launcher.run(size, examine_all, scenario, [hit[0] for hit in hits]), strict=True)
    outcomes = []
    for (_, victims, endings), found in zip(hits, remains, strict=True):
        done = any(end != KILLED and not end.error for end in endings)
        outcome = undisturbed.judge(scenario, found, reported_done=done, case=(victims, endings))
        outcomes.append(f"{outcome}{' and litter' * bool(undisturbed.litter(found[0]))}")
    assert not LONG or len(set(outcomes)) > 1
    report(f"random kills {place.kind}:{name}, {size} ranks", outcomes)
