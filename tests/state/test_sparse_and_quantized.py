"""torch's own sparse and quantized tensors resume as they do through `torch.save`."""

import pytest
import torch
from torch import nn

import shardkeep as sk
from support.differential import assert_resumes
from support.models import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def matrix(seed):
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(seed)).relu()


def per_channel(seed):
    return torch.quantize_per_channel(
        matrix(seed), torch.arange(1, 5) / (50 + seed), torch.arange(4), 0, torch.qint8
    )


KINDS = {
    "coo": lambda seed: matrix(seed).to_sparse(),
    "coo with repeats": lambda seed: torch.sparse_coo_tensor([[1, 1, seed]], matrix(seed)[:3], (4, 6)),
    "huge": lambda seed: torch.sparse_coo_tensor([[seed], [5]], [seed + 1.0], (1 << 24, 1 << 24)),
    "csr": lambda seed: (matrix(0) * (seed + 1)).to_sparse_csr(),
    "bsc": lambda seed: (matrix(0) * (seed + 1)).to_sparse_bsc((2, 2)),
    "quint8": lambda seed: torch.quantize_per_tensor(matrix(seed), 0.1 + seed, 3, torch.quint8),
    "per channel": per_channel,
}


def contents(tensor):
    if tensor.is_quantized:
        return str(tensor.dtype), str(tensor.qscheme()), tensor.int_repr(), tensor.dequantize()
    coo = tensor.to_sparse()
    return str(tensor.layout), tensor.shape, coo._indices(), coo._values()


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def save_by_torch(path, state):
    torch.save({key: item.state_dict() for key, item in state.items()}, path)


@pytest.mark.parametrize("save", [sk.save, lambda *given: sk.async_save(*given).result(), save_by_torch])
@pytest.mark.parametrize("kind", KINDS)
def test_buffers_and_new_objects(tmp_path, kind, save):
    def state(seed):
        plain, hooked = nn.Module(), nn.Module()
        for module in (plain, hooked):
            module.register_buffer("table", KINDS[kind](seed))
        hooked.register_state_dict_post_hook(lambda *_: None)
        return {"plain": plain, "hooked": hooked, "app": Holder({} if seed else {"table": KINDS[kind](0)})}

    save(tmp_path / "saved", state(0))
    sk.load(tmp_path / "saved", live := state(1))
    for loaded in (live["plain"].table, live["hooked"].table, live["app"].state["table"]):
        assert_same(contents(loaded), contents(KINDS[kind](0)))


def test_the_momentum_of_a_sparse_embedding(ranks, tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Embedding(20, 3, sparse=True)
        return {"model": model, "optim": torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)}

    def step(state, number):
        state["model"](torch.randint(20, (4,))).square().sum().backward()
        state["optim"].step()
        state["optim"].zero_grad()

    assert_resumes(ranks, tmp_path, build, step, sources=("native", "0.pt"))


@pytest.mark.parametrize("save", [sk.save, save_by_torch])
def test_a_dynamically_quantized_model(tmp_path, save):
    def build(seed):
        torch.manual_seed(seed)
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 2)))

    save(tmp_path / "saved", {"model": (saved := build(0))})
    sk.load(tmp_path / "saved", {"model": (live := build(1))})
    assert torch.equal(live(matrix(3)), saved(matrix(3)))
