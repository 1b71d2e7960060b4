"""Optimizers whose names, groups or state are out of the ordinary."""

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

import shardkeep as sk
from support.models import Net, adamw, assert_same, parallelize, train


def stepped(optimizer):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return optimizer


def test_a_submodule_with_the_name_of_the_models_key(tmp_path):
    model = nn.ModuleDict({"head": nn.Linear(2, 2), "model": nn.ModuleDict({"head": nn.Linear(2, 2)})})
    sk.save(tmp_path, {"model": model, "optim": (saved := stepped(adamw(model)))})
    sk.load(tmp_path, {"model": model, "optim": (fresh := adamw(model))})
    assert_same(fresh.state_dict(), saved.state_dict())


def test_two_parameters_never_take_one_saved_state(tmp_path):
    old, new = nn.Linear(2, 2), nn.Linear(2, 2)
    saved, both = stepped(adamw(old)), adamw(nn.ModuleList([new, old]))
    state = {"old": old, "new": new, "optim": both}
    sk.save(tmp_path / "both", state | {"optim": saved})
    with pytest.raises(sk.StateMismatchError, match=r"could be that of new\.weight or of old"):
        sk.load(tmp_path / "both", state)
    sk.save(tmp_path / "one", {"old": old, "optim": saved})
    sk.load(tmp_path / "one", state, allow_missing=["new"])
    assert_same(dict(both.state), dict(saved.state))


def test_an_optimizer_without_its_model_needs_names_of_its_own(tmp_path):
    model = Net()
    sk.save(tmp_path, {"model": model, "optim": (saved := stepped(adamw(model)))})
    with pytest.raises(sk.StateMismatchError, match="optim was saved by parameter name: put its model in"):
        sk.load(tmp_path, {"optim": adamw(model)})
    sk.load(tmp_path, {"optim": (named := optim.AdamW(list(model.named_parameters())[::-1]))})
    assert all(torch.equal(named.state[p]["exp_avg"], saved.state[p]["exp_avg"]) for p in model.parameters())


def grouped(model, lr=0.1):
    groups = [{"params": [model.weight]}, {"params": [], "lr": 2 * lr}, {"params": [model.bias]}]
    return optim.AdamW(groups, lr=lr)


def test_equal_and_empty_groups_are_kept(tmp_path):
    model = nn.Linear(2, 2)
    sk.save(tmp_path / "native", {"model": model, "optim": (saved := stepped(grouped(model)))})
    sk.convert(tmp_path / "native", f"torch+file://{tmp_path}/file")
    sk.convert(tmp_path / "native", f"dcp+file://{tmp_path}/dcp")
    (stock := grouped(model, lr=9)).load_state_dict(torch.load(tmp_path / "file")["optim"])
    assert_same(stock.state_dict(), saved.state_dict())
    for name in ("native", "file", "dcp"):
        sk.load(tmp_path / name, {"model": model, "optim": (fresh := grouped(model, lr=9))})
        assert_same(fresh.state_dict(), saved.state_dict())


@pytest.mark.parametrize("format", ["native", "torch"])
@pytest.mark.parametrize("order", ["ba", "cab"])
def test_a_scheduler_follows_the_groups(tmp_path, format, order):
    def job(rates):
        model = nn.ModuleDict({name: nn.Linear(1, 1) for name in rates})
        optimizer = optim.SGD([{"params": model[name].parameters(), "lr": lr} for name, lr in rates.items()])
        halving = [schedulers.LambdaLR(optimizer, lambda step: 0.5**step) for _ in range(2)]
        return {"sched": schedulers.SequentialLR(optimizer, halving, [9]), "model": model, "optim": optimizer}

    uri = f"{format}+file://{tmp_path}/step"
    sk.save(uri, job({"a": 2.0, "b": 4.0}))
    sk.load(uri, state := job(dict.fromkeys(order, 8.0)), allow_missing=["model.c"])
    state["optim"].step()
    state["sched"].step()
    assert state["sched"].get_last_lr() == [{"a": 1.0, "b": 2.0, "c": 4.0}[name] for name in order]


