"""The writer for full tensors: a folder that `from_pretrained` loads, or one `.safetensors` file."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import msgspec

from shardkeep.backend import (
    ITEMSIZE,
    Box,
    CheckpointError,
    CheckpointExistsError,
    Entry,
    FormatContext,
    SaveJob,
    Writer,
    dotted,
)
from shardkeep_backends.formats.hf import names
from shardkeep_backends.formats.hf.configuration import adjusted_config, is_quantized
from shardkeep_backends.formats.hf.discovery import list_folder
from shardkeep_backends.formats.hf.documents import write_document
from shardkeep_backends.formats.hf.headers import TIED
from shardkeep_backends.formats.hf.outputs import (
    Files,
    Output,
    Piece,
    files_of_rank,
    named_tensors,
    require_no_extra_state,
    split_by_map,
    split_by_size,
)
from shardkeep_backends.formats.hf.replacement import Replacement, identity
from shardkeep_backends.formats.hf.side_files import ExportSideFiles
from shardkeep_backends.formats.hf.streaming import FileStream, write_files
from shardkeep_backends.formats.hf.ties import ties_to_omit

DEFAULT_SHARD_SIZE = 5 * 10**9


class FolderWriter(Writer):
    """The base of all exports. Handles tensor names, tied weights, side files and replacing old weights."""

    might_be_committed = False

    def __init__(self, context: FormatContext, job: SaveJob) -> None:
        self.context = context
        self.job = job
        self.tensors: dict[str, Entry] = {}
        """The tensors to write, by name. Set by `prepare` on rank 0, and by `write` on every rank."""
        self.omitted: dict[str, str] = {}
        """Maps each tied name that is not written to the name under which its tensor is written."""
        require_no_extra_state(job.items)
        self.entries = named_tensors(job.catalog)
        """Every tensor of the state by name, including the omitted ones."""
        self._documents: dict[str, Any] = {}
        self._replacement: Replacement | None = None
        self._written: list[str] = []

    def final_config(self, config: dict[str, Any] | None) -> dict[str, Any] | None:
        """Return the config.json to write, or None. Called on rank 0 before the folder is modified."""
        return config

    def discard(self) -> None:
        self.context.store.delete(self._written)
        if self._replacement:
            self._replacement.roll_back()

    def _planned(self) -> list[str]:
        """Return the top-level weight files to be written. Raises if the options do not fit the state."""
        return []

    def prepare(self) -> bytes:
        store = self.context.store
        listing = list_folder(store)
        if "" in listing:
            raise CheckpointExistsError(f"{store.uri} is a file, and the export needs a folder there.")
        with ExitStack() as stack:
            # Run all validation before `begin` deletes the old weights.
            side_files = ExportSideFiles(self.context, self.job.attachments, listing, stack)
            ticket = self._choose_ties(side_files.config)
            config = self.final_config(
                None
                if side_files.config is None
                else adjusted_config(side_files.config, self.tensors.values())
            )
            self._documents = side_files.documents(config)
            tasks = side_files.tasks(config, quantized=is_quantized(self.tensors.values()))
            self._replacement = Replacement(store, listing, self.job.overwrite, self._sources())
            self._replacement.begin(self._planned(), side_files=side_files.keys(config))
            # Write side files first: other readers load a model.safetensors as soon as it exists.
            self.context.workers.run(tasks)
        return ticket

    def _sources(self) -> set[str]:
        """Return the `identity` of each file that a conversion reads. Empty for an ordinary save."""
        store, keys = self.job.attachments.get("source"), self.job.attachments.get("weights", [""])
        return {identity(store, key) for key in keys} if store else set()

    def _choose_ties(self, config: Mapping[str, Any] | None) -> bytes:
        """Choose the tied names to omit, and return the choice as the ticket that every rank receives.

        Rank 0 chooses for all ranks, because pipeline stages see different modules and could disagree.
        """
        groups: dict[str, list[str]] = {}
        for name, entry in self.entries.items():
            if entry.alias is not None:
                groups.setdefault(dotted(entry.alias), [dotted(entry.alias)]).append(name)
        ticket = msgspec.json.encode(ties_to_omit(groups.values(), self.job.attachments.get("tied"), config))
        self._apply_ties(ticket)
        return ticket

    def _apply_ties(self, ticket: bytes) -> None:
        self.omitted = msgspec.json.decode(ticket)
        self.tensors = {
            name: self.entries[dotted(entry.alias)] if entry.alias else entry
            for name, entry in self.entries.items()
            if name not in self.omitted
        }

    def _tie_metadata(self, held: Sequence[str]) -> dict[str, str]:
        """Return the header metadata that records the omitted names tied to the tensors in `held`."""
        here = set(held)
        ties = {name: target for name, target in self.omitted.items() if target in here}
        return {TIED: msgspec.json.encode(ties).decode()} if ties else {}

    def _commit_files(self, receipts: Sequence[bytes], key: str, index: Any) -> None:
        """Check that all ranks' files exist, write `index` (if any) to `key`, and delete the marker."""
        assert self._replacement is not None
        self._replacement.require_written(sizes_in(receipts))
        if index is not None:
            self._written.insert(0, key)
            write_document(self.context.store, key, index)
        self.might_be_committed = True
        self._replacement.finish()


