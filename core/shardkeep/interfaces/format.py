"""The format interface: how entries are laid out in objects."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from msgspec import Struct

from shardkeep.interfaces.store import Buffer, ObjectInfo, Store
from shardkeep.planner.boxes import Box
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path as KeyPath
from shardkeep.planner.parts import join_parts

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


class Workers(Protocol):
    """The engine's threads and this rank's share of the memory budget."""

    threads: int
    slab: int
    """Bytes that one task may hold in a temporary buffer. It may hold two such buffers at once."""

    def run(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """Run the tasks, started in order, and return their results. The first error stops the rest."""

    def tick(self) -> None:
        """Report progress. Raises if the operation has failed elsewhere. Store calls do this too."""

    def clean_up(self, task: Callable[[], object]) -> None:
        """Run a task whose failure is its own, even after the operation has failed. It must not use `run`."""


@dataclass(frozen=True)
class FormatContext:
    """What a format's factory is given."""

    store: Store
    options: Mapping[str, Any]
    workers: Workers
    extensions: Callable[[type[Any]], Sequence[Any]]
    """All that plugins have registered of one type, such as dequantizers."""
    open_store: Callable[[str], Store]
    """The store at another URI, such as one that an option names. The caller closes it."""

    def absent_plugins(self) -> list[str]:
        """A sentence on each plugin that failed to load or is disabled, for when an extension is missing."""
        return []


class RawChunk(Struct, frozen=True, gc=False):
    """A box of an entry, stored row-major and little-endian at `offset` of the object `key`.

    A value's chunk is its encoded bytes, as a box of one dimension.
    """

    box: Box
    key: str
    offset: int
    checksums: Sequence[int] | None = None
    """The XXH3-64 of each `block` bytes of the chunk. The last block may be short."""
    block: int = 0


class DecodedChunk(Struct, frozen=True):
    """A box of a tensor that the format produces itself."""

    box: Box
    decode: Callable[[Box, Tensor], None]
    """Fill a CPU tensor, of any strides and of the dtype that is wanted, with a part of `box`.

    It is called from several threads, with parts of at most `Workers.slab` bytes.
    """


Chunk = RawChunk | DecodedChunk


class Reader(ABC):
    """An open checkpoint. It needs no torch until something is decoded."""

    catalog: Catalog

    @abstractmethod
    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        """For each box of a tensor, disjoint chunks that together cover it. No entry is an alias.

        This is the place to read headers: only those that are needed, and through `Workers.run`.
        """

    def values(self, entries: Sequence[Entry]) -> list[RawChunk | bytes]:
        """For each value entry, its encoded bytes or where they are."""
        raise NotImplementedError

    def own(self, rank: int) -> Reader:
        """What `rank` saved under the catalog's `own` entries."""
        raise NotImplementedError

    def check(self) -> list[str]:
        """Damage that reading every entry would not show, as one sentence for each object."""
        return []

    def tied(self, path: KeyPath) -> bool:
        """Whether a tensor absent from the catalog may be left to a twin that shares its memory."""
        return False

    def confirm(self) -> None:  # noqa: B027
        """After the last read: raise if the objects were replaced meanwhile, where no checksum would tell."""

    def attachments(self) -> Mapping[str, Any]:
        """What `Format.describe` would have taken from the live state, for a conversion's writer."""
        return {}

    def details(self) -> Mapping[str, Any]:
        """Facts about the checkpoint for `inspect`, as JSON values."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Release maps and files."""


class WriteItem(Struct, gc=False):
    """A piece that this rank must write: a box of a tensor, or a whole value."""

    entry: Entry
    box: Box
    """For a value, its bytes as a box of one dimension."""
    nbytes: int
    data: Any
    """The engine's handle on the bytes. Formats pass the item to `SaveJob.stream` or `SaveJob.tensor`."""
    index: int
    """The position in the job's catalog of the entry, or of the `own` entry above it."""


@dataclass(frozen=True)
class OwnState:
    """What one rank keeps for itself, for formats with `Format.per_rank`."""

    rank: int
    catalog: Catalog
    items: Sequence[WriteItem]


