"""Side files: the files of a model folder other than weights, such as the tokenizer, config and code."""

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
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
from shardkeep_backends.formats.hf.discovery import Listing, list_folder
from shardkeep_backends.formats.hf.documents import (
    encode_document,
    read_document,
    refuse_placeholder,
    write_document,
)
from shardkeep_backends.limits import stays_inside

logger = logging.getLogger("shardkeep")

_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|distcp|h5|msgpack|onnx|onnx_data|gguf|ot|tflite)(\.index(\.\w+)?\.json)?"
)
_TEMPLATES = "additional_chat_templates/"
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

    Symlinks that lead out of the folder are skipped unless `trusted`, which means that the user named the
    folder in the `side_files` option.
    """
    found = {**listing, **(list_folder(store, _TEMPLATES) if _TEMPLATES in listing else {})}
    return {
        key: SideFile(store, key, info.size)
        for key, info in found.items()
        if stays_inside(key)
        and not key.startswith((".", "shardkeep"))
        and not _WEIGHTS.fullmatch(key)
        and (trusted or _resolves_inside(store, key))
    }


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
        # Ignore the source's config and side files when converting a subtree: they describe the whole model.
        self._given = {} if attachments.get("subtree") else attachments
        sources = context.options["side_files"]
        self._files: dict[str, SideFile] = (
            dict(self._given.get("side_files", {}))
            if sources is None
            else open_sources(context, sources, stack)
        )
        self._existing_config: Config = None
        self.config: Config = self._given.get("config")
        """The first config found in: the model or source checkpoint, the side files, the destination."""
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
        return {name: document for name, document in made.items() if document is not None}

    def keys(self, config: Config) -> list[str]:
        """Return the key of every side file that the export may write."""
        return [*self.documents(config), *self._files]

    def tasks(self, config: Config, *, quantized: bool) -> list[Callable[[], None]]:
        """Validate the side files, and return the tasks that write them.

        Unless the weights are `quantized`, quantization configs are not copied, and old ones are deleted.
        """
        store = self._context.store
        files = {k: file for k, file in self._files.items() if quantized or k not in names.QUANTIZATION_FILES}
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
