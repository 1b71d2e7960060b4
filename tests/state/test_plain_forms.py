"""Dataclasses, enums, generators and the like load without pickle, and without importing a saved name."""

import argparse
import collections
import dataclasses
import enum
import fractions
import io
import sys
import threading
import types
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest
import torch
from torch import nn

import shardkeep as sk
from shardkeep.backend import Codec, register_plugin
from support.models import Net, adamw, assert_same, parallelize, train

PICKLE = {"allow_pickle": True}


class Split(enum.Enum):
    TRAIN = print
    TEST = Ellipsis


class Mode(enum.IntFlag):
    READ = 1
    WRITE = 2


class Score(NamedTuple):
    split: Split
    value: float = 0.0


@dataclass(frozen=True, slots=True)
class Result:
    score: Score


@dataclass
class Progress:
    step: int = 0
    history: list[Result] = field(default_factory=list)
    best: "Result | None" = None
    seen: dict[Split, int] = field(default_factory=dict)
    mode: Mode = Mode.READ
    kept: set[Result] = field(default_factory=set)

    def __post_init__(self):
        self.tokens = self.step * 10


def progress():
    result = Result(Score(Split.TEST, 0.5))
    saved = Progress(3, [result] * 2, result, {Split.TRAIN: 7}, Mode.READ | Mode.WRITE, {result})
    saved.tokens = 31
    return saved


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("format", ["native", "torch", "dcp"])
def test_classes_come_from_the_live_value_and_its_annotations(tmp_path, format):
    args = argparse.Namespace(lr=0.1, nested=types.SimpleNamespace(split=Split.TEST))
    state = {"progress": progress(), "args": args, "split": Split.TEST, "app": Holder({"p": progress()})}
    sk.save(uri := f"{format}+file://{tmp_path}/saved", state)
    live, parsed = Progress(), argparse.Namespace(lr=1, split=Split.TRAIN)
    loaded = {"progress": live, "args": parsed, "split": Split.TRAIN, "app": Holder({"p": Progress()})}
    sk.load(uri, loaded)
    assert loaded["progress"] is live and vars(live) == vars(progress())
    assert type(live.best.score) is Score and type(live.mode) is Mode
    assert loaded["app"].state == {"p": progress()} and loaded["split"] is Split.TEST
    assert loaded["args"] is parsed and (parsed.lr, parsed.nested) == (0.1, args.nested)


def test_a_class_that_is_not_live_must_be_a_safe_global(tmp_path):
    sk.save(tmp_path, {"best": Score(Split.TEST), "weight": torch.ones(1)})
    state = {"best": None, "weight": torch.zeros(1)}
    with pytest.raises(sk.StateMismatchError, match=r"best holds a .*\.Split, and .*add_safe_globals"):
        sk.load(tmp_path, state)
    assert state["weight"] == 0
    assert sk.read(tmp_path)["best"]["split"]["name"] == "TEST"
    with torch.serialization.safe_globals([Score, Split]):
        sk.load(tmp_path, state)
        assert state["best"] == sk.read(tmp_path)["best"] == Score(Split.TEST)


@pytest.mark.parametrize(
    "name", ["record this.s", "record subprocess.Popen", "namedtuple x.Holder", "later a.B"]
)
def test_a_saved_name_is_never_imported_or_called(tmp_path, name):
    sk.save(tmp_path, {"x": {"__shardkeep_type__": name, "args": "true"}})
    with pytest.raises(sk.StateMismatchError, match="x holds a"):
        sk.load(tmp_path, {"x": [Holder]})
    assert "this" not in sys.modules


def test_a_class_that_has_changed_since_the_save(tmp_path):
    def make(*fields, **how):
        return dataclasses.make_dataclass("Config", fields, **how)

    sk.save(tmp_path, {"c": make("lr")(0.5), "split": Split.TEST})
    sk.load(tmp_path, state := {"c": make("lr", "added", frozen=True)(1, "live")})
    assert (state["c"].lr, state["c"].added) == (0.5, "live")
    with pytest.raises(sk.StateMismatchError, match="c was saved with the field lr, which Config does not"):
        sk.load(tmp_path, {"c": make("rate", slots=True)(1)})
    with pytest.raises(sk.StateMismatchError, match=r"split holds a .*Split that cannot be built .*TEST"):
        sk.load(tmp_path, {"split": enum.Enum("Split", "TRAIN").TRAIN})


def test_getstate_and_setstate_run(tmp_path):
    @dataclass
    class Guarded:
        count: int
        lock: object = field(default_factory=threading.Lock)

        def __getstate__(self):
            return [self.count]

        def __setstate__(self, state):
            self.__init__(state[0])

    sk.save(tmp_path, {"g": Guarded(4)})
    sk.load(tmp_path, {"g": (live := Guarded(0))})
    assert live.count == 4 and not live.lock.locked()


@dataclass
class Training:
    model: nn.Module
    optim: torch.optim.Optimizer
    totals: dict
    step: int = 0


def test_a_dataclass_of_sharded_objects_loads_in_place(ranks, tmp_path):
    def job(seed, layout):
        model = parallelize(Net(seed), layout)
        return Training(model, adamw(model), {Split.TEST: torch.tensor(seed), Split.TRAIN: seed}, seed)

    def body(rank):
        saved = job(1, "fsdp2")
        train(saved.model, saved.optim, 1)
        sk.save(tmp_path, {"run": saved})
        return train(saved.model, saved.optim, 2, start=1)

    losses = ranks.run(2, body)[0]
    model = Net(2)
    sk.load(
        tmp_path,
        {"run": (live := Training(model, adamw(model), {Split.TEST: torch.tensor(0), Split.TRAIN: 0}))},
    )
    assert (live.step, live.totals, live.model) == (1, {Split.TEST: 1, Split.TRAIN: 1}, model)
    assert train(live.model, live.optim, 2, start=1) == pytest.approx(losses)


