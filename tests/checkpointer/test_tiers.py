"""A fast root on each node's own disk, and a durable one."""

import shutil

import pytest
import torch
import torch.distributed as dist

import shardkeep as sk
from shardkeep.engine.staging import Stage
from support import gated
from support.models import Net, adamw, assert_same, gathered, parallelize, train
from support.steps import corrupt, fill, folders, resume, state_at


def test_both_roots_get_one_snapshot_and_keep_their_own_steps(gate, monkeypatch):
    snapshots, snapshot = [], Stage.snapshot
    monkeypatch.setattr(Stage, "snapshot", lambda *arguments: snapshots.append(1) or snapshot(*arguments))
    durable = sk.Tier(gate.folder / "far", every_steps=3, keep_last=3)
    fill(gate.folder / "near", range(1, 14), every_steps=2, keep_last=2, durable=durable)
    assert folders(gate.folder / "near") == [10, 12] and folders(gate.folder / "far") == [6, 9, 12]
    assert len(snapshots) == len([2, 3, 4, 6, 8, 9, 10, 12])
    assert [e.step for e in gated.events if (e.kind, e.tier) == ("committed", "durable")] == [3, 6, 9, 12]
    assert sk.Checkpointer(gate.folder / "near", durable=durable).steps() == [6, 9, 10, 12]


def test_a_slow_upload_holds_up_no_fast_step_and_keeps_its_snapshot(gate):
    durable = sk.Tier(gate.uri("far"), every_steps=10)
    state = state_at(10)
    with sk.Checkpointer(gate.folder / "near", keep_last=1, durable=durable) as ckpt, gate.holding("put"):
        for step in range(10, 15):
            state["w"].fill_(step)
            ckpt.save(step, state)
        gated.eventually(lambda: folders(gate.folder / "near") == [14])
    assert_same(sk.read(gate.folder / "far" / "step-10"), state_at(10))


def test_a_failure_in_one_root_does_not_lose_the_step_in_the_other(gate):
    durable = sk.Tier(gate.uri("far"), every_steps=1)
    with gate.failing("put"), pytest.raises(sk.BackendError, match="far/step-1 failed"):
        fill(gate.folder / "near", [1], durable=durable)
    assert resume(gate.folder / "near", durable=durable) == (1, 0)


def test_restore_takes_the_newest_whole_step_and_says_where_it_was(tmp_path):
    near, far = tmp_path / "near", tmp_path / "far"
    durable = sk.Tier(far, every_steps=2)
    fill(near, [1, 2, 3, 4, 5], durable=durable)
    with sk.Checkpointer(near, durable=durable) as ckpt:
        for root, step, tier in [
            (near, 5, "main"),
            (near, 4, "main"),
            (far, 4, "durable"),
            (near, 3, "main"),
        ]:
            assert ckpt.restore(state_at(0)) == step
            assert (ckpt.restored.tier, ckpt.restored.uri) == (tier, f"file://{root}/step-{step}")
            corrupt(root, step)


def test_a_rollback_reaches_the_durable_root_with_its_first_step(tmp_path):
    near, durable = tmp_path / "near", sk.Tier(tmp_path / "far", every_steps=10)
    fill(near, [10, 20, 30], durable=durable)
    with sk.Checkpointer(near, durable=durable) as ckpt:
        ckpt.restore(state_at(0), 10)
        for step in (11, 12):
            ckpt.save(step, state_at(step, run=1))
    shutil.rmtree(near)
    assert resume(near, durable=durable) == (11, 1)


def test_of_two_saves_of_one_step_the_later_is_restored(gate):
    near, durable = gate.uri("near"), sk.Tier(gate.uri("far"), every_steps=1)
    fill(near, [1], durable=durable)
    with gate.failing("put", "near/step-1"), sk.Checkpointer(near, durable=durable) as ckpt:
        ckpt.save(ckpt.restore(state_at(0)), state_at(1, run=1), force=True)
        with pytest.raises(sk.BackendError):
            ckpt.wait()
    assert resume(near, durable=durable) == (1, 1)


def test_bad_tiers_are_refused(tmp_path):
    with pytest.raises(sk.CheckpointError, match="every_steps must be"):
        sk.Tier(tmp_path, every_steps=None)
    with pytest.raises(sk.CheckpointError, match="one snapshot, so give dtype"):
        sk.Tier(tmp_path, every_steps=1, options={"dtype": "bfloat16"})
    with pytest.raises(sk.CheckpointError, match="must be another place"):
        sk.Checkpointer(tmp_path, durable=sk.Tier(f"file://{tmp_path}/", every_steps=1))


@pytest.mark.slow
def test_nodes_are_lost_one_by_one_until_only_s3_is_left(ranks, tmp_path, s3):
    far = s3.uri("run")

    def body(rank):
        disk = tmp_path / f"node-{rank}"

        def job(executor="thread"):
            durable = sk.Tier(far, every_steps=3, keep_last=1, options=s3.options)
            options = {"node": f"n{rank}", "repair": False, "executor": executor}
            return sk.Checkpointer(f"peer+file://{disk}", keep_last=2, durable=durable, options=options)

        def fresh(seed):
            model = parallelize(Net(seed), "fsdp2")
            return {"model": model, "optim": adamw(model)}

        state, expected = fresh(0), {}
        with job("process") as ckpt:
            assert ckpt.restore(state) is None
            for step in range(1, 9):
                train(*state.values(), 1, start=step)
                expected[step] = gathered(*state.values())
                ckpt.save(step, state)
        dist.barrier()
        assert folders(disk) == [7, 8]
        for lost, step, tier in [(0, 8, "main"), (1, 6, "durable")]:
            dist.barrier()
            if rank == lost:
                shutil.rmtree(disk)
            dist.barrier()
            with job() as ckpt:
                assert ckpt.steps() == [6, 7, 8]
                state = fresh(1)
                assert (ckpt.restore(state), ckpt.restored.tier) == (step, tier)
                assert_same(gathered(*state.values()), expected[step])
                if tier == "durable":
                    ckpt.save(7, state)
                    ckpt.wait()
                    assert ckpt.steps() == [6, 7]
        assert folders(disk) == [7]

    ranks.run(3, body)
    assert sk.Checkpointer(far, options=s3.options).steps() == [6]


def test_each_node_clears_what_a_killed_save_left_on_it(ranks, tmp_path):
    def body(rank):
        disk, options = tmp_path / str(rank), {"node": str(rank)}
        for step in (1, 9):
            sk.save(f"peer+file://{disk}/step-{step}", {"w": torch.ones(9)}, options=options)
            next(disk.glob(f"step-{step}/peer-*.json")).unlink()
        dist.barrier()
        fill(f"peer+file://{disk}", [2], options=options)
        return folders(disk)

    assert ranks.run(2, body) == [[2, 9], [2, 9]]
