"""What a child gets that is forked during a save or a load, as a data loader's worker is."""

import gc
import mmap
import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import shardkeep as sk
from shardkeep.backend import StoreContext
from shardkeep.engine.staging import SharedBuffer
from shardkeep.system import gc_pause, spool
from shardkeep.system.gc_pause import gc_paused
from shardkeep_backends.stores.filesystem import FileStore
from shardkeep_backends.stores.object_store.parts import BLOCK, BlockPool, cut
from support import gated

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at /proc")


def in_child(function):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=lambda: theirs.send(function()), daemon=True)
    with ours:
        with theirs:
            child.start()
        result = ours.recv()
    child.join()
    assert child.exitcode == 0
    return result


def held(text):
    """The descriptors and mappings of this process whose names contain `text`."""
    names = Path("/proc/self/maps").read_text().splitlines()
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            names.append(os.readlink(f"/proc/self/fd/{number}"))
    return {name for name in names if str(text) in name}


def collects():
    """Whether the collector runs by itself."""
    runs = []
    gc.callbacks.append(callback := lambda *_: runs.append(None))
    _ = [[] for _ in range(20_000)]
    gc.callbacks.remove(callback)
    return bool(runs)


def settings():
    return gc.isenabled(), gc.get_threshold(), collects()


@pytest.fixture(autouse=True)
def long_pauses(monkeypatch):
    monkeypatch.setattr(gc_pause, "_LONGEST", 60)
    threshold = gc.get_threshold()
    yield
    gc.enable()
    gc.set_threshold(*threshold)


@pytest.fixture
def store(tmp_path):
    return FileStore(StoreContext("file", str(tmp_path), {}, 10, 1 << 20))


class Forking:
    """State that forks whenever it is saved or loaded, and keeps what `look` returns in the child."""

    def __init__(self, look):
        self.look, self.seen = look, []

    def state_dict(self):
        self.seen.append(in_child(self.look))
        return {"n": 1}

    def load_state_dict(self, _):
        self.seen.append(in_child(self.look))


@pytest.mark.parametrize("enabled", [True, False])
def test_a_child_has_the_collector_as_the_program_had_it(tmp_path, enabled):
    gc.set_threshold(650, 9, 8)
    (gc.enable if enabled else gc.disable)()
    state = {"loader": (loader := Forking(settings))}
    sk.save(tmp_path / "a", state)
    sk.load(tmp_path / "a", state)
    with sk.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, state)
        checkpointer.wait()
        checkpointer.restore(state)
    assert len(loader.seen) >= 4
    assert {*loader.seen, settings()} == {(enabled, (650, 9, 8), enabled)}


def test_a_child_can_pause_the_collector_itself():
    def pause():
        with gc_paused():
            during = collects()
        return during, collects()

    with gc_paused():
        assert in_child(pause) == (False, True)
        assert not collects()


def test_overlapping_pauses_end_with_the_collector_as_it_was():
    before = settings()

    def pause(_):
        for _ in range(100):
            with gc_paused():
                time.sleep(0)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(pause, range(4)))
    assert settings() == before


def test_a_pause_that_ran_out_does_not_end_the_next(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(gc_pause, "_LONGEST", 0.01)
        (first := gc_paused()).__enter__()
    gated.eventually(collects)
    with gc_paused():
        first.__exit__(None, None, None)
        assert not collects()
    assert collects()


def test_what_the_program_sets_during_a_pause_stays():
    with gc_paused():
        gc.disable()
    assert not gc.isenabled()
    gc.enable()
    with gc_paused():
        gc.set_threshold(123, 4, 5)
    assert settings() == (True, (123, 4, 5), True)


def test_a_child_has_no_file_that_is_being_written_or_read(store, tmp_path, monkeypatch):
    seen = []

    def look():
        seen.append((len(held(tmp_path)), in_child(lambda: held(tmp_path))))

    def data():
        yield b"ab"
        look()
        yield b"cd"

    store.put("a", data())
    with store.put_at("b", 2) as write:
        look()
        write(0, b"ef")
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: look() or preadv(*arguments))
    assert store.read_range("a", 0, 4) + store.read_range("b", 0, 2) == b"abcdef"
    assert seen == [(1, set())] * 4


