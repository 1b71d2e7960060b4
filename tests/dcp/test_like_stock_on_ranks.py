"""On several ranks, Shardkeep's writer and reader give the outcome that DCP's own give."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint import _async_process_executor
from torch.distributed.checkpoint.optimizer import load_sharded_optimizer_state_dict
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from support.like_stock import failures, keeps_the_metadata, like_stock, needs, sample
from support.models import Net, adamw, gathered, parallelize, train


def whole(seed=0, shape=(5, 4)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def spread(tensor, placement):
    return distribute_tensor(tensor, DeviceMesh("cpu", list(range(dist.get_world_size()))), [placement])


def sharded(tensor, dim, holders=(0, 1)):
    spec = ChunkShardingSpec(dim, [f"rank:{rank}/cpu" for rank in holders])
    result = sharded_tensor.empty(spec, tensor.shape)
    for shard in result.local_shards():
        at, size = shard.metadata.shard_offsets[dim], shard.metadata.shard_sizes[dim]
        shard.tensor.copy_(tensor.narrow(dim, at, size))
    return result


def shards_of(tensor):
    return [shard.tensor for shard in tensor.local_shards()]


# Sharding


@like_stock(size=2)
def test_replicated_state(storage, rank):
    storage.save(sample())
    return storage.load(sample(1))


@like_stock(size=2)
def test_dtensors_between_all_placements(storage, rank):
    placements = [Shard(0), Shard(1), Replicate()]
    pairs = {f"{old} to {new}": (old, new) for old in placements for new in placements}
    storage.save({key: spread(whole(), old) for key, (old, _) in pairs.items()})
    return storage.load({key: spread(whole(1), new) for key, (_, new) in pairs.items()})


@like_stock(size=3)
def test_empty_shards_and_scalar_dtensors(storage, rank):
    def state(seed):
        return {"few": spread(whole(seed, (2, 3)), Shard(0)), "one": spread(whole(seed, ()), Replicate())}

    storage.save(state(0))
    return storage.load(state(1))


@like_stock(size=2)
def test_sharded_tensors_reshard(storage, rank):
    storage.save({"a": sharded(whole(), 0), "b": sharded(whole(), 0, (1, 0, 1)), "c": whole()})
    live = storage.load({"a": sharded(whole(1), 1), "b": whole(1), "c": sharded(whole(1), 0, (1,))})
    return shards_of(live["a"]), live["b"], shards_of(live["c"])


@like_stock(size=2)
def test_the_saved_chunks_are_in_the_metadata(storage, rank):
    storage.save({"rows": spread(whole(), Shard(0)), "columns": sharded(whole(), 1)})
    return storage.metadata().state_dict_metadata


@like_stock(size=2)
def test_a_job_resumes_in_another_layout(storage, rank):
    model = parallelize(Net(), "fsdp2")
    train(model, optimizer := adamw(model), 1)
    storage.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)))
    optimizer = adamw(model := Net(1))
    live = storage.load(dict(zip("mo", get_state_dict(model, optimizer), strict=True)))
    set_state_dict(model, optimizer, model_state_dict=live["m"], optim_state_dict=live["o"])
    return gathered(model, optimizer)


@like_stock(size=2)
def test_load_sharded_optimizer_state_dict(storage, rank):
    model = {"w": sharded(whole(), 0)}
    fields = {"exp_avg": sharded(whole(1), 0), "step": torch.tensor(3.0)}
    storage.save({"model": model, "optim": {"state": {"w": fields}, "param_groups": [{"lr": 0.1}]}})
    live = load_sharded_optimizer_state_dict(model, "optim", storage.Reader(storage.path))["optim"]
    return shards_of(live["state"]["w"]["exp_avg"]), live["state"]["w"]["step"], live["param_groups"]


@like_stock(size=2)
def test_each_rank_has_other_keys(storage, rank):
    storage.save({f"stage{rank}": sample(rank)})
    return storage.load({f"stage{1 - rank}": sample(9)})


@like_stock(size=2)
def test_a_rank_has_nothing(storage, rank):
    storage.save(sample() if rank else {})
    return storage.load({} if rank else sample(1))


@like_stock(size=2)
def test_deduplication_picks_the_same_rank(storage, rank):
    loaded = []
    for lowest in (False, True):
        storage.save(sample(rank), planner=dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=lowest))
        loaded.append(storage.load(sample(9)))
    return loaded


# Groups


@pytest.mark.skipif(torch.__version__ < "2.8", reason="DCP needs rank 0 in the group")
@like_stock(size=3)
def test_a_subgroup_without_rank_0(storage, rank):
    group = dist.new_group([1, 2])
    if rank == 0:
        return {}
    storage.save({str(rank): whole(rank)}, process_group=group)
    return storage.load({"1": whole(), "2": whole()}, process_group=group)


@like_stock(size=2)
def test_another_coordinator_rank(storage, rank):
    dcp.save_state_dict({"w": spread(whole(), Shard(0))}, storage.Writer(storage.path), coordinator_rank=1)
    dcp.load_state_dict(live := {"w": whole(1)}, storage.Reader(storage.path), coordinator_rank=1)
    return live


@like_stock(size=2)
def test_a_subclass_that_is_not_told_its_rank(storage, rank):
    class Writer(storage.Writer):
        def set_up_storage_writer(self, is_coordinator):
            super().set_up_storage_writer(is_coordinator)

    dcp.save_state_dict(sample(), Writer(storage.path), coordinator_rank=1)
    return storage.load(sample(1))


@like_stock(size=2)
def test_no_dist_beside_a_process_group(storage, rank):
    storage.path /= str(rank)
    storage.save(sample(rank), no_dist=True)
    return storage.load(sample(9), no_dist=True)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="DCP refuses this too")
@like_stock(size=2, refused="do not cover its shape")
def test_no_dist_with_a_part_of_a_tensor(storage, rank):
    storage.path /= str(rank)
    return storage.save({"w": spread(whole(), Shard(0))}, no_dist=True)


@keeps_the_metadata
@like_stock(size=2)
def test_the_save_id_is_the_coordinators(storage, rank):
    saved = dcp.save(sample(), storage_writer=(writer := storage.Writer(storage.path)))
    stored = storage.metadata().storage_meta.save_id
    return stored == writer.save_id, stored == saved.storage_meta.save_id


@needs(dcp.save, "use_collectives")
@like_stock(size=2)
def test_use_collectives_false(storage, rank):
    def state(seed):
        return sample(seed) | {"w": spread(whole(seed), Shard(0)), f"rank{rank}": seed + rank}

    storage.save(state(2), use_collectives=False)
    dcp.async_save(state(0), storage_writer=storage.Writer(storage.path), use_collectives=False).result()
    return storage.load(state(1))


@needs(dcp.save, "use_collectives")
@like_stock(size=2)
def test_use_collectives_false_with_per_rank_values(storage, rank):
    storage.save(sample(rank) | {"same": whole(), "uneven": torch.ones(rank)}, use_collectives=False)
    return storage.load(sample(9) | {"same": whole(9), "uneven": torch.zeros(rank)})


@needs(dcp.save, "use_collectives")
@like_stock(size=2, refused="every rank of the default process group")
def test_use_collectives_false_with_no_dist(storage, rank):
    storage.path /= str(rank)
    return storage.save(sample(), use_collectives=False, no_dist=True)


# Plan caching and async_save


@like_stock(size=2)
def test_plan_caching(storage, rank):
    # DCP caches plans under the name of the planner's class.
    planner = type(f"Caching {storage.path}", (dcp.DefaultSavePlanner,), {})(enable_plan_caching=True)
    loaded, root = [], storage.path
    for step in range(3):
        storage.path = root / str(step)
        storage.save(sample(step) | {"w": spread(whole(step), Shard(0))}, planner=planner)
        loaded.append(storage.load(sample(9) | {"w": whole(9)}))
    return loaded


@like_stock(size=2)
def test_async_save_of_dtensors(storage, rank):
    state = {"w": spread(whole(), Shard(1)), "step": 3}
    future = dcp.async_save(state, storage_writer=storage.Writer(storage.path))
    state["w"].to_local().zero_()
    future.result()
    return storage.load({"w": whole(1), "step": 0})


@like_stock(size=2)
def test_async_save_of_sharded_tensors(storage, rank):
    dcp.async_save({"w": sharded(whole(), 0)}, storage_writer=storage.Writer(storage.path)).result()
    return storage.load({"w": whole(1)})


@pytest.mark.slow
@like_stock(size=2)
def test_async_save_in_a_process(storage, rank):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    writer, loaded = storage.Writer(storage.path), []
    try:
        for step in range(2):
            state = sample(step) | {"w": spread(whole(step), Shard(0))}
            kind = AsyncCheckpointerType.PROCESS
            dcp.async_save(state, storage_writer=writer, async_checkpointer_type=kind).result()
            loaded.append(storage.load(sample(9) | {"w": whole(9)}))
    finally:
        # DCP keeps its process for the next save, and these ranks go on to other tests.
        _async_process_executor._CHECKPOINT_PROCESS = None
    return loaded


# Errors


def failing(kind, method, here):
    """A subclass of `kind` whose `method` raises, if `here` is true."""

    def fail(*arguments, **keywords):
        raise ValueError(f"{method} failed")

    return type("Failing", (kind,), {method: fail} if here else {})


def blamed(errors):
    """The ranks that raised the injected error. In Shardkeep, the other ranks may report it as well."""
    return [rank for rank, error in errors.items() if type(error) is ValueError]


@like_stock(size=2)
def test_errors_in_a_writers_methods(storage, rank):
    found = []
    steps = {"set_up_storage_writer": 1, "prepare_local_plan": 1, "prepare_global_plan": 0, "finish": 0}
    with pytest.MonkeyPatch.context() as patch:
        for method, culprit in [*steps.items(), ("write_data", 0), ("write_data", 1)]:
            writer = failing(storage.Writer, method, rank == culprit)(storage.path)
            patch.setattr("shardkeep.dcp.writer._ARRIVAL", 0.3 if method == "write_data" else 60)
            found.append(blamed(failures(dcp.save, sample(), storage_writer=writer)))
    dcp.save(sample(), storage_writer=storage.Writer(storage.path, overwrite=False))
    return found, storage.load(sample(1))


@like_stock(size=2)
def test_errors_in_a_readers_methods(storage, rank):
    storage.save(sample())
    found = []
    for method in ("set_up_storage_reader", "prepare_local_plan", "prepare_global_plan", "read_data"):
        reader = failing(storage.Reader, method, rank == (method != "prepare_global_plan"))(storage.path)
        found.append(repr(failures(dcp.load, sample(1), storage_reader=reader)))
    return found, storage.load(sample(1))


@like_stock(size=2)
def test_errors_in_a_planner_keep_their_type(storage, rank):
    planner = failing(dcp.DefaultSavePlanner, "resolve_data", rank == 1)()
    found = [blamed(failures(storage.save, {str(rank): whole()}, planner=planner))]
    storage.save(sample())
    for method in ("load_bytes", "resolve_tensor", "commit_tensor"):
        planner = failing(dcp.DefaultLoadPlanner, method, rank == 1)()
        found.append(blamed(failures(storage.load, sample(1), planner=planner)))
    return found
