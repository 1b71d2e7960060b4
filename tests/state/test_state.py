"""What state means, in one process."""

import argparse
import collections
import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shardkeep as sk
from shardkeep.tensors import memory
from support.models import Net, assert_same

QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)} - QUANTIZED, key=str)


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_every_dense_dtype_with_any_strides(tmp_path):
    def random(dtype):
        return torch.randint(
            0, 2 if dtype == torch.bool else 256, (6, 4 * dtype.itemsize), dtype=torch.uint8
        ).view(dtype)

    state, target = ({str(dtype): random(dtype) for dtype in DTYPES} for _ in range(2))
    sk.save(tmp_path / "dense", state)
    assert_same(sk.read(tmp_path / "dense"), state)
    sk.save(tmp_path / "strided", {key: tensor.t() for key, tensor in state.items()})
    sk.load(tmp_path / "strided", {key: tensor.t() for key, tensor in target.items()})
    assert_same(target, state)
    assert sk.inspect(tmp_path / "dense").tensors["torch.complex128"] == sk.TensorInfo((6, 4), "complex128")


def test_a_dtype_that_this_torch_lacks_is_named(tmp_path, monkeypatch):
    sk.save(tmp_path, {"x": torch.ones(2, dtype=torch.float16)})
    monkeypatch.delitem(memory.DTYPES, "float16")
    assert sk.inspect(tmp_path).tensors["x"].dtype == "float16"
    with pytest.raises(sk.CheckpointError, match="has no dtype float16"):
        sk.read(tmp_path)


def test_scalars_empty_tensors_and_lazy_views(tmp_path):
    z = torch.randn(3, dtype=torch.cfloat)
    state = {
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(3, 0),
        "expanded": torch.arange(3).expand(4, 3),
        "plain": z,
        "conj": z.conj(),
        "neg": z.conj().imag,
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    }
    sk.save(tmp_path, state)
    assert_same(sk.read(tmp_path), state)
    with torch.inference_mode():
        target = {key: torch.zeros(tensor.shape, dtype=tensor.dtype) for key, tensor in state.items()}
    target["conj"] = target["conj"].conj()
    sk.load(tmp_path, target)
    assert_same(target, state)
    with pytest.raises(sk.StateMismatchError, match="expanded is an expanded view"):
        sk.load(tmp_path, state)


def test_a_tensor_larger_than_the_budget_stays_within_it(ranks, tmp_path):
    def body(rank):
        from benchmarks.harness import peak_memory

        saved, target = (
            torch.arange(24 << 20).view(4096, -1).t(),
            torch.zeros(4096, 6144, dtype=torch.int64).t(),
        )
        options = {"memory_budget": "32MiB"}
        peaks = [peak_memory(lambda: sk.save(tmp_path, {"w": saved}, options=options))]
        peaks.append(peak_memory(lambda: sk.load(tmp_path, {"w": target}, options=options)))
        assert torch.equal(saved, target)
        return peaks

    assert max(ranks.run(1, body)[0]) < 32 << 20


def test_many_strided_tensors_of_many_sizes_stay_within_the_budget(ranks, tmp_path):
    def body(rank):
        from benchmarks.harness import peak_memory

        state = {f"w{n}": torch.full((512, 300 + 40 * n), n).t() for n in range(48)}
        sk.save(tmp_path / "imports", {"w": state["w0"]})
        peak = peak_memory(lambda: sk.save(tmp_path / "all", state, options={"memory_budget": "32MiB"}))
        assert_same(sk.read(tmp_path / "all"), state)
        return peak

    assert ranks.run(1, body)[0] < 32 << 20


def tied_model(seed, tie=True):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"embed": nn.Embedding(500, 64), "head": nn.Linear(64, 500, bias=False)})
    if tie:
        model.head.weight = model.embed.weight
    return model


