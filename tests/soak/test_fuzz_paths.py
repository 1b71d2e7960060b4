"""URIs of any text, and checkpoints that try to run code or to reach a file beside them."""

import base64
import json
import os
import pickle
import shutil
from contextlib import suppress

import msgspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import shardkeep as sk
from shardkeep.cli import main
from shardkeep.registry.uri import parse
from support.hf_folders import INDEX, MARKER, names_in, tensors, write_folder
from support.hostile import attempt, manifest_of, rewrite_object, sealed
from support.soak import count

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STATE = {"w": torch.ones(2)}
PIECES = [
    "hf",
    "FILE",
    "peer",
    "s3",
    "+",
    "://",
    ":/",
    ":",
    "/",
    "@",
    "#",
    "?",
    "%2e",
    " ",
    "\0",
    "\ud800",
    "\n",
]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=8).map("".join)


@settings(max_examples=count(100, 2000))
@given(texts)
def test_a_uri_is_refused_or_split_with_nothing_lost(text):
    with suppress(sk.CheckpointError):
        uri = parse(text)
        schemes = "" if uri.scheme is None else "+".join([*uri.prefixes, uri.scheme]) + "://"
        assert (text[: len(schemes)].lower(), text[len(schemes) :]) == (schemes, uri.location)


@settings(max_examples=count(10, 200))
@given(name=texts.filter(lambda name: "/" not in name))
def test_any_name_of_a_folder_is_taken_as_it_is(name, tmp_path_factory):
    root = tmp_path_factory.mktemp("uri")
    if isinstance(error := attempt(sk.save, f"file://{root}/x{name}", STATE), sk.CheckpointError):
        assert "NUL" in str(error) or "no valid character" in str(error)
    else:
        assert os.listdir(root) == [f"x{name}"]
        torch.testing.assert_close(sk.read(root / f"x{name}"), STATE)


@pytest.mark.parametrize(
    "uri", ["s3://id:hunter2@b", "s3://id:a/hunter2@b/c", "s3:/id:hunter2@b", "s3://id:hunter2@b\0"]
)
def test_no_refusal_of_a_uri_shows_its_password(uri):
    with pytest.raises(sk.CheckpointError) as caught:
        parse(uri)
    assert "hunter2" not in str(caught.value)


