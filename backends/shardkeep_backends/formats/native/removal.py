"""Listing the objects that native saves wrote, and deleting saves that were replaced or abandoned."""

import re

from shardkeep.backend import ObjectInfo, Store, StoredObjects
from shardkeep_backends.formats.native import commit, manifest

_COMMITTED_MARKER = "committed"
"""An empty object in the folder of a save that has committed.

If the manifest names another save, the marked save has been replaced and can be deleted.
"""
_OURS = re.compile(
    manifest.FOLDER.pattern
    + r"(\d{5,}-\d+-\w+\.safetensors|parts/\d+-of-\d+\.json|epochs/\d+\.json|\d+-dropped\.json"
    + rf"|parts/committer|{_COMMITTED_MARKER}"
    + rf"|(parts/|epochs/)?\.(\d|committer|{_COMMITTED_MARKER})[\w.-]*\.tmp)"
)
"""Matches every key that a save can leave in its folder, including the temporary files of a killed save."""
_HALF_WRITTEN_MANIFEST = re.compile(rf"\.{re.escape(manifest.KEY)}\.\w+\.tmp")


def stored_objects(store: Store) -> StoredObjects:
    """Classify the format's objects. They are recognized by name, so a damaged manifest is no obstacle."""
    listing = list(store.list(recursive=False))
    markers = [top.key for top in listing if top.key == manifest.KEY]
    saves = _saves(store, listing)
    data: list[str] = []
    copies = [info.key for found in saves.values() for info in found if commit.COPY.fullmatch(info.key)]
    if committed := commit.committed(store):
        # The manifest may have been committed after the listing.
        markers = [manifest.KEY]
        listed = [info.key for info in saves.pop(manifest.folder(committed.id), [])]
        # A listing may lag, so the objects that the manifest names are added.
        data = [*dict.fromkeys([*listed, *(key for key, _ in committed.keyed())])]
    elif markers or copies or store.stat(manifest.KEY):
        # The manifest is damaged, so any of the saves may be the committed one. It is also looked up by name,
        # because the listing may lag.
        markers = [manifest.KEY]
        data, saves = [info.key for found in saves.values() for info in found], {}
    return StoredObjects(
        [*markers, *copies], [key for key in data if key not in copies], list(saves.values())
    )


def remove_save(store: Store, save_id: str) -> None:
    store.delete([info.key for info in _objects_in(store, manifest.folder(save_id))])


def remove_other_saves(store: Store, save_id: str, stale_before: float) -> None:
    """After `save_id` has committed, delete the saves that were replaced or abandoned long ago.

    A concurrent overwrite may replace this save without ever reading its manifest, which would leak this
    save's objects. So if another save's folder remains, this function writes a `committed` marker and then
    reads the manifest again. If the other job commits after that read, it finds the marker and deletes this
    save. If it committed before, the read shows that, and this save deletes itself.
    """
    own = manifest.folder(save_id)
    concurrent = False
    for top, found in _saves(store, [top for top in store.list(recursive=False) if top.key != own]).items():
        replaced = any(info.key == top + _COMMITTED_MARKER for info in found)
        removable = replaced or max(info.modified for info in found) < stale_before
        # The manifest is read again, because another job may have committed since this save did.
        if removable and top != manifest.folder(commit.read(store).id):
            store.delete([info.key for info in found])
        elif manifest.FOLDER.fullmatch(top):
            concurrent = True
    if concurrent:
        store.put(own + _COMMITTED_MARKER, [], size=0)
        if commit.read(store).id != save_id:
            remove_save(store, save_id)


def _saves(store: Store, listing: list[ObjectInfo]) -> dict[str, list[ObjectInfo]]:
    """Return the objects of each non-empty save, by the save's top-level key."""
    saves = {top.key: [top] for top in listing if _HALF_WRITTEN_MANIFEST.fullmatch(top.key)}
    for top in listing:
        if manifest.FOLDER.fullmatch(top.key) and (found := _objects_in(store, top.key)):
            saves[top.key] = found
    return saves


def _objects_in(store: Store, folder: str) -> list[ObjectInfo]:
    return [info for info in store.list(folder) if _OURS.fullmatch(info.key)]
