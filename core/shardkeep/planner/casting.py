"""Decides which tensors the `dtype` option converts."""

from shardkeep.planner.boxes import Shape
from shardkeep.planner.dtypes import FLOATS
from shardkeep.planner.keys import Path, dotted

COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
"""The names of the scalar fields in the per-parameter state of torch's optimizers."""


def converted(path: Path, dtype: str, shape: Shape, wanted: str | None) -> str:
    """Return the dtype that a tensor gets when the `dtype` option is `wanted`.

    Only floating-point tensors are converted. An optimizer's counters and hyperparameters are not, because in
    bfloat16 a step count stops increasing at 256.
    """
    if not wanted or dtype not in FLOATS:
        return dtype
    if not shape:
        words = dotted(path).split(".")
        if "param_groups" in words or ("state" in words and words[-1] in COUNTERS):
            return dtype
    return wanted