@dataclass(frozen=True)
class Average:
    shadow: object = None
    count: int = 0


@pytest.mark.parametrize("options", [None, PICKLE])
@pytest.mark.parametrize("shadow", [None, torch.zeros(2)])
def test_tensors_in_a_dataclass_whether_or_not_the_live_one_has_them(tmp_path, options, shadow):
    def state(average):
        return {"one": average, "listed": [average], "app": Holder({"ema": average})}

    sk.save(tmp_path, state(Average(torch.ones(2), 3)), options=options)
    sk.load(tmp_path, live := state(Average(shadow if shadow is None else shadow.clone())), options=options)
    for loaded in (live["one"], live["listed"][0], live["app"].state["ema"]):
        assert_same((loaded.shadow, loaded.count), (torch.ones(2), 3))


def test_what_no_plain_form_can_hold_is_refused(tmp_path):
    loop = Progress()
    loop.best = loop
    twins = {argparse.ArgumentParser: 1}
    Identity = dataclasses.make_dataclass("Identity", ["n"], eq=False)
    cases = [
        (loop, "x: it contains itself"),
        (Progress(best=twins), r"x\.best.*not supported"),
        ({Identity(1), Identity(1)}, "differ only in their identity"),
        ({Identity([])}, "unhashable"),
    ]
    for value, message in cases:
        with pytest.raises(sk.CheckpointError, match=message):
            sk.save(tmp_path, {"x": value})
    sk.save(tmp_path, {"x": loop}, options=PICKLE)
    live = Progress(5)
    live.best = live
    sk.load(tmp_path, {"x": live}, options=PICKLE)
    assert live.step == live.best.step == 0
    loop.history.append(loop.history)
    sk.save(tmp_path / "list", {"x": loop}, options=PICKLE)
    items = sk.read(tmp_path / "list", options=PICKLE)["x"].history
    assert items[0] is items


@pytest.mark.parametrize("options", [None, PICKLE])
def test_a_live_generator_goes_on_where_the_saved_one_was(tmp_path, options):
    def job(seed):
        made = [torch.Generator().manual_seed(seed + n) for n in range(5)]
        state = {
            "top": made[0],
            "nested": {"noise": (made[1], 1)},
            "beside": [made[2], torch.ones(1)],
            "own": sk.PerRank(types.SimpleNamespace(generator=made[3])),
            "app": (app := Holder({"generator": made[4]})),
        }
        return state, lambda: [torch.rand(3, generator=g) for g in (*made[:4], app.state["generator"])]

    (saved, draw), (live, draw_again) = job(0), job(10)
    draw()
    sk.save(tmp_path, saved, options=options)
    sk.load(tmp_path, live, options=options)
    assert_same(draw_again(), draw())


def test_objects_among_an_optimizers_hyperparameters(tmp_path):
    def job(split, seed):
        group = {"split": split, "noise": torch.Generator().manual_seed(seed)}
        return {"model": (model := Net()), "optim": torch.optim.SGD([group | {"params": model.parameters()}])}

    sk.save(tmp_path, job(Split.TEST, 1))
    sk.load(tmp_path, live := job(Split.TRAIN, 2))
    [group] = live["optim"].param_groups
    assert (group["split"], group["noise"].initial_seed()) == (Split.TEST, 1)


class Layer(nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize("before", [None, io.BytesIO(), torch.empty(0)])
def test_a_stream_as_extra_state(tmp_path, before):
    (stream := io.BytesIO()).write(b"amax")
    sk.save(tmp_path, Layer(stream))
    sk.load(tmp_path, live := Layer(before))
    assert (live.extra.getvalue(), live.extra.tell()) == (b"amax", 4)


def test_an_export_leaves_out_extra_state_only_if_it_is_none(tmp_path):
    sk.save(uri := f"hf+file://{tmp_path}/export", saved := Layer(None))
    live = Layer(None)
    assert sk.load(uri, live).missing == ("_extra_state",)
    assert_same(live.state_dict(), saved.state_dict())
    with pytest.raises(sk.StateMismatchError, match="missing from the checkpoint: _extra_state"):
        sk.load(uri, Layer(1))
    with pytest.raises(sk.CheckpointError, match=r"(?s)neither a tensor nor None.*_extra_state"):
        sk.save(uri, Layer(1), overwrite=True)
    sk.save(tmp_path / "native", saved)
    sk.convert(tmp_path / "native", uri, overwrite=True)
    assert list(sk.read(uri)) == ["weight", "bias"]


@pytest.mark.parametrize("kind", [fractions.Fraction, "fractions.Fraction"])
def test_a_plugins_codec(tmp_path, kind):
    codec = Codec("ratio", kind, fractions.Fraction.as_integer_ratio, lambda pair: fractions.Fraction(*pair))
    saved = {"mix": collections.deque([{fractions.Fraction(1, 3): fractions.Fraction(2, 7)}], 4)}
    with register_plugin(codec):
        sk.save(tmp_path, saved)
        sk.load(tmp_path, live := {"mix": None})
    assert live == saved and live["mix"].maxlen == 4
    with pytest.raises(sk.StateMismatchError, match="No plugin provides the codec 'ratio'"):
        sk.load(tmp_path, live)
    with pytest.raises(sk.BackendError, match="not a name, a class and two functions"):
        register_plugin(Codec("ratio", kind, None, None))
