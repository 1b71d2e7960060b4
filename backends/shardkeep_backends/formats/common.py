"""Logic that several formats share."""

from collections.abc import Iterable, Mapping, Sequence

from shardkeep.backend import (
    Catalog,
    CheckpointError,
    CheckpointNotFoundError,
    Entry,
    ObjectInfo,
    Store,
    WriteItem,
    dotted,
)

VERSIONS = (1, 2)
"""The versions of the native manifest, and of the dcp format's extended index, that this release reads."""
_MIN_OBJECT = 32 << 20
_MAX_OBJECT = 2 << 30


def target_object_size(items: Sequence[WriteItem], threads: int) -> int:
    """Return the size of data object that gives each thread one to write, within fixed bounds."""
    return min(max(sum(item.nbytes for item in items) // threads, _MIN_OBJECT), _MAX_OBJECT)


def first_missing(store: Store, listing: Iterable[ObjectInfo], sizes: Mapping[str, int]) -> str | None:
    """Return the first key of `sizes` that the store lacks or holds with another size, or None."""
    listed = {info.key: info.size for info in listing}
    for key, size in sizes.items():
        # A network file system's listing can lag, so a mismatch is confirmed with a lookup by name.
        if listed.get(key) != size and (not (info := store.stat(key)) or info.size != size):
            return key
    return None


def not_committed(store: Store, index_key: str) -> CheckpointNotFoundError:
    return CheckpointNotFoundError(
        f"There is no committed checkpoint at {store.uri}: it has no {index_key}. "
        "Check the URI, and that the save finished."
    )


def version_for(entries: Iterable[Entry]) -> int:
    """Return the lowest format version whose readers understand these entries."""
    return 2 if _frozen_keys(entries) else 1


def _frozen_keys(entries: Iterable[Entry]) -> list[str]:
    """Return the keys of the parameters of which `Trainable` has stored only a digest."""
    return [dotted(entry.path[:-1]) for entry in entries if entry.path[-1:] == ("__frozen__",)]


def require_frozen_weights(catalog: Catalog) -> None:
    """For a format that other libraries read: raise if `Trainable` has left out a parameter."""
    if absent := _frozen_keys(catalog.entries):
        raise CheckpointError.listing(
            "This format cannot hold an sk.Trainable. Use the native or the dcp format, or load the state "
            "into the model and export that. These frozen parameters have only a digest:",
            absent,
        )
