"""A pool of real gloo ranks that tests share, since starting one takes seconds.

    def test_something(ranks, tmp_path):
        def body(rank):                 # runs on each of the first two processes; closures work
            return sk.save(tmp_path, ...).bytes
        assert ranks.run(2, body) == [..., ...]

Each `run` has a default process group of its own. An exception on a rank fails the test with that
rank's traceback. `run(..., dead=[1])` expects rank 1 to exit, and gives None in its place.
"""

import gc
import logging
import multiprocessing
import os
import sys
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import cloudpickle
import pytest

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "torch._dynamo",
        "shardkeep.operations.load",
    ]
)


def _serve(connection):
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, debug

    from support.versions import let_hsdp_train_on_gloo

    let_hsdp_train_on_gloo()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="torch")
    warnings.simplefilter("ignore", FutureWarning)
    logging.getLogger("torch.distributed.tensor").setLevel(logging.ERROR)
    client = None
    last_group = []
    while True:
        try:
            rank, size, port, prefix, environment, payload = connection.recv()
        except EOFError:
            os._exit(0)
        try:
            os.environ.clear()
            os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
            client = client or dist.TCPStore("127.0.0.1", port, is_master=False)
            store = dist.PrefixStore(prefix, client)
            dist.init_process_group(
                "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=90)
            )
            dist.barrier()
            torch.manual_seed(0)
            body, arguments = cloudpickle.loads(payload)
            result = (True, cloudpickle.dumps(body(rank, *arguments)))
        except BaseException:
            result = (False, traceback.format_exc())
        connection.send(result)
        # Groups go only when every rank is done: closing one breaks a slower rank's last collective.
        connection.recv()
        if dist.is_initialized():
            # The group is freed one run later. In torch 2.7, its destructor holds the GIL while it waits for
            # a gloo thread, which may still need the GIL to release the last collective's tensors.
            last_group[:] = [dist.group.WORLD]
            dist.destroy_process_group()
        # Cached plans name meshes that are equal to the next test's, but whose groups are gone.
        if hasattr(debug, "_clear_sharding_prop_cache"):
            debug._clear_sharding_prop_cache()
        else:
            DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
            getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", int)()
            # A destroyed group's threads poll until the models that refer to the group are collected.
            if len(os.listdir("/proc/self/task")) > 30:
                gc.collect()


class RankPool:
    def __init__(self):
        import torch.distributed as dist

        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._workers = []
        self._runs = 0

    def run(self, size, body, *arguments, dead=(), timeout=120):
        """The result of `body(rank, *arguments)` on each of `size` ranks."""
        while len(self._workers) < size:
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(theirs,))
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        if (module := sys.modules.get(body.__module__)) is not None:
            cloudpickle.register_pickle_by_value(module)
        self._runs += 1
        payload = cloudpickle.dumps((body, arguments))
        waiting = {}
        for rank, (_, connection) in enumerate(self._workers[:size]):
            connection.send((rank, size, self._store.port, f"run{self._runs}", dict(os.environ), payload))
            waiting[connection] = rank
        try:
            results = self._collect(waiting, size, dead, time.monotonic() + timeout)
        except BaseException:
            self.close()
            raise
        if dead:
            self.close()
        for _, connection in self._workers[:size]:
            connection.send(None)
        return results

    def _collect(self, waiting, size, dead, deadline):
        results, failures = [None] * size, []
        while set(waiting.values()) - set(dead) and (
            ready := wait(list(waiting), deadline - time.monotonic())
        ):
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    ok, value = connection.recv()
                except (EOFError, ConnectionError):
                    ok, value = rank in dead, cloudpickle.dumps(None) if rank in dead else "The process died."
                if ok:
                    results[rank] = cloudpickle.loads(value)
                else:
                    failures.append(f"--- rank {rank} ---\n{value}")
                    deadline = min(deadline, time.monotonic() + 2)
        if failures or set(waiting.values()) - set(dead):
            stuck = f"Still running: ranks {sorted(waiting.values())}" if waiting else ""
            pytest.fail("\n".join([*failures[:1], stuck]), pytrace=False)
        return results

    def close(self):
        for process, connection in self._workers:
            process.kill()
            process.join()
            connection.close()
        self._workers = []


@pytest.fixture(scope="session")
def ranks():
    pool = RankPool()
    yield pool
    pool.close()
