"""Side files: the files of a model folder other than weights, such as the tokenizer, config and code."""

import json
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from shardkeep.backend import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    FormatContext,
    Store,
)
from shardkeep_backends.formats.hf import names
from shardkeep_backends.formats.hf.configuration import stem_of_config
from shardkeep_backends.formats.hf.discovery import Listing, find_weights, list_folder
from shardkeep_backends.formats.hf.documents import (
    encode_document,
    read_document,
    refuse_placeholder,
    write_document,
)
from shardkeep_backends.limits import MAX_DOCUMENT, stays_inside

logger = logging.getLogger("shardkeep")

_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|distcp|h5|msgpack|onnx|onnx_data|gguf|ot|tflite)(\.index(\.\w+)?\.json)?"
)
_COPY_OF_WEIGHTS = re.compile(
    r".*\.(safetensors|h5|msgpack|onnx|gguf|ot|tflite)|consolidated.*\.pth|(onnx|openvino|original|coreml)/"
)
_OF_TRAINING = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state).*|(runs|checkpoint-\d+|sharded)/"
)
_OF_PROCESSORS = re.compile(r"(additional_chat_templates|.*(tokenizer|processor|feature_extractor).*)/")
"""The subfolders that transformers reads."""
_MODULES = "modules.json"
"""The file in which sentence-transformers lists the subfolders of a model's later stages."""
_COPY_SIZE = 1 << 20

Config = dict[str, Any] | None


@dataclass(frozen=True)
class SideFile:
    """A reference to a side file in a source store. Its content is read only when it is copied."""

    store: Store
    key: str
    size: int

    def copy_to(self, store: Store, key: str) -> None:
        offsets = range(0, self.size, _COPY_SIZE)
        pieces = (self.store.read_range(self.key, at, min(_COPY_SIZE, self.size - at)) for at in offsets)
        store.put(key, pieces, size=self.size)

    def require_content(self) -> None:
        """Raise if the file is unreadable, a Git LFS pointer or an HTML page."""
        refuse_placeholder(self.store, self.key, self.store.read_range(self.key, 0, min(self.size, 64)))


def parse_sources(value: Any) -> tuple[str, ...]:
    sources = value if isinstance(value, list | tuple) else [value]
    texts = [os.fspath(source) if isinstance(source, os.PathLike) else source for source in sources]
    if not all(isinstance(text, str) and text for text in texts):
        raise ValueError('a folder or a file, as a path or a URI such as "hf://org/model", or a list of them')
    return tuple(texts)


def side_files_of(store: Store, listing: Listing, *, trusted: bool = False) -> dict[str, SideFile]:
    """Return a folder's side files: all except weights, hidden files and Shardkeep's own files.

    Of the subfolders, those that transformers or sentence-transformers reads are included, whole.

    Symlinks that lead out of the folder are skipped unless `trusted`, which means that the user named the
    folder in the `side_files` option.
    """
    found = {key: info for key, info in listing.items() if not _WEIGHTS.fullmatch(key)}
    for folder in {*filter(_OF_PROCESSORS.fullmatch, listing), *_module_folders(store, listing)}:
        found |= {info.key: info for info in store.list(folder) if "/." not in info.key}
    return {
        key: SideFile(store, key, info.size)
        for key, info in found.items()
        if stays_inside(key)
        and not key.startswith((".", "shardkeep"))
        and (trusted or _resolves_inside(store, key))
    }


def copies_of_weights(keys: Iterable[str]) -> list[str]:
    """Return the files and subfolders that are likely to hold a model's weights, in any format."""
    named = (key for key in keys if names.parse(key) or _COPY_OF_WEIGHTS.fullmatch(key))
    return sorted(key for key in named if not key.startswith(".") and not names.is_index(key))


def left_behind(listing: Listing, taken: Collection[str]) -> list[str]:
    """Return what a conversion does not take, other than copies of the weights and a trainer's files."""
    folders = {key[: key.find("/") + 1] for key in taken}
    rest = {key for key in listing if key not in taken and key not in folders and not names.is_index(key)}
    rest = {key for key in rest if key.endswith("/") or _WEIGHTS.fullmatch(key)}
    # A safetensors file with a name of its own, such as that of a head, is no copy.
    copies = (key for key in copies_of_weights(rest) if names.parse(key) or not names.is_safetensors(key))
    return sorted(key for key in rest.difference(copies) if key[0] != "." and not _OF_TRAINING.fullmatch(key))


def _module_folders(store: Store, listing: Listing) -> set[str]:
    if _MODULES not in listing:
        return set()
    data = store.read(_MODULES, limit=MAX_DOCUMENT)
    try:
        paths = {f"{module['path']}/" for module in json.loads(data)}
    except (ValueError, TypeError, KeyError, RecursionError):
        return set()
    return paths.intersection(listing)


