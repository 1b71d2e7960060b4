"""`StorageWriter` and `StorageReader` in stock `dcp.save`, `dcp.async_save` and `dcp.load` calls."""

import dataclasses
import fractions
import io
import json
import os
import pickle
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import shardkeep as sk
from shardkeep.dcp import StorageReader, StorageWriter
from shardkeep.tensors.torch_private import group_store
from support.like_stock import needs
from support.models import Net, adamw, assert_same, gathered, parallelize, train
from support.versions import needs_torch

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def sample(seed=0):
    torch.manual_seed(seed)
    return {
        "w": [torch.randn(5, 3).t(), torch.empty(0), torch.tensor(seed)],
        "hidden": (torch.randn(2), {3: torch.randn(1)}),
        "log": {"runs": [{"loss": seed + 0.5}], "name": f"run {seed}"},
    }


def job(layout, seed=0, steps=0):
    model = parallelize(Net(seed), layout)
    train(model, optimizer := adamw(model), steps)
    return model, optimizer


def stock_state(model, optimizer):
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))


def resume(model, optimizer, **source):
    dcp.load(state := stock_state(model, optimizer), **source)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
    return gathered(model, optimizer)


@pytest.mark.parametrize(
    ("format", "layout"),
    [
        ("native", "fsdp2_tp"),
        ("dcp", "hsdp"),
        pytest.param("torch", "fsdp1", marks=needs_torch("2.8", "get_state_dict fails on empty shards")),
    ],
)
def test_a_sharded_job_saves_in_the_named_format_and_reshards(ranks, tmp_path, format, layout):
    path = tmp_path / "step"

    def save(rank):
        model, optimizer = job(layout, steps=2)
        uri = path if format == "native" else f"{format}+file://{path}"
        dcp.save(stock_state(model, optimizer), storage_writer=StorageWriter(uri))
        return gathered(model, optimizer)

    def load(rank):
        loaded = [resume(*job("fsdp2", 1), storage_reader=StorageReader(path))]
        if format == "dcp":
            loaded.append(resume(*job("fsdp2", 2), checkpoint_id=path))
        model, optimizer = job("fsdp2", 3)
        assert sk.load(path, {"model": model, "optim": optimizer}).format == format
        return [*loaded, gathered(model, optimizer)]

    expected = ranks.run(4, save)[0]
    for loaded in ranks.run(3, load)[0]:
        assert_same(loaded, expected)


def test_a_sharded_model_is_exported_to_safetensors(ranks, tmp_path):
    from safetensors.torch import load_file

    def body(rank):
        dcp.save(job("fsdp2")[0].state_dict(), storage_writer=StorageWriter(f"hf+file://{tmp_path}"))
        model = job("tp", 1)[0]
        dcp.load(model.state_dict(), storage_reader=StorageReader(tmp_path))
        assert_same(dict(model.state_dict()), dict(Net().state_dict()))

    ranks.run(2, body)
    assert_same(load_file(tmp_path / "model.safetensors"), dict(Net().state_dict()))


def test_values_that_dcp_spreads_over_ranks_come_back_to_all(ranks, s3):
    uri, options = s3.uri(), s3.options

    def body(rank):
        config = {f"key{number}": number for number in range(6)}
        dcp.save(sample() | {"config": config}, storage_writer=StorageWriter(uri, options=options))
        dcp.load(live := sample(1), storage_reader=StorageReader(uri, options=options))
        assert_same(live, sample())
        sk.load(uri, live := sample(2) | {"config": {}}, options=options)
        assert_same(live, sample() | {"config": config})

    ranks.run(2, body)


def test_the_reader_takes_our_own_saves_and_stock_folders(tmp_path):
    model = Net()
    train(model, optimizer := adamw(model), 2)
    sk.save(tmp_path / "ours", sample() | {"model": model, "optim": optimizer, "rng": sk.RNG()})
    dcp.save(sample() | stock_state(model, optimizer), checkpoint_id=tmp_path / "stock")
    reader = StorageReader()
    for name in ("ours", "stock"):
        dcp.load(live := sample(1), storage_reader=reader, checkpoint_id=tmp_path / name)
        assert_same(live, sample())
        assert_same(resume(other := Net(1), adamw(other), storage_reader=reader), gathered(model, optimizer))


