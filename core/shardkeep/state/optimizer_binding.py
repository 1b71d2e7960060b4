"""Restoring an optimizer, fresh or not, from our form or from torch's own `state_dict()` layout."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor

from shardkeep.engine.memory import DTYPE_NAMES, DTYPES
from shardkeep.planner.casting import COUNTERS
from shardkeep.planner.catalog import Entry
from shardkeep.planner.dtypes import FLOATS
from shardkeep.planner.keys import Part, Path, dotted
from shardkeep.state import fsdp1, torch_private, values
from shardkeep.state.binding import NOTHING, Action, Binding, place
from shardkeep.state.optimizer_names import SavedNames, saved_parameter
from shardkeep.state.optimizers import (
    EMPTY_GROUPS,
    GROUPS,
    SHARED_STATE,
    STATE,
    Parameter,
    alike,
    hyperparameters,
    name_parameters,
    split_by_sizes,
)
from shardkeep.state.refitting import nested_optimizer_paths, refit
from shardkeep.state.schedulers import Regrouping
from shardkeep.state.survey import OptimizerNode, Survey, noting
from shardkeep.state.zero import ZeroShare

_ELEMENTWISE = frozenset({"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "sum"})


def bind_optimizer(
    survey: Survey, may_miss: Callable[[str], bool], binding: Binding, node: OptimizerNode, path: Path
) -> None:
    _OptimizerBinding(survey, may_miss, binding, node, path).bind()


class _OptimizerBinding:
    def __init__(
        self,
        survey: Survey,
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
        named = self._named = name_parameters(survey, node)
        self._parameters = named.parameters
        self._fsdp1 = named.fsdp1_module
        self._states: dict[int, Any] = {}
        """By position in `_parameters`."""
        self._groups: dict[int, dict[str, Any]] = {}
        """The saved hyperparameters of each live group."""
        self._firsts: dict[int, Parameter] = {}
        self._tensors: dict[Path, Tensor] = {}
        self._extras: dict[Any, Any] = {}
        self._listed: list[dict[str, Any]] | None = None
        """The saved groups, when they are in torch's layout."""

    def bind(self) -> None:
        root = self._saved.locate(self._path)
        if root is None:
            self._binding.missing.append(self._path)
            return
        self._root = root
        self._saved.open_up(root)
        self._saved.open_up((*root, STATE))
        self._saved.move(nested_optimizer_paths(root, [at for at, _ in self._saved.under(root)]))
        self._read_listed_groups()
        saved_names = SavedNames(self._saved, root, self._listed)
        names = saved_names.match(self._named, self._path)
        for position, (parameter, name) in enumerate(zip(self._parameters, names, strict=True)):
            if name is None:
                self._note_missing(position, parameter)
            else:
                self._bind_group(parameter, name)
                self._bind_state(position, parameter, name)
        self._bind_extras()
        self._note_regrouping(saved_names.names, names)
        load = partial(noting, self._load, self._path, "load_state_dict")
        self._binding.actions.append(Action(load, collective=self._fsdp1 is not None))

    def _bind_extras(self) -> None:
        """All that belongs to no parameter."""
        root = self._root
        for part in dict.fromkeys(at[len(root)] for at, _ in self._saved.under(root) if len(at) > len(root)):
            if part not in (STATE, GROUPS):
                extra = self._binding.whole((*root, part), (*self._path, part), self._hyperparameter)
                self._extras[values.from_part(part)] = extra
        empty = self._extras.pop(EMPTY_GROUPS, {})
        empty |= {index: group for index, group in enumerate(self._listed or ()) if not group["params"]}
        for index, size in enumerate(self._named.sizes):
            if not size and index in empty:
                self._groups[index] = hyperparameters(empty[index])
        absent = [key for key in self._raw if key not in (STATE, GROUPS) and key not in self._extras]
        self._binding.defaulted += [(*self._path, str(key)) for key in absent]

    def _note_regrouping(self, saved_names: list[Part], names: list[Part | None]) -> None:
        """Tell this optimizer's schedulers, if its groups are no longer where they were."""
        members = None
        if self._listed is not None:
            members = [group["params"] for group in self._listed]
        elif (container := self._saved.containers.get(self._root)) and not self._saved.is_per_rank(
            (*self._root, GROUPS)
        ):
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
        listed = self._binding.whole(at, (*self._path, GROUPS), lambda _, entry: place(entry, None))
        if isinstance(listed, list | tuple) and all(isinstance(g, dict) and "params" in g for g in listed):
            self._listed = list(listed)
        else:
            self._binding.problems.append(f"{dotted(self._path)} was not saved from an optimizer")

    @cached_property
    def _group_of(self) -> dict[Part, dict[str, Any]]:
        return {name: group for group in self._listed or () for name in group["params"]}

    def _note_missing(self, position: int, parameter: Parameter) -> None:
        path = (*self._path, GROUPS, parameter.name)
        excused = any(self._may_miss(dotted(at)) for at in parameter.paths)
        (self._binding.defaulted if excused else self._binding.missing).append(path)
        if not self._fsdp1 and parameter.key in self._raw[STATE]:
            self._states[position] = self._raw[STATE][parameter.key]

    def _bind_group(self, parameter: Parameter, name: Part) -> None:
        live = self._optimizer.param_groups[parameter.group]
        if self._listed is not None:
            group = hyperparameters(self._group_of[name])
        else:
            at = (*self._root, GROUPS, name)
            group = self._binding.whole(at, (*self._path, GROUPS, name), self._hyperparameter)
            if group is NOTHING:
                return
            group = hyperparameters(group)
        first = self._firsts.setdefault(parameter.group, parameter)
        known = self._groups.setdefault(parameter.group, group)
        if first is parameter:
            fields = hyperparameters(live).keys() - group.keys()
            self._binding.defaulted += [
                (*self._path, GROUPS, parameter.group, field) for field in sorted(fields)
            ]
        elif differing := [f for f in known.keys() | group.keys() if not alike(known.get(f), group.get(f))]:
            self._binding.problems.append(
                f"{dotted(self._path)} has {first.name} and {parameter.name} in one group, but they were "
                f"saved with different {', '.join(sorted(differing))}"
            )

    def _hyperparameter(self, below: Path, entry: Entry) -> Tensor:
        """One tensor for one saved entry, so that parameters which shared a tensor still do."""
        if entry.path not in self._tensors:
            self._tensors[entry.path] = place(entry, None)
        return self._tensors[entry.path]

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
        kept: dict[Path, Tensor] = {
            (field,): value for field, value in live.items() if isinstance(value, Tensor)
        }
        state = self._binding.whole(
            at, (*self._path, STATE, name), partial(self._allocate, parameter, live, at), kept
        )
        if state is not NOTHING:
            self._states[position] = refit(state, live, at) if flattened else state

    def _is_another_ranks(self, parameter: Parameter, at: Path) -> bool:
        """Whether the state that is saved under this parameter's name is not for this rank."""
        if isinstance(self._optimizer, ZeroShare):
            return not self._optimizer.holds(parameter.live)
        # Ranks may have different experts under one name, and only some of them have had a gradient.
        saved = self._saved
        if saved.resized or any(saved.was_held(leaf) for _, leaf in saved.under(at)):
            return False
        itself = saved_parameter(saved, parameter)
        return itself.inner if itself else self._differs_between_ranks

    @cached_property
    def _differs_between_ranks(self) -> bool:
        return self._saved.is_per_rank(self._root)

    def _allocate(
        self, parameter: Parameter, live: dict[Any, Any], at: Path, below: Path, entry: Entry
    ) -> Tensor:
        template: Any = parameter.live
        if self._fsdp1 and parameter.paths:
            template = self._fsdp1.state.get(str(parameter.paths[0][-1]), template)
        field = below[0] if len(below) == 1 else None
        # A counter must not follow a parameter that happens to be a scalar too.
        follows = entry.shape == tuple(template.shape) and (bool(entry.shape) or field not in COUNTERS)
        # An optimizer that works on a DTensor's local shard keeps plain tensors.
        local = (
            torch_private.is_dtensor(template)
            and not follows
            and (entry.shape == tuple(template.to_local().shape) or self._saved.is_per_rank((*at, *below)))
        )
        dtype = DTYPES[entry.dtype]
        if follows and entry.dtype in FLOATS and DTYPE_NAMES[template.dtype] in FLOATS:
            # State that had its parameter's dtype keeps doing so. Master copies keep their own.
            saved = saved_parameter(self._saved, parameter)
            dtype = template.dtype if saved and saved.entry.dtype == entry.dtype else dtype
        if (
            field in _ELEMENTWISE
            and not follows
            and not local
            and not saved_parameter(self._saved, parameter)
        ):
            self._binding.problems.append(
                f"{dotted((*self._path, STATE, parameter.name, *below))} was saved with shape {entry.shape}, "
                f"but its parameter has shape {tuple(template.shape)}"
            )
        # The saved hyperparameters replace the live ones, and they decide where a step count must be.
        group = self._optimizer.param_groups[parameter.group] | self._groups.get(parameter.group, {})
        pinned = not entry.shape and (group.get("fused") or group.get("capturable"))
        device = parameter.live.device
        current = live.get(field)
        fits = isinstance(current, Tensor) and (tuple(current.shape), current.dtype) == (entry.shape, dtype)
        if fits and (not pinned or live[field].device == device):
            return cast(Tensor, current)
        if follows:
            if torch_private.is_sharded_tensor(template):
                return torch_private.sharded_tensor_like(template, dtype)
            return torch.empty_like(template, dtype=dtype, requires_grad=False)
        if entry.shape and not self._fsdp1 and not local:
            # On a DTensor this gives a replicated one, as it does in the optimizer's own first step.
            return cast(Tensor, template.detach().new_empty(entry.shape, dtype=dtype))
        on_device = entry.device != "cpu" or pinned or (local and entry.shape)
        return torch.empty(entry.shape, dtype=dtype, device=device if on_device else "cpu")

    def _load(self) -> None:
        groups = []
        for index, listed in enumerate(self._raw[GROUPS]):
            saved = self._groups.get(index, {})
            groups.append(
                listed | {field: _beside(value, listed.get(field)) for field, value in saved.items()}
            )
        shared = self._extras.pop(SHARED_STATE, {})
        if self._fsdp1:
            names = [str(parameter.paths[0][-1]) for parameter in self._parameters]
            named = {
                STATE: {names[position]: state for position, state in self._states.items()},
                GROUPS: [
                    group
                    | {
                        "params": [
                            n for n, p in zip(names, self._parameters, strict=True) if p.group == index
                        ]
                    }
                    for index, group in enumerate(groups)
                ],
            }
            flat = fsdp1.flatten_optimizer_state(self._fsdp1.module, self._optimizer, named)
            keys = {
                key: parameter
                for listed, group in zip(flat[GROUPS], self._optimizer.param_groups, strict=True)
                for key, parameter in zip(listed["params"], group["params"], strict=True)
            }
            states, groups = flat[STATE], flat[GROUPS]
        else:
            keys = {parameter.key: parameter.live for parameter in self._parameters}
            states = {self._parameters[position].key: state for position, state in self._states.items()}
        self._optimizer.load_state_dict(self._raw | self._extras | {STATE: shared | states, GROUPS: groups})
        for key, state in states.items():
            if key in keys and isinstance(loaded := self._optimizer.state.get(keys[key]), dict):
                _undo_conversions(loaded, state)


def _undo_conversions(loaded: dict[Any, Any], exact: dict[Any, Any]) -> None:
    """torch casts all state to its parameter's dtype and garbles strings. Neither may happen."""
    for field, value in exact.items():
        if field in loaded and _differs_in_kind(loaded[field], value):
            loaded[field] = value


def _differs_in_kind(loaded: Any, exact: Any) -> bool:
    if isinstance(exact, Tensor):
        return isinstance(loaded, Tensor) and (loaded.dtype, loaded.device) != (exact.dtype, exact.device)
    if isinstance(exact, dict):
        return type(loaded) is not type(exact) or any(
            _differs_in_kind(loaded.get(k), v) for k, v in exact.items()
        )
    if isinstance(exact, list | tuple) and isinstance(loaded, list | tuple):
        return any(map(_differs_in_kind, loaded, exact))
    return isinstance(exact, str) and loaded != exact


def _beside(saved: Any, live: Any) -> Any:
    """A hyperparameter that is a tensor goes to the device of the one that it replaces."""
    return saved.to(live.device) if isinstance(saved, Tensor) and isinstance(live, Tensor) else saved
