"""Finds which files of a Hugging Face folder hold the model's weights."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from shardkeep.backend import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    ObjectInfo,
    Store,
)
from shardkeep_backends.formats.hf import names
from shardkeep_backends.formats.hf.documents import LFS_POINTER, damaged, read_document
from shardkeep_backends.limits import stays_inside
from shardkeep_backends.safetensors_header import PREFIX

logger = logging.getLogger("shardkeep")

Listing = Mapping[str, ObjectInfo]


class AmbiguousVariantError(CheckpointError):
    """A folder has several variants of its weights, and no main one."""


@dataclass(frozen=True)
class Weights:
    """The store keys of a checkpoint's weight files."""

    files: list[str]
    index: str | None = None
    """The key of the index or shard list that names `files`, if there is one."""
    weight_map: Mapping[str, str] = field(default_factory=dict)
    stem: str | None = None
    """Which of `names.STEMS` the files are named after, if any."""
    is_pickle: bool = False


def list_folder(store: Store, folder: str = "") -> dict[str, ObjectInfo]:
    """List one level of `folder`. If the store's URI names a single file, its key is the empty string."""
    listing = {info.key: info for info in store.list(folder, recursive=False)}
    return listing or ({"": single} if not folder and (single := store.stat("")) else {})


def look_up(store: Store, keys: Collection[str], top: Listing | None = None) -> dict[str, ObjectInfo]:
    """Return the `ObjectInfo` of each of `keys` that exists, listing each parent folder once.

    `top` is a listing of the top level that the caller already has.
    """
    known: dict[str, ObjectInfo] = {}
    for folder in {key[: key.rfind("/") + 1] for key in keys}:
        known |= top if top is not None and not folder else list_folder(store, folder)
    # Fall back to stat: on a network file system, a new file may be missing from a cached listing.
    return {key: info for key in keys if (info := known.get(key) or store.stat(key))}


def detect(store: Store, listing: Listing) -> bool:
    """Return whether the location holds safetensors weights (even damaged ones) or an unfinished export."""
    if "" in listing:
        return store.uri.endswith(names.SUFFIX) or _starts_like_safetensors(store, listing[""].size)
    if names.MARKER in listing or _has_weights(listing):
        return True
    return names.SHARDED in listing and _has_rank_shards(list_folder(store, names.SHARDED))


def detect_pickles(store: Store, listing: Listing) -> bool:
    """Return whether the folder holds weights from `torch.save` under a standard name."""
    return any(file and file.is_pickle for file in map(names.parse, listing))


def find_weights(store: Store, listing: Listing, variant: str | None = None) -> Weights:
    """Select the weight files to load, with the same precedence as transformers.

    Raises if an export is unfinished, if there are no weights, or if the files may belong to two models.
    """
    if "" in listing:
        if variant:
            raise CheckpointError(f"The option variant needs a folder, and {store.uri} is one file.")
        return Weights([""], stem=file.stem if (file := names.parse(store.uri.rpartition("/")[2])) else None)
    if names.MARKER in listing:
        raise CheckpointNotFoundError(
            f"The export at {store.uri} is incomplete: it is still running, or it failed ({names.MARKER} "
            "is there). Wait for it, or export again with overwrite=True."
        )
    if variant:
        return _standard_weights(store, listing, variant)
    if names.SHARDED in listing and not listing.keys() & {names.WEIGHTS, names.INDEX}:
        # Prefer the per-rank shards. With no top-level index or model.safetensors, other weight files are
        # unrelated, or come from an unfinished consolidation.
        shards = list_folder(store, names.SHARDED)
        if _has_rank_shards(shards):
            return _choose(store, names.SHARDED, shards)
    files = {key: file for key in listing if (file := names.parse(key))}
    main = {(file.stem, file.is_pickle) for file in files.values() if not file.variant}
    variants = {file.variant for file in files.values() if file.variant}
    # Other safetensors files beside an adapter, or beside a diffusers model, are not part of it.
    owned = {(names.DIFFUSERS, False)} if names.CONFIG in listing else set()
    owned |= {(names.ADAPTER, False)} if names.ADAPTER_CONFIG in listing else set()
    if (names.MODEL, False) not in main and (main & owned or (main and not _has_weights(_main(listing)))):
        return _standard_weights(store, listing, None)
    if len(variants) > 1 and not main:
        raise AmbiguousVariantError(
            f"{store.uri} has only variants of its weights. Choose one with the option variant: "
            f"{', '.join(sorted(variants))}."
        )
    if variants and not main and not _has_weights(_main(listing)):
        return _standard_weights(store, listing, variants.pop())
    if _has_weights(listing):
        weights = _choose(store, "", _main(listing))
        named = [weights.index] if weights.index else weights.files
        stems = {files[key].stem if key in files else None for key in named}
        return replace(weights, stem=stems.pop() if len(stems) == 1 else None)
    there = f"It holds only {_abbreviated(listing)}." if listing else "Nothing is there."
    raise CheckpointNotFoundError(f"There are no safetensors weights at {store.uri}. {there} Check the URI.")


