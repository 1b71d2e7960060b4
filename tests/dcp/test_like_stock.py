"""In one process, Shardkeep's writer and reader give the outcome that DCP's own give."""

import argparse
import collections
import dataclasses
import inspect
import io
import os
import pickle
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import format_utils, staging
from torch.distributed.checkpoint._extension import StreamTransformExtension
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys

from support.like_stock import failures, keeps_the_metadata, like_stock, needs, sample
from support.models import Net, adamw, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def written_by(storage, writer):
    dcp.save(sample(), storage_writer=writer)
    return storage.load(sample(1))


# Constructors and attributes


@like_stock
def test_path_as_a_keyword(storage):
    dcp.save(sample(), storage_writer=storage.Writer(path=str(storage.path)))
    dcp.load(live := sample(1), storage_reader=storage.Reader(path=str(storage.path)))
    return live


@like_stock
def test_the_parameters_and_their_order(storage):
    # The first parameter is `uri` in Shardkeep, and `path` is a keyword for it.
    pairs = [(storage.Writer, dcp.FileSystemWriter), (storage.Reader, dcp.FileSystemReader)]
    return [
        list(inspect.signature(kind).parameters)[1 : len(inspect.signature(stock).parameters)]
        for kind, stock in pairs
    ]


@like_stock
def test_positional_arguments(storage):
    writer = storage.Writer(storage.path, False, False, 2, 1000, False, False, None)
    dcp.save(sample(), storage_writer=writer)
    dcp.load(live := sample(1), storage_reader=storage.Reader(storage.path, None))
    return live, list(failures(dcp.save, sample(), storage_writer=writer))


@like_stock
def test_thread_count(storage):
    return [written_by(storage, storage.Writer(storage.path, thread_count=count)) for count in (1, 3)]


@like_stock
def test_keywords_about_files(storage):
    keywords = {"single_file_per_rank": False, "sync_files": False, "per_thread_copy_ahead": 0}
    return written_by(storage, storage.Writer(storage.path, **keywords))


@needs(dcp.FileSystemWriter, "serialization_format")
@like_stock
def test_serialization_format(storage):
    kind = dcp.filesystem.SerializationFormat.TORCH_SAVE
    return written_by(storage, storage.Writer(storage.path, serialization_format=kind))


class Unchanged(StreamTransformExtension):
    @staticmethod
    def registry_name():
        return "stream.unchanged"

    @staticmethod
    def from_descriptor(version):
        return Unchanged()

    def get_descriptor(self):
        return "stream.unchanged/1"

    def transform_to(self, output):
        return output

    def transform_from(self, input):
        return input


@like_stock(refused="stream.unchanged")
def test_an_extension_of_the_users_own(storage):
    return dcp.save(sample(), storage_writer=storage.Writer(storage.path, _extensions=[Unchanged()]))


@like_stock
def test_attributes(storage):
    writer, reader = storage.Writer(str(storage.path), overwrite=False), storage.Reader(str(storage.path))
    return writer.path == reader.path == storage.path, writer.overwrite, writer.cache_staged_state_dict


@like_stock
def test_validate_checkpoint_id(storage):
    ids = [storage.path, str(storage.path), "nowhere://bucket/key", "nothing+file:///key", ""]
    return [[kind.validate_checkpoint_id(id) for id in ids] for kind in (storage.Writer, storage.Reader)]


@like_stock
def test_pickled_writers_and_readers(storage):
    writer, reader = storage.Writer(storage.path), storage.Reader(storage.path)
    dcp.save(sample(2), storage_writer=writer)
    reader.read_metadata()
    writer, reader = pickle.loads(pickle.dumps((writer, reader)))
    dcp.save(sample(), storage_writer=writer)
    dcp.load(live := sample(1), storage_reader=reader)
    return live


# Ids, reset and reuse


@like_stock
def test_save_id_and_load_id_are_in_the_metadata(storage):
    writer, reader = storage.Writer(storage.path), storage.Reader(storage.path)
    dcp.save(sample(), storage_writer=writer)
    about = reader.read_metadata().storage_meta
    assert writer.save_id and reader.load_id
    return (
        about.save_id == writer.save_id,
        about.load_id == reader.load_id,
        about.checkpoint_id == writer.path,
    )


