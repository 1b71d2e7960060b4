"""Whole saves and loads on object stores."""

import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import shardkeep as sk
from support.proxy import FOREVER
from support.servers import free_port

MIB = 1 << 20
COMMIT = r"^(PUT|POST) .*json"


def state(seed, rows=300):
    generator = torch.Generator().manual_seed(seed)
    return {
        "weights": {f"w{n}": torch.randn(rows, 1024, generator=generator) for n in range(4)},
        "seed": seed,
    }


def assert_loads(uri, options, seed, rows=300):
    loaded = state(-1, rows)
    sk.load(uri, loaded, options=options)
    torch.testing.assert_close(loaded, state(seed, rows), rtol=0, atol=0)


@pytest.fixture(params=["s3", "gcs", "azure"])
def remote(request):
    return request.getfixturevalue(request.param)


def test_save_load_and_overwrite(remote):
    uri, fs = remote.uri("my run #1+[ß]*/step-1"), remote.filesystem()
    sk.save(f"{uri}0", state(10), options=remote.options)
    with pytest.raises(sk.CheckpointNotFoundError):
        sk.inspect(uri, options=remote.options)
    sk.save(uri, state(1), options=remote.options)
    first = fs.find(f"{uri}/")
    with pytest.raises(sk.CheckpointExistsError):
        sk.save(uri, state(2), options=remote.options)
    assert_loads(uri, remote.options, 1)
    sk.save(uri, state(3), overwrite=True, options=remote.options)
    sk.verify(uri, options=remote.options)
    assert_loads(uri, remote.options, 3)
    assert_loads(f"{uri}0", remote.options, 10)
    assert 0 < len(fs.find(f"{uri}/")) == len(first)


def test_a_checkpoint_copied_out_by_a_stock_client_loads(remote, tmp_path):
    uri = remote.uri()
    sk.save(uri, state(1), options=remote.options)
    remote.filesystem().get(uri, str(tmp_path / "copy"), recursive=True)
    assert_loads(tmp_path / "copy", None, 1)


@pytest.mark.parametrize("spool", [False, True])
def test_other_fsspec_protocols(ftp, dict_uri, tmp_path, spool):
    for uri, login in [(f"{ftp}/{tmp_path.name}", {"password": "ftp-password"}), (dict_uri, {})]:
        options = {"storage_options": login, "spool": spool, "memory_budget": "32MiB"}
        sk.save(uri, state(1, 1000), options=options)
        sk.save(uri, state(2, 1000), overwrite=True, options=options)
        assert_loads(uri, options, 2, 1000)


def test_a_flaky_network_changes_nothing(remote, proxy):
    uri, options = remote.uri(), remote.at(proxy.endpoint).options | {"memory_budget": "32MiB"}
    faults = [proxy.inject(503, "^PUT", times=2), proxy.inject("reset", "^PUT"), proxy.inject("lose", COMMIT)]
    sk.save(uri, state(1, 2000), options=options)
    faults += [proxy.inject(kind, "^GET .*safetensors", after=1) for kind in (503, "reset", "cut")]
    assert_loads(uri, options, 1, 2000)
    assert all(fault.hits == fault.times for fault in faults)


def test_the_commit_is_the_last_write_and_nothing_is_copied(remote, proxy):
    sk.save(remote.uri(), state(1), options=remote.at(proxy.endpoint).options)
    writes = proxy.seen("^(PUT|POST|DELETE)")
    assert proxy.seen(COMMIT) == writes[-1:]
    assert not proxy.seen("^DELETE|copyTo|rewriteTo|compose")
    assert not any("x-amz-copy-source" in request.headers for request in writes)


def test_a_failed_overwrite_keeps_the_old_checkpoint_and_leaves_nothing(remote, proxy):
    uri, options = remote.uri(), remote.at(proxy.endpoint).options | {"memory_budget": "32MiB"}
    sk.save(uri, state(1), options=options)
    before = remote.filesystem().find(uri)
    proxy.inject(403, "^PUT", after=1, times=FOREVER)
    with pytest.raises(sk.BackendError, match="access was denied"):
        sk.save(uri, state(2, 4000), overwrite=True, options=options)
    assert_loads(uri, options, 1)
    assert remote.filesystem().find(uri) == before
    assert remote.scheme == "abfs" or remote.unfinished_uploads(uri) == []  # Azure has no abort.


def test_of_two_jobs_exactly_one_wins(remote, proxy):
    uri, options = remote.uri(), remote.at(proxy.endpoint).options
    # Commits are held back until both jobs have found the URI free and written their data.
    held = proxy.inject(503, COMMIT, times=FOREVER)
    done = threading.Event()

    def job(seed):
        try:
            sk.save(uri, state(seed), options=options)
        except sk.CheckpointExistsError:
            return False
        finally:
            done.set()
        return True

    with ThreadPoolExecutor(2) as pool:
        results = pool.map(job, [0, 1])
        while (
            len(
                {
                    request.headers.get("x-amz-meta-shardkeep-put")
                    or request.headers.get("x-ms-meta-shardkeep_put")
                    or request.headers["content-type"]
                    for request in proxy.seen(COMMIT)
                }
            )
            < 2
        ):
            assert not done.wait(0.01)
        held.times = 0
        won = list(results)
    assert sum(won) == 1
    assert_loads(uri, options, won.index(True))
    assert len({name.rpartition("/")[0] for name in remote.filesystem().find(uri)}) <= 2


