"""What the `dtype` option converts."""

from shardkeep.planner.boxes import Shape
from shardkeep.planner.dtypes import FLOATS
from shardkeep.planner.keys import Path, dotted

COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
"""The scalars in the state of torch's optimizers."""


def converted(path: Path, dtype: str, shape: Shape, wanted: str | None) -> str:
    """The dtype that a tensor gets when the option is `wanted`.

    An optimizer's counters and hyperparameters stay as they are: in bfloat16 a step count stops at 256.
    """
    if not wanted or dtype not in FLOATS:
        return dtype
    if not shape:
        words = dotted(path).split(".")
        if "param_groups" in words or ("state" in words and words[-1] in COUNTERS):
            return dtype
    return wanted
