"""A small model in every parallel layout, and ways to compare states."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

CPU = torch.device("cpu")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(torch.relu(self.up(self.norm(x))))


class Net(nn.Module):
    """The sizes 7 and 3 shard unevenly, and leave a fourth rank with an empty shard."""

    def __init__(self, seed=0, width=6):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Linear(7, width)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.head = nn.Linear(width, 3)
        self.register_buffer("scale", torch.rand(3) + 1)

    def forward(self, x):
        return self.head(self.blocks(self.embed(x))) * self.scale


def _tensor_parallel(model, mesh):
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def _fsdp2(model, mesh):
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp1(model, **keywords):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = FullyShardedDataParallel(block, device_id=CPU, **keywords)
    return FullyShardedDataParallel(model, device_id=CPU, **keywords)


def parallelize(model, layout):
    """The model in one of LAYOUTS, over the world. Those in GRID_LAYOUTS need an even number of ranks."""
    world = dist.get_world_size()
    if layout in ("plain", "ddp"):
        return nn.parallel.DistributedDataParallel(model) if layout == "ddp" else model
    if layout in ("fsdp1", "fsdp1_orig"):
        return fsdp1(model, use_orig_params=layout == "fsdp1_orig")
    if layout in ("fsdp2", "tp"):
        return {"fsdp2": _fsdp2, "tp": _tensor_parallel}[layout](model, init_device_mesh("cpu", (world,)))
    mesh = init_device_mesh("cpu", (world // 2, 2), mesh_dim_names=("outer", "inner"))
    hybrid = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD}
    return {
        "hsdp": lambda: _fsdp2(model, mesh),
        "fsdp2_tp": lambda: _fsdp2(_tensor_parallel(model, mesh["inner"]), mesh["outer"]),
        "tp_replicas": lambda: _tensor_parallel(model, mesh["inner"]),
        "fsdp1_hsdp": lambda: fsdp1(model, process_group=(mesh.get_group(1), mesh.get_group(0)), **hybrid),
        "fsdp1_mesh": lambda: fsdp1(model, device_mesh=mesh, use_orig_params=True, **hybrid),
    }[layout]()


GRID_LAYOUTS = ["hsdp", "fsdp2_tp", "tp_replicas", "fsdp1_hsdp", "fsdp1_mesh"]
LAYOUTS = ["plain", "ddp", "fsdp1", "fsdp1_orig", "fsdp2", "tp", *GRID_LAYOUTS]


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)


def train(model, optimizer, steps, start=0):
    """Every rank sees the same batch, so every layout follows the same path, up to rounding."""
    losses = []
    for step in range(start, start + steps):
        batch = torch.randn(4, 7, generator=torch.Generator().manual_seed(step))
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def gathered(model, optimizer):
    """Whole parameters and optimizer state by name, as torch itself gathers them."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    return copy.deepcopy({"model": dict(weights), "state": state.get("state")})


def assert_same(actual, expected, where="state"):
    """Equal in type, structure and every bit."""
    if isinstance(expected, torch.Tensor):
        actual, expected = (t.full_tensor() if isinstance(t, DTensor) else t for t in (actual, expected))
        assert isinstance(actual, torch.Tensor), where
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        assert torch.equal(_bits(actual), _bits(expected)), where
    elif isinstance(expected, dict):
        assert isinstance(actual, dict) and actual.keys() == expected.keys(), (where, actual, expected)
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}.{key}")
    elif isinstance(expected, list | tuple):
        assert type(actual) is type(expected) and len(actual) == len(expected), (where, actual, expected)
        for index, item in enumerate(expected):
            assert_same(actual[index], item, f"{where}.{index}")
    else:
        assert type(actual) is type(expected) and actual == expected, (where, actual, expected)


def _bits(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.element_size() < 4:
        tensor = tensor.view([torch.uint8, torch.int16][tensor.element_size() - 1])
    flat = tensor.reshape(-1)
    return (
        flat.view(torch.uint8)
        if flat.stride() == (1,)
        else flat.clone(memory_format=torch.contiguous_format).as_strided(flat.shape, (1,)).view(torch.uint8)
    )
