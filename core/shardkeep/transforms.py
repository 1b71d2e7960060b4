"""Transforms describe how the tensors in a checkpoint become those of a model: fused, stacked, and so on.

In a pattern, `*` stands for any text, and each `*` of a target repeats that of the source.
"""

from shardkeep.planner.transforms import (
    Concat,
    Permute,
    Rename,
    Resize,
    Split,
    Stack,
    Transpose,
    Unstack,
    invert,
)

__all__ = ["Concat", "Permute", "Rename", "Resize", "Split", "Stack", "Transpose", "Unstack", "invert"]
