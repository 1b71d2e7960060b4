"""Jobs of real gloo ranks that cost a fraction of a second, so that a test can kill hundreds.

    with launcher.start(2, body, place) as job:     # body(place) runs on each rank
        job.await_ready()                           # until every rank has called ready()
        job.signal([1], signal.SIGKILL)
        job.results()                               # [what body returned on rank 0, KILLED]

Ranks are forked from a process that has already imported and used everything. As under torchrun, the
key-value store lives outside them.
"""

import gc
import itertools
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from multiprocessing import reduction
from multiprocessing.connection import Connection

import cloudpickle
import pytest

from support.soak import count

KILLED = "killed"
PATIENCE = count(150, 600)
"""Seconds after which a rank counts as hanging. No wait of the product is nearly as long in these tests."""

_driver = None


def ready(later=False):
    """On every rank: tell the test that what it is to disturb begins now, or when the result is called."""
    import torch.distributed as dist

    dist.barrier()
    tell = partial(_driver.send, ("ready", None))
    return tell if later else tell()


def _be_rank(connection):
    import torch.distributed as dist

    global _driver
    _driver = connection
    try:
        rank, size, port, name, payload = connection.recv()
        store = dist.PrefixStore(name, dist.TCPStore("127.0.0.1", port, is_master=False))
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=PATIENCE)
        )
        body, arguments = cloudpickle.loads(payload)
        connection.send(("result", body(*arguments)))
    except BaseException:
        connection.send(("error", traceback.format_exc()))
    # Leaving would break a slower rank's last collective.
    time.sleep(PATIENCE)


def _serve(control):
    import botocore.session
    import torch

    import soak.aftermath
    import soak.tripwire  # noqa: F401

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    logging.getLogger("shardkeep").addHandler(logging.NullHandler())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Each process makes its own S3 client, and reading the API's description takes longer than a save.
    botocore.session.create_loader = cache(botocore.session.create_loader)
    while True:
        try:
            command, argument = control.recv()
        except EOFError:
            os._exit(0)
        if command == "warm":
            cloudpickle.loads(argument)()
            gc.freeze()
            control.send(None)
        elif command == "reap":
            control.send(os.waitpid(argument, 0))
        else:
            connection = Connection(reduction.recv_handle(control))
            if (pid := os.fork()) == 0:
                try:
                    control.close()
                    _be_rank(connection)
                finally:
                    os._exit(1)
            connection.close()
            control.send(pid)


class Job:
    def __init__(self, pids, connections):
        self._pids = pids
        self._connections = connections

    def await_ready(self):
        assert self._hear() == [("ready", None)] * len(self._pids)

    def signal(self, ranks, number):
        for rank in ranks:
            os.kill(self._pids[rank], number)

    def results(self):
        return [value for _, value in self._hear()]

    def _hear(self):
        heard, waiting = {}, {connection: rank for rank, connection in enumerate(self._connections)}
        while waiting:
            arrived = multiprocessing.connection.wait(list(waiting), PATIENCE)
            assert arrived, f"ranks {sorted(waiting.values())} hang"
            for connection in arrived:
                rank = waiting.pop(connection)
                try:
                    heard[rank] = connection.recv()
                except (EOFError, ConnectionError):
                    heard[rank] = ("result", KILLED)
                if heard[rank][0] == "error":
                    pytest.fail(f"--- rank {rank} ---\n{heard[rank][1]}", pytrace=False)
        return [heard[rank] for rank in sorted(heard)]


class Launcher:
    """Thread-safe, so that the ranks of several jobs can wait for their timeouts at once."""

    def __init__(self):
        import torch.distributed as dist

        context = multiprocessing.get_context("forkserver")
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._control, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()
        self._lock = threading.Lock()
        self._numbers = itertools.count()

    def warm(self, work):
        """Run `work` in the process that ranks are forked from."""
        self._ask("warm", cloudpickle.dumps(work))

    def run(self, size, body, *arguments):
        with self.start(size, body, *arguments) as job:
            return job.results()

    @contextmanager
    def start(self, size, body, *arguments):
        if not body.__module__.startswith("soak."):
            cloudpickle.register_pickle_by_value(sys.modules[body.__module__])
        payload, name = cloudpickle.dumps((body, arguments)), f"job{next(self._numbers)}"
        pids, connections = [], []
        try:
            for rank in range(size):
                ours, theirs = socket.socketpair()
                with theirs:
                    pids.append(self._ask("fork", None, theirs.fileno()))
                connections.append(Connection(ours.detach()))
                connections[-1].send((rank, size, self._store.port, name, payload))
            yield Job(pids, connections)
        finally:
            # An id stays ours until it is reaped.
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            ends = [os.waitstatus_to_exitcode(self._ask("reap", pid)[1]) for pid in pids]
            for connection in connections:
                connection.close()
        assert set(ends) == {-signal.SIGKILL}, f"a rank crashed: {ends}"

    def close(self):
        self._control.close()
        self._process.join()

    def _ask(self, command, argument, descriptor=None):
        with self._lock:
            self._control.send((command, argument))
            if descriptor is not None:
                reduction.send_handle(self._control, descriptor, self._process.pid)
            return self._control.recv()
