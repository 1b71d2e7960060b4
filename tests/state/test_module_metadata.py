"""A module's load code sees what it sees after `torch.load`: the saved version, and its earlier tensors."""

import pytest
import torch
from torch import nn

import shardkeep as sk
from support.models import assert_same


class Old(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 3))


class New(Old):
    """Version 2 keeps its weight transposed."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}weight"] = state[f"{prefix}weight"].T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Noting(Old):
    """It keeps a number in the metadata."""

    def __init__(self):
        super().__init__()
        self.unit = torch.rand(()).item()
        self.register_state_dict_post_hook(
            lambda module, state, prefix, notes: notes.update(unit=module.unit)
        )

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.unit = metadata["unit"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Blending(Old):
    def _load_from_state_dict(self, state, prefix, *rest):
        state[f"{prefix}weight"] = (state[f"{prefix}weight"] + self.weight.detach()) / 2
        super()._load_from_state_dict(state, prefix, *rest)


class Keeping(Old):
    def __init__(self):
        super().__init__()
        self.register_load_state_dict_pre_hook(
            lambda module, state, prefix, *_: state.update({f"{prefix}weight": module.weight})
        )


def network(kind, seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.BatchNorm1d(3), nn.Sequential(kind()))


def contents(model):
    return dict(model.state_dict()), getattr(model[1][0], "unit", None)


def exported(path, state):
    sk.save(path.with_name("native"), state)
    sk.convert(path.with_name("native"), f"torch+file://{path}")


SAVES = {
    "native": sk.save,
    "background": lambda path, state: sk.async_save(path, state).result(),
    "dcp": lambda path, state: sk.save(f"dcp+file://{path}", state),
    "torch.save": lambda path, state: torch.save({"model": state["model"].state_dict()}, path),
    "exported": exported,
}


@pytest.mark.parametrize("how", SAVES)
@pytest.mark.parametrize(
    ("saved", "live"), [(Old, New), (New, New), (Noting, Noting), (Old, Blending), (Old, Keeping)]
)
def test_the_result_is_that_of_load_state_dict(tmp_path, how, saved, live):
    SAVES[how](tmp_path / "saved", {"model": (source := network(saved, 0))})
    expected, ours = network(live, 1), network(live, 1)
    expected.load_state_dict(source.state_dict())
    sk.load(tmp_path / "saved", {"model": ours})
    assert_same(contents(ours), contents(expected))


@pytest.mark.parametrize("kind", [New, Noting])
def test_torch_finds_the_metadata_in_an_export(tmp_path, kind):
    sk.save(f"torch+file://{tmp_path}/model.pt", source := network(kind, 0))
    (live := network(kind, 1)).load_state_dict(torch.load(tmp_path / "model.pt"))
    assert_same(contents(live), contents(source))


@pytest.mark.parametrize(("kind", "transposed"), [(Old, True), (New, False)])
def test_the_version_follows_a_rename_out_of_a_wrapper(tmp_path, kind, transposed):
    sk.save(tmp_path, {"model": torch.compile(source := network(kind, 0))})
    live = {"block": New()}
    sk.load(tmp_path, live, rename={"model.1.0": "block"})
    weight = source[1][0].weight
    assert torch.equal(live["block"].weight, weight.T if transposed else weight)


def test_a_checkpoint_without_versions_loads_as_the_present_version(tmp_path):
    sk.save(tmp_path, {"model": dict((source := network(New, 0)).state_dict())})
    sk.load(tmp_path, {"model": (live := network(New, 1))})
    assert_same(contents(live), contents(source))
