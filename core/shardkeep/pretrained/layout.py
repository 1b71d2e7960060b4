"""Converts the tensors of a Hugging Face folder for the models in a state, or theirs for an export."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardkeep.errors import CheckpointError, StateMismatchError, bullets
from shardkeep.planner.keys import Path, dotted
from shardkeep.planner.transforms import Views
from shardkeep.planner.views import View
from shardkeep.pretrained import adapters, tables
from shardkeep.pretrained.models import Model, is_transformers, models_in
from shardkeep.state.modules import LiveModule
from shardkeep.tensors.memory import DTYPE_NAMES
from shardkeep.tensors.shards import memory_of

Modules = Iterable[tuple[Path, LiveModule]]

_ONCE_SAVED = ("rotary_emb.inv_freq", "position_ids")
"""Buffers that older versions of transformers saved, and that models now compute."""


@dataclass
class Imported:
    """A folder's tensors under the keys of a state, and the keys that the libraries let either side lack."""

    views: Views
    may_miss: set[str] = field(default_factory=set)
    may_be_extra: set[str] = field(default_factory=set)
    loaded_apart: set[str] = field(default_factory=set)
    """The keys in `may_miss` that another load fills: those of the base model, or those of its adapters."""


def for_load(modules: Modules, views: Views, details: Mapping[str, Any] | None) -> Imported:
    """Convert `views` for each model. With the reader's `details`, also warn of what does not fit well."""
    imported = Imported(views)
    with torch.inference_mode(False):
        for prefix, model in _models(modules):
            own, others = _below(prefix, imported.views)
            if model.is_whole_folder and not own:
                own, others = _below(prefix.removesuffix(model.prefix), imported.views)
            part = _import(model, own, details) if own else Imported({})
            imported.views = others | {prefix + key: view for key, view in part.views.items()}
            imported.may_miss.update(prefix + key for key in (*part.may_miss, *part.loaded_apart))
            imported.may_be_extra.update(prefix + key for key in part.may_be_extra)
            imported.loaded_apart.update(prefix + key for key in part.loaded_apart)
    return imported


def for_export(modules: Modules, views: Views, *, warns: bool) -> tuple[Views, dict[str, Any]]:
    """Return `views` as `save_pretrained` would write them, and attachments for the format."""
    with torch.inference_mode(False):
        for prefix, model in _models(modules):
            own, others = _below(prefix, views)
            if model.is_whole_folder and prefix == model.prefix:
                _require_no_later_weights(others)
                views, prefix = own, ""
            if prefix and own and warns:
                warnings.warn(
                    f"The export has the {type(model.base).__name__} under the prefix {prefix!r}, where "
                    "from_pretrained does not look for it. To export that model, save it alone.",
                    stacklevel=2,
                )
            if model.has_adapters and not prefix:
                views = adapters.to_published(model, views)
                if warns:
                    adapters.warn_of_omissions(model, {key for v in views.values() for key in v.sources})
                return views, {"adapter_config": adapters.configuration(model)}
            if not model.has_adapters and _has_table(model):
                published = tables.to_published(model.plain, own)
                views = others | {prefix + key: view for key, view in published.items()}
    return views, {}


def require_fit(modules: Modules, views: Views, may_miss: Callable[[str], bool]) -> None:
    """Raise unless `views` has the tensors of the modules' state dicts, but for a PEFT model's base."""
    problems = []
    for _, live in modules:
        tensors = {key: item for key, item in live.state.items() if isinstance(item, Tensor)}
        filled = {memory_of(tensors[key]) for key in tensors.keys() & views.keys()}
        bases = {m.prefix + key for m in models_in(live) if m.has_adapters for key in m.base_keys.values()}
        for key, tensor in tensors.items():
            if key in views and views[key].shape != tensor.size():
                problems.append(
                    f"{key} has shape {tuple(tensor.size())}, but was saved with {views[key].shape}"
                )
            elif key not in views and not (may_miss(key) or key in bases or memory_of(tensor) in filled):
                problems.append(f"missing from the checkpoint: {key}")
    if problems:
        raise StateMismatchError(
            "The checkpoint does not fit the model, so nothing was written. Check subtree, and that the "
            f"model has the class and the sizes that were trained.{bullets(problems[:20])}"
        )


def _require_no_later_weights(views: Views) -> None:
    if views:
        raise CheckpointError(
            "An export holds only the first stage of a SentenceTransformer, and a later one has weights too. "
            f"Use the model's own save().{bullets(list(views))}"
        )


def _models(modules: Modules) -> Iterator[tuple[str, Model]]:
    """Yield each model with what precedes its keys in the state."""
    for path, live in modules:
        for model in models_in(live):
            yield (f"{dotted(path)}." if path else "") + model.prefix, model


def _below(prefix: str, views: Views) -> tuple[Views, Views]:
    """Return the views whose keys start with `prefix`, without it, and the other views."""
    own = {key.removeprefix(prefix): view for key, view in views.items() if key.startswith(prefix)}
    return own, {key: view for key, view in views.items() if not key.startswith(prefix)}


