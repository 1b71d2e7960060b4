"""Reads and loads module state dicts under names without the DDP, FSDP1 and torch.compile prefixes."""

import inspect
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from shardkeep.errors import CheckpointError, bullets
from shardkeep.state import fsdp1
from shardkeep.tensors import torch_private


def without_wrappers(name: str) -> str:
    """Remove from a name the parts that torch.compile, activation checkpointing and FSDP1 insert."""
    if "_orig_mod" not in name and "_wrapped_module" not in name:
        return name
    return ".".join(word for word in name.split(".") if word not in torch_private.WRAPPER_ATTRIBUTES)


class LiveModule:
    """An `nn.Module` of the live state, with its state dict keyed by unwrapped names."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        named = list(module.named_modules(remove_duplicate=False))
        self._parts = [part for _, part in named]
        self._has_default_state_dict = torch_private.has_default_state_dict(self._parts)
        self.collective = any(map(torch_private.is_fsdp1, self._parts))
        """Whether `read` and `write` run collectives."""
        # DDP inserts "module", which is also a common attribute name. Record where DDP wrappers are, so that
        # `unwrap` drops it only there.
        parallel = (nn.parallel.DistributedDataParallel, nn.DataParallel)
        self._parallel = sorted(
            (
                without_wrappers(f"{name}.module".lstrip(".")) + "."
                for name, part in named
                if isinstance(part, parallel)
            ),
            key=len,
            reverse=True,
        )
        self.state: dict[str, Any] = {}
        """The state dict under unwrapped names, once `read` has run."""
        self._raw: dict[str, Any] = {}

    def unwrap(self, name: str) -> str:
        name = without_wrappers(name)
        for prefix in self._parallel:
            if name.startswith(prefix):
                name = prefix.removesuffix("module.") + name[len(prefix) :]
        return name

    def read(self) -> None:
        module = self.module
        if self.collective:
            with fsdp1.sharded(module):
                self._raw = module.state_dict()
        elif self._has_default_state_dict:
            # `keep_vars` saves detaching each tensor. It is safe only without hooks, which could otherwise
            # modify the parameters themselves.
            with torch.no_grad():
                self._raw = module.state_dict(keep_vars=True)
        else:
            self._raw = module.state_dict()
        self.state = {self.unwrap(name): value for name, value in self._raw.items()}
        if len(self.state) < len(self._raw):
            raise CheckpointError(
                f"Two entries of {type(module).__name__} have the same name once unwrapped."
            )

    def write(self) -> None:
        """Pass the loaded `state` to `load_state_dict`, so that the module's hooks and overrides run.

        The call is skipped for a module that has none, since its tensors were already filled in place.
        """
        if self._has_default_state_dict and torch_private.has_default_load_state_dict(self._parts):
            return
        self._raw.update(zip(list(self._raw), self.state.values(), strict=True))
        load = self.module.load_state_dict
        # Not strict: the keys were already checked, and a module may omit frozen ones from its state dict.
        lenient = {"strict": False} if "strict" in inspect.signature(load).parameters else {}
        with fsdp1.sharded(self.module) if self.collective else nullcontext():
            result = load(self._raw, **lenient)
        if ignored := getattr(result, "unexpected_keys", None):
            raise CheckpointError(
                f"The load_state_dict() of {type(self.module).__name__} does not take these keys of its own "
                f"state_dict():{bullets(ignored)}"
            )

    def buffers(self) -> set[str]:
        return {self.unwrap(name) for name, _ in self.module.named_buffers(remove_duplicate=False)}

    def parameters(self) -> Iterator[tuple[Tensor, list[str]]]:
        """Yield each parameter with its names: one name, or all that an FSDP1 flat parameter holds."""
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            inner = torch_private.flat_parameter_names(parameter)
            owner = name[: name.rfind(".") + 1]
            yield (
                parameter,
                [self.unwrap(n) for n in ([name] if inner is None else [owner + n for n in inner])],
            )