class Canary:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_format_runs_code(tmp_path):
    canary = Canary(tmp_path / "ran")
    sk.save(tmp_path / "native", {"v": 1})
    pickled = json.dumps({"pickle": base64.b64encode(pickle.dumps(canary)).decode()})
    rewrite_object(tmp_path / "native", 0, chunk=lambda path, data: pickled.encode())
    sk.save(tmp_path / "key", STATE)
    with manifest_of(tmp_path / "key") as body:
        body["catalog"]["entries"].append(
            {"path": [{"value": pickled, "text": "k"}], "dtype": "int8", "shape": [0]}
        )
    torch.save({"v": canary}, tmp_path / "new.pt")
    torch.save({"v": canary}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    dcp.save({"v": canary}, checkpoint_id=tmp_path / "value", no_dist=True)
    (tmp_path / "metadata").mkdir()
    (tmp_path / "metadata" / ".metadata").write_bytes(pickle.dumps(canary))
    for path in list(tmp_path.iterdir()):
        with pytest.raises(sk.CheckpointError, match="allow_pickle"):
            sk.read(path)
        attempt(sk.verify, path)
        attempt(sk.load, path, {"v": None})
        for format in ("native", "torch", "dcp"):
            attempt(sk.convert, path, f"{format}+file://{tmp_path}/copy-{path.name}-{format}")
    assert not canary.path.exists()


WAYS_OUT = [
    "../{}",
    "sub/../../{}",
    "{root}/{}",
    "..\\{}",
    "%2e%2e/{}",
    "./../{}",
    "a\0/../../{}",
    "\ud800/../../{}",
]


@pytest.fixture(params=WAYS_OUT, ids=ascii)
def outside(request, tmp_path):
    """Spells the name of a file in `tmp_path` from a folder within it."""
    return lambda name: request.param.format(name, root=tmp_path)


def test_a_hugging_face_folder_names_no_file_outside_itself(outside, tmp_path):
    save_file(STATE, canary := tmp_path / "canary.safetensors")
    name = outside(canary.name)
    documents = {INDEX: {"weight_map": {"w": name}}, "shardkeep-shards.json": {"files": [name]}}
    for number, (key, document) in enumerate([*documents.items(), (MARKER, {"files": [name]})]):
        (folder := tmp_path / str(number)).mkdir()
        (folder / key).write_text(json.dumps(document))
        with pytest.raises(
            sk.CheckpointError, match=r"not a file within the folder|incomplete|no safetensors"
        ):
            sk.read(f"hf+file://{folder}")
        sk.save(f"hf+file://{folder}", STATE, overwrite=True)
    assert canary.exists()


@pytest.mark.parametrize("part", ["index", "extension"])
def test_a_dcp_folder_names_no_file_outside_itself(part, outside, tmp_path):
    folder, canary = tmp_path / "step-1", tmp_path / "canary.distcp"
    sk.save(f"dcp+file://{folder}", STATE)
    shutil.copy(next(folder.glob("*.distcp")), canary)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    if part == "index":
        next(iter(metadata.storage_data.values())).relative_path = outside(canary.name)
    else:
        extension = msgspec.msgpack.decode(metadata.shardkeep[9:])
        extension["chunks"][0][0]["key"] = outside(canary.name).encode(errors="replace").decode()
        body = b"\x01" + msgspec.msgpack.encode(extension)
        metadata.shardkeep = xxhash.xxh3_64_digest(body) + body
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(sk.CorruptCheckpointError, match="outside the checkpoint"):
        sk.read(folder)
    shutil.copytree(folder, tmp_path / "other")
    sk.save(f"dcp+file://{tmp_path}/other", STATE, overwrite=True)
    with sk.Checkpointer(f"dcp+file://{tmp_path}", keep_last=1) as checkpointer:
        checkpointer.save(2, STATE)
    assert main(["prune", f"dcp+file://{tmp_path}", "--delete", "1", "--yes"]) == 0
    assert canary.exists() and not (folder / ".metadata").exists()


def test_our_own_indexes_name_no_file_outside(outside, tmp_path):
    sk.save(folder := tmp_path / "native", STATE)
    with manifest_of(folder) as body:
        body["objects"][0][1] = outside("canary")
    with pytest.raises(sk.CorruptCheckpointError, match=r"shardkeep\.json is damaged"):
        sk.read(folder)
    sk.save(uri := f"peer+file://{tmp_path}/peer", STATE)
    path = next((tmp_path / "peer").glob("*.json"))
    index = json.loads(path.read_bytes())["index"]
    index["records"][0][0] = outside("canary")
    path.write_bytes(sealed(index, "index"))
    with pytest.raises(sk.CorruptCheckpointError, match="damaged"):
        sk.read(uri)


def test_nothing_is_deleted_through_a_link(tmp_path):
    other = write_folder(tmp_path / "other", tensors(), ["a.safetensors"])
    sk.save(tmp_path / "run" / "step-1", STATE)
    before = names_in(other), names_in(tmp_path / "run")

    (export := tmp_path / "export").mkdir()
    (export / "sub").symlink_to(other)
    (export / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tensors(), "sub/a.safetensors")}))
    attempt(sk.save, f"hf+file://{export}", STATE, overwrite=True)

    (root := tmp_path / "fork").mkdir()
    (root / "step-1").symlink_to(tmp_path / "run" / "step-1")
    with sk.Checkpointer(root, keep_last=1) as checkpointer:
        assert checkpointer.restore({"w": torch.zeros(2)}) == 1
        checkpointer.save(2, STATE)
    assert (names_in(other), names_in(tmp_path / "run")) == before


def test_a_link_among_the_side_files_brings_in_nothing_from_elsewhere(tmp_path, caplog):
    repository = tmp_path / "cache" / "models--a--b"
    source = write_folder(repository / "snapshots" / "0123", tensors())
    (repository / "blobs").mkdir()
    (repository / "blobs" / "abc").write_text("{}")
    (source / "tokenizer.json").symlink_to("../../blobs/abc")
    (tmp_path / "private").mkdir()
    (tmp_path / "private" / "canary").write_text("not for export")
    (source / "vocab.txt").symlink_to(tmp_path / "private" / "canary")
    (source / "additional_chat_templates").symlink_to(tmp_path / "private")

    sk.convert(source, f"hf+file://{tmp_path}/a")
    assert names_in(tmp_path / "a") == ["model.safetensors", "tokenizer.json"]
    assert "vocab.txt is a link" in caplog.text
    sk.convert(source, f"hf+file://{tmp_path}/b", dst_options={"side_files": source})
    assert (tmp_path / "b" / "vocab.txt").read_text() == "not for export"
