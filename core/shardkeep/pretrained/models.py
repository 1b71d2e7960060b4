"""Finds the transformers, diffusers and PEFT models in a module, and the keys that their libraries use."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from shardkeep.state.modules import LiveModule
from shardkeep.tensors import torch_private

_ORIGINALS = ("base_layer", "original_module", "token_adapter")
"""The attributes in which PEFT's layers keep the layer of the base model."""


def _loaded(module: str, name: str) -> tuple[type, ...]:
    """Return a library's class if it has been imported. If not, nothing can be an instance of it."""
    return (kind,) if (kind := getattr(sys.modules.get(module), name, None)) else ()


def is_transformers(module: object) -> bool:
    return isinstance(module, _loaded("transformers.modeling_utils", "PreTrainedModel"))


def is_peft(module: object) -> bool:
    return isinstance(module, _loaded("peft.peft_model", "PeftModel"))


@dataclass
class Model:
    """A model of one of the libraries, which is the whole of `live` or a submodule of it."""

    live: LiveModule
    prefix: str
    """What precedes the model's own keys in the state dict of `live`."""
    outer: Any
    """The model, or the `PeftModel` around it."""

    @cached_property
    def base(self) -> Any:
        base = self.outer.get_base_model() if is_peft(self.outer) else self.outer
        return torch_private.unwrapped(base)

    @property
    def has_adapters(self) -> bool:
        injected = is_transformers(self.outer) and getattr(self.outer, "peft_config", None)
        return is_peft(self.outer) or bool(injected and self.adapter_layers)

    @cached_property
    def adapter_layers(self) -> list[Any]:
        kinds = _loaded("peft.tuners.tuners_utils", "BaseTunerLayer")
        return [part for part in self.outer.modules() if isinstance(part, kinds)]

    @property
    def is_whole_folder(self) -> bool:
        """Whether the module is a `SentenceTransformer`, whose folder has this model at its top level."""
        library = type(torch_private.unwrapped(self.live.module)).__module__.partition(".")[0]
        return library == "sentence_transformers" and self.prefix.startswith("0.")

    @cached_property
    def state(self) -> dict[str, Any]:
        """The model's state dict."""
        items = self.live.state.items()
        return {key.removeprefix(self.prefix): item for key, item in items if key.startswith(self.prefix)}

    @cached_property
    def base_keys(self) -> dict[str, str]:
        """For each key that the base model has without adapters, its key in `state`."""
        if not self.has_adapters:
            return {key: key for key in self.state}
        named = self._submodules
        root = next(f"{name}.".lstrip(".") for name, part in named.items() if part is self.base)
        originals = {
            name: a for name, part in named.items() for a in _ORIGINALS if a in dict(part.named_children())
        }
        keys = {}
        for key in (key for key in self.state if key.startswith(root)):
            words = key.split(".")
            within = {at: a for at in range(len(words)) if (a := originals.get(".".join(words[:at])))}
            # Whatever a PEFT layer holds beside the original layer belongs to an adapter.
            if all(words[at] == attribute for at, attribute in within.items()):
                keys[".".join(w for at, w in enumerate(words) if at not in within).removeprefix(root)] = key
        return keys

    @cached_property
    def plain(self) -> Any:
        """The base model as its library builds it, with no wrappers and no adapters. Do not modify it."""
        plain = torch_private.without_wrappers(self.base, _ORIGINALS if self.has_adapters else ())
        # FSDP1 hides the parameters, of which a conversion needs the shapes.
        state, keys = self.state, self.base_keys
        vars(plain)["get_parameter"] = lambda key: state[keys[key]]
        return plain

    @cached_property
    def _submodules(self) -> dict[str, nn.Module]:
        # A wrapper comes before the module that it wraps, so the latter gets the name that they share.
        named = ((self.live.unwrap(f"{name}.".lstrip(".")), part) for name, part in self.live.submodules)
        return {
            name.removeprefix(self.prefix).removesuffix("."): part
            for name, part in named
            if name.startswith(self.prefix)
        }


def models_in(live: LiveModule) -> Iterator[Model]:
    """Yield the outermost models."""
    kinds = (
        *_loaded("transformers.modeling_utils", "PreTrainedModel"),
        *_loaded("diffusers.models.modeling_utils", "ModelMixin"),
        *_loaded("peft.peft_model", "PeftModel"),
    )
    above: tuple[str, ...] = ()
    for name, part in live.submodules if kinds else ():
        if not (prefix := f"{name}.".lstrip(".")).startswith(above) and isinstance(part, kinds):
            above += (prefix,)
            yield Model(live, live.unwrap(prefix), part)