def test_neighbouring_small_tensors_share_requests(remote, proxy):
    uri = remote.uri()
    saved = {f"t{n}": torch.full((256,), float(n)) for n in range(1000)}
    sk.save(uri, {"all": saved}, options=remote.options)
    some = {name: torch.zeros(256) for name in list(saved)[::2]}
    sk.load(uri, {"all": some}, allow_unexpected=["*"], options=remote.at(proxy.endpoint).options)
    assert all(torch.equal(tensor, saved[name]) for name, tensor in some.items())
    assert len(proxy.requests) < 10


def test_five_failures_have_five_messages(remote, proxy, monkeypatch):
    def message(uri, server, kind=sk.BackendError):
        with pytest.raises(kind) as raised:
            sk.load(uri, state(0, 1), options=server.options, timeout=20)
        return str(raised.value)

    monkeypatch.setattr("shardkeep_backends.stores.object_store.retry.FIRST_CONTACT_SECONDS", 0.1)
    uri = remote.uri()
    proxy.inject(403, times=FOREVER)
    messages = {
        "bucket 'absent' does not exist": message(replace(remote, bucket="absent").uri(), remote),
        "access was denied": message(uri, remote.at(proxy.endpoint)),
        "cannot be reached": message(uri, remote.at(f"http://127.0.0.1:{free_port()}")),
        "no committed checkpoint": message(uri, remote, sk.CheckpointNotFoundError),
    }
    for module in ("s3", "gcs", "azure"):
        monkeypatch.setitem(sys.modules, f"shardkeep_backends.stores.object_store.{module}", None)
    messages["pip install"] = message(uri, remote)
    for phrase in messages:
        assert [other for other, text in messages.items() if phrase in text.lower()] == [phrase]


def test_a_store_that_stops_answering_ends_the_save_with_its_own_error(connect, remote, proxy):
    connect(remote.uri(), remote.at(proxy.endpoint).options).stat("a")
    proxy.inject("stall", "^(PUT|POST)", times=FOREVER)
    with pytest.raises(sk.BackendError, match="no answer"):
        sk.save(remote.uri(), state(1), options=remote.at(proxy.endpoint).options, timeout=1.5)


def test_a_full_spool_dir_stops_the_save_before_any_upload(remote, proxy, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    options = remote.at(proxy.endpoint).options | {"spool": True, "spool_dir": tmp_path}
    with pytest.raises(sk.BackendError, match="10 are free"):
        sk.save(remote.uri(), state(1), options=options)
    assert not proxy.seen("^PUT|uploadType")


@pytest.mark.parametrize("remote", ["s3", "azure"], indirect=True)
def test_memory_stays_within_the_budget(remote):
    program = f"""
import re, torch, shardkeep as sk

def status(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

options = {remote.options!r} | {{"memory_budget": "32MiB"}}
for uri, size in (({remote.uri()!r}, 1), ({remote.uri()!r}, 24 << 20)):
    state = {{str(n): torch.ones(size, dtype=torch.uint8) for n in range(4)}}
    open("/proc/self/clear_refs", "w").write("5")
    before = status("VmRSS")
    sk.save(uri, state, options=options)
    sk.load(uri, state, options=options)
print(status("VmHWM") - before)
"""
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200)
    assert child.returncode == 0, child.stderr
    assert int(child.stdout) < 32 * MIB


@pytest.mark.parametrize("remote", ["s3", "azure"], indirect=True)
def test_ranks_save_shards_and_another_world_loads_them(ranks, remote):
    uri, options = remote.uri(), remote.options

    def body(rank, dim, saving):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        whole = torch.arange(301.0 * 200).view(301, 200)
        sharded = {"w": distribute_tensor(whole if saving else torch.zeros_like(whole), mesh, [Shard(dim)])}
        (sk.save if saving else sk.load)(uri, sharded, options=options)
        return torch.equal(sharded["w"].full_tensor(), whole)

    assert all(ranks.run(2, body, 0, True))
    assert all(ranks.run(3, body, 1, False))


def test_one_ranks_denial_fails_every_rank_and_commits_nothing(ranks, s3, proxy_to):
    uri, proxy = s3.uri(), proxy_to(s3)
    proxy.inject(403, "^PUT", times=FOREVER)
    routes = [s3.options, s3.at(proxy.endpoint).options]

    def body(rank):
        with pytest.raises(sk.CheckpointError, match="access was denied"):
            sk.save(uri, {f"stage{rank}": torch.ones(1000)}, options=routes[rank])

    ranks.run(2, body)
    assert s3.filesystem().find(uri) == []
