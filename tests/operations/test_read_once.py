"""Each stored byte is read about once, and a load survives ranks that cannot connect."""

import os
import signal
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardkeep as sk
from coordinator.test_failures import fails, replicated
from shardkeep.backend import StoreBackend, StoreWrapper, register_plugin
from shardkeep.transforms import Concat
from shardkeep_backends.stores.filesystem import FileStore
from support.faults import faulty, flip
from support.gated import eventually
from support.logs import logged
from support.models import assert_same


class Remote(StoreWrapper):
    def local_path(self, key):
        return None


def remote():
    return register_plugin(StoreBackend(["remote"], lambda context: Remote(FileStore(context))))


def weights():
    generator = torch.Generator().manual_seed(0)
    shapes = [(2050, 1030), (1024, 2048), (7, 33, 1001), *[(64, 200)] * 40, (3, 2), (999,)]
    return {f"w{n}": torch.randn(shape, generator=generator) for n, shape in enumerate(shapes)}


def placed(state, mesh_shape, *dims):
    mesh = init_device_mesh("cpu", mesh_shape)
    return {
        key: distribute_tensor(
            t,
            mesh,
            [Replicate() if d is None else Shard(min(d, t.ndim - 1)) for d in dims],
            src_data_rank=None,
        )
        for key, t in state.items()
    }


def zeros(dtype=torch.float32):
    return {key: torch.zeros_like(tensor, dtype=dtype) for key, tensor in weights().items()}


SIZE = sum(tensor.nbytes for tensor in weights().values())


def test_rows_to_columns_from_a_bucket(ranks, s3):
    uri, options = s3.uri(), s3.options

    def body(rank):
        sk.save(uri, placed(weights(), (4,), 0), options=options)
        report = sk.load(uri, state := placed(zeros(), (4,), 1), options=options)
        assert_same(state, weights())
        return report.bytes, sk.load(uri, state, options=options | {"exchange": False}).bytes

    shared, alone = (sum(counts) / SIZE for counts in zip(*ranks.run(4, body), strict=True))
    assert shared < 1.05 and alone > 3.9


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", "zstd+", "hf+", "dcp+"])
@pytest.mark.parametrize(
    "layout", [((4,), 1), ((4,), 2), ((4,), 0), ((2, 2), 0, 1), ((2, 2), None, 1), ((3,), 1)], ids=str
)
def test_any_change_of_layout_reads_each_byte_once(ranks, tmp_path, prefix, layout):
    uri = f"{prefix}remote://{tmp_path}"
    with remote():
        sk.save(uri, weights())

    def body(rank):
        with remote():
            state = placed(zeros(torch.float64), *layout)
            report = sk.load(uri, state, options={"memory_budget": "16MiB"})
        assert_same(state, {key: tensor.double() for key, tensor in weights().items()})
        return report.bytes

    stored = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    # A layer decodes whole blocks of its own, which do not line up with the tensors.
    assert sum(ranks.run(torch.Size(layout[0]).numel(), body)) < (2.6 if "zstd" in prefix else 1.15) * stored


def test_a_fused_tensor_is_read_once(ranks, tmp_path):
    parts = {"q": torch.randn(600, 2048), "k": torch.randn(424, 2048)}
    sk.save(tmp_path, parts)

    def body(rank):
        state = placed({"qk": torch.zeros(1024, 2048)}, (4,), 1)
        with remote():
            report = sk.load(f"remote://{tmp_path}", state, transforms=[Concat(["q", "k"], "qk")])
        assert_same(state["qk"], torch.cat([*parts.values()]))
        return report.bytes

    assert sum(ranks.run(4, body)) < 1.01 * (8 << 20)


def test_the_rank_that_reads_a_block_verifies_it(ranks, tmp_path):
    sk.save(tmp_path, weights())
    flip(max(tmp_path.rglob("*.safetensors"), key=os.path.getsize), 3 << 20)

    def body(rank):
        with remote():
            state = placed(zeros(), (4,), 1)
            fails(
                sk.CorruptCheckpointError, "in w0, fails its checksum", sk.load, f"remote://{tmp_path}", state
            )

    ranks.run(4, body)


@pytest.mark.parametrize("broken", [[0, 1, 2, 3], [2]])
def test_ranks_that_cannot_connect_read_from_the_store(ranks, tmp_path, broken):
    sk.save(tmp_path, weights())

    def body(rank):
        refuse = mock.patch.object(dist, "ProcessGroupGloo", side_effect=RuntimeError("No route to host"))
        counts = []
        for _ in range(2):
            state = placed(zeros(), (2, 2), None, 1)
            if rank in broken and not counts:
                refuse.start()
            with remote(), logged() as messages:
                counts.append(sk.load(f"remote://{tmp_path}", state, timeout=4).bytes)
            mock.patch.stopall()
            assert_same(state, weights())
            assert any("No route to host" in text for text in messages) == (rank == 0 and len(counts) == 1)
        return counts

    first, second = (sum(counts) / SIZE for counts in zip(*ranks.run(4, body), strict=True))
    assert first > 3.9 and second < 1.15


@pytest.mark.slow
@pytest.mark.parametrize(
    "variable", [("TORCH_GLOO_LAZY_INIT", "1"), ("GLOO_SOCKET_IFNAME", "lo,lo")], ids=str
)
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_rank_leaves_no_wait_behind_in_any_mode_of_gloo(ranks, tmp_path, variable, fate):
    sk.save(tmp_path, replicated())

    def body(rank):
        os.environ.update([variable])
        before, calls = set(threading.enumerate()), []

        def die(operation, key):
            # After the header and the checksums, when the others are waiting for its data.
            calls.append(key)
            if rank == 1 and len(calls) == 3:
                os.kill(os.getpid(), fate)

        with faulty(die):
            fails(sk.CoordinationError, "rank 1", sk.load, f"faulty://{tmp_path}", replicated(0.0), timeout=2)
        eventually(lambda: all(t.name != "shardkeep-io" for t in set(threading.enumerate()) - before))

    ranks.run(3, body, dead=[1])
