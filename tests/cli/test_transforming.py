"""The options of `shardkeep convert` that rearrange and average tensors."""

import json

import pytest
import torch

import shardkeep as sk

FUSE = [{"op": "concat", "sources": ["*.a", "*.b"], "target": "*.ab", "sizes": [1, 2]}]


def save(uri, shift=0):
    sk.save(uri, {"x.a": torch.tensor([1.0]) + shift, "x.b": torch.tensor([2.0, 3.0]) + shift})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_transforms_applies_to_an_average_and_inverts(run, tmp_path, encoding):
    save(tmp_path / "0"), save(tmp_path / "2", 2)
    (file := tmp_path / "fuse.json").write_text(json.dumps(FUSE), encoding)
    assert (
        run(
            "convert", tmp_path / "2", tmp_path / "ab", "--average", tmp_path / "0", "--transforms", file
        ).code
        == 0
    )
    assert sk.read(tmp_path / "ab")["x.ab"].tolist() == [2, 3, 4]
    assert run("convert", tmp_path / "ab", tmp_path / "back", "--transforms", file, "--invert").code == 0
    assert sk.read(tmp_path / "back")["x.b"].tolist() == [3, 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("[{},]", "line 1 column"),
        ('{"op": "rename"}', "must be a list"),
        ('[{"op": "transpose", "keys": "a", "keys": "b"}]', "has 'keys' twice"),
        ('[{"op": "split", "source": "x.b", "targets": ["a", "b"]}]', "sizes"),
    ],
)
def test_a_bad_file_of_transforms_is_a_usage_error(run, tmp_path, text, message):
    save(tmp_path / "0")
    if text:
        (tmp_path / "t.json").write_text(text)
    outcome = run("convert", tmp_path / "0", tmp_path / "1", "--transforms", tmp_path / "t.json")
    assert outcome.code == 2 and message in outcome.err
