"""What must hold after any fault."""

import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import shardkeep as sk
from soak.scenarios import NAMES, NEW, NEXT, OLD, Incremental, barrier, rank
from soak.tripwire import Tripwire
from support.logs import logged
from support.soak import LONG

IMPATIENT = 1
"""The timeout of the ranks that outlive a kill."""
_RESIDENT = ("MainThread", "shardkeep-kv", "shardkeep-network", "fsspecIO", "asyncio")
"""Threads that last as long as the process or its group."""


@dataclass(frozen=True)
class Ending:
    """How a call ended on one rank."""

    error: BaseException | None
    warnings: list[str]


def ending_of(call, *arguments):
    """Any exception but the product's own and Ctrl-C fails the test."""
    with logged() as warnings:
        try:
            call(*arguments)
        except (sk.CheckpointError, KeyboardInterrupt) as error:
            return Ending(type(error)(str(error)), warnings)
    return Ending(None, warnings)


def await_no_threads():
    deadline = time.monotonic() + 30
    while left := [thread.name for thread in threading.enumerate() if not thread.name.startswith(_RESIDENT)]:
        assert time.monotonic() < deadline, f"threads are left: {left}"
        time.sleep(0.005)


def open_files(place):
    """This process's descriptors of files in a place."""
    links = (os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd"))
    return [link for link in links if link.startswith(f"{place.folder}/")]


@dataclass(frozen=True)
class Remains:
    """What a place holds after the trouble, and after the save that follows it."""

    seed: int | None
    names: list[str]
    uploads: list[str]
    names_at_last: list[str]


def examine(scenario, place):
    """On every rank: load, save the next state and load that."""
    barrier()
    seed = scenario.found(place)
    first = rank() == 0
    names, uploads = (place.names(), place.uploads()) if first else ([], [])
    if first:
        place.age()
    barrier()
    scenario.go_on(place)
    assert scenario.found(place) == NEXT
    return Remains(seed, names, uploads, place.names() if first else [])


def examine_all(scenario, places):
    return [examine(scenario, place) for place in places]


@dataclass(frozen=True)
class Undisturbed:
    """The files of a run with no fault."""

    before: list[str]
    remains: Remains

    def judge(self, scenario, remains, *, reported_done, case):
        """The name of the outcome, once it is seen to be allowed."""
        seed = remains[0].seed
        assert all(each.seed == seed for each in remains), (remains, case)
        allowed = {NEW} if reported_done else {NEW, OLD if scenario.replaces else None}
        assert seed in allowed or (seed is None and scenario.in_place and not reported_done), (seed, case)
        found, wanted = Counter(remains[0].names_at_last), Counter(self.remains.names_at_last)
        # If a save could not read its base, the next one has no object of unchanged tensors yet.
        assert found == wanted or (isinstance(scenario, Incremental) and found < wanted), (remains[0], case)
        return NAMES[seed]

    def litter(self, remains):
        """The files that do not belong to what loads."""
        wanted = {NEW: self.remains.names, OLD: self.before}.get(remains.seed, [])
        return sorted((Counter(remains.names) - Counter(wanted)).elements())

    def require_tidy(self, scenario, remains, endings, case):
        """Returns whether files are left for the next save, which they may be only for a known reason."""
        litter = self.litter(remains)
        told = any(ending.warnings or "may have been committed" in str(ending.error) for ending in endings)
        marked = scenario.in_place and scenario.replaces and remains.seed is None
        # A rank that saves alone cannot know that another has failed.
        assert not litter or told or marked or scenario.call == "alone", (litter, case)
        return bool(litter)


def run_undisturbed(scenario, place):
    """On every rank. Also gives the seconds that the scenario takes."""
    scenario.prepare(place)
    before = place.names()
    barrier()
    start = time.perf_counter()
    scenario.act(place)
    seconds = time.perf_counter() - start
    remains = examine(scenario, place)
    assert remains.seed == NEW
    return Undisturbed(before, remains), seconds


def survey(scenario, level, plain, watched):
    """`run_undisturbed`, and the operations that this rank makes at a level."""
    outcome = run_undisturbed(scenario, plain)
    scenario.prepare(watched)
    with Tripwire(level).armed() as wire:
        scenario.act(watched)
    return *outcome, wire.seen


def side_by_side(trial, cases, at_once=8):
    """Most of a trial's time is spent waiting. A failure names its case."""

    def run(case):
        try:
            return trial(case)
        except BaseException as error:
            error.add_note(f"In the case {case}")
            raise

    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(run, cases))


def report(title, outcomes):
    """The figures of docs/fault-testing.md."""
    if LONG:
        counts = ", ".join(f"{count} {name}" for name, count in sorted(Counter(outcomes).items()))
        print(f"\n{title}: {len(outcomes)} trials: {counts}")
