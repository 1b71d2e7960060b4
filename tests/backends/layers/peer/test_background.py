"""The peer layer behind `async_save` and the `Checkpointer`."""

import re
import subprocess
import sys
import threading
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import shardkeep as sk
from backends.layers.peer.cluster import Cluster, assert_is, between_calls, make_state
from shardkeep_backends.stores.filesystem import FileStore
from support.manual import ROOT


def scribble(state):
    state["model"]["weight"].to_local().fill_(-1)
    state["model"]["bias"].fill_(-1)


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_background_saves_replicate_beside_collectives(ranks, tmp_path, executor):
    cluster = Cluster(tmp_path, "ab")

    def body(rank):
        options = cluster.options(executor=executor, max_in_flight=2)
        futures = []
        for seed in range(1, 5):
            state = make_state(seed)
            futures.append(sk.async_save(cluster.uri, state, overwrite=True, options=options))
            scribble(state)
            for _ in range(5):
                dist.all_reduce(gradient := torch.full((50_000,), float(seed)))
                assert (gradient == 2 * seed).all()
        for future in futures:
            future.result()
        cluster.wipe("a")
        cluster.restores(4)

    ranks.run(2, body)


def test_training_and_loads_go_on_while_a_copy_is_under_way(ranks, tmp_path):
    cluster = Cluster(tmp_path, "abc")
    put = FileStore.put

    def body(rank):
        reached, released = threading.Event(), threading.Event()

        def held(self, key, data, **keywords):
            if f"/{(rank - 1) % 3:05}-" in key and self.uri.endswith("/next"):
                reached.set()
                released.wait()
            put(self, key, data, **keywords)

        cluster.save(make_state(1))
        cluster.wipe("b")
        following = cluster.named("next")
        with patch.object(FileStore, "put", held):
            future = sk.async_save(following.uri, make_state(2), options=cluster.options())
            assert reached.wait(30)
            dist.all_reduce(torch.ones(3))
            cluster.restores(1)
            with between_calls():
                assert not future.done() and not following.copies("peer-*.json")
            released.set()
            future.result()
        following.restores(2)

    ranks.run(3, body)


def test_tiers_restore_from_peers_while_they_can_and_then_from_s3(ranks, tmp_path, s3):
    far = s3.uri("run")
    cluster = Cluster(tmp_path, "abc")

    def checkpointer(cluster):
        durable = sk.Tier(far, every_steps=2, keep_last=2, options=s3.options)
        return sk.Checkpointer(cluster.uri, keep_last=1, durable=durable, options=cluster.options())

    def restored(cluster):
        with checkpointer(cluster) as ckpt:
            step = ckpt.restore(state := make_state(None))
            assert_is(state, step)
            return step, ckpt.restored.tier, ckpt.restored.uri

    def first_job(rank):
        with checkpointer(cluster) as ckpt:
            for step in range(1, 8):
                ckpt.save(step, state := make_state(step))
                scribble(state)
        with between_calls():
            assert {name.partition("/")[0] for name in cluster.copies("*")} == {".shardkeep", "step-7"}
        for nodes in ("xbc", "xyc", "xyz"):
            # In the end no node of the first job is left, and each restore has passed the copies on.
            moved = cluster.on(nodes)
            assert restored(moved) == (7, "main", f"{moved.uri}/step-7")

    ranks.run(3, first_job)
    assert ranks.run(2, lambda rank: restored(cluster.on("zx"))[:2]) == [(7, "main")] * 2
    assert ranks.run(2, lambda rank: restored(cluster.on("aq"))) == [(6, "durable", f"{far}/step-6")] * 2
    assert sk.Checkpointer(far, options=s3.options).steps() == [4, 6]


@pytest.mark.slow
def test_the_example_loses_a_node_and_follows_the_unbroken_run():
    script = ROOT / "docs/examples/node_loss.py"
    before, after = subprocess.check_output([sys.executable, script], text=True).split("is lost")
    unbroken, resumed = (re.findall(r"step (\d): loss (\S+)", output) for output in (before, after))
    assert len(unbroken) == 7 and resumed == unbroken[4:]
    assert "dogwood holds the shards of ranks [0, 1]" in after
