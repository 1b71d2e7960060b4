"""Damaged copies are passed over, and a save that fails leaves the one before it."""

import errno
import os
import threading
import time
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

import shardkeep as sk
from backends.layers.peer.cluster import Cluster, assert_is, between_calls, flip, make_state, noisy_wire
from benchmarks.harness import peak_memory
from shardkeep_backends.stores.filesystem import FileStore
from support.logs import logged

MIB = 1 << 20
LARGE = 5000
"""Rows that give each of two ranks an object whose checksums are kept apart from the index."""


def contents(cluster, node):
    folder = cluster.folder(node)
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def failing_puts(when, fault):
    """Runs `fault` midway through each put of a key for which `when` holds."""
    put = FileStore.put

    def faulty(self, key, data, **keywords):
        def interrupted():
            for buffer in data:
                yield buffer
                fault()

        put(self, key, interrupted() if when(key) else data, **keywords)

    return patch.object(FileStore, "put", faulty)


def disk_full():
    raise sk.BackendError(os.strerror(errno.ENOSPC))


def io_threads():
    deadline = time.monotonic() + 5
    while (found := [t for t in threading.enumerate() if t.name == "shardkeep-io"]) and (
        time.monotonic() < deadline
    ):
        time.sleep(0.01)
    return found


def test_a_damaged_copy_of_anything_is_passed_over_and_made_again(ranks, tmp_path):
    cluster = Cluster(tmp_path, "ab")
    model = "data/*/00000-*-model.safetensors"
    damages = [
        (f"peer-*/{model}", lambda path: flip(path, 3 * MIB)),
        (f"peer-*/{model}", lambda path: flip(path, 20)),
        (f"peer-*/{model}", lambda path: flip(path, path.stat().st_size - 1)),
        (f"peer-*/{model}", lambda path: os.truncate(path, MIB)),
        (f"peer-*/{model}", lambda path: path.unlink()),
        (f"sums/{model}", lambda path: flip(path, 0)),
        ("shardkeep.json", lambda path: flip(path, 100)),
        ("peer-*.json", lambda path: flip(path, 100)),
        ("peer-*.json", lambda path: path.write_bytes(b"")),
    ]

    def body(rank):
        cluster.save(make_state(1, rows=LARGE))
        for pattern, damage in damages:
            with between_calls() as leader:
                if leader:
                    damage(cluster.file("a", pattern))
            cluster.restores(1, rows=LARGE)
            assert rank or contents(cluster, "a") == contents(cluster, "b"), pattern

    ranks.run(2, body)


def test_a_damaged_copy_on_a_peer_is_passed_over_with_a_warning(ranks, tmp_path):
    cluster = Cluster(tmp_path, "abc")

    def body(rank):
        cluster.save(make_state(1), replicas=2)
        for node in "bc":
            cluster.wipe("a")
            with between_calls() as leader:
                if leader:
                    flip(cluster.file(node, "00000-*"), 500_000)
            with logged() as messages:
                cluster.restores(1)
            yield from messages

    # Rank 0 asks one of the two first, and so meets the damage in one of the two rounds.
    assert any("Passed over the copy" in m for m in ranks.run(3, lambda rank: [*body(rank)])[0])


def test_copies_that_are_damaged_in_different_blocks_mend_each_other(ranks, tmp_path):
    cluster = Cluster(tmp_path, "ab")

    def body(rank):
        cluster.save(make_state(1, rows=LARGE))
        pattern = "peer-*/data/*/00001-*-model.safetensors"
        whole = cluster.file("a", pattern).read_bytes()
        with between_calls():
            flip(cluster.file(cluster.node, pattern), (2 + rank) * MIB)
        cluster.restores(1, rows=LARGE)
        assert cluster.file("b", pattern).read_bytes() == whole
        with between_calls():
            flip(cluster.file(cluster.node, pattern), 5 * MIB)
        with pytest.raises(sk.CorruptCheckpointError, match=r"(?s)No copy of .*00001-.*node b.*node a"):
            cluster.load(make_state(None, rows=LARGE))

    ranks.run(2, body)


def test_a_newest_index_that_is_damaged_everywhere_does_not_uncover_an_older_save(ranks, tmp_path):
    cluster = Cluster(tmp_path, "ab")

    def body(rank):
        cluster.save(make_state(1))
        cluster.on("cb").save(make_state(2), overwrite=True)
        with between_calls() as leader:
            if leader:
                flip(cluster.file("b", "peer-*.json"), 100)
        with pytest.raises(sk.CorruptCheckpointError, match="Every copy of"):
            cluster.load(make_state(None))
        cluster.save(make_state(3), overwrite=True)
        cluster.restores(3)

    ranks.run(2, body)


def test_a_local_disk_that_cannot_be_read_is_passed_over_but_is_not_called_damage(ranks, tmp_path):
    cluster = Cluster(tmp_path, "ab")
    read_into = FileStore.read_into

    def body(rank):
        def unreadable(self, key, offset, buffers):
            if key.endswith(".safetensors") and rank in broken:
                raise sk.BackendError("Input/output error")
            read_into(self, key, offset, buffers)

        cluster.save(make_state(1))
        with patch.object(FileStore, "read_into", unreadable):
            broken = [0]
            cluster.restores(1, repair=False)
            broken = [0, 1]
            with pytest.raises(sk.BackendError, match=r"(?s)node a: Input/output error"):
                cluster.load(make_state(None))

    ranks.run(2, body)


