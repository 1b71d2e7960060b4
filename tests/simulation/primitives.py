"""What `time`, `threading`, `queue` and `concurrent.futures` provide, on top of the scheduler."""

import queue
import weakref
from collections import deque
from concurrent import futures
from concurrent.futures._base import DoneAndNotDoneFutures

from simulation import scheduler

_POLL = 0.1
"""A wait no longer than this is taken for one turn of a polling loop."""
_QUANTUM = 0.25
"""How long such a wait lasts when nothing happens, since idle turns would dominate the running time."""


def _stretched(timeout):
    return _QUANTUM if timeout is not None and 0 < timeout <= _POLL else timeout


def monotonic():
    return scheduler.active.now


def wall_clock():
    return scheduler.active.wall_clock()


def sleep(seconds):
    """A poller sleeps on until another task has changed the key-value store, or for a quantum."""
    active = scheduler.active
    task, end = active.current, active.now + seconds
    kv = task.process.kv
    if kv is None or seconds > _QUANTUM:
        active.block(_stretched(seconds))
        return
    active.wait_until(lambda: kv.version != task.seen, kv.pollers, _QUANTUM)
    if active.now <= end:
        active.block(end - active.now)
    task.seen = kv.version


class Lock:
    _reentrant = False

    def __init__(self):
        self._owner = None
        self._depth = 0
        self._waiters = []

    def acquire(self, blocking=True, timeout=-1):
        active = scheduler.active
        if self._depth and not (self._reentrant and self._owner is active.current):
            patience = (None if timeout < 0 else timeout) if blocking else 0
            if not active.wait_until(lambda: not self._depth, self._waiters, patience):
                return False
        self._owner = active.current
        self._depth += 1
        return True

    def release(self, *_):
        self._depth -= 1
        if self._waiters and not self._depth:
            scheduler.active.wake_all(self._waiters)

    def locked(self):
        return self._depth > 0

    __enter__ = acquire
    __exit__ = release


class RLock(Lock):
    _reentrant = True


class Condition:
    def __init__(self, lock=None):
        self._lock = lock or RLock()
        self.acquire, self.release = self._lock.acquire, self._lock.release
        self._waiters = []

    def __enter__(self):
        return self.acquire()

    def __exit__(self, *_):
        self.release()

    def wait(self, timeout=None):
        self._waiters.append(notified := Event())
        depth, self._lock._depth = self._lock._depth, 1
        self.release()
        if not notified.wait(timeout) and notified in self._waiters:
            self._waiters.remove(notified)
        self.acquire()
        self._lock._depth = depth
        return notified.is_set()

    def wait_for(self, predicate, timeout=None):
        end = None if timeout is None else monotonic() + timeout
        while not (result := predicate()) and (end is None or monotonic() < end):
            self.wait(None if end is None else end - monotonic())
        return result

    def notify(self, n=1):
        for notified in self._waiters[:n]:
            notified.set()
        del self._waiters[:n]

    def notify_all(self):
        self.notify(len(self._waiters))


class Event:
    def __init__(self):
        self._set = False
        self._waiters = []

    def is_set(self):
        return self._set

    def set(self):
        self._set = True
        if self._waiters:
            scheduler.active.wake_all(self._waiters)

    def clear(self):
        self._set = False

    def wait(self, timeout=None):
        return self._set or scheduler.active.wait_until(self.is_set, self._waiters, _stretched(timeout))


class Thread:
    def __init__(self, group=None, target=None, name=None, args=(), kwargs=None, *, daemon=None):
        self.name = name or "Thread"
        self.daemon = current_thread().daemon if daemon is None else daemon
        self.ident = None
        self.__call = target, args, kwargs or {}
        self.__ended = Event()

    def start(self):
        self.ident = id(self)
        process = scheduler.active.current.process
        if not self.daemon:
            process.awaited.append(self)
        scheduler.active.spawn(process, self.__run, self)

    def run(self):
        target, args, kwargs = self.__call
        if target:
            target(*args, **kwargs)

    def join(self, timeout=None):
        self.__ended.wait(timeout)

    def is_alive(self):
        return self.ident is not None and not self.__ended.is_set()

    def __run(self):
        try:
            self.run()
        finally:
            self.__call = None
            self.__ended.set()


class Timer(Thread):
    def __init__(self, interval, function, args=None, kwargs=None):
        super().__init__(target=function, args=args or (), kwargs=kwargs)
        self.interval = interval
        self.finished = Event()

    def cancel(self):
        self.finished.set()

    def run(self):
        if not self.finished.wait(self.interval):
            super().run()


class _MainThread(Thread):
    def __init__(self):
        super().__init__(name="MainThread", daemon=False)
        self.ident = id(self)
        self.exiting = False

    def is_alive(self):
        return not self.exiting


def exit_normally():
    """As the interpreter does: end the main thread, and wait for those that are not daemons."""
    main_thread().exiting = True
    awaited = scheduler.active.current.process.awaited
    while awaited:
        awaited.pop().join()


def main_thread():
    process = scheduler.active.current.process
    process.main_thread = process.main_thread or _MainThread()
    return process.main_thread


def current_thread():
    return scheduler.active.current.thread or main_thread()


def get_ident():
    return id(current_thread())


class Local:
    """The scheduler exchanges its attributes at each switch, so that reading one stays cheap."""

    def __new__(cls, *_, **__):
        self = super().__new__(cls)
        scheduler.thread_locals.append(weakref.ref(self, scheduler.thread_locals.remove))
        if scheduler.active:
            scheduler.active.current.locals[self] = vars(self)
        return self


class Queue:
    def __init__(self, maxsize=0):
        self._items = deque()
        self._room = maxsize if maxsize > 0 else float("inf")
        self._waiters = []

    def put(self, item, block=True, timeout=None):
        if not self._wait(lambda: len(self._items) < self._room, block, timeout):
            raise queue.Full
        self._items.append(item)
        scheduler.active.wake_all(self._waiters)

    def get(self, block=True, timeout=None):
        if not self._wait(self.qsize, block, timeout):
            raise queue.Empty
        scheduler.active.wake_all(self._waiters)
        return self._items.popleft()

    def put_nowait(self, item):
        self.put(item, block=False)

    def get_nowait(self):
        return self.get(block=False)

    def qsize(self):
        return len(self._items)

    def empty(self):
        return not self._items

    def _wait(self, condition, block, timeout):
        return scheduler.active.wait_until(condition, self._waiters, _stretched(timeout) if block else 0)


class Future(futures.Future):
    def __init__(self):
        self._condition = Condition()
        self._state = "PENDING"
        self._result = self._exception = None
        self._waiters = []
        self._done_callbacks = []
        self._sleepers = []

    def _invoke_callbacks(self):
        scheduler.active.wake_all(self._sleepers)
        super()._invoke_callbacks()


def wait(awaited, timeout=None, return_when=futures.ALL_COMPLETED):
    active, awaited = scheduler.active, list(awaited)
    task, end = active.current, None if timeout is None else active.now + _stretched(timeout)
    while True:
        done = {future for future in awaited if future.done()}
        left = [future for future in awaited if future not in done]
        if (
            not left
            or (done and return_when == futures.FIRST_COMPLETED)
            or (return_when == futures.FIRST_EXCEPTION and any(future._exception for future in done))
            or (end is not None and active.now >= end - 1e-9)
        ):
            return DoneAndNotDoneFutures(done, set(left))
        for future in left:
            future._sleepers.append(task)
        active.block(None if end is None else end - active.now)
        for future in left:
            if task in future._sleepers:
                future._sleepers.remove(task)
