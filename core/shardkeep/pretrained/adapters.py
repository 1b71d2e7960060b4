"""Asks PEFT which tensors and which configuration make up an adapter folder."""

import copy
import json
import os
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardkeep.errors import CheckpointError, StateMismatchError, bullets
from shardkeep.planner.transforms import Views
from shardkeep.pretrained.models import Model, is_peft
from shardkeep.pretrained.tracing import recorded, traced
from shardkeep.tensors import torch_private
from shardkeep.tensors.shards import local_of

_PREFIX = "base_model.model."
"""What precedes each key in an adapter folder. A `PeftModel` has it in its own keys too."""
_COMPARED = ("peft_type", "lora_alpha", "use_rslora", "alpha_pattern")
"""The settings that change what an adapter computes, but not its shapes."""
_INDEPENDENT_OF_THE_BASE = (True, False, "gaussian", "orthogonal")
_from_adapters: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


def active_adapter(model: Model) -> str:
    names: list[str] = (model.outer if is_peft(model.outer) else model.adapter_layers[0]).active_adapters
    return names[0]


def require_unmerged(model: Model) -> None:
    if any(layer.merged for layer in model.adapter_layers):
        raise StateMismatchError(
            "The model's adapter is merged into its base weights, so a load of either would corrupt the "
            "other. Call unmerge_adapter() first."
        )


def to_published(model: Model, views: Views) -> Views:
    """Return what `save_pretrained` writes for the active adapter, given views under the model's keys."""
    from peft import get_peft_model_state_dict

    name = active_adapter(model)
    twin: Any = torch_private.without_wrappers(model.outer)
    # With a tensor-parallel plan, PEFT would gather the tensors. With a Hub name, it would go online.
    for module in twin.modules():
        vars(module).pop("_tp_info", None)
        for attribute in filter(vars(module).get, ("peft_config", "_peft_config")):
            vars(module)[attribute] = {
                **vars(module)[attribute],
                name: _offline(model.outer.peft_config[name]),
            }
    try:
        with warnings.catch_warnings(action="ignore"):
            made = recorded(get_peft_model_state_dict(twin, traced(views), name))
    except Exception as error:
        kind = type(model.outer.peft_config[name]).__name__
        raise CheckpointError(
            f"PEFT's conversion of an adapter with a {kind} cannot be applied: {error}. Use PEFT's own "
            'methods, or pass options={"library_layout": False} for the keys of state_dict().'
        ) from error
    return made if is_peft(model.outer) else {_PREFIX + key: view for key, view in made.items()}


def configuration(model: Model) -> dict[str, Any]:
    """Return the contents of adapter_config.json."""
    config = model.outer.peft_config[active_adapter(model)]
    document: dict[str, Any] = json.loads(json.dumps(config.to_dict(), default=sorted))
    document["inference_mode"] = True
    document["base_model_name_or_path"] = (
        config.base_model_name_or_path or vars(model.base).get("name_or_path") or None
    )
    if config.task_type is None:
        kind = type(model.plain)
        document["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return document


def warn_of_omissions(model: Model, exported: set[str]) -> None:
    """Warn if an adapter folder with the `exported` keys leaves out anything that may have been trained."""
    name = active_adapter(model)
    if others := [other for other in model.outer.peft_config if other != name]:
        warnings.warn(
            f"The export has only the adapter {name!r}. For each of {others}, call set_adapter and export "
            "to another folder.",
            stacklevel=2,
        )
    trained = (keys[0] for parameter, keys in model.live.parameters() if parameter.requires_grad)
    base = set(model.base_keys.values())
    if left := [key for key in trained if key in base and key not in exported]:
        warnings.warn(
            "An adapter folder has no place for these trainable weights of the base model. Name them in "
            f"modules_to_save, or export the result of merge_and_unload().{bullets(left[:20])}",
            stacklevel=2,
        )


def warn_of_other_settings(model: Model, saved: Mapping[str, Any]) -> None:
    """Warn if the adapter_config.json that is `saved` scales the adapter differently from the model."""
    live = configuration(model)
    for name in _COMPARED:
        if name in saved and (saved[name] or None) != (live.get(name) or None):
            warnings.warn(
                f"The adapter was saved with {name}={saved[name]!r}, but the model has {live.get(name)!r}.",
                stacklevel=2,
            )


def note_base_keys(model: Model, keys: set[str]) -> None:
    """Remember which of the base model's tensors, such as embeddings, an adapter folder has replaced."""
    _from_adapters[model.outer] = keys


def warn_if_overwriting_adapter(model: Model, keys: Iterable[str]) -> None:
    if lost := sorted(_from_adapters.pop(model.outer, set()).intersection(keys)):
        warnings.warn(
            "The base model replaces these tensors, which were loaded from an adapter folder. Load the "
            f"adapter again.{bullets(lost)}",
            stacklevel=2,
        )


def initialize(model: Model, empty: Collection[int]) -> None:
    """Initialise each LoRA whose new tensors have their `id` in `empty`, unless that needs the base model."""
    for name, config in model.outer.peft_config.items():
        method = getattr(config, "init_lora_weights", None)
        for layer in model.adapter_layers if method in (True, "gaussian") else ():
            parts = (part for key, part in layer.named_parameters() if name in key.split("."))
            if hasattr(layer, "reset_lora_parameters") and all(id(part) in empty for part in parts):
                layer.reset_lora_parameters(name, method)


def warn_if_derived_from_base(model: Model) -> None:
    """Warn, in a load of the base model, if the adapter was initialised from the weights that it had."""
    config = model.outer.peft_config[active_adapter(model)]
    derived = getattr(config, "init_lora_weights", True) not in _INDEPENDENT_OF_THE_BASE
    if derived or any(getattr(config, name, None) for name in ("use_dora", "trainable_token_indices")):
        warnings.warn(
            "This adapter was initialised from the base model's weights, which the load replaces. Load a "
            "trained adapter next, or load the base model before adding the adapter.",
            stacklevel=2,
        )


def untrained_copies(model: Model) -> dict[str, str]:
    """Return the original's key for each tensor of `modules_to_save` that still equals its original."""
    copies = {}
    for key in model.base_keys.values():
        head, found, tail = key.rpartition(".original_module.")
        for name in model.outer.peft_config if found else ():
            if _alike(model.state.get(twin := f"{head}.modules_to_save.{name}.{tail}"), model.state[key]):
                copies[twin] = key
    return copies


def _alike(twin: object, original: Tensor) -> bool:
    if not isinstance(twin, Tensor):
        return False
    one, other = local_of(twin), local_of(original)
    return one.is_meta or other.is_meta or torch.equal(one.to(other), other)


def _offline(config: Any) -> Any:
    """Return a copy of `config` that names its base model by a local folder, or not at all.

    PEFT reads the base model's config.json to see whether the embeddings were resized, and must be saved.
    """
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    config, name = copy.copy(config), config.base_model_name_or_path
    if name and not os.path.exists(os.path.join(name, "config.json")):
        try:
            cached = try_to_load_from_cache(name, "config.json")
        except HFValidationError:
            cached = None
        config.base_model_name_or_path = os.path.dirname(cached) if isinstance(cached, str) else None
    return config
