"""The zstd layer is lossless, shrinks real weights, and trusts no stored size."""

import os
import tracemalloc

import pytest
import torch
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import shardkeep as sk
from shardkeep.backend import Block
from shardkeep_backends.layers.zstd.planes import ZstdLayer
from support.faults import files
from support.models import assert_same

BLOCK = Block("object", b"", 0, True)


def stored_size(folder):
    return sum(os.path.getsize(folder / name) for name in files(folder))


@given(
    dtype=st.sampled_from(
        [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int64, torch.uint8]
    ),
    count=st.sampled_from([0, 1, 5, 3000, 70_001]),
    scale=st.sampled_from([0, 0.02, 100]),
    skip=st.integers(0, 5),
)
def test_any_bytes_come_back(dtype, count, scale, skip):
    data = bytes((torch.randn(count) * scale).to(dtype).untyped_storage().tolist())[skip:]
    encoded = ZstdLayer().encode(memoryview(data), BLOCK)
    assert len(encoded) <= len(data) + 17
    assert ZstdLayer().decode(memoryview(encoded), len(data), BLOCK) == data


@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 0.70), (torch.float32, 0.86)])
def test_weights_shrink_at_any_alignment(tmp_path, dtype, most):
    state = {"odd": torch.ones(3, dtype=torch.uint8), "w": (torch.randn(2000, 1001) * 0.02).to(dtype)}
    sk.save(f"zstd+file://{tmp_path}", state)
    assert stored_size(tmp_path) < most * state["w"].nbytes
    assert_same(sk.read(tmp_path), state)


def test_noise_grows_by_less_than_a_thousandth(tmp_path):
    state = {"noise": torch.randint(256, (8 << 20,), dtype=torch.uint8)}
    sk.save(tmp_path / "plain", state)
    sk.save(f"zstd+file://{tmp_path}/zstd", state)
    assert stored_size(tmp_path / "zstd") < 1.001 * stored_size(tmp_path / "plain")


@pytest.mark.parametrize("declares_size", [True, False])
def test_a_block_that_would_expand_further_is_refused_without_expanding(declares_size):
    frame = zstandard.ZstdCompressor(write_content_size=declares_size).compress(bytes(64 << 20))
    tracemalloc.start()
    with pytest.raises(ValueError, match="wrong size"):
        ZstdLayer().decode(memoryview(b"\1" + len(frame).to_bytes(4, "little") + frame), 1 << 20, BLOCK)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_without_the_package_the_extra_is_named(tmp_path, monkeypatch):
    sk.save(f"zstd+file://{tmp_path}", {"a": 1})
    monkeypatch.setattr("shardkeep_backends.layers.zstd.find_spec", lambda name: None)
    with pytest.raises(sk.BackendError, match=r"shardkeep\[zstd\]"):
        sk.read(tmp_path)
