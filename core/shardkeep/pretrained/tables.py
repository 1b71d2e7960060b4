"""Applies a transformers model's table of weight conversions, in either direction."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import deepcopy
from importlib.util import find_spec
from typing import Any

from shardkeep.errors import StateMismatchError
from shardkeep.planner.transforms import Views
from shardkeep.pretrained.tracing import Traced, recorded, traced

_CONVERSIONS = "transformers.core_model_loading"
"""The module that transformers 5 added. Before that, a table could only rename."""


def to_model(model: Any, views: Views, keys: Collection[str]) -> Views:
    """Convert published tensors to the `keys` of `model`. One that leads to no such key stays as it is."""
    if not find_spec(_CONVERSIONS):
        return _without_clashes(model, ((_renamed_to_model(model, key, keys), v) for key, v in views.items()))
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    table = get_model_conversion_mapping(model)
    renamings = [row for row in table if isinstance(row, loading.WeightRenaming)]
    converters = [row for row in table if isinstance(row, loading.WeightConverter)]
    by_pattern = {pattern: row for row in converters for pattern in row.source_patterns}
    present, prefix = dict.fromkeys(keys, True), model.base_model_prefix
    results = []
    groups: dict[str, Any] = {}
    # A converter stacks its inputs in the order in which it gets them, so numbers must sort as numbers.
    for key in sorted(views, key=loading.dot_natural_key):
        new, pattern = loading.rename_source_key(key, renamings, converters, prefix, present)
        if new not in present:
            results.append((key, views[key]))
        elif pattern is None:
            results.append((new, views[key]))
        else:
            if new not in groups:
                groups[new] = deepcopy(by_pattern[pattern])
            groups[new].add_tensor(new, key, pattern, Traced(views[key]))
    for new, converter in groups.items():
        _require_consecutive(sorted(converter.layer_targets[new], key=loading.dot_natural_key), new)
        with _explained(model, f"to make {new}"):
            made = converter.convert(new, model=model, config=model.config)
            # transformers 5.0 also returns a record of errors.
            results += recorded(made[0] if isinstance(made, tuple) else made).items()
    return _without_clashes(model, iter(results))


def to_published(model: Any, views: Views) -> Views:
    """Convert tensors under the keys of `model` to the layout that `save_pretrained` writes."""
    omitted = getattr(model, "_keys_to_ignore_on_save", None) or ()
    views = {key: view for key, view in views.items() if key not in omitted}
    if not find_spec(_CONVERSIONS):
        return _without_clashes(model, ((_renamed_to_published(model, key), v) for key, v in views.items()))
    from transformers.core_model_loading import revert_weight_conversion

    with _explained(model, "for an export"):
        return recorded(revert_weight_conversion(model, traced(views)))


@contextmanager
def _explained(model: Any, purpose: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise StateMismatchError(
            f"The weight conversion of {type(model).__name__} cannot be applied {purpose}: {error}. To do "
            'without it, pass options={"library_layout": False}.'
        ) from error


def _require_consecutive(keys: list[str], target: str) -> None:
    """Raise if numbered inputs, such as experts, have a gap. A converter would renumber them."""
    forms = {tuple(key.split(".")) for key in keys}
    numbered = {at for at, words in enumerate(zip(*forms, strict=False)) if len(set(words)) > 1}
    for words in forms:
        for at in (at for at in numbered if words[at].isdigit() and int(words[at])):
            if (before := (*words[:at], str(int(words[at]) - 1), *words[at + 1 :])) not in forms:
                raise StateMismatchError(f"The checkpoint lacks {'.'.join(before)}, a part of {target}.")


def _without_clashes(model: Any, results: Iterator[tuple[str, Any]]) -> Views:
    views: Views = {}
    for key, view in results:
        if (first := views.setdefault(key, view)) is not view:
            raise StateMismatchError(
                f"The weight conversion of {type(model).__name__} makes {key} of both {first.sources[0]} "
                f'and {view.sources[0]}. To do without it, pass options={{"library_layout": False}}.'
            )
    return views


def _renamed_to_model(model: Any, key: str, keys: Collection[str]) -> str:
    new: str = model._fix_state_dict_key_on_load(key)[0]
    for pattern, replacement in model._checkpoint_conversion_mapping.items():
        new, count = re.subn(pattern, replacement, new)
        if count:
            break
    prefix = f"{model.base_model_prefix}."
    return next((name for name in (new, new.removeprefix(prefix), prefix + new) if name in keys), key)


def _renamed_to_published(model: Any, key: str) -> str:
    for pattern, replacement in model._checkpoint_conversion_mapping.items():
        # The pattern's text, without its anchor and its lookahead, is the published name.
        new, count = re.subn(replacement, re.sub(r"^\^|\(.*\)", "", pattern), key)
        if count:
            return new
    return key
