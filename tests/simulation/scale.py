"""Many lightweight ranks on the virtual clock, with a cost for each request, byte and second of CPU."""

import gc
import time
import zlib
from collections import Counter
from dataclasses import dataclass
from random import Random
from unittest import mock

from shardkeep.coordinator import hosted, launch, timed_calls
from simulation.key_value import HostedStore
from simulation.scheduler import Process, Scheduler
from simulation.substitution import product_modules, substituted
from support.light_ranks import LightJob

RANKS_PER_NODE = 8
_MANIFEST = b"<the manifest>"
"""It travels in the manifest's place, and is charged as the manifest. A copy for each rank would not fit."""
_CALLS = ("first call", "save", "load")
_APART = 300.0


@dataclass(frozen=True)
class Costs:
    round_trip: float = 0.2e-3
    request: float = 10e-6
    """A server's seconds for each request."""
    byte: float = 1e-9


@dataclass(frozen=True)
class Figures:
    seconds: float
    """From the start of the call, on all ranks at once, until the last one returns."""
    requests: int
    """The most that one rank makes."""
    sent: int
    """The most bytes that one process sends, as a server and as a client."""
    job_store: int
    """The requests that the job's store gets."""


class _Clock(Scheduler):
    """A process pays for its real CPU time before its next request."""

    def __init__(self, costs, manifest_size):
        super().__init__(Random(0), self._fail)
        self.max_switches = float("inf")
        self.costs, self.manifest_size = costs, manifest_size
        self.debts, self.requests, self.sent, self.served = Counter(), Counter(), Counter(), Counter()
        self.error = None
        self._since = time.perf_counter()

    def take_debt(self):
        self._charge()
        return self.debts.pop(self.current.process, 0)

    def _enter(self, task):
        self._charge()
        super()._enter(task)

    def _charge(self):
        now = time.perf_counter()
        self.debts[self.current.process] += now - self._since
        self._since = now

    def _fail(self, error):
        self.error, self.stopped = error, True


class _TimedStore(HostedStore):
    """It serves one request at a time. As in a TCPStore, a `get` is a wait and then a request."""

    def __init__(self, clock):
        super().__init__(clock, None)
        self._free_at = 0.0

    def set(self, key, value):
        self._request(received=value)
        self._change(key, value)

    def append(self, key, value):
        self._request(received=value)
        self._values.setdefault(key, bytearray()).extend(value)

    def compare_set(self, key, expected, desired):
        self._request(received=desired, sent=desired)
        if self._values.get(key, b"") == expected:
            self._change(key, desired)
        return self._values.get(key, expected)

    def multi_get(self, keys):
        self._request()
        self._scheduler.wait_until(lambda: all(key in self._values for key in keys), self.pollers)
        values = [bytes(self._values[key]) for key in keys]
        self._request(sent=b"".join(values))
        return values

    def _request(self, received=b"", sent=b""):
        clock, costs = self._scheduler, self._scheduler.costs
        if (debt := clock.take_debt()) > 1e-3:
            clock.block(debt)
            debt = 0
        sizes = [
            len(data) + (clock.manifest_size if _MANIFEST in data[:40] else 0) for data in (received, sent)
        ]
        process = clock.current.process
        clock.requests[process] += 1
        clock.served[self] += 1
        clock.sent[process] += sizes[0]
        clock.sent[self._host] += sizes[1]
        self._free_at = max(self._free_at, clock.now) + costs.request + sum(sizes) * costs.byte
        clock.block(self._free_at - clock.now + debt + costs.round_trip)


def _seconds(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def simulate(size, costs=None):
    """The `Figures` of a first call, which builds the tree, and then of a repeated save and a load."""
    job = LightJob(size)
    gc.collect()
    gc.disable()
    packed, packing = _seconds(lambda: zlib.compress(job.manifest, 1))
    unpacking, opening = _seconds(lambda: zlib.decompress(packed))[1], _seconds(job.open)[1]
    clock, figures, stores = _Clock(costs or Costs(), len(packed)), {}, []
    returned = Counter()

    def recording():
        clock.block(opening + packing)
        return _MANIFEST

    def first_call(coordinator):
        with coordinator.begin("wait", 600) as operation:
            operation.barrier()

    def load(coordinator):
        job.load(coordinator, recording, lambda _: clock.block(unpacking + opening * bool(coordinator.rank)))

    def be_rank(rank):
        coordinator = job.coordinator(stores[0], rank)
        for number, call in enumerate((first_call, job.save, load)):
            clock.block((number + 1) * _APART - clock.now)
            clock.take_debt()
            call(coordinator)
            returned[number] += 1
            if returned[number] == size:
                figures[_CALLS[number]] = Figures(
                    clock.now - (number + 1) * _APART,
                    max(clock.requests.values()),
                    max(clock.sent.values()),
                    clock.served[stores[0]],
                )
                for counter in (clock.requests, clock.sent, clock.served):
                    counter.clear()
                clock.stopped = len(figures) == len(_CALLS)

    def launch_all():
        stores.append(_TimedStore(clock))
        for rank in range(size):
            clock.spawn(Process(str(rank), 0.0, None, rank, size), lambda rank=rank: be_rank(rank))

    product_modules()
    stand_ins = {
        hosted.host_of: lambda _: f"node{clock.current.process.rank // RANKS_PER_NODE}",
        hosted.start_server: lambda public: _TimedStore(clock),
        hosted.connect: lambda address, _: clock.servers[address[1]],
        launch.process_start: float,
    }
    directly = mock.patch.object(timed_calls.TimedCaller, "call", lambda _, function, *__: function())
    try:
        with directly, substituted(stand_ins, shared=set()):
            clock.spawn(Process("launcher", 0.0), launch_all)
            clock.run()
    finally:
        gc.enable()
    if clock.error:
        raise clock.error
    return figures