@pytest.mark.skipif(torch.__version__ < "2.8", reason="DCP needs rank 0 in the group")
def test_async_saves_run_in_a_thread_on_a_subgroup_beside_other_saves(ranks, tmp_path):
    def body(rank):
        group, future = dist.new_group([1, 2]), None
        if rank:
            state = sample()
            future = dcp.async_save(state, storage_writer=StorageWriter(tmp_path / "a"), process_group=group)
            state["w"][0].zero_()
        sk.save(tmp_path / "b", {"step": 1})
        if future:
            future.result()

    ranks.run(3, body)
    assert_same(sk.read(tmp_path / "a"), sample())


def test_async_saves_run_in_another_process(ranks, tmp_path):
    def body(rank):
        from torch.distributed.checkpoint import _async_process_executor as executor

        os.environ["MASTER_ADDR"] = "127.0.0.1"
        try:
            dcp.async_save(
                job("fsdp2")[0].state_dict(),
                storage_writer=StorageWriter(tmp_path),
                async_checkpointer_type=AsyncCheckpointerType.PROCESS,
            ).result()
        finally:
            # DCP keeps its process for the next save, and these ranks go on to other tests.
            executor._CHECKPOINT_PROCESS = None

    ranks.run(2, body, timeout=200)
    assert_same(sk.read(tmp_path), dict(Net().state_dict()))


def test_cached_plans_still_make_separate_saves(ranks, tmp_path):
    def body(rank):
        class Caching(dcp.DefaultSavePlanner):
            pass

        writer, store, keys = StorageWriter(), group_store(dist.group.WORLD), []
        for step, name in enumerate("abbc"):
            # At the last step, only one rank's plan changes.
            state = sample(step) | ({"late": 1} if (step, rank) == (3, 1) else {})
            planner = Caching(enable_plan_caching=True)
            dcp.save(state, storage_writer=writer, checkpoint_id=tmp_path / name, planner=planner)
            keys.append(store.num_keys())
            dist.barrier()
        return keys

    keys = ranks.run(2, body)[0]
    assert len(set(keys)) == 1
    assert_same([sk.read(tmp_path / name) for name in "abc"], [sample(0), sample(2), sample(3) | {"late": 1}])
    assert len(list((tmp_path / "b").iterdir())) == 2


class Packing(dcp.DefaultSavePlanner):
    """Renames keys, halves tensors' precision, writes values as JSON, and leaves a note."""

    def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
        super().set_up_planner({f"v2/{key}": item for key, item in state_dict.items()}, None, is_coordinator)

    def create_global_plan(self, plans):
        plans, metadata = super().create_global_plan(plans)
        return plans, dataclasses.replace(metadata, planner_data={"prefix": "v2/"})

    def transform_object(self, item, value):
        return value.bfloat16() if item.tensor_data else io.BytesIO(json.dumps(value).encode())


class Unpacking(dcp.DefaultLoadPlanner):
    """Reads every tensor through one buffer."""

    def set_up_planner(self, state_dict, metadata=None, is_coordinator=False):
        self.prefix, self.buffer, self.values = metadata.planner_data["prefix"], torch.empty(4), {}
        super().set_up_planner({self.prefix + key: item for key, item in state_dict.items()}, metadata)

    def load_bytes(self, item, value):
        self.values[item.dest_index.fqn] = json.load(value)

    def resolve_tensor(self, item):
        return self.buffer

    def commit_tensor(self, item, tensor):
        self.state_dict[item.dest_index.fqn].copy_(tensor)


