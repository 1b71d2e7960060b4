"""A shard may begin and end anywhere, and costs only what it touches."""

import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, zeros

import shardkeep as sk
from backends.formats.quantized.samples import NAME, SCHEMES, assert_bits, fp8_block, mxfp4, write_folder
from benchmarks.harness import peak_memory

SMALLEST_BUDGET = {"memory_budget": "16MiB"}


def load_shards(ranks, jobs, mesh_shape, **keywords):
    """Load each (uri, name, whole, placements), and compare with torch's own cut. Gives the bytes read."""

    def body(rank):
        mesh, results = init_device_mesh("cpu", mesh_shape), []
        for uri, name, whole, placements in jobs:
            state = {name: zeros(whole.shape, dtype=whole.dtype, device_mesh=mesh, placements=placements)}
            report = sk.load(uri, state, **keywords)
            expected = distribute_tensor(whole, mesh, placements, src_data_rank=None)
            results.append((report.bytes, state[name].to_local(), expected.to_local().clone()))
        return results

    results = ranks.run(torch.Size(mesh_shape).numel(), body)
    for _, actual, expected in (result for of_rank in results for result in of_rank):
        assert_bits(actual, expected)
    return [[count for count, *_ in of_rank] for of_rank in results]


def test_every_scheme_at_boundaries_inside_blocks_groups_and_words(ranks, tmp_path):
    # Thirds of 577 and of 352 begin at 193, 386, 118 and 236.
    jobs = []
    for scheme, make in SCHEMES.items():
        sample = make((577, 352))
        folder, whole = sample.write(tmp_path / scheme), sample.oracle()
        jobs += [(folder, sample.name, whole, [Shard(dim)]) for dim in range(whole.dim())]
    load_shards(ranks, jobs, (3,))


def test_odd_offsets_in_both_dimensions(ranks, tmp_path):
    jobs = []
    for scheme in (
        "fp8 bf16",
        "packed int4 asymmetric group",
        "packed int8 asymmetric channel",
        "nvfp4",
        "mxfp4",
    ):
        sample = SCHEMES[scheme]((202, 96))
        folder, whole = sample.write(tmp_path / scheme), sample.oracle()
        for placements in ([Shard(-2), Shard(-1)], [Shard(-1), Shard(-1)], [Replicate(), Shard(-2)]):
            jobs.append(
                (
                    folder,
                    sample.name,
                    whole,
                    [p if p.is_replicate() else Shard(p.dim % whole.dim()) for p in placements],
                )
            )
    load_shards(ranks, jobs, (2, 2))
    load_shards(ranks, jobs[::3], (2, 2), reader=1)


def test_576_rows_and_2880_mxfp4_columns_over_four_ranks(ranks, tmp_path):
    dense, experts = fp8_block((576, 1536)), mxfp4((4, 2880, 72))
    jobs = [(dense.write(tmp_path / "a"), NAME, dense.oracle().bfloat16(), [Shard(0)])]
    whole, folder = experts.oracle().bfloat16(), experts.write(tmp_path / "b")
    jobs += [(folder, experts.name, whole, [Shard(dim)]) for dim in (0, 2, 1)]
    for of_dense, by_expert, by_row, _ in load_shards(ranks, jobs, (4,)):
        assert 144 * 1536 < of_dense < 144 * 1536 + 2000
        assert max(by_expert, by_row) < 0.3 * (folder / "model.safetensors").stat().st_size


def test_a_column_shard_skips_the_other_columns_of_wide_rows(ranks, tmp_path):
    sample = fp8_block((6, 1 << 17))
    counts = load_shards(ranks, [(sample.write(tmp_path), NAME, sample.oracle(), [Shard(1)])], (2,))
    assert all(count < 1.03 * 6 * (1 << 16) for [count] in counts)


@pytest.mark.parametrize("scheme", ["fp8 f32", "fp8 1x32", "packed int4 asymmetric group", "nvfp4", "mxfp4"])
def test_many_slabs_and_tiles_into_a_destination_with_other_strides(scheme, tmp_path):
    sample = SCHEMES[scheme]((1101, 2080))
    whole = sample.oracle()
    state = {sample.name: torch.empty(whole.mT.shape, dtype=whole.dtype).mT}
    report = sk.load(sample.write(tmp_path), state, options=SMALLEST_BUDGET)
    assert_bits(state[sample.name], whole)
    assert report.bytes < 1.1 * (tmp_path / "model.safetensors").stat().st_size


def test_a_row_that_is_longer_than_a_slab(tmp_path):
    sample = SCHEMES["packed int4 asymmetric group"]((3, 300_000))
    assert_bits(
        sk.read(sample.write(tmp_path), options={"dtype": "float32", **SMALLEST_BUDGET})[NAME],
        sample.oracle(),
    )


def test_there_is_no_full_size_copy(tmp_path):
    codes, scales = torch.full((8192, 8192), 2.0, dtype=torch.float8_e4m3fn), torch.full((64, 64), 0.25)
    write_folder(tmp_path, {NAME: codes, f"{NAME}_scale_inv": scales}, fp8_block((1, 1)).config)
    state = {NAME: torch.ones(8192, 8192, dtype=torch.bfloat16)}
    sk.load(fp8_block((1, 1)).write(tmp_path / "imports"), {NAME: torch.empty(1, 1)})
    assert peak_memory(lambda: sk.load(tmp_path, state, options={"memory_budget": "32MiB"})) < 32 << 20
    assert state[NAME].min() == state[NAME].max() == 0.5


def test_torchs_own_threads_are_left_as_they_were(tmp_path):
    before, seen = torch.get_num_threads(), []
    sk.read(fp8_block((256, 256)).write(tmp_path))
    thread = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert [torch.get_num_threads(), *seen] == [before, before]


def test_scales_in_another_file_on_every_store(remote, ranks, tmp_path):
    jobs = []
    for scheme in ("fp8 f32", "packed int4 asymmetric group"):
        sample = SCHEMES[scheme]((200, 288))
        folder = write_folder(
            tmp_path / scheme, sample.tensors, sample.config, files=lambda name: "scale" in name
        )
        uri = remote.uri()
        for file in folder.iterdir():
            with remote.filesystem().open(f"{uri}/{file.name}", "wb") as target:
                target.write(file.read_bytes())
        jobs += [(uri, NAME, sample.oracle(), [Shard(dim)]) for dim in (0, 1)]
        assert_bits(sk.read(folder)[NAME], sample.oracle().bfloat16())
    load_shards(ranks, jobs, (2,), options=remote.options)


@pytest.mark.parametrize(("scheme", "dim"), [("fp8 f32", 0), ("fp8 f32", 1), ("mxfp4", 1), ("mxfp4", 2)])
def test_the_unconsolidated_shards_of_dcp(scheme, dim, ranks, tmp_path):
    sample = SCHEMES[scheme]((300, 288))
    tensors = {name: (tensor.view(torch.uint8), tensor.dtype) for name, tensor in sample.tensors.items()}

    def body(rank):
        mesh = init_device_mesh("cpu", (2,))
        state = {
            name: distribute_tensor(data.view(dtype), mesh, [Shard(dim)], src_data_rank=None)
            for name, (data, dtype) in tensors.items()
        }
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True))

    ranks.run(2, body)
    state = sk.read(f"hfq+file://{tmp_path}", options={"block_size": 128, "dtype": "float32"})
    assert_bits(state[sample.name], sample.oracle())
