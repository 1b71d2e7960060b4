"""Finds the submodules whose own load code must be given the saved tensors as new objects.

A lazy module creates its parameters as it loads, an observer resizes its buffers, and a parametrization
converts the keys of its older form. Only that code knows what it accepts. So it first runs on a copy of the
submodule whose tensors are on the meta device, and a refusal still comes before any state changes.
"""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from shardkeep.planner.keys import Path, dotted
from shardkeep.state.modules import LiveModule
from shardkeep.state.saved import Saved, SavedLeaf
from shardkeep.tensors.memory import DTYPES
from shardkeep.tensors.shards import is_sharded
from shardkeep.tensors.torch_private import EXTRA_STATE, module_metadata, set_module_metadata

_MAX_COPIED = 256 << 20
"""The most bytes of one module's tensors that are read into new memory although they would fit in place."""


def adapting_parts(
    live: LiveModule, saved: Saved, path: Path, may_miss: Callable[[str], bool], changed: set[str]
) -> Iterator[tuple[str, dict[str, Path]]]:
    """Yield the key prefix of each submodule that is given new tensors, and its saved paths by key.

    `changed` has the prefixes of the submodules that were saved with another version.
    """
    if live.collective or live.loads_by_default or (root := saved.locate(path) if path else ()) is None:
        return
    parts, foreign = live.parts_with_load_code(), live.parts_with_foreign_load_code()
    if not parts and not foreign:
        return
    leaves = saved.under(root) if root else saved.leaves.items()
    # Settle the usual case quickly: the same keys in the same order, with the same shapes.
    if (
        not foreign
        and not changed
        and len(leaves) == len(live.state)
        and all(
            at[-1] == name and (not isinstance(item, Tensor) or _has_shape(item, leaf))
            for (at, leaf), (name, item) in zip(leaves, live.state.items(), strict=True)
        )
    ):
        return

    def owner(name: str) -> str | None:
        prefixes = (name[: end + 1] for end in range(len(name) - 1, -1, -1) if name[end] == ".")
        return next((prefix for prefix in chain(prefixes, [""]) if prefix in parts), None)

    stored: dict[str, Path] = {}
    for at, _ in leaves:
        # A container or a tensor subclass is saved as several leaves below one key.
        top = at[: len(root) + 1]
        at = top if top[-1] in live.state else at
        stored[live.unwrap(dotted(at[len(root) :]))] = at
    tensors = {n: t for n, t in live.state.items() if isinstance(t, Tensor) and not n.endswith(EXTRA_STATE)}
    misfits = [name for name, tensor in tensors.items() if not _fits(tensor, stored.get(name), saved)]
    suspects = {owner(name) for name in misfits if not may_miss(dotted((*path, name)))}
    suspects.update(name[: name.rfind(".") + 1] for name in stored.keys() - live.state.keys())
    tried = suspects.union(changed).intersection(parts)
    taken: list[str] = []
    room = _MAX_COPIED
    for prefix in sorted(tried.union(foreign), key=lambda prefix: len(prefix or "")):
        assert prefix is not None
        if prefix.startswith(tuple(taken)):
            continue
        below = {name[len(prefix) :]: at for name, at in stored.items() if name.startswith(prefix)}
        items = {name[len(prefix) :]: item for name, item in live.state.items() if name.startswith(prefix)}
        # Foreign code may read a tensor's earlier value, or keep it, so it gets new tensors even if all fit.
        if (size := _size_if_alike(items, below, saved)) is not None and size <= room:
            room -= size
        elif prefix in tried and below:
            # Only tensors are tried. For any other key that it has now, the copy gets its own value.
            unchanged = {name for name in below if name in items and prefix + name not in tensors}
            notes = {live.unwrap(f"{name}.".lstrip(".")): notes for name, notes in live.metadata.items()}
            versions = {n[len(prefix) : -1]: its for n, its in notes.items() if n.startswith(prefix)}
            if not _accepts(parts[prefix], below, unchanged, versions, saved):
                continue
        else:
            continue
        taken.append(prefix)
        yield prefix, below


def _size_if_alike(items: Mapping[str, Any], stored: Mapping[str, Path], saved: Saved) -> int | None:
    """Return the bytes of the tensors, if the saved keys are the live ones and each tensor fits exactly."""
    if items.keys() != stored.keys() or not all(at in saved.leaves for at in stored.values()):
        return None
    entries = {name: saved.leaves[at].entry for name, at in stored.items()}
    alike = all(
        type(item) in (Tensor, nn.Parameter)
        and not item.is_meta
        and (DTYPES.get(entries[name].dtype), entries[name].shape) == (item.dtype, item.shape)
        for name, item in items.items()
        if isinstance(item, Tensor)
    )
    return sum(entry.nbytes for entry in entries.values()) if alike else None


def _fits(live: Tensor, at: Path | None, saved: Saved) -> bool:
    return at is not None and (at not in saved.leaves or _has_shape(live, saved.leaves[at]))


def _has_shape(live: Tensor, leaf: SavedLeaf) -> bool:
    return not nn.parameter.is_lazy(live) and leaf.entry.shape == live.size()


def _accepts(
    part: nn.Module, stored: Mapping[str, Path], unchanged: set[str], metadata: dict[str, Any], saved: Saved
) -> bool:
    """Whether a copy of `part` loads tensors of the saved shapes, with no key missing or left over."""
    held = [
        item
        for module in part.modules()
        for item in chain(module.parameters(False), module.buffers(False), vars(module).values())
        if isinstance(item, Tensor)
    ]
    if any(is_sharded(tensor) or tensor.is_meta for tensor in held):
        return False

    def sample(at: Path) -> Any:
        entry = saved.leaves[at].entry
        if entry.kind == "value":
            return saved.value(saved.leaves[at])
        return torch.empty(entry.shape, dtype=DTYPES[entry.dtype], device="meta")

    # The module's code may raise anything, for a mismatch or because it needs data.
    try:
        with warnings.catch_warnings(action="ignore"):
            trial = copy.deepcopy(part, {id(tensor): _on_meta(tensor) for tensor in held})
            state = nn.Module.state_dict(trial)
            given = {name: state[name] if name in unchanged else sample(at) for name, at in stored.items()}
            state.clear()
            state.update(given)
            set_module_metadata(state, module_metadata(state) | copy.deepcopy(metadata))
            nn.Module.load_state_dict(trial, state)
    except Exception:
        return False
    return True


def _on_meta(tensor: Any) -> Any:
    if nn.parameter.is_lazy(tensor):
        lazy: Any = type(tensor)
        return lazy(requires_grad=tensor.requires_grad, device="meta", dtype=tensor.dtype)
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
