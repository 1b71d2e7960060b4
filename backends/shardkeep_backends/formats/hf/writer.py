"""Exporting whole tensors: a folder that `from_pretrained` loads, or one `.safetensors` file."""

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
from shardkeep_backends.formats.hf.companions import Companions
from shardkeep_backends.formats.hf.configuration import fitted, holds_codes
from shardkeep_backends.formats.hf.discovery import list_folder
from shardkeep_backends.formats.hf.documents import write_document
from shardkeep_backends.formats.hf.headers import TIED
from shardkeep_backends.formats.hf.outputs import (
    Files,
    Output,
    Piece,
    named_tensors,
    share_of,
    split_by_map,
    split_by_size,
)
from shardkeep_backends.formats.hf.replacement import Replacement, identity
from shardkeep_backends.formats.hf.streaming import FileStream, write_files
from shardkeep_backends.formats.hf.ties import ties_to_omit

DEFAULT_SHARD_SIZE = 5 * 10**9


class FolderWriter(Writer):
    """What all exports share: names, ties, the files beside the weights, and the order of replacement."""

    might_be_committed = False

    def __init__(self, context: FormatContext, job: SaveJob) -> None:
        self.context = context
        self.job = job
        self.tensors: dict[str, Entry] = {}
        """What is written, by name, from `prepare` or `write` on."""
        self.omitted: dict[str, str] = {}
        """The tied names that are left out, each with its twin."""
        self._named = named_tensors(job.catalog)
        self._documents: dict[str, Any] = {}
        self._replacement: Replacement | None = None
        self._written: list[str] = []

    def final_config(self, config: dict[str, Any] | None) -> dict[str, Any] | None:
        """On rank 0, before anything is touched: what to write as config.json, if anything."""
        return config

    def discard(self) -> None:
        self.context.store.delete(self._written)
        if self._replacement:
            self._replacement.withdraw()

    def _planned(self) -> list[str]:
        """The weight files at the top of the folder. Raises if the options don't fit the state."""
        return []

    def prepare(self) -> bytes:
        store = self.context.store
        listing = list_folder(store)
        if "" in listing:
            raise CheckpointExistsError(f"{store.uri} is a file, and the export needs a folder there.")
        with ExitStack() as stack:
            # Whatever can be refused is refused before the old weights go.
            companions = Companions(self.context, self.job.attachments, listing, stack)
            ticket = self._settle_ties(companions.config)
            config = self.final_config(
                None if companions.config is None else fitted(companions.config, self.tensors.values())
            )
            self._documents = companions.documents(config)
            tasks = companions.tasks(config, quantized=holds_codes(self.tensors.values()))
            self._replacement = Replacement(store, listing, self.job.overwrite, self._sources())
            self._replacement.begin(self._planned(), beside=companions.keys(config))
            # Before the weights: a lone model.safetensors is live as soon as it is there.
            self.context.workers.run(tasks)
        return ticket

    def _sources(self) -> set[str]:
        """The files that a conversion reads."""
        store, keys = self.job.attachments.get("source"), self.job.attachments.get("weights", [""])
        return {identity(store, key) for key in keys} if store else set()

    def _settle_ties(self, config: Mapping[str, Any] | None) -> bytes:
        """Rank 0 decides for all, since pipeline stages see different modules."""
        groups: dict[str, list[str]] = {}
        for name, entry in self._named.items():
            if entry.alias is not None:
                groups.setdefault(dotted(entry.alias), [dotted(entry.alias)]).append(name)
        ticket = msgspec.json.encode(ties_to_omit(groups.values(), self.job.attachments.get("tied"), config))
        self._adopt(ticket)
        return ticket

    def _adopt(self, ticket: bytes) -> None:
        self.omitted = msgspec.json.decode(ticket)
        self.tensors = {
            name: self._named[dotted(entry.alias)] if entry.alias else entry
            for name, entry in self._named.items()
            if name not in self.omitted
        }

    def _tie_metadata(self, held: Sequence[str]) -> dict[str, str]:
        here = set(held)
        ties = {name: twin for name, twin in self.omitted.items() if twin in here}
        return {TIED: msgspec.json.encode(ties).decode()} if ties else {}

    def _publish(self, receipts: Sequence[bytes], key: str, index: Any) -> None:
        """Check that all is there, write `index` under `key` unless it is None, and lift the marker."""
        assert self._replacement is not None
        self._replacement.require_written(sizes_in(receipts))
        if index is not None:
            self._written.insert(0, key)
            write_document(self.context.store, key, index)
        self.might_be_committed = True
        self._replacement.finish()


def sizes_in(receipts: Sequence[bytes]) -> dict[str, int]:
    """A receipt gives the size of each file that a rank wrote."""
    return {key: size for receipt in receipts for key, size in msgspec.json.decode(receipt).items()}


class HfWriter(FolderWriter):
    """Each file is written by one rank, which fetches its tensors from all the others."""

    def __init__(self, context: FormatContext, job: SaveJob) -> None:
        super().__init__(context, job)
        self.piece_size = context.workers.slab // 2
        """The most bytes of the state that one `Piece` should name."""
        self._single = context.store.uri.endswith(names.SUFFIX)
        self._files: Files = {}

    def outputs(self, name: str, entry: Entry) -> Sequence[Output]:
        """What is written for one tensor of the state, all in one file. The same on every rank."""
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
        return self._settle_ties(self.job.attachments.get("config"))

    def write(self, ticket: bytes) -> bytes:
        self._adopt(ticket)
        files = self._plan()
        streams = {
            key: FileStream(
                self.job, files[key], self._tie_metadata([o.name for o in files[key]]), self.piece_size
            )
            for key in share_of(files, self.job.rank, self.job.world_size)
        }
        # One file replaces the old one atomically, so a failure has nothing to remove.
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
        self._publish(receipts, names.INDEX, None if names.WEIGHTS in self._plan() else index)

    def tidy(self) -> None:
        # Only now, because they may have been the source of this export.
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