def test_bytes_that_change_on_the_wire_are_neither_committed_nor_loaded(ranks, tmp_path):
    cluster = Cluster(tmp_path, "ab")

    def body(rank):
        cluster.save(make_state(1))
        with noisy_wire() if rank else nullcontext():
            with pytest.raises(sk.BackendError, match="damaged on its way from rank 0"):
                cluster.save(make_state(2), overwrite=True)
            cluster.wipe("b")
            with pytest.raises(sk.CorruptCheckpointError, match="fails its checksum"):
                cluster.load(make_state(None))
        cluster.restores(1)

    ranks.run(2, body)


def test_a_failure_at_any_stage_commits_nothing_and_leaves_nothing(ranks, tmp_path):
    cluster = Cluster(tmp_path, "abc")
    stages = {"its own object": "/00002-", "a copy": "/00001-", "the manifest": "shardkeep.json"}

    def body(rank):
        cluster.save(make_state(1))
        with between_calls():
            before = contents(cluster, cluster.node)
        for stage, name in stages.items():
            start = time.monotonic()
            with (
                failing_puts(lambda key, name=name: rank == 2 and name in key, disk_full),
                pytest.raises(sk.BackendError, match="No space left"),
            ):
                cluster.save(make_state(2), overwrite=True)
            assert time.monotonic() - start < 15, stage
            assert not io_threads(), stage
            # A rank that has given its word keeps the new objects, since the others might have committed.
            after = contents(cluster, cluster.node)
            if stage == "the manifest":
                after = {path: data for path, data in after.items() if path in before or len(path.parts) == 1}
            assert after == before, stage
            cluster.restores(1)
        cluster.save(make_state(3), overwrite=True)
        with between_calls():
            assert len([*cluster.folder(cluster.node).iterdir()]) == 2

    ranks.run(3, body)


def test_a_commit_that_reaches_only_some_nodes_leaves_both_saves_whole(ranks, tmp_path):
    cluster = Cluster(tmp_path, "abc")

    def body(rank):
        def late_disk_full():
            while len([*cluster.folder("a").glob("peer-*.json")]) < 2:
                time.sleep(0.01)
            disk_full()

        cluster.save(make_state(1))
        with (
            failing_puts(lambda key: rank > 0 and "/" not in key, late_disk_full),
            pytest.raises(sk.BackendError),
        ):
            cluster.save(make_state(2), overwrite=True)
        cluster.restores(2, repair=False)
        cluster.wipe("a")
        cluster.restores(1)

    ranks.run(3, body)


@pytest.mark.parametrize("fault", ["dies", "hangs"])
def test_a_partner_that_is_lost_midway_fails_the_save_in_time(ranks, tmp_path, fault):
    cluster = Cluster(tmp_path, "abc")

    def body(rank):
        cluster.save(make_state(1))
        over = threading.Event()
        lose = (lambda: os._exit(1)) if fault == "dies" else over.wait
        start = time.monotonic()
        with (
            failing_puts(lambda key: rank == 1 and "/00000-" in key, lose),
            pytest.raises((sk.CoordinationError, sk.BackendError)),
        ):
            cluster.save(make_state(2), overwrite=True, timeout=2)
        over.set()
        assert time.monotonic() - start < 10
        assert not io_threads()

    ranks.run(3, body, dead=[1] if fault == "dies" else [])
    ranks.run(2, lambda rank: cluster.on("ac").restores(1))


def test_a_repair_that_fails_only_warns(ranks, tmp_path):
    cluster = Cluster(tmp_path, "ab")

    def body(rank):
        cluster.save(make_state(1))
        cluster.wipe("b")
        cluster.restores(1, repair=False)
        assert not cluster.folder("b").exists()
        state = make_state(None)
        with failing_puts(lambda key: True, disk_full), logged() as messages:
            cluster.load(state)
        assert_is(state, 1)
        return messages

    assert "fewer copies than it should: No space left" in ranks.run(2, body)[1][0]


def test_foreign_files_survive_an_overwrite(ranks, tmp_path):
    cluster = Cluster(tmp_path, "ab")

    def body(rank):
        cluster.save(make_state(1))
        foreign = [cluster.folder(cluster.node) / name for name in ("notes.txt", "peer-review.json")]
        for path in foreign:
            path.write_text("mine")
        cluster.save(make_state(2), overwrite=True)
        assert all(path.exists() for path in foreign)

    ranks.run(2, body)


def test_memory_stays_within_the_budget_and_nothing_is_pickled(ranks, tmp_path):
    cluster = Cluster(tmp_path, "abb")
    budget = 32 * MIB

    def body(rank):
        state = {"mine": sk.PerRank({name: torch.full((24 * MIB,), rank).byte() for name in "xyz"})}
        cluster.named("warm-up").save({"step": 1})
        refuse = dict.fromkeys(("dump", "dumps", "load", "loads", "Pickler", "Unpickler"))
        with patch.multiple("pickle", **refuse), patch.multiple("torch", save=None, load=None):
            saving = peak_memory(lambda: cluster.save(state, memory_budget=budget))
            cluster.wipe("b")
            state["mine"].value["y"].fill_(9)
            loading = peak_memory(lambda: cluster.load(state, memory_budget=budget))
        assert (state["mine"].value["y"] == rank).all()
        return max(saving, loading)

    assert max(ranks.run(3, body)) < budget


@pytest.mark.parametrize("format", ["torch", "hf"])
def test_other_formats_get_the_same_protection(ranks, tmp_path, format):
    cluster = Cluster(tmp_path, "abc")

    def body(rank):
        uri, options = f"{format}+{cluster.uri}", cluster.options()
        for seed in (1, 2):
            sk.save(uri, make_state(seed)["model"], overwrite=True, options=options)
        for node in "abc":
            cluster.wipe(node)
            state = make_state(None)
            assert sk.load(cluster.uri, state["model"], options=options).format == format
            assert_is(state | {"step": 2}, 2)

    ranks.run(3, body)
