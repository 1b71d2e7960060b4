"""Dividing one rank's write items among data objects."""

import re
from collections.abc import Sequence
from itertools import groupby

from shardkeep.backend import WriteItem
from shardkeep_backends.formats.common import target_object_size

_TINY = 1 << 20
"""Top-level subtrees smaller than this are stored together, under the label "state"."""
_MAX_ITEMS = 4_000
"""Bounds the memory for a header, which each I/O thread builds or parses at once."""

Bundle = tuple[str, list[WriteItem]]
"""The label and the items of one object."""


def bundle(items: Sequence[WriteItem], threads: int) -> list[Bundle]:
    """Group items into objects: separate ones for each large top-level subtree, enough for all threads."""
    target = target_object_size(items, threads)
    loose: list[WriteItem] = []
    subtrees: list[Bundle] = []
    for top, run in groupby(items, key=lambda item: item.entry.path[:-1][:1]):
        members = list(run)
        if top and sum(item.nbytes for item in members) >= _TINY:
            subtrees.append((re.sub(r"[^A-Za-z0-9_]", "_", str(top[0]))[:32] or "_", members))
        else:
            loose += members
    # The "state" objects come first, because readers look for a rank's own catalog in its first object.
    return [
        (label, part) for label, members in [("state", loose), *subtrees] for part in _split(members, target)
    ]


def _split(items: list[WriteItem], target: int) -> list[list[WriteItem]]:
    """Split items, in order, into parts of similar size near `target` bytes."""
    total = sum(item.nbytes for item in items)
    count = max(round(total / target), 1)
    parts: list[list[WriteItem]] = []
    position, current = 0, -1
    for item in items:
        share = (position + item.nbytes // 2) * count // (total + 1)
        if share != current or len(parts[-1]) == _MAX_ITEMS:
            parts.append([])
        parts[-1].append(item)
        position, current = position + item.nbytes, share
    return parts