@like_stock
def test_reset_renews_the_ids_and_keeps_the_path(storage):
    writer, reader = storage.Writer(storage.path), storage.Reader(storage.path)
    ids = set()
    for argument in (None, "", storage.path):
        writer.reset(argument)
        reader.reset(argument)
        ids |= {writer.save_id, reader.load_id}
    return len(ids), writer.checkpoint_id == reader.checkpoint_id == storage.path


@like_stock
def test_planners_see_the_ids(storage):
    seen = []

    class Saving(dcp.DefaultSavePlanner):
        def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
            seen.append(storage_meta)
            super().set_up_planner(state_dict, storage_meta, is_coordinator)

    storage.save(sample(), planner=Saving())
    storage.load(sample(), planner=(loading := dcp.DefaultLoadPlanner()))
    about = loading.metadata.storage_meta
    return type(about.save_id), type(about.load_id), seen[0].save_id == about.save_id, seen[0].load_id


@like_stock
def test_one_writer_and_one_reader_for_several_checkpoints(storage):
    writer, reader, loaded = storage.Writer(storage.path), storage.Reader(storage.path), []
    for step in range(3):
        dcp.save(sample(step), storage_writer=writer, checkpoint_id=storage.path / str(step))
    for step in (2, 0, 1):
        dcp.load(live := sample(9), storage_reader=reader, checkpoint_id=storage.path / str(step))
        loaded.append(live)
    return loaded


@like_stock
def test_a_reader_sees_an_overwrite(storage):
    writer, reader, loaded = storage.Writer(storage.path), storage.Reader(storage.path), []
    for step in range(2):
        dcp.save(sample(step), storage_writer=writer)
        dcp.load(live := sample(9), storage_reader=reader)
        reader.read_metadata()
        loaded.append(live)
    return loaded


@like_stock
def test_overwrite_false(storage):
    storage.save(sample())
    [error] = failures(
        dcp.save, sample(1), storage_writer=storage.Writer(storage.path, overwrite=False)
    ).values()
    return "Checkpoint already exists" in str(error), storage.load(sample(2))


@like_stock
def test_the_deprecated_functions(storage):
    dcp.save_state_dict(sample(), storage.Writer(storage.path), no_dist=True)
    dcp.load_state_dict(live := sample(1), storage.Reader(storage.path), no_dist=True)
    return live


# Metadata


@keeps_the_metadata
@like_stock
def test_the_metadata_that_save_returns(storage):
    saved = storage.save(sample())
    stored = storage.metadata().storage_meta.save_id
    return saved.state_dict_metadata, saved.planner_data, getattr(saved.storage_meta, "save_id", 0) == stored


@like_stock
def test_the_metadata_that_is_read(storage):
    storage.save(sample() | {"list": [torch.ones(()), {3: "a"}]})
    return storage.metadata().state_dict_metadata, storage.metadata().planner_data


@needs(dcp.Metadata, "version")
@keeps_the_metadata
@like_stock
def test_the_version_in_the_metadata(storage):
    return storage.save(sample()).version, storage.metadata().version


@like_stock
def test_planner_data(storage):
    class Noting(dcp.DefaultSavePlanner):
        def create_global_plan(self, plans):
            plans, metadata = super().create_global_plan(plans)
            return plans, dataclasses.replace(metadata, planner_data={"layout": (2, [4])})

    storage.save(sample(), planner=Noting())
    return storage.metadata().planner_data, storage.load(sample(1))


@keeps_the_metadata
@like_stock
def test_attributes_that_a_planner_adds_to_the_metadata(storage):
    class Noting(dcp.DefaultSavePlanner):
        def create_global_plan(self, plans):
            plans, metadata = super().create_global_plan(plans)
            metadata.shapes = {"w": (6, 4)}
            return plans, metadata

    storage.save(sample(), planner=Noting())
    return storage.metadata().shapes


# What is saved