@pytest.mark.parametrize(
    ("writer", "reader"),
    [
        (StorageWriter, StorageReader),
        (dcp.FileSystemWriter, StorageReader),
        (lambda path: StorageWriter(f"dcp+file://{path}"), dcp.FileSystemReader),
    ],
)
def test_custom_planners(tmp_path, writer, reader):
    state = {"a": torch.randn(4), "b": torch.randn(4), "step": 7}
    dcp.save(state, storage_writer=writer(tmp_path), planner=Packing())
    live = {"a": torch.zeros(4), "b": torch.zeros(4), "step": 0}
    dcp.load(live, storage_reader=reader(tmp_path), planner=(planner := Unpacking()))
    assert_same([live["a"], live["b"]], [state[key].bfloat16().float() for key in "ab"])
    assert planner.values == {"v2/step": 7}


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.NAdam, torch.optim.ASGD])
def test_the_dtype_option_converts_what_it_does_in_a_save(tmp_path, kind, flatten):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    model.scale = torch.nn.Parameter(torch.tensor(0.3))
    optimizer = kind(model.parameters(), lr=torch.tensor(0.001))
    (model(torch.ones(2)).sum() * model.scale).backward()
    optimizer.step()
    for fields in optimizer.state.values():
        fields["step"].fill_(1001)
    layout = StateDictOptions(flatten_optimizer_state_dict=flatten)
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer, options=layout), strict=True))
    options = {"dtype": "bfloat16"}
    dcp.save(state, storage_writer=StorageWriter(tmp_path / "writer", options=options))
    sk.save(tmp_path / "dicts", state, options=options)
    sk.save(tmp_path / "objects", {"model": model, "optim": optimizer}, options=options)

    def tensors(node, key=""):
        if isinstance(node, dict | list):
            items = node.items() if isinstance(node, dict) else enumerate(node)
            return {k: v for name, item in items for k, v in tensors(item, f"{key}.{name}").items()}
        return {key: (node.dtype, node.tolist())} if isinstance(node, torch.Tensor) else {}

    written, dicts, objects = (tensors(sk.read(tmp_path / name)) for name in ("writer", "dicts", "objects"))
    assert written[".optim.state.0.weight.step"] == (torch.float32, 1001)
    assert written[".model.0.weight"][0] == written[".model.scale"][0] == torch.bfloat16
    rates = {value for key, value in written.items() if key.endswith(".lr")}
    assert rates == {(torch.float32, torch.tensor(0.001).item())}
    assert written == dicts
    # The layouts name the groups differently, and all else alike.
    ungrouped = [{k: v for k, v in found.items() if "param_groups" not in k} for found in (written, objects)]
    assert ungrouped[0] == ungrouped[1]


def test_a_planner_that_does_not_flatten(tmp_path):
    state = {"w": torch.ones(2), "log": {1: {}, "w": torch.ones(1)}}
    dcp.save(state, storage_writer=StorageWriter(tmp_path), planner=dcp.DefaultSavePlanner(False, False))
    assert_same(sk.read(tmp_path), state)


def test_a_failure_on_one_rank_keeps_the_old_checkpoint_and_leaves_nothing(ranks, tmp_path):
    def body(rank):
        from shardkeep_backends.formats.native.writer import NativeWriter

        write = NativeWriter.write

        def write_then_fail(self, ticket):
            write(self, ticket)
            raise OSError("disk on fire")

        NativeWriter.write = write_then_fail if rank else write
        try:
            with pytest.raises(CheckpointException, match="disk on fire"):
                dcp.save(sample(1), storage_writer=StorageWriter(tmp_path))
        finally:
            NativeWriter.write = write
        with pytest.raises(CheckpointException, match="unlike rank 1"):
            dcp.save(sample(1), storage_writer=StorageWriter(tmp_path / str(rank)))
        with pytest.raises(CheckpointException, match="CheckpointExistsError"):
            dcp.save(sample(1), storage_writer=StorageWriter(tmp_path, overwrite=False))

    sk.save(tmp_path, sample())
    before = set(tmp_path.rglob("*.*"))
    ranks.run(2, body)
    assert set(tmp_path.rglob("*.*")) == before
    assert_same(sk.read(tmp_path), sample())


