"""Gives memory to a transformers model that was built on the meta device, as `from_pretrained` does."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardkeep.errors import bullets
from shardkeep.pretrained import adapters
from shardkeep.pretrained.models import is_transformers, models_in
from shardkeep.state.modules import LiveModule
from shardkeep.tensors import torch_private
from shardkeep.tensors.shards import local_of

_DONE = "_is_hf_initialized"
"""The attribute of a module or a tensor that makes transformers skip its initialisation."""


class Materialization:
    """The meta tensors of the transformers models in `live`. They keep their identity, and so their ties."""

    def __init__(self, live: LiveModule) -> None:
        self._models = [model for model in models_in(live) if is_transformers(model.base)]
        self._live = live
        self._named: dict[str, Tensor] = {}
        self._swapped: dict[int, tuple[Tensor, Tensor]] = {}
        for model in self._models if not live.collective else ():
            for name, tensor in _tensors(model.outer):
                if local_of(tensor).is_meta:
                    self._named[model.prefix + live.unwrap(name)] = tensor

    @property
    def is_needed(self) -> bool:
        return bool(self._named)

    def allocate(self) -> None:
        self._recurrent = [part for _, part in self._live.submodules if isinstance(part, nn.RNNBase)]
        device = _device_of([tensor for model in self._models for _, tensor in _tensors(model.outer)])
        pairs = self._swapped
        for tensor in self._named.values():
            if id(tensor) not in pairs:
                with torch.inference_mode(False), torch.no_grad():
                    other = torch.empty_like(tensor, device=device)
                if isinstance(tensor, nn.Parameter):
                    other = nn.Parameter(other, tensor.requires_grad)
                vars(other).update(vars(tensor))
                with torch_private.swappable(self._recurrent):
                    torch.utils.swap_tensors(tensor, other)
                pairs[id(tensor)] = tensor, other

    def undo(self) -> None:
        """Put the tensors back on the meta device, so that nothing runs on uninitialised memory."""
        self._swap_back(list(self._swapped))

    def _swap_back(self, ids: Iterable[int]) -> None:
        for pair in filter(None, [self._swapped.pop(each, None) for each in ids]):
            with torch_private.swappable(self._recurrent):
                torch.utils.swap_tensors(*pair)

    def initialize(self, filled: Collection[str], loaded_apart: Collection[str]) -> list[str]:
        """Let the models initialise the tensors whose keys are in neither argument, and PEFT a new LoRA.

        Return the keys of the tensors that then still have no values, and are not `filled`.
        """
        covered = {id(self._named[key]) for key in filled if key in self._named}
        unfilled = {key: tensor for key, tensor in self._named.items() if id(tensor) not in covered}
        wanted = {id(tensor): tensor for key, tensor in unfilled.items() if key not in loaded_apart}
        adapted = [model for model in self._models if model.has_adapters]
        bases = {model.prefix + key for model in adapted for key in model.base_keys.values()}
        new = {id(tensor): tensor for key, tensor in unfilled.items() if adapted and key not in bases}
        with torch.no_grad():
            for tensor in (wanted | new).values():
                local_of(tensor).fill_(_marker(tensor))
            for model in self._models if wanted else ():
                adapter_keys = model.state.keys() - set(model.base_keys.values())
                skipped = {id(unfilled.get(model.prefix + key)) for key in adapter_keys}
                with _only(model.base, wanted.keys() - skipped):
                    model.base.initialize_weights()
            for model in adapted:
                adapters.initialize(model, new)
        wanted |= new
        # An initialiser may replace a buffer and not fill it.
        now = {m.prefix + self._live.unwrap(name): t for m in self._models for name, t in _tensors(m.outer)}
        return [
            key
            for key, tensor in unfilled.items()
            if now[key] is tensor and (id(tensor) not in wanted or _is_marked(tensor))
        ]

    def release(self, keys: Sequence[str], *, warns: bool) -> None:
        """Put the tensors of `keys`, which `initialize` returned, back on the meta device."""
        self._swap_back(id(self._named[key]) for key in keys)
        self._swapped.clear()
        if warns and keys:
            warnings.warn(
                "These tensors stay on the meta device until another load fills them: this checkpoint lacks "
                f"them, and the model does not initialise them.{bullets(keys[:20])}",
                stacklevel=2,
            )


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def _device_of(tensors: list[Any]) -> torch.device:
    """Return the device of the model's mesh, or of its tensors that have memory, or else the default one."""
    meshes = (torch.device(t.device_mesh.device_type) for t in tensors if torch_private.is_dtensor(t))
    devices = (*meshes, *(tensor.device for tensor in tensors), torch.get_default_device())
    return next((device for device in devices if device.type != "meta"), torch.device("cpu"))


def _marker(tensor: Tensor) -> float | int:
    """Return a value that no initialiser would give to all elements. A bool tensor has none."""
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.nan
    return 0 if tensor.dtype is torch.bool else torch.iinfo(tensor.dtype).max


def _is_marked(tensor: Tensor) -> bool:
    local = local_of(tensor)
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(local.isnan().any())
    return tensor.dtype is not torch.bool and bool(local.eq(_marker(tensor)).any())


@contextmanager
def _only(model: nn.Module, wanted: Collection[int]) -> Iterator[None]:
    """Within this block, transformers initialises only the tensors whose `id` is in `wanted`."""

    def mark(holder: Any, done: bool) -> None:
        stack.callback(setattr, holder, _DONE, getattr(holder, _DONE, False))
        setattr(holder, _DONE, done)

    def visit(module: nn.Module) -> bool:
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        for tensor in own:
            mark(tensor, id(tensor) not in wanted)
        needed = any([*(id(tensor) in wanted for tensor in own), *map(visit, module.children())])
        mark(module, not needed)
        return needed

    with ExitStack() as stack:
        visit(model)
        yield
