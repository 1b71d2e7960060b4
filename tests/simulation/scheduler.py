"""Processes and threads as greenlets, run in a seeded order on a virtual clock.

The clock moves only when no task is ready, so computation takes no time and a timeout costs nothing.
"""

import itertools
from heapq import heappop, heappush

from greenlet import getcurrent, greenlet

EPOCH = 1_800_000_000.0
"""The wall-clock time at which every history begins."""
_MAX_SWITCHES = 200_000

active = None
"""The scheduler of the current history."""
thread_locals = []
"""Weak references to the objects whose attributes each task has to itself."""
_idle = []
"""Greenlets that are reused, since a new one maps fresh memory for its frames."""


class Killed(BaseException):
    """Unwinds the tasks that are left when a history is over."""


class Process:
    def __init__(self, name, started, kv=None, rank=0, size=1):
        self.name = name
        self.started = started
        self.kv = kv
        """The key-value store of its job."""
        self.rank = rank
        self.size = size
        self.job = None
        self.observer = False
        """Whether it only checks invariants, and so meets no latency and no fault."""
        self.alive = True
        self.pauses = 0
        self.parked = []
        self.globals = {}
        self.hosted = []
        """The key-value stores that it hosts."""
        self.main_thread = None
        self.awaited = []
        """Its threads that are not daemons."""
        self.collectives = 0
        """How many barriers it has entered."""


class Task:
    __slots__ = ("blocked", "greenlet", "locals", "process", "seen", "thread", "wakes", "work")

    def __init__(self, process, work, thread=None):
        self.process = process
        self.work = work
        self.thread = thread
        self.greenlet = None
        self.blocked = False
        self.wakes = 0
        self.locals = {}
        self.seen = -1
        """The version of the key-value store that it last polled."""


class Scheduler:
    def __init__(self, random, on_error):
        self.random = random
        self.now = 0.0
        self.switches = 0
        self.max_switches = _MAX_SWITCHES
        self.servers = []
        """The key-value stores that ranks host, by port."""
        self.stopped = False
        self.current = self._outside = Task(Process("outside", 0.0), None)
        self._on_error = on_error
        self._ready = []
        self._timers = []
        self._order = itertools.count()
        self._begun = {}
        self._hub = getcurrent()

    def spawn(self, process, work, thread=None):
        self._ready.append(Task(process, work, thread))

    def wall_clock(self):
        """Each reading is later than the one before, as on a real clock."""
        self.now += 1e-6
        return EPOCH + self.now

    def block(self, timeout=None):
        """Suspend the current task until `wake`, or for `timeout` seconds."""
        if self.stopped:
            raise Killed
        task = self.current
        task.blocked = True
        if timeout is not None:
            heappush(self._timers, (self.now + timeout, next(self._order), task, task.wakes))
        self._hub.switch()

    def wake(self, task):
        if task.blocked:
            task.blocked = False
            task.wakes += 1
            self._ready.append(task)

    def wake_all(self, waiters):
        for task in waiters:
            self.wake(task)
        waiters.clear()

    def wait_until(self, condition, waiters, timeout=None):
        """Whether `condition` came true in time. Whoever changes it calls `wake_all(waiters)`."""
        task = self.current
        deadline = None if timeout is None else self.now + timeout
        while not condition():
            if deadline is not None and self.now >= deadline - 1e-9:
                return False
            waiters.append(task)
            self.block(None if deadline is None else deadline - self.now)
            if task in waiters:
                waiters.remove(task)
        return True

    def pause(self, process):
        process.pauses += 1

    def resume(self, process):
        process.pauses -= 1
        if not process.pauses:
            self._ready += process.parked
            process.parked.clear()

    def run(self):
        """Run until `stopped` is set, and return False if that never happens."""
        global active
        active = self
        try:
            self._loop()
            return self.stopped
        finally:
            self.stopped = True
            for task in list(self._begun):
                self._enter(task)
                task.greenlet.throw(Killed)
            self.current = self._outside

    def _loop(self):
        ready, timers, draw = self._ready, self._timers, self.random.random
        while not self.stopped and self.switches < self.max_switches:
            if not ready:
                if not timers:
                    return
                when, _, task, wakes = heappop(timers)
                if task.wakes == wakes and task.process.alive:
                    self.now = max(self.now, when)
                    self.wake(task)
                continue
            task = ready.pop(int(draw() * len(ready)))
            if not task.process.alive:
                continue
            if task.process.pauses:
                task.process.parked.append(task)
                continue
            self.switches += 1
            self._enter(task)
            if task.greenlet is None:
                task.greenlet = _idle.pop() if _idle else greenlet(_serve)
                self._begun[task] = None
            task.greenlet.switch()

    def _enter(self, task):
        self.current = task
        for reference in thread_locals:
            local = reference()
            local.__dict__ = task.locals.setdefault(local, {})

    def _run_current(self):
        task = self.current
        try:
            task.work()
        except BaseException as error:
            if not self.stopped:
                self._on_error(error)
        task.work = None
        del self._begun[task]


def _serve():
    while True:
        active._run_current()
        _idle.append(getcurrent())
        getcurrent().parent.switch()
