"""A checkpoint outlives the loss of nodes, wherever the ranks come back."""

import shutil
import socket
import warnings
from collections import Counter
from itertools import combinations
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import shardkeep as sk
from backends.layers.peer.cluster import Cluster, assert_is, between_calls, make_state, whole_weight
from shardkeep_backends.layers.peer.transport import PGTransport
from support import models


def save(rank, cluster, seed=1, options=()):
    cluster.save(make_state(seed), overwrite=True, **dict(options))


def restore(rank, cluster, seed=1, dim=0):
    cluster.restores(seed, dim=dim)


def assert_protected(cluster, copies):
    nodes = sorted(set(cluster.nodes))
    assert {len(set(found) & set(nodes)) for found in cluster.copies().values()} == {copies}
    for pattern in ("peer-*.json", "shardkeep.json"):
        [holders] = cluster.copies(pattern).values()
        assert set(holders) >= set(nodes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nodes", "replicas"), [("ab", 1), ("abc", 1), ("abcde", 1), ("aabbc", 1), ("abc", 2), ("abcde", 2)]
)
def test_any_k_nodes_can_be_wiped_again_and_again(ranks, tmp_path, nodes, replicas):
    cluster = Cluster(tmp_path, nodes)

    def body(rank):
        cluster.save(make_state(1), replicas=replicas)
        assert_protected(cluster, replicas + 1)
        pristine = tmp_path.with_name(f"{tmp_path.name}-pristine")
        with between_calls() as leader:
            if leader:
                shutil.copytree(tmp_path, pristine)
        losses = [*combinations(sorted(set(nodes)), replicas)]
        for lost in losses:
            with between_calls() as leader:
                if leader:
                    shutil.rmtree(tmp_path)
                    shutil.copytree(pristine, tmp_path)
            cluster.wipe(lost)
            cluster.restores(1)
            assert_protected(cluster, replicas + 1)
        # From here on, only the copies that each recovery made again keep the checkpoint alive.
        for lost in losses[:3]:
            cluster.wipe(lost)
            cluster.restores(1)

    ranks.run(len(nodes), body)


def test_copies_are_spread_evenly(ranks, tmp_path):
    cluster = Cluster(tmp_path, "abcde")
    ranks.run(5, save, cluster, 1, {"replicas": 2})
    assert set(Counter(node for found in cluster.copies().values() for node in found).values()) == {3}


def test_an_intact_job_reads_only_its_own_disks(ranks, tmp_path):
    cluster = Cluster(tmp_path, "abc")

    def body(rank):
        state = {"weight": make_state(1)["model"]["weight"]}
        cluster.save(state)
        blank = {"weight": make_state(None)["model"]["weight"]}
        with patch.object(PGTransport, "fetch", side_effect=AssertionError):
            cluster.load(blank)
        assert torch.equal(blank["weight"].to_local(), state["weight"].to_local())

    ranks.run(3, body)


@pytest.mark.parametrize(
    ("nodes", "dim"), [("cab", 0), ("bxc", 0), ("ca", 0), ("bc", 1), ("xaycz", 0), ("aaccx", 1)]
)
def test_ranks_come_back_on_other_nodes_and_in_other_numbers(ranks, tmp_path, nodes, dim):
    ranks.run(3, save, Cluster(tmp_path, "abc"))
    cluster = Cluster(tmp_path, nodes)
    ranks.run(len(nodes), restore, cluster, 1, dim)
    assert_protected(cluster, 2)


def test_one_process_restores_from_a_node_that_has_everything(ranks, tmp_path):
    cluster = Cluster(tmp_path, "ab")
    ranks.run(2, save, cluster)
    uri = f"peer+file://{cluster.folder('b')}"
    sk.verify(uri)
    assert torch.equal(sk.read(uri)["model"]["weight"], whole_weight(1))
    state = {"model": {"weight": torch.zeros(600, 1000).int(), "bias": torch.zeros(9, 1000).int()}}
    with pytest.warns(UserWarning, match="no second copy"):
        assert sk.load(uri, state).uri == uri
    assert torch.equal(state["model"]["weight"], whole_weight(1))


def test_one_node_of_many_has_the_index_but_not_the_data(ranks, tmp_path):
    cluster = Cluster(tmp_path, "abc")
    ranks.run(3, save, cluster)
    uri = f"peer+file://{cluster.folder('c')}"
    assert sk.inspect(uri).tensors["model.weight"].shape == (600, 1000)
    for call in (sk.read, sk.verify):
        with pytest.raises(sk.CorruptCheckpointError, match="not on this node"):
            call(uri)
    for node in "ab":
        [data] = cluster.folder(node).glob("peer-*/data")
        shutil.copytree(data, tmp_path / "merged", dirs_exist_ok=True)
    assert torch.equal(sk.read(tmp_path / "merged")["model"]["weight"], whole_weight(1))


def test_a_group_converts_to_a_plain_checkpoint_after_a_loss(ranks, tmp_path):
    cluster = Cluster(tmp_path / "nodes", "abc")

    def body(rank):
        cluster.save(make_state(1))
        cluster.wipe("a")
        sk.convert(cluster.uri, tmp_path / "plain", group=dist.group.WORLD, src_options=cluster.options())

    ranks.run(3, body)
    assert torch.equal(sk.read(tmp_path / "plain")["model"]["weight"], whole_weight(1))


