"""Collectives that find the group's locations, its newest save, and the copies of each object."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from shardkeep.backend import CoordinationError, CorruptCheckpointError, LayerContext, RankGroup, Store
from shardkeep_backends.layers.peer import index
from shardkeep_backends.layers.peer.index import Index
from shardkeep_backends.layers.peer.placement import NodeLocation

T = TypeVar("T")

_encode = msgspec.msgpack.encode


class _Report(Struct, array_like=True):
    """What one rank finds at its location."""

    node: str
    uri_hash: int
    replicas: int | None
    latest: str
    """The id of the newest save with any file at this location."""
    committed: str
    """The id of the newest save with an index at this location. `intact` says whether that index is valid."""
    intact: bool


class ClusterState(Struct, frozen=True):
    """The group's locations and the newest save among them. Locations are numbered by position in
    `locations`.
    """

    locations: list[NodeLocation]
    committed: str
    """The id of the newest save that has an index on any node, or "" if there is none."""
    without_index: set[int]
    """The locations that have no valid copy of that save's index."""
    next_id: str

    def location_of(self, rank: int) -> int:
        return next(number for number, location in enumerate(self.locations) if rank in location.ranks)

    def nodes(self) -> list[str]:
        """Return the node of each rank."""
        pairs = sorted((rank, location.node) for location in self.locations for rank in location.ranks)
        return [node for _, node in pairs]


@dataclass
class Inventory:
    """The locations that hold each object of one save, by object name."""

    good: dict[str, list[int]]
    """The locations whose copy has the recorded size. Checksums are verified later, on read."""
    damaged: dict[str, set[int]]
    """The locations whose copy has another size."""


def all_gather(group: RankGroup, message: T, kind: type[T]) -> list[T]:
    """Return every rank's `message`, in rank order. Collective."""
    reply = group.agree(_encode(message), lambda messages: _encode([*map(msgspec.Raw, messages)]))
    decode = msgspec.msgpack.Decoder(kind).decode
    return [decode(raw) for raw in msgspec.msgpack.decode(reply, type=list[msgspec.Raw])]


def gather_cluster_state(context: LayerContext) -> tuple[ClusterState, Index | None]:
    """Return the cluster state, and the newest index at this rank's location if it is valid. Collective."""
    store = context.store

    def scan() -> tuple[_Report, Index | None]:
        found = index.saves(store)
        committed = max((save for save, keys in found.items() if index.index_key(save) in keys), default="")
        local = index.read(store, committed) if committed else None
        node = context.options["node"] or socket.gethostname()
        uri_hash = xxh3_64_intdigest(store.uri.encode(errors="backslashreplace"))
        latest = max(found, default="")
        return _Report(node, uri_hash, context.options["replicas"], latest, committed, bool(local)), local

    [(report, local)] = context.workers.run([scan])
    return msgspec.msgpack.decode(
        context.group.agree(_encode(report), _merge_reports), type=ClusterState
    ), local


def newest_index(context: LayerContext, cluster: ClusterState, local: Index | None) -> Index:
    """Return the index of `cluster.committed`, broadcasting it if some location lacks it. Collective."""
    if not cluster.without_index:
        assert local is not None
        return local
    with_index = [
        location for number, location in enumerate(cluster.locations) if number not in cluster.without_index
    ]
    if not with_index:
        raise CorruptCheckpointError(
            f"Every copy of {context.store.where(index.index_key(cluster.committed))} is damaged. "
            "Use an earlier checkpoint."
        )
    source = with_index[0].leader
    message = _encode(local) if context.group.rank == source else b""
    return msgspec.msgpack.decode(context.group.agree(message, lambda messages: messages[source]), type=Index)


def locate_copies(context: LayerContext, cluster: ClusterState, found: Index) -> Inventory:
    """Find which locations hold each object of the save `found`. Each leader lists its own. Collective."""
    mine: list[tuple[int, bool]] = []
    if cluster.locations[cluster.location_of(context.group.rank)].leader == context.group.rank:
        [mine] = context.workers.run([partial(_list_copies, context.store, found)])
    listings = all_gather(context.group, mine, list[tuple[int, bool]])
    inventory = Inventory({record.name: [] for record in found.records}, {})
    for number, location in enumerate(cluster.locations):
        for position, whole in listings[location.leader]:
            name = found.records[position].name
            if whole:
                inventory.good[name].append(number)
            else:
                inventory.damaged.setdefault(name, set()).add(number)
    return inventory


def _list_copies(store: Store, found: Index) -> list[tuple[int, bool]]:
    """Return (position in the index, whether the size matches) for each of a save's objects in `store`."""
    folder = index.folder(found.id)
    sizes = {info.key.removeprefix(folder): info.size for info in store.list(folder)}
    return [(n, sizes[r.name] == r.size) for n, r in enumerate(found.records) if r.name in sizes]


def _merge_reports(messages: Sequence[bytes]) -> bytes:
    reports = [msgspec.msgpack.decode(message, type=_Report) for message in messages]
    members: dict[tuple[str, int], list[int]] = {}
    for rank, report in enumerate(reports):
        if report.replicas != reports[0].replicas:
            raise CoordinationError(
                f"The replicas option is {reports[0].replicas} on rank 0 and {report.replicas} on rank "
                f"{rank}. Give every rank the same."
            )
        members.setdefault((report.node, report.uri_hash), []).append(rank)
    locations = [NodeLocation(node, tuple(ranks)) for (node, _), ranks in members.items()]
    committed = max(report.committed for report in reports)
    without_index = {
        number
        for number, location in enumerate(locations)
        if not all(reports[rank].intact and reports[rank].committed == committed for rank in location.ranks)
    }
    return _encode(
        ClusterState(locations, committed, without_index, index.new_id(max(r.latest for r in reports)))
    )