class SaveJob(Protocol):
    """One rank's view of a save."""

    rank: int
    world_size: int
    """The number of ranks that write. In a conversion, `catalog.world_size` is still the source's."""
    catalog: Catalog
    """The whole checkpoint. The same on every rank."""
    items: Sequence[WriteItem]
    """This rank's share, in the catalog's order. Over all ranks, each byte is in one item."""
    own: Sequence[OwnState]
    overwrite: bool
    attachments: Mapping[str, Any]
    """What the format's `describe` took from the live state. A conversion adds `source`, its store, and
    `subtree`."""
    notes: Mapping[str, Any]
    """JSON values from the `Checkpointer`. A format with `holdings` commits them with the checkpoint,
    and returns them as "notes" in `Reader.details`."""

    def stream(
        self, items: Sequence[WriteItem], checksums: list[int] | None = None, block: int = 0
    ) -> Iterator[Buffer]:
        """The items' bytes one after the other, ready for `Store.put`, within the memory budget.

        If `checksums` is given, the XXH3-64 of each `block` bytes of each item is appended to it.
        """

    def tensor(self, item: WriteItem, box: Box) -> Tensor:
        """A part of one of this rank's items as a contiguous CPU tensor, not to be changed."""

    def fetch(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Tensor]:
        """Any boxes of any tensors, from whichever ranks hold them, as contiguous CPU tensors.

        Only with `Format.gathers`. Keep one call within `Workers.slab` bytes, and change no result.
        """

    def fetch_value(self, entry: Entry) -> bytes:
        """Any value's encoded bytes. Only with `Format.gathers`."""


class Writer(ABC):
    """One save, in three steps. The engine runs the collectives between them."""

    might_be_committed: bool = True
    """Read when `commit` has raised. Only if it is False do the ranks `discard` what they wrote."""

    def propose(self) -> bytes:
        """On every rank, first: a small note of what only this rank knows. No I/O happens here."""
        return b""

    def consider(self, proposals: Sequence[bytes]) -> None:  # noqa: B027
        """On rank 0, before `prepare`: every rank's proposal."""

    @abstractmethod
    def prepare(self) -> bytes:
        """On rank 0, before anything is written. Every rank's `write` gets the result."""

    @abstractmethod
    def write(self, ticket: bytes) -> bytes:
        """On every rank: write its objects, and return a small receipt."""

    @abstractmethod
    def commit(self, receipts: Sequence[bytes]) -> None:
        """On rank 0, once every rank has written: make the checkpoint visible."""

    def tidy(self) -> None:  # noqa: B027
        """On rank 0 after the commit: remove what was replaced. A failure is only a warning."""

    def discard(self) -> None:  # noqa: B027
        """On every rank, once it is certain that nothing will commit: remove what `write` stored."""


@dataclass(frozen=True)
class Holdings:
    """The objects at a location that a format's saves wrote. Anything else there is foreign."""

    markers: Sequence[str]
    """What commits the checkpoint. These are deleted first."""
    data: Sequence[str]
    """The committed checkpoint's other objects."""
    leftovers: Sequence[Sequence[ObjectInfo]]
    """The objects of each save that is not the committed one: it is abandoned, or still in progress."""


class Format(ABC):
    """A way to lay a state out in one store."""

    gathers: bool = False
    """Whether writers use `SaveJob.fetch`, to write tensors that other ranks hold."""
    per_rank: bool = False
    """Whether state that differs between ranks can be stored."""

    def __init__(self, context: FormatContext) -> None:
        self.context = context

    @abstractmethod
    def open(self) -> Reader:
        """Open the checkpoint. Raises `CheckpointNotFoundError` when none is committed."""

    @abstractmethod
    def writer(self, job: SaveJob) -> Writer:
        """Start a save. No I/O happens here."""

    def describe(self, state: object) -> Mapping[str, Any]:
        """Plain data that a writer needs from the live state, such as a model's configuration."""
        return {}

    def holdings(self) -> Holdings:
        """What may be deleted here, even if it is damaged. A `Checkpointer` needs this of its format."""
        raise NotImplementedError

    def reaffirm(self, epoch: int) -> bool:
        """Make the commit that is here outrank any put or delete that a lower epoch still has on its way.

        A `Checkpointer` calls this when it takes over a root. Returns False if the format cannot do that, or
        the commit is not whole. The unfinished saves beside the commit are then left in place.
        """
        return False

    def write_part(self, job: SaveJob, save_id: str, summary: bytes) -> bool:
        """Save one rank's part with no collective, and return whether that completed the checkpoint.

        `job.catalog` is this rank's alone. The rank that finds every part of `save_id` present gives
        their summaries to `join_parts` for the whole catalog, and commits.
        """
        raise NotImplementedError

    @staticmethod
    def join_parts(summaries: Sequence[bytes]) -> Catalog:
        """The whole catalog, from the `summary` of every rank's `write_part`, in rank order.

        Raises `CheckpointError` when what the ranks wrote does not add up to one state.
        """
        return join_parts(summaries)
