"""Names an optimizer's parameters after the model's, and builds the form in which the optimizer is saved.

The saved form is `{"state": {name: ...}, "param_groups": {name: hyperparameters}}`. Nothing in it depends on
the order of parameters or groups, so it merges across pipeline stages and reshards.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from torch import Tensor

from shardkeep.errors import CheckpointError
from shardkeep.planner.keys import Part, Path, dotted
from shardkeep.state import fsdp1, objects
from shardkeep.state.modules import LiveModule
from shardkeep.state.tree import Branch, Node, OptimizerNode, StateTree, walk
from shardkeep.state.zero import ZeroShare
from shardkeep.tensors import torch_private
from shardkeep.tensors.shards import memory_of

STATE = "state"
GROUPS = "param_groups"
SHARED_STATE = "shared_state"
"""The key for items of `optimizer.state` that belong to no parameter."""
EMPTY_GROUPS = "empty_groups"
"""The key for the hyperparameters of groups that have no parameters, by group index."""
MEMBERSHIP = ("params", "param_names")
"""The fields of a group that list its parameters. All others are hyperparameters."""
_FROM_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")


@dataclass
class Parameter:
    """One model parameter in an optimizer. An FSDP1 flat parameter gives one for each that it holds."""

    group: int
    key: Any
    """Its key in `optimizer.state_dict()`."""
    live: Tensor
    paths: list[Path]
    """Its paths in the state: none if its model is not in the state, and several if it is tied."""
    label: str | None
    """Its name in the group's `param_names`, if there are any."""
    name: Part = 0


@dataclass
class NamedOptimizer:
    node: OptimizerNode
    parameters: list[Parameter]
    fsdp1_module: LiveModule | None

    @property
    def sizes(self) -> list[int]:
        """The number of parameters in each group."""
        counts = Counter(parameter.group for parameter in self.parameters)
        return [counts[index] for index in range(len(self.node.raw[GROUPS]))]


def name_parameters(tree: StateTree, node: OptimizerNode) -> NamedOptimizer:
    """Name each parameter of the optimizer by finding it among the modules and tensors of the state.

    A parameter that is not found is named by its position.
    """
    by_id: dict[int, list[list[Path]]] = {}
    fsdp1_owners: dict[int, LiveModule] = {}
    for path, module in tree.modules:
        for tensor, names in module.parameters():
            by_id.setdefault(id(tensor), []).append([(*path, name) for name in names])
            if module.collective and torch_private.is_managed_by_fsdp1(tensor):
                fsdp1_owners.setdefault(id(tensor), module)
    by_memory: dict[Hashable, list[Path]] | None = None
    parameters = []
    owner = None
    for index, (group, listed) in enumerate(zip(node.live.param_groups, node.raw[GROUPS], strict=True)):
        labels = dict(zip(listed["params"], group.get("param_names", ()), strict=False))
        for tensor, key in zip(group["params"], listed["params"], strict=True):
            label = labels.get(key)
            owner = owner or fsdp1_owners.get(id(tensor))
            if id(tensor) in by_id:
                parameters += [
                    Parameter(index, key, tensor, list(p), label)
                    for p in zip(*by_id[id(tensor)], strict=True)
                ]
                continue
            if by_memory is None:
                by_memory = {}
                for path, found in walk(tree.root, ()):
                    if isinstance(found, Tensor):
                        by_memory.setdefault(memory_of(found), []).append(path)
            parameters.append(Parameter(index, key, tensor, by_memory.get(memory_of(tensor), []), label))
    if owner:
        _require_within(owner, parameters)
    # Within one module a name is unique. Across several it needs the module's key in front.
    one_parent = len({parameter.paths[0][:-1] for parameter in parameters if parameter.paths}) == 1
    for position, parameter in enumerate(parameters):
        if parameter.paths:
            parameter.name = dotted(parameter.paths[0][-1:] if one_parent else parameter.paths[0])
        else:
            parameter.name = position
    return NamedOptimizer(node, parameters, owner)


def _require_within(module: LiveModule, parameters: Sequence[Parameter]) -> None:
    inside = {id(tensor) for tensor in module.module.parameters()}
    if outside := [parameter for parameter in parameters if id(parameter.live) not in inside]:
        paths = outside[0].paths
        raise CheckpointError(
            "torch can reach the state of an FSDP1 module's optimizer only if that module has all of its "
            f"parameters, unlike {dotted(paths[0]) if paths else 'one that is not in the state'}. Put the "
            "modules in one nn.ModuleDict, or give each an optimizer of its own."
        )


def split_by_sizes(names: Sequence[Part], sizes: Sequence[int]) -> list[Sequence[Part]] | None:
    """Split `names` into groups of the given sizes. Return None if the sizes do not add up."""
    if not sizes or min(sizes) < 0 or sum(sizes) != len(names):
        return None
    return [names[stop - size : stop] for size, stop in zip(sizes, accumulate(sizes), strict=True)]


def hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    return {field: value for field, value in group.items() if field not in MEMBERSHIP}


def coefficients(group: dict[str, Any]) -> set[str]:
    """Return the names of a group's numeric hyperparameters, without those that schedulers add.

    These names tell optimizer classes apart, which flags such as `foreach` do not.
    """
    numeric = {field for field, value in group.items() if type(value) in (int, float, tuple)}
    return {str(field) for field in numeric.difference(MEMBERSHIP, _FROM_SCHEDULERS)}


def alike(first: Any, second: Any) -> bool:
    """Whether two hyperparameters, or containers of them, are equal. Tensors are compared by identity."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(alike(first[field], second[field]) for field in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(alike, first, second))
    if first is second or isinstance(first, Tensor) or isinstance(second, Tensor):
        return first is second
    try:
        return objects.encode(first, (), allow_pickle=False) == objects.encode(second, (), allow_pickle=False)
    except CheckpointError:
        return bool(first == second)


def saved_form(tree: StateTree, named: NamedOptimizer, path: Path, members: Collection[int]) -> Branch:
    """Return the optimizer's saved form, keyed by parameter name, as a tree.

    With FSDP1 this runs collectives among the global ranks `members`.
    """
    raw = named.node.raw
    states = dict(raw[STATE])
    if isinstance(named.node.live, ZeroShare):
        named.node.live.require_within(members)
    if module := named.fsdp1_module:
        gathered = fsdp1.optimizer_state(module.module, named.node.live, members)[STATE]
        by_name = {module.unwrap(name): state for name, state in gathered.items() if isinstance(name, str)}
        found = {p.name: by_name.get(str(p.paths[0][-1])) for p in named.parameters if p.paths}
    else:
        found = {p.name: states.get(p.key) for p in named.parameters}
    for parameter in named.parameters:
        states.pop(parameter.key, None)
    groups = [hyperparameters(group) for group in raw[GROUPS]]
    # Leave an empty state out, so that it cannot conflict with another rank's non-empty state.
    form: dict[str, dict[Any, Any]] = {
        STATE: {name: state for name, state in found.items() if state is not None and not _is_empty(state)},
        GROUPS: {parameter.name: groups[parameter.group] for parameter in named.parameters},
        EMPTY_GROUPS: {index: groups[index] for index, size in enumerate(named.sizes) if not size},
    }
    children: dict[Part, Node] = {part: tree.branch(content, (*path, part)) for part, content in form.items()}
    extras = {key: value for key, value in raw.items() if key not in form}
    if states:
        extras[SHARED_STATE] = states
    return Branch({}, children | tree.branch(extras, path).children)


def _is_empty(state: object) -> bool:
    return isinstance(state, dict) and not state
