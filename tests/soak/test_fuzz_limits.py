"""Checkpoints made to exhaust a reader, each refused with its cause, and saves held to the same limits."""

import collections
import io
import json
import pickle
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
import xxhash
from safetensors.torch import save_file

import shardkeep as sk
from support.hf_folders import INDEX, tensors, write_folder
from support.hostile import (
    FOREIGN,
    capped_memory,
    manifest_of,
    rewrite_object,
    safetensors_header,
    sealed,
)
from support.mutation import rezipped

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MILLION = 1 << 20


@pytest.fixture(autouse=True)
def cap():
    with capped_memory():
        yield


def refused(uri, cause, calls=(sk.read, sk.verify)):
    for call in calls:
        with pytest.raises(sk.CheckpointError, match=cause) as caught:
            call(uri)
        assert not FOREIGN.search(str(caught.value))


def mesh(shape, cuts=(), ranks=None):
    return {"type": "mesh", "shape": shape, "ranks": [[0, ranks or shape[0]]], "cuts": cuts}


def w(**fields):
    return {"path": ["w"], "dtype": "float32", "shape": [4], **fields}


HALF = [[[0], [2]], [[0, 1]]]
CATALOGS = {
    "ranks, where the limit is 1048576": {"world_size": MILLION + 1},
    "ranks in a mesh": {"layouts": [mesh([1 << 40])]},
    "dimensions in a mesh": {"layouts": [mesh([1] * 100_000)]},
    "pieces of one tensor": {"layouts": [mesh([2], [[0, 0, 1 << 40]])]},
    "ranks in its sets": {"world_size": MILLION, "rank_sets": [[[n, MILLION]] for n in range(100)]},
    "65 dimensions in w": {"entries": [w(shape=[1] * 65)]},
    "bytes in w": {"entries": [w(shape=[0, 1 << 62, 1 << 62])]},
    "wrong size for w": {"entries": [w(shape=[1 << 20, 1 << 20])]},
    "101 levels of nesting": {"entries": [w(path=["a"] * 101)]},
    "an entry for w, and others below it": {"entries": [w(), w(path=["w", 0])]},
    "a tie of w": {"entries": [w(alias=["w"])]},
    "a tie of v": {"entries": [w(), w(path=["v"], alias=["w"], shape=[2, 2])]},
    "unknown dtype 'float6'": {"entries": [w(dtype="float6")]},
    "does not fit w": {"entries": [w(parts=1 << 40)]},
    "impossible deque": {"containers": [[["q"], "deque", 2, -1]]},
    "per-rank state of rank": {"world_size": MILLION, "entries": [{"path": ["w"], "kind": "own"}]},
    "rank 1 has no object": {"layouts": [mesh([1000], [[0, 0, 1]])], "entries": [w(shape=[1 << 40])]},
}


@pytest.mark.parametrize("cause", CATALOGS)
def test_a_catalog_past_a_limit(cause, tmp_path):
    sk.save(tmp_path, {"w": torch.ones(4)})
    with manifest_of(tmp_path) as body:
        body["catalog"] |= CATALOGS[cause]
    refused(tmp_path, cause)


def test_meshes_of_a_million_replicas_are_not_spelt_out(tmp_path):
    sk.save(tmp_path, state := {f"w{n}": torch.full((4,), n) for n in range(300)})
    with manifest_of(tmp_path) as body:
        body["catalog"]["layouts"] = [mesh([MILLION - n]) for n in range(300)]
        for number, entry in enumerate(body["catalog"]["entries"]):
            entry["layout"] = number
    torch.testing.assert_close(sk.read(tmp_path), state)


def test_pieces_that_no_header_has_are_not_listed_to_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr("shardkeep_backends.formats.native.reader._BATCH", 100)
    sk.save(tmp_path, {"w": torch.ones(4)})
    with manifest_of(tmp_path) as body:
        layout = mesh([1, 2], [[1, 0, 1000]], 2) | {"ranks": [[0, 1], [0, 1]]}
        body["catalog"] |= {"entries": [w(shape=[1 << 40])], "layouts": [layout]}
    refused(tmp_path, "pieces near w are absent")


