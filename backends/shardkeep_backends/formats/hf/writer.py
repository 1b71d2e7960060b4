"""The writer for full tensors: a folder that `from_pretrained` loads, or one `.safetensors` file."""

import sys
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
    Store,
    Writer,
    dotted,
)
from shardkeep_backends.formats.hf import names
from shardkeep_backends.formats.hf.configuration import DTYPE_KEYS, adjusted_config, is_quantized
from shardkeep_backends.formats.hf.discovery import Listing, detect_pickles, list_folder
from shardkeep_backends.formats.hf.documents import read_document, write_document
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
        if context.options["variant"]:
            raise CheckpointError(
                "The option variant chooses what to read. An export writes the main weights."
            )
        require_no_extra_state(job.items)
        self.entries = named_tensors(job.catalog)
        """Every tensor of the state by name, including the omitted ones."""
        self.attachments = _attachments_of(job)
        self.stem = names.MODEL
        """The name of the weight files. It is set together with `tensors`."""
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
            side_files = ExportSideFiles(self.context, self.attachments, listing, stack)
            self.stem = side_files.stem
            self._require_no_adapter(side_files.config)
            ticket = self._choose_ties(side_files.config)
            config = self.final_config(
                None
                if side_files.config is None
                else adjusted_config(side_files.config, self.tensors.values())
            )
            if config and not self.job.overwrite:
                _require_same_model(store, listing, config)
            self._documents = side_files.documents(config)
            tasks = side_files.tasks(config, quantized=is_quantized(self.tensors.values()))
            self._replacement = Replacement(store, listing, self.job.overwrite, self._sources(), self.stem)
            self._replacement.begin(self._planned(), side_files=side_files.keys(config))
            # Write side files first: other readers load a model.safetensors as soon as it exists.
            self.context.workers.run(tasks)
        return ticket

    def origins(self, name: str) -> Sequence[str]:
        """Return the keys of the state that a tensor was made from."""
        origins: Sequence[str] = self.attachments.get("made_from", {}).get(name, [name])
        return origins

    def _require_no_adapter(self, config: Mapping[str, Any] | None) -> None:
        """Refuse a PEFT model's keys beside its base model's config, which loads as random weights."""
        wrapped = [
            name for name in self.entries if ".base_layer." in name or name.startswith("base_model.model.")
        ]
        if wrapped and "model_type" in (config or {}) and self.context.options["library_layout"]:
            raise CheckpointError(
                f"{wrapped[0]} is the key of a PEFT model, which transformers would not find in a folder "
                "with this config.json. To write an adapter folder, save the PEFT model itself, or give "
                'it to convert as model. To keep these keys, pass options={"library_layout": False}.'
            )

    def _sources(self) -> set[str]:
        """Return the `identity` of each file that a conversion reads. Empty for an ordinary save."""
        store, keys = self.job.attachments.get("source"), self.job.attachments.get("weights", [""])
        return {identity(store, key) for key in keys} if store else set()

    def _choose_ties(self, config: Mapping[str, Any] | None) -> bytes:
        """Choose the tied names to omit, and return them with `stem` as the ticket for every rank.

        Rank 0 chooses for all ranks, because pipeline stages see different modules and could disagree.
        """
        groups: dict[str, list[str]] = {}
        for name, entry in self.entries.items():
            if entry.alias is not None:
                groups.setdefault(dotted(entry.alias), [dotted(entry.alias)]).append(name)
        if (declared := self.attachments.get("tied")) is not None:
            tied = (name for group in groups.values() for name in group)
            declared = {name for name in tied if set(self.origins(name)).issubset(declared)}
        # PEFT looks for each name of an adapter's tensor.
        omitted = {} if self.stem == names.ADAPTER else ties_to_omit(groups.values(), declared, config)
        ticket = msgspec.json.encode((omitted, self.stem))
        self._apply_ties(ticket)
        return ticket

    def _apply_ties(self, ticket: bytes) -> None:
        self.omitted, self.stem = msgspec.json.decode(ticket)
        self.tensors = {
            name: self.entries[dotted(entry.alias)] if entry.alias else entry
            for name, entry in self.entries.items()
            if name not in self.omitted
        }

    def _metadata(self, held: Sequence[str]) -> dict[str, str]:
        """Return a file's metadata: the source's, and the omitted names tied to the tensors in `held`."""
        here = set(held)
        ties = {name: target for name, target in self.omitted.items() if target in here}
        return {
            **self.attachments.get("header_metadata", {}),
            **({TIED: msgspec.json.encode(ties).decode()} if ties else {}),
        }

    def _commit_files(self, receipts: Sequence[bytes], key: str, index: Any) -> None:
        """Check that all ranks' files exist, write `index` (if any) to `key`, and delete the marker."""
        assert self._replacement is not None
        self._replacement.require_written(sizes_in(receipts))
        if index is not None:
            self._written.insert(0, key)
            write_document(self.context.store, key, index)
        self.might_be_committed = True
        self._replacement.finish()


def _require_same_model(store: Store, listing: Listing, config: Mapping[str, Any]) -> None:
    """Refuse to replace the config.json of `.bin` weights, which do not count as a checkpoint in the way."""
    if names.CONFIG in listing and detect_pickles(store, listing):
        old = read_document(store, names.CONFIG)
        compared = old.keys() & config.keys() - {"transformers_version", "_diffusers_version", *DTYPE_KEYS}
        if differing := sorted(key for key in compared if old[key] != config[key] and key[0] != "_"):
            raise CheckpointExistsError(
                f"{store.uri} holds .bin weights of another model, whose config.json differs in "
                f"{', '.join(differing)}. Choose another URI, or pass overwrite=True."
            )


def _attachments_of(job: SaveJob) -> dict[str, Any]:
    """Return the job's attachments. Those of a conversion's model complete those of its source."""
    given = dict(job.attachments)
    if given.get("subtree"):
        # The source's config and side files describe the whole of it.
        given = {name: given[name] for name in ("of_model", "made_from", "header_metadata") if name in given}
    given = {**given.pop("of_model", {}), **{name: item for name, item in given.items() if item is not None}}
    return given | ({"weights_stem": names.ADAPTER} if given.get("adapter_config") else {})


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
        self.stem = self.attachments.get("weights_stem") or names.MODEL
        return self._choose_ties(self.attachments.get("config"))

    def write(self, ticket: bytes) -> bytes:
        self._apply_ties(ticket)
        files = self._plan()
        streams = {
            key: FileStream(
                self.job, files[key], self._metadata([o.name for o in files[key]]), self.piece_size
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
        is_single = names.single(self.stem) in self._plan()
        self._commit_files(receipts, names.index(self.stem), None if is_single else index)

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
            elif self.stem not in (names.MODEL, names.DIFFUSERS):
                if weight_map or len(split_by_size(groups, limit or sys.maxsize, self.stem)) > 1:
                    raise CheckpointError(
                        f"The library that opens {names.single(self.stem)} reads only one file. Leave out "
                        "the options max_shard_size and weight_map."
                    )
                self._files = split_by_size(groups, sys.maxsize, self.stem)
            elif weight_map is None:
                self._files = split_by_size(groups, limit or DEFAULT_SHARD_SIZE, self.stem)
            elif limit:
                raise CheckpointError("Give the option weight_map or max_shard_size, not both.")
            else:
                # The map may also name a tensor by its key in the state.
                old = {n: weight_map[key] for n in groups for key in self.origins(n) if key in weight_map}
                self._files = split_by_map(groups, old | weight_map, self.omitted, self.stem)
        return self._files
