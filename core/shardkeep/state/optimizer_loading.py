"""Calls an optimizer's `load_state_dict` without the conversions that torch's base class applies to state.

`Optimizer.load_state_dict` casts each parameter's state to the dtype and device of that parameter. That
rounds float32 state of bfloat16 parameters, moves offloaded state to the device, and garbles strings. Only
this step is left out. Hooks and overrides run as usual, and nothing is changed after them.
"""

import copy
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from torch.optim import Optimizer

from shardkeep.state.optimizer_naming import GROUPS, STATE
from shardkeep.state.optimizer_tensors import tensors_in
from shardkeep.state.tree import StateTree
from shardkeep.tensors.memory import copy as copy_tensor


def load_exactly(optimizer: Any, state_dict: dict[str, Any], exact: Collection[Any]) -> None:
    """Load `state_dict`. The tensors of the states in `exact` keep their dtype and device."""
    # The dict holds the tensors, so that no other object can take one's `id` during the call.
    tensors = {id(tensor): tensor for state in exact for _, tensor in tensors_in(state)}
    with ExitStack() as stack:
        for inner in _optimizers_in(optimizer):
            # A wrapper that never called `Optimizer.__init__` has no hooks.
            with suppress(AttributeError):
                stack.enter_context(inner.register_load_state_dict_pre_hook(partial(_by_parameter, tensors)))
        optimizer.load_state_dict(state_dict)


def _by_parameter(exact: Collection[int], optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Key each exact state by its parameter, because torch converts only state that is keyed by number.

    This runs as the last pre-hook. A state in which other code has replaced a tensor keeps its number, since
    that code may rely on the conversion.
    """
    parameters = {
        key: parameter
        for listed, group in zip(state_dict[GROUPS], optimizer.param_groups, strict=False)
        for key, parameter in zip(listed["params"], group["params"], strict=False)
    }
    states = {}
    for key, state in state_dict[STATE].items():
        if key in parameters and all(id(tensor) in exact for _, tensor in tensors_in(state)):
            states[parameters[key]] = copy.copy(state)
        else:
            states[key] = state
    return state_dict | {STATE: states}


def refresh_host_weights(tree: StateTree) -> None:
    """Update the copies of the weights in torchao's `CPUOffloadOptimizer`, which its state dict lacks.

    Its next step would otherwise replace the loaded weights with those from before the load.
    """
    for live in tree.statefuls:
        for optimizer in _optimizers_in(live) if isinstance(live, Optimizer) else ():
            for weight, host in vars(optimizer).get("param_d2h_map", {}).items():
                copy_tensor(host, weight)


def converts_on_saving(optimizer: Any) -> bool:
    """Whether an override or a hook of `state_dict` may have converted the state that it returned."""
    *_, inner = _optimizers_in(optimizer)
    hooks = getattr(inner, "_optimizer_state_dict_post_hooks", None)
    return bool(hooks) or type(inner).state_dict is not Optimizer.state_dict


def _optimizers_in(wrapper: Any, depth: int = 4) -> Iterator[Optimizer]:
    """Yield an optimizer and those that it wraps, as the optimizers of Accelerate and Lightning do."""
    if isinstance(wrapper, Optimizer):
        yield wrapper
    for attribute in vars(wrapper).values() if depth else ():
        if isinstance(attribute, Optimizer):
            yield from _optimizers_in(attribute, depth - 1)
