"""A healthy file that torch's safe loader refuses is never called damaged or missing."""

import argparse
import sys
import types

import pytest
import torch

import shardkeep as sk

TRUSTING = {"allow_pickle": True}


def require_refusal_then_load(file):
    live = {"weight": torch.zeros(3)}
    with pytest.raises(sk.CheckpointError, match="allow_pickle") as caught:
        sk.load(file, live)
    assert type(caught.value) is sk.CheckpointError
    assert not live["weight"].any()
    sk.load(file, live, options=TRUSTING)
    assert live["weight"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [1, 4, 5])
def test_pickle_protocols(tmp_path, protocol, zipped):
    state = {"weight": torch.ones(3)}
    torch.save(state, tmp_path / "a.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    require_refusal_then_load(tmp_path / "a.pt")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_configuration_whose_nodes_refer_to_their_parent(tmp_path, zipped):
    config = argparse.Namespace()
    config.child = argparse.Namespace(parent=config)
    state = {"weight": torch.ones(3), "config": config}
    torch.save(state, tmp_path / "a.ckpt", _use_new_zipfile_serialization=zipped)
    require_refusal_then_load(tmp_path / "a.ckpt")
    read = sk.read(tmp_path / "a.ckpt", options=TRUSTING)["config"]
    assert read.child.parent is read


@pytest.mark.parametrize("gone", ["module", "class"])
def test_a_class_that_cannot_be_imported(tmp_path, monkeypatch, gone):
    monkeypatch.setitem(sys.modules, "trainer", module := types.ModuleType("trainer"))
    module.Settings = type("Settings", (), {"__module__": "trainer"})
    torch.save({"settings": module.Settings()}, tmp_path / "a.pt")
    monkeypatch.delitem(sys.modules, "trainer") if gone == "module" else delattr(module, "Settings")
    with pytest.raises(sk.CheckpointError, match=r"cannot import.*trainer") as caught:
        sk.read(tmp_path / "a.pt", options=TRUSTING)
    assert type(caught.value) is sk.CheckpointError
