"""The hf:// store, through huggingface_hub, against a Hub of our own."""

import json
import socket
import subprocess
import sys
from functools import partial

import pytest
import torch

import shardkeep as sk
from support.hf_folders import INDEX, blank, names_in, tensors, write_folder
from support.hub import run_hub
from support.models import assert_same
from support.servers import free_port


@pytest.fixture
def hub(tmp_path):
    with run_hub() as hub:
        folder = write_folder(tmp_path / "repo", tensors())
        write_folder(folder / "vae", tensors(5), ["model.safetensors"], None)
        (folder / "pytorch_model.bin").write_text("the same weights again")
        (folder / "tokenizer.json").write_text("{}")
        hub.commit = hub.publish("org/model", folder)
        hub.settings = {"endpoint": hub.endpoint, "cache_dir": tmp_path / "cache", "token": False}
        yield hub


def options(hub, **more):
    return {"storage_options": hub.settings | more}


def test_only_the_weights_are_downloaded_and_only_once(hub):
    from huggingface_hub import try_to_load_from_cache

    for _ in range(2):
        state = blank(tensors())
        report = sk.load("hf://org/model", state, options=options(hub))
        assert_same(state, tensors())
    assert report.uri == f"hf://org/model@{hub.commit}"
    assert sorted(hub.downloads) == [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)] + [INDEX]
    assert try_to_load_from_cache("org/model", hub.downloads[-1], hub.settings["cache_dir"])


def test_looking_and_not_fitting_download_no_weights(hub):
    assert sk.inspect("hf://org/model", options=options(hub)).tensors.keys() == tensors().keys()
    with pytest.raises(sk.StateMismatchError):
        sk.load("hf://org/model", blank(tensors(shape=(2, 2))), options=options(hub))
    assert hub.downloads == [INDEX]
    sk.read("hf://org/model", "layers.1.weight", options=options(hub))
    assert hub.downloads[1:] == ["model-00002-of-00002.safetensors"]


def test_a_download_may_take_longer_than_the_timeout_while_it_advances(hub, tmp_path):
    state = {"w": torch.ones(12 << 20)}
    hub.publish("org/large", write_folder(tmp_path / "large", state, ["model.safetensors"], None))
    hub.pause = 0.8
    sk.load("hf://org/large", loaded := blank(state), options=options(hub), timeout=3)
    assert_same(loaded, state)


def test_a_mirror_that_ignores_ranges(hub):
    hub.honours_ranges = False
    assert_same(sk.read("hf://org/model", options=options(hub)), tensors())


def test_revisions_subfolders_and_files(hub, tmp_path):
    seeds = {f"@{hub.commit}": 0, "@main/": 0, "/vae": 5, "@main/vae/model.safetensors": 5}
    for seed, revision in enumerate(["v2", "refs/pr/7", "release/old"], 1):
        hub.publish("org/model", write_folder(tmp_path / str(seed), tensors(seed)), revision)
        seeds["@" + revision.replace("release/", "release%2F")] = seed
    for suffix, seed in seeds.items():
        assert_same(sk.read(f"hf://org/model{suffix}", options=options(hub)), tensors(seed))


def test_ranks_share_the_cache_and_one_commit(ranks, hub, tmp_path):
    settings = options(hub)
    hub.publish("org/model", write_folder(tmp_path / "other", tensors(1)), "other")

    def body(rank):
        state = blank(tensors())
        sk.load("hf://org/model", state, options=settings | {"exchange": False})
        assert_same(state, tensors())
        with pytest.raises(sk.CoordinationError):
            sk.load(f"hf://org/model@{['main', 'other'][rank]}", state, options=settings)

    ranks.run(2, body)
    assert len(hub.downloads) == len(set(hub.downloads))


@pytest.mark.parametrize("cut_off", ["offline", "refused", "silent"])
def test_without_the_hub_the_cache_serves_and_a_gap_in_it_is_not_called_absent(hub, cut_off):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if cut_off == "silent" else free_port()
        change = (
            {"local_files_only": True} if cut_off == "offline" else {"endpoint": f"http://127.0.0.1:{port}"}
        )
        state = blank(tensors())
        load = partial(sk.load, "hf://org/model", state, options=options(hub, **change))
        for fetch in ([], "layers.0.weight", "layers.1.weight"):
            with pytest.raises(sk.BackendError, match="not in the cache"):
                load(timeout=1.5 if cut_off == "silent" else 60)
            sk.read("hf://org/model", fetch, options=options(hub))
        load(timeout=2 if cut_off == "silent" else 60)
    assert_same(state, tensors())


@pytest.mark.parametrize(
    ("uri", "kind", "message"),
    [
        ("hf://org/typo", sk.CheckpointNotFoundError, "no model org/typo"),
        ("hf://org/model@v9", sk.CheckpointNotFoundError, "no branch, tag or commit"),
        ("hf://org/model/unet", sk.CheckpointNotFoundError, "Nothing is there"),
        ("hf://org/bad name", sk.CheckpointError, "does not name a model"),
        ("hf://datasets/org/name", sk.CheckpointError, "not of the form"),
    ],
)
def test_a_wrong_name_says_what_is_wrong(hub, uri, kind, message):
    with pytest.raises(kind, match=message):
        sk.inspect(uri, options=options(hub))


def test_a_gated_model_needs_a_token_that_no_message_shows(hub):
    hub.gated.add("org/model")
    with pytest.raises(sk.BackendError, match="is gated") as raised:
        sk.read("hf://org/model", options=options(hub, token="hf_refused"))
    assert "hf_refused" not in str(raised.value)
    assert_same(sk.read("hf://org/model", options=options(hub, token="hf_granted")), tensors())


@pytest.mark.parametrize("uri", ["hf://org/model", "hf+hf://org/model"])
def test_the_hub_is_read_only(hub, uri):
    with pytest.raises(sk.BackendError, match="read-only"):
        sk.save(uri, tensors(), options=options(hub))


def test_a_conversion_from_the_hub_brings_the_side_files(hub, tmp_path):
    sk.convert("hf://org/model", f"hf+file://{tmp_path}/out", src_options=options(hub))
    assert names_in(tmp_path / "out") == ["model.safetensors", "tokenizer.json"]


def test_the_hub_works_in_a_process_that_has_imported_nothing_else(hub):
    settings = f"storage_options={json.dumps(hub.settings, default=str)}"
    subprocess.run([sys.executable, "-m", "shardkeep", "ls", "hf://org/model", "-o", settings], check=True)
