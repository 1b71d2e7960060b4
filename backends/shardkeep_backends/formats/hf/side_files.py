"""The files that travel with the weights: the tokenizer, the configuration, custom code."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardkeep.backend import CheckpointNotFoundError, FormatContext, Store
from shardkeep_backends.formats.hf import names
from shardkeep_backends.formats.hf.discovery import Listing, list_folder
from shardkeep_backends.formats.hf.documents import refuse_placeholder

logger = logging.getLogger("shardkeep")

_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|distcp|h5|msgpack|onnx|onnx_data|gguf|ot|tflite)(\.index(\.\w+)?\.json)?"
)
_TEMPLATES = "additional_chat_templates/"
_STEP = 1 << 20


@dataclass(frozen=True)
class SideFile:
    """A file that is read only if it is copied."""

    store: Store
    key: str
    size: int

    def copy_to(self, store: Store, key: str) -> None:
        store.put(key, self._content(), size=self.size)

    def require_content(self) -> None:
        refuse_placeholder(self.store, self.key, self.store.read_range(self.key, 0, min(self.size, 64)))

    def _content(self) -> Iterator[bytearray]:
        for offset in range(0, self.size, _STEP):
            yield self.store.read_range(self.key, offset, min(_STEP, self.size - offset))


def parse_sources(value: Any) -> tuple[str, ...]:
    sources = value if isinstance(value, list | tuple) else [value]
    texts = [os.fspath(source) if isinstance(source, os.PathLike) else source for source in sources]
    if not all(isinstance(text, str) and text for text in texts):
        raise ValueError('a folder or a file, as a path or a URI such as "hf://org/model", or a list of them')
    return tuple(texts)


def side_files_of(store: Store, listing: Listing, *, trusted: bool = False) -> dict[str, SideFile]:
    """A folder's files that are neither weights, nor hidden, nor ours.

    Unless the user has named the folder for this, its links may not bring in files from elsewhere.
    """
    found = {**listing, **(list_folder(store, _TEMPLATES) if _TEMPLATES in listing else {})}
    return {
        key: SideFile(store, key, info.size)
        for key, info in found.items()
        if names.stays_inside(key)
        and not key.startswith((".", "shardkeep"))
        and not _WEIGHTS.fullmatch(key)
        and (trusted or _is_the_folders_own(store, key))
    }


def _is_the_folders_own(store: Store, key: str) -> bool:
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
    """The files that the `side_files` option names, by their name in the export. Later sources win."""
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
