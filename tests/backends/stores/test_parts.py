"""Part sizes, concurrency and the memory budget."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardkeep.backend import BackendError
from shardkeep_backends.stores.object_store.parts import BlockPool, PartBody, cut
from shardkeep_backends.stores.object_store.s3 import part_size
from support.proxy import Proxy

MIB, GIB = 1 << 20, 1 << 30
memories = st.integers(6 * MIB, 8 * GIB)


@settings(derandomize=True)
@given(st.integers(0, 50 * 10**12), memories)
def test_s3_parts_keep_to_the_limits(size, memory):
    part = part_size(size, 1, memory)
    assert 5 * MIB <= part <= 5 * GIB
    assert part * 10_000 >= size
    assert part == part_size(size, 10_000, memory)
    assert part <= memory or (part - MIB) * 10_000 < size


@pytest.mark.parametrize("memory", [6 * MIB, GIB])
def test_s3_parts_grow_for_a_stream_of_unknown_size(memory):
    sizes = [part_size(None, number, memory) for number in range(1, 10_001)]
    assert 5 * MIB <= sizes[0] <= memory
    assert max(sizes) <= 5 * GIB
    assert sum(sizes) > 5 << 40
    # Cloudflare R2 refuses parts of unequal size.
    assert len(set(sizes[:8000])) == 1


def test_an_object_beyond_the_services_limit_is_refused_at_once(connect, remote):
    with pytest.raises(BackendError, match="larger than"):
        connect(remote.uri(), remote.options).put("a", [b"x"], size=60 * 10**12)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(
    st.lists(st.sampled_from([0, 1, MIB - 1, MIB, 2 * MIB + 1]), max_size=5), st.integers(1, 3), st.booleans()
)
def test_parts_hold_the_stream_in_memory_or_on_disk(lengths, part_mib, known):
    buffers = [random.Random(n).randbytes(length) for n, length in enumerate(lengths)]
    got, lasts = [], []
    size = sum(lengths) if known else None
    for part in cut(buffers, size, lambda _: part_mib * MIB, BlockPool(2 * MIB), None, pytest.fail):
        got.append(PartBody(part, lambda: None).read())
        lasts.append(part.last)
        part.release()
    assert b"".join(got) == b"".join(buffers)
    assert {len(part) for part in got[:-1]} <= {part_mib * MIB}
    assert lasts == [False] * (len(got) - 1) + [True]
    assert got[-1] or len(got) == 1


def test_s3_parts_larger_than_the_budget_go_through_the_disk(connect, s3, tmp_path, monkeypatch):
    monkeypatch.setattr("shardkeep_backends.stores.object_store.s3.MAX_PARTS", 2)
    data, uri = random.Random(1).randbytes(15 * MIB), s3.uri()
    store = connect(uri, s3.options, memory_budget=16 * MIB, spool_dir=tmp_path / "spool")
    store.put("a", [data], size=len(data))
    assert s3.filesystem().cat_file(f"{uri}/a") == data
    assert list((tmp_path / "spool").iterdir()) == []


def test_s3_sends_the_parts_of_one_object_at_once(connect, s3):
    with Proxy(s3.endpoint, latency=0.3) as proxy:
        store = connect(s3.uri(), s3.at(proxy.endpoint).options, memory_budget=64 * MIB)
        store.put("a", [bytes(16 * MIB)])
    assert [request.size for request in proxy.seen("partNumber")].count(5 * MIB) == 3
    assert proxy.most_active >= 3


def test_gcs_chunks_are_whole_units_and_end_with_a_checksum(connect, gcs):
    uri = gcs.uri()
    with Proxy(gcs.endpoint) as proxy:
        connect(uri, gcs.at(proxy.endpoint).options, memory_budget=16 * MIB).put("a", [b"ab" * (MIB + 1)])
    *chunks, last = proxy.seen("upload_id")
    assert chunks and all(chunk.size % (256 << 10) == 0 for chunk in chunks)
    assert last.headers["x-goog-hash"] == f"crc32c={gcs.filesystem().info(f'{uri}/a')['crc32c']}"


def test_uploads_wait_for_memory_rather_than_take_more(connect, remote, proxy):
    store = connect(remote.uri(), remote.at(proxy.endpoint).options, memory_budget=16 * MIB)
    block, taken, ahead = bytes(MIB // 2), [], []

    def stream():
        for _ in range(22):
            ahead.append(len(taken) * len(block) - sum(r.size for r in proxy.seen("^PUT")))
            taken.append(None)
            yield block

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda key: store.put(key, stream()), "abc"))
    assert max(ahead) <= 8 * MIB
    assert [info.size for info in store.list()] == [11 * MIB] * 3


def test_reads_run_at_once(connect, remote):
    uri = remote.uri()
    connect(uri, remote.options).put("a", [bytes(range(8))])
    with Proxy(remote.endpoint, latency=0.3) as proxy, ThreadPoolExecutor(8) as pool:
        store = connect(uri, remote.at(proxy.endpoint).options)
        assert b"".join(pool.map(lambda at: store.read_range("a", at, 1), range(8))) == bytes(range(8))
    assert proxy.most_active >= 4
