"""A large group runs its rounds along a tree, with the same guarantees."""

import os
import signal
import time
from collections import Counter
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import shardkeep as sk
from coordinator.test_failures import Broken, fails, replicated, works
from shardkeep.coordinator import hosted, kv, topology
from shardkeep.coordinator.group import coordinator_of
from shardkeep.coordinator.rounds import GroupOperation
from shardkeep.tensors import torch_private
from simulation.scale import simulate
from support.faults import faulty
from support.logs import logged
from support.models import assert_same
from support.trees import as_tree, counted_requests


@given(st.lists(st.integers(1, 70), min_size=1, max_size=40), st.sampled_from([2, 3, 16]))
def test_every_rank_has_one_parent_that_counts_it(hosts, fan_out):
    names = [b"%d" % host for host, count in enumerate(hosts) for _ in range(count)]
    with mock.patch.object(topology, "FAN_OUT", fan_out):
        nodes = topology.nodes_of(names)
        places = [topology.place_of(rank, nodes) for rank in range(len(names))]
    parents = [place.parent for place in places]
    assert parents[0] is None and all(parent < rank for rank, parent in enumerate(parents) if rank)
    assert [place.children for place in places] == [parents.count(rank) for rank in range(len(names))]
    assert all(names[place.leader] == name for place, name in zip(places, names, strict=True))


@pytest.mark.parametrize("ranks_per_node", [1, 2, 4])
def test_rank_zero_gets_every_message_and_no_keys_pile_up(ranks, ranks_per_node):
    def body(rank):
        sent = [
            [b""] * 4,
            [b"a", b"b", b"a", b"b"],
            [bytes([n]) * (5 << 20) for n in range(4)],
        ]
        counts = []
        with as_tree(rank, ranks_per_node):
            for _ in range(3):
                with (coordinator := coordinator_of(None)).begin("talk", 30) as operation:
                    for messages in sent:
                        assert operation.agree(messages[rank], b"|".join) == b"|".join(messages)
                dist.barrier()
                servers = [coordinator.kv.store, coordinator.tree._server]
                counts.append([server.num_keys() for server in servers if server])
                dist.barrier()
        assert counts[0] == counts[-1]
        return coordinator.tree.spec.place.parent

    assert ranks.run(4, body) == [None, 0, 0, 0 if ranks_per_node == 4 else 2]


@pytest.mark.parametrize("tree", [False, True])
def test_a_repeated_save_takes_two_rounds_and_a_load_five(ranks, tmp_path, tree):
    def body(rank):
        rounds = []
        with as_tree(rank) if tree else nullcontext():
            works(tmp_path / "first")
            for call in (sk.save, sk.load):
                exchange = GroupOperation._exchange
                with mock.patch.object(
                    GroupOperation, "_exchange", autospec=True, side_effect=exchange
                ) as seen:
                    call(tmp_path / "second", replicated())
                rounds.append(seen.call_count)
        return rounds

    assert ranks.run(4, body) == [[2, 5]] * 4


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_background_saves_to_two_tiers_overlap_other_calls(ranks, tmp_path, executor):
    def body(rank):
        durable, state = (
            sk.Tier(tmp_path / "durable", every_steps=1),
            {"mine": sk.PerRank(rank), "w": torch.ones(9)},
        )
        with (
            as_tree(rank),
            sk.Checkpointer(tmp_path / "main", durable=durable, options={"executor": executor}) as run,
        ):
            for step in range(3):
                run.save(step, state)
                works(tmp_path / "other")
        return coordinator_of(None).tree is not None

    assert all(ranks.run(4, body))
    for root in ("main", "durable"):
        assert sk.read(tmp_path / root / "step-2", "mine") == {"mine": {n: n for n in range(4)}}


@pytest.mark.parametrize("culprit", range(4))
def test_one_ranks_error_reaches_all_with_its_cause(ranks, tmp_path, culprit):
    def body(rank):
        state = {"data": Broken("state_dict" if rank == culprit else None)}
        with as_tree(rank):
            # Before the tree is built, and after.
            for _ in range(2):
                fails(sk.CheckpointError, "the shard index is gone", sk.save, tmp_path, state, overwrite=True)
                works(tmp_path)

    ranks.run(4, body)


