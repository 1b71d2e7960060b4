"""Plans the load of an optimizer, whether or not it has taken a step yet.

The checkpoint may hold it by parameter name (see `optimizer_naming`), or in torch's `state_dict()` layout.
"""

from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Part, Path, dotted
from shardkeep.state import fsdp1, values
from shardkeep.state.binding import Action, Binding
from shardkeep.state.optimizer_loading import converts_on_saving, load_exactly
from shardkeep.state.optimizer_matching import SavedNames, saved_parameter
from shardkeep.state.optimizer_naming import (
    EMPTY_GROUPS,
    GROUPS,
    SHARED_STATE,
    STATE,
    Parameter,
    alike,
    coefficients,
    hyperparameters,
    name_parameters,
    split_by_sizes,
)
from shardkeep.state.optimizer_tensors import StateTensors, fits, tensors_in
from shardkeep.state.rebuilding import NOTHING, Allocator, new_tensor
from shardkeep.state.refitting import nested_optimizer_paths, refit
from shardkeep.state.schedulers import Regrouping
from shardkeep.state.tree import OptimizerNode, StateTree, call_with_note
from shardkeep.state.zero import ZeroShare
from shardkeep.tensors.memory import DTYPES
from shardkeep.tensors.shards import is_sharded


def bind_optimizer(
    tree: StateTree, may_miss: Callable[[str], bool], binding: Binding, node: OptimizerNode, path: Path
) -> None:
    """Add to `binding` the tensor reads and the `load_state_dict` call that restore one optimizer."""
    _OptimizerBinding(tree, may_miss, binding, node, path).bind()