def test_too_great_a_loss_is_listed_before_the_state_is_touched(ranks, tmp_path):
    cluster = Cluster(tmp_path, "abcde")

    def body(rank):
        cluster.save(make_state(1))
        lost = [name for name, found in cluster.copies().items() if found == ["b", "c"]]
        cluster.wipe("bc")
        state = make_state(7)
        with pytest.raises(sk.CorruptCheckpointError) as raised:
            cluster.load(state)
        message = str(raised.value)
        assert lost and all(name.partition("/")[2] in message for name in lost)
        assert message.count(".safetensors") == len(lost)
        assert "rank 1 on node b" in message and "absent or empty: b, c" in message
        assert_is(state, 7)

    ranks.run(5, body)


def test_nothing_saved_is_not_found_and_something_saved_is_not_overwritten(ranks, tmp_path):
    cluster = Cluster(tmp_path, "ab")

    def body(rank):
        with pytest.raises(sk.CheckpointNotFoundError, match="on any node"):
            cluster.load(make_state(None))
        cluster.save(make_state(1))
        cluster.wipe("a")
        with pytest.raises(sk.CheckpointExistsError):
            cluster.save(make_state(2))
        cluster.restores(1)

    ranks.run(2, body)


def test_a_node_that_missed_a_save_never_mixes_its_copies_in(ranks, tmp_path):
    cluster = Cluster(tmp_path, "abc")

    def body(rank):
        cluster.save(make_state(1))
        # The order of saves does not rest on the clocks.
        with patch("time.time_ns", return_value=1):
            cluster.on("xbc").save(make_state(2), overwrite=True)
        dist.barrier()
        assert len(cluster.copies("peer-*.json")) == 2
        cluster.restores(2, repair=False)
        # With a part of the new save gone, the whole old one on these nodes is no substitute.
        cluster.on("axb").restores(2, repair=False)
        with pytest.raises(sk.CorruptCheckpointError, match="Too much"):
            cluster.on("aab").load(make_state(None))
        cluster.save(make_state(3), overwrite=True)
        cluster.wipe("x")
        assert len(cluster.copies("peer-*.json")) == 1
        assert len({name.partition("/")[0] for name in cluster.copies()}) == 1
        cluster.restores(3)

    ranks.run(3, body)


def test_a_subgroup_replicates_among_its_own_ranks(ranks, tmp_path):
    cluster = Cluster(tmp_path, "abcde")

    def body(rank):
        group = dist.new_group([1, 3, 4])
        member = rank in (1, 3, 4)
        if member:
            cluster.save({"mine": sk.PerRank(whole_weight(rank, 50))}, group=group)
        cluster.wipe("b")
        if member:
            state = {"mine": sk.PerRank(torch.zeros(50, 1000).int())}
            cluster.load(state, group=group)
            assert torch.equal(state["mine"].value, whole_weight(rank, 50))

    ranks.run(5, body)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b", "d", "e"]


def test_ranks_of_one_node_may_have_paths_of_their_own(ranks, tmp_path):
    disks = Cluster(tmp_path, "abcd")

    def body(rank):
        node = "left" if rank < 2 else "right"
        disks.save(make_state(1), node=node)
        disks.wipe("ab")
        disks.restores(1, node=node)
        disks.wipe("cd")
        disks.restores(1, node=node)

    ranks.run(4, body)


def test_too_few_nodes_warn_of_what_is_not_protected(ranks, tmp_path):
    def body(rank):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            sk.save(f"peer+file://{tmp_path}/host", make_state(1))
            Cluster(tmp_path, "ab").save(make_state(1), replicas=2)
            Cluster(tmp_path, "ab", "enough").save(make_state(1))
            Cluster(tmp_path, "aa", "unwanted").save(make_state(1), replicas=0)
        return [str(warning.message) for warning in caught if warning.category is UserWarning]

    one, two = ranks.run(2, body)[0]
    assert f"no second copy, and is lost with node {socket.gethostname()}" in one
    assert "survives the loss of 1 of them, not of 2" in two


def test_bad_options_are_refused_on_every_rank(ranks, tmp_path):
    cluster = Cluster(tmp_path, "ab")

    def body(rank):
        with pytest.raises(sk.CoordinationError, match="1 on rank 0 and 2 on rank 1"):
            cluster.save(make_state(1), replicas=rank + 1)
        with pytest.raises(sk.CheckpointError, match="'replicas' must be a whole number"):
            cluster.save(make_state(1), replicas=-1)
        with pytest.raises(sk.CheckpointError, match="needs collectives"):
            sk.save(cluster.uri, make_state(1), collective=False)
        with pytest.raises(sk.CheckpointError, match="cannot be used with reader"):
            sk.load(cluster.uri, make_state(1), reader=0)

    ranks.run(2, body)
    assert not any(tmp_path.iterdir())


def test_training_goes_on_after_a_loss_as_if_unbroken(ranks, tmp_path):
    cluster = Cluster(tmp_path, "abc")

    def body(rank):
        def job(seed):
            model = models.parallelize(models.Net(seed), "fsdp2")
            return {"model": model, "optim": models.adamw(model)}

        first, second = job(0), job(1)
        models.train(*first.values(), 2)
        cluster.save(first)
        cluster.wipe("a")
        cluster.load(second)
        assert models.train(*second.values(), 2, start=2) == models.train(*first.values(), 2, start=2)

    ranks.run(3, body)