def test_tied_tensors_are_stored_once(tmp_path):
    model = tied_model(0)
    assert sk.save(tmp_path, model).bytes < 1.1 * model.embed.weight.nbytes
    saved = sk.read(tmp_path)
    assert saved["embed.weight"] is saved["head.weight"]
    assert_same(sk.read(tmp_path, ["head.weight"]), {"head.weight": model.head.weight})
    for target in (tied_model(1), tied_model(1, tie=False)):
        sk.load(tmp_path, target)
        assert_same(target.state_dict(), model.state_dict())


def test_different_weights_do_not_load_into_one_tensor(tmp_path):
    model = tied_model(0, tie=False)
    sk.save(tmp_path, model)
    with pytest.raises(sk.StateMismatchError, match=r"embed\.weight and head\.weight are tied"):
        sk.load(tmp_path, tied_model(1))
    model.head.weight.data.copy_(model.embed.weight)
    sk.save(tmp_path, model, overwrite=True)
    sk.load(tmp_path, target := tied_model(1))
    assert_same(target.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.empty(2, device="meta"), "meta device"),
        (lambda: nn.LazyLinear(2).weight, "not initialised"),
        (argparse.ArgumentParser, r"argparse\.ArgumentParser are not supported"),
        (lambda: type("Count", (int,), {})(), "Count are not supported"),
    ],
)
def test_what_cannot_be_saved_is_refused_by_key(tmp_path, make, reason):
    with pytest.raises(sk.CheckpointError, match=rf"outer\.1\.bad: .*{reason}"):
        sk.save(tmp_path / "x", {"fine": torch.ones(1), "outer": [0, {"bad": make()}]})
    assert not (tmp_path / "x").exists()


def test_pickle_must_be_allowed_at_both_ends(tmp_path):
    sk.save(tmp_path, {"args": argparse.Namespace(lr=3), "w": torch.ones(1)}, options={"allow_pickle": True})
    state = {"w": torch.zeros(1), "args": None}
    with pytest.raises(sk.CheckpointError, match=r"args: it was pickled"):
        sk.load(tmp_path, state)
    assert state["w"] == 0
    sk.load(tmp_path, state, options={"allow_pickle": True})
    assert state["args"].lr == 3


def test_nesting_and_keys_come_back_as_saved(tmp_path):
    t = [torch.full((1,), n) for n in range(9)]
    state = {
        "a.b": t[0],
        "a": {"b": t[1], 1: t[2], "1": t[3], None: t[4], (1, "x"): [t[5], (t[6], "text")]},
        "x.y": collections.deque([t[7]], 5),
        "ordered": collections.OrderedDict(z=t[8]),
        "milestones": {10: 1},
    }
    sk.save(tmp_path, state)
    saved = sk.read(tmp_path)
    assert saved == state and list(saved) == list(state) and list(saved["milestones"]) == [10]
    assert (saved["x.y"].maxlen, type(saved["ordered"])) == (5, collections.OrderedDict)
    assert {"a\\.b", "a.b", "a.1", "a.<1>", "x.y.0"} < sk.inspect(tmp_path).tensors.keys()
    target = copy.deepcopy(state)
    target["a.b"], target["a"]["b"], target["a"][1, "x"][1] = t[8] + 1, t[8] + 1, (t[8] + 1, "")
    sk.load(tmp_path, target)
    assert target == state


def test_a_key_does_not_borrow_its_lookalikes_value(tmp_path):
    sk.save(tmp_path, {"a.b": torch.ones(1)})
    with pytest.raises(sk.StateMismatchError, match=r"missing from the checkpoint: a\.b"):
        sk.load(tmp_path, {"a.b": torch.zeros(1), "a": {"b": torch.zeros(1)}})


def test_containers_without_tensors_are_replaced_whole(tmp_path):
    saved = {
        "history": [{"loss": 1.0}, {"loss": 0.5}],
        "cache": {"k": torch.ones(2)},
        "best": torch.ones(1),
        "cfg": {"a": 1},
    }
    sk.save(tmp_path, saved)
    history = []
    state = {"history": history, "cache": {}, "best": None, "cfg": {"old": 2}}
    sk.load(tmp_path, state)
    assert_same(state, saved)
    assert state["history"] is history


