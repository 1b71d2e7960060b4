"""Running histories, and reporting on them."""

import gc
import hashlib
import multiprocessing
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

from shardkeep.backend import StoreBackend, hookimpl
from simulation import scheduler
from simulation.object_store import SimulatedStore
from simulation.seams import product_simulated
from simulation.world import Violation, World

_SHORT_HISTORY = 60
_BATCH = 1000


@dataclass
class History:
    seed: int
    setting: str
    violation: Violation | None
    events: list

    def describe(self, verbose=False):
        lines = [
            f"{when:9.4f} {name:9} {text}"
            for when, name, text, detail in self.events
            if verbose or not detail
        ]
        verdict = f"BROKEN: {self.violation.invariant}. {self.violation.message}" if self.violation else "ok"
        heading = f"Seed {self.seed} ({self.setting}). Replay: python -m simulation --seed {self.seed}"
        return "\n".join([heading, *(lines if verbose else lines[-_SHORT_HISTORY:]), verdict])


@dataclass
class Summary:
    histories: int = 0
    calls: int = 0
    cpu_seconds: float = 0.0
    faults: Counter = field(default_factory=Counter)
    seeds: dict[str, list[int]] = field(default_factory=dict)
    """Of the histories that broke each invariant."""
    examples: dict[str, History] = field(default_factory=dict)
    """The first history that broke each."""
    digest: int = 0
    """Of every event of every history, however they were shared out."""

    def add(self, other):
        self.histories += other.histories
        self.calls += other.calls
        self.cpu_seconds += other.cpu_seconds
        self.faults += other.faults
        self.digest ^= other.digest
        self.examples = other.examples | self.examples
        for invariant, seeds in other.seeds.items():
            self.seeds.setdefault(invariant, []).extend(seeds)

    def describe(self):
        each = 1000 * self.cpu_seconds / max(self.histories, 1)
        return "\n".join(
            [
                *(f"{history.describe()}\n" for history in self.examples.values()),
                f"{self.histories:,} histories, {self.calls:,} calls, {each:.1f} ms of CPU a history",
                f"faults: {', '.join(f'{kind} {n:,}' for kind, n in sorted(self.faults.items()))}",
                f"digest: {self.digest:016x}",
                *(f"BROKEN in {len(s):,}: {name}. Seeds {s[:12]}" for name, s in self.seeds.items()),
            ]
        )


class _Plugin:
    world = None

    @hookimpl
    def shardkeep_backends(self):
        return [StoreBackend(["sim"], lambda context: SimulatedStore(self.world, context), in_process=True)]

    @hookimpl
    def shardkeep_event(self, event):
        listener = scheduler.active.current.process.globals.get("on_commit")
        if listener and event.kind == "committed":
            listener(event)


@contextmanager
def _simulator(patch):
    plugin, collecting = _Plugin(), gc.isenabled()

    def play(seed):
        plugin.world = world = World(seed)
        world.run()
        return world

    # The collector runs only between histories, since a finalizer's moment would otherwise vary.
    gc.disable()
    try:
        with product_simulated(plugin), patch or nullcontext():
            try:
                yield play
            finally:
                plugin.world = None
                gc.collect()
    finally:
        if collecting:
            gc.enable()


def _history(seed, world):
    setting = ", ".join(
        f"{name}={value}" for name, value in vars(world.plan).items() if value and name != "jobs"
    )
    return History(seed, setting, world.violation, world.events)


def replay(seed, patch=None):
    """One history. `patch` is as for `run`."""
    with _simulator(patch) as play:
        return _history(seed, play(seed))


def run(seeds, patch=None, *, until=None):
    """A `Summary` of these seeds' histories.

    `patch` is a context manager that is in force meanwhile, such as one that takes a fix out.
    With `until`, a collection of invariants, the run ends once one of them is broken.
    """
    summary = Summary()
    with _simulator(patch) as play:
        start = time.process_time()
        for seed in seeds:
            world = play(seed)
            summary.histories += 1
            summary.calls += world.calls
            summary.faults += world.fault_counts
            trace = repr((seed, world.events, world.scheduler.switches)).encode()
            summary.digest ^= int.from_bytes(hashlib.blake2b(trace, digest_size=8).digest())
            if violation := world.violation:
                summary.seeds.setdefault(violation.invariant, []).append(seed)
                summary.examples.setdefault(violation.invariant, _history(seed, world))
                if violation.invariant in (until or ()):
                    break
            gc.collect(2 if summary.histories % 2000 == 0 else 1 if summary.histories % 50 == 0 else 0)
        summary.cpu_seconds = time.process_time() - start
    return summary


def run_in_processes(seeds, jobs):
    """`run`, shared out among `jobs` processes. It prints its progress, since a long run takes an hour."""
    size = max(1, min(_BATCH, len(seeds) // jobs))
    summary = Summary()
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        for part in pool.map(run, [seeds[start : start + size] for start in range(0, len(seeds), size)]):
            summary.add(part)
            if part.seeds or summary.histories % (10 * _BATCH) == 0:
                print(
                    f"{summary.histories:,} histories so far. Broken: {summary.seeds or 'none'}", flush=True
                )
    return summary
