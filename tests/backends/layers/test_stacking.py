"""Layers stack in a defined order, and a checkpoint tells its reader which it needs."""

import json
import os
from contextlib import contextmanager

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardkeep as sk
from backends.layers.peer.cluster import Cluster, assert_is, make_state
from shardkeep.backend import Alias, BlockLayer, BlockLayerBackend, Layer, LayerBackend
from shardkeep.dcp import StorageReader, StorageWriter
from support.faults import files, flip, plugin
from support.models import assert_same
from support.steps import fill, folders, resume

SECRET = b"a secret that must not be stored"
INVERT = bytes(range(255, -1, -1))


def weights():
    secret = torch.frombuffer(bytearray(SECRET), dtype=torch.uint8)
    return {"w": torch.randn(900, 1000, generator=torch.Generator().manual_seed(0)).bfloat16(), "s": secret}


def blank():
    return {key: torch.zeros_like(tensor) for key, tensor in weights().items()}


def leaks(folder):
    return [name for name in files(folder) if SECRET in (folder / name).read_bytes()]


class Inverting(Layer):
    """A layer that changes bytes by overriding the store's methods, as those of the first release do."""

    def put(self, key, data, **keywords):
        self.inner.put(key, (bytes(buffer).translate(INVERT) for buffer in data), **keywords)

    def read_into(self, key, offset, buffers):
        self.inner.read_into(key, offset, buffers)
        for buffer in buffers:
            buffer[:] = bytes(buffer).translate(INVERT)


class InvertingBlocks(BlockLayer):
    def encode(self, data, block):
        return bytes(data).translate(INVERT)

    def decode(self, data, size, block):
        return self.encode(data, block)


def inverting(kind, *more):
    blocks = BlockLayerBackend("invert", lambda options: InvertingBlocks())
    return plugin(blocks if kind == "blocks" else LayerBackend("invert", Inverting), *more)


@contextmanager
def not_damage(match):
    with pytest.raises(sk.CheckpointError, match=match) as raised:
        yield
    assert not isinstance(raised.value, sk.CorruptCheckpointError)


@pytest.mark.parametrize("kind", ["blocks", "store"])
@pytest.mark.parametrize("format", ["native", "hf", "dcp", "torch"])
def test_every_format_goes_through_two_layers(tmp_path, format, kind):
    with inverting(kind):
        report = sk.save(uri := f"{format}+zstd+invert+file://{tmp_path}/c", weights())
        assert sorted(report.uri.split("+")[:2]) == ["invert", "zstd"] and not leaks(tmp_path)
        for name in (uri, report.uri):
            state = blank()
            assert sk.load(name, state).uri == report.uri
            assert_same(state, weights())
        sk.verify(uri)


@pytest.mark.parametrize("format", ["native", "hf", "dcp", "torch"])
def test_a_reader_applies_a_block_layer_that_its_uri_lacks(tmp_path, format):
    sk.save(f"{format}+zstd+file://{tmp_path}/c", weights())
    for uri in (tmp_path / "c", f"{format}+file://{tmp_path}/c"):
        assert_same(sk.read(uri), weights())
    sk.convert(tmp_path / "c", tmp_path / "plain")
    assert leaks(tmp_path / "plain")
    assert_same(sk.read(f"zstd+file://{tmp_path}/plain"), weights())


def test_a_single_file_goes_through_a_layer(tmp_path):
    for name in ("hf+zstd+file://{}/a.safetensors", "torch+zstd+file://{}/b.pt"):
        sk.save(name.format(tmp_path), weights())
        assert_same(sk.read(name.format(tmp_path).partition("://")[2]), weights())


def test_an_export_to_a_bucket_goes_through_a_layer(ranks, s3):
    uri = f"hf+zstd+{s3.uri()}"
    ranks.run(2, lambda rank: sk.save(uri, make_state(1)["model"], options=s3.options))

    def load(rank):
        state = make_state(None, dim=1)
        sk.load(uri.partition("zstd+")[2], state["model"], options=s3.options)
        assert_is(state | {"step": 1}, 1, dim=1)

    ranks.run(2, load)


@pytest.mark.parametrize("kind", ["blocks", "store"])
def test_a_missing_plugin_is_named_and_its_steps_are_kept(tmp_path, kind):
    with inverting(kind):
        fill(f"invert+file://{tmp_path}", [1, 2])
    with not_damage("layer 'invert'"):
        sk.read(tmp_path / "step-2")
    with not_damage("layer 'invert'"):
        resume(tmp_path)
    assert folders(tmp_path) == [1, 2]
    with inverting(kind):
        fill(f"invert+file://{tmp_path}", [], keep_last=1)
        assert resume(f"invert+file://{tmp_path}") == (2, 0)