def sizes_in(receipts: Sequence[bytes]) -> dict[str, int]:
    """Merge the ranks' receipts, each of which maps the files that the rank wrote to their sizes."""
    return {key: size for receipt in receipts for key, size in msgspec.json.decode(receipt).items()}


class HfWriter(FolderWriter):
    """Writes full tensors. One rank writes each file, and fetches its shards from the other ranks."""

    def __init__(self, context: FormatContext, job: SaveJob) -> None:
        super().__init__(context, job)
        self.piece_size = context.workers.slab // 2
        """The target size in bytes of one `Piece`."""
        self._single = context.store.uri.endswith(names.SUFFIX)
        self._files: Files = {}

    def outputs(self, name: str, entry: Entry) -> Sequence[Output]:
        """Return the tensors to write, in one file, for a state tensor. Must be equal on every rank."""
        slabs = partial(Box.whole(entry.shape).slabs, self.piece_size // ITEMSIZE[entry.dtype])
        return [Output(name, entry.dtype, entry.shape, lambda: (Piece(entry, box) for box in slabs()))]

    def prepare(self) -> bytes:
        if not self._single:
            return super().prepare()
        store, options = self.context.store, self.context.options
        if given := [name for name in ("max_shard_size", "weight_map", "side_files") if options[name]]:
            raise CheckpointError(f"The option {given[0]} needs a folder, and {store.uri} names one file.")
        if set(list_folder(store)) - {""}:
            raise CheckpointExistsError(f"{store.uri} is a folder, though it has the name of one file.")
        return self._choose_ties(self.job.attachments.get("config"))

    def write(self, ticket: bytes) -> bytes:
        self._apply_ties(ticket)
        files = self._plan()
        streams = {
            key: FileStream(
                self.job, files[key], self._tie_metadata([o.name for o in files[key]]), self.piece_size
            )
            for key in files_of_rank(files, self.job.rank, self.job.world_size)
        }
        # A single file is replaced atomically, so a failed export leaves nothing to delete.
        self._written = [] if self._single else list(streams)
        write_files(self.context, streams, exclusive=self._single and not self.job.overwrite)
        return msgspec.json.encode({key: stream.size for key, stream in streams.items()})

    def commit(self, receipts: Sequence[bytes]) -> None:
        if self._single:
            return
        placed = [(output, key) for key, outputs in self._plan().items() for output in outputs]
        index = {
            "metadata": {"total_size": sum(output.nbytes for output, _ in placed)},
            "weight_map": {output.name: key for output, key in placed},
        }
        self._commit_files(receipts, names.INDEX, None if names.WEIGHTS in self._plan() else index)

    def remove_replaced(self) -> None:
        # Old per-rank shards are deleted only after the commit, because the export may have read them.
        if self._replacement and self.job.overwrite:
            self._replacement.remove_shards()

    def _planned(self) -> list[str]:
        return list(self._plan())

    def _plan(self) -> Files:
        if not self._files:
            groups = {name: self.outputs(name, entry) for name, entry in self.tensors.items()}
            weight_map, limit = self.context.options["weight_map"], self.context.options["max_shard_size"]
            if self._single:
                self._files = {"": [output for group in groups.values() for output in group]}
            elif weight_map is None:
                self._files = split_by_size(groups, limit or DEFAULT_SHARD_SIZE)
            elif limit:
                raise CheckpointError("Give the option weight_map or max_shard_size, not both.")
            else:
                self._files = split_by_map(groups, weight_map, self.omitted)
        return self._files
