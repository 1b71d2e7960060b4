"""Keys that differ between a checkpoint and the state: wrappers, new sizes, and what goes unused."""

import copy
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardkeep as sk
from support.models import Net, adamw, assert_same, train


def layers(count):
    return nn.Sequential(*(nn.Linear(2, 2) for _ in range(count)))


@pytest.mark.parametrize("format", ["native", "hf"])
def test_weights_that_a_flat_state_dict_skips_are_named(tmp_path, format):
    sk.save(uri := f"{format}+file://{tmp_path}", layers(4))
    before = copy.deepcopy(state := layers(2).state_dict())
    with pytest.raises(sk.StateMismatchError, match=r"unexpected in the checkpoint: 3\.weight"):
        sk.load(uri, state, options={"strict_keys": True})
    assert_same(state, before)
    with pytest.warns(UserWarning, match=r"(?s)no place for these tensors.*2\.weight"):
        sk.load(uri, state)
    with warnings.catch_warnings(action="error"):
        sk.load(uri, state, allow_unexpected=["[23]"])
        assert (
            len(sk.load(uri, state, allow_unexpected="[23]", options={"strict_keys": True}).unexpected) == 4
        )


def test_leaving_out_a_whole_entry_is_quiet_unless_strict(tmp_path):
    sk.save(tmp_path, {"model": layers(1), "ema": layers(1), "best": torch.ones(1), "rng": sk.RNG()})
    with warnings.catch_warnings(action="error"):
        sk.load(tmp_path, {"model": layers(1)})
    with pytest.raises(sk.StateMismatchError, match=r"(?s)ema\.0\.weight.*best.*rng"):
        sk.load(tmp_path, {"model": layers(1)}, options={"strict_keys": True})


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"model": "model", "model.fc": "model.0"}, "rename has 'model.fc', which matches no saved key"),
        (lambda key: key.replace("fc", "0"), "the rename function changes no saved key"),
    ],
)
def test_a_rename_that_matches_nothing(tmp_path, rename, message):
    sk.save(tmp_path, state := {"model": layers(1)})
    with pytest.warns(UserWarning, match=message):
        sk.load(tmp_path, state, rename=rename)
    with pytest.raises(sk.StateMismatchError, match=message):
        sk.load(tmp_path, state, rename=rename, options={"strict_keys": True})
    sk.load(tmp_path, state, rename={"model": "net", "model.0": "model.0"}, options={"strict_keys": True})


@pytest.mark.parametrize("format", ["native", "torch", "dcp"])
def test_a_resized_head_is_skipped_with_its_optimizer_state(tmp_path, format):
    def job(seed, classes):
        model = Net(seed)
        model.head, model.scale = nn.Linear(6, classes), torch.ones(classes)
        train(model, optimizer := adamw(model), 1 + seed)
        return {"optim": optimizer, "model": model}

    sk.save(uri := f"{format}+file://{tmp_path}/saved", saved := job(0, 3))
    live, resized = job(1, 5), ["model.head", "model.scale"]
    head = copy.deepcopy((live["model"].head.state_dict(), live["optim"].state[live["model"].head.bias]))
    with pytest.raises(sk.StateMismatchError, match="name it in both allow_missing and allow_unexpected"):
        sk.load(uri, live, allow_missing=resized)
    report = sk.load(
        uri, live, allow_missing=resized, allow_unexpected=[*resized, "optim.param_groups.*head*"]
    )
    assert "model.head.weight" in report.missing and "optim.state.head.bias.exp_avg" in report.unexpected
    assert_same((live["model"].head.state_dict(), live["optim"].state[live["model"].head.bias]), head)
    assert_same(live["model"].embed.state_dict(), saved["model"].embed.state_dict())
    assert_same(
        live["optim"].state[live["model"].embed.bias], saved["optim"].state[saved["model"].embed.bias]
    )
    assert sk.load(uri, job(1, 3), allow_missing=resized, allow_unexpected=resized).missing == ()


def test_ddp_around_a_submodule_loads_what_torch_saved(ranks, tmp_path):
    def body(rank):
        def job(seed):
            model = nn.ModuleDict({"net": DistributedDataParallel(Net(seed))})
            model = DistributedDataParallel(model) if outer else model
            optimizer = torch.optim.AdamW(model.named_parameters())
            for parameter in model.parameters():
                parameter.grad = torch.randn_like(parameter)
            optimizer.step()
            return {"model": model, "optim": optimizer}

        for outer in (False, True):
            saved = {key: item.state_dict() for key, item in job(0).items()}
            torch.save(saved, tmp_path / f"{outer}.pt")
            dcp.save(saved, checkpoint_id=tmp_path / str(outer))
            for name in (f"{outer}.pt", str(outer)):
                sk.load(tmp_path / name, fresh := job(1))
                assert_same({key: item.state_dict() for key, item in fresh.items()}, saved)

    ranks.run(1, body)


class Delegating(nn.Module):
    """Has its module under two attributes and leaves both out of its state dict, as Fabric's wrapper does."""

    def __init__(self, module):
        super().__init__()
        self._forward_module = self._original_module = module
        self.forward = module.forward

    def state_dict(self):
        return self._original_module.state_dict()

    def load_state_dict(self, state):
        return self._original_module.load_state_dict(state)


@pytest.mark.parametrize("wrap", [Delegating, lambda model: model])
def test_optimizer_keys_are_those_of_the_state_dict(tmp_path, monkeypatch, wrap):
    train(model := Delegating(Net()), optimizer := adamw(model), 1)
    sk.save(tmp_path / "now", {"model": model, "optim": optimizer})
    # The first release named the state after `named_parameters()`.
    with monkeypatch.context() as patch:
        patch.setattr("shardkeep.state.modules.LiveModule._renamed", lambda self, named: [])
        sk.save(tmp_path / "then", {"model": model, "optim": optimizer})
    for name, key in (("now", "embed.weight"), ("then", "_forward_module.embed.weight")):
        assert next(iter(sk.read(tmp_path / name)["optim"]["state"])) == key
        sk.load(tmp_path / name, {"model": (fresh := wrap(Net(1))), "optim": (resumed := adamw(fresh))})
        assert_same(resumed.state_dict(), optimizer.state_dict())
