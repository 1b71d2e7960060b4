"""`Trainable` stores what training can change, and a load checks the rest."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import shardkeep as sk
from shardkeep.planner.boxes import Box
from shardkeep.tensors.digests import added, box_digest
from shardkeep_backends.formats.dcp import extended_index
from shardkeep_backends.formats.native import manifest
from support import models
from support.models import assert_same


def tuned(seed=0, base=0):
    """A model whose frozen first layer depends on `base`, and all else on `seed`."""
    torch.manual_seed(base)
    frozen = nn.Linear(300, 200).requires_grad_(False)
    torch.manual_seed(seed)
    model = nn.Sequential(frozen, nn.BatchNorm1d(200), nn.Linear(200, 2))
    model(torch.randn(4, 300))
    return model


@pytest.mark.parametrize("wrap", [sk.Trainable, lambda model: model])
@pytest.mark.parametrize("nest", [lambda model: model, lambda model: {"models": [model]}])
def test_only_trainable_parameters_and_buffers_are_stored(tmp_path, wrap, nest):
    assert sk.save(tmp_path, nest(sk.Trainable(tuned(1)))).bytes < 20_000
    report = sk.load(tmp_path, nest(wrap(model := tuned(2))))
    assert_same(model.state_dict(), tuned(1).state_dict())
    assert report.missing == report.unexpected == ()


def flip_a_bit(model):
    model[0].weight.view(torch.int32)[199, 7] ^= 1


def swap_two_rows(model):
    model[0].weight[[0, 1]] = model[0].weight[[1, 0]]


def swap_two_columns(model):
    model[0].weight[:, [0, 1]] = model[0].weight[:, [1, 0]]


def cast(model):
    model[0].weight.data = model[0].weight.double()


@pytest.mark.parametrize("change", [flip_a_bit, swap_two_rows, swap_two_columns, cast])
def test_other_frozen_weights_are_named_and_nothing_is_loaded(tmp_path, change):
    sk.save(tmp_path, {"model": sk.Trainable(tuned(1))})
    change(model := tuned(2))
    with pytest.raises(sk.StateMismatchError, match=r"model\.0\.weight was frozen") as raised:
        sk.load(tmp_path, {"model": sk.Trainable(model)})
    assert "0.bias" not in str(raised.value)
    assert torch.equal(model[2].weight, tuned(2)[2].weight)
    sk.load(tmp_path, {"model": model}, allow_missing=["model.0.weight"])
    assert torch.equal(model[2].weight, tuned(1)[2].weight)


def test_a_model_without_weights_is_refused(tmp_path):
    sk.save(tmp_path, sk.Trainable(tuned()))
    with pytest.raises(sk.CheckpointError, match=r"0\.weight"):
        sk.load(tmp_path, tuned().to("meta"))


def test_a_checkpointer_does_not_go_back_a_step_for_other_weights(tmp_path):
    with sk.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"model": tuned()})
        ckpt.save(2, {"model": sk.Trainable(tuned())})
    with sk.Checkpointer(tmp_path) as ckpt, pytest.raises(sk.StateMismatchError, match="frozen"):
        ckpt.restore({"model": sk.Trainable(tuned(base=1))})


def test_a_whole_checkpoint_loads_whole_into_the_wrapper(tmp_path):
    sk.save(tmp_path, tuned(1, base=1))
    sk.load(tmp_path, sk.Trainable(model := tuned(2, base=2)))
    assert_same(model.state_dict(), tuned(1, base=1).state_dict())


def test_a_parameter_that_has_been_trained_stays_in_later_checkpoints(tmp_path):
    sk.save(tmp_path / "1", sk.Trainable(model := tuned(1)))
    sk.save(tmp_path / "2", sk.Trainable(model.requires_grad_(False)))
    sk.load(tmp_path / "2", sk.Trainable(resumed := tuned(2).requires_grad_(False)))
    sk.save(tmp_path / "3", sk.Trainable(resumed))
    sk.load(tmp_path / "3", last := tuned(3))
    assert_same(last.state_dict(), tuned(1).state_dict())


def test_tied_weights_and_renames(tmp_path):
    def build(seed):
        model = nn.Sequential(tuned()[0], nn.Linear(300, 200, bias=False), tuned(seed)[2])
        model[1].weight = model[0].weight
        return model

    sk.save(tmp_path, {"old": sk.Trainable(build(1))})
    sk.load(tmp_path, {"new": (model := build(2))}, rename={"old": "new"})
    assert_same(model.state_dict(), build(1).state_dict())


def test_the_check_survives_a_conversion(tmp_path):
    sk.save(tmp_path / "a", {"model": sk.Trainable(tuned(1))})
    sk.convert(tmp_path / "a", uri := f"dcp+file://{tmp_path}/b")
    sk.load(uri, {"model": (model := tuned(2))})
    assert_same(model.state_dict(), tuned(1).state_dict())
    with pytest.raises(sk.StateMismatchError, match="frozen"):
        sk.load(uri, {"model": tuned(base=1)})


@pytest.mark.parametrize("format", ["hf", "hfq", "torch"])
def test_an_export_that_would_lack_the_frozen_weights_is_refused(tmp_path, format):
    sk.save(tmp_path / "native", sk.Trainable(tuned()))
    uri = f"{format}+file://{tmp_path}/export"
    for export in (lambda: sk.save(uri, sk.Trainable(tuned())), lambda: sk.convert(tmp_path / "native", uri)):
        with pytest.raises(sk.CheckpointError, match=r"(?s)cannot hold an sk\.Trainable.*0\.weight"):
            export()
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "tp", "hsdp", "fsdp2_tp", "fsdp1_orig"])
def test_the_digests_do_not_depend_on_the_sharding(ranks, tmp_path, layout):
    def build(layout, seed, spoil=False):
        model = models.Net(seed)
        model.blocks.load_state_dict(models.Net(0).blocks.state_dict())
        model.blocks.requires_grad_(False)
        next(model.blocks.parameters()).view(-1)[-1] += spoil
        parallel = models.parallelize(model, layout) if layout else model
        # In torch 2.7, tensor parallelism makes the parameters that it shards trainable again.
        model.blocks.requires_grad_(False)
        return parallel

    def save(rank):
        model = build(layout, 1)
        sk.async_save(tmp_path, {"model": sk.Trainable(model)}).result()

    def load(rank):
        sk.load(tmp_path, {"model": sk.Trainable(build("fsdp2", 2))})
        with pytest.raises(sk.StateMismatchError, match="was frozen"):
            sk.load(tmp_path, {"model": build("fsdp2", 2, spoil=True)})

    ranks.run(4, save)
    ranks.run(3, load)
    sk.load(tmp_path, {"model": (model := build(None, 2))})
    assert_same(model.state_dict(), build(None, 1).state_dict())
    frozen = {f"model.blocks.{name}" for name, _ in model.blocks.named_parameters()}
    assert not frozen & sk.inspect(tmp_path).tensors.keys()


def test_a_rank_without_the_wrapper_is_an_error_and_no_hang(ranks, tmp_path):
    def body(rank):
        with pytest.raises(sk.CheckpointError):
            sk.save(tmp_path, {"model": sk.Trainable(tuned()) if rank else tuned()}, timeout=5)
        sk.save(tmp_path, {"model": sk.Trainable(tuned())})

    ranks.run(2, body)


@given(
    shape=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.complex128]),
    data=st.data(),
)
def test_the_digests_of_two_parts_add_up_to_the_whole(shape, dtype, data):
    tensor, whole = (torch.randn(shape) * 99).to(dtype), Box((0,) * len(shape), tuple(shape))
    dim = data.draw(st.integers(0, len(shape) - 1))
    cut = data.draw(st.integers(0, shape[dim]))
    parts = [whole.narrow(dim, 0, cut), whole.narrow(dim, cut, shape[dim])]
    digests = [box_digest(tensor[part.within(whole)], part, whole.sizes) for part in parts]
    assert added(digests) == box_digest(tensor, whole, whole.sizes)


def test_the_digest_is_the_one_that_the_format_specifies():
    def splitmix(position):
        state = (position + 1) * 0x9E3779B97F4A7C15 % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        return state ^ state >> 31

    tensor = torch.randn(3, 4500)
    rows = tensor.view(torch.int16).tolist()
    expected = tuple(
        sum(
            (splitmix(8 * r + 4 + k) | 1)
            * sum(w * (splitmix(8 * c + k) % 2**22 + 1) for c, w in enumerate(row))
            for r, row in enumerate(rows)
        )
        % 2**64
        for k in range(4)
    )
    assert box_digest(tensor, Box((0, 0), (3, 4500)), (3, 4500)) == expected


@pytest.mark.parametrize(
    ("prefix", "wrap"), [("", lambda part: part), ("", sk.PerRank), ("dcp+", lambda part: part)]
)
def test_a_reader_of_version_1_refuses_it_by_version(tmp_path, monkeypatch, prefix, wrap):
    saved, copy, whole = (f"{prefix}file://{tmp_path}/{name}" for name in ("saved", "copy", "whole"))
    sk.save(saved, {"model": wrap(sk.Trainable(tuned(1)))})
    sk.convert(saved, copy)
    sk.load(copy, {"model": wrap(model := tuned(2))})
    assert_same(model.state_dict(), tuned(1).state_dict())
    sk.save(whole, {"model": wrap(model)})
    monkeypatch.setattr(extended_index if prefix else manifest, "VERSIONS", (1,))
    sk.verify(whole)
    for uri in (saved, copy):
        with pytest.raises(
            sk.CheckpointError, match="format version 2, and this release reads up to version 1"
        ):
            sk.verify(uri)
