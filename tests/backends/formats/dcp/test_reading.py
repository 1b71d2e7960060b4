"""Loading what stock `dcp.save` wrote."""

import argparse
import io
import json
import os
import pickle
import subprocess
import sys
from collections import Counter

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import shardkeep as sk
from shardkeep.dcp import StorageReader
from support.models import Net, adamw, assert_same, gathered, parallelize, train
from support.versions import needs_torch

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def trained():
    model = Net()
    optimizer = adamw(model)
    train(model, optimizer, 2)
    return model, optimizer


def sample():
    base = torch.randn(300, 40)
    return {
        "views": {"t": base.t(), "slice": base[3:9, 5::2], "same_shape": [base + 1, base + 2]},
        "odd": [torch.tensor(True), torch.empty(0, 3), torch.randn(4).to(torch.float8_e4m3fn), "text"],
        "hidden": (torch.randn(2), {3: torch.ones(1, dtype=torch.int16)}),
        "a.b": {"c": [1, 2.5], "d": None},
    }


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize("files", [{}, {"thread_count": 3}, {"single_file_per_rank": False}])
def test_a_folder_is_detected_and_read_whole(tmp_path, files):
    state = sample()
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path, **files))
    assert sk.inspect(tmp_path).format == "dcp"
    assert_same(sk.read(tmp_path), state)
    sk.verify(tmp_path)


def test_a_folder_is_read_from_a_bucket_in_ranges(tmp_path, remote):
    state, uri = sample() | {"big": torch.randn(1 << 20)}, remote.uri()
    dcp.save(state, checkpoint_id=tmp_path)
    for file in tmp_path.iterdir():
        with remote.filesystem().open(f"{uri}/{file.name}", "wb") as copy:
            copy.write(file.read_bytes())
    assert_same(sk.read(uri, options=remote.options), state)
    live = {"hidden": (torch.zeros(2), {3: torch.zeros(1, dtype=torch.int16)})}
    assert sk.load(uri, live, options=remote.options).bytes < 100_000
    assert_same(live["hidden"], state["hidden"])


@pytest.mark.parametrize(
    ("saved", "flat", "size", "loaded"),
    [
        ("fsdp2_tp", False, 3, "fsdp2"),
        pytest.param(
            "fsdp1", False, 2, "tp", marks=needs_torch("2.8", "get_state_dict fails on empty shards")
        ),
        ("hsdp", True, 2, "fsdp1"),
    ],
)
def test_get_state_dict_reshards_into_a_fresh_optimizer(ranks, tmp_path, saved, flat, size, loaded):
    def save(rank):
        model = parallelize(Net(), saved)
        optimizer = adamw(model)
        train(model, optimizer, 2)
        optimizer.param_groups[0]["lr"] = 0.5
        options = StateDictOptions(flatten_optimizer_state_dict=flat)
        weights, state = get_state_dict(model, optimizer, options=options)
        dcp.save({"model": weights, "optim": state, "step": 2}, checkpoint_id=tmp_path)
        return gathered(model, optimizer)

    def load(rank):
        model = parallelize(Net(seed=3), loaded)
        state = {"model": model, "optim": adamw(model), "step": 0}
        assert sk.load(tmp_path, state).missing == ()
        assert (state["step"], state["optim"].param_groups[0]["lr"]) == (2, 0.5)
        return gathered(model, state["optim"])

    expected = ranks.run(4, save)[0]
    assert_same(ranks.run(size, load)[0], expected)


def test_a_bare_optimizer_is_restored_by_position(tmp_path):
    model, optimizer = trained()
    dcp.save({"model": model, "optim": optimizer}, checkpoint_id=tmp_path)
    fresh = adamw(other := Net(seed=1))
    sk.load(tmp_path, {"model": other, "optim": fresh})
    assert_same(fresh.state_dict(), optimizer.state_dict())
    assert_same(sk.read(tmp_path)["optim"], optimizer.state_dict())


def test_flattened_optimizer_keys_reach_a_wrapper_as_they_were(tmp_path):
    class Wrapper:
        def __init__(self, state):
            self.state = state

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    options = StateDictOptions(flatten_optimizer_state_dict=True)
    saved = get_state_dict(*trained(), options=options)[1]
    dcp.save({"optim": Wrapper(saved)}, checkpoint_id=tmp_path)
    live = Wrapper(get_state_dict(model := Net(), adamw(model), options=options)[1])
    sk.load(tmp_path, {"optim": live})
    assert_same(live.state, saved)


@pytest.mark.parametrize("converted", [False, True])
def test_schedulers_keep_their_integer_keys(tmp_path, converted):
    def scheduled(milestones):
        optimizer = torch.optim.SGD(Net().parameters(), lr=1.0)
        schedulers = torch.optim.lr_scheduler
        parts = [schedulers.ConstantLR(optimizer), schedulers.MultiStepLR(optimizer, milestones)]
        return {"optim": optimizer, "sched": schedulers.SequentialLR(optimizer, parts, [1])}

    def rates(state, steps):
        return [(state["optim"].step(), state["sched"].step(), state["sched"].get_last_lr()) for _ in steps]

    state, live, uri = scheduled([3, 5]), scheduled([4]), tmp_path / "stock"
    rates(state, range(2))
    dcp.save(state, checkpoint_id=uri)
    if converted:
        sk.convert(uri, uri := tmp_path / "native")
    sk.load(uri, live)
    assert_same(live["sched"].state_dict(), state["sched"].state_dict())
    assert type(live["sched"].state_dict()["_schedulers"][1]["milestones"]) is Counter
    assert rates(live, range(6)) == rates(state, range(6))


