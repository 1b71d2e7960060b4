"""The reader of the `hf` format, which maps each tensor to byte ranges of the safetensors files."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardkeep.backend import Box, Catalog, CheckpointChangedError, Chunk, Entry, KeyPath, Reader, Shape
from shardkeep_backends.formats.hf.discovery import Listing, look_up
from shardkeep_backends.formats.hf.folder import Folder
from shardkeep_backends.formats.hf.side_files import left_behind, side_files_of
from shardkeep_backends.formats.hf.ties import omitted_ties


class HfReader(Reader):
    """Reads an opened folder. A subclass passes `tensors` to override the stored names, dtypes and shapes."""

    def __init__(self, folder: Folder, tensors: Mapping[str, tuple[str, Shape]] | None = None) -> None:
        self.folder = folder
        if tensors is None:
            tensors = {name: (tensor.dtype, tensor.shape) for name, tensor in folder.tensors.items()}
        self._ties = omitted_ties(tensors, folder.recorded_ties, folder.config)
        entries = [Entry((name,), *form) for name, form in tensors.items()]
        entries += [Entry((name,), *tensors[target], alias=(target,)) for name, target in self._ties.items()]
        self.catalog = Catalog(entries)
        # Skip the change checks for files with no modification time. Those are in an immutable Hub commit,
        # where a check would cost each rank a request.
        self._may_change = any(info.modified for info in folder.files.values())
        self._sizes_checked = False

    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        if self._may_change and not self._sizes_checked:
            # Compare sizes but not times: another rank may have read the headers from its own host's copy.
            self._list_again()
            self._sizes_checked = True
        return [self.folder.tensors[str(entry.path[0])].touching(box) for entry, box in wanted]

    def confirm(self) -> None:
        if self._may_change and self._list_again() != self.folder.files:
            raise self._changed()

    def tied(self, path: KeyPath) -> bool:
        return True

    def attachments(self) -> Mapping[str, Any]:
        folder = self.folder
        side_files = side_files_of(folder.store, folder.listing)
        return {
            "config": folder.config,
            "weights": list(folder.files),
            "weights_stem": folder.stem,
            "header_metadata": folder.metadata,
            "side_files": side_files,
            "left_behind": left_behind(folder.listing, {*folder.files, *side_files}),
        }

    def details(self) -> Mapping[str, Any]:
        config = self.folder.config or {}
        facts = {
            "model_type": config.get("model_type"),
            "tied": self._ties,
            "adapter": self.folder.adapter_config,
        }
        stored = sum(info.size for info in self.folder.files.values())
        return {"stored_bytes": stored} | {k: v for k, v in facts.items() if v}

    def _list_again(self) -> Listing:
        """List the weight files again. Raises if one has disappeared or changed size since opening."""
        sizes = {key: info.size for key, info in self.folder.files.items()}
        files = look_up(self.folder.store, sizes)
        if {key: info.size for key, info in files.items()} != sizes:
            raise self._changed()
        return files

    def _changed(self) -> CheckpointChangedError:
        return CheckpointChangedError(
            f"The weights at {self.folder.store.uri} were replaced or removed during the read, or "
            "differ between ranks. Wait for any export to them to finish, and read again."
        )
