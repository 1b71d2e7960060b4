"""Giving every module of the product the simulated clock, threads and randomness, and undoing that."""

import atexit
import gc
import importlib
import os
import pkgutil
import queue
import random
import secrets
import signal
import socket
import threading
import time
import weakref
import zlib
from concurrent import futures
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import ModuleType

from simulation import primitives, scheduler

_NOT_SIMULATED = ("shardkeep.testing", "shardkeep.integrations.")
_PACKAGES = ("shardkeep", "shardkeep_backends")
_CACHED = type(cache(print))
_LOCKS = {type(threading.Lock()): primitives.Lock, type(threading.RLock()): primitives.RLock}


def _nothing(*_, **__):
    return None


def _token_bytes(size=32):
    return scheduler.active.random.randbytes(size)


def _seeded(method):
    return lambda *arguments: getattr(scheduler.active.random, method)(*arguments)


_STAND_INS = {
    time: {
        "time": primitives.wall_clock,
        "time_ns": lambda: int(primitives.wall_clock() * 1e9),
        "monotonic": primitives.monotonic,
        "monotonic_ns": lambda: int(primitives.monotonic() * 1e9),
        "perf_counter": primitives.monotonic,
        "sleep": primitives.sleep,
    },
    threading: {
        "Thread": primitives.Thread,
        "Timer": primitives.Timer,
        "Event": primitives.Event,
        "Lock": primitives.Lock,
        "RLock": primitives.RLock,
        "Condition": primitives.Condition,
        "local": primitives.Local,
        "current_thread": primitives.current_thread,
        "main_thread": primitives.main_thread,
        "get_ident": primitives.get_ident,
        "_register_atexit": _nothing,
    },
    queue: {"Queue": primitives.Queue, "SimpleQueue": primitives.Queue},
    futures: {"Future": primitives.Future, "wait": primitives.wait},
    secrets: {
        "token_bytes": _token_bytes,
        "token_hex": lambda size=32: _token_bytes(size).hex(),
        "randbits": _seeded("getrandbits"),
        "randbelow": _seeded("randrange"),
    },
    random: {name: _seeded(name) for name in ("random", "uniform", "randrange")},
    # These go into objects and messages, which must be the same wherever a history runs.
    os: {"getpid": lambda: zlib.crc32(scheduler.active.current.process.name.encode()) % 100_000},
    socket: {"gethostname": lambda: "host"},
    # The collector, signal handlers and exit hooks belong to the one real process.
    gc: {"isenabled": lambda: False, "enable": _nothing, "disable": _nothing, "collect": _nothing},
    signal: {"getsignal": lambda _: signal.SIG_IGN, "signal": _nothing},
    atexit: {"register": _nothing},
}


def per_process(make):
    """A function that gives each simulated process its own result of `make`."""

    def get():
        own = scheduler.active.current.process.globals
        if get not in own:
            own[get] = make()
        return own[get]

    get.cache_clear = lambda: scheduler.active.current.process.globals.pop(get, None)
    return get


class _ProcessLock:
    """A module's lock. A frozen process that holds its own must not hold up the other processes."""

    def __init__(self, kind):
        self._own = per_process(kind)

    def __getattr__(self, name):
        return getattr(self._own(), name)

    def __enter__(self):
        return self._own().acquire()

    def __exit__(self, *_):
        self._own().release()


@cache
def product_modules():
    """All of them, imported now, since one that was imported during a history would keep the real clock."""
    modules = []
    for package in map(importlib.import_module, _PACKAGES):
        modules.append(package)
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not found.name.endswith(".__main__") and not found.name.startswith(_NOT_SIMULATED):
                with suppress(ImportError):
                    modules.append(importlib.import_module(found.name))
    return modules


@contextmanager
def substituted(extra, shared):
    """`extra` maps more objects to their stand-ins. The modules named in `shared` keep their locks."""
    table = {id(real): stand_in for real, stand_in in extra.items()}
    for real, members in _STAND_INS.items():
        table[id(real)] = copy = ModuleType(real.__name__)
        vars(copy).update(vars(real) | members)
        table |= {id(getattr(real, name)): stand_in for name, stand_in in members.items()}
    undo = []
    try:
        for module in product_modules():
            undo.append(partial(vars(module).update, dict(vars(module))))
            for name, value in list(vars(module).items()):
                if id(value) not in table and module.__name__ not in shared:
                    table |= _global_stand_in(value)
                if id(value) in table:
                    setattr(module, name, table[id(value)])
                elif isinstance(value, type) and value.__module__ == module.__name__:
                    bases = tuple(table.get(id(base), base) for base in value.__bases__)
                    if bases != value.__bases__:
                        undo.append(partial(setattr, value, "__bases__", value.__bases__))
                        value.__bases__ = bases
        yield
    finally:
        for step in reversed(undo):
            step()


def _global_stand_in(value):
    """By id, for a global that a real process or thread has to itself. Empty for any other."""
    if type(value) in _LOCKS:
        return {id(value): _ProcessLock(_LOCKS[type(value)])}
    if type(value) is threading.local:
        return {id(value): primitives.Local()}
    if type(value) is weakref.WeakSet:
        return {id(value): weakref.WeakSet()}
    if type(value) is _CACHED and (code := getattr(value.__wrapped__, "__code__", None)):
        return {} if code.co_argcount else {id(value): per_process(value.__wrapped__)}
    return {}
