"""Reads and loads module state dicts under names without the DDP, FSDP1 and torch.compile prefixes."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from shardkeep.errors import CheckpointError, bullets
from shardkeep.state import fsdp1
from shardkeep.state.model_parallel import buffers_of_split_layers
from shardkeep.tensors import torch_private
from shardkeep.tensors.shards import is_sharded, memory_of


def without_wrappers(name: str) -> str:
    """Remove from a name the parts that torch.compile, activation checkpointing and FSDP1 insert."""
    if "_orig_mod" not in name and "_wrapped_module" not in name:
        return name
    return ".".join(word for word in name.split(".") if word not in torch_private.WRAPPER_ATTRIBUTES)


class LiveModule:
    """An `nn.Module` of the live state, with its state dict keyed by unwrapped names."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        named = self.submodules = list(module.named_modules(remove_duplicate=False))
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
        self.raw: dict[str, Any] = {}
        """The state dict as the module gave it."""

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
                self.raw = module.state_dict()
        elif self._has_default_state_dict:
            # `keep_vars` saves detaching each tensor. It is safe only without hooks, which could otherwise
            # modify the parameters themselves.
            with torch.no_grad():
                self.raw = module.state_dict(keep_vars=True)
        else:
            self.raw = module.state_dict()
        self.state = {self.unwrap(name): value for name, value in self.raw.items()}
        if len(self.state) < len(self.raw):
            raise CheckpointError(
                f"Two entries of {type(module).__name__} have the same name once unwrapped."
            )

    @property
    def detaches(self) -> bool:
        """Whether `state` may hold aliases or copies, and not the module's own tensor objects."""
        return not self._has_default_state_dict

    @cached_property
    def loads_by_default(self) -> bool:
        """Whether filling the tensors of `state` does all that `load_state_dict` would do."""
        return self._has_default_state_dict and torch_private.has_default_load_state_dict(self._parts)

    @property
    def metadata(self) -> dict[str, Any]:
        """Each submodule's notes, by its name with wrappers. `write` passes on any changes to them."""
        return torch_private.module_metadata(self.raw)

    def parts_with_load_code(self) -> dict[str, nn.Module]:
        """Return the submodules that hook or override the loading of their keys, by the prefix of those."""
        default = torch_private.load_code(nn.Module())
        return {
            self.unwrap(f"{name}.".lstrip(".")): part
            for name, part in self.submodules
            if torch_private.load_code(part) != default
        }

    def parts_with_foreign_load_code(self) -> list[str]:
        """Return the prefixes of the submodules whose load code is not torch's own, outermost first."""
        code = {prefix: torch_private.load_code(part) for prefix, part in self.parts_with_load_code().items()}
        code.setdefault("", []).append(self.module.load_state_dict)
        return [
            prefix
            for prefix in sorted(code, key=len)
            if any(not str(getattr(call, "__module__", "")).startswith("torch.") for call in code[prefix])
        ]

    def write(self, replacements: Mapping[str, Mapping[str, Any]]) -> None:
        """Pass the loaded `state` to `load_state_dict`, so that the module's hooks and overrides run.

        The call is skipped for a module that has none, since its tensors were already filled in place.
        `replacements` has, for some prefixes of keys, the items to pass in place of all with that prefix.
        """
        if self.loads_by_default:
            return
        raw_names = dict(zip(self.state, self.raw, strict=True))
        self.raw.update(zip(raw_names.values(), self.state.values(), strict=True))
        for prefix, items in replacements.items():
            pairs = [(name, raw) for name, raw in raw_names.items() if name.startswith(prefix)]
            # The wrappers above the submodule are in its raw prefix.
            raw_prefix = next((raw.removesuffix(name[len(prefix) :]) for name, raw in pairs), prefix)
            for _, raw in pairs:
                del self.raw[raw]
            self.raw.update({raw_prefix + name: item for name, item in items.items()})
        load = self.module.load_state_dict
        # Not strict: the keys were already checked, and a module may omit frozen ones from its state dict.
        lenient = {"strict": False} if "strict" in inspect.signature(load).parameters else {}
        with fsdp1.sharded(self.module) if self.collective else nullcontext():
            result = load(self.raw, **lenient)
        if ignored := getattr(result, "unexpected_keys", None):
            raise CheckpointError(
                f"The load_state_dict() of {type(self.module).__name__} does not take these keys of its own "
                f"state_dict():{bullets(ignored)}"
            )

    def wrapped_names(self) -> Iterable[tuple[str, str]]:
        """Return each unwrapped name with the name in `state_dict()`, if DDP makes any of them differ."""
        return zip(self.state, self.raw, strict=True) if self._parallel else ()

    def buffers(self) -> dict[str, Tensor]:
        """Return the buffers that the state dict has, by their keys there."""
        named = [(self.unwrap(n), b) for n, b in self.module.named_buffers(remove_duplicate=False)]
        return {name: buffer for name, buffer in (*named, *self._renamed(named)) if name in self.state}

    def replicated_buffers(self) -> set[str]:
        """Return the keys of the buffers for which the lowest rank's copy can stand for all, as in DDP."""
        buffers = self.buffers()
        sharded = buffers and any(
            isinstance(item, Tensor) and is_sharded(item) for item in self.state.values()
        )
        split = buffers_of_split_layers(self.module) if sharded and not self.collective else ()
        return {name for name, buffer in buffers.items() if id(buffer) not in split}

    def _renamed(self, named: Iterable[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
        """Return the keys in the state dict of those tensors that it has under none of their own names.

        A wrapper such as Fabric's leaves its own attribute out of `state_dict()`, but not out of
        `named_parameters()`.
        """
        if self._has_default_state_dict or self.collective:
            return []
        named = list(named)
        listed = {id(tensor) for name, tensor in named if name in self.state}
        absent = {memory_of(tensor): tensor for _, tensor in named if id(tensor) not in listed}
        entries = (
            [(key, item) for key, item in self.state.items() if isinstance(item, Tensor)] if absent else []
        )
        return [(key, absent[memory]) for key, item in entries if (memory := memory_of(item)) in absent]

    def parameters(self) -> Iterator[tuple[Tensor, list[str]]]:
        """Yield each parameter with its names: one name, or all that an FSDP1 flat parameter holds.

        A parameter is yielded once for each place that has it, and first with its key in the state dict.
        """
        named = list(self.module.named_parameters(remove_duplicate=False))
        for key, parameter in self._renamed((self.unwrap(name), parameter) for name, parameter in named):
            yield parameter, [key]
        for name, parameter in named:
            inner = torch_private.flat_parameter_names(parameter)
            owner = name[: name.rfind(".") + 1]
            yield (
                parameter,
                [self.unwrap(n) for n in ([name] if inner is None else [owner + n for n in inner])],
            )
