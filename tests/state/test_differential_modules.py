"""torch.nn modules, and modules with generated hooks, resume as their own `load_state_dict` resumes them."""

import random

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import shardkeep as sk
from support.differential import assert_resumes, resume_both_ways, save_both_ways
from support.models import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def linear():
    return nn.Linear(4, 4)


def observing(name, **keywords):
    from torch.ao import quantization

    observer = getattr(quantization, name)
    return lambda: observer(**keywords)


def fake_quantized():
    from torch.ao import quantization

    return quantization.default_per_channel_weight_fake_quant()


def tied():
    model = nn.Sequential(linear(), linear())
    model[1].weight = model[0].weight
    return model


# Each module with the shapes of its inputs. A shape in a list stands for indexes.
ROW, LINE, IMAGE, VOLUME = (3, 4), (3, 4, 5), (3, 4, 5, 5), (3, 4, 3, 3, 3)
SPATIAL = {"1d": LINE, "2d": IMAGE, "3d": VOLUME}
MODULES = {
    "Linear": (linear, ROW),
    "LazyLinear": (lambda: nn.LazyLinear(4), ROW),
    "Bilinear": (lambda: nn.Bilinear(4, 4, 2), ROW, ROW),
    "Embedding": (lambda: nn.Embedding(4, 2, max_norm=1), [3]),
    "EmbeddingBag": (lambda: nn.EmbeddingBag(4, 2), [3, 2]),
    "PReLU": (nn.PReLU, ROW),
    "LayerNorm": (lambda: nn.LayerNorm(4), ROW),
    "RMSNorm": (lambda: nn.RMSNorm(4), ROW),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), LINE),
    "MultiheadAttention": (lambda: nn.MultiheadAttention(4, 2, add_bias_kv=True), ROW, ROW, ROW),
    "Transformer": (lambda: nn.Transformer(4, 2, 1, 1, 8, batch_first=True), ROW, ROW),
    "AdaptiveLogSoftmaxWithLoss": (lambda: nn.AdaptiveLogSoftmaxWithLoss(4, 4, [2], 2), ROW, [3]),
    "tied": (tied, ROW),
    "weight_norm": (lambda: parametrizations.weight_norm(linear()), ROW),
    "spectral_norm": (lambda: parametrizations.spectral_norm(linear()), ROW),
    "orthogonal": (lambda: parametrizations.orthogonal(linear()), ROW),
    "a parametrization": (lambda: parametrize.register_parametrization(linear(), "weight", linear()), ROW),
    "legacy weight_norm": (lambda: nn.utils.weight_norm(linear()), ROW),
    "legacy spectral_norm": (lambda: nn.utils.spectral_norm(linear()), ROW),
    "pruned": (lambda: prune.random_unstructured(linear(), "weight", 0.5), ROW),
    "FakeQuantize": (lambda: nn.Sequential(linear(), fake_quantized()), ROW),
}
for kind in ("RNN", "LSTM", "GRU", "RNNCell", "LSTMCell", "GRUCell"):
    MODULES[kind] = (lambda kind=kind: getattr(nn, kind)(4, 2), ROW)
for kind in (
    "MinMax",
    "MovingAverageMinMax",
    "PerChannelMinMax",
    "MovingAveragePerChannelMinMax",
    "Histogram",
):
    MODULES[f"{kind}Observer"] = (
        lambda kind=kind: nn.Sequential(linear(), observing(f"{kind}Observer")()),
        ROW,
    )
for suffix, shape in SPATIAL.items():
    tracked = {"affine": True, "track_running_stats": True}
    for kind, arguments, keywords in [
        *((kind, (4, 4, 2), {}) for kind in ("Conv", "ConvTranspose")),
        *((kind, (4, 2), {}) for kind in ("LazyConv", "LazyConvTranspose")),
        *((kind, (4,), tracked) for kind in ("BatchNorm", "InstanceNorm")),
        # torch's own load does not resume a LazyInstanceNorm.
        ("LazyBatchNorm", (), {}),
    ]:
        MODULES[kind + suffix] = (
            lambda n=kind + suffix, a=arguments, k=keywords: getattr(nn, n)(*a, **k),
            shape,
        )


