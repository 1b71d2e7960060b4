"""Finds the tensors of a state that only an optimizer's step changes."""

from collections.abc import Iterable, Iterator
from itertools import chain

from torch import Tensor, nn
from torch.optim import Optimizer

from shardkeep.state.tree import StateTree
from shardkeep.tensors.shards import is_plain, local_of
from shardkeep.tensors.torch_private import storage_identity


def stepped_tensors(tree: StateTree) -> dict[int, Tensor]:
    """Return the trainable parameters and the optimizer state, by the identity of their local storage.

    A frozen parameter is left out, because a moving average of the weights looks the same.
    """
    stepped: list[object] = []
    sooner: list[object] = []
    for _, live in tree.modules:
        for module in live.module.modules():
            # An embedding with `max_norm` rescales its weights in the forward pass.
            rescales = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
            (sooner if rescales else stepped).extend(p for p in module.parameters(False) if p.requires_grad)
    for optimizer in chain.from_iterable(map(_innermost_optimizers, tree.statefuls)):
        # A schedule-free optimizer changes its parameters in `train` and `eval`.
        found = sooner if hasattr(optimizer, "train") else stepped
        found += (each for group in optimizer.param_groups for each in group["params"] if each.requires_grad)
        states = (state for state in getattr(optimizer, "state", {}).values() if isinstance(state, dict))
        found += (value for state in states for value in state.values())
    excluded = _by_storage(sooner)
    return {storage: tensor for storage, tensor in _by_storage(stepped).items() if storage not in excluded}


def _innermost_optimizers(holder: object, depth: int = 3) -> Iterator[Optimizer]:
    """Yield the optimizers among an object's attributes and its lists, or else the object if it is one."""
    attributes = getattr(holder, "__dict__", {}).values() if depth else ()
    items = chain.from_iterable(each if type(each) in (list, tuple) else [each] for each in attributes)
    if inner := [item for item in items if isinstance(item, Optimizer)]:
        for optimizer in inner:
            yield from _innermost_optimizers(optimizer, depth - 1)
    elif isinstance(holder, Optimizer):
        yield holder


def _by_storage(values: Iterable[object]) -> dict[int, Tensor]:
    tensors = {id(value): value for value in values if isinstance(value, Tensor)}.values()
    return {
        storage_identity(local): tensor
        for tensor in tensors
        if is_plain(local := local_of(tensor)) and not tensor.is_inference()
    }
