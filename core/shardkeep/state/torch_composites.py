"""Takes apart torch's own sparse and quantized tensors, as `__tensor_flatten__` takes apart a subclass."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardkeep.planner.boxes import Shape
from shardkeep.tensors import torch_private

QUANTIZED = "torch.quantized"
SPARSE = {f"torch.{name}" for name in ("sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc")}
"""These names stand where a subclass has the name of its class."""


def flatten(tensor: Tensor) -> tuple[str, dict[str, Any], dict[str, Tensor]]:
    """Return the tensor's kind, its settings, and views of the dense tensors that hold its data."""
    tensor = tensor.detach()
    if not tensor.is_quantized:
        settings = {"is_coalesced": tensor.is_coalesced()} if tensor.is_sparse else {}
        return str(tensor.layout), settings, torch_private.sparse_parts(tensor)
    # The whole storage is kept as bytes, because some dtypes pack several elements into one.
    parts = {"data": torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())}
    context: dict[str, Any] = {"dtype": tensor.dtype, "offset": tensor.storage_offset()}
    if tensor.qscheme() == torch.per_tensor_affine:
        return QUANTIZED, context | {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}, parts
    parts |= {"scales": tensor.q_per_channel_scales(), "zero_points": tensor.q_per_channel_zero_points()}
    return QUANTIZED, context | {"axis": tensor.q_per_channel_axis()}, parts


def unflatten(kind: str, parts: Mapping[str, Tensor], context: Any, shape: Shape, stride: Shape) -> Tensor:
    """Build a tensor from the results of `flatten`. The parts need not hold their data yet."""
    if kind == QUANTIZED:
        if "axis" in context:
            quantizer = (torch.per_channel_affine, parts["scales"], parts["zero_points"], context["axis"])
        else:
            quantizer = (torch.per_tensor_affine, context["scale"], context["zero_point"])  # type: ignore[assignment]
        return torch_private.quantized_tensor(
            parts["data"], context["dtype"], context["offset"], shape, stride, quantizer
        )
    if kind == "torch.sparse_coo":
        return torch.sparse_coo_tensor(
            parts["indices"],
            parts["values"],
            shape,
            check_invariants=False,
            is_coalesced=context["is_coalesced"],
        )
    layout = getattr(torch, kind.removeprefix("torch."))
    return torch.sparse_compressed_tensor(
        parts["compressed"], parts["plain"], parts["values"], shape, layout=layout, check_invariants=False
    )
