"""Timing contenders in turn, in one run, and printing medians and ratios."""

import os
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

GIB = 1 << 30
MIB = 1 << 20
REPEATS = int(os.environ.get("BENCH_REPEATS", "5"))


def llama_shapes(size=GIB):
    """Names and shapes of a Llama with width 2048 that comes closest to `size` bytes in bf16."""
    width, hidden, vocabulary = 2048, 5632, 32000
    layer = {
        **{f"self_attn.{name}_proj.weight": (width, width) for name in "qo"},
        **{f"self_attn.{name}_proj.weight": (256, width) for name in "kv"},
        **{f"mlp.{name}_proj.weight": (hidden, width) for name in ("gate", "up")},
        "mlp.down_proj.weight": (width, hidden),
        **{f"{name}_layernorm.weight": (width,) for name in ("input", "post_attention")},
    }
    layers = round((size / 2 - 2 * vocabulary * width) / sum(torch.Size(s).numel() for s in layer.values()))
    return {
        "model.embed_tokens.weight": (vocabulary, width),
        **{f"model.layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()},
        "model.norm.weight": (width,),
        "lm_head.weight": (vocabulary, width),
    }


SHAPES = {
    "1 GiB Llama": llama_shapes(),
    "512 tensors of 1.4 MiB": {f"experts.{n}.weight": (512, 1408) for n in range(512)},
    "6 tensors of 128 MiB": {f"tables.{n}.weight": (16384, 4096) for n in range(6)},
}


def llama_state(size=GIB, shard_dim=None):
    return random_state(llama_shapes(size), shard_dim)


def random_state(shapes, shard_dim=None):
    """Random bf16 tensors in memory that has been touched; DTensors over the world with `shard_dim`."""
    noise = torch.randn(1 << 20).to(torch.bfloat16)

    def random(shape):
        tensor = torch.empty(shape, dtype=noise.dtype)
        for part in tensor.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)])
        return tensor

    if shard_dim is None:
        return {name: random(shape) for name, shape in shapes.items()}
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    state = {}
    for name, shape in shapes.items():
        dim = min(shard_dim, len(shape) - 1)
        local = [n // mesh.size() if d == dim else n for d, n in enumerate(shape)]
        state[name] = DTensor.from_local(random(local), mesh, [Shard(dim)])
    return state


def race(contenders, *, before=lambda name: None, repeats=REPEATS, warm_up=True):
    """The median seconds of each callable. They take turns, so that drift hits all alike.

    `before(name)` is not timed. With a process group, all ranks call this, and the slowest counts.
    """
    times = {name: [] for name in contenders}
    for _ in range(repeats + warm_up):
        for name, contender in contenders.items():
            before(name)
            _barrier()
            start = time.perf_counter()
            contender()
            _barrier()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[warm_up:]) for name, seconds in times.items()}


def report(title, seconds, targets=None, ours="shardkeep"):
    """Print each median, and our speed as a multiple of each other contender's.

    `targets` maps the start of a name to the multiple to reach, against the fastest such contender.
    """
    print(f"\n{title}")
    goals = {
        min((name for name in seconds if name.startswith(prefix)), key=seconds.get): target
        for prefix, target in (targets or {}).items()
    }
    for name, median in seconds.items():
        ratio = median / seconds[ours]
        line = f"  {name:<44}{median:9.3f} s" + (f"   ours is {ratio:6.2f}x" if name != ours else "")
        if name in goals:
            line += f"   target {goals[name]:g}x: {'met' if ratio >= goals[name] else 'MISSED'}"
        print(line, flush=True)


def peak_memory(work):
    """The most private memory, in bytes, that `work()` adds to this process, sampled every 2 ms."""

    def resident():
        _, pages, shared, *_ = Path("/proc/self/statm").read_text().split()
        return (int(pages) - int(shared)) * os.sysconf("SC_PAGE_SIZE")

    done = threading.Event()
    samples = [resident()]

    def sample():
        while not done.wait(0.002):
            samples.append(resident())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        done.set()
        sampler.join()
    return max([*samples, resident()]) - samples[0]


@contextmanager
def scratch():
    """A temporary folder on the disk to measure: under BENCH_DIR, or else the system's."""
    path = Path(tempfile.mkdtemp(prefix="shardkeep-bench-", dir=os.environ.get("BENCH_DIR")))
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def minio_server():
    """MinIO on the loopback interface: the binary at TEST_MINIO, or else one that is installed for this."""
    from support.servers import run_s3

    installer = Path(__file__).parents[2] / ".ci/minio"
    return run_s3(os.environ.get("TEST_MINIO") or subprocess.check_output([installer], text=True).strip())


def on_ranks(size, body, *arguments):
    """Rank 0's result of `body(rank, *arguments)`, run in `size` fresh processes that share the cores."""
    from support.ranks import RankPool

    def with_threads(rank):
        torch.set_num_threads(max(os.cpu_count() // size, 1))
        return body(rank, *arguments)

    pool = RankPool()
    try:
        return pool.run(size, with_threads, timeout=3600)[0]
    finally:
        pool.close()


def _barrier():
    if dist.is_initialized():
        dist.barrier()
