"""Telling what the native format wrote from what it must leave alone, and what of that can go."""

import re

from shardkeep.backend import Holdings, ObjectInfo, Store
from shardkeep_backends.formats.native import commit, manifest

_ONCE_COMMITTED = "committed"
"""An empty object in a save's folder. If the manifest names another save, this one has been replaced."""
_OURS = re.compile(
    manifest.FOLDER.pattern
    + r"(\d{5,}-\d+-\w+\.safetensors|parts/\d+-of-\d+\.json|epochs/\d+\.json"
    + rf"|parts/committer|{_ONCE_COMMITTED}"
    + rf"|(parts/|epochs/)?\.(\d|committer|{_ONCE_COMMITTED})[\w.-]*\.tmp)"
)
"""All that a save can leave in its folder, the temporary files of a killed one included."""
_HALF_WRITTEN_MANIFEST = re.compile(rf"\.{re.escape(manifest.KEY)}\.\w+\.tmp")


def holdings(store: Store) -> Holdings:
    """Objects are known by their names, so a checkpoint whose manifest is damaged can be removed too."""
    listing = list(store.list(recursive=False))
    markers = [top.key for top in listing if top.key == manifest.KEY]
    saves = _saves(store, listing)
    data: list[str] = []
    copies = [info.key for found in saves.values() for info in found if commit.COPY.fullmatch(info.key)]
    if committed := commit.committed(store):
        # It may have been committed since the listing.
        markers = [manifest.KEY]
        listed = [info.key for info in saves.pop(manifest.folder(committed.id), [])]
        # A listing may lag, so the objects that the manifest names are added.
        data = [*dict.fromkeys([*listed, *(key for key, _ in committed.keyed())])]
    elif markers or copies:
        # Nothing says which save a damaged manifest belongs to.
        data, saves = [info.key for found in saves.values() for info in found], {}
    return Holdings([*markers, *copies], [key for key in data if key not in copies], list(saves.values()))


def remove_save(store: Store, save_id: str) -> None:
    store.delete([info.key for info in _objects_in(store, manifest.folder(save_id))])


def remove_other_saves(store: Store, save_id: str, stale_before: float) -> None:
    """After the commit of `save_id`: delete the saves that were replaced, or were abandoned long ago.

    A job that overwrites at the same time may replace this save without ever having seen it. So if there is
    one, this save says that it has committed and then looks at the manifest again. Either that job finds
    the word, or this one finds that job's manifest.
    """
    own = manifest.folder(save_id)
    rivals = False
    for top, found in _saves(store, [top for top in store.list(recursive=False) if top.key != own]).items():
        replaced = any(info.key == top + _ONCE_COMMITTED for info in found)
        spare = replaced or max(info.modified for info in found) < stale_before
        # Another job may have committed since we did.
        if spare and top != manifest.folder(commit.read(store).id):
            store.delete([info.key for info in found])
        elif manifest.FOLDER.fullmatch(top):
            rivals = True
    if rivals:
        store.put(own + _ONCE_COMMITTED, [], size=0)
        if commit.read(store).id != save_id:
            remove_save(store, save_id)


def _saves(store: Store, listing: list[ObjectInfo]) -> dict[str, list[ObjectInfo]]:
    """The objects of each save that has any, by its key at the top."""
    saves = {top.key: [top] for top in listing if _HALF_WRITTEN_MANIFEST.fullmatch(top.key)}
    for top in listing:
        if manifest.FOLDER.fullmatch(top.key) and (found := _objects_in(store, top.key)):
            saves[top.key] = found
    return saves


def _objects_in(store: Store, folder: str) -> list[ObjectInfo]:
    return [info for info in store.list(folder) if _OURS.fullmatch(info.key)]
