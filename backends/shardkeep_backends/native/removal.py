"""Telling what the native format wrote from what it must leave alone."""

from shardkeep.backend import Holdings, ObjectInfo, Store
from shardkeep_backends.native import manifest
from shardkeep_backends.native.writer import HALF_WRITTEN_MANIFEST, OURS


def holdings(store: Store) -> Holdings:
    """Objects are known by their names, so a checkpoint whose manifest is damaged can be removed too."""
    markers: list[str] = []
    saves: dict[str, list[ObjectInfo]] = {}
    for top in list(store.list(recursive=False)):
        if top.key == manifest.KEY:
            markers.append(top.key)
        elif HALF_WRITTEN_MANIFEST.fullmatch(top.key):
            saves[top.key] = [top]
        elif manifest.FOLDER.fullmatch(top.key):
            saves[top.key] = [info for info in store.list(top.key) if OURS.fullmatch(info.key)]
    data: list[ObjectInfo] = []
    if committed := manifest.committed(store):
        # It may have been committed since the listing.
        markers = [manifest.KEY]
        data = saves.pop(manifest.folder(committed.id), [])
    elif markers:
        # Nothing says which save a damaged manifest belongs to.
        data, saves = [info for found in saves.values() for info in found], {}
    return Holdings(markers, [info.key for info in data], [found for found in saves.values() if found])
