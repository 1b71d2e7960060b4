"""Ten times the bytes cost ten times as much and no more memory, and a tensor may pass 4 GiB."""

import os
import shutil
import time
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open

import shardkeep as sk
from benchmarks.harness import GIB, MIB
from support.growth import Growth
from support.hostile import unmapped
from support.soak import LONG, count

STRETCH = count(MIB, 64 * MIB)


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def stretches(tensors):
    """Views of the tensors' memory, each with what it should hold: no 8 bytes are the same twice."""
    ramp = torch.arange(STRETCH // 8)
    views = (view for tensor in tensors for view in tensor.view(-1).view(torch.int64).split(len(ramp)))
    return ((view, ramp[: len(view)], number << 32) for number, view in enumerate(views))


def fill(state):
    for view, ramp, start in stretches(state.values()):
        torch.add(ramp, start, out=view)


def check_and_clear(state):
    for view, ramp, start in stretches(state.values()):
        assert torch.equal(view.sub_(start), ramp)
        view.zero_()


def uncached(folder):
    """The page cache would hold the smaller checkpoint and not the larger."""
    for path in folder.rglob("*.safetensors"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return folder


def test_bytes(folder):
    """A quick run counts lines, which grow with the buffers that are filled. A long one watches memory."""
    budget = count(16 * MIB, 256 * MIB)
    options = {"memory_budget": budget, "threads": count(1, None)}
    growth = Growth("MiB", (4, 8, 20), (1024, 10 * 1024), clock=time.perf_counter)
    for size in growth:
        each = min(size, count(4, 128))
        state = {f"w{n}": torch.empty(each * 256, 2048, dtype=torch.bfloat16) for n in range(size // each)}
        fill(state)
        saved = growth.measure("save", sk.save, folder / "saved", state, options=options)
        check_and_clear(state)
        loaded = growth.measure("load", sk.load, uncached(folder / "saved"), state, options=options)
        assert size * MIB <= loaded.bytes <= saved.bytes * 1.01 <= size * MIB * 1.02
        check_and_clear(state)
        del state
        growth.measure("verify", sk.verify, uncached(folder / "saved"), options=options)
        growth.measure(
            "convert to hf",
            sk.convert,
            uncached(folder / "saved"),
            f"hf+file://{folder}/hf",
            dst_options=options,
        )
        for name in ("saved", "hf"):
            shutil.rmtree(folder / name)
    assert all(max(peaks) <= budget for peaks in growth.memory.values())


def read_by_its_own_library(format, path, state):
    if format == "dcp":
        dcp.load(state, checkpoint_id=path, no_dist=True)
    elif format == "torch":
        for key, tensor in torch.load(path, mmap=True).items():
            state[key].copy_(tensor)
    else:
        for file in path.rglob("*.safetensors"):
            with safe_open(file, "pt") as opened:
                for key in set(opened.keys()).intersection(state):
                    state[key].copy_(opened.get_tensor(key))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("format", ["native", "hf", "torch", "dcp"])
def test_a_tensor_over_4_gib_and_one_after_it(format, folder, monkeypatch):
    if not LONG:
        # A zip archive then takes the form that it has past 4 GiB.
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 2 * MIB)
    size = count(3 * MIB, 4 * GIB + 64 * MIB)
    state = {"huge": torch.empty(size, dtype=torch.uint8), "after": torch.empty(64, dtype=torch.uint8)}
    fill(state)
    path, start = folder / "saved", time.perf_counter()
    sk.save(f"{format}+file://{path}", state)
    seconds = time.perf_counter() - start
    check_and_clear(state)
    sk.verify(path)
    with unmapped(path) as uri:
        sk.load(uri, state)
    check_and_clear(state)
    read_by_its_own_library(format, path, state)
    check_and_clear(state)
    if LONG:
        print(f"\nOne tensor of {size:,} bytes, {format}: saved in {seconds:.1f} s, and read back right")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "writer", [torch.save, lambda state, path: dcp.save(state, checkpoint_id=path)], ids=["torch", "dcp"]
)
def test_a_tensor_over_4_gib_that_torch_wrote(writer, folder):
    state = {"huge": torch.empty(count(MIB, 4 * GIB + 64 * MIB), dtype=torch.uint8), "z": torch.empty(8)}
    fill(state)
    writer(state, folder / "saved")
    check_and_clear(state)
    with unmapped(folder / "saved") as remote:
        for uri in (folder / "saved", remote):
            assert sk.load(uri, state).bytes < 1.2 * state["huge"].nbytes
            check_and_clear(state)
