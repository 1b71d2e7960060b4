"""Matches the live state to a checkpoint, and lists what a load must do without changing the state."""

import copy
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from shardkeep.planner.dtypes import can_cast
from shardkeep.planner.keys import SUBCLASS, Part, Path, dotted
from shardkeep.planner.layouts import Mesh
from shardkeep.state import module_metadata, objects
from shardkeep.state.adapting import adapting_parts
from shardkeep.state.flattening import flattens_to_nothing
from shardkeep.state.forms import Former
from shardkeep.state.markers import RNG
from shardkeep.state.rebuilding import NOTHING, Allocator, Rebuilder, new_tensor
from shardkeep.state.refitting import refit, retype
from shardkeep.state.saved import Saved, SavedLeaf
from shardkeep.state.schedulers import Regrouping
from shardkeep.state.subclass_binding import SavedComposite, convert_into, plain_like
from shardkeep.state.tree import (
    Branch,
    ModuleNode,
    Node,
    OptimizerNode,
    OwnNode,
    StatefulNode,
    Value,
    call_with_note,
    holds_live,
    object_of,
    walk,
)
from shardkeep.tensors import torch_private
from shardkeep.tensors.memory import DTYPES
from shardkeep.tensors.shards import CompositeTensorError, LocalPart, Sharder, is_sharded, memory_of

Put = Callable[[Any], None]
"""A callback that replaces a live object with a new one, in the container that holds it."""


class TensorRead(Struct, gc=False):
    """A read request: a saved tensor, and this rank's part of the live tensor that receives it."""

    path: Path
    leaf: SavedLeaf
    local: LocalPart
    is_live: bool = False
    """Whether the tensor is the state's own, and not one that the load has created."""


class Action(Struct):
    """A call to make after the tensors have been read, such as a `load_state_dict`."""

    run: Callable[[], object]
    collective: bool = False
    last: bool = False
    """Whether it runs after all other actions, as restoring the random generators does."""


