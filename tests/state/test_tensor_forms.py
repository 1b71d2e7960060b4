"""Tensors that a load creates behave as those from `torch.load` do."""

import copy

import pytest
import torch
from torch import nn

import shardkeep as sk
from support.models import assert_same


class Holder:
    def __init__(self, **items):
        self.items = items

    def state_dict(self):
        return self.items

    def load_state_dict(self, items):
        self.items = items


def varied():
    flat = torch.arange(12.0)
    return Holder(
        parameter=nn.Parameter(torch.ones(2)),
        frozen=nn.Parameter(torch.ones(2), requires_grad=False),
        trainable=torch.ones(2, requires_grad=True),
        columns=torch.randn(3, 4).T,
        channels_last=torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last),
        flat=flat[2:],
        views=[flat[4:8].view(2, 2).T, flat[5::3]],
        expanded=torch.ones(1).expand(3),
    )


@pytest.mark.parametrize("background", [False, True])
def test_an_objects_tensors_keep_their_kind_strides_and_shared_memory(tmp_path, background):
    state = {"x": (saved := varied())}
    sk.async_save(tmp_path, state).result() if background else sk.save(tmp_path, state)
    sk.load(tmp_path, {"x": (loaded := Holder())})
    for key in ("parameter", "frozen", "trainable", "columns", "channels_last"):
        forms = (
            (type(t), t.requires_grad, t.is_leaf, t.stride()) for t in (saved.items[key], loaded.items[key])
        )
        assert next(forms) == next(forms), key
    for each in (saved, loaded):
        each.items["flat"].mul_(3)
    assert_same(loaded.items, saved.items)


def test_optimizer_state_that_parameters_share_stays_shared(tmp_path):
    def fresh():
        model = nn.Linear(3, 2)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}

    saved, loaded, plain = fresh(), fresh(), fresh()
    count = torch.zeros(1)
    for parameter in saved["model"].parameters():
        rows = torch.randn(2, 3)
        saved["optimizer"].state[parameter] = {"count": count, "rows": rows, "first": rows[0]}
    sk.save(tmp_path, saved)
    sk.load(tmp_path, loaded)
    plain["optimizer"].load_state_dict(copy.deepcopy(saved["optimizer"].state_dict()))
    for each in (loaded, plain):
        for state in each["optimizer"].state.values():
            state["count"].add_(1), state["first"].add_(1)
    assert_same(loaded["optimizer"].state_dict(), plain["optimizer"].state_dict())


def test_state_keyed_by_data_parallel_rank_follows_its_key_on_the_same_world_size(ranks, tmp_path):
    def body(rank):
        sk.save(tmp_path, {"loader": Holder(**{f"dp_rank_{rank}": 10 + rank})})
        loaders = [Holder(**{f"dp_rank_{key}": 0}) for key in (rank, 1 - rank, 0)]
        for loader in loaders:
            sk.load(tmp_path, {"loader": loader})
        return [loader.items for loader in loaders]

    first, second = {"dp_rank_0": 10}, {"dp_rank_1": 11}
    assert ranks.run(2, body) == [[first, second, first], [second, first, first]]
