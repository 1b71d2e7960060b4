"""Incremental saves write what has changed, and each is a whole checkpoint."""

import json
import os
import shutil

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import shardkeep as sk
from backends.layers.peer.cluster import Cluster, between_calls
from shardkeep_backends.formats.native import incremental
from support.faults import faulty, flip
from support.held import held_store
from support.logs import logged, observed
from support.models import assert_same

TENSOR = 400 * 1024 * 4
FROZEN = 6 * TENSOR


def state_at(step):
    frozen = {f"w{n}": torch.randn(400, 1024, generator=torch.Generator().manual_seed(n)) for n in range(6)}
    return {"frozen": frozen, "trained": torch.full((400, 1024), float(step)), "step": step}


def sharded_at(step, dim=0):
    mesh, state = init_device_mesh("cpu", (dist.get_world_size(),)), state_at(step)
    for holder, key in [(state, "trained"), *((state["frozen"], key) for key in state["frozen"])]:
        holder[key] = distribute_tensor(holder[key], mesh, [Shard(dim)], src_data_rank=None)
    return state


def blank(state):
    for tensor in (state["trained"], *state["frozen"].values()):
        tensor.zero_()
    return state | {"step": -1}


def chain(root, steps, make=state_at, options=None, save=sk.save):
    return [
        save(f"{root}/{n}", make(n), base=f"{root}/{n - 1}" if n else None, options=options) for n in steps
    ]


def assert_holds(uri, step, options=None):
    sk.verify(uri, options=options)
    assert_same(sk.read(uri, options=options), state_at(step))


@pytest.fixture
def object_per_tensor(monkeypatch):
    monkeypatch.setattr("shardkeep_backends.formats.common._MIN_OBJECT", TENSOR)


def restart():
    incremental.own_saves().clear()


def shared_file(folder):
    return max((p for p in folder.rglob("*.safetensors") if p.stat().st_nlink > 1), key=os.path.getsize)


def reused_by(checkpointer_keywords, root, steps, make=state_at):
    with observed() as events, sk.Checkpointer(root, incremental=True, **checkpointer_keywords) as ckpt:
        ckpt.restore(make(0))
        for step in steps:
            ckpt.save(step, make(step))
    return {(event.tier, event.step): event.reused for event in events if event.kind == "committed"}


@pytest.mark.parametrize("prefix", ["", "zstd+file://", "memory://"])
def test_from_the_third_save_on_only_changes_are_written(tmp_path, prefix):
    reports = chain(root := f"{prefix}{tmp_path}", range(5))
    assert [report.reused for report in reports[:2]] == [0, 0]
    for report in reports[2:]:
        assert report.bytes < 1.01 * TENSOR and 0.8 * FROZEN < report.reused < 1.01 * FROZEN
    for step in range(5):
        assert_holds(f"{root}/{step}", step)
        sk.delete(f"{root}/{step}")


@pytest.mark.parametrize("remote", ["s3", "gcs", "azure"])
def test_a_bucket_copies_on_the_server(request, remote):
    server = request.getfixturevalue(remote)
    root = server.uri("my run #1+[ß]")
    reports = chain(root, range(4), options=server.options)
    assert [report.reused > FROZEN and report.bytes < 1.01 * TENSOR for report in reports] == [0, 0, 1, 1]
    for step in range(3):
        sk.delete(f"{root}/{step}", options=server.options)
    assert_holds(f"{root}/3", 3, server.options)


def test_s3_copies_a_large_object_in_parts(s3, monkeypatch):
    from shardkeep_backends.stores.object_store import s3 as module

    monkeypatch.setattr(module, "_BEST_COPY", module.MIN_PART)
    state = {"w": torch.randn(3 << 20)}
    reports = chain(root := s3.uri(), range(3), lambda _: state, s3.options)
    assert reports[2].reused > state["w"].nbytes and not s3.unfinished_uploads(root)
    assert_same(sk.read(f"{root}/2", options=s3.options), state)


def test_a_step_outlives_the_others_and_a_plain_copy(tmp_path):
    chain(tmp_path, range(4))
    shutil.copytree(tmp_path / "3", tmp_path / "copy")
    for step in range(3):
        shutil.rmtree(tmp_path / str(step))
    assert_holds(tmp_path / "3", 3)
    assert_holds(tmp_path / "copy", 3)
    assert json.loads((tmp_path / "3/shardkeep.json").read_bytes())["version"] == 1


def change_one_bit(state):
    # Through NumPy, so that the tensor's version counter stays as it is.
    state["frozen"]["w3"].numpy().view("uint32")[399, 1023] ^= 1


