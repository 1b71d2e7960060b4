"""Every transformers architecture that can be built tiny, with transformers as the judge."""

import copy
import warnings

import pytest
import torch
from safetensors.torch import load_file

import shardkeep as sk
from architectures import tiny
from support.models import assert_same

OVERWRITTEN = {"ChineseCLIPModel", "ZayaForCausalLM"}
"""Their initialisers overwrite part of what `from_pretrained` has loaded, so the saved values count."""


def stored(folder):
    return dict(sorted(load_file(folder / "model.safetensors").items()))


def everything(model):
    """The state dict, and the buffers that it leaves out."""
    return dict(sorted({**dict(model.named_buffers()), **model.state_dict()}.items()))


@pytest.mark.parametrize("name", tiny.class_names())
def test_an_architecture_loads_and_exports_as_in_transformers(name, tmp_path):
    if (built := tiny.build(name)) is None:
        pytest.skip("no tiny config")
    kind, config = built
    try:
        torch.manual_seed(0)
        saved = kind(copy.deepcopy(config))
        # Constant weights, such as those of norms, would hide a mix-up.
        for tensor in saved.state_dict().values():
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5)
        saved.save_pretrained(tmp_path / "theirs")
        expected, info = kind.from_pretrained(tmp_path / "theirs", output_loading_info=True)
        assert not any(info.values())
    except Exception:
        pytest.skip("transformers does not load its own folder")

    theirs = everything(expected) | saved.state_dict()
    changed = [key for key, tensor in expected.state_dict().items() if not torch.equal(tensor, theirs[key])]

    model = kind(copy.deepcopy(config))
    with warnings.catch_warnings(action="error", category=UserWarning):
        report = sk.load(tmp_path / "theirs", model)
    loaded = expected.state_dict().keys() - set(report.missing)
    assert name in OVERWRITTEN or loaded.isdisjoint(changed)
    assert_same(*({key: each[key] for key in loaded} for each in (model.state_dict(), theirs)))

    sk.save(f"hf+file://{tmp_path}/ours", saved)
    assert_same(stored(tmp_path / "ours"), stored(tmp_path / "theirs"))

    with torch.device("meta"):
        model = kind(copy.deepcopy(config))
    sk.load(tmp_path / "theirs", model)
    ours = everything(model)
    random = {*report.missing, *(key for key, tensor in theirs.items() if tensor.is_meta)}
    assert_same(*({key: each[key] for key in theirs if key not in random} for each in (ours, theirs)))