def _has_table(model: Model) -> bool:
    # A quantizer replaces the table with steps that compute.
    return is_transformers(model.base) and getattr(model.base, "hf_quantizer", None) is None


def _import(model: Model, views: Views, details: Mapping[str, Any] | None) -> Imported:
    if not model.has_adapters:
        return _import_base(model, views)
    base = set(model.base_keys.values())
    if views.keys() <= model.state.keys() and not views.keys() <= base and base <= views.keys():
        return Imported(views)
    adapters.require_unmerged(model)
    if (adapter := _import_adapter(model, views)) is not None:
        if details is not None:
            adapters.warn_of_other_settings(model, details.get("adapter", {}))
            adapters.note_base_keys(model, base.intersection(adapter.views))
        return adapter
    imported = _import_base(model, views)
    copies = {twin: key for twin, key in adapters.untrained_copies(model).items() if key in imported.views}
    imported.views |= {twin: imported.views[key] for twin, key in copies.items()}
    imported.loaded_apart = model.state.keys() - base - imported.views.keys()
    if details is not None:
        adapters.warn_if_derived_from_base(model)
        adapters.warn_if_overwriting_adapter(model, imported.views)
    return imported


def _import_adapter(model: Model, views: Views) -> Imported | None:
    """Return the tensors of an adapter folder under the model's keys, or None if `views` are no adapter."""
    tensors = {key: item for key, item in model.state.items() if isinstance(item, Tensor)}
    live = {
        key: View.of(key, DTYPE_NAMES.get(t.dtype, "uint8"), tuple(t.size())) for key, t in tensors.items()
    }
    keys: dict[str, str] = {}
    with suppress(CheckpointError):
        published = adapters.to_published(model, live).items()
        keys = {name: view.sources[0] for name, view in published if view == live[view.sources[0]]}
    base = set(model.base_keys.values())
    if not any(name in views and key not in base for name, key in keys.items()):
        return None
    # With resized embeddings, PEFT stores a module of `modules_to_save` twice, and reads the shorter name.
    repeats = {
        name
        for name in views
        if ".modules_to_save." in name and name.replace(".modules_to_save", "") in views
    }
    converted = {name if name in repeats else keys.get(name, name): view for name, view in views.items()}
    apart = model.state.keys() - converted.keys() - (set(keys.values()) - base)
    return Imported(converted, may_be_extra=repeats, loaded_apart=apart)


def _import_base(model: Model, views: Views) -> Imported:
    keys = model.base_keys
    if not is_transformers(model.base):
        return Imported({keys.get(key, key): view for key, view in views.items()})
    if _has_table(model):
        views = _best_fit(model, views)
    views = views | _untied_copies(model, views)
    base = model.base
    optional = [
        *(base._keys_to_ignore_on_load_missing or ()),
        *map(re.escape, base._keys_to_ignore_on_save or ()),
    ]
    buffers = [name for name, _ in base.named_buffers()]
    ignored = [*(base._keys_to_ignore_on_load_unexpected or ())]
    ignored += [rf"(^|\.){re.escape(end)}$" for end in _ONCE_SAVED if any(b.endswith(end) for b in buffers)]
    return Imported(
        {keys.get(key, key): view for key, view in views.items()},
        {keys[key] for key in _matching(optional, keys.keys() - views.keys())},
        _matching(ignored, views.keys() - keys.keys()),
    )


def _best_fit(model: Model, views: Views) -> Views:
    """Return `views` converted by the model's table, unless they already fit the model better."""

    def fitting(candidates: Views) -> int:
        live = ((model.state.get(model.base_keys.get(key, "")), view) for key, view in candidates.items())
        return sum(isinstance(tensor, Tensor) and tensor.size() == view.shape for tensor, view in live)

    try:
        converted = tables.to_model(model.plain, views, model.base_keys)
    except StateMismatchError:
        if fitting(views) < len(views):
            raise
        return views
    return converted if fitting(converted) >= fitting(views) else views


def _untied_copies(model: Model, views: Views) -> Views:
    """Return a view for each key that the folder omits as tied, and that has memory of its own.

    `to_empty` and pipeline stages separate tied tensors.
    """
    groups: dict[str, list[str]] = {}
    for key, source in getattr(model.base, "all_tied_weights_keys", {}).items():
        groups.setdefault(source, [source]).append(key)
    live = {
        key: model.state[model.base_keys[key]] for g in groups.values() for key in g if key in model.base_keys
    }
    copies = {}
    for group in groups.values():
        stored = [key for key in group if key in views]
        filled = {memory_of(live[key]) for key in stored if key in live}
        for key in group if stored else ():
            if key in live and key not in views and memory_of(live[key]) not in filled:
                copies[key] = views[stored[0]]
    return copies


def _matching(patterns: list[str], keys: Iterable[str]) -> set[str]:
    return {key for key in keys if any(re.search(pattern, key) for pattern in patterns)}
