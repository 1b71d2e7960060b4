"""Restores structure that a checkpoint did not record, such as container types and key types.

DCP checkpoints need this most, since DCP's flattening loses both. The live state serves as the model.
"""

import copy
import warnings
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from shardkeep.planner.flat_keys import spells_integer
from shardkeep.planner.keys import Path, dotted
from shardkeep.state.flattening import flattens_to_nothing
from shardkeep.state.optimizer_naming import GROUPS, STATE
from shardkeep.state.tree import holds_live


def retype(saved: Any, live: Any) -> Any:
    """Return `saved` with the container types of `live`, such as namedtuple and defaultdict.

    Only containers that hold tensors need this: the others are saved as one value, with their types.
    """
    if not holds_live(saved):
        return saved
    if type(saved) is dict and isinstance(live, Mapping):
        items = {key: retype(item, live.get(key)) for key, item in saved.items()}
        return items if isinstance(live, OrderedDict) else _like(live, items)
    if type(saved) in (list, tuple) and isinstance(live, type(saved)) and len(live) == len(saved):
        return getattr(type(live), "_make", type(saved))(map(retype, saved, live))
    return saved


def _like(model: Mapping[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    if isinstance(model, defaultdict):
        return defaultdict(model.default_factory, items)
    return type(model)(items) if type(model) in (Counter, OrderedDict) else items  # type: ignore[call-arg, return-value]


def refit(saved: Any, live: Any, path: Path) -> Any:
    """Return `saved` with the key types, mapping types and empty dicts of `live`, reusing its leaves.

    Without this, a scheduler's integer milestones would load from DCP as strings, and never be reached.
    """
    if type(saved) is list:
        items = _refit_items(dict(enumerate(saved)), live if isinstance(live, list) else [], path)
        return list(items.values())
    if type(saved) is not dict:
        return saved
    if isinstance(live, list) and all(type(key) is int for key in saved):
        # The gaps in this list were empty dicts.
        items = _refit_items(saved, live, path)
        return [items.get(index, {}) for index in range(max(items, default=-1) + 1)]
    model = live if isinstance(live, Mapping) else {}
    keys = _original_keys(saved, model, path)
    items = {keys[text]: refit(item, model.get(keys[text]), (*path, text)) for text, item in saved.items()}
    items |= {
        key: copy.deepcopy(item)
        for key, item in model.items()
        if key not in items and flattens_to_nothing(item)
    }
    return _like(model, items)


def _refit_items(saved: dict[int, Any], live: list[Any], path: Path) -> dict[int, Any]:
    items = {i: refit(item, live[i] if i < len(live) else None, (*path, i)) for i, item in saved.items()}
    for index, item in enumerate(live):
        if index not in items and flattens_to_nothing(item) and (index == 0 or index - 1 in items):
            items[index] = copy.deepcopy(item)
    return items


def _original_keys(saved: dict[Any, Any], live: Mapping[Any, Any], path: Path) -> dict[Any, Any]:
    if not live and saved and all(map(spells_integer, saved)):
        warnings.warn(
            f"The keys of {dotted(path)} load as strings, such as {next(iter(saved))!r}. DCP does not record "
            "whether they were integers, and the live state has no key there to go by.",
            stacklevel=2,
        )
    known = {str(key): key for key in live}
    numbered = bool(live) and all(type(key) is int for key in live)
    return {
        text: known.get(str(text), int(text) if numbered and spells_integer(text) else text) for text in saved
    }


def nested_optimizer_paths(root: Path, paths: Sequence[Path]) -> dict[Path, Path]:
    """Map the leaves of an optimizer saved with `flatten_optimizer_state_dict=True` to nested paths.

    That layout has keys `param_groups.<name>.<field>` and `state.<name>.<field>`, each a single string.
    """
    depth = len(root)
    flat = [(path, str(path[depth]).partition(".")) for path in paths if len(path) > depth]
    if any(path[depth] == GROUPS for path, _ in flat):
        # Shardkeep's own DCP output has the nested layout too, so nothing needs to move.
        return {}
    moves: dict[Path, Path] = {}
    names = set()
    for path, (section, _, rest) in flat:
        if section == GROUPS and "." in rest:
            name, _, field = rest.rpartition(".")
            names.add(name)
            moves[path] = (*root, GROUPS, name, field, *path[depth + 1 :])
    for path, (section, _, rest) in flat if names else ():
        if section == STATE:
            words = rest.split(".")
            cut = next((n for n in range(len(words) - 1, 0, -1) if ".".join(words[:n]) in names), None)
            if cut:
                moves[path] = (*root, STATE, ".".join(words[:cut]), *words[cut:], *path[depth + 1 :])
    return moves
