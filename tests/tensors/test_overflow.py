"""A conversion that turns a finite value into an infinity says so."""

import warnings

import pytest
import torch

import shardkeep as sk

HALF = {"dtype": "float16"}
CONVERSIONS = {
    "save": lambda uri, new, state: sk.save(new, state, options=HALF),
    "async_save": lambda uri, new, state: sk.async_save(new, state, options=HALF).result(),
    "read": lambda uri, new, state: sk.read(uri, options=HALF),
    "convert": lambda uri, new, state: sk.convert(uri, new, **HALF),
    "load": lambda uri, new, state: sk.load(uri, {key: tensor.half() for key, tensor in state.items()}),
}


@pytest.mark.parametrize("format", ["native", "torch"])
@pytest.mark.parametrize("call", CONVERSIONS)
def test_only_a_new_infinity_is_reported(tmp_path, format, call):
    state = {
        "large": torch.tensor([[1.0, torch.nan], [-70000.0, 0.0]]).t(),
        "scalar": torch.tensor(70000.0, dtype=torch.bfloat16),
        "mask": torch.tensor([-torch.inf, torch.nan, 65519.0]),
        "empty": torch.empty(0),
    }
    sk.save(uri := f"{format}+file://{tmp_path}/saved", state)
    with warnings.catch_warnings(record=True, action="always") as caught:
        CONVERSIONS[call](uri, tmp_path / "new", state)
    said = {str(warning.message).partition(", whose")[0] for warning in caught}
    assert said == {f"{key} has finite values that become infinite in float16" for key in ("large", "scalar")}
