"""Finding the tensor subclasses with codes and scales in a stock folder, whose metadata calls them plain."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shardkeep.backend import (
    BackendError,
    Box,
    CheckpointError,
    Entry,
    FormatContext,
    flatten_subclass,
    read_ranges,
)
from shardkeep_backends.formats.dcp.metadata import ArchiveRange, StockIndex

if TYPE_CHECKING:
    from shardkeep_backends.formats.dcp.archives import Archives

_HEAD = 512
_WRAPPER = b"_rebuild_wrapper_subclass"
"""The function that the pickle of such a subclass names within its first `_HEAD` bytes."""

Flattened = dict[Entry, bytes | list[tuple[Box, int, Callable[[Any], Any]]]]


def find_subclasses(
    context: FormatContext, index: StockIndex, archives: Callable[[], "Archives"]
) -> dict[str, Flattened]:
    """Return the entries that replace each such tensor, by its flat key.

    A key whose archives cannot be parsed stays a plain tensor, so that only a load of that key fails.
    """
    kinds = {entry: _first_of_each_kind(entry, index) for entry in index.entries if entry.kind == "tensor"}
    # A subclass has more records than a plain tensor, and so another length. One archive of each dtype, shape
    # and length therefore tells for all, which keeps the number of reads small.
    probes = {kind: extent for its in kinds.values() for kind, extent in its.items()}
    try:
        ranges = [(extent.key, extent.offset, min(extent.length, _HEAD)) for extent in probes.values()]
        heads = read_ranges(context.store, context.workers, ranges, max_gap=0)
    except BackendError:
        raise
    except CheckpointError:
        return {}
    wrappers = {kind for kind, head in zip(probes, heads, strict=True) if _WRAPPER in head}
    found = {}
    for entry, firsts in kinds.items():
        if wrappers.isdisjoint(firsts):
            continue
        try:
            samples = archives().samples(firsts.values())
            key = str(entry.path[0])
            shards = [(box, samples[firsts[_kind(entry, box, e)]]) for box, e in index.extents[key]]
            if flattened := flatten_subclass(entry, shards):
                found[key] = flattened
        except BackendError:
            raise
        except CheckpointError:
            continue
    return found


def _kind(entry: Entry, box: Box, extent: ArchiveRange) -> object:
    return entry.dtype, box.sizes, extent.length


def _first_of_each_kind(entry: Entry, index: StockIndex) -> dict[object, ArchiveRange]:
    shards = index.extents[str(entry.path[0])]
    if any(extent.transforms for _, extent in shards):
        return {}
    return {_kind(entry, box, extent): extent for box, extent in reversed(shards)}
