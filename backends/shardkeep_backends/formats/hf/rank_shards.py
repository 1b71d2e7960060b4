"""The writer for `consolidate=False`: each rank writes its own shards, in DCP's safetensors layout."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import chain

import msgspec

from shardkeep.backend import Box, CheckpointError, WriteItem, dotted
from shardkeep_backends.formats.hf import names
from shardkeep_backends.formats.hf.documents import write_document
from shardkeep_backends.formats.hf.headers import SHAPES, SHARDING, make_header
from shardkeep_backends.formats.hf.outputs import alignment_order
from shardkeep_backends.formats.hf.writer import DEFAULT_SHARD_SIZE, FolderWriter, sizes_in

_MIN_FILE = 64 << 20

Shards = dict[str, WriteItem]


class RankShardWriter(FolderWriter):
    def prepare(self) -> bytes:
        if self.context.options["weight_map"] is not None:
            raise CheckpointError("The option weight_map places whole tensors. Give it when you consolidate.")
        if self.context.store.uri.endswith(names.SUFFIX):
            raise CheckpointError(
                f"consolidate=False needs a folder, and {self.context.store.uri} names one file."
            )
        return super().prepare()

    def write(self, ticket: bytes) -> bytes:
        self._apply_ties(ticket)
        files = self._split(self._shards())
        self._written = [
            names.SHARDED + names.rank_shard(self.job.rank, number + 1, len(files))
            for number in range(len(files))
        ]
        sizes = self.context.workers.run(
            [partial(self._put, *pair) for pair in zip(self._written, files, strict=True)]
        )
        return msgspec.json.encode(dict(zip(self._written, sizes, strict=True)))

    def commit(self, receipts: Sequence[bytes]) -> None:
        # Copy the configs into the subfolder, so that it is a complete checkpoint that can be consolidated
        # into its parent.
        for name, document in self._documents.items():
            self._written.append(names.SHARDED + name)
            write_document(self.context.store, names.SHARDED + name, document)
        files = [key.removeprefix(names.SHARDED) for key in sizes_in(receipts)]
        self._commit_files(receipts, names.SHARDED + names.SHARD_LIST, {"files": files})

    def _shards(self) -> list[tuple[str, WriteItem]]:
        """Return the shards that this rank writes, each with its tensor's name."""
        held: dict[str, list[WriteItem]] = {}
        for item in self.job.items:
            if item.nbytes:
                held.setdefault(dotted(item.entry.path), []).append(item)
        shards = [(name, item) for name, e in self.tensors.items() for item in held.get(dotted(e.path), ())]
        if self.job.rank == 0:
            # No rank has a shard of an empty tensor, so rank 0 records its name and shape.
            empty = ((name, entry) for name, entry in self.tensors.items() if not entry.nbytes)
            shards += [(name, WriteItem(entry, Box.whole(entry.shape), 0, b"", 0)) for name, entry in empty]
        return shards

    def _split(self, shards: list[tuple[str, WriteItem]]) -> list[Shards]:
        """Divide the shards into files, by default about one for each thread.

        Names are unique within a safetensors file, so the n-th shard of a tensor goes in the n-th series of
        files.
        """
        share = -(-sum(item.nbytes for _, item in shards) // self.context.workers.threads)
        limit = self.context.options["max_shard_size"] or min(max(share, _MIN_FILE), DEFAULT_SHARD_SIZE)
        series: dict[int, list[Shards]] = {}
        seen: Counter[str] = Counter()
        filled: Counter[int] = Counter()
        for name, item in shards:
            nth = seen[name]
            seen[name] += 1
            files = series.setdefault(nth, [{}])
            if filled[nth] and filled[nth] + item.nbytes > limit:
                files.append({})
                filled[nth] = 0
            files[-1][name] = item
            filled[nth] += item.nbytes
        return [file for files in series.values() for file in files]

    def _put(self, key: str, shards: Shards) -> int:
        shards = dict(sorted(shards.items(), key=lambda pair: alignment_order(pair[1].nbytes)))
        offsets = {name: {"saved_offsets": item.box.offsets} for name, item in shards.items()}
        metadata = {
            "DCP_VERSION": "1.0",
            SHARDING: msgspec.json.encode(offsets).decode(),
            SHAPES: msgspec.json.encode({name: item.entry.shape for name, item in shards.items()}).decode(),
            **self._metadata(list(shards)),
        }
        header, size = make_header(
            ((n, item.entry.dtype, item.box.sizes) for n, item in shards.items()), metadata
        )
        self.context.store.put(key, chain([header], self.job.stream(list(shards.values()))), size=size)
        return size
