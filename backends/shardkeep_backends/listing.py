"""Listing a folder of a store that has only a flat set of keys."""

from collections.abc import Iterable

from shardkeep.backend import ObjectInfo


def list_objects(objects: Iterable[ObjectInfo], folder: str, recursive: bool) -> list[ObjectInfo]:
    """Return the objects under `folder`, sorted. Without `recursive`, each subfolder is one item."""
    listing = {}
    for info in objects:
        if info.key.startswith(folder):
            top, slash, _ = info.key.removeprefix(folder).partition("/")
            item = ObjectInfo(f"{folder}{top}/", 0, 0) if slash and not recursive else info
            listing[item.key] = item
    return [listing[key] for key in sorted(listing)]
