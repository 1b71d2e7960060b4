"""Saves and loads a `ZeroRedundancyOptimizer`, in which each rank holds the state of some parameters.

Its own `state_dict()` returns the last consolidated state, however old, and only on one rank. So each rank
saves its local state by parameter name, and these merge as the optimizers of pipeline stages do.
"""

from collections.abc import Collection
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shardkeep.errors import CheckpointError
from shardkeep.planner.keys import Path, dotted


class ZeroShare:
    """Presents a `ZeroRedundancyOptimizer` as an optimizer with all parameters but only this rank's state."""

    def __init__(self, zero: Any, path: Path) -> None:
        if not isinstance(getattr(zero, "optim", None), Optimizer):
            raise CheckpointError(
                f"{dotted(path)} is a ZeroRedundancyOptimizer with overlap_with_ddp=True, whose state "
                "torch does not expose."
            )
        self.zero = zero
        self._path = path
        self._mine = {id(tensor) for group in zero.optim.param_groups for tensor in group["params"]}

    @property
    def param_groups(self) -> Any:
        return self.zero.param_groups

    @property
    def state(self) -> Any:
        return self.zero.optim.state

    def holds(self, parameter: Tensor) -> bool:
        return id(parameter) in self._mine

    def require_within(self, members: Collection[int]) -> None:
        """Raise unless the saving global ranks, `members`, include all that hold part of the state."""
        import torch.distributed as dist

        if not all(rank in members for rank in dist.get_process_group_ranks(self.zero.process_group)):
            raise CheckpointError(
                f"{dotted(self._path)} is a ZeroRedundancyOptimizer, and part of its state is on ranks that "
                "take no part in this call. Only a save on every rank of its process group has all of it."
            )

    def state_dict(self) -> dict[str, Any]:
        raw = Optimizer.state_dict(self.zero)
        keys = self._keys(raw)
        return raw | {"state": {keys[id(tensor)]: state for tensor, state in self.state.items()}}

    def load_state_dict(self, raw: dict[str, Any]) -> None:
        local, keys = self.zero.optim, self._keys(raw)
        groups = [
            listed | {"params": [keys[id(tensor)] for tensor in group["params"]]}
            for listed, group in zip(raw["param_groups"], local.param_groups, strict=True)
        ]
        local.load_state_dict(raw | {"param_groups": groups})
        for outer, inner in zip(self.param_groups, local.param_groups, strict=True):
            outer.update(inner | {"params": outer["params"]})

    def _keys(self, raw: dict[str, Any]) -> dict[int, Any]:
        return {
            id(tensor): key
            for group, listed in zip(self.param_groups, raw["param_groups"], strict=True)
            for tensor, key in zip(group["params"], listed["params"], strict=True)
        }
