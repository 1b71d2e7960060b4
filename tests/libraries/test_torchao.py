"""torchao's low-bit optimizers and quantized weights."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchao import optim as low_bit
from torchao import quantization

import shardkeep as sk
from support.differential import assert_resumes, laid_bare, observed, trained
from support.models import assert_same

OPTIMIZERS = ["AdamW8bit", "AdamW4bit", "AdamWFp8"]


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, 256), nn.Tanh(), nn.Linear(256, 128))


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))


def job(name, shard=lambda model: model):
    def build(seed):
        return {"model": (model := shard(network(seed))), "optim": getattr(low_bit, name)(model.parameters())}

    return build


def step(state, number):
    state["model"](torch.randn(4, 128)).square().mean().backward()
    # The optimizers compile their update for each shape, which takes minutes on a CPU.
    with torch.compiler.set_stance("force_eager"):
        state["optim"].step()
    state["optim"].zero_grad()


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_low_bit_optimizers(ranks, tmp_path, name, size):
    assert_resumes(ranks, tmp_path, job(name, sharded) if size > 1 else job(name), step, size=size, steps=2)


def moments(state):
    """This rank's rows of the first weight's moments, decoded."""
    held = state["optim"].state[state["model"][0].weight]
    local = [t.to_local() if hasattr(t, "to_local") else t for t in (held["exp_avg"], held["exp_avg_sq"])]
    return torch.stack([tensor.dequantize() for tensor in local])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_low_bit_state_is_resharded_exactly(ranks, tmp_path, name):
    def save(rank):
        trained(state := job(name, sharded)(0), step, range(2))
        sk.async_save(tmp_path, state).result()
        return moments(state)

    def load(rank, shard):
        sk.load(tmp_path, state := job(name, shard)(1))
        loaded = moments(state)
        step(state, 2)
        return loaded

    expected = torch.cat(ranks.run(2, save), 1)
    assert_same(load(0, lambda model: model), expected)
    assert_same(torch.cat(ranks.run(4, load, sharded), 1), expected)


def nf4(model):
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    for layer in model[::2]:
        layer.weight = nn.Parameter(to_nf4(layer.weight.detach(), 32, 4), requires_grad=False)


WEIGHTS = {
    "Int8": lambda model: quantization.quantize_(model, quantization.Int8WeightOnlyConfig()),
    "Int8 with activations": lambda model: quantization.quantize_(
        model, quantization.Int8DynamicActivationInt8WeightConfig()
    ),
    "NF4": nf4,
}


def quantized(seed, name):
    WEIGHTS[name](model := network(seed))
    return model


@pytest.mark.parametrize("save", [sk.save, lambda *arguments: sk.async_save(*arguments).result()])
@pytest.mark.parametrize("name", WEIGHTS)
def test_quantized_weights(tmp_path, name, save):
    save(tmp_path, saved := quantized(0, name))
    sk.load(tmp_path, live := quantized(1, name))
    assert_same(laid_bare(live.state_dict()), laid_bare(saved.state_dict()))


def test_plain_weights_load_into_nf4_as_they_do_in_torch(tmp_path):
    sk.save(tmp_path, saved := network(0))
    expected, ours = quantized(1, "NF4"), quantized(1, "NF4")
    expected.load_state_dict(saved.state_dict())
    sk.load(tmp_path, ours)
    assert_same(laid_bare(ours.state_dict()), laid_bare(expected.state_dict()))


def test_nf4_weights_under_fsdp2_are_resharded(ranks, tmp_path):
    def load(rank):
        sk.load(tmp_path, live := {"model": sharded(quantized(1, "NF4"))})
        assert_same(observed(live), observed({"model": sharded(quantized(0, "NF4"))}))

    ranks.run(2, lambda rank: sk.save(tmp_path, {"model": sharded(quantized(0, "NF4"))}))
    for size in (2, 4):
        ranks.run(size, load)
    sk.load(tmp_path, whole := {"model": quantized(1, "NF4")})
    assert_same(observed(whole), observed({"model": quantized(0, "NF4")}))


def save_by_stock_dcp(state, folder):
    model, optimizer = get_state_dict(state["model"], state["optim"])
    dcp.save({"model": model, "optim": optimizer}, checkpoint_id=folder)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_low_bit_state_in_a_stock_dcp_folder(ranks, tmp_path, name):
    def save(rank):
        trained(state := job(name, sharded)(0), step, range(2))
        save_by_stock_dcp(state, tmp_path)
        return moments(state), trained(state, step, range(2, 4))

    def resume(rank):
        sk.load(tmp_path, state := job(name, sharded)(1))
        return moments(state), trained(state, step, range(2, 4))

    saved = ranks.run(2, save)
    assert_same(ranks.run(2, resume), saved)
    sk.load(tmp_path, whole := job(name)(1))
    assert_same(moments(whole), torch.cat([its for its, _ in saved], 1))


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("save", [lambda state, path: dcp.save(state, checkpoint_id=path), torch.save])
def test_quantized_weights_that_torch_saved(tmp_path, name, save):
    save((saved := quantized(0, name)).state_dict(), tmp_path / "saved")
    sk.load(tmp_path / "saved", live := quantized(1, name))
    assert_same(laid_bare(live.state_dict()), laid_bare(saved.state_dict()))


def test_float8_training_weights_in_a_stock_dcp_folder(ranks, tmp_path):
    def build(seed):
        from torchao import float8

        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True)
        return sharded(float8.convert_to_float8_training(network(seed), config=config))

    def load(rank):
        sk.load(tmp_path, live := build(1))
        assert_same(laid_bare(live.state_dict()), laid_bare(build(0).state_dict()))

    ranks.run(2, lambda rank: dcp.save(build(0).state_dict(), checkpoint_id=tmp_path))
    ranks.run(3, load)
    assert_same(sk.read(tmp_path), dict(network(0).state_dict()))
