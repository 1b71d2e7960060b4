"""Which of a folder's files are the model's weights."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from shardkeep.backend import CheckpointNotFoundError, CorruptCheckpointError, ObjectInfo, Store
from shardkeep_backends.formats.hf import names
from shardkeep_backends.formats.hf.documents import LFS_POINTER, damaged, read_document
from shardkeep_backends.safetensors_header import PREFIX

logger = logging.getLogger("shardkeep")

Listing = Mapping[str, ObjectInfo]


@dataclass(frozen=True)
class Weights:
    """The weight files of a checkpoint, by key."""

    files: list[str]
    index: str | None = None
    """The file that names them, if one does."""
    weight_map: Mapping[str, str] = field(default_factory=dict)


def list_folder(store: Store, folder: str = "") -> dict[str, ObjectInfo]:
    """One level of the location. A single file is listed under the empty key."""
    listing = {info.key: info for info in store.list(folder, recursive=False)}
    return listing or ({"": single} if not folder and (single := store.stat("")) else {})


def look_up(store: Store, keys: Collection[str], top: Listing | None = None) -> dict[str, ObjectInfo]:
    """Those of `keys` that exist, from one listing of each folder. `top` saves that of the top level."""
    known: dict[str, ObjectInfo] = {}
    for folder in {key[: key.rfind("/") + 1] for key in keys}:
        known |= top if top is not None and not folder else list_folder(store, folder)
    # A network file system may list late what it finds by name.
    return {key: info for key in keys if (info := known.get(key) or store.stat(key))}


def detect(store: Store, listing: Listing) -> bool:
    """Whether the location holds safetensors weights, sound or not, or an unfinished export."""
    if "" in listing:
        return store.uri.endswith(names.SUFFIX) or _starts_like_safetensors(store, listing[""].size)
    if names.MARKER in listing or _has_weights(listing):
        return True
    return names.SHARDED in listing and _has_rank_shards(list_folder(store, names.SHARDED))


def find_weights(store: Store, listing: Listing) -> Weights:
    """Choose as transformers does where it has a rule, and refuse where a guess could mix two models."""
    if "" in listing:
        return Weights([""])
    if names.MARKER in listing:
        raise CheckpointNotFoundError(
            f"The export at {store.uri} is incomplete: it is still running, or it failed ({names.MARKER} "
            "is there). Wait for it, or export again with overwrite=True."
        )
    if names.SHARDED in listing and not listing.keys() & {names.WEIGHTS, names.INDEX}:
        # Whatever else lies beside per-rank shards is a stray, or a consolidation that has not finished.
        shards = list_folder(store, names.SHARDED)
        if _has_rank_shards(shards):
            return _choose(store, names.SHARDED, shards)
    if _has_weights(listing):
        return _choose(store, "", listing)
    there = f"It holds only {_some(listing)}." if listing else "Nothing is there."
    raise CheckpointNotFoundError(f"There are no safetensors weights at {store.uri}. {there} Check the URI.")


def _starts_like_safetensors(store: Store, size: int) -> bool:
    start = store.read_range("", 0, min(size, len(LFS_POINTER)))
    return start[PREFIX : PREFIX + 1] == b"{" and int.from_bytes(start[:PREFIX], "little") <= size - PREFIX


def _has_weights(listing: Listing) -> bool:
    files = (key.rpartition("/")[2] for key in listing)
    return any(names.is_safetensors(name.removesuffix(".index.json")) for name in files)


def _has_rank_shards(listing: Listing) -> bool:
    files = (key.removeprefix(names.SHARDED) for key in listing)
    return any(name == names.SHARD_LIST or names.RANK_SHARD.fullmatch(name) for name in files)


def _choose(store: Store, folder: str, listing: Listing) -> Weights:
    here = {key.removeprefix(folder) for key in listing}
    if names.SHARD_LIST in here:
        return _listed_shards(store, folder)
    indexes = sorted(name for name in here if name.endswith(f"{names.SUFFIX}.index.json") and name[0] != ".")
    if names.WEIGHTS in here:
        return _single_or_indexed(store, folder, listing)
    if names.INDEX in here or len(indexes) == 1:
        return read_index(store, folder, names.INDEX if names.INDEX in here else indexes[0])
    if indexes:
        raise CorruptCheckpointError(
            f"{store.where(folder)} has several indexes ({_some(indexes)}), and no {names.INDEX}. "
            "Keep one model in a folder."
        )
    files = _unindexed(store, folder, sorted(filter(names.is_safetensors, here)))
    return Weights([folder + name for name in files])


def _single_or_indexed(store: Store, folder: str, listing: Listing) -> Weights:
    single = Weights([folder + names.WEIGHTS])
    if folder + names.INDEX not in listing:
        return single
    try:
        indexed = read_index(store, folder, names.INDEX)
    except CorruptCheckpointError:
        return single
    if single.files[0] in indexed.files:
        return indexed
    if all(key in listing for key in indexed.files):
        logger.warning(
            "%s holds both %s and an index of other files. The single file is read, as transformers does. "
            "Remove whichever is left over from an earlier save.",
            *(store.where(folder), names.WEIGHTS),
        )
    return single


def read_index(store: Store, folder: str, name: str) -> Weights:
    key = folder + name
    weight_map = read_document(store, key).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise damaged(store, key, 'it has no "weight_map" from tensors to files')
    files = {str(file): file for file in weight_map.values()}
    keys = {text: _key_of(store, key, folder, file) for text, file in files.items()}
    placed = {tensor: keys[str(file)] for tensor, file in weight_map.items()}
    return Weights(sorted(set(placed.values())), key, placed)


def _listed_shards(store: Store, folder: str) -> Weights:
    key = folder + names.SHARD_LIST
    files = read_document(store, key).get("files")
    if not isinstance(files, list) or not files:
        raise damaged(store, key, 'it has no list of "files"')
    return Weights(list(dict.fromkeys(_key_of(store, key, folder, file) for file in files)), key)


def _key_of(store: Store, index: str, folder: str, file: object) -> str:
    if not isinstance(file, str) or not names.stays_inside(file.removeprefix("./")):
        raise damaged(store, index, f"it names {repr(file)[:200]}, which is not a file within the folder")
    return folder + file.removeprefix("./")


def _unindexed(store: Store, folder: str, files: list[str]) -> list[str]:
    """With no index, files with standard names are the model, and any others are strays."""
    shards = [name for name in files if names.RANK_SHARD.fullmatch(name)]
    series: dict[tuple[str, int], dict[int, str]] = {}
    for name in files:
        if name not in shards and (found := names.NUMBERED.fullmatch(name)):
            series.setdefault((found["stem"], int(found["count"])), {})[int(found["number"])] = name
    standard = {label: members for label, members in series.items() if label[0] == "model"}
    if len(standard) + bool(shards) > 1:
        examples = [*(min(members.values()) for members in standard.values()), *shards[:1]]
        raise CorruptCheckpointError(
            f"{store.where(folder)} has no index, and holds files of more than one save ({_some(examples)}). "
            "Remove the stale ones."
        )
    if shards:
        return shards
    for (_, count), members in (standard or series).items():
        # Some publishers count from 0.
        first = 0 if 0 in members else 1
        if absent := next((n for n in range(first, first + count) if n not in members), None):
            raise CorruptCheckpointError(
                f"{store.where(folder)} has {min(members.values())}, but lacks file {absent} of those "
                f"{count}. Copy or download the folder again."
            )
    return [name for members in standard.values() for name in members.values()] or files


def _some(items: Collection[str]) -> str:
    return ", ".join(sorted(items)[:5]) + (", ..." if len(items) > 5 else "")
