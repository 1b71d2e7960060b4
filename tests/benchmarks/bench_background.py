"""How long a background save pauses training, and how much it slows training down afterwards."""

import multiprocessing
import shutil
import statistics
import time
import warnings
from itertools import count

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import shardkeep as sk
from benchmarks.harness import (
    GIB,
    REPEATS,
    SHAPES,
    llama_shapes,
    llama_state,
    on_ranks,
    race,
    random_state,
    report,
    scratch,
)
from shardkeep.background.saver import default_saver


class Saves:
    """Starts saves of one state in several ways, one at a time."""

    def __init__(self, state, folder):
        self.state, self.folder = state, folder
        self._numbers = count()
        self._future = None

    def ours(self, **options):
        self._future = sk.async_save(self._path(), self.state, options=options)
        return self._future

    def theirs(self, **keywords):
        self._future = dcp.async_save(self.state, checkpoint_id=self._path(), **keywords)
        return self._future

    def finish(self):
        if self._future:
            self._future.result()
        self._future = None
        for path in self.folder.iterdir():
            shutil.rmtree(path)

    def _path(self):
        return self.folder / str(next(self._numbers))


def reused_stager(*, shared):
    return DefaultStager(
        StagingOptions(
            use_pinned_memory=False,
            use_shared_memory=shared,
            use_async_staging=False,
            use_non_blocking_copy=False,
        )
    )


def stall(rank):
    warnings.simplefilter("ignore")
    state = llama_state()
    copies = {name: tensor.clone() for name, tensor in state.items()}
    stager = reused_stager(shared=False)

    def bare_copy():
        for name, tensor in state.items():
            copies[name].copy_(tensor)

    with scratch() as folder:
        saves = Saves(state, folder)

        def before(name):
            saves.finish()
            if name == "shardkeep, first save":
                default_saver().close()

        contenders = {
            "shardkeep, first save": saves.ours,
            "shardkeep": saves.ours,
            "bare copy_ into touched memory": bare_copy,
            "DCP default": saves.theirs,
            "DCP, reused stager": lambda: saves.theirs(async_stager=stager),
        }
        seconds = race(contenders, before=before)
        saves.finish()
    return seconds


def slowdown(rank):
    """For each way to save: the stall, the time in the background, and the training lost in that time."""
    warnings.simplefilter("ignore")
    # Like a trainer that feeds an accelerator: many small operators, bound by one core and the GIL.
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(24)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    batch = torch.randn(8, 32)

    def train(until):
        start, steps = time.perf_counter(), 0
        while not until():
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
        return steps, time.perf_counter() - start

    def usual_pace():
        deadline = time.perf_counter() + 0.4
        steps, seconds = train(lambda: time.perf_counter() > deadline)
        return steps / seconds

    plain, shared = reused_stager(shared=False), reused_stager(shared=True)
    with scratch() as folder:
        saves = Saves(llama_state(), folder)
        savers = {
            "shardkeep, thread": saves.ours,
            "shardkeep, process": lambda: saves.ours(executor="process"),
            "DCP, thread, reused stager": lambda: saves.theirs(async_stager=plain),
            "DCP, process, reused stager": lambda: saves.theirs(
                async_stager=shared, async_checkpointer_type=AsyncCheckpointerType.PROCESS
            ),
        }
        results = {}
        for name, save in savers.items():
            rows = []
            for _ in range(REPEATS + 1):
                pace, start = usual_pace(), time.perf_counter()
                future = save()
                paused = time.perf_counter() - start
                steps, seconds = train(future.done)
                rows.append((paused, seconds, seconds - steps / pace, 1 - steps / pace / seconds))
                saves.finish()
            results[name] = [statistics.median(column) for column in zip(*rows[1:], strict=True)]
        default_saver().close()
    # DCP's process would otherwise outlive this one.
    for child in multiprocessing.active_children():
        child.kill()
    return results


def overlapped_stall(rank, shapes):
    """A third of the tensors are a model's parameters, and the others are AdamW's moments."""
    tensors = [*random_state(shapes).values()]
    model = torch.nn.ParameterList(tensors[::3])
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    live = [tensor.detach() for p in model for tensor in (p, *optimizer.state[p].values())]
    pairs = [(tensor.clone(), tensor) for tensor in live]
    with scratch() as folder:
        saves = Saves({"model": model, "optim": optimizer}, folder)
        contenders = {
            "shardkeep": lambda: saves.ours(staging="overlapped"),
            "bare copy_": lambda: [target.copy_(source) for target, source in pairs],
        }
        # The harness would also time its barrier, which competes with the copy in the background.
        dist.destroy_process_group()
        seconds = race(contenders, before=lambda _: saves.finish(), repeats=2 * REPEATS)
        saves.finish()
    return seconds, len(live), sum(tensor.nbytes for tensor in live) / GIB


def show_overlapped_stall():
    for shapes in (llama_shapes(3 * GIB // 2), *[*SHAPES.values()][1:]):
        seconds, count, size = on_ranks(1, overlapped_stall, shapes)
        report(f"Stall with overlapped staging, {size:.2f} GiB in {count} tensors", seconds, {"bare": 10})


def show_stall():
    seconds = on_ranks(1, stall)
    report("Stall of a background save, 1 GiB", seconds, {"bare": 1 / 1.2})
    first = {
        "shardkeep": seconds["shardkeep, first save"],
        "bare copy_": seconds["bare copy_ into touched memory"],
    }
    report("Stall of the first save, which allocates its buffer", first, {"bare": 1 / 2.5})


def show_slowdown():
    print("\nTraining during a background save, 1 GiB")
    print(f"  {'':<30}{'stall':>9}{'writing':>10}{'lost then':>11}{'of its pace':>13}{'lost in all':>13}")
    for name, (paused, seconds, lost, share) in on_ranks(1, slowdown).items():
        print(f"  {name:<30}{paused:7.3f} s{seconds:8.3f} s{lost:9.3f} s{share:13.0%}{paused + lost:11.3f} s")


def main():
    show_overlapped_stall()
    show_stall()
    show_slowdown()
