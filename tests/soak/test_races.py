"""Two writers on one URI, and a reader that races an overwrite or a prune.

One job is held at each of its operations in turn while the other runs from start to end, and both run freely.
"""

import itertools
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import shardkeep as sk
from soak.aftermath import ending_of, examine, report, run_undisturbed
from soak.scenarios import NEW, NEXT, OLD, SCENARIOS, barrier, rank
from soak.tripwire import Tripwire
from support.soak import LONG, count

RIVAL = NEXT + 1
WRITERS = [
    *(("disk", name) for name in ("save", "overwrite", "dcp", "torch", "hf", "hf-overwrite", "hf-file")),
    *(("s3", name) for name in ("save", "overwrite", "torch")),
]
READERS = [
    *(("disk", name) for name in ("overwrite", "dcp", "torch", "hf-overwrite", "hf-file", "prune")),
    *(("s3", name) for name in ("overwrite", "torch", "hf-overwrite", "prune")),
]


def cases(everything, *quick):
    return pytest.mark.parametrize(("place", "name"), everything if LONG else quick, indirect=["place"])


def held_at_each(place, prepare, held, meanwhile):
    """For each operation of `held`: its place and what it returned, with `meanwhile` run just before it."""
    for position in itertools.count():
        prepare(here := place / str(position))
        outcomes = []

        def interlude(here=here, outcomes=outcomes):
            with ThreadPoolExecutor(1) as pool:
                outcomes.append(pool.submit(meanwhile, here).result())

        with Tripwire("store", interlude, position).armed():
            outcomes.append(held(here))
        if len(outcomes) == 1:
            return
        yield here, outcomes[1], outcomes[0]


def judge_writers(scenario, undisturbed, place, first, second):
    endings = {NEW: first, RIVAL: second}
    winners = [seed for seed, ending in endings.items() if not ending.error]
    try:
        remains = examine(scenario, place)
    except sk.CorruptCheckpointError as error:
        # The loser has removed the files, and the winner the loser's marker.
        assert scenario.in_place and scenario.replaces and len(winners) < 2 and "absent" in str(error)
        return "refused for its absent files"
    case = (place.uri, endings, remains)
    assert all(
        not e.error or re.search("Another job|already (holds|exists)", str(e.error)) for e in endings.values()
    ), case
    assert remains.names_at_last == undisturbed.remains.names_at_last and not remains.uploads, case
    if remains.seed is None:
        assert scenario.in_place and scenario.replaces and len(winners) < 2, case
        return "marked as incomplete"
    assert remains.seed in winners, case
    assert len(winners) == 1 + scenario.replaces or (scenario.in_place and scenario.replaces), case
    # The empty object by which a save tells its rival that it has committed.
    names = [name for name in remains.names if not name.endswith(("/committed", "__1_0.ID.distcp"))]
    assert names == undisturbed.remains.names, case
    return "one replaced the other" if len(winners) == 2 else "one was refused"


@cases(WRITERS, ("disk", "overwrite"))
def test_two_writers_leave_one_whole_checkpoint(place, name):
    scenario = SCENARIOS[name]
    undisturbed, _ = run_undisturbed(scenario, place / "undisturbed")

    def write(seed):
        return lambda here: ending_of(lambda: scenario.act(here, seed=seed))

    held = list(held_at_each(place, scenario.prepare, write(NEW), write(RIVAL)))
    report(f"held writer {place.kind}:{name}", [judge_writers(scenario, undisturbed, *each) for each in held])
    outcomes = []
    for number in range(count(1, 10 if place.server else 40)):
        scenario.prepare(here := place / f"free{number}")
        with ThreadPoolExecutor(2) as pool:
            running = [pool.submit(write(seed), here) for seed in (NEW, RIVAL)]
        outcomes.append(judge_writers(scenario, undisturbed, here, *(each.result() for each in running)))
    report(f"free writers {place.kind}:{name}", outcomes)


def read_racing(scenario, place):
    """The seed that loaded, checked in every bit, or "refused"."""
    try:
        seed = scenario.latest(place)
    except sk.CorruptCheckpointError as error:
        assert "replaced or removed" in str(error), error
        return "refused"
    assert seed is not None or scenario.in_place
    return "refused" if seed is None else seed


@cases(READERS, ("disk", "overwrite"), ("disk", "hf-overwrite"), ("disk", "prune"), ("s3", "torch"))
def test_a_reader_gets_one_version_or_an_error(place, name):
    scenario = SCENARIOS[name]
    held = held_at_each(place, scenario.prepare, lambda here: read_racing(scenario, here), scenario.act)
    outcomes = [{OLD: "old", NEW: "new"}.get(seed, seed) for _, seed, _ in held]
    assert len(outcomes) > 2 and (name != "prune" or "refused" not in outcomes)
    report(f"held reader {place.kind}:{name}", outcomes)

    if not LONG:
        return
    held = held_at_each(place / "w", scenario.prepare, scenario.act, lambda here: read_racing(scenario, here))
    outcomes = [{OLD: "old", NEW: "new"}.get(seed, seed) for _, _, seed in held]
    assert scenario.in_place or "refused" not in outcomes
    report(f"reader beside a held writer {place.kind}:{name}", outcomes)


@pytest.mark.parametrize("name", ["overwrite", "hf-overwrite"] if LONG else ["hf-overwrite"])
def test_ranks_that_race_an_overwrite_agree_on_the_version(launcher, place, name):
    def body(scenario):
        scenario.prepare(place / "plain")
        with Tripwire("store").armed() as wire:
            scenario.found(place / "plain")
        return len(wire.seen)

    def race(scenario, places):
        outcomes = []
        for position, here in enumerate(places):

            def await_overwrite(here=here):
                (here.folder / "held").touch()
                while not (here.folder / "done").exists():
                    time.sleep(0.01)

            with Tripwire("store", await_overwrite, position if rank() == 1 else None).armed():
                outcomes.append(read_racing(scenario, here))
            (here.folder / "held").touch()
            barrier()
        return outcomes

    scenario = SCENARIOS[name]
    if scenario.prefix == "":
        scenario = replace(scenario, per_rank=False)
    places = [place.fresh() for _ in range(launcher.run(2, body, scenario)[1])]
    for here in places:
        scenario.prepare(here)
    with launcher.start(2, race, scenario, places) as job:
        for here in places:
            deadline = time.monotonic() + 60
            while not (here.folder / "held").exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            scenario.act(here)
            (here.folder / "done").touch()
        first, second = job.results()
    assert first == second and "refused" in first
    report(f"held rank {name}", [{OLD: "old", NEW: "new"}.get(seed, seed) for seed in first])