@pytest.mark.slow
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("victim", [2, 3])
def test_a_dead_or_frozen_rank_is_named_and_its_children_are_not(ranks, tmp_path, victim, fate):
    def body(rank):
        def die(operation, key):
            if rank == victim and operation == "write":
                os.kill(os.getpid(), fate)

        with as_tree(rank):
            works(tmp_path)
            with faulty(die):
                named = rf"(no response from|connection to) rank {victim} "
                arguments = f"faulty://{tmp_path}", replicated(2.0)
                fails(sk.CoordinationError, named, sk.save, *arguments, overwrite=True, timeout=2)

    ranks.run(4, body, dead=[victim])
    assert_same(sk.read(tmp_path), replicated())


@pytest.mark.slow
@pytest.mark.parametrize("absent", [0, 2, 3])
def test_a_rank_that_leaves_out_a_call_is_named_and_joins_the_next(ranks, tmp_path, absent):
    def body(rank):
        with as_tree(rank):
            works(tmp_path)
            if rank != absent:
                named = f"no response from rank {absent} "
                fails(sk.CoordinationError, named, sk.save, tmp_path, {}, overwrite=True, timeout=1)
            dist.barrier()
            works(tmp_path)

    ranks.run(4, body)


def test_ranks_that_cannot_connect_use_the_jobs_store_and_say_so(ranks, tmp_path):
    def body(rank):
        refuse = mock.patch.object(hosted, "connect", side_effect=ConnectionRefusedError("refused"))
        with as_tree(rank), refuse if rank == 3 else nullcontext(), logged() as messages:
            works(tmp_path)
            works(tmp_path)
        return coordinator_of(None).tree, [
            text for text in messages if "[rank 3]" in text and "refused" in text
        ]

    assert [(tree, len(said)) for tree, said in ranks.run(4, body)] == [(None, 1), *[(None, 0)] * 3]


def test_a_step_that_saves_nothing_costs_one_request_for_each_node(ranks, tmp_path):
    def body(rank):
        with as_tree(rank, 2), sk.Checkpointer(tmp_path, every_seconds=3600, save_on_sigterm=True) as run:
            run.restore({})
            with counted_requests() as counts:
                assert not any(run.save(step, {"step": step}) for step in range(20))
            dist.barrier()
            if rank == 3:
                os.kill(os.getpid(), signal.SIGTERM)
            for step in range(20, 40):
                dist.barrier()
                if run.save(step, {"step": step}):
                    break
            assert run.should_stop
        return counts[None, "job"], step

    requests, steps = zip(*ranks.run(4, body), strict=True)
    assert sum(requests) == 2 * 20 and set(steps) == {sk.read(tmp_path)["step"]}


def test_the_roll_call_waits_for_ranks_that_poll_slowly(ranks):
    def body(rank):
        with coordinator_of(None).begin("wait", 30) as operation:
            operation.barrier()
        with (
            pytest.raises(sk.CoordinationError) as raised,
            coordinator_of(None).begin("wait", 1) as operation,
        ):
            # As with 12,500 ranks. Rank 1 polls once just before the others time out.
            operation._interval = 2.5
            operation._polled_at = time.monotonic() - 1.6
            while rank == 1:
                operation._progress_at = time.monotonic() - 0.9
                operation.check()
                time.sleep(0.05)
            operation.barrier()
        return str(raised.value)

    assert all("rank 1 made no progress" in message for message in ranks.run(2, body))


@pytest.mark.slow
def test_the_busiest_rank_makes_no_more_requests_in_a_larger_job():
    small, large = simulate(160), simulate(2200)
    for call in ("save", "load"):
        assert large[call].requests < 1.2 * small[call].requests < 150


def test_on_torch_2_7_no_server_is_sent_64_kib_at_once(ranks):
    def body(rank):
        messages = [bytes([n]) * 200_000 for n in range(4)]
        call, unanswered, most = hosted._Client._call, Counter(), 0

        def measured(client, method, *arguments):
            nonlocal most
            unanswered[client] += sum(len(each) for each in arguments if isinstance(each, bytes))
            most = max(most, unanswered[client])
            if method.__name__ not in ("set", "append"):
                unanswered[client] = 0
            return call(client, method, *arguments)

        with (
            as_tree(rank),
            mock.patch.object(torch_private, "LIBUV_DROPS_LONG_REQUESTS", True),
            mock.patch.object(hosted._Client, "_call", measured),
        ):
            kv.piece_size.cache_clear()
            try:
                for _ in range(2):
                    with coordinator_of(None).begin("talk", 30) as operation:
                        assert operation.agree(messages[rank], b"|".join) == b"|".join(messages)
            finally:
                kv.piece_size.cache_clear()
        return most

    assert all(0 < most < 64 << 10 for most in ranks.run(4, body))
