"""Undoing a failed load before a restore tries an earlier step.

A failed load leaves tensors half written. The next load overwrites them all, except those that it is allowed
to skip. So only those are copied beforehand.
"""

from collections.abc import Callable, Iterable, Mapping

from torch import Tensor

from shardkeep.coordinator.operation import Operation
from shardkeep.engine.device_waits import await_devices
from shardkeep.planner.keys import Path, dotted, matcher
from shardkeep.state.optimizer_naming import GROUPS, STATE, name_parameters
from shardkeep.state.tree import StateTree, walk
from shardkeep.tensors.memory import allocate, copy
from shardkeep.tensors.shards import Sharder


def prepare_undo(
    operation: Operation,
    state: object,
    group_ranks: Mapping[int, int],
    allow_missing: Iterable[str],
    on_resize: object,
) -> Callable[[], None]:
    """Copy the tensors that a load may skip, and return a function that writes the copies back."""
    tree = StateTree(state)
    may_miss = matcher(allow_missing)
    kept = [path for path, marker in tree.markers.items() if (marker.on_resize or on_resize) == "keep"]

    def may_be_skipped(path: Path) -> bool:
        return any(path[: len(root)] == root for root in kept) or may_miss(dotted(path))

    exposed = [(p, n) for p, n in walk(tree.root, ()) if isinstance(n, Tensor) and may_be_skipped(p)]
    for path, node in tree.optimizers:
        for parameter in name_parameters(tree, node).parameters if node.raw[STATE] else ():
            if any(map(may_be_skipped, ((*path, GROUPS, parameter.name), *parameter.paths))):
                fields = node.raw[STATE].get(parameter.key, {}).values()
                exposed += [(path, field) for field in fields if isinstance(field, Tensor)]
    sharder = Sharder(group_ranks, "load into")
    locals_ = (sharder.split(tensor, path) for path, tensor in exposed)
    tensors = [shard.tensor for local in locals_ if local for shard in local.shards]
    await_devices(operation, tensors)
    copies = [allocate(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
    for target, tensor in zip(copies, tensors, strict=True):
        copy(target, tensor)

    def undo() -> None:
        for tensor, source in zip(tensors, copies, strict=True):
            copy(tensor, source)

    return undo
