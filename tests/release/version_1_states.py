"""The states that the checkpoints in version_1/ were saved from, computed with no help from Shardkeep.

Each takes a seed. The checkpoints hold seed `SAVED`, and any other gives a state to load them into.
"""

import hashlib
import math
import random
from collections import Counter, OrderedDict, defaultdict, deque
from fractions import Fraction
from pathlib import PosixPath, PurePosixPath, PureWindowsPath

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import shardkeep as sk

SAVED = 1
RANKS = 4
NODES = "aabc"
"""The node of each rank, under the peer layer."""
DTYPES = [
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("float4_e2m1fn_x2", "bits8", "bits16", "bits1x8", "bits2x4", "bits4x2"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)),
]


def noise(label, seed, *shape, dtype="float32"):
    """Arbitrary bits, which no release of torch or NumPy can change."""
    kind = getattr(torch, dtype)
    data = hashlib.shake_128(f"{label} {seed}".encode()).digest(math.prod(shape) * kind.itemsize)
    raw = torch.tensor(list(data), dtype=torch.uint8)
    return (raw & 1 if dtype == "bool" else raw).view(kind).view(shape)


def values():
    return {
        "simple": [None, True, False, 0, -(2**63), 2**63 - 1, 0.1, -0.0, 5e-324, "", "größe\r\n模型"],
        "large": [2**63, -(2**100)],
        "not_finite": [math.inf, -math.inf, math.nan],
        "complex": complex(1.5, -math.inf),
        "surrogate": "\udc80",
        "bytes": [b"\0\r\n\xff", bytearray(b"\n\r")],
        "range": range(3, 30, 4),
        "tuple": (1, (2.0, "3"), ()),
        "sets": [{1, 2}, frozenset({3})],
        "deque": deque([1, 2], maxlen=5),
        "dicts": [{}, {1: "a", "1": "b", (2, None): "c", 2.5: "d"}, OrderedDict(b=1, a=2), Counter({30: 2})],
        "defaultdict": defaultdict(list, a=[1]),
        "paths": [PosixPath("a/b"), PurePosixPath("c"), PureWindowsPath("d\\e")],
        "torch": [torch.bfloat16, torch.device("cuda", 1), torch.Size([2, 3])],
        "numpy": [np.arange(6, dtype=">i2").reshape(2, 3), np.float32(0.5), np.dtype([("a", "<f8")])],
    }


def trained(seed):
    """A module with a tie and buffers, and an optimizer with three groups, one of them empty."""
    model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5))
    model[2].weight = model[0].weight
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        tensor.data = noise(name, seed, *tensor.shape, dtype=str(tensor.dtype).removeprefix("torch."))
    first, *rest = model.parameters()
    groups = [{"params": [first], "lr": seed / 8}, {"params": rest, "betas": (0.5, seed / 4)}]
    optimizer = torch.optim.AdamW([*groups, {"params": [], "lr": seed / 2}])
    for name, parameter in model.named_parameters() if seed == SAVED else ():
        moments = {key: noise(f"{name} {key}", seed, *parameter.shape) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(7.0), **moments}
    return {"model": model, "optim": optimizer}


def leaves(seed):
    """All that is neither a module nor an optimizer."""

    def small(label):
        return noise(label, seed, 2)

    return {
        "dtypes": {dtype: noise(dtype, seed, 2, 3, dtype=dtype) for dtype in DTYPES if hasattr(torch, dtype)},
        "shapes": {
            "scalar": noise("scalar", seed),
            "empty": torch.empty(3, 0),
            "transposed": noise("transposed", seed, 3, 4).t(),
        },
        "containers": [(small(0), seed), deque([small(1)], maxlen=3), OrderedDict(z=small(2), y=small(3))],
        "keys": {"a.b": small(4), "a": {"b": small(5)}, 1: small(6), "1": small(7), (2, None): small(8)},
        # More than one checksum block, in an object of its own. It repeats, so git stores little.
        "two_blocks": ((torch.arange((2 << 20) + 1000) + seed) % 251).to(torch.uint8),
        "values": values() if seed == SAVED else {},
        "pickled": Fraction(seed, 3),
    }


def flattened(seed):
    """For DCP's own calls, which keep a tuple as one value and turn keys into strings."""
    return {"weight": noise("weight", seed, 2, 2), "pair": (noise("pair", seed, 2), seed), "at": {30: seed}}


def whole_tensors(seed):
    shapes = {"uneven": (5, 3), "columns": (2, 7), "hsdp": (7, 2), "grid": (3, 5), "strided": (8, 2)}
    shapes |= {"replicated": (41, 3), "irregular": (10, 2)}
    return {name: noise(name, seed, *shape) for name, shape in shapes.items()}


def own(rank, seed):
    return {"position": 100 * rank + seed, "buffer": noise(f"own {rank}", seed, 2)}


def distributed(rank, seed):
    """One rank's state. Its shards are cut by plain indexing."""
    whole = whole_tensors(seed)
    line, grid = init_device_mesh("cpu", (RANKS,)), init_device_mesh("cpu", (2, 2))
    row, column = divmod(rank, 2)
    cuts = {
        "uneven": (line, [Shard(0)], np.s_[2 * rank : 2 * rank + 2]),
        "columns": (line, [Shard(1)], np.s_[:, 2 * rank : 2 * rank + 2]),
        "hsdp": (grid, [Replicate(), Shard(0)], np.s_[4 * column : 4 * column + 4]),
        "grid": (grid, [Shard(0), Shard(1)], np.s_[2 * row : 2 * row + 2, 3 * column : 3 * column + 3]),
        "strided": (line, [_StridedShard(0, split_factor=2)], np.s_[rank::4]),
        "replicated": (line, [Replicate()], np.s_[:]),
    }
    tensors = {
        name: DTensor.from_local(
            whole[name][index].clone(), mesh, placements, shape=whole[name].shape, stride=whole[name].stride()
        )
        for name, (mesh, placements, index) in cuts.items()
    }
    start, stop = [0, 1, 4, 8, 10][rank : rank + 2]
    shard = sharded_tensor.Shard.from_tensor_and_offsets(
        whole["irregular"][start:stop].clone(), [start, 0], rank
    )
    tensors["irregular"] = sharded_tensor.init_from_local_shards([shard], 10, 2)
    return {
        "tensors": tensors,
        "stages": {f"stage{row}": noise(f"stage{row}", seed, 3)},
        "differing": noise(f"differing {rank}", seed, 2),
        "own": sk.PerRank(own(rank, seed)),
        "rng": sk.RNG(),
        "step": seed,
    }


def seed_generators(seed):
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(10 * seed + dist.get_rank())


def step(number):
    return {"weight": noise("weight", number, 3), "step": number}
