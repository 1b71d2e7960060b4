"""How the cost of a call grows with its input: in lines of our code run, or in a long run in seconds."""

import gc
import itertools
import sys
import threading
import time
from collections import defaultdict

from benchmarks.harness import MIB, peak_memory
from support.soak import LONG

_WAITING = ("coordinator", "background")
"""Their loops poll, and so run more lines on a busy machine."""


def lines_run(work):
    """Unlike time, this is the same on any machine."""
    counter = itertools.count()

    def on_line(frame, event, argument):
        next(counter)
        return on_line

    def on_call(frame, event, argument):
        package, _, module = frame.f_globals.get("__name__", "").partition(".")
        ours = package in ("shardkeep", "shardkeep_backends") and not module.startswith(_WAITING)
        return on_line if ours or package == "difflib" else None

    before = sys.gettrace(), threading.gettrace()
    sys.settrace(on_call)
    threading.settrace(on_call)
    try:
        work()
    finally:
        sys.settrace(before[0])
        threading.settrace(before[1])
    return next(counter)


class Growth:
    """Iterate for the sizes, and `measure` the same names at each. Running out of sizes judges the costs."""

    def __init__(self, title, quick, long, tolerance=1.05, clock=time.process_time):
        self.title = title
        self.sizes = long if LONG else quick
        self._clock = clock
        self._tolerance = tolerance
        self._warm_up = quick[0]
        self.costs = defaultdict(list)
        self.memory = defaultdict(list)

    def __iter__(self):
        # Imports and caches are paid for in a round that does not count.
        yield self._warm_up
        self.costs.clear()
        self.memory.clear()
        yield from self.sizes
        self._conclude()

    def measure(self, name, call, *arguments, **keywords):
        results = []

        def work():
            results.append(call(*arguments, **keywords))

        if LONG:
            gc.collect()
            start = self._clock()
            self.memory[name].append(peak_memory(work))
            self.costs[name].append(self._clock() - start)
        else:
            self.costs[name].append(lines_run(work))
        return results[0]

    def _conclude(self):
        """A long run prints its times. Over a quick one's three sizes, the cost of one more must not grow."""
        if LONG:
            print(f"\n{self.title}: {' and '.join(f'{size:,}' for size in self.sizes)}")
        for name, costs in self.costs.items():
            if LONG:
                each = (
                    f"{s:7.2f} s {b / MIB:5.0f} MiB" for s, b in zip(costs, self.memory[name], strict=True)
                )
                print(f"  {name:<34}{'  '.join(each)}  x{costs[-1] / costs[0]:.1f}")
                continue
            (small, medium, large), (a, b, c) = self.sizes, costs
            early, late = (b - a) / (medium - small), (c - b) / (large - medium)
            # The slack is for what runs once, or once in each thread.
            assert late <= self._tolerance * early + 200 / (medium - small), (
                f"{name}: {costs} at {self.sizes}"
            )
