"""One rank's share of a save, as formats see it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from shardkeep.coordinator.peers import Handler, Peers
from shardkeep.engine import writing
from shardkeep.engine.gathering import Gatherer
from shardkeep.interfaces.format import OwnState, WriteItem
from shardkeep.interfaces.store import Buffer, Store
from shardkeep.planner.boxes import Box
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path
from shardkeep.tensors.shards import Leaf


class Source(Protocol):
    """Where a job finds data that is not among its own items."""

    @property
    def handler(self) -> Handler | None:
        """The function that serves other ranks' requests for data, or None if they make no requests."""

    def fetch(self, peers: Peers | None, wanted: Sequence[tuple[Entry, Box]]) -> list[Tensor]: ...

    def fetch_value(self, peers: Peers | None, entry: Entry) -> bytes: ...


@dataclass
class Job:
    """Implements `backend.SaveJob`."""

    rank: int
    world_size: int
    catalog: Catalog
    items: Sequence[WriteItem]
    own: Sequence[OwnState]
    overwrite: bool
    source: Source
    slab: int
    attachments: Mapping[str, Any] = field(default_factory=dict)
    notes: Mapping[str, Any] = field(default_factory=dict)
    base: Store | None = None
    peers: Peers | None = None
    confirm: Callable[[], None] | None = None
    """Called on rank 0 between the writes and the commit. If it raises, nothing is committed."""

    @classmethod
    def of_leaves(
        cls,
        rank: int,
        world_size: int,
        catalog: Catalog,
        items: Sequence[WriteItem],
        own: Sequence[OwnState],
        leaves: Mapping[Path, Leaf],
        overwrite: bool,
        slab: int,
    ) -> "Job":
        """Return the job that writes from live tensors."""
        return cls(
            rank, world_size, catalog, items, own, overwrite, Gatherer(catalog, leaves, rank, slab), slab
        )

    def stream(
        self, items: Sequence[WriteItem], checksums: list[int] | None = None, block: int = 0
    ) -> Iterator[Buffer]:
        return writing.stream(items, self.slab, checksums, block)

    def tensor(self, item: WriteItem, box: Box) -> Tensor:
        return writing.item_tensor(item, box)

    def fetch(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Tensor]:
        return self.source.fetch(self.peers, wanted)

    def fetch_value(self, entry: Entry) -> bytes:
        return self.source.fetch_value(self.peers, entry)