def test_the_dtype_option_leaves_step_counts_exact(tmp_path):
    model = nn.Linear(2, 2)
    state = {"model": model, "optim": stepped(optim.Adam(model.parameters(), lr=torch.tensor(0.001)))}
    state["optim"].state[model.bias]["step"].fill_(1001)
    state["lr"] = state["optim"].param_groups[0]["lr"]
    half = {"dtype": torch.bfloat16}
    sk.save(tmp_path / "full", state)
    sk.save(tmp_path / "saved", state, options=half)
    sk.convert(tmp_path / "full", tmp_path / "converted", **half)
    for name, options in (("saved", None), ("converted", None), ("full", half)):
        found = sk.read(tmp_path / name, options=options)["optim"]
        assert found["state"]["bias"]["exp_avg"].dtype == torch.bfloat16
        assert_same(found["state"]["bias"]["step"], torch.tensor(1001.0))
        assert_same(found["param_groups"]["bias"]["lr"], torch.tensor(0.001))


def test_an_optimizer_that_keys_its_state_by_name_is_any_other_object(tmp_path):
    class Keyed(optim.SGD):
        def state_dict(self):
            return {"state": {"a": self.seen}, "param_groups": [{"params": ["a"]}]}

        def load_state_dict(self, state):
            self.seen = state["state"]["a"]

    saved, fresh = Keyed(Net().parameters()), Keyed(Net().parameters())
    saved.seen, fresh.seen = 5, 0
    sk.save(tmp_path, {"optim": saved})
    sk.load(tmp_path, {"optim": fresh})
    assert fresh.seen == 5


def test_an_expert_that_never_had_a_gradient_gets_no_other_ranks_state(ranks, tmp_path):
    def body(rank):
        torch.manual_seed(rank)
        expert = nn.Linear(2, 2)
        saved = adamw(expert) if rank else stepped(adamw(expert))
        sk.save(tmp_path, {"expert": expert, "optim": saved})
        sk.load(tmp_path, {"expert": expert, "optim": (fresh := adamw(expert))})
        assert_same(fresh.state_dict(), saved.state_dict())

    ranks.run(2, body)


def test_state_that_is_kept_for_local_shards_stays_plain(ranks, tmp_path):
    def body(rank):
        model = parallelize(Net(), "fsdp2")
        saved, fresh = adamw(model), adamw(model)
        for parameter in model.parameters():
            saved.state[parameter] = {"step": torch.ones(()), "exp_avg": parameter.to_local().detach() * 2}
        sk.save(tmp_path, {"model": model, "optim": saved})
        sk.load(tmp_path, {"model": model, "optim": fresh})
        assert {type(state["exp_avg"]) for state in fresh.state.values()} == {torch.Tensor}
        assert_same(fresh.state_dict(), saved.state_dict())

    ranks.run(2, body)


def test_sharded_tensors_anywhere_in_an_optimizer_keep_their_sharding(ranks, tmp_path):
    def body(rank):
        class Lookahead(optim.SGD):
            def state_dict(self):
                return super().state_dict() | {"slow": self.slow}

            def load_state_dict(self, state):
                self.slow = state["slow"]
                super().load_state_dict(state)

        def job(seed):
            model = parallelize(Net(seed), "fsdp2")
            optimizer = Lookahead(model.parameters())
            optimizer.slow = [model.head.weight.detach() * 2]
            optimizer.state[model.head.weight] = {"factors": [model.head.bias.detach() * 2]}
            return {"model": model, "optim": optimizer}

        def local(state):
            optimizer = state["optim"]
            [factor] = optimizer.state[state["model"].head.weight]["factors"]
            return optimizer.slow[0].to_local(), factor.to_local()

        sk.save(tmp_path, saved := job(0))
        sk.load(tmp_path, fresh := job(1))
        assert_same(local(fresh), local(saved))
        with pytest.warns(UserWarning, match="optim was saved sharded, and loads whole on every rank"):
            sk.load(tmp_path, {"optim": {}})

    ranks.run(2, body)