@like_stock
def test_dtypes(storage):
    names = ["bool", "uint8", "int64", "float16", "bfloat16", "float64", "complex64", "float8_e4m3fn"]
    storage.save({name: torch.arange(5).to(getattr(torch, name)) for name in names})
    return storage.load({name: torch.zeros(5, dtype=getattr(torch, name)) for name in names})


@like_stock
def test_views_scalars_and_empty_tensors(storage):
    base = torch.arange(24.0).view(4, 6)
    state = {"t": base.t(), "part": base[1:, ::2], "wide": base[0].expand(2, 6), "one": base[1, 1]}
    storage.save(state := state | {"none": base[:0]})
    return storage.load({key: torch.zeros(tensor.shape) for key, tensor in state.items()})


@like_stock
def test_loading_into_views_parameters_and_other_dtypes(storage):
    storage.save(sample())
    model = {"w": torch.zeros(4, 6, dtype=torch.float16).t(), "b": torch.nn.Parameter(torch.zeros(6))}
    return storage.load({"model": model})


@like_stock
def test_tied_tensors(storage):
    storage.save({"a": (tied := torch.arange(3.0)), "b": tied})
    return storage.load({"a": torch.zeros(3), "b": torch.zeros(3)})


@like_stock
def test_python_values(storage):
    values = [None, 2**70, -0.5, "é", b"\0", [1, [2]], (1, torch.ones(2)), {3}, torch.Size([2]), torch.int8]
    storage.save({str(n): value for n, value in enumerate(values)})
    return storage.load({str(n): 0 for n in range(len(values))})


@like_stock
def test_bytes_io_values(storage):
    torch.save({"position": torch.ones(2)}, archive := io.BytesIO())
    contents = [b"", b"\xffplain", pickle.dumps(range(3)), archive.getvalue()]
    storage.save({str(n): io.BytesIO(data) for n, data in enumerate(contents)} | {"in": [archive]})
    live = storage.load({str(n): io.BytesIO() for n in range(len(contents))} | {"in": None})
    files = [*live.pop("in"), *live.values()]
    return [(file.getvalue() in contents, len(file.getvalue()), file.tell()) for file in files]


@dataclasses.dataclass
class Progress:
    step: int
    seen: torch.Tensor


@like_stock
def test_namespaces_and_classes_that_are_declared_safe(storage):
    with torch.serialization.safe_globals([Progress]):
        storage.save({"progress": Progress(1, torch.tensor(2)), "args": argparse.Namespace(lr=0.1)})
        return storage.load({"progress": None, "args": None})


@like_stock(refused="allow_pickle")
def test_an_object_of_any_class(storage):
    return storage.save({"progress": Progress(1, torch.tensor(2))})


@like_stock
def test_an_empty_state(storage):
    storage.save({})
    return storage.load({}), storage.metadata().state_dict_metadata


@like_stock
def test_odd_keys(storage):
    def state(value):
        return {
            "a.b": {"": torch.full((1,), value), 7: value, "x/../y": [{"é": value}]},
            "__metadata__": value,
        }

    storage.save(state(1))
    return storage.load(state(0))


@like_stock
def test_stateful_objects(storage):
    class Job:
        def __init__(self, seed):
            self.model = Net(seed)
            self.optimizer = adamw(self.model)

        def state_dict(self):
            return dict(zip("mo", get_state_dict(self.model, self.optimizer), strict=True))

        def load_state_dict(self, state):
            set_state_dict(
                self.model, self.optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
            )

    job = Job(0)
    train(job.model, job.optimizer, 2)
    storage.save({"job": job})
    job = storage.load({"job": Job(1)})["job"]
    return train(job.model, job.optimizer, 2), job.state_dict()