def test_containers_with_tensors_are_matched_key_by_key(tmp_path):
    sk.save(tmp_path, {"stats": {"count": 4, "extra": 1}})
    state = {"stats": {"count": 0, "mean": torch.zeros(1)}}
    with pytest.raises(sk.StateMismatchError, match=r"(?s)missing.*stats\.mean.*unexpected.*stats\.extra"):
        sk.load(tmp_path, state)
    report = sk.load(tmp_path, state, allow_missing=["*.mean"], allow_unexpected="stats.extra")
    assert (state["stats"]["count"], report.missing, report.unexpected) == (
        4,
        ("stats.mean",),
        ("stats.extra",),
    )


def test_an_object_gets_its_saved_state_whole(tmp_path):
    saved = {"shadow": [torch.randn(3), torch.randn(2, 2)], "updates": 7}
    sk.save(tmp_path, {"ema": Holder(saved)})
    for live in (None, {}, {"shadow": [torch.zeros(9)], "other": 1}):
        sk.load(tmp_path, {"ema": (holder := Holder(live))})
        assert_same(holder.state, saved)


def test_top_level_entries_that_were_not_asked_for_are_skipped(tmp_path):
    sk.save(tmp_path, {"model": Net(), "step": 1, "extra": {"w": torch.ones(1)}})
    report = sk.load(tmp_path, {"model": Net(seed=1)})
    assert report.skipped == ("step", "extra")
    assert report.seconds["total"] == pytest.approx(sum(report.seconds.values()) / 2)


def test_a_bare_module_must_take_everything(tmp_path):
    sk.save(tmp_path, {**Net().state_dict(), "stray": torch.ones(1)})
    with pytest.raises(sk.StateMismatchError, match="unexpected in the checkpoint: stray"):
        sk.load(tmp_path, Net())


def test_one_error_lists_every_mismatch_and_changes_nothing(tmp_path):
    def build(name, rows):
        return nn.ModuleDict(
            {"kept": nn.Linear(2, 2), name: nn.Linear(2, 2, bias=False), "sized": nn.Linear(2, rows)}
        )

    sk.save(tmp_path, {"model": build("old", 3), "step": 5, "ids": torch.ones(1, dtype=torch.int64)})
    state = {"model": build("new", 4), "step": 0, "ids": torch.zeros(1, dtype=torch.int8)}
    before = copy.deepcopy(state["model"].state_dict())
    with pytest.raises(sk.StateMismatchError) as raised:
        sk.load(tmp_path, state)
    for text in (
        "model.old.weight",
        "model.new.weight",
        "sized.weight has shape (4, 2)",
        "sized.bias",
        "ids has dtype int8",
    ):
        assert text in str(raised.value)
    assert_same(state["model"].state_dict(), before)
    assert state["step"] == 0


def test_casts_are_reported(tmp_path):
    model, target = Net(), Net(seed=1).to(torch.bfloat16)
    sk.save(tmp_path / "full", model)
    assert set(sk.load(tmp_path / "full", target).cast) == set(model.state_dict())
    assert "head.bias" in sk.save(tmp_path / "half", model, options={"dtype": torch.bfloat16}).cast
    expected = dict(model.to(torch.bfloat16).state_dict())
    assert_same(target.state_dict(), expected)
    assert_same(sk.read(tmp_path / "half"), expected)


def test_wrappers_leave_no_trace_in_the_names(ranks, tmp_path):
    def body(rank):
        def wrapped(seed):
            model = Net(seed)
            model.blocks[0] = checkpoint_wrapper(model.blocks[0])
            model.blocks[1] = torch.compile(model.blocks[1], backend="eager")
            return model, torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")

        sk.save(tmp_path, wrapped(0)[1])
        inner, outer = wrapped(1)
        sk.load(tmp_path, outer)
        assert_same(list(inner.parameters()), list(Net().parameters()))

    ranks.run(1, body)
    assert list(sk.read(tmp_path)) == list(Net().state_dict())