class Binding:
    """The plan of one rank's load: tensors to read (`reads`), calls to make (`actions`), and mismatches."""

    def __init__(
        self,
        saved: Saved,
        sharder: Sharder,
        bind_optimizer: Callable[["Binding", OptimizerNode, Path], None],
        may_miss: Callable[[str], bool],
    ) -> None:
        self.saved = saved
        self.reads: list[TensorRead] = []
        self.tied_pairs: list[tuple[TensorRead, TensorRead]] = []
        """Pairs of tensors that share memory in the state but were saved separately.

        Only the first is read.
        """
        self.actions: list[Action] = []
        self.missing: list[Path] = []
        self.defaulted: list[Path] = []
        """Keys that the checkpoint lacks and that keep their live value.

        They are reported, but are no error.
        """
        self.tied: list[Path] = []
        """Keys with no data of their own in the checkpoint, filled through a tensor that they are tied to."""
        self.cast: list[Path] = []
        self.problems: list[str] = saved.problems
        self.regroupings: dict[int, Regrouping] = {}
        """How parameter groups were reordered since the save, by `id` of the optimizer. Schedulers use it."""
        self._sharder = sharder
        self._may_miss = may_miss
        self._bind_optimizer = bind_optimizer
        self._by_memory: dict[Hashable, TensorRead] = {}
        self._adapted: set[Hashable] = set()
        """The memory of the tensors that a submodule's own load code fills."""
        self._former = Former()
        self._absent: list[tuple[Path, Hashable]] = []
        self._matched_by_key: list[tuple[Path, Path]] = []
        self._refilled: set[int] = set()
        self._updated: set[int] = set()
        self._in_state_dict = False
        self._has_inference_tensors = False

    def bind_root(self, root: Node) -> None:
        """Match the whole state tree to the checkpoint, filling in this object's lists."""
        with _outside_inference_mode():
            self._bind(root, (), lambda _: None)
        for path, memory in self._absent:
            covered = (memory in self._by_memory or memory in self._adapted) and self.saved.reader.tied(path)
            (self.tied if covered else self.missing).append(path)
        self._by_memory.clear()
        self._has_inference_tensors = torch.is_inference_mode_enabled() and any(
            shard.tensor.is_inference() for read in self.reads for shard in read.local.shards
        )
        if self._matched_by_key:
            # A key that matched only by its dotted form counts as missing if the saved path that it found
            # belongs to another live key.
            live = {path for path, _ in walk(root, ())}
            self.missing += [path for path, found in self._matched_by_key if found in live]

    def steps(self) -> deque[Callable[[], None]]:
        """Take the actions, and return them grouped into steps.

        The first step runs no collective, and each later step starts with an action that does.
        """
        runs: list[list[Action]] = [[]]
        # Clear the list: actions refer to this object, and the reference cycle would keep tensors alive.
        actions, self.actions = self.actions, []
        for action in sorted(actions, key=lambda action: action.last):
            if action.collective:
                runs.append([])
            runs[-1].append(action)
        inference_only = self._has_inference_tensors

        def perform(run: list[Action]) -> None:
            with nullcontext() if inference_only else _outside_inference_mode():
                for action in run:
                    action.run()

        return deque(partial(perform, run) for run in runs)

    def rebuild(
        self,
        found: Path,
        path: Path,
        allocator: Allocator,
        live: Mapping[Path, Node] | None = None,
        model: Any = None,
        *,
        as_saved: bool = True,
    ) -> Any:
        """Call `Rebuilder.build`, and add the new tensors to `reads`."""
        # The rebuilder refers to this object, and is not kept: the reference cycle would keep tensors alive.
        rebuilder = Rebuilder(self.saved, self._former, self._fill, self._composite)
        return rebuilder.build(found, path, allocator, live or {}, model, as_saved)

    def _locate(self, path: Path) -> Path | None:
        found = self.saved.locate(path)
        if found is not None and found != path:
            self._matched_by_key.append((path, found))
        return found

    def _bind(self, node: Node, path: Path, put: Put) -> None:
        if path in self.saved.kept:
            for _, leaf in self.saved.under(path):
                leaf.used = True
            return
        if isinstance(node, Tensor):
            self._bind_tensor(node, path)
        elif isinstance(node, Value) or self._was_saved_whole(node, path):
            if (value := self._replacement(node, path)) is not NOTHING:
                run = (
                    partial(put, value)
                    if self._in_state_dict
                    else partial(self._replace, object_of(node), value, put)
                )
                self.actions.append(Action(run))
        elif isinstance(node, Branch):
            self._bind_branch(node, path, put)
        elif isinstance(node, ModuleNode):
            self._bind_module(node, path)
        elif isinstance(node, OptimizerNode):
            self._bind_optimizer(self, node, path)
        elif isinstance(node, OwnNode):
            self._bind(node.inner, (*path, *node.below), partial(setattr, node.live, "value"))
        else:
            self._bind_stateful(node, path)

    def _was_saved_whole(self, node: Node, path: Path) -> bool:
        """Whether `node` has its tensors in dataclasses or namespaces, and was saved as one value.

        `allow_pickle` saves it that way.
        """
        if not path or not isinstance(node, Branch) or (node.record is None and holds_live(node.live)):
            return False
        leaf = self.saved.leaves.get(self.saved.locate(path) or ())
        return leaf is not None and leaf.entry.kind == "value"

    def _bind_tensor(self, tensor: Tensor, path: Path) -> None:
        leaf = self.saved.leaves.get(path)
        if leaf is None:
            found = self._locate(path)
            if found in self.saved.kept:
                return
            if found and (*found, SUBCLASS) in self.saved.leaves:
                self._composite(found, path).load_into(tensor)
                return
            if found and (*found, SUBCLASS) in self.saved.kept:
                return
            leaf = None if found is None else self.saved.leaves.get(found)
        try:
            if leaf is not None:
                leaf.used = True
                self._fill(tensor, path, leaf, is_live=True)
            elif local := self._sharder.split(tensor, path):
                self._absent.append((path, local.memory))
        except CompositeTensorError:
            if leaf is None:
                self.missing.append(path)
                return
            if leaf.has_gaps:
                self.problems.append(f"{dotted(path)} is a tensor subclass, which Resize cannot pad")
            # A plain tensor was saved. The subclass converts it, as it does in `load_state_dict`.
            plain = plain_like(tensor, DTYPES[leaf.entry.dtype] if leaf.entry.dtype else tensor.dtype)
            self._fill(plain, path, leaf)
            self.cast.append(path)
            self.actions.append(Action(partial(convert_into, tensor, plain)))

    def _composite(self, found: Path, path: Path) -> SavedComposite:
        return SavedComposite(
            self.saved, found, path, self._fill, lambda run: self.actions.append(Action(run))
        )

    def _fill(
        self,
        tensor: Tensor,
        path: Path,
        leaf: SavedLeaf,
        outer: Tensor | None = None,
        *,
        is_live: bool = False,
    ) -> None:
        """Add a request to read `leaf` into `tensor`, or record why the two do not fit.

        `outer` is the composite tensor, if `tensor` is one of its inner tensors.
        """
        local = (
            self._sharder.split(tensor, path)
            if outer is None
            else self._sharder.split_inner(tensor, path, outer)
        )
        if local is None:
            return
        entry = leaf.entry
        problem = None
        if entry.kind != "tensor":
            problem = "is a tensor, but was saved as a Python value"
        elif entry.shape != local.shape:
            problem = f"has shape {local.shape}, but was saved with shape {entry.shape}"
        elif entry.dtype != local.dtype and not can_cast(entry.dtype, local.dtype):
            problem = f"has dtype {local.dtype}, which cannot hold the saved {entry.dtype}"
        elif local.shards and torch_private.overlaps_itself(local.shards[0].tensor):
            problem = "is an expanded view, whose elements share memory: clone it first"
        if problem:
            self.problems.append(f"{dotted(path)} {problem}")
            return
        if entry.dtype != local.dtype:
            self.cast.append(path)
        if leaf.path != entry.path and leaf.reader.tied(leaf.path):
            self.tied.append(path)
        read = TensorRead(path, leaf, local, is_live)
        first = read if local.memory is None else self._by_memory.setdefault(local.memory, read)
        if first is read:
            self.reads.append(read)
        elif first.leaf.entry is not entry:
            self.tied_pairs.append((first, read))

    def _replacement(self, node: Node, path: Path) -> Any:
        """Return a new object built from what was saved at `path`, to replace the live `node`.

        If nothing was saved there, return NOTHING, and record the key as missing unless its absence is
        expected.
        """
        found = self._locate(path)
        live = dict(walk(node, ()))
        flattened = self.saved.catalog.flattened and not isinstance(node, Tensor)
        model = object_of(node)
        if found is not None:
            self._warn_if_gathered(found, path, live)
            value = self.rebuild(found, path, lambda at, entry: new_tensor(entry, live.get(at)), live, model)
            return refit(value, model, path) if flattened else retype(value, model)
        if flattened and flattens_to_nothing(model):
            return NOTHING
        if any(kept[: len(path)] == path for kept in self.saved.kept):
            return NOTHING
        # A checkpoint of only weights, such as a Hugging Face folder, leaves out extra state that is None.
        is_empty = model is None and str(path[-1]).endswith(torch_private.EXTRA_STATE)
        (self.defaulted if is_empty and self._has_only_tensors else self.missing).append(path)
        return NOTHING

    @cached_property
    def _has_only_tensors(self) -> bool:
        return all(entry.kind == "tensor" for entry in self.saved.catalog.entries)

    def _warn_if_gathered(self, found: Path, path: Path, live: Mapping[Path, Node]) -> None:
        """Warn if a tensor that was saved sharded will load whole, because no live tensor gives its sharding.

        A sharded job that gets whole tensors runs out of memory, or fails in its next step.
        """
        for at, leaf in self.saved.under(found) if self.saved.world_size > 1 else ():
            layout = leaf.reader.catalog.layouts[leaf.entry.layout]
            cut = layout.cuts if isinstance(layout, Mesh) else len(layout.boxes) > 1
            if cut and not isinstance(live.get(at[len(found) :]), Tensor):
                warnings.warn(
                    f"{dotted(path)} was saved sharded, and loads whole on every rank: the live state has no "
                    "tensor there to give the sharding. Create those tensors first. For an optimizer, put "
                    "the object in the state instead of its state_dict().",
                    stacklevel=2,
                )
                return

    def _replace(self, live: Any, value: Any, put: Put) -> None:
        value = objects.update_in_place(live, value, self._updated)
        # Update a list, dict or set in place, so that other references to it see the loaded contents.
        if type(live) is not type(value) or type(live) not in (list, dict, set) or id(live) in self._refilled:
            put(value)
        elif live is not value:
            self._refilled.add(id(live))
            live.clear()
            live.extend(value) if isinstance(live, list) else live.update(value)

    def _bind_children(self, children: dict[Part, Node], path: Path, changes: dict[Part, Any]) -> None:
        self.saved.expand_value((self.saved.catalog.flattened and self.saved.locate(path)) or path)
        for part, child in children.items():
            if isinstance(child, Tensor):
                self._bind_tensor(child, (*path, part))
            else:
                self._bind(child, (*path, part), partial(changes.__setitem__, part))

    def _bind_branch(self, node: Branch, path: Path, put: Put) -> None:
        changes: dict[Part, Any] = {}
        actions = len(self.actions)
        live, record, in_state_dict = node.live, node.record, self._in_state_dict
        children = dict(node.children)
        if record is not None:
            # The live record keeps its class, and may also load from a plain dict.
            del children[objects.TYPE]
            for _, leaf in self.saved.under(self.saved.locate((*path, objects.TYPE)) or ()):
                leaf.used = True
        self._bind_children(children, path, changes)
        if not isinstance(live, MutableMapping | list | deque | tuple):
            if any(map(_is_replaced, node.children.values())):
                self.problems.append(
                    f"{dotted(path) or 'the state'} is read-only, and holds values to replace"
                )
            return

        def update() -> None:
            if not isinstance(live, tuple):
                target = copy.copy(live) if in_state_dict else live
                keys = dict(zip(node.children, live, strict=False)) if isinstance(live, Mapping) else {}
                for part, value in changes.items():
                    target[keys.get(part, part)] = value
                if record is not None:
                    built = objects.build_record(type(record), dict(target), record)
                    put(built) if in_state_dict else self._replace(record, built, put)
                elif in_state_dict:
                    put(target)
            elif changes:
                items = [changes.get(index, item) for index, item in enumerate(live)]
                put(getattr(type(live), "_make", type(live))(items))

        if in_state_dict or record is not None or len(self.actions) > actions:
            self.actions.append(Action(update))

    @contextmanager
    def _within_state_dict(self) -> Iterator[None]:
        """Within this block, bind containers so that the load copies them and does not update them in place.

        `state_dict()` may return the object's own containers, which `load_state_dict` may clear before it
        reads its argument.
        """
        outer, self._in_state_dict = self._in_state_dict, True
        yield
        self._in_state_dict = outer

    def _bind_module(self, node: ModuleNode, path: Path) -> None:
        changes: dict[Part, Any] = {}
        children = dict(node.children)
        replacements = {}
        changed = module_metadata.restore(node.live, self.saved, path)
        for prefix, stored in adapting_parts(node.live, self.saved, path, self._may_miss, changed):
            children = {name: child for name, child in children.items() if not str(name).startswith(prefix)}
            adapted = (node.children.get(prefix + name) for name in stored)
            self._adapted.update(memory_of(child) for child in adapted if isinstance(child, Tensor))
            replacements[prefix] = {
                name: self.rebuild(
                    at,
                    (*path, prefix + name),
                    lambda _, entry: new_tensor(entry, None),
                    model=node.live.state.get(prefix + name),
                )
                for name, at in stored.items()
            }
        for name, child in list(children.items()):
            # Extra state is replaced and not filled in place, because its saved type or shape may differ.
            # So is a sparse tensor that `state_dict` has detached, which torch cannot resize.
            is_extra = str(name).endswith(torch_private.EXTRA_STATE) and not _fills_in_place(child)
            if is_extra or (
                node.live.detaches and isinstance(child, Tensor) and child.layout is not torch.strided
            ):
                del children[name]
                if (value := self._replacement(child, (*path, name))) is not NOTHING:
                    changes[name] = value
        with self._within_state_dict():
            self._bind_children(children, path, changes)

        def write() -> None:
            node.live.state.update({str(name): value for name, value in changes.items()})
            call_with_note(partial(node.live.write, replacements), path, "load_state_dict")

        self.actions.append(Action(write, node.live.collective))

    def _bind_stateful(self, node: StatefulNode, path: Path) -> None:
        inner = node.inner
        before = object_of(inner)
        if isinstance(inner, ModuleNode):
            before = inner.live.module
        state = [before]
        if _fills_in_place(inner) or (isinstance(inner, Branch) and self._is_absent_or_mixed(inner, path)):
            with self._within_state_dict():
                self._bind(inner, path, partial(state.__setitem__, 0))
        else:
            state[0] = self._replacement(inner, path)
        # A scheduler saved as per-rank state already has this rank's order of groups, so only a shared
        # scheduler is reordered.
        shared = isinstance(node.live, LRScheduler) and not self.saved.is_per_rank(path)
        shared = shared and self.saved.locate(path) is not None

        def load() -> None:
            if shared and (regrouping := self.regroupings.get(id(node.live.optimizer))):
                state[0] = regrouping.apply(state[0], before)
            call_with_note(partial(node.live.load_state_dict, state[0]), path, "load_state_dict")

        if state[0] is not NOTHING:
            self.actions.append(Action(load, node.collective, isinstance(node.live, RNG)))

    def _is_absent_or_mixed(self, inner: Branch, path: Path) -> bool:
        """Whether the saved subtree is absent, or merges the keys of several ranks (pipeline stages).

        Such a subtree cannot replace the object's state dict whole, so it is matched key by key.
        """
        found = self.saved.locate(path)
        if found is None:
            return True
        others = [
            at for at, leaf in self.saved.under(found) if self.saved.resized or not self.saved.was_held(leaf)
        ]
        catalog = self.saved.catalog
        if self.saved.resized:
            return len({catalog.entries[self.saved.leaves[at].index].holders for at in others}) > 1
        mine = len(self.saved.under(found)) - len(others)
        return mine > 0 and not set(others).isdisjoint(at for at, _ in walk(inner, found))


@contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """Leave inference mode for this block, because training cannot update a tensor created in that mode."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield


def _fills_in_place(node: Node) -> bool:
    """Whether `node` holds a sharded tensor or a stateful object, which a load cannot build anew."""
    return any(
        is_sharded(below) if isinstance(below, Tensor) else not isinstance(below, Value | Branch)
        for _, below in walk(node, ())
    )


def _is_replaced(node: Node) -> bool:
    """Whether a load replaces this node's object, and so has to assign to the container that holds it."""
    if isinstance(node, Branch) and node.record is not None and objects.is_mutable_record(node.record):
        return False
    if isinstance(node, Branch) and (isinstance(node.live, tuple) or node.record is not None):
        return any(map(_is_replaced, node.children.values()))
    return isinstance(node, Value)