class _OptimizerBinding:
    def __init__(
        self,
        tree: StateTree,
        may_miss: Callable[[str], bool],
        binding: Binding,
        node: OptimizerNode,
        path: Path,
    ) -> None:
        self._binding = binding
        self._saved = binding.saved
        self._may_miss = may_miss
        self._optimizer = node.live
        self._raw = node.raw
        self._path = path
        named = self._named = name_parameters(tree, node)
        self._parameters = named.parameters
        self._fsdp1 = named.fsdp1_module
        self._states: dict[int, Any] = {}
        """The state to load for each parameter, by its position in `_parameters`."""
        self._converted: set[Any] = set()
        """The keys of the states that `state_dict` converted, and that the load is left to convert back."""
        self._groups: dict[int, dict[str, Any]] = {}
        """The saved hyperparameters, by index of the live group."""
        self._firsts: dict[int, Parameter] = {}
        self._tensors: dict[Hashable, Tensor] = {}
        self._extras: dict[Any, Any] = {}
        self._listed: list[dict[str, Any]] | None = None
        """The saved `param_groups` list, if the checkpoint has torch's layout."""

    def bind(self) -> None:
        root = self._saved.locate(self._path)
        if root is None:
            self._binding.missing.append(self._path)
            return
        self._root = root
        self._saved.expand_value(root)
        self._saved.expand_value((*root, STATE))
        self._saved.move(nested_optimizer_paths(root, [at for at, _ in self._saved.under(root)]))
        self._read_listed_groups()
        saved_names = SavedNames(self._saved, root, self._listed)
        names = saved_names.match(self._named, self._path)
        for position, (parameter, name) in enumerate(zip(self._parameters, names, strict=True)):
            if name is None or self._was_dropped(parameter):
                self._note_missing(position, parameter)
            else:
                self._bind_group(parameter, name)
                self._bind_state(position, parameter, name)
        self._bind_extras()
        self._note_regrouping(saved_names.names, names)
        load = partial(call_with_note, self._load, self._path, "load_state_dict")
        self._binding.actions.append(Action(load, collective=self._fsdp1 is not None))

    def _was_dropped(self, parameter: Parameter) -> bool:
        """Whether the parameter's saved weights are skipped for their size, so that its state must be too."""
        return not self._saved.dropped_for.isdisjoint(parameter.paths)

    def _bind_extras(self) -> None:
        """Bind the saved items that belong to no parameter: other top-level keys, and empty groups."""
        root = self._root
        for part in dict.fromkeys(at[len(root)] for at, _ in self._saved.under(root) if len(at) > len(root)):
            if part not in (STATE, GROUPS):
                key = values.from_part(part)
                self._extras[key] = self._rebuild(
                    (*root, part), (*self._path, part), self._raw.get(key), _allocate_new
                )
        empty = self._extras.pop(EMPTY_GROUPS, {})
        empty |= {index: group for index, group in enumerate(self._listed or ()) if not group["params"]}
        for index, size in enumerate(self._named.sizes):
            if not size and index in empty:
                self._groups[index] = hyperparameters(empty[index])
        absent = [key for key in self._raw if key not in (STATE, GROUPS) and key not in self._extras]
        self._binding.defaulted += [(*self._path, str(key)) for key in absent]

    def _note_regrouping(self, saved_names: list[Part], names: list[Part | None]) -> None:
        """If the parameter groups were reordered since the save, record how, for the schedulers."""
        members, container = None, self._saved.containers.get(self._root)
        if self._listed is not None:
            members = [group["params"] for group in self._listed]
        elif container and not self._saved.is_per_rank((*self._root, GROUPS)):
            members = split_by_sizes(saved_names, container.groups)
        if members is None:
            return
        index_of = {name: index for index, group in enumerate(members) for name in group}
        found = {index: index for index, group in enumerate(members) if not group and index in self._groups}
        found |= {p.group: index_of[n] for p, n in zip(self._parameters, names, strict=True) if n in index_of}
        sources = [found.get(index) for index in range(len(self._raw[GROUPS]))]
        if sources != list(range(len(members))):
            optimizer = self._optimizer.zero if isinstance(self._optimizer, ZeroShare) else self._optimizer
            self._binding.regroupings[id(optimizer)] = Regrouping(sources, len(members))

    def _read_listed_groups(self) -> None:
        at = (*self._root, GROUPS)
        if at not in self._saved.leaves and at not in self._saved.containers:
            return
        listed = self._binding.rebuild(at, (*self._path, GROUPS), _allocate_new, model=self._raw[GROUPS])
        if isinstance(listed, list | tuple) and all(isinstance(g, dict) and "params" in g for g in listed):
            self._listed = list(listed)
        else:
            self._binding.problems.append(f"{dotted(self._path)} was not saved from an optimizer")

    @cached_property
    def _group_of(self) -> dict[Part, dict[str, Any]]:
        return {name: group for group in self._listed or () for name in group["params"]}

    def _note_missing(self, position: int, parameter: Parameter) -> None:
        path = (*self._path, GROUPS, parameter.name)
        may_miss = any(self._may_miss(dotted(at)) for at in parameter.paths)
        (self._binding.defaulted if may_miss else self._binding.missing).append(path)
        if not self._fsdp1 and parameter.key in self._raw[STATE]:
            self._states[position] = self._raw[STATE][parameter.key]

    def _bind_group(self, parameter: Parameter, name: Part) -> None:
        live = self._optimizer.param_groups[parameter.group]
        if self._listed is not None:
            group = hyperparameters(self._group_of[name])
        else:
            at = (*self._root, GROUPS, name)
            allocate = partial(self._hyperparameter, parameter.group)
            group = self._binding.rebuild(
                at, (*self._path, GROUPS, name), allocate, model=live, as_saved=False
            )
            if group is NOTHING:
                return
            group = hyperparameters(group)
        first = self._firsts.setdefault(parameter.group, parameter)
        known = self._groups.setdefault(parameter.group, group)
        if first is parameter:
            self._require_same_kind(parameter.group, live, group)
            fields = hyperparameters(live).keys() - group.keys()
            self._binding.defaulted += [
                (*self._path, GROUPS, parameter.group, field) for field in sorted(fields)
            ]
        elif differing := [f for f in known.keys() | group.keys() if not alike(known.get(f), group.get(f))]:
            self._binding.problems.append(
                f"{dotted(self._path)} has {first.name} and {parameter.name} in one group, but they were "
                f"saved with different {', '.join(sorted(differing))}"
            )

    def _require_same_kind(self, index: int, live: dict[str, Any], saved: dict[str, Any]) -> None:
        """Record a problem if a group seems to have been saved by another class of optimizer.

        A new version of one optimizer only adds or only drops numeric hyperparameters. Another class does
        both.
        """
        lacking, foreign = (sorted(coefficients(a) - b.keys()) for a, b in ((live, saved), (saved, live)))
        may_miss = all(self._may_miss(dotted((*self._path, GROUPS, index, field))) for field in lacking)
        if foreign and not may_miss:
            self._binding.problems.append(
                f"{dotted(self._path)} was saved from another kind of optimizer, with {', '.join(foreign)} "
                f"and without {', '.join(lacking)}: leave it out of the state to start it afresh"
            )

    def _hyperparameter(self, group: int, below: Path, entry: Entry) -> Tensor:
        """Return the tensor to read a tensor hyperparameter into, shared by all parameters of a live group.

        Sharing makes the load check that these parameters were saved with equal values. Per-parameter state
        is never shared this way: FSDP1 saves one step count for many parameters, and each would then advance
        it.
        """
        if entry.path not in self._tensors:
            use = (group, below, entry.shape, entry.dtype)
            self._tensors[entry.path] = self._tensors.setdefault(use, new_tensor(entry, None))
        return self._tensors[entry.path]

    def _rebuild(self, at: Path, path: Path, live: Any, allocator: Allocator) -> Any:
        """Like `Binding.rebuild`, but reuse the sharded tensors of `live` that match the saved ones."""
        tensors = dict(tensors_in(live))

        def allocate(below: Path, entry: Entry) -> Tensor:
            sharded = fits(tensors.get(below), entry, DTYPES[entry.dtype]) and is_sharded(tensors[below])
            return tensors[below] if sharded else allocator(below, entry)

        return self._binding.rebuild(at, path, allocate, tensors, live)

    def _bind_state(self, position: int, parameter: Parameter, name: Part) -> None:
        at = (*self._root, STATE, name)
        flattened = self._saved.catalog.flattened
        if flattened:
            at = self._saved.locate(at) or at
        if self._is_another_ranks(parameter, at):
            for _, leaf in self._saved.under(at):
                leaf.used = True
            return
        live = {} if self._fsdp1 else self._raw[STATE].get(parameter.key, {})
        tensors, path = self._state_tensors(parameter, live), (*self._path, STATE, name)

        def allocate(below: Path, entry: Entry) -> Tensor:
            field = below[0] if len(below) == 1 else None
            per_rank = self._saved.is_per_rank((*at, *below))
            if entry.converted or self._may_be_converted:
                self._converted.add(parameter.key)
            if tensors.has_wrong_shape(field, entry, per_rank):
                self._binding.problems.append(
                    f"{dotted((*self._path, STATE, parameter.name, *below))} was saved with shape "
                    f"{entry.shape}, but its parameter has shape {tuple(tensors.template.shape)}"
                )
            return tensors.allocate(field, entry, per_rank)

        state = self._rebuild(at, path, live, allocate)
        if state is not NOTHING:
            self._states[position] = refit(state, live, at) if flattened else state

    @cached_property
    def _may_be_converted(self) -> bool:
        """Whether the state may be converted although no entry says so, because torch wrote the file."""
        foreign = self._listed is not None or self._saved.catalog.flattened
        return foreign and not self._fsdp1 and converts_on_saving(self._optimizer)

    def _is_another_ranks(self, parameter: Parameter, at: Path) -> bool:
        """Whether the state that is saved under this parameter's name is not for this rank."""
        if isinstance(self._optimizer, ZeroShare):
            return not self._optimizer.holds(parameter.live)
        # Ranks may have different experts under one name, and only some of them have had a gradient.
        saved = self._saved
        if saved.resized or any(saved.was_held(leaf) for _, leaf in saved.under(at)):
            return False
        itself = saved_parameter(saved, parameter)
        return itself.inner if itself else self._is_per_rank

    @cached_property
    def _is_per_rank(self) -> bool:
        return self._saved.is_per_rank(self._root)

    def _state_tensors(self, parameter: Parameter, live: dict[Any, Any]) -> StateTensors:
        template = parameter.live
        if self._fsdp1 and parameter.paths:
            template = self._fsdp1.state.get(str(parameter.paths[0][-1]), template)
        group = self._optimizer.param_groups[parameter.group] | self._groups.get(parameter.group, {})
        itself = saved_parameter(self._saved, parameter)
        if itself and is_lazy(template):
            # The model's load gives a lazy parameter the saved shape.
            template = template.data.new_empty(()).expand(itself.entry.shape)
        overrides_load = type(self._optimizer).load_state_dict is not Optimizer.load_state_dict
        return StateTensors(
            template,
            parameter.live.device,
            group,
            live,
            itself.entry if itself else None,
            self._fsdp1 is not None,
            overrides_load,
        )

    def _load(self) -> None:
        groups = []
        for index, listed in enumerate(self._raw[GROUPS]):
            saved = self._groups.get(index, {})
            groups.append(
                listed | {field: _on_device_of(value, listed.get(field)) for field, value in saved.items()}
            )
        shared = self._extras.pop(SHARED_STATE, {})
        if self._fsdp1:
            flat = fsdp1.flatten_optimizer_state(self._fsdp1.module, self._optimizer, self._by_name(groups))
            states, groups = flat[STATE], flat[GROUPS]
        else:
            states = {self._parameters[position].key: state for position, state in self._states.items()}
        exact = [state for key, state in states.items() if key not in self._converted]
        load_exactly(
            self._optimizer, self._raw | self._extras | {STATE: shared | states, GROUPS: groups}, exact
        )

    def _by_name(self, groups: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the state dict keyed by parameter name, as `FSDP.optim_state_dict_to_load` takes it."""
        names = [str(parameter.paths[0][-1]) for parameter in self._parameters]
        members = split_by_sizes(names, self._named.sizes) or []
        return {
            STATE: {names[position]: state for position, state in self._states.items()},
            GROUPS: [group | {"params": list(its)} for group, its in zip(groups, members, strict=True)],
        }


def _allocate_new(below: Path, entry: Entry) -> Tensor:
    return new_tensor(entry, None)


def _on_device_of(saved: Any, live: Any) -> Any:
    """Return `saved`, moved to the device of `live` if both are tensors."""
    return saved.to(live.device) if isinstance(saved, Tensor) and isinstance(live, Tensor) else saved