def test_zero_redundancy_needs_no_consolidation_and_reshards(ranks, tmp_path):
    def body(rank):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        def job(seed, lr):
            model = Net(seed)
            return {"model": model, "optim": ZeroRedundancyOptimizer(model.parameters(), optim.AdamW, lr=lr)}

        saved, fresh = job(0, 0.5), job(1, 9)
        saved["optim"].param_groups[0]["lr"] = 0.01
        train(*saved.values(), 2)
        alone, _ = dist.new_subgroups(1)
        with pytest.raises(sk.CheckpointError, match="part of its state is on ranks that take no part"):
            sk.save(tmp_path / "part", saved, group=alone)
        sk.save(tmp_path / "all", saved)
        sk.load(tmp_path / "all", fresh)
        assert len(fresh["optim"].optim.state) == len(saved["optim"].optim.state) < 16
        losses = train(*saved.values(), 2, start=2)
        assert losses == train(*fresh.values(), 2, start=2)
        return losses

    losses = ranks.run(2, body)[0]
    sk.load(tmp_path / "all", {"model": (model := Net(1)), "optim": (plain := adamw(model))})
    assert train(model, plain, 2, start=2) == pytest.approx(losses)


def test_an_fsdp1_optimizer_with_other_parameters_is_refused_before_any_collective(ranks, tmp_path):
    def body(rank):
        state = {"model": parallelize(Net(), "fsdp1"), "head": nn.Linear(3, 3)}
        together = nn.ModuleDict(state)
        with pytest.raises(sk.CheckpointError, match=r"unlike head\.weight\. Put the modules in one"):
            sk.save(tmp_path, state | {"optim": adamw(together)})
        sk.save(tmp_path, {"model": together, "optim": adamw(together)})

    ranks.run(2, body)


@pytest.mark.parametrize(("saved", "live"), [("SGD", "AdamW"), ("AdamW", "SGD"), ("RMSprop", "Adam")])
def test_another_kind_of_optimizer_is_refused_before_anything_changes(tmp_path, saved, live):
    model, fresh = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
    optimizer = getattr(torch.optim, saved)(model.parameters(), lr=0.1)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    sk.save(tmp_path, {"model": model, "optim": optimizer})
    weight = fresh.weight.detach().clone()
    with pytest.raises(sk.StateMismatchError, match="optim was saved from another kind of optimizer"):
        sk.load(tmp_path, {"model": fresh, "optim": getattr(torch.optim, live)(fresh.parameters())})
    assert torch.equal(fresh.weight, weight)


@pytest.mark.parametrize("second_rate", [0.25, 0.5])
def test_stages_with_tensor_learning_rates_merge_if_those_are_equal(ranks, tmp_path, second_rate):
    def stage(rank):
        model = torch.nn.ModuleDict({f"layer{rank}": torch.nn.Linear(2, 2)})
        rate = torch.tensor(second_rate if rank else 0.25)
        sk.save(tmp_path, {"model": model, "optim": torch.optim.SGD(model.parameters(), lr=rate)})

    ranks.run(2, stage)
    model = torch.nn.ModuleDict({f"layer{rank}": torch.nn.Linear(2, 2) for rank in range(2)})
    state = {"model": model, "optim": torch.optim.SGD(model.parameters(), lr=torch.tensor(1.0))}
    if second_rate == 0.25:
        sk.load(tmp_path, state)
        assert state["optim"].param_groups[0]["lr"] == 0.25
    else:
        with pytest.raises(sk.StateMismatchError, match=r"layer1\.weight\.lr.* different values"):
            sk.load(tmp_path, state)