def test_a_real_attribute_called_module_keeps_its_name(tmp_path):
    sk.save(tmp_path, torch.optim.swa_utils.AveragedModel(nn.Linear(1, 1)))
    assert set(sk.read(tmp_path)) == {"n_averaged", "module.weight", "module.bias"}


def test_extra_state_and_hooks_of_a_module_are_honoured(tmp_path):
    class Scaled(nn.Linear):
        extra = torch.empty(0)

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    saved, target, called = Scaled(2, 2), Scaled(2, 2), []
    saved.extra = {"history": torch.arange(5), "recipe": "e4m3"}
    target.register_load_state_dict_post_hook(lambda *_: called.append(True))
    sk.save(tmp_path, saved)
    sk.load(tmp_path, target)
    assert_same((target.extra, target.weight, called), (saved.extra, saved.weight, [True]))


def test_autograd_notices_a_load(tmp_path):
    weight = torch.ones(3, requires_grad=True)
    sk.save(tmp_path, {"w": weight})
    loss = weight.square().sum()
    sk.load(tmp_path, {"w": weight})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_read_filters_by_glob(tmp_path):
    sk.save(tmp_path, {"model": Net(), "cfg": {"lr": 1, "name": "x"}})
    assert list(sk.read(tmp_path, ["model.head.*"])["model"]) == ["head.weight", "head.bias"]
    assert sk.read(tmp_path, "cfg.lr") == {"cfg": {"lr": 1}}
    with pytest.raises(sk.StateMismatchError, match=r"Did you mean 'model\.head\.bias'"):
        sk.read(tmp_path, ["model.head.bais"])


@pytest.mark.parametrize("name", ["a b#c?d%20e*[f]", "é/ü"])
def test_any_character_belongs_to_the_path(tmp_path, name):
    sk.save(f"file://{tmp_path}/{name}", {"n": 1})
    assert (tmp_path / name / "shardkeep.json").exists()
    assert sk.read(tmp_path / name) == {"n": 1}


def test_the_memory_store():
    sk.save("memory://run/step-1", {"w": torch.ones(3)})
    assert_same(sk.read("memory://run/step-1"), {"w": torch.ones(3)})
    with pytest.raises(sk.CheckpointNotFoundError):
        sk.read("memory://run/step-10")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda uri: sk.save(uri, {}, options={"thread": 1}), "Did you mean 'threads'"),
        (lambda uri: sk.save(uri, {}, options={"threads": 0}), "'threads' must be a whole number"),
        (lambda uri: sk.save(uri, {}, timeout=0), "timeout must be"),
        (lambda uri: sk.save({"step": 1}, uri), "It is the first argument"),
        (lambda uri: sk.save(uri, [torch.ones(1)]), "must be a dict or one nn.Module"),
        (lambda uri: sk.save(f"fil://{uri}", {}), "Did you mean 'file'"),
        (lambda uri: sk.save("s3:/bucket/run", {}), "lost a slash"),
        (lambda uri: sk.save(uri, (loop := {"w": torch.ones(1)}).setdefault("x", loop)), "contains itself"),
    ],
)
def test_bad_arguments_name_their_cause(tmp_path, call, message):
    with pytest.raises(sk.CheckpointError, match=message):
        call(str(tmp_path))


def test_inspect_needs_no_torch(tmp_path):
    sk.save(tmp_path, {"w": torch.ones(2, 3, dtype=torch.bfloat16)})
    program = "import sys, shardkeep as sk\n"
    program += "print(sk.inspect(sys.argv[1]).tensors['w'].dtype, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True) == "bfloat16 False\n"