def test_empty_dicts_that_dcp_drops_are_not_missed(tmp_path):
    state = {"none": {}, "log": {"seen": {}, "runs": [{}, {"n": 1}, {}]}, "ids": {7: "a"}}
    dcp.save(state, checkpoint_id=tmp_path)
    live = {"none": {}, "log": {"seen": {}, "runs": [{}, {"n": 0}, {}]}, "ids": {}}
    with pytest.warns(UserWarning, match="keys of ids load as strings"):
        sk.load(tmp_path, live)
    assert live == state | {"ids": {"7": "a"}}
    with pytest.raises(sk.StateMismatchError, match="missing from the checkpoint: none"):
        sk.load(tmp_path, {"none": {"a": 1}})


def test_what_a_custom_planner_converted_or_serialized(tmp_path):
    class Planner(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return value.bfloat16() if item.tensor_data else io.BytesIO(json.dumps(value).encode())

    weight = torch.randn(5)
    dcp.save({"w": weight, "step": 3}, checkpoint_id=tmp_path, planner=Planner())
    assert_same(sk.read(tmp_path, "w"), {"w": weight.bfloat16().float()})
    with pytest.raises(sk.CheckpointError, match=r"step.*custom DCP planner"):
        sk.read(tmp_path)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_metadata_runs_no_code(tmp_path):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path)
    edit_metadata(tmp_path, lambda metadata: setattr(metadata, "planner_data", MakesFolder(tmp_path / "ran")))
    with pytest.raises(sk.CheckpointError, match=r"\.metadata names posix\.mkdir"):
        sk.read(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_values_run_no_code_unless_allowed(tmp_path):
    state = {"w": torch.ones(2), "trap": MakesFolder(tmp_path / "ran"), "args": argparse.Namespace(lr=1)}
    dcp.save(state, checkpoint_id=tmp_path)
    with pytest.raises(sk.CheckpointError, match=r"trap in .*mkdir"):
        sk.read(tmp_path, "trap")
    sk.load(tmp_path, {"w": torch.zeros(2)})
    assert sk.read(tmp_path, "args", options={"allow_pickle": True}) == {"args": state["args"]}
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("relative_path", "../secret", "outside the checkpoint"),
        ("relative_path", "__9_0.distcp", "__9_0.distcp"),
        ("offset", 5, "damaged"),
        ("length", 1 << 50, "damaged"),
        ("transform_descriptors", ["stream.rot13/1"], "stream.rot13/1, which is not supported"),
        ("transform_descriptors", ["stream.zstd/1"], "damaged"),
    ],
)
@pytest.mark.parametrize("leaf", [torch.ones(2), 7])
def test_metadata_that_points_astray(tmp_path, field, value, message, leaf):
    dcp.save({"x": leaf}, checkpoint_id=tmp_path)
    edit_metadata(tmp_path, lambda metadata: setattr(*metadata.storage_data.values(), field, value))
    with pytest.raises(sk.CheckpointError, match=message):
        sk.read(tmp_path)


def test_damage_is_named(tmp_path):
    dcp.save({"w": torch.ones(9000)}, checkpoint_id=tmp_path)
    file = tmp_path / "__0_0.distcp"
    data = bytearray(file.read_bytes())
    data[20000] ^= 1
    file.write_bytes(data)
    with pytest.raises(sk.CorruptCheckpointError, match=r"__0_0\.distcp.*data/0 fails its checksum"):
        sk.verify(tmp_path)
    file.write_bytes(data[:30000])
    with pytest.raises(sk.CorruptCheckpointError, match=r"__0_0\.distcp"):
        sk.read(tmp_path)
    (tmp_path / ".metadata").write_bytes((tmp_path / ".metadata").read_bytes()[:-20])
    with pytest.raises(sk.CorruptCheckpointError, match=r"\.metadata is damaged"):
        sk.inspect(tmp_path)
    (tmp_path / ".metadata").unlink()
    with pytest.raises(sk.CheckpointNotFoundError):
        sk.read(f"dcp+file://{tmp_path}")


@needs_torch("2.9", "DCP has no use_collectives")
def test_rank_local_metadata_is_explained(tmp_path):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path, use_collectives=False)
    with pytest.raises(sk.CheckpointError, match="use_collectives=False"):
        sk.read(tmp_path)


def test_inspecting_needs_no_torch(tmp_path):
    dcp.save({"w": torch.ones(2, 3)}, checkpoint_id=tmp_path)
    code = "import sys, shardkeep as sk; print(*sk.inspect(sys.argv[1]).tensors, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "w False\n"


def test_the_tutorials_wrapper_loads_with_or_without_itself(tmp_path):
    class AppState:
        def __init__(self, model, optimizer):
            self.objects = model, optimizer

        def state_dict(self):
            return dict(zip(("model", "optim"), get_state_dict(*self.objects), strict=True))

        def load_state_dict(self, state):
            set_state_dict(*self.objects, model_state_dict=state["model"], optim_state_dict=state["optim"])

    dcp.save({"app": (saved := AppState(*trained()))}, checkpoint_id=tmp_path)
    for wrap in (AppState, lambda model, optimizer: {"model": model, "optim": optimizer}):
        optimizer = adamw(model := Net(1))
        sk.load(tmp_path, {"app": wrap(model, optimizer)})
        assert_same(AppState(model, optimizer).state_dict(), saved.state_dict())


def test_a_stock_overwrite_during_the_read_is_noticed(tmp_path):
    class Interrupted(dcp.DefaultLoadPlanner):
        def commit_tensor(self, item, tensor):
            os.utime(tmp_path / ".metadata", (0, 0))

    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path)
    with pytest.raises(CheckpointException, match="replaced or removed during the read"):
        dcp.load({"w": torch.ones(2)}, storage_reader=StorageReader(tmp_path), planner=Interrupted())
