"""Decides the layout that a save or a conversion writes, from `transforms` and the models' libraries."""

import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import msgspec
from msgspec.structs import replace
from torch import nn

from shardkeep.errors import CheckpointError, bullets
from shardkeep.interfaces.format import Reader
from shardkeep.operations.session import Session
from shardkeep.planner.casting import casts
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path, dotted
from shardkeep.planner.relayout import tensors_of, views_of
from shardkeep.planner.transforms import Resize, Transform, Views, apply_transforms, invert
from shardkeep.planner.views import View
from shardkeep.pretrained.configured import model_of
from shardkeep.pretrained.layout import for_export, for_load, require_fit
from shardkeep.pretrained.precision import declared_float32
from shardkeep.state.modules import LiveModule

_MAX_CONFIG = 64 << 20
Modules = Sequence[tuple[Path, LiveModule]]
_Changes = dict[str, View | None]
"""Views by key. None stands for the tensor that already has that key, which keeps a message short."""


def is_published(session: Session) -> bool:
    """Whether the session's checkpoint has the layout of the model's library."""
    return session.format.pretrained and bool(session.options["library_layout"])


def plan_export(
    session: Session, catalog: Catalog, modules: Modules, transforms: Sequence[Transform]
) -> tuple[Views | None, dict[str, Any]]:
    """Collective: return the views that a save writes, or None for its tensors, and more attachments."""
    if not session.format.pretrained:
        if transforms:
            raise CheckpointError(
                f"The {session.format_name} format stores a state as it is. Give transforms to the load, "
                "to convert, or to a Hugging Face export."
            )
        return None, {}
    original, ties = views_of(catalog)
    rank = session.operation.rank
    changes: _Changes = {}
    attachments: dict[str, Any] = {}
    # A pipeline stage knows only its own modules. So one rank of each stage converts, and rank 0 merges.
    tensors = tensors_of(catalog)
    if any(catalog.holders(entry)[0][0] == rank for entry in tensors.values()):
        held = {key: original[key] for key, entry in tensors.items() if catalog.holds(entry, rank)}
        if is_published(session):
            held, attachments = for_export(modules, held, warns=True)
        changes = {key: None if view == original.get(key) else view for key, view in held.items()}
    merged = session.operation.agree(msgspec.msgpack.encode(changes), _merge)
    views = {
        key: view or original[key] for key, view in msgspec.msgpack.decode(merged, type=_Changes).items()
    }
    views = apply_transforms(invert(transforms), views, ties)
    _warn_of_stale_config(session, transforms)
    return None if views == original else views, attachments


def _warn_of_stale_config(session: Session, transforms: Sequence[Transform]) -> None:
    resizes = any(isinstance(transform, Resize) for transform in transforms)
    if resizes and session.format.pretrained and session.operation.rank == 0:
        warnings.warn(
            f"Resize does not change config.json. If {session.store.uri} gets one, set sizes such as "
            "vocab_size in it to those of the resized tensors.",
            stacklevel=2,
        )


def _merge(messages: list[bytes]) -> bytes:
    parts = (msgspec.msgpack.decode(message, type=dict[str, msgspec.Raw]) for message in messages)
    return msgspec.msgpack.encode({key: view for part in parts for key, view in part.items()})


def modules_of(model: object, session: Session) -> Modules:
    """Return the `model` of a conversion: a module, or the one that a folder's config.json describes."""
    if model is None:
        return []
    if not isinstance(model, nn.Module):
        with closing(session.open_store(model)) as store:  # type: ignore[arg-type]
            try:
                config = json.loads(store.read("config.json", limit=_MAX_CONFIG))
            except ValueError as error:
                raise CheckpointError(f"{store.where('config.json')} is not valid: {error}.") from None
            model = model_of(config, store.uri)
    live = LiveModule(model)
    if live.collective:
        raise CheckpointError("model is wrapped in FSDP1. Give one without, such as one on the meta device.")
    live.read()
    return [((), live)]


def plan_conversion(
    source: Session,
    target: Session,
    catalog: Catalog,
    modules: Modules,
    transforms: Sequence[Transform],
    *,
    is_partial: bool,
) -> tuple[Views | None, dict[str, Any]]:
    """Return the views that a conversion writes, or None for its tensors, and more attachments.

    `is_partial` says that the caller has chosen some keys, so that a model's other keys are not missed.
    """
    if not modules and not transforms:
        return None, {}
    original, ties = views_of(catalog)
    views, attachments = apply_transforms(transforms, original, ties), dict[str, Any]()
    if not modules:
        _warn_of_stale_config(target, transforms)
    optional: set[str] = set()
    if modules and is_published(source):
        imported = for_load(modules, views, None)
        views, optional = imported.views, imported.may_miss
    require_fit(modules, views, lambda key: is_partial or key in optional)
    if modules and is_published(target):
        views, attachments = for_export(modules, views, warns=False)
    return None if views == original else views, attachments


def with_declared_dtypes(
    reader: Reader,
    source: Session,
    options: Mapping[str, Any],
    modules: Modules = (),
    subtree: str | None = None,
) -> Catalog:
    """Return the reader's catalog, marking the tensors that their model keeps in float32.

    Without `modules`, the model is the one that a Hugging Face folder's config.json names.
    """
    catalog = reader.catalog
    exact = [entry for entry in catalog.entries if entry.dtype == "float32"]
    if options["dtype"] not in ("float16", "bfloat16") or not exact:
        return catalog
    if not modules and source.format.pretrained and (config := reader.attachments().get("config")):
        try:
            live = LiveModule(model_of(config, source.store.uri))
        except CheckpointError:
            _warn_if_deliberate(catalog, exact, options)
        else:
            live.read()
            modules, subtree = [((), live)], None
    if not modules or not (declared := declared_float32(modules[0][1])):
        return catalog
    prefix = f"{subtree}." if subtree else ""
    views = {key.removeprefix(prefix): view for key, view in views_of(catalog)[0].items()}
    if source.format.pretrained:
        views = for_load(modules, views, None).views
    tensors = tensors_of(catalog)
    kept = {
        tensors[name].path: declared[key]
        for key in declared.keys() & views.keys()
        for name in views[key].sources
    }
    entries = [
        replace(entry, keep_float32=kept[entry.path])
        if entry.path in kept and entry.dtype == "float32"
        else entry
        for entry in catalog.entries
    ]
    return replace(catalog, entries=entries)


def _warn_if_deliberate(catalog: Catalog, exact: Sequence[Entry], options: Mapping[str, Any]) -> None:
    """Warn of converting the few float32 tensors of a folder whose model cannot be asked."""
    if 2 * sum(entry.nbytes for entry in exact) < sum(entry.nbytes for entry in catalog.entries):
        converted = casts(catalog.entries, options)
        if keys := [dotted(entry.path) for entry in exact if entry.path in converted]:
            warnings.warn(
                "The folder has only these tensors in float32, and no installed library says whether they "
                f"must stay so. They are converted, unless keep_dtype names them.{bullets(keys[:20])}",
                stacklevel=2,
            )