def swap_two(state):
    frozen = state["frozen"]
    frozen["w1"], frozen["w2"] = frozen["w2"], frozen["w1"]


@pytest.mark.parametrize(
    "change",
    [
        change_one_bit,
        swap_two,
        lambda state: state["frozen"].update(w1=state["frozen"]["w1"].view(torch.int32)),
        lambda state: state["frozen"].update(w1=state["frozen"]["w1"].view(1024, 400)),
        lambda state: state["frozen"].update(renamed=state["frozen"].pop("w1")),
        lambda state: state["frozen"].pop("w0"),
        lambda state: state.update(frozen={"a": torch.ones(3), **state["frozen"]}),
    ],
)
def test_the_content_alone_decides(tmp_path, object_per_tensor, change):
    chain(tmp_path, range(3))
    change(state := state_at(3))
    report = sk.save(tmp_path / "3", state, base=tmp_path / "2")
    assert_same(sk.read(tmp_path / "3"), state)
    assert report.reused >= 4 * TENSOR


def test_a_tensor_that_stops_changing_is_reused_from_its_fourth_equal_save(tmp_path):
    reports = chain(tmp_path, range(7), lambda step: state_at(min(step, 3)))
    assert [report.bytes < TENSOR for report in reports] == [0, 0, 0, 0, 0, 0, 1]
    assert_holds(tmp_path / "6", 3)


def test_equal_block_checksums_are_not_enough(tmp_path, monkeypatch):
    chain(tmp_path, range(3))
    monkeypatch.setattr(incremental._Planner, "_unchanged", lambda self, items, chunks: items)
    change_one_bit(state := state_at(3))
    sk.save(tmp_path / "3", state, base=tmp_path / "2")
    assert_same(sk.read(tmp_path / "3"), state)


@pytest.mark.parametrize(
    "harm", [lambda path: flip(path, 5000), lambda path: os.truncate(path, 99), os.unlink]
)
def test_after_a_restart_a_damaged_object_is_written_again(tmp_path, object_per_tensor, harm):
    chain(tmp_path, range(3))
    harm(shared_file(tmp_path / "2"))
    restart()
    with logged() as messages:
        [report] = chain(tmp_path, [3])
    assert len(messages) == 1 and ".safetensors" in messages[0]
    assert 4.9 * TENSOR < report.reused < 5.1 * TENSOR
    assert_holds(tmp_path / "3", 3)


def test_damage_ends_at_the_next_rewrite(tmp_path):
    options = {"rewrite_every": 3}
    reports = chain(tmp_path, range(3), options=options)
    flip(shared_file(tmp_path / "2"), 5000)
    reports += chain(tmp_path, range(3, 8), options=options)
    assert [bool(report.reused) for report in reports] == [0, 0, 1, 1, 0, 1, 1, 0]
    assert_holds(tmp_path / "4", 4)


def test_a_store_that_cannot_reuse_writes_in_full(tmp_path):
    with held_store():
        assert [report.reused for report in chain(f"held://{tmp_path}", range(3))] == [0, 0, 0]
    assert_holds(tmp_path / "2", 2)


def test_a_file_system_without_links_writes_in_full(tmp_path, monkeypatch):
    chain(tmp_path, range(2))
    link = os.link

    def refusing(source, target, **keywords):
        if str(source).endswith(".safetensors"):
            raise OSError(18, "Invalid cross-device link")
        link(source, target, **keywords)

    monkeypatch.setattr(os, "link", refusing)
    assert chain(tmp_path, [2])[0].reused == 0
    assert_holds(tmp_path / "2", 2)


def test_a_base_that_is_of_no_use_is_named(tmp_path):
    sk.save(f"torch+file://{tmp_path}/other.pt", state_at(0))
    for number, base in enumerate(["absent", "other.pt"]):
        with logged() as messages:
            sk.save(tmp_path / str(number), state_at(1), base=tmp_path / base)
        assert len(messages) == 1 and "in full" in messages[0] and base in messages[0]
        assert_holds(tmp_path / str(number), 1)
    with pytest.warns(UserWarning, match="another kind of store"):
        sk.save(tmp_path / "2", state_at(2), base="memory://elsewhere")
    with pytest.warns(UserWarning, match="format cannot reuse"):
        sk.save(f"dcp+file://{tmp_path}/3", state_at(3), base=tmp_path / "2")


