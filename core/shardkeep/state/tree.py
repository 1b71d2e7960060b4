"""Walks the live state into a tree of nodes, which both saving and loading work from."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shardkeep.errors import CheckpointError
from shardkeep.planner.entries import Container
from shardkeep.planner.keys import Part, Path, dotted
from shardkeep.state import fsdp1, objects
from shardkeep.state.markers import RNG, PerRank, Trainable, share_key, share_of
from shardkeep.state.modules import LiveModule
from shardkeep.state.values import to_part
from shardkeep.state.zero import ZeroShare
from shardkeep.tensors import torch_private

_SCALARS = frozenset({int, float, str, bool, bytes, type(None)})
_SEQUENCES = (list, tuple, deque)


@dataclass(slots=True)
class Value:
    """An object with no tensor or stateful object inside. It is saved, and replaced, as a whole."""

    live: Any


@dataclass(slots=True)
class Branch:
    """A container whose items are saved and loaded one by one."""

    live: Any
    children: dict[Part, Node]
    record: Any = None
    """The dataclass instance or namespace, if `live` is the plain form of one."""


@dataclass(slots=True)
class ModuleNode:
    live: LiveModule
    children: dict[Part, Node] = field(default_factory=dict)


@dataclass(slots=True)
class OptimizerNode:
    live: Optimizer | ZeroShare
    raw: dict[str, Any]
    """Its `state_dict()`."""


@dataclass(slots=True)
class StatefulNode:
    """An object with `state_dict` and `load_state_dict` that is no module and no standard optimizer."""

    live: Any
    collective: bool
    inner: Node = field(default_factory=lambda: Value(None))
    """Its `state_dict()`."""


@dataclass(slots=True)
class OwnNode:
    """A subtree that each rank saves for itself: a `PerRank` or an `RNG`."""

    live: PerRank
    inner: Node
    below: Path = ()
    """The path of `inner` below that of this node. It is empty unless the `PerRank` has a group."""


Node = Tensor | Value | Branch | ModuleNode | OptimizerNode | StatefulNode | OwnNode


class StateTree:
    """The live state as a tree of nodes, with its modules, optimizers and `PerRank` markers listed.

    `state_dict` calls that run collectives are deferred to `steps`. The tree is complete once those have run.
    Without `into_records`, a dataclass instance or a namespace is one value, whatever it holds.
    """

    def __init__(self, state: object, *, into_records: bool = True) -> None:
        self._into_records = into_records
        self._open_records: set[int] = set()
        self.steps: deque[Callable[[], None]] = deque()
        self.modules: list[tuple[Path, LiveModule]] = []
        self.optimizers: list[tuple[Path, OptimizerNode]] = []
        self.statefuls: list[Any] = []
        """Every object with a `state_dict` that is no module, including the optimizers."""
        self.markers: dict[Path, PerRank] = {}
        self.trainables: list[tuple[Path, ModuleNode]] = []
        if not isinstance(state, Mapping | nn.Module | Trainable):
            raise CheckpointError(
                f"state must be a dict or one nn.Module, not {type(state).__name__}. Put it in a dict."
            )
        try:
            is_model = isinstance(state, nn.Module | Trainable)
            self.root = self.node(state, ()) if is_model else self.branch(state, ())
        except RecursionError:
            raise CheckpointError("The state contains itself, or is nested too deeply.") from None

    def node(self, live: Any, path: Path) -> Node:
        if isinstance(live, Tensor):
            return live
        if isinstance(live, nn.Module):
            return self._module(live, path)
        if isinstance(live, Trainable):
            self.trainables.append((path, node := self._module(live.model, path)))
            return node
        if isinstance(live, PerRank | RNG):
            marker = self.markers[path] = live if isinstance(live, PerRank) else PerRank(live, "keep")
            below = (share_key(*share),) if (share := share_of(marker)) else ()
            return OwnNode(marker, self._within(marker, (*path, *below)), below)
        if _is_stateful(live):
            return self._stateful(live, path)
        if id(live) in self._open_records or not holds_live(live, set() if self._into_records else None):
            return Value(live)
        if is_container(live):
            return self.branch(live, path)
        self._open_records.add(id(live))
        form = objects.record_form(live)
        branch = Branch(form, self._children(form, path), live)
        self._open_records.remove(id(live))
        return branch

    def branch(self, live: Any, path: Path) -> Branch:
        return Branch(live, self._children(live, path))

    def _within(self, marker: PerRank, path: Path) -> Node:
        value = marker.value
        return self._stateful(value, path) if isinstance(value, RNG) else self.node(value, path)

    def _children(self, live: Any, path: Path) -> dict[Part, Node]:
        return {
            part: child if isinstance(child, Tensor) else self.node(child, (*path, part))
            for part, child in children_of(live, path)
        }

    def _module(self, module: nn.Module, path: Path) -> ModuleNode:
        node = ModuleNode(LiveModule(module))
        self.modules.append((path, node.live))
        self.steps.append(partial(self._read, node, path)) if node.live.collective else self._read(node, path)
        return node

    def _read(self, node: ModuleNode, path: Path) -> None:
        call_with_note(node.live.read, path)
        node.children = self._children(node.live.state, path)

    def read_again(self, live: LiveModule) -> None:
        """Take the state dict of a module again, after its tensors have changed."""
        nodes = ((node, path) for path, node in walk(self.root, ()) if isinstance(node, ModuleNode))
        self._read(*next((node, path) for node, path in nodes if node.live is live))

    def _stateful(self, live: Any, path: Path) -> Node:
        self.statefuls.append(live)
        if torch_private.is_zero_redundancy(live):
            live = ZeroShare(live, path)
        if isinstance(live, Optimizer | ZeroShare) and _is_standard(
            live, raw := call_with_note(live.state_dict, path)
        ):
            self.optimizers.append((path, OptimizerNode(live, raw)))
            return self.optimizers[-1][1]
        node = StatefulNode(live, fsdp1.refers_to_fsdp1(live))

        def read() -> None:
            node.inner = self.node(call_with_note(live.state_dict, path), path)

        self.steps.append(read) if node.collective else read()
        return node


def children_of(container: Any, path: Path) -> Iterator[tuple[Part, Any]]:
    """Yield the (path part, item) pairs of a mapping or a sequence."""
    if not isinstance(container, Mapping):
        return enumerate(container)
    return (
        (to_part(key if type(key) in _SCALARS else objects.to_plain(key, path, is_key=True), path), child)
        for key, child in container.items()
    )


def object_of(node: Node) -> Any:
    """Return the live object that a node stands for."""
    if isinstance(node, Tensor):
        return node
    return node.record if isinstance(node, Branch) and node.record is not None else node.live


def is_container(live: Any) -> bool:
    return isinstance(live, (Mapping, *_SEQUENCES))


def holds_live(live: Any, records: set[int] | None = None) -> bool:
    """Whether this is, or contains, a tensor or an object that is restored in place.

    Dataclass instances and namespaces are searched only with `records`, which collects the `id` of each.
    """
    if type(live) in _SCALARS:
        return False
    if isinstance(live, Tensor | PerRank | Trainable) or _is_stateful(live):
        return True
    if records is not None and objects.is_record(live) and id(live) not in records:
        records.add(id(live))
        live = objects.record_form(live)
    return is_container(live) and any(map(holds_live, _items(live), repeat(records)))


def _items(container: Any) -> Iterable[Any]:
    """Return the items of a container, or none for a mapping that cannot give them.

    A configuration such as OmegaConf's computes each value when it is asked, and raises if one is not set.
    """
    if not isinstance(container, Mapping):
        return container  # type: ignore[no-any-return]
    try:
        return container.values() if isinstance(container, dict) else list(container.values())
    except Exception:
        return ()


def container_of(live: Any, path: Path) -> Container | None:
    """Return the catalog record needed to rebuild this container, or None if it loads as a dict."""
    if isinstance(live, Mapping):
        return Container(path, "ordered_dict") if isinstance(live, OrderedDict) else None
    if isinstance(live, deque):
        return Container(path, "deque", len(live), live.maxlen)
    return Container(path, "list" if isinstance(live, list) else "tuple", len(live))


def walk(node: Node, path: Path) -> Iterator[tuple[Path, Node]]:
    """Yield a node and all its descendants with their paths. Optimizers are not descended into."""
    yield path, node
    if isinstance(node, Branch | ModuleNode):
        for part, child in node.children.items():
            yield from walk(child, (*path, part))
    elif isinstance(node, StatefulNode):
        yield from walk(node.inner, path)
    elif isinstance(node, OwnNode):
        yield from walk(node.inner, (*path, *node.below))


def _is_stateful(live: Any) -> bool:
    methods = (
        getattr(type(live), name, None) or _attribute(live, name)
        for name in ("state_dict", "load_state_dict")
    )
    return not isinstance(live, type) and all(map(callable, methods))


def _attribute(live: Any, name: str) -> Any:
    # A dict with attribute access may answer any name, or raise KeyError.
    return None if is_container(live) else getattr(live, name, None)


def _is_standard(optimizer: Any, raw: Any) -> bool:
    """Whether the state dict numbers the parameters of each group, as that of `Optimizer` does.

    Some subclasses are containers of optimizers, or key their state by name, in an order of their own.
    """
    if not isinstance(raw, dict) or not isinstance(raw.get("state"), dict):
        return False
    listed, groups = raw.get("param_groups"), getattr(optimizer, "param_groups", ())
    return (
        isinstance(listed, list)
        and all(isinstance(group, dict) for group in listed)
        and [len(group.get("params", ())) for group in listed] == [len(group["params"]) for group in groups]
        and all(isinstance(key, int) for group in listed for key in group.get("params", ()))
    )


def call_with_note(call: Callable[[], Any], path: Path, method: str = "state_dict") -> Any:
    """Call a user's `state_dict` or `load_state_dict`. If it raises, add a note that names its key."""
    try:
        return call()
    except Exception as error:
        error.add_note(f"in the {method}() of {dotted(path) or 'the module'}")
        raise