def test_a_planner_that_raises_on_one_rank_does_not_hold_the_others_for_the_timeout(ranks, tmp_path):
    def body(rank):
        class Planner(dcp.DefaultSavePlanner):
            def finish_plan(self, plan):
                if rank:
                    raise ValueError("no plan")
                return super().finish_plan(plan)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckpointException, match="no plan"):
            patch.setattr("shardkeep.dcp.writer._ARRIVAL", 0.1)
            dcp.save(sample(1), storage_writer=StorageWriter(tmp_path), planner=Planner())
        dcp.save(sample(), storage_writer=StorageWriter(tmp_path, overwrite=False))

    ranks.run(2, body)
    assert_same(sk.read(tmp_path), sample())


def test_replacing_a_stock_folder_leaves_no_old_state_for_stock_code_to_find(tmp_path):
    dcp.save(sample(), checkpoint_id=tmp_path)
    dcp.save(sample(1), storage_writer=StorageWriter(tmp_path))
    assert not [*tmp_path.glob(".metadata"), *tmp_path.glob("*.distcp")]
    assert_same(sk.read(tmp_path), sample(1))


def test_a_damaged_manifest_is_named_on_every_torch(tmp_path, caplog):
    dcp.save(sample(), storage_writer=StorageWriter(tmp_path))
    (tmp_path / "shardkeep.json").write_text("{")
    with pytest.raises(CheckpointException):
        dcp.load(sample(), storage_reader=StorageReader(tmp_path))
    assert any("shardkeep.json" in record.message for record in caplog.records if record.name == "shardkeep")


def test_damage_and_absence_are_reported(tmp_path):
    hidden = "2.9" <= torch.__version__ < "2.13"
    with pytest.raises(CheckpointException, match="no committed checkpoint" + "|metadata is None" * hidden):
        dcp.load(sample(), storage_reader=StorageReader(tmp_path))
    dcp.save({"w": torch.ones(9000)}, storage_writer=StorageWriter(tmp_path))
    [file] = tmp_path.rglob("*.safetensors")
    data = bytearray(file.read_bytes())
    data[20000] ^= 1
    file.write_bytes(data)
    with pytest.raises(CheckpointException, match="fails its checksum"):
        dcp.load({"w": torch.ones(9000)}, storage_reader=StorageReader(tmp_path))