def test_pieces_that_overlap_do_not_pass_for_the_whole(tmp_path):
    sk.save(tmp_path, {"w": torch.ones(2)})
    with manifest_of(tmp_path) as body:
        body["catalog"] |= {"entries": [w()], "layouts": [{"type": "boxes", "boxes": [HALF, HALF]}]}
    refused(tmp_path, "the pieces of w overlap")


ENDLESS = {"range": [0, 1 << 60, 1]}
VALUES = {
    "a tuple of a range": {"tuple": ENDLESS},
    "a deque of a range": {"deque": [ENDLESS, None]},
    "a dict of a range": {"counter": [ENDLESS]},
    "bytes from a number": {"bytearray": 1 << 40},
    "an array with no data": {"numpy_array": ["|S1", [1 << 33], ""]},
    "an array of pointers": {"numpy_array": ["|O", [1], "AAAAAAAAAAA="]},
    "a dtype from a range": {"numpy_dtype": ENDLESS},
    "a shape from a range": {"tensor": ["uint8", ENDLESS, ""]},
}


@pytest.mark.parametrize(
    "text",
    [*map(json.dumps, VALUES.values()), "[" * 101 + "]" * 101, "[" * MILLION],
    ids=[*VALUES, "deep", "deeper"],
)
def test_a_value_is_no_larger_than_its_text(text, tmp_path):
    sk.save(tmp_path, {"v": 1})
    rewrite_object(tmp_path, 0, chunk=lambda path, data: text.encode())
    refused(tmp_path, "The value of v is malformed", [sk.read])


def nested(levels, leaf, wrap=lambda inner: {"k": inner}):
    for _ in range(levels):
        leaf = wrap(leaf)
    return leaf


@pytest.mark.parametrize("format", ["native", "torch", "dcp"])
def test_the_deepest_state_that_saves_also_loads(format, tmp_path):
    uri = f"{format}+file://{tmp_path}/"
    state = nested(99, {"t": torch.ones(1), "v": nested(100, 1)})
    sk.save(uri + "ok", state)
    assert repr(sk.read(uri + "ok")) == repr(state)
    for deeper in (nested(101, torch.ones(1)), {"v": nested(101, 1)}, {"t": torch.ones([1] * 65)}):
        with pytest.raises(sk.CheckpointError, match=r"limit is (100|64)"):
            sk.save(uri + "deep", deeper)
    assert [path.name for path in tmp_path.iterdir()] == ["ok"]


def test_per_rank_state_is_held_to_the_limits_too(tmp_path):
    with pytest.raises(sk.CheckpointError, match="limit is 100"):
        sk.save(tmp_path, {"mine": sk.PerRank(nested(100, torch.ones(1)))})
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("state", [{"q": collections.deque([torch.ones(1)])}, {range(2): torch.ones(1)}])
def test_no_torch_file_is_written_that_needs_allow_pickle_unasked(state, tmp_path):
    with pytest.raises(sk.CheckpointError, match="weights_only"):
        sk.save(f"torch+file://{tmp_path}/state.pt", state)
    assert not any(tmp_path.iterdir())


def test_a_manifest_that_is_too_large_is_neither_written_nor_read(tmp_path, monkeypatch):
    sk.save(tmp_path, {"w": torch.ones(1)})
    with monkeypatch.context() as patch:
        patch.setattr("shardkeep_backends.formats.native.manifest.MAX_MANIFEST", 1000)
        with pytest.raises(sk.CheckpointError, match="a load refuses more than 1000"):
            sk.save(tmp_path, {f"w{n}": torch.ones(1) for n in range(100)}, overwrite=True)
        assert list(sk.read(tmp_path)) == ["w"]
    with open(tmp_path / "shardkeep.json", "r+b") as file:
        file.truncate((1 << 30) + 1)
    refused(tmp_path, "the limit is 1073741824")


