"""Reading one save's objects from whichever copy is nearest and good."""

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
from shardkeep_backends.layers.peer.index import ObjectRecord
from shardkeep_backends.layers.peer.inventory import Inventory, Roll
from shardkeep_backends.layers.peer.transport import PGTransport

logger = logging.getLogger("shardkeep")


class Copies:
    """Every byte that this returns has passed its checksum on the rank that uses it."""

    def __init__(
        self, context: LayerContext, transport: PGTransport, roll: Roll, save_id: str, holdings: Inventory
    ) -> None:
        self.folder = index.folder(save_id)
        self.records: dict[str, ObjectRecord] = {}
        self.holdings = holdings
        self.place = roll.place_of(context.team.rank)
        self.found_damaged: dict[str, set[int]] = {}
        """The places whose copy of an object has failed a read on this rank."""
        self._context = context
        self._transport = transport
        self._places = roll.places
        self._tables: dict[str, bytes] = {}

    def read_into(self, record: ObjectRecord, offset: int, buffers: Sequence[memoryview]) -> None:
        end = offset + sum(map(len, buffers))
        if end > record.size:
            raise ObjectTooShortError(f"{self._where(record)} is truncated: it ends at byte {record.size}.")
        if end == offset:
            return
        table = self._table(record)
        start, stop = offset // BLOCK * BLOCK, min(-(-end // BLOCK) * BLOCK, record.size)
        padded = [memoryview(bytearray(offset - start)), *buffers, memoryview(bytearray(stop - end))]
        pending = [(start, stop)]
        errors: list[tuple[int, CheckpointError]] = []
        for place in self._sources(record):
            asked, pending = pending, []
            for low, high in asked:
                views = _window(padded, low - start, high - start)
                try:
                    self._read(place, record, low, views)
                except (BackendError, CorruptCheckpointError, ObjectNotFoundError) as error:
                    self._context.workers.tick()
                    pending.append((low, high))
                    errors.append((place, error))
                    continue
                # Only the bad blocks are asked of the next copy, which may be damaged elsewhere.
                for bad in _failing(views, low, table):
                    pending.append((bad, min(bad + BLOCK, high)))
                    errors.append((place, CorruptCheckpointError(f"Byte {bad} on fails its checksum.")))
            if not pending:
                for place, reason in errors:
                    self._note(record, place, reason)
                return
        raise self._unreadable(record, errors)

    def stream(self, record: ObjectRecord) -> Iterator[memoryview]:
        """The whole object, ready for `Store.put`."""
        buffer = memoryview(bytearray(min(record.size, 4 * BLOCK, self._context.workers.slab)))
        for offset in range(0, record.size, len(buffer) or 1):
            piece = buffer[: record.size - offset]
            self.read_into(record, offset, [piece])
            yield piece

    def read(self, record: ObjectRecord) -> bytes:
        # Piece by piece, since the size is only what an index says.
        return b"".join(map(bytes, self.stream(record)))

    def _table(self, record: ObjectRecord) -> bytes:
        if record.checksums is not None:
            return record.checksums
        if record.name not in self._tables:
            self._tables[record.name] = self.read(self.records[index.sums_name(record.name)])
        return self._tables[record.name]

    def _sources(self, record: ObjectRecord) -> list[int]:
        """This place, then this node, then the others in an order that differs between ranks."""
        holders = self.holdings.good[record.name]
        suspect = self.found_damaged.get(record.name, ())
        node, rank = self._places[self.place].node, self._context.team.rank
        turned = holders[rank % len(holders) :] + holders[: rank % len(holders)] if holders else []
        nearest = sorted(turned, key=lambda n: (n in suspect, n != self.place, self._places[n].node != node))
        # A truncated copy is the last resort, for the blocks that it still has.
        return [*nearest, *self.holdings.damaged.get(record.name, ())]

    def _read(self, place: int, record: ObjectRecord, offset: int, views: list[memoryview]) -> None:
        key = self.folder + record.name
        if place == self.place:
            self._context.store.read_into(key, offset, views)
        else:
            ranks = self._places[place].ranks
            self._transport.fetch(ranks[self._context.team.rank % len(ranks)], key, offset, views)

    def _note(self, record: ObjectRecord, place: int, reason: CheckpointError) -> None:
        known = self.found_damaged.setdefault(record.name, set())
        if place not in known:
            known.add(place)
            node = self._places[place].node
            logger.warning("Passed over the copy of %s on node %s: %s", self._where(record), node, reason)

    def _unreadable(self, record: ObjectRecord, errors: list[tuple[int, CheckpointError]]) -> CheckpointError:
        if not errors:
            return ObjectNotFoundError(
                f"{self._where(record)} is not on this node, and this call asks no other. "
                "Use load or convert, with a group that spans the nodes."
            )
        lines = "".join(f"\n  - node {self._places[n].node}: {error}" for n, error in dict(errors).items())
        if any(isinstance(error, BackendError) for _, error in errors):
            return BackendError(f"No copy of {self._where(record)} can be read:{lines}")
        return CorruptCheckpointError(
            f"No copy of {self._where(record)} within reach is good. Use an earlier checkpoint.{lines}"
        )

    def _where(self, record: ObjectRecord) -> str:
        return self._context.store.where(self.folder + record.name)


def _window(buffers: Sequence[memoryview], low: int, high: int) -> list[memoryview]:
    """Bytes `low` to `high` of the buffers laid end to end."""
    views = []
    for buffer in buffers:
        if view := buffer[max(low, 0) : max(high, 0)]:
            views.append(view)
        low, high = low - len(buffer), high - len(buffer)
    return views


def _failing(views: Sequence[memoryview], offset: int, table: bytes) -> list[int]:
    """The offset of each block that fails its checksum."""
    hasher = BlockHasher()
    for view in views:
        hasher.update(view)
    found = hasher.table()
    expected = table[offset // BLOCK * WIDTH :][: len(found)]
    starts = range(0, len(found), WIDTH)
    return [offset + n // WIDTH * BLOCK for n in starts if found[n : n + WIDTH] != expected[n : n + WIDTH]]