def _main(listing: Listing) -> Listing:
    """Return the listing without the files of variants."""
    return {key: info for key, info in listing.items() if not ((file := names.parse(key)) and file.variant)}


def _standard_weights(store: Store, listing: Listing, variant: str | None) -> Weights:
    """Select among the files with standard names: safetensors first, and one file before a series."""
    parsed = {key: file for key in listing if (file := names.parse(key))}
    if not (files := [file for file in parsed.values() if file.variant == variant]):
        known = sorted({file.variant for file in parsed.values() if file.variant})
        raise CheckpointNotFoundError(
            f"{store.uri} has no weights of the variant {variant!r}. "
            + (f"Its variants are: {', '.join(known)}." if known else "It has no variants.")
        )
    best = min(files, key=lambda file: (names.STEMS.index(file.stem), file.is_pickle))
    keys = sorted(key for key, file in parsed.items() if file == best)
    indexes = [key for key in keys if names.is_index(key)]
    if whole := [key for key in keys if key not in indexes and "-of-" not in key]:
        return Weights(whole, stem=best.stem, is_pickle=best.is_pickle)
    weights = read_index(store, "", indexes[0]) if indexes else Weights(_unindexed(store, "", keys))
    return replace(weights, stem=best.stem, is_pickle=best.is_pickle)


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
    """Select one folder's weights by shard list, model.safetensors, index or file names, in that order."""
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
            f"{store.where(folder)} has several indexes ({_abbreviated(indexes)}), and no {names.INDEX}. "
            "Keep one model in a folder."
        )
    files = _unindexed(store, folder, sorted(filter(names.is_safetensors, here)))
    return Weights([folder + name for name in files])


def _single_or_indexed(store: Store, folder: str, listing: Listing) -> Weights:
    """Select model.safetensors alone, unless a valid index names it as one of the weight files."""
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
    """Parse a `*.safetensors.index.json` file, whose "weight_map" gives the file of each tensor."""
    key = folder + name
    weight_map = read_document(store, key).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise damaged(store, key, 'it has no "weight_map" from tensors to files')
    files = {str(file): file for file in weight_map.values()}
    keys = {text: _key_of(store, key, folder, file) for text, file in files.items()}
    key_by_tensor = {tensor: keys[str(file)] for tensor, file in weight_map.items()}
    return Weights(sorted(set(key_by_tensor.values())), key, key_by_tensor)


def _listed_shards(store: Store, folder: str) -> Weights:
    key = folder + names.SHARD_LIST
    files = read_document(store, key).get("files")
    if not isinstance(files, list) or not files:
        raise damaged(store, key, 'it has no list of "files"')
    return Weights(list(dict.fromkeys(_key_of(store, key, folder, file) for file in files)), key)


def _key_of(store: Store, index: str, folder: str, file: object) -> str:
    """Return the store key of a file that `index` names. Raises if the name leads out of the folder."""
    if not isinstance(file, str) or not stays_inside(file.removeprefix("./")):
        raise damaged(store, index, f"it names {repr(file)[:200]}, which is not a file within the folder")
    return folder + file.removeprefix("./")


def _unindexed(store: Store, folder: str, files: list[str]) -> list[str]:
    """Select the weight files of a folder with no index, and check that no numbered file is missing.

    If some files have standard names (per-rank shards or model-N-of-M), all other files are ignored.
    """
    shards = [name for name in files if names.RANK_SHARD.fullmatch(name)]
    series: dict[tuple[str, int], dict[int, str]] = {}
    for name in files:
        if name not in shards and (found := names.NUMBERED.fullmatch(name)):
            series.setdefault((found["stem"], int(found["count"])), {})[int(found["number"])] = name
    standard = {label: members for label, members in series.items() if label[0] == "model"}
    if len(standard) + bool(shards) > 1:
        examples = [*(min(members.values()) for members in standard.values()), *shards[:1]]
        raise CorruptCheckpointError(
            f"{store.where(folder)} has no index, and holds files of more than one save "
            f"({_abbreviated(examples)}). Remove the stale ones."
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


def _abbreviated(items: Collection[str]) -> str:
    return ", ".join(sorted(items)[:5]) + (", ..." if len(items) > 5 else "")
