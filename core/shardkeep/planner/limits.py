"""Upper limits on what a checkpoint of any format may describe. Saves and loads enforce the same limits.

The backends' `limits` module has the limits on stored documents. docs/limits.md lists both.
"""

MAX_ENTRIES = 1 << 22
MAX_DEPTH = 100
"""The most parts in a path, and the deepest nesting of containers inside one value."""
MAX_DIMENSIONS = 64
"""The most dimensions of a tensor or a mesh."""
MAX_BYTES = (1 << 63) - 1
"""The largest tensor. Empty dimensions count as 1, so that torch's strides cannot overflow."""
MAX_WORLD_SIZE = 1 << 20
MAX_PIECES = 1 << 22
"""The most pieces that a mesh may cut one tensor into: its shards, times the strides of its cuts."""
MAX_LISTED_RANKS = 1 << 24
"""The most ranks in all of a catalog's `rank_sets` together."""