@pytest.mark.parametrize("named", [False, True])
def test_a_child_has_no_spool_file(tmp_path, monkeypatch, named):
    if named:
        monkeypatch.setattr(spool, "_DESCRIPTORS", str(tmp_path / "absent"))
    with spool.spool_file("x", 2, str(tmp_path)) as file:
        assert held(tmp_path) and in_child(lambda: held(tmp_path)) == set()
        file.write(0, b"ab")
        assert Path(file).read_bytes() == b"ab"
    assert not held(tmp_path) and not os.listdir(tmp_path)


def test_a_child_has_no_part_of_an_upload(tmp_path):
    (part,) = cut(
        [bytes(2 * BLOCK)], None, lambda _: 3 * BLOCK, BlockPool(BLOCK), str(tmp_path), lambda: None
    )
    assert held(tmp_path) and in_child(lambda: held(tmp_path)) == set()
    part.release()
    assert not held(tmp_path)


def test_a_fork_waits_for_a_file_that_another_thread_is_opening(store, tmp_path, monkeypatch):
    store.put("a", [b"x"])
    opened, open_file = threading.Event(), os.open

    def slow(path, *arguments):
        number = open_file(path, *arguments)
        if path == str(tmp_path / "a"):
            opened.set()
            time.sleep(0.2)
        return number

    monkeypatch.setattr(os, "open", slow)
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(store.read_range, "a", 0, 1)
        assert opened.wait(30)
        assert in_child(lambda: held(tmp_path)) == set()
    assert read.result() == b"x"


def test_a_child_has_the_programs_mapping_of_a_torch_file_and_not_the_loads(tmp_path):
    torch.save({"none": torch.ones(0), "w": torch.ones(5000), "loader": {"n": 1}}, path := tmp_path / "a.pt")
    own = torch.load(path, mmap=True)
    expected = held(path)
    loader = Forking(lambda: (held(path), own["w"].tolist() == [1] * 5000))
    sk.load(path, state := {"none": torch.ones(0), "w": torch.zeros(5000), "loader": loader})
    assert loader.seen and all(seen == (expected, True) for seen in loader.seen)
    assert state["w"].sum() == 5000


def test_a_child_has_no_snapshot_and_no_socket_to_the_background_process(tmp_path):
    def look():
        return held("/dev/shm/") | held("socket:")

    before = look()
    with (
        gated.installed(tmp_path) as gate,
        sk.Checkpointer(gate.uri("run"), options={"executor": "process"}) as checkpointer,
    ):
        with gate.holding("put", ".safetensors"):
            checkpointer.save(1, {"w": torch.ones(5000)})
            gate.await_arrival()
            assert len(look() - before) >= 4
            assert in_child(look) <= before
        checkpointer.wait()
        assert in_child(look) <= before
        checkpointer.save(2, {"w": torch.full([5000], 2.0)})
    assert [sk.read(tmp_path / f"run/step-{step}")["w"].sum() for step in (1, 2)] == [5000, 10000]


def test_a_child_that_releases_what_it_inherited_loses_nothing_of_its_own():
    buffer, forms = SharedBuffer(), [((1 << 20,), "uint8")]
    buffer.tensors(forms)[0].numpy()[:] = 1

    def reuse():
        numbers = [os.open(__file__, os.O_RDONLY) for _ in range(50)]
        memories = [mmap.mmap(-1, 1 << 20, mmap.MAP_PRIVATE) for _ in range(50)]
        buffer.tensors(forms)[0].numpy()[:] = 2
        written = os.pread(buffer.descriptor(), 1, 0)
        buffer.release()
        return written, {os.read(number, 1) for number in numbers}, {memory[0] for memory in memories}

    assert in_child(reuse) == (b"\2", {b'"'}, {0})
    assert buffer.tensors(forms)[0].numpy().max() == 1
    buffer.release()


def test_a_child_keeps_a_file_that_took_the_number_of_a_closed_one(store):
    store.put("a", [b"x"])
    with open(__file__, "rb") as file:
        assert in_child(lambda: file.read(1)) == b'"'