def test_pickles_need_permission_at_both_ends(tmp_path):
    class Pickling(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return io.BytesIO(pickle.dumps(value))

    state, allow = {"args": fractions.Fraction(1, 3)}, {"allow_pickle": True}
    with pytest.raises(CheckpointException, match=r"Cannot save args.*fractions\.Fraction"):
        dcp.save(state, storage_writer=StorageWriter(tmp_path / "ours"))
    dcp.save(state, storage_writer=StorageWriter(tmp_path / "ours", options=allow))
    dcp.save(state, checkpoint_id=tmp_path / "stock")
    dcp.save(state, checkpoint_id=tmp_path / "bare", planner=Pickling())
    for name in ("ours", "stock", "bare"):
        with pytest.raises(CheckpointException, match=r"args.*allow_pickle"):
            dcp.load({"args": None}, storage_reader=StorageReader(tmp_path / name))
    for name in ("ours", "stock"):
        dcp.load(live := {"args": None}, storage_reader=StorageReader(tmp_path / name, options=allow))
        assert live == state


def test_what_cannot_work_is_refused_early(tmp_path):
    with pytest.raises(sk.CheckpointError, match="Unknown option 'thread_count'"):
        StorageWriter(tmp_path, options={"thread_count": 2})
    with pytest.raises(sk.BackendError, match="nowhere"):
        StorageReader("nowhere://x")
    with pytest.raises(sk.CheckpointError, match="peer layer"):
        StorageWriter(f"peer+file://{tmp_path}")
    assert not StorageWriter.validate_checkpoint_id(f"peer+file://{tmp_path}")
    assert StorageWriter.validate_checkpoint_id(f"dcp+file://{tmp_path}")
    with pytest.raises(TypeError, match="uri or path"):
        StorageWriter(tmp_path, path=tmp_path)
    with pytest.raises(CheckpointException, match="Give StorageWriter a URI"):
        dcp.save(sample(), storage_writer=StorageWriter())
    assert not list(tmp_path.iterdir())


def test_planner_data_that_we_would_refuse_to_read_is_not_committed(tmp_path):
    class Noting(dcp.DefaultSavePlanner):
        def create_global_plan(self, plans):
            plans, metadata = super().create_global_plan(plans)
            return plans, dataclasses.replace(metadata, planner_data=range(3))

    with pytest.raises(CheckpointException, match=r"names builtins\.range"):
        dcp.save(sample(), storage_writer=StorageWriter(f"dcp+file://{tmp_path}"), planner=Noting())
    assert not list(tmp_path.glob("*"))


def test_thread_count_sets_the_threads_and_sync_files_cannot_turn_syncing_off(tmp_path, monkeypatch):
    from shardkeep_backends.formats.native.writer import NativeWriter

    threads, synced, write = [], [], NativeWriter.write

    def recording(self, ticket):
        threads.append(self._context.workers.threads)
        return write(self, ticket)

    monkeypatch.setattr(NativeWriter, "write", recording)
    for name in ("fsync", "fdatasync"):
        monkeypatch.setattr(os, name, lambda _: synced.append(len(threads)))
    dcp.save(sample(), storage_writer=StorageWriter(tmp_path / "a", thread_count=3))
    dcp.save(sample(), storage_writer=StorageWriter(tmp_path / "b", True, False, 5, options={"threads": 3}))
    assert threads == [3, 3]
    assert synced.count(1) == synced.count(2) > 0


def test_zstd_is_skipped_with_a_warning(tmp_path, caplog):
    zstd = SimpleNamespace(get_descriptor=lambda: "stream.zstd/1")
    dcp.save(sample(), storage_writer=StorageWriter(tmp_path, _extensions=[zstd]))
    assert "not compressed" in caplog.text
    assert_same(sk.read(tmp_path), sample())


def test_a_cached_snapshot_is_reused_only_when_it_is_free_and_fits(tmp_path):
    writer = StorageWriter(tmp_path, cache_staged_state_dict=True)
    first = writer.stage({"w": torch.zeros(4)})
    second = writer.stage({"w": torch.ones(4)})
    assert first["w"].tolist() == [0] * 4
    memory = second["w"]
    del second
    assert writer.stage({"w": torch.full((4,), 2.0)})["w"] is memory
    assert memory.tolist() == [2] * 4
    for other in (torch.ones(1), torch.ones(1, dtype=torch.int8)):
        assert_same(writer.stage({"w": other})["w"], other)


def test_a_snapshot_keeps_types_and_shares_nothing(tmp_path):
    state = {"shape": torch.Size([2]), "file": io.BytesIO(b"old"), "pair": (torch.ones(1), [1])}
    snapshot = StorageWriter(tmp_path).stage(state)
    state["file"].write(b"new")
    state["pair"][0].zero_()
    state["pair"][1].clear()
    assert snapshot.pop("file").getvalue() == b"old"
    assert_same(snapshot, {"shape": torch.Size([2]), "pair": (torch.ones(1), [1])})


def test_snapshots_of_sharded_tensors_are_copies(ranks, tmp_path):
    def body(rank):
        from torch.distributed._shard import sharded_tensor, sharding_spec
        from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor

        mesh, spec = (
            DeviceMesh("cpu", [0, 1]),
            sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]),
        )
        writer = StorageWriter(tmp_path, cache_staged_state_dict=True)
        for step, placement in enumerate([Shard(0), Shard(0), Shard(1)], 1):
            expected = {
                "d": torch.full((2, 2), step),
                "scalar": torch.tensor(step),
                "s": torch.full((4,), step),
            }
            state = {
                "d": distribute_tensor(expected["d"].clone(), mesh, [placement]),
                "scalar": distribute_tensor(expected["scalar"].clone(), mesh, [Replicate()]),
                "s": sharded_tensor.full(spec, (4,), step, dtype=torch.int64),
            }
            snapshot = writer.stage(state)
            for local in (state["d"].to_local(), state["scalar"].to_local(), state["s"].local_tensor()):
                local.zero_()
            dcp.save(snapshot, storage_writer=writer)
            del snapshot
            assert_same(sk.read(tmp_path), expected)

    ranks.run(2, body)