def job(make, *shapes):
    def build(seed):
        torch.manual_seed(seed)
        return {"model": (model := make()), "optim": torch.optim.Adam(model.parameters())}

    def step(state, number):
        output = state["model"](
            *(torch.randint(4, s) if isinstance(s, list) else torch.randn(s) for s in shapes)
        )
        (output[0] if isinstance(output, tuple) else output).square().mean().backward()
        state["optim"].step()
        state["optim"].zero_grad()

    return build, step


@pytest.mark.parametrize("name", MODULES)
def test_torchs_modules(ranks, tmp_path, name):
    assert_resumes(ranks, tmp_path, *job(*MODULES[name]), steps=1, sources=("native", "0.pt"))


@pytest.mark.parametrize("format", ["native", "torch", "dcp", "hf"])
def test_the_legacy_form_of_weight_norm_loads_into_the_new_one(tmp_path, format):
    def model(norm):
        return nn.Sequential(linear(), torch.compile(nn.Sequential(norm(linear())), backend="eager"))

    saved, expected, ours = (
        model(nn.utils.weight_norm),
        *(model(parametrizations.weight_norm) for _ in range(2)),
    )
    expected.load_state_dict(saved.state_dict())
    sk.save(uri := f"{format}+file://{tmp_path}/saved", saved)
    sk.load(uri, ours)
    assert_same(ours.state_dict(), expected.state_dict())


def test_what_a_modules_own_code_refuses_is_a_mismatch_that_changes_nothing(tmp_path):
    sk.save(tmp_path, nn.Sequential(linear(), nn.BatchNorm1d(3), linear()))
    live = nn.Sequential(linear(), nn.BatchNorm1d(4), linear())
    weight = live[0].weight.detach().clone()
    with pytest.raises(sk.StateMismatchError, match=r"1\.running_mean has shape \(4,\)"):
        sk.load(tmp_path, live)
    assert torch.equal(live[0].weight, weight)


class Generated(nn.Linear):
    """A layer with a random choice of the ways in which modules customise their state dict."""

    def __init__(self, choose):
        super().__init__(4, 4)
        self.register_buffer("seen", torch.zeros(0))
        self.calls, self.grows = 0, choose.random() < 0.5
        self.register_load_state_dict_pre_hook(Generated.resize)
        change, undo = choose.choice(
            [
                (lambda w: w, lambda w: w),
                (lambda w: w * 2, lambda w: w / 2),
                (lambda w: w.double(), lambda w: w),
                (lambda w: w.flatten(), lambda w: w.view(4, 4)),
                (lambda w: w.t(), lambda w: w.t()),
                (lambda w: {"rows": list(w.clone())}, lambda w: torch.stack(w["rows"])),
            ]
        )
        key = choose.choice(["weight", "kernel"])

        def save(module, state, prefix, metadata):
            state[prefix + key] = change(state.pop(prefix + "weight"))

        def load(module, state, prefix, *_):
            state[prefix + "weight"] = undo(state.pop(prefix + key))

        self.register_state_dict_post_hook(save)
        self.register_load_state_dict_pre_hook(load)
        if choose.random() < 0.5:
            self.register_load_state_dict_post_hook(
                lambda module, _: setattr(module, "calls", module.calls + 100)
            )

    def resize(self, state, prefix, *_):
        self.seen = self.seen.new_empty(state[prefix + "seen"].shape)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, x):
        self.calls += 1
        if self.grows:
            self.seen = torch.cat([self.seen, x.detach()[0]])
        return super().forward(x) + self.seen.sum()


@pytest.mark.parametrize("seed", range(20))
def test_generated_hooks(tmp_path, seed):
    def make():
        choose = random.Random(seed)
        return nn.Sequential(Generated(choose), nn.Sequential(linear(), Generated(choose)))

    save_both_ways(tmp_path, *job(make, ROW), steps=1)
    resume_both_ways(tmp_path, *job(make, ROW), steps=1, sources=("native", "0.pt"))