def test_hugging_face_files_past_a_limit(tmp_path):
    write_folder(tmp_path, tensors())
    for levels in (101, 100_000):
        (tmp_path / "config.json").write_text('{"a":' * levels + "1" + "}" * levels)
        refused(tmp_path, "limit is 100 levels")
    with open(tmp_path / INDEX, "r+b") as file:
        file.truncate((256 << 20) + 1)
    refused(tmp_path, "the limit is 268435456")
    single = tmp_path / "model.safetensors"
    single.write_bytes((100_000_001).to_bytes(8, "little") + b"{}")
    refused(f"hf+file://{single}", "the limit is 100000000")
    slot = {"dtype": "U8", "shape": [1 << 62] * 100_000, "data_offsets": [0, 1]}
    single.write_bytes(safetensors_header({"w": slot}) + b"0")
    refused(single, "length <= 65")


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(a|a|aa)*[bc]$", "takes too long"),
        ("(((a{999}){999}){999})", "over the limit"),
        ("(?x)(a{9 9 9 9 9 9 9 9 9})", "verbose"),
        ("(" * 5000 + ")" * 5000, "not a valid pattern"),
    ],
    ids=["backtracking", "repeats", "hidden repeats", "nesting"],
)
def test_a_pattern_in_a_quantization_config_cannot_hang_the_reader(pattern, cause, tmp_path, monkeypatch):
    monkeypatch.setattr("shardkeep_backends.formats.quantized.patterns.MATCH_SECONDS", 0.05)
    name = "a" * 80 + "b!"
    stored = {f"{name}.weight": torch.ones(1, 1, dtype=torch.int8), f"{name}.weight_scale": torch.ones(1)}
    save_file(stored, tmp_path / "model.safetensors")
    groups = {
        "a": {"targets": [f"re:{pattern}"], "weights": {"strategy": "channel"}},
        "b": {"targets": ["Linear"], "weights": {}},
    }
    config = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": groups}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    refused(tmp_path, cause, [sk.inspect])


def under_a_key(opcodes):
    return b"\x80\x02}X\x01\0\0\0v" + opcodes + b"s."


PICKLES = {
    "numbers more objects": b"Nr\xff\xff\xff\x7f",
    "truncated": b"\x8e" + (1 << 40).to_bytes(8, "little"),
    "nested too deeply": b"})" + b"\x85" * 300_000 + b"Ns",
    "repeats objects": b"})" + b"q\x01h\x01\x86" * 60 + b"Ns",
    "has a cycle": b"]q\x01h\x01a",
    "uses bytearray": b"c__builtin__\nbytearray\n\x8a\x06\0\0\0\0\0\x01\x85R",
    "uses encode": b"c_codecs\nencode\n" * 40 + b"U\x01a" + b"X\x03\0\0\0hex\x86R" * 40,
    "uses FloatTensor": b"ctorch\nFloatTensor\nJ\0\0\0\x01\x85R",
}


def saved(value, **how):
    file = io.BytesIO()
    torch.save(value, file, **how)
    return file.getvalue()


@pytest.mark.parametrize("cause", PICKLES)
def test_pickle_bombs_wherever_a_pickle_is_read(cause, tmp_path):
    bomb = under_a_key(PICKLES[cause])
    archive = rezipped(saved({}), lambda name, data: bomb if name == "data.pkl" else data)
    (tmp_path / "new.pt").write_bytes(archive)
    refused(tmp_path / "new.pt", cause)
    old = saved({"v": 1}, _use_new_zipfile_serialization=False)
    (tmp_path / "old.pt").write_bytes(old[: old.rindex(b"\x80\x02}")] + bomb)
    refused(tmp_path / "old.pt", cause)

    folder = tmp_path / "dcp"
    dcp.save({"v": 1}, checkpoint_id=folder, no_dist=True)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    [place] = metadata.storage_data.values()
    place.offset, place.length = 0, len(archive)
    (folder / place.relative_path).write_bytes(archive)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    refused(folder, cause)
    (folder / ".metadata").write_bytes(bomb)
    refused(folder, cause)


