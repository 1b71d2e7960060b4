"""One rank's share of a save, as formats see it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from shardkeep.coordinator.peers import Handler, Peers
from shardkeep.engine import writing
from shardkeep.interfaces.format import OwnState, WriteItem
from shardkeep.interfaces.store import Buffer
from shardkeep.planner.boxes import Box
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry


class Source(Protocol):
    """Where a job finds data that is not among its own items."""

    @property
    def handler(self) -> Handler | None:
        """Answers the other ranks while they write. None when they have no need to ask."""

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
    peers: Peers | None = None
    confirm: Callable[[], None] | None = None
    """Called between the writes and the commit, which it stops by raising."""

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
