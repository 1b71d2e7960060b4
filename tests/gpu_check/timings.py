"""Copy speeds beside the device's own, and saves and loads beside DCP's. A missed target fails nothing."""

import shutil
import statistics
import time
from functools import cache, partial
from itertools import count

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import staging
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import shardkeep as sk
from gpu_check.checks import EXECUTORS, STAGINGS
from shardkeep.tensors.memory import allocate_temporary, copy

REPEATS = 3
STEP_SECONDS = 0.2
LOAD_SLAB = 8 << 20


class Job:
    """A model with AdamW's state: 1.5 GiB on a GPU, and 384 MiB on the CPU."""

    def __init__(self, device, folder):
        self.device, self.folder, self._numbers = device, folder, count()
        self.synchronize = torch.get_device_module(device).synchronize
        self.width = 2048 if device.type == "cpu" else 4096
        layers = (nn.Linear(self.width, self.width, bias=False, device=device) for _ in range(8))
        self.model = nn.Sequential(*layers)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6, fused=True)
        self.batch = torch.randn(32, self.width, device=device)
        while self.seconds(self.step) < STEP_SECONDS and len(self.batch) < 8192:
            self.batch = self.batch.repeat(2, 1)
        self.state = {"model": self.model, "optim": self.optimizer}
        moments = [t for state in self.optimizer.state.values() for t in state.values() if t.ndim]
        self.tensors = [tensor.detach() for tensor in (*self.model.parameters(), *moments)]
        self.gib = sum(tensor.nbytes for tensor in self.tensors) / (1 << 30)

    def step(self, before_update=lambda: None):
        self.model(self.batch).square().mean().backward()
        before_update()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.synchronize()

    def new_uri(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        return self.folder / str(next(self._numbers))

    def seconds(self, work):
        """The median, after a warm-up."""
        times = []
        for _ in range(REPEATS + 1):
            self.synchronize()
            start = time.perf_counter()
            work()
            self.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])


def verdict(is_met, job):
    return "" if job.device.type == "cpu" else "met" if is_met else "MISSED"


def copies(job):
    """Print the rates of both directions, and return the seconds of one copy to the host."""
    hosts = [torch.zeros(t.shape, pin_memory=job.device.type != "cpu") for t in job.tensors]
    pairs = [*zip(hosts, job.tensors, strict=True)]
    down = job.seconds(lambda: [host.copy_(tensor, non_blocking=True) for host, tensor in pairs])
    up = job.seconds(lambda: [tensor.copy_(host, non_blocking=True) for host, tensor in pairs])
    reports = [sk.async_save(job.new_uri(), job.state).result() for _ in range(REPEATS + 1)]
    snapshot = statistics.median(report.seconds["stage"] for report in reports[1:])
    targets = [torch.empty_like(tensor).view(-1) for tensor in job.tensors]
    scratch = allocate_temporary((LOAD_SLAB // 4,), torch.float32, targets[0]).zero_()
    loading = job.seconds(lambda: [copy(part, scratch) for t in targets for part in t.split(len(scratch))])
    for name, ours, bare in (("a snapshot", snapshot, down), ("a load's copies", loading, up)):
        print(
            f"  {name:<34}{job.gib / ours:7.1f} GiB/s, {bare / ours:4.0%} of a bare copy_ "
            f"(GPU target 85%) {verdict(bare / ours >= 0.85, job)}"
        )
    return down


def blocking(job):
    plain = {str(number): tensor for number, tensor in enumerate(job.tensors)}
    times = {}
    for name, save, load in (
        ("Shardkeep", lambda uri: sk.save(uri, plain), lambda uri: sk.load(uri, plain)),
        (
            "DCP",
            lambda uri: dcp.save(plain, checkpoint_id=uri),
            lambda uri: dcp.load(plain, checkpoint_id=uri),
        ),
    ):
        saves = []
        for _ in range(REPEATS):
            uri, start = job.new_uri(), time.perf_counter()
            save(uri)
            saves.append(time.perf_counter() - start)
        times[name] = statistics.median(saves), job.seconds(partial(load, uri))
    for name, ours, theirs in zip(("a blocking save", "a warm load"), *times.values(), strict=True):
        print(f"  {name:<34}{ours:7.3f} s; DCP {theirs:.3f} s")


def stagers_are_reusable():
    """In torch 2.11, a `DefaultStager` closes itself after its first use, and then raises `KeyError`."""
    stager = staging.DefaultStager(staging.StagingOptions(False, False, False, False))
    try:
        for _ in range(2):
            stager.stage({"weight": torch.zeros(1)})
    except KeyError:
        return False
    return True


def async_modes(job):
    """Each starts a save, and returns what to call before the optimizer's step, and the save's future."""

    def ours(options, uri):
        return lambda: None, sk.async_save(uri, job.state, options=options)

    def theirs(stager, kind, uri):
        state = {name: part.state_dict() for name, part in job.state.items()}
        keywords = {"async_stager": stager(), "async_checkpointer_type": kind} if stager else {}
        started = dcp.async_save(state, checkpoint_id=uri, **keywords)
        if hasattr(started, "staging_completion"):
            return started.staging_completion.result, started.upload_completion
        return lambda: None, started

    modes = {
        f"Shardkeep, {kind}, {executor}": partial(ours, {"staging": kind, "executor": executor})
        for executor in EXECUTORS
        for kind in STAGINGS
    }
    modes["DCP, default"] = partial(theirs, None, None)
    has_gpu = job.device.type != "cpu"
    for kind in AsyncCheckpointerType if hasattr(staging, "DefaultStager") else ():
        options = staging.StagingOptions(has_gpu, kind is AsyncCheckpointerType.PROCESS, True, has_gpu)
        new = partial(staging.DefaultStager, options)
        stager = cache(new) if stagers_are_reusable() else new
        modes[f"DCP, async stager, {kind.value}"] = partial(theirs, stager, kind)
    return modes


def training_lost(job, start_save):
    """Return the pause, and the training time that is lost until the save has ended."""
    rows = []
    for _ in range(REPEATS):
        uri, usual = job.new_uri(), job.seconds(job.step)
        start = time.perf_counter()
        before_update, saving = start_save(uri)
        pause, steps = time.perf_counter() - start, 0
        while not steps or not saving.done():
            job.step(before_update)
            steps += 1
        rows.append((pause, time.perf_counter() - start - steps * usual))
        saving.result()
    return [statistics.median(column) for column in zip(*rows[1:], strict=True)]


def compare(device, folder):
    """The timings are complete."""
    job = Job(device, folder)
    print(f"  {job.gib:.2f} GiB of state")
    one_copy = copies(job)
    blocking(job)
    print(f"  {'a background save':<34}{'pause':>9}{'training lost':>16}", flush=True)
    results = {}
    for name, start_save in async_modes(job).items():
        pause, lost = results[name] = training_lost(job, start_save)
        print(f"  {name:<34}{pause:7.3f} s{lost:14.3f} s", flush=True)
    pause, lost = map(min, zip(*(row for name, row in results.items() if "overlapped" in name), strict=True))
    best = min(row[1] for name, row in results.items() if name.startswith("DCP"))
    share = pause / one_copy
    print(f"  The overlapped pause is {share:.0%} of one copy (target 10%) {verdict(share <= 0.1, job)}")
    is_met = verdict(2 * lost <= best, job)
    print(f"  It loses {lost:.3f} s, and DCP at best {best:.3f} s (GPU target half) {is_met}")