def test_a_torch_file_cannot_stand_for_far_more_than_it_holds(tmp_path):
    path = tmp_path / "state.pt"
    torch.save({"mask": torch.ones(1).expand(512, 512)}, path)
    assert sk.read(path)["mask"].sum() == 512 * 512
    torch.save({"mask": torch.ones(1).expand(1 << 20, 1 << 20)}, path)
    refused(path, "stand for tensors of 4398046511104")

    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("state/data/1", bytes(1000))
        archive.infolist()[-1].file_size = 1 << 40
    refused(path, "stand for records of")
    path.write_bytes(rezipped(saved({}), lambda name, data: data, zipfile.ZIP_BZIP2))
    refused(path, "compressed in a way")


@pytest.mark.parametrize("checksum", ["sha256:00", None], ids=["another checksum", "another envelope"])
def test_a_newer_version_is_refused_with_its_number_and_left_alone(checksum, tmp_path):
    newer = json.dumps({"version": 12} | ({"checksum": checksum, "body": []} if checksum else {}))
    folder = tmp_path / "step-1"
    sk.save(folder, {"w": torch.ones(1)})
    (folder / "shardkeep.json").write_text(newer)
    calls = [
        sk.inspect,
        lambda uri: sk.save(uri, {}, overwrite=True),
        lambda _: sk.Checkpointer(tmp_path).restore({}),
    ]
    refused(folder, "format version 12.*Upgrade", calls)
    assert (folder / "shardkeep.json").read_text() == newer

    sk.save(uri := f"peer+file://{tmp_path}/peer", {"w": torch.ones(1)})
    next((tmp_path / "peer").glob("*.json")).write_text(newer)
    refused(uri, "format version 12.*Upgrade", calls[:2])


def test_a_damaged_version_number_is_damage(tmp_path):
    sk.save(tmp_path, {"w": torch.ones(1)})
    body = json.loads((tmp_path / "shardkeep.json").read_bytes())["body"]
    (tmp_path / "shardkeep.json").write_bytes(sealed(body).replace(b'"version": 1', b'"version": 3'))
    with pytest.raises(sk.CorruptCheckpointError, match="version 3"):
        sk.inspect(tmp_path)


def test_newer_versions_of_dcp_folders(tmp_path):
    sk.save(f"dcp+file://{tmp_path}", {"w": torch.ones(1)})
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    metadata.shardkeep = xxhash.xxh3_64_digest(b"other") + b"\x05anything"
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    refused(tmp_path, "format version 5.*Upgrade")
    metadata.version, metadata.storage_data = "2.1.0", None
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    refused(tmp_path, r"format version 2\.1\.0.*Upgrade")
    save_file({"w": torch.ones(1)}, path := tmp_path / "shard.safetensors", {"DCP_VERSION": "3.0"})
    refused(path, r"DCP_VERSION 3\.0.*Upgrade")


def test_fields_that_a_later_release_adds_to_version_1_are_passed_over(tmp_path):
    sk.save(tmp_path, state := {"l": [torch.ones(2)]})
    rewrite_object(
        tmp_path, 0, header=lambda slots: slots | {"__metadata__": slots["__metadata__"] | {"new": "1"}}
    )
    with manifest_of(tmp_path) as body:
        for fields in (body, body["catalog"], *body["catalog"]["entries"]):
            fields["new"] = {"a": [1]}
        for row in (*body["objects"], *body["catalog"]["containers"]):
            row.append("new")
    torch.testing.assert_close(sk.read(tmp_path), state)
