"""Sample states for the conformance suites, and a bitwise comparison of states."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh


def tensors(seed: int = 0) -> dict[str, Tensor]:
    """Return random tensors that depend on `seed`, in sizes that ranks mostly split unevenly."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {"rows": (67, 301), "columns": (5, 7, 3), "copied": (11,), "tiny": (1, 2)}
    state = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    # A weight for formats that quantize. Its values, +448 and -448, survive FP8 quantization exactly.
    return state | {"layer.weight": torch.randn(4, 6, generator=generator).sign() * 448}


def blank(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: torch.zeros_like(tensor) for name, tensor in state.items()}


def sharded(state: Mapping[str, Tensor], dim: int) -> dict[str, Tensor]:
    """Return the output of `tensors()` as DTensors, with "rows" sharded along `dim`.

    Some shards are empty.
    """
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    cuts = {"rows": Shard(dim), "columns": Shard(1 - dim), "copied": Replicate()}
    return {
        name: distribute_tensor(t, mesh, [cuts.get(name, Shard(0))], src_data_rank=None)
        for name, t in state.items()
    }


def differences(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> list[str]:
    """Return the keys that only one state has, or whose values differ in type or in any bit."""
    both = actual.keys() & expected.keys()
    return sorted(
        (actual.keys() ^ expected.keys()) | {k for k in both if _facts(actual[k]) != _facts(expected[k])}
    )


def _facts(value: Any) -> object:
    if isinstance(value, DTensor):
        value = value.to_local()
    if isinstance(value, Tensor):
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().reshape(-1))
        return value.dtype, value.shape, flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
    if isinstance(value, Mapping):
        return {key: _facts(item) for key, item in value.items()}
    return repr(value)
