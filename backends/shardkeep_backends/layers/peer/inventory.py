"""Finding out, over the whole group, which nodes there are and who holds what."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from shardkeep.backend import (
    CoordinationError,
    CorruptCheckpointError,
    LayerContext,
    ObjectNotFoundError,
    Store,
    Team,
)
from shardkeep_backends.layers.peer import index
from shardkeep_backends.layers.peer.index import Index
from shardkeep_backends.layers.peer.placement import NodeLocation

T = TypeVar("T")

_encode = msgspec.msgpack.encode


class _Report(Struct, array_like=True):
    node: str
    location: int
    replicas: int | None
    latest: str
    """The last save that left anything here."""
    committed: str
    """The last whose index is here."""
    intact: bool


class Roll(Struct, frozen=True):
    """The group, as far as the top level of each location tells."""

    places: list[NodeLocation]
    committed: str
    """The newest save that any node has the index of. Empty when there is none."""
    uninformed: set[int]
    """The places with no intact copy of that index."""
    next_id: str

    def place_of(self, rank: int) -> int:
        return next(number for number, place in enumerate(self.places) if rank in place.ranks)

    def nodes(self) -> list[str]:
        """The node of each rank."""
        pairs = sorted((rank, place.node) for place in self.places for rank in place.ranks)
        return [node for _, node in pairs]


@dataclass
class Inventory:
    """The places that have each object of one save, by its name."""

    good: dict[str, list[int]]
    """They have it at its full size."""
    damaged: dict[str, set[int]]


def share(team: Team, message: T, kind: type[T]) -> list[T]:
    """Collective: every rank's message."""
    reply = team.agree(_encode(message), lambda messages: _encode([*map(msgspec.Raw, messages)]))
    decode = msgspec.msgpack.Decoder(kind).decode
    return [decode(raw) for raw in msgspec.msgpack.decode(reply, type=list[msgspec.Raw])]


def call_roll(context: LayerContext) -> tuple[Roll, Index | None]:
    """Collective. Also gives the newest index at this rank's location, if it is intact."""
    store = context.store

    def look() -> tuple[_Report, Index | None]:
        found = index.saves(store)
        committed = max((save for save, keys in found.items() if index.index_key(save) in keys), default="")
        local = _read_index(store, committed) if committed else None
        node = context.options["node"] or socket.gethostname()
        location = xxh3_64_intdigest(store.uri.encode(errors="backslashreplace"))
        latest = max(found, default="")
        return _Report(node, location, context.options["replicas"], latest, committed, bool(local)), local

    [(report, local)] = context.workers.run([look])
    return msgspec.msgpack.decode(context.team.agree(_encode(report), _make_roll), type=Roll), local


def newest_index(context: LayerContext, roll: Roll, local: Index | None) -> Index:
    """Collective: the index of `roll.committed`, from a place that has it."""
    if not roll.uninformed:
        assert local is not None
        return local
    informed = [place for number, place in enumerate(roll.places) if number not in roll.uninformed]
    if not informed:
        raise CorruptCheckpointError(
            f"Every copy of {context.store.where(index.index_key(roll.committed))} is damaged. "
            "Use an earlier checkpoint."
        )
    source = informed[0].ranks[0]
    message = _encode(local) if context.team.rank == source else b""
    return msgspec.msgpack.decode(context.team.agree(message, lambda messages: messages[source]), type=Index)


def take_stock(context: LayerContext, roll: Roll, found: Index) -> Inventory:
    """Collective: which places have which of a save's objects."""
    mine: list[tuple[int, bool]] = []
    if roll.places[roll.place_of(context.team.rank)].ranks[0] == context.team.rank:
        [mine] = context.workers.run([partial(_inventory, context.store, found)])
    inventories = share(context.team, mine, list[tuple[int, bool]])
    holdings = Inventory({record.name: [] for record in found.records}, {})
    for number, place in enumerate(roll.places):
        for position, whole in inventories[place.ranks[0]]:
            name = found.records[position].name
            if whole:
                holdings.good[name].append(number)
            else:
                holdings.damaged.setdefault(name, set()).add(number)
    return holdings


def _read_index(store: Store, save_id: str) -> Index | None:
    key = index.index_key(save_id)
    try:
        return index.decode(bytes(store.read(key, limit=index.MAX_SIZE)), save_id, store.where(key))
    except (CorruptCheckpointError, ObjectNotFoundError):
        return None


def _inventory(store: Store, found: Index) -> list[tuple[int, bool]]:
    folder = index.folder(found.id)
    sizes = {info.key.removeprefix(folder): info.size for info in store.list(folder)}
    return [(n, sizes[r.name] == r.size) for n, r in enumerate(found.records) if r.name in sizes]


def _make_roll(messages: Sequence[bytes]) -> bytes:
    reports = [msgspec.msgpack.decode(message, type=_Report) for message in messages]
    members: dict[tuple[str, int], list[int]] = {}
    for rank, report in enumerate(reports):
        if report.replicas != reports[0].replicas:
            raise CoordinationError(
                f"The replicas option is {reports[0].replicas} on rank 0 and {report.replicas} on rank "
                f"{rank}. Give every rank the same."
            )
        members.setdefault((report.node, report.location), []).append(rank)
    places = [NodeLocation(node, tuple(ranks)) for (node, _), ranks in members.items()]
    committed = max(report.committed for report in reports)
    uninformed = {
        number
        for number, place in enumerate(places)
        if not all(reports[rank].intact and reports[rank].committed == committed for rank in place.ranks)
    }
    return _encode(Roll(places, committed, uninformed, index.new_id(max(r.latest for r in reports))))
