"""Builds new objects from a saved subtree, for the parts of a state that a load cannot fill in place."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import SUBCLASS, Path, dotted
from shardkeep.planner.merge import root_in
from shardkeep.state import objects, torch_composites
from shardkeep.state.forms import Former
from shardkeep.state.nesting import nest
from shardkeep.state.saved import Saved, SavedLeaf
from shardkeep.state.subclass_binding import SavedComposite, plain_like
from shardkeep.state.tree import Node, object_of
from shardkeep.tensors.memory import DTYPES, allocate
from shardkeep.tensors.shards import CompositeTensorError

Allocator = Callable[[Path, Entry], Tensor]
"""Returns the tensor to read a saved entry into, given the entry's path within the restored subtree."""

NOTHING: Any = object()
"""Means that nothing was saved at a path. None cannot mean that, because it is a valid saved value."""


@dataclass(frozen=True)
class Rebuilder:
    saved: Saved
    former: Former
    fill: Callable[[Tensor, Path, SavedLeaf], None]
    """Requests that a saved leaf be read into a tensor."""
    composite: Callable[[Path, Path], SavedComposite]
    """Returns the tensor subclass that is saved at the first path, for the state's second path."""

    def build(
        self,
        found: Path,
        path: Path,
        allocator: Allocator,
        live: Mapping[Path, Node],
        model: Any,
        as_saved: bool,
    ) -> Any:
        """Build the subtree saved at `found` as new objects for the state's `path`, or return NOTHING.

        Its tensors come from `allocator` and hold no data until the load reads them. Per-rank parts that
        keep their live value are taken from `live`. The classes of dataclasses, enums and the like are taken
        from `model`. With `as_saved`, new tensors get their saved `form`.
        """
        saved = self.saved
        leaves = saved.under(found)
        if not saved.resized:
            # Keep only the leaves that this rank saved: another rank's container may have had more keys.
            leaves = [(at, leaf) for at, leaf in leaves if saved.was_held(leaf)] or leaves
        tensors: dict[tuple[int, Path], Tensor] = {}
        built: list[tuple[Path, Any]] = []
        if roots := {at[:-1] for at, _ in leaves if at[-1] == SUBCLASS}:
            # A tensor subclass is built from its description, which also claims its inner tensors.
            roots = {root for root in roots if not root_in(roots, root[:-1])}
            leaves = [(at, leaf) for at, leaf in leaves if at[:-1] in roots or not root_in(roots, at)]
        for at, leaf in leaves:
            leaf.used = True
            if at[-1] == SUBCLASS:
                below = at[len(found) : -1]
                composite = self.composite(at[:-1], (*path, *below))
                like, entry = live.get(below), composite.entry()
                if composite.record.form.name in torch_composites.SPARSE:
                    # Only the device is needed, and a dense tensor of this shape might not fit in memory.
                    dense = new_tensor(Entry(at, entry.dtype, device=entry.device), like)
                else:
                    dense = allocator(below, entry)
                built.append((at[:-1], composite.build(dense, like)))
                continue
            if leaf.entry.kind == "value":
                built.append((at, saved.value(leaf)))
                continue
            source = (id(leaf.reader), leaf.entry.path)
            if source not in tensors:
                tensors[source] = allocator(at[len(found) :], leaf.entry)
                if as_saved and tensors[source] is not live.get(at[len(found) :]):
                    tensors[source] = self.former.formed(tensors[source], leaf.entry, leaf.reader)
                try:
                    self.fill(tensors[source], (*path, *at[len(found) :]), leaf)
                except CompositeTensorError:
                    # The allocator offered a live subclass, but a plain tensor was saved.
                    tensors[source] = plain_like(tensors[source], tensors[source].dtype)
                    self.fill(tensors[source], (*path, *at[len(found) :]), leaf)
            built.append((at, tensors[source]))
        for at in saved.kept:
            if at[: len(found)] == found and (node := live.get(at[len(found) :])) is not None:
                built.append((at, object_of(node)))
        value = nest(built, saved.containers, found) if built else NOTHING
        if any(saved.may_hold_objects(at, leaf) for at, leaf in leaves):
            try:
                return objects.Reviver(model).revive(value)
            except objects.CannotRebuild as problem:
                saved.problems.append(f"{dotted(path)} {problem}")
        return value


def new_tensor(entry: Entry, live: object) -> Tensor:
    """Allocate an uninitialised tensor for `entry`.

    It goes on the device of `live` if that is a tensor, else on the saved device type if this process has it,
    else on the CPU.
    """
    device = torch.device("cpu")
    if isinstance(live, Tensor) and not live.is_meta:
        device = live.device
    elif entry.device != "cpu":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is not None and accelerator.type == entry.device:
            device = accelerator
    if device.type == "cpu":
        return allocate(entry.shape, DTYPES[entry.dtype])
    return torch.empty(entry.shape, dtype=DTYPES[entry.dtype], device=device)