def test_a_checkpoint_can_be_its_own_base(tmp_path):
    for step in range(4):
        report = sk.save(tmp_path, state_at(step), base=tmp_path if step else None, overwrite=True)
    assert report.reused > FROZEN
    assert_holds(tmp_path, 3)


def test_a_base_that_is_deleted_during_the_save_costs_only_time(tmp_path):
    def hook(operation, key):
        shutil.rmtree(tmp_path / "2", ignore_errors=True) if operation == "put" else None

    chain(tmp_path, range(3))
    with faulty(hook):
        chain(f"faulty://{tmp_path}", [3])
    assert_holds(tmp_path / "3", 3)


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_background_saves(tmp_path, executor):
    futures = chain(tmp_path, range(4), options={"executor": executor}, save=sk.async_save)
    assert [future.result().reused > FROZEN for future in futures] == [0, 0, 1, 1]
    assert_holds(tmp_path / "3", 3)


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_checkpointer_reuses_in_each_tier_and_after_a_restart(tmp_path, executor):
    keywords = {
        "keep_last": 1,
        "durable": sk.Tier(tmp_path / "durable", every_steps=2, keep_last=1),
        "options": {"executor": executor},
    }
    reused = reused_by(keywords, tmp_path / "main", range(1, 7))
    restart()
    reused |= reused_by(keywords, tmp_path / "main", [7, 8])
    assert sorted(key for key, size in reused.items() if size < FROZEN) == [
        *(("durable", 2), ("durable", 4), ("main", 1), ("main", 2))
    ]
    assert_holds(tmp_path / "main/step-8", 8)
    assert_holds(tmp_path / "durable/step-8", 8)


@pytest.mark.parametrize("collective", [True, False])
def test_ranks_reuse_their_shards(ranks, tmp_path, collective):
    def body(rank):
        for step in range(4):
            base = tmp_path / str(step - 1) if step else None
            report = sk.save(tmp_path / str(step), sharded_at(step), base=base, collective=collective)
            dist.barrier()
        return report.reused, report.bytes

    reused, written = map(sum, zip(*ranks.run(2, body), strict=True))
    assert reused > FROZEN and written < 1.02 * TENSOR
    assert_holds(tmp_path / "3", 3)


def test_another_world_size_writes_in_full_once(ranks, tmp_path):
    def body(rank, steps):
        restart()
        return [size > 0 for size in reused_by({}, tmp_path, steps, sharded_at).values()]

    assert ranks.run(2, body, [1, 2, 3]) == [[0, 0, 1]] * 2
    assert ranks.run(4, body, [4, 5, 6]) == [[0, 1, 1]] * 4
    assert_holds(tmp_path / "step-6", 6)


def test_per_rank_state_is_reused_once_it_stops_changing(ranks, tmp_path):
    def body(rank):
        def make(step):
            return {
                "own": sk.PerRank({"table": torch.full((TENSOR,), rank + min(step, 2), dtype=torch.uint8)})
            }

        reports = chain(tmp_path, range(6), make)
        sk.load(tmp_path / "5", state := make(0))
        assert_same(state["own"].value, make(5)["own"].value)
        return [report.reused > TENSOR for report in reports]

    assert ranks.run(2, body) == [[0, 0, 0, 0, 0, 1]] * 2


def test_replicas_keep_their_objects_from_save_to_save(ranks, tmp_path):
    reports = ranks.run(3, lambda rank: chain(tmp_path, range(4))[-1])
    assert sum(report.bytes for report in reports) < 1.02 * TENSOR
    assert_holds(tmp_path / "3", 3)


@pytest.mark.parametrize("layers", ["peer", "peer+zstd"])
def test_peers_reuse_their_copies_and_survive_a_lost_node(ranks, tmp_path, layers):
    cluster = Cluster(tmp_path, "abc")

    def body(rank):
        root, keywords = (
            cluster.uri.replace("peer", layers, 1),
            {"keep_last": 1, "options": cluster.options()},
        )
        assert [size > 0 for size in reused_by(keywords, root, range(1, 5), sharded_at).values()] == [
            0,
            0,
            1,
            1,
        ]
        for lost, step in (("a", 4), ("b", 7)):
            cluster.wipe(lost)
            with sk.Checkpointer(root, **keywords) as ckpt:
                restored = ckpt.restore(state := blank(sharded_at(0, 1)))
            assert restored == step
            assert_same(state, sharded_at(step))
            with between_calls():
                reused = reused_by(keywords, root, range(step + 1, step + 4), sharded_at)
            assert reused["main", step + 3] > 0

    ranks.run(3, body)