def test_an_overwrite_without_the_layer_leaves_no_trace_of_it(tmp_path):
    with inverting("store"):
        sk.save(f"invert+file://{tmp_path}", weights())
    sk.save(tmp_path, weights(), overwrite=True)
    assert ".shardkeep-layers" not in files(tmp_path)
    assert_same(sk.read(tmp_path), weights())


@pytest.mark.parametrize("kind", ["blocks", "store"])
def test_peer_keeps_the_layer_of_an_alias(ranks, tmp_path, kind):
    cluster = Cluster(tmp_path, "abc")

    def body(rank):
        with inverting(kind, Alias("vault", f"invert+file://{tmp_path}/{cluster.node}")):
            report = sk.save("peer+vault://run", weights(), options=cluster.options())
            assert report.uri.startswith("peer+invert+file://")
            cluster.wipe("b")
            sk.load("peer+vault://run", state := blank(), options=cluster.options())
        assert_same(state, weights())

    ranks.run(3, body)
    assert files(tmp_path / "b") and not leaks(tmp_path)


def test_peer_compresses_its_copies_in_either_spelling(ranks, tmp_path):
    cluster = Cluster(tmp_path, "abc")

    def body(rank):
        location = cluster.uri.removeprefix("peer+")
        sk.save(f"zstd+peer+{location}", weights(), options=cluster.options())
        for lost, layers in (("a", "peer+zstd"), ("b", "peer")):
            cluster.wipe(lost)
            sk.load(f"{layers}+{location}", state := blank(), options=cluster.options())
            assert_same(state, weights())
            if lost == "a":
                assert (
                    sum(os.path.getsize(tmp_path / name) for name in files(tmp_path))
                    < 1.5 * state["w"].nbytes
                )

    ranks.run(3, body)


def test_a_run_may_switch_compression_on_and_off(tmp_path):
    for step, prefix in enumerate(["", "zstd+", "", "zstd+"], 1):
        with sk.Checkpointer(f"{prefix}file://{tmp_path}", keep_last=2, incremental=True) as ckpt:
            state = blank()
            assert ckpt.restore(state) == (step - 1 or None)
            assert step == 1 or torch.equal(state["w"], weights()["w"])
            ckpt.save(step, weights())
    assert folders(tmp_path) == [3, 4]
    assert [step.step for step in sk.Run(tmp_path).steps()] == [3, 4]


def test_the_manifest_says_version_2(tmp_path):
    sk.save(f"zstd+file://{tmp_path}", weights())
    assert json.loads((tmp_path / "shardkeep.json").read_bytes())["version"] == 2


@pytest.mark.parametrize("pattern", ["*.json", "*/*.safetensors"])
def test_damage_anywhere_is_reported_as_damage(tmp_path, pattern):
    sk.save(f"zstd+file://{tmp_path}", weights())
    path = max(tmp_path.glob(pattern), key=os.path.getsize)
    whole = path.read_bytes()
    harms = [lambda at=at: flip(path, at) for at in (30, len(whole) // 2, -60, -11, -1)]
    harms += [lambda at=at: os.truncate(path, at) for at in (0, 9, len(whole) // 2, len(whole) - 1)]
    for harm in harms:
        harm()
        for prefix in ("zstd+", ""):
            with pytest.raises(sk.CorruptCheckpointError):
                sk.verify(f"{prefix}file://{tmp_path}")
        path.write_bytes(whole)


def test_a_third_partys_zstd_is_still_used(tmp_path):
    with plugin(LayerBackend("zstd", Inverting)):
        sk.save(f"zstd+file://{tmp_path}", weights())
        assert (tmp_path / "shardkeep.json").read_bytes().translate(INVERT).startswith(b"{")
        assert_same(sk.read(f"zstd+file://{tmp_path}"), weights())


@pytest.mark.parametrize("kind", ["blocks", "store"])
def test_the_dcp_adapter_takes_layers_without_a_collective_step(tmp_path, kind):
    with inverting(kind):
        dcp.save(weights(), storage_writer=StorageWriter(uri := f"invert+zstd+file://{tmp_path}"))
        dcp.load(state := blank(), storage_reader=StorageReader(uri))
    assert_same(state, weights())
    assert not leaks(tmp_path)


@pytest.mark.parametrize("prefix", ["zstd+zstd", "zstd+hf", "hf+zstd+dcp"])
def test_a_layer_twice_or_before_the_format_is_refused(tmp_path, prefix):
    with pytest.raises(sk.BackendError, match="not of the form"):
        sk.save(f"{prefix}+file://{tmp_path}", weights())


def test_an_option_of_a_layer_that_the_uri_lacks_names_that_layer(tmp_path):
    with pytest.raises(sk.CheckpointError, match=r"belongs to the encrypt layer.*encrypt\+file://"):
        sk.save(tmp_path / "plain", {"step": 1}, options={"encrypt_keys": bytes(32)})
    assert not any(tmp_path.iterdir())