class Halves(torch.Tensor):
    """A tensor that DCP saves as two shards, through its protocol for tensor subclasses."""

    def __create_chunk_list__(self):
        return [dcp.ChunkStorageMetadata(torch.Size([at]), torch.Size([2])) for at in (0, 2)]

    def __create_write_items__(self, key, _):
        properties = dcp.metadata.TensorProperties(self.dtype)
        return [
            dcp.WriteItem(
                dcp.metadata.MetadataIndex(key, chunk.offsets),
                dcp.planner.WriteItemType.SHARD,
                tensor_data=dcp.planner.TensorWriteData(chunk, properties, self.size()),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index):
        return self.as_subclass(torch.Tensor)[index.offset[0] :][:2]


@like_stock
def test_a_tensor_subclass_with_its_own_shards(storage):
    storage.save({"w": torch.arange(4.0).as_subclass(Halves)})
    return storage.load({"w": torch.zeros(4).as_subclass(Halves)})["w"].tolist()


# Partial loads, and loads with no state


@like_stock
def test_loading_a_subset(storage):
    storage.save(sample())
    return storage.load({"model": {"b": torch.zeros(6)}})


@like_stock
def test_allow_partial_load(storage):
    storage.save(sample())
    return storage.load(sample(1) | {"new": 5}, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))


@like_stock
def test_a_missing_key_and_a_wrong_shape(storage):
    storage.save(sample())
    states = [{"new": 5}, {"model": {"b": torch.zeros(7)}}, {"model": {"b": 0}}]
    return [repr(failures(storage.load, state)) for state in states]


@like_stock
def test_a_missing_checkpoint(storage):
    return list(failures(storage.load, sample())), storage.path.exists()


@like_stock
def test_read_metadata_of_a_missing_checkpoint(storage):
    with pytest.raises(FileNotFoundError):
        storage.metadata()
    return True


@like_stock
def test_loading_into_an_empty_state(storage):
    storage.save(sample() | {"list": [torch.ones(1), 2]})
    dcp.load_state_dict(
        live := {}, storage.Reader(storage.path), no_dist=True, planner=_EmptyStateDictLoadPlanner()
    )
    return live


@like_stock
def test_loading_by_keys(storage):
    storage.save(sample())
    reader = storage.Reader(storage.path)
    return [
        _load_state_dict_from_keys(keys, storage_reader=reader) for keys in ({"model"}, {"model.b", "step"})
    ]


@like_stock
def test_format_utils(storage):
    storage.path.mkdir()
    torch.save(sample(), storage.path / "in.pt")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(format_utils, "FileSystemWriter", storage.Writer)
        patch.setattr(format_utils, "FileSystemReader", storage.Reader)
        format_utils.torch_save_to_dcp(storage.path / "in.pt", storage.path / "dcp")
        format_utils.dcp_to_torch_save(storage.path / "dcp", storage.path / "out.pt")
    return torch.load(storage.path / "out.pt")


# Custom planners, and subclasses


