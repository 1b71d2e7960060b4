"""Records and restores what `torch.save` keeps of a tensor beyond its elements.

That is `requires_grad`, being a parameter, its strides, and the memory that it shares with other tensors. It
matters only where a load creates the tensor.
"""

from collections.abc import Hashable, Mapping

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from shardkeep.planner.entries import Entry, TensorForm
from shardkeep.planner.keys import Path
from shardkeep.tensors import torch_private
from shardkeep.tensors.memory import DTYPES

_PLAIN = (Tensor, nn.Parameter)
_USUAL = TensorForm()


def forms_of(tensors: Mapping[Path, Tensor]) -> dict[Path, TensorForm]:
    """Return the form of each tensor that a new contiguous tensor would not behave like."""
    forms = {
        path: TensorForm(isinstance(t, nn.Parameter), True) for path, t in tensors.items() if t.requires_grad
    }
    blocks: dict[Hashable, dict[Path, Tensor]] = {}
    for path, tensor in tensors.items():
        if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
            forms[path] = TensorForm(parameter=True)
        if type(tensor) in _PLAIN and tensor.numel() and not torch_private.overlaps_itself(tensor):
            blocks.setdefault((torch_private.storage_identity(tensor), tensor.dtype), {})[path] = tensor
    for views in blocks.values():
        for run in _overlapping(views) if len(views) > 1 else [views]:
            first = next(iter(run))
            if len(run) == 1 and run[first].is_contiguous():
                continue
            start = min(int(tensor.storage_offset()) for tensor in run.values())
            extent = max(map(_end, run.values())) - start
            # A thin slice of a large tensor is not worth that tensor's memory.
            if len(run) == 1 and extent > run[first].numel():
                continue
            for path, tensor in run.items():
                place = {"strides": tensor.stride(), "offset": int(tensor.storage_offset()) - start}
                memory = first if len(run) > 1 else None
                forms[path] = replace(forms.get(path, _USUAL), **place, memory=memory, extent=extent)
    return forms


def _end(tensor: Tensor) -> int:
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + reach + 1


def _overlapping(views: dict[Path, Tensor]) -> list[dict[Path, Tensor]]:
    """Group views of one storage by whether their ranges overlap. Others cannot observe each other."""
    runs: list[dict[Path, Tensor]] = []
    end = 0
    for path, tensor in sorted(views.items(), key=lambda item: int(item[1].storage_offset())):
        if tensor.storage_offset() >= end:
            runs.append({})
        runs[-1][path] = tensor
        end = max(end, _end(tensor))
    return runs


class Former:
    """Gives the new tensors of one load their saved form."""

    def __init__(self) -> None:
        self._blocks: dict[Hashable, Tensor] = {}

    def formed(self, tensor: Tensor, entry: Entry, origin: object) -> Tensor:
        """Return a tensor to use in place of the uninitialised `tensor`. `origin` is the entry's reader."""
        if (form := entry.form) is None:
            return tensor
        alike = type(tensor) is Tensor and (tensor.shape, tensor.dtype) == (entry.shape, DTYPES[entry.dtype])
        if form.strides is not None and alike:
            key = (id(origin), form.memory or entry.path, form.extent, tensor.dtype, tensor.device)
            if key not in self._blocks:
                self._blocks[key] = torch.empty(form.extent, dtype=tensor.dtype, device=tensor.device)
            tensor = self._blocks[key].as_strided(entry.shape, form.strides, form.offset).detach()
        trainable = form.requires_grad and (tensor.is_floating_point() or tensor.is_complex())
        return nn.Parameter(tensor, trainable) if form.parameter else tensor.requires_grad_(trainable)