def _resolves_inside(store: Store, key: str) -> bool:
    """Return whether a file resolves inside its folder or the Hub cache's blobs. Logs a warning if not."""
    path, folder = store.local_path(key), store.local_path("")
    if path is None or folder is None:
        return True
    target, root = Path(path).resolve(), Path(folder).resolve()
    # In the cache of huggingface_hub, <cache>/<repo>/snapshots/<commit>/ holds only links to blobs.
    caches = [above.parent.parent for above in root.parents if above.name == "snapshots"]
    if target.is_relative_to(root) or any(
        target.is_relative_to(cache) and "blobs" in target.relative_to(cache).parts[:2] for cache in caches
    ):
        return True
    logger.warning(
        "%s is a link that leads out of its folder, so it is left behind. To copy what it leads to, name "
        "the folder in the option side_files.",
        store.where(key),
    )
    return False


def open_sources(context: FormatContext, sources: Sequence[str], stack: ExitStack) -> dict[str, SideFile]:
    """Return the files that the `side_files` option names, by name in the export. Later sources win."""
    files: dict[str, SideFile] = {}
    for source in sources:
        store = context.open_store(source)
        stack.callback(store.close)
        listing = list_folder(store)
        name = store.uri.rpartition("/")[2]
        if "" in listing and name not in (names.WEIGHTS, names.INDEX, names.MARKER):
            found = {name: SideFile(store, "", listing[""].size)}
        else:
            found = side_files_of(store, listing, trusted=True)
        if not found:
            raise CheckpointNotFoundError(
                f"The option side_files names {store.uri}, which has no file to copy. Nothing was written."
            )
        files |= found
    return files


class ExportSideFiles:
    """The side files of one export: generated configs, and files copied from a source folder."""

    def __init__(
        self, context: FormatContext, attachments: Mapping[str, Any], listing: Listing, stack: ExitStack
    ) -> None:
        self._context = context
        self._listing = listing
        self._given = attachments
        sources = context.options["side_files"]
        self._files: dict[str, SideFile] = (
            dict(self._given.get("side_files", {}))
            if sources is None
            else open_sources(context, sources, stack)
        )
        if sources is None and (left := attachments.get("left_behind")):
            logger.warning(
                "The conversion leaves behind %s. If the model needs any of that, copy it to %s.",
                *(", ".join(left), context.store.uri),
            )
        self.stem: str = (
            attachments.get("weights_stem") or self._stem_of_side_files() or self._existing_stem()
        )
        """The name of the weight files, by which the library that is to open them finds them."""
        self._existing_config: Config = None
        self.config: Config = self._given.get("config")
        """The first config found in: the model or source checkpoint, the side files, the destination."""
        if self.stem == names.ADAPTER:
            # Any config.json describes the base model, and is not adjusted to the adapter's tensors.
            self.config = None
            return
        file = self._files.pop(names.CONFIG, None)
        if file and not self.config:
            self.config = read_document(file.store, file.key)
        if names.CONFIG in listing and not self.config:
            try:
                self.config = self._existing_config = read_document(context.store, names.CONFIG)
            except CorruptCheckpointError as error:
                raise CheckpointError(f"The export would not load, so nothing was written. {error}") from None

    def documents(self, config: Config) -> dict[str, Any]:
        """Return the JSON files that are generated rather than copied, by name."""
        generation = None if names.GENERATION_CONFIG in self._files else self._given.get("generation_config")
        made = {names.CONFIG: config, names.GENERATION_CONFIG: generation}
        if self.stem == names.ADAPTER:
            made = {names.ADAPTER_CONFIG: self._given.get("adapter_config")}
        return {name: document for name, document in made.items() if document is not None}

    def keys(self, config: Config) -> list[str]:
        """Return the key of every side file that the export may write."""
        return [*self.documents(config), *self._files]

    def tasks(self, config: Config, *, quantized: bool) -> list[Callable[[], None]]:
        """Validate the side files, and return the tasks that write them.

        Unless the weights are `quantized`, quantization configs are not copied, and old ones are deleted.
        """
        store = self._context.store
        quantized |= self.stem == names.ADAPTER
        skipped = {*self.documents(config), *(() if quantized else names.QUANTIZATION_FILES)}
        files = {key: file for key, file in self._files.items() if key not in skipped}
        stale = [key for key in names.QUANTIZATION_FILES if key in self._listing and not quantized]
        self._context.workers.run([file.require_content for file in files.values()])
        made = [
            pair for pair in self.documents(config).items() if pair != (names.CONFIG, self._existing_config)
        ]
        for name, document in made:
            encode_document(store, name, document)
        return [
            partial(store.delete, stale),
            *(partial(write_document, store, name, document) for name, document in made),
            *(partial(file.copy_to, store, key) for key, file in files.items()),
        ]

    def _stem_of_side_files(self) -> str | None:
        if config := self._files.get(names.CONFIG):
            return stem_of_config(read_document(config.store, config.key))
        return names.ADAPTER if names.ADAPTER_CONFIG in self._files else None

    def _existing_stem(self) -> str:
        store, listing = self._context.store, self._listing
        with suppress(CheckpointError):
            return find_weights(store, listing).stem or names.MODEL
        # A failed export may have deleted the weights, but it leaves the config.
        with suppress(CorruptCheckpointError):
            if names.CONFIG in listing:
                return stem_of_config(read_document(store, names.CONFIG)) or names.MODEL
        return names.ADAPTER if names.ADAPTER_CONFIG in listing else names.MODEL