@needs(dcp.save, "use_collectives")
def test_without_collectives_the_save_is_still_one_atomic_checkpoint(ranks, tmp_path):
    def body(rank):
        class Noting(dcp.DefaultSavePlanner):
            def create_global_plan(self, plans):
                plans, metadata = super().create_global_plan(plans)
                return plans, dataclasses.replace(metadata, planner_data=object())

        def save(seed, uri=tmp_path / "a", **keywords):
            state = {"model": job("fsdp2", seed)[0].state_dict(), "mine": sample(seed + rank)}
            dcp.save(state, storage_writer=StorageWriter(uri), use_collectives=False, **keywords)

        save(0)
        with pytest.raises(sk.CheckpointError, match="planner_data"):
            save(5, planner=Noting())
        with pytest.raises(sk.CheckpointError, match="no place for state that differs"):
            save(5, f"dcp+file://{tmp_path}/b")
        sk.load(tmp_path / "a", live := {"mine": sample(9)})
        assert_same(live["mine"], sample(rank))

    ranks.run(2, body)
    sk.verify(tmp_path / "a")
    dcp.load(live := {"model": Net(1).state_dict()}, storage_reader=StorageReader(tmp_path / "a"))
    assert_same(dict(live["model"]), dict(Net().state_dict()))


def test_a_metadata_attribute_that_cannot_be_stored_is_reported(tmp_path, caplog):
    class Noting(dcp.DefaultSavePlanner):
        def create_global_plan(self, plans):
            plans, metadata = super().create_global_plan(plans)
            metadata.event, metadata.count = threading.Event(), 3
            return plans, metadata

    dcp.save(sample(), storage_writer=StorageWriter(tmp_path), planner=Noting())
    assert "Metadata.event" in caplog.text
    assert StorageReader(tmp_path).read_metadata().count == 3


@pytest.mark.parametrize("format", ["native", "dcp", "torch"])
def test_a_bytes_io_needs_no_pickle_and_is_one_for_every_reader(tmp_path, format):
    path = tmp_path / "step"
    dcp.save({"file": io.BytesIO(b"data")}, storage_writer=StorageWriter(f"{format}+file://{path}"))
    states = [{"file": io.BytesIO()} for _ in range(2 + (format == "dcp"))]
    sk.load(path, states[0])
    for state, reader in zip(states[1:], (StorageReader, dcp.FileSystemReader), strict=False):
        dcp.load(state, storage_reader=reader(path))
    assert {state["file"].getvalue() for state in states} == {b"data"}


def test_the_reader_takes_a_bytes_io_from_our_saves_and_stock_folders(tmp_path):
    state = {"layer": {"_extra_state": io.BytesIO(b"data")}}
    sk.save(tmp_path / "ours", state)
    dcp.save(state, checkpoint_id=tmp_path / "stock")
    for name in ("ours", "stock"):
        live = {"layer": {"_extra_state": None}}
        with torch.serialization.safe_globals([io.BytesIO] * (name == "stock")):
            dcp.load(live, storage_reader=StorageReader(tmp_path / name))
        assert live["layer"]["_extra_state"].getvalue() == b"data"
