"""Reads a save's objects from the nearest copy, and falls back to other copies on damage."""

import logging
from collections.abc import Iterator, Sequence

from shardkeep.backend import (
    BackendError,
    CheckpointError,
    CorruptCheckpointError,
    LayerContext,
    ObjectNotFoundError,
    ObjectTooShortError,
)
from shardkeep_backends.layers.peer import index
from shardkeep_backends.layers.peer.checksums import BLOCK, WIDTH, BlockHasher
from shardkeep_backends.layers.peer.index import Index, ObjectRecord
from shardkeep_backends.layers.peer.inventory import ClusterState, Inventory
from shardkeep_backends.layers.peer.transport import PGTransport

logger = logging.getLogger("shardkeep")


class Copies:
    """The objects of one save. The reading rank verifies every block's checksum, including remote blocks."""

    def __init__(
        self,
        context: LayerContext,
        transport: PGTransport,
        cluster: ClusterState,
        save: Index,
        inventory: Inventory,
    ) -> None:
        self.folder = index.folder(save.id)
        self.records = {record.name: record for record in save.records}
        self.inventory = inventory
        self.location = cluster.location_of(context.group.rank)
        self.found_damaged: dict[str, set[int]] = {}
        """By object name, the locations whose copy failed a read on this rank."""
        self._context = context
        self._transport = transport
        self._locations = cluster.locations
        self._tables: dict[str, bytes] = {}

    def read_into(self, record: ObjectRecord, offset: int, buffers: Sequence[memoryview]) -> None:
        end = offset + sum(map(len, buffers))
        if end > record.size:
            raise ObjectTooShortError(f"{self._where(record)} is truncated: it ends at byte {record.size}.")
        if end == offset:
            return
        table = self.table(record)
        start, stop = offset // BLOCK * BLOCK, min(-(-end // BLOCK) * BLOCK, record.size)
        padded = [memoryview(bytearray(offset - start)), *buffers, memoryview(bytearray(stop - end))]
        pending = [(start, stop)]
        errors: list[tuple[int, CheckpointError]] = []
        for location in self._sources(record):
            asked, pending = pending, []
            for low, high in asked:
                views = _window(padded, low - start, high - start)
                try:
                    self._read(location, record, low, views)
                except (BackendError, CorruptCheckpointError, ObjectNotFoundError) as error:
                    self._context.workers.tick()
                    pending.append((low, high))
                    errors.append((location, error))
                    continue
                # Request only the bad blocks from the next copy, which may be damaged in other blocks.
                for bad in _bad_blocks(views, low, table):
                    pending.append((bad, min(bad + BLOCK, high)))
                    errors.append((location, CorruptCheckpointError(f"Byte {bad} on fails its checksum.")))
            if not pending:
                for location, reason in errors:
                    self._record_damage(record, location, reason)
                return
        raise self._unreadable(record, errors)

    def stream(self, record: ObjectRecord) -> Iterator[memoryview]:
        """Yield the whole object in pieces, for `Store.put`. The pieces reuse one buffer."""
        buffer = memoryview(bytearray(min(record.size, 4 * BLOCK, self._context.workers.slab)))
        for offset in range(0, record.size, len(buffer) or 1):
            piece = buffer[: record.size - offset]
            self.read_into(record, offset, [piece])
            yield piece

    def read(self, record: ObjectRecord) -> bytes:
        # Read in pieces, so that a false size in the index cannot cause a huge allocation.
        return b"".join(map(bytes, self.stream(record)))

    def table(self, record: ObjectRecord) -> bytes:
        if record.checksums is not None:
            return record.checksums
        if record.name not in self._tables:
            self._tables[record.name] = self.read(self.records[index.sums_name(record.name)])
        return self._tables[record.name]

    def _sources(self, record: ObjectRecord) -> list[int]:
        """Return the locations to try, in order: this one, others on this node, then other nodes.

        The order of remote nodes is rotated by rank to spread the load. Copies that failed a read come later.
        """
        holders = self.inventory.good[record.name]
        suspect = self.found_damaged.get(record.name, ())
        node, rank = self._locations[self.location].node, self._context.group.rank
        rotated = holders[rank % len(holders) :] + holders[: rank % len(holders)] if holders else []
        nearest = sorted(
            rotated, key=lambda n: (n in suspect, n != self.location, self._locations[n].node != node)
        )
        # Try copies of the wrong size last: a truncated copy may still have the needed blocks.
        return [*nearest, *self.inventory.damaged.get(record.name, ())]

    def _read(self, location: int, record: ObjectRecord, offset: int, views: list[memoryview]) -> None:
        key = self.folder + record.name
        if location == self.location:
            self._context.store.read_into(key, offset, views)
        else:
            ranks = self._locations[location].ranks
            self._transport.fetch(ranks[self._context.group.rank % len(ranks)], key, offset, views)

    def _record_damage(self, record: ObjectRecord, location: int, reason: CheckpointError) -> None:
        """Record a damaged copy for repair, and log it once."""
        known = self.found_damaged.setdefault(record.name, set())
        if location not in known:
            known.add(location)
            node = self._locations[location].node
            logger.warning("Passed over the copy of %s on node %s: %s", self._where(record), node, reason)

    def _unreadable(self, record: ObjectRecord, errors: list[tuple[int, CheckpointError]]) -> CheckpointError:
        if not errors:
            return ObjectNotFoundError(
                f"{self._where(record)} is not on this node, and this call asks no other. "
                "Use load or convert, with a group that spans the nodes."
            )
        lines = "".join(f"\n  - node {self._locations[n].node}: {error}" for n, error in dict(errors).items())
        if any(isinstance(error, BackendError) for _, error in errors):
            return BackendError(f"No copy of {self._where(record)} can be read:{lines}")
        return CorruptCheckpointError(
            f"No copy of {self._where(record)} within reach is good. Use an earlier checkpoint.{lines}"
        )

    def _where(self, record: ObjectRecord) -> str:
        return self._context.store.where(self.folder + record.name)


def _window(buffers: Sequence[memoryview], low: int, high: int) -> list[memoryview]:
    """Return views of bytes `low` to `high` of the concatenated buffers."""
    views = []
    for buffer in buffers:
        if view := buffer[max(low, 0) : max(high, 0)]:
            views.append(view)
        low, high = low - len(buffer), high - len(buffer)
    return views


def _bad_blocks(views: Sequence[memoryview], offset: int, table: bytes) -> list[int]:
    """Return the offset of each block in `views` that fails its checksum. `views` start at byte `offset`."""
    hasher = BlockHasher()
    for view in views:
        hasher.update(view)
    found = hasher.table()
    expected = table[offset // BLOCK * WIDTH :][: len(found)]
    starts = range(0, len(found), WIDTH)
    return [offset + n // WIDTH * BLOCK for n in starts if found[n : n + WIDTH] != expected[n : n + WIDTH]]