@like_stock
def test_planners_that_do_not_flatten(storage):
    storage.save(sample(), planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
    return storage.load({"model": None, "step": 9}, planner=dcp.DefaultLoadPlanner(flatten_state_dict=False))


@like_stock
def test_a_planner_that_converts_tensors(storage):
    class Halving(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return value.half() if item.tensor_data else super().transform_object(item, value)

    storage.save(sample(), planner=Halving())
    return storage.load(sample(1))


@like_stock
def test_a_planner_that_writes_through_one_buffer(storage):
    buffer = torch.empty(24)

    class Buffering(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            data = super().resolve_data(item)
            return buffer[: data.numel()].view(data.shape).copy_(data) if item.tensor_data else data

    storage.save(sample() | {"more": torch.ones(2)}, planner=Buffering())
    return storage.load(sample(1) | {"more": torch.zeros(2)})


@like_stock
def test_a_planner_that_commits_tensors_itself(storage):
    class Doubling(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            return torch.empty(item.lengths)

        def commit_tensor(self, item, tensor):
            super().resolve_tensor(item).copy_(2 * tensor)

    storage.save(sample())
    return storage.load(sample(1), planner=Doubling())


@like_stock
def test_planners_that_pass_bytes_through(storage):
    class Saving(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return value

    class Loading(dcp.DefaultLoadPlanner):
        def load_bytes(self, item, value):
            self.original_state_dict[item.dest_index.fqn] = value.read()

    storage.save({"some": io.BytesIO(b"\x00raw"), "none": io.BytesIO()}, planner=Saving())
    return storage.load({"some": 0, "none": 0}, planner=Loading())


@like_stock
def test_the_order_of_calls_to_a_subclass(storage):
    calls = []

    def recording(kind, names):
        def method(name):
            return lambda *args, **kwargs: calls.append(name) or getattr(kind, name)(*args, **kwargs)

        return type("Recording", (kind,), {name: method(name) for name in names})(storage.path)

    shared = ["reset", "prepare_local_plan", "prepare_global_plan"]
    writer = recording(storage.Writer, [*shared, "set_up_storage_writer", "write_data", "finish"])
    reader = recording(storage.Reader, [*shared, "read_metadata", "set_up_storage_reader", "read_data"])
    dcp.save(sample(), storage_writer=writer, checkpoint_id=storage.path)
    dcp.load(sample(), storage_reader=reader, checkpoint_id=storage.path)
    return calls


@like_stock
def test_write_results(storage):
    class Writer(storage.Writer):
        def finish(self, metadata, results):
            self.results = {result.index.fqn: result.size_in_bytes > 0 for result in results[0]}
            super().finish(metadata, results)

    dcp.save(sample(), storage_writer=(writer := Writer(storage.path)))
    return writer.results


@like_stock
def test_a_writer_is_usable_after_a_save_that_never_finished(storage):
    class Writer(storage.Writer):
        failing = True

        def finish(self, metadata, results):
            if self.failing:
                raise ValueError("not now")
            super().finish(metadata, results)

    writer = Writer(storage.path)
    failed = repr(failures(dcp.save, sample(2), storage_writer=writer))
    writer.failing = False
    loaded = written_by(storage, writer)
    return failed, loaded, sum(len(files) for _, _, files in os.walk(storage.path)) <= 3


# async_save


def held(storage, **keywords):
    """A writer that starts to write only once its event is set."""
    event = threading.Event()

    class Held(storage.Writer):
        def prepare_local_plan(self, plan):
            assert event.wait(60)
            return super().prepare_local_plan(plan)

    return Held(storage.path, **keywords), event


@like_stock
def test_async_save_takes_a_snapshot(storage):
    writer, event = held(storage)
    state = sample() | {"log": [1], "conjugate": torch.tensor([1j]).conj(), "order": collections.deque([1])}
    future = dcp.async_save(state, storage_writer=writer)
    state["model"]["w"].zero_()
    state["log"].append(2)
    state["order"].append(2)
    event.set()
    assert isinstance(future.result(), dcp.Metadata)
    return storage.load(sample(1) | {"log": None, "conjugate": torch.tensor([0j]), "order": None})


@like_stock
def test_the_writer_is_a_stager(storage):
    writer = storage.Writer(storage.path)
    staged = writer.stage(state := sample())
    state["model"]["w"].zero_()
    return isinstance(writer, staging.AsyncStager), writer.should_synchronize_after_execute, staged


@like_stock
def test_cache_staged_state_dict(storage):
    writer, state, loaded = storage.Writer(storage.path, cache_staged_state_dict=True), sample(), []
    with pytest.MonkeyPatch.context() as patch:
        # DCP's writer pins its cache, which fails with no accelerator.
        patch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        for step in range(3):
            state["model"]["w"].add_(1)
            dcp.async_save(state | {"step": step}, storage_writer=writer).result()
            loaded.append(storage.load(sample(9)))
    return loaded


@needs(dcp.async_save, "async_stager")
@like_stock
def test_a_stager_of_the_callers(storage):
    stager = staging.DefaultStager(staging.StagingOptions(False, False, True, False))
    response = dcp.async_save(sample(), storage_writer=storage.Writer(storage.path), async_stager=stager)
    response.upload_completion.result()
    stager.close()
    return storage.load(sample(1))


@like_stock
def test_an_error_in_the_background(storage):
    storage.save(sample())
    future = dcp.async_save(sample(1), storage_writer=storage.Writer(storage.path, overwrite=False))
    return list(failures(future.result)), storage.load(sample(2))


@needs(dcp.save, "use_collectives")
@like_stock
def test_use_collectives_false_in_one_process(storage):
    storage.save(sample(), use_collectives=False)
    return storage.load(sample(1))
