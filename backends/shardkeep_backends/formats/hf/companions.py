"""What an export writes beside the weights, and where each of those files comes from."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from shardkeep.backend import CheckpointError, CorruptCheckpointError, FormatContext
from shardkeep_backends.formats.hf import names
from shardkeep_backends.formats.hf.discovery import Listing
from shardkeep_backends.formats.hf.documents import encode_document, read_document, write_document
from shardkeep_backends.formats.hf.side_files import SideFile, open_sources

_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quantization_config.json")

Config = dict[str, Any] | None


class Companions:
    def __init__(
        self, context: FormatContext, attachments: Mapping[str, Any], listing: Listing, stack: ExitStack
    ) -> None:
        self._context = context
        self._listing = listing
        # A folder's files describe the whole model, and not the part of it that a subtree takes.
        self._given = {} if attachments.get("subtree") else attachments
        sources = context.options["side_files"]
        self._files: dict[str, SideFile] = (
            dict(self._given.get("side_files", {}))
            if sources is None
            else open_sources(context, sources, stack)
        )
        self._present: Config = None
        self.config: Config = self._given.get("config")
        """The model's or the source's, or else that of the side files, or else the one that is there."""
        file = self._files.pop(names.CONFIG, None)
        if file and not self.config:
            self.config = read_document(file.store, file.key)
        if names.CONFIG in listing and not self.config:
            try:
                self.config = self._present = read_document(context.store, names.CONFIG)
            except CorruptCheckpointError as error:
                raise CheckpointError(f"The export would not load, so nothing was written. {error}") from None

    def documents(self, config: Config) -> dict[str, Any]:
        """The JSON files that are made rather than copied."""
        generation = None if names.GENERATION_CONFIG in self._files else self._given.get("generation_config")
        made = {names.CONFIG: config, names.GENERATION_CONFIG: generation}
        return {name: document for name, document in made.items() if document is not None}

    def keys(self, config: Config) -> list[str]:
        """Every file that may be written beside the weights."""
        return [*self.documents(config), *self._files]

    def tasks(self, config: Config, *, quantized: bool) -> list[Callable[[], None]]:
        """The writes. Each file to copy is first seen to be readable, and each document to be within limits.

        Files that describe quantized weights go only with those very weights.
        """
        store = self._context.store
        files = {k: file for k, file in self._files.items() if quantized or k not in _QUANTIZATION_FILES}
        stale = [key for key in _QUANTIZATION_FILES if key in self._listing and not quantized]
        self._context.workers.run([file.require_content for file in files.values()])
        made = [pair for pair in self.documents(config).items() if pair != (names.CONFIG, self._present)]
        for name, document in made:
            encode_document(store, name, document)
        return [
            partial(store.delete, stale),
            *(partial(write_document, store, name, document) for name, document in made),
            *(partial(file.copy_to, store, key) for key, file in files.items()),
        ]
