"""Modules and other objects that do more in `state_dict` and `load_state_dict` than torch's own."""

import collections
import types

import pytest
import torch
from torch import nn

import shardkeep as sk
from support.models import Net, adamw, assert_same, train


def test_a_state_dict_method_that_was_replaced_on_the_instance(tmp_path):
    target = Net(seed=1)
    stock = target.state_dict
    target.state_dict = lambda: {name: tensor.clone() for name, tensor in stock().items()}
    sk.save(tmp_path, Net())
    sk.load(tmp_path, target)
    assert_same(stock(), Net().state_dict())


def test_a_module_that_leaves_out_its_frozen_parameters(tmp_path):
    class Tuned(nn.Linear):
        def state_dict(self):
            return {"bias": self.bias.detach().clone()}

    saved, target = Tuned(2, 2), Tuned(2, 2)
    frozen = target.weight.clone()
    sk.save(tmp_path, saved)
    sk.load(tmp_path, target)
    assert_same((target.bias, target.weight), (saved.bias, frozen))


def test_state_that_a_module_does_not_take_back_is_an_error(tmp_path):
    class Forgetful(nn.Linear):
        def get_extra_state(self):
            return 1

    sk.save(tmp_path, Forgetful(1, 1))
    with pytest.raises(sk.CheckpointError, match=r"(?s)Forgetful does not take.*_extra_state"):
        sk.load(tmp_path, Forgetful(1, 1))


def test_a_hook_that_converts_the_state_dict_leaves_the_model_alone(tmp_path):
    def to_half(module, state, prefix, metadata):
        for tensor in state.values():
            tensor.data = tensor.data.half()

    model = nn.Linear(2, 2)
    model.register_state_dict_post_hook(to_half)
    sk.save(tmp_path, model)
    assert (model.weight.dtype, sk.read(tmp_path)["weight"].dtype) == (torch.float32, torch.float16)


def test_an_object_may_clear_its_containers_before_it_reads_the_state(tmp_path):
    class App:
        def __init__(self, losses):
            self.losses, self.parts = losses, {"net": Net(len(losses)), "best": min(losses, default=None)}

        def state_dict(self):
            return {"losses": self.losses, "parts": self.parts}

        def load_state_dict(self, state):
            self.losses.clear()
            self.losses.extend(state["losses"])
            self.parts.clear()
            self.parts.update(state["parts"])

    sk.save(tmp_path, {"app": App([2.0, 1.0])})
    sk.load(tmp_path, {"app": (app := App([]))})
    assert (app.losses, app.parts["best"]) == ([2.0, 1.0], 1.0)
    assert_same(app.parts["net"].state_dict(), Net(2).state_dict())


def test_containers_that_are_built_anew_take_the_live_ones_types(tmp_path):
    Moments = collections.namedtuple("Moments", "mean count")

    class Meter:
        def __init__(self):
            self.moments, self.seen = Moments(torch.zeros(1), 0), collections.defaultdict(list)

        def state_dict(self):
            return dict(vars(self))

        def load_state_dict(self, state):
            vars(self).update(state)

    saved, target = Meter(), Meter()
    saved.moments = Moments(torch.ones(1), 3)
    saved.seen["loss"].append(torch.ones(1))
    sk.save(tmp_path, {"meter": saved})
    sk.load(tmp_path, {"meter": target})
    assert_same(vars(target), vars(saved))
    assert target.seen["new"] == []


def test_a_read_only_state_cannot_take_a_new_tuple(tmp_path):
    sk.save(tmp_path, {"pair": (torch.ones(1), 5)})
    with pytest.raises(sk.StateMismatchError, match="read-only"):
        sk.load(tmp_path, types.MappingProxyType({"pair": (torch.zeros(1), 0)}))


def test_training_goes_on_after_a_load_in_inference_mode(tmp_path):
    saved, target = ({"model": (model := Net(seed)), "optim": adamw(model)} for seed in (0, 1))
    train(*saved.values(), 1)
    with torch.inference_mode():
        sk.save(tmp_path, saved)
        sk.load(tmp_path, target)
        sk.load(tmp_path, {"model": (served := Net(2))})
    assert_same(served.state_dict(), saved["model"].state_dict())
    assert train(*target.values(), 2) == train(*saved.values(), 2)


@pytest.mark.parametrize("start", [0, 4])
def test_a_tensor_whose_memory_was_freed_is_refused(tmp_path, start):
    sk.save(tmp_path / "whole", {"w": torch.ones(4)})
    freed = torch.ones(8)[start : start + 4]
    freed.untyped_storage().resize_(0)
    for call, name in ((sk.save, "new"), (sk.load, "whole")):
        with pytest.raises(sk.CheckpointError, match="w: its memory was freed"):
            call(tmp_path / name, {"w": freed})


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_a_masked_tensor_is_refused(tmp_path):
    masked = torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))
    with pytest.raises(sk.CheckpointError, match="w: a copy would lose its mask"):
        sk.save(tmp_path, {"w": masked})


def test_an_error_says_whose_load_state_dict_raised_it(tmp_path):
    picky = types.SimpleNamespace(state_dict=dict, load_state_dict=lambda state: state["epoch"])
    sk.save(tmp_path, {"data": picky})
    with pytest.raises(sk.CheckpointError, match=r"KeyError: 'epoch' \(in the load_state_dict\(\) of data\)"):
        sk.load(tmp_path, {"data": picky})


def test_renames_are_reported(tmp_path):
    sk.save(tmp_path, {"model": nn.ModuleDict({"fc": nn.Linear(1, 1, bias=False)}), "step": 1})
    state = {"model": nn.ModuleDict({"head": nn.Linear(1, 1, bias=False)}), "step": 0}
    report = sk.load(tmp_path, state, rename={"model.fc": "model.head"})
    assert report.renamed == {"model.fc.weight": "model.head.weight"}
    assert sk.load(tmp_path, {"step": 0}).renamed == {}
    with pytest.raises(sk.CheckpointError, match="allow_missing takes keys or globs"):
        sk.load(tmp_path, state, allow_missing=True)
