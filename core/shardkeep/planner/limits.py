"""The most that a checkpoint may describe, in any format. A save is held to the same as a load.

The limits on stored documents are in `shardkeep_backends.limits`. docs/limits.md lists both.
"""

MAX_ENTRIES = 1 << 22
MAX_DEPTH = 100
"""Of a path, and of the containers inside one value."""
MAX_DIMENSIONS = 64
"""Of a tensor, and of a mesh."""
MAX_BYTES = (1 << 63) - 1
"""Of a tensor, with each empty dimension counted as 1: torch's strides must not overflow."""
MAX_WORLD_SIZE = 1 << 20
MAX_PIECES = 1 << 22
"""That a mesh cuts one tensor into: its shards, times the strides of its cuts."""
MAX_LISTED_RANKS = 1 << 24
"""In all of a catalog's `rank_sets` together."""
