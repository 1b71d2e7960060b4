"""Warns when a conversion to a narrower floating-point dtype turns finite values into infinities."""

import warnings
from itertools import product

import torch
from torch import Tensor

from shardkeep.planner.boxes import whole
from shardkeep.planner.dtypes import FLOATS
from shardkeep.planner.keys import Path, dotted
from shardkeep.tensors.memory import DTYPE_NAMES, DTYPES

_SLAB = 1 << 20
NARROWING = frozenset(
    (DTYPES[source], DTYPES[target])
    for source, target in product(FLOATS, FLOATS)
    if torch.finfo(DTYPES[source]).max / 2 > torch.finfo(DTYPES[target]).max
)
"""The (source, target) dtypes for which the target has fewer exponent bits."""


def warn_of_overflow(source: Tensor, dtype: torch.dtype, path: Path) -> None:
    """Warn if a finite element of `source` is infinite in `dtype`."""
    if (source.dtype, dtype) not in NARROWING or not source.numel():
        return
    source, limit = source.detach(), torch.finfo(dtype).max
    # The extremes need no temporary tensor, and settle nearly every case. A NaN fails this test.
    if float(torch.maximum(source.amax(), -source.amin())) <= limit:
        return
    box = whole(tuple(source.shape))
    slabs = (source[slab.within(box)] for slab in box.slabs(_SLAB))
    if any((slab.to(dtype).isinf() & slab.isfinite()).any() for slab in slabs):
        warnings.warn(
            f"{dotted(path)} has finite values that become infinite in {DTYPE_NAMES[dtype]}, whose largest "
            f"value is {limit:g}. Use a dtype with a wider range, or no conversion.",
            stacklevel=2,
        )
