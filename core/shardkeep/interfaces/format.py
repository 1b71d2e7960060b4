"""The format interface: how entries are laid out in objects."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

from msgspec import Struct

from shardkeep.errors import CheckpointError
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
        """Run the tasks on the threads and return their results in order. The first error stops the rest."""

    def tick(self) -> None:
        """Report progress, which restarts the timeout. Raises if the operation has failed elsewhere."""

    def clean_up(self, task: Callable[[], object]) -> None:
        """Run a clean-up task, even if the operation has failed. The task must not call `run`.

        An error in the task is raised to the caller, and does not fail the operation.
        """


@dataclass(frozen=True)
class FormatContext:
    """What a format's factory is given."""

    store: Store
    options: Mapping[str, Any]
    workers: Workers
    extensions: Callable[[type[Any]], Sequence[Any]]
    """Returns every declaration of one type that plugins have registered, such as all dequantizers."""
    open_store: Callable[[str], Store]
    """Opens the store at another URI, such as one that an option names. The caller must close it."""

    def absent_plugins(self) -> list[str]:
        """Return a sentence on each broken or disabled plugin, to explain why an extension is missing."""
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
    """A box of a tensor whose elements the format computes, because they are not stored as plain bytes."""

    box: Box
    decode: Callable[[Box, Tensor], None]
    """`decode(part, out)` writes a part of `box` to `out`, a CPU tensor of the destination's dtype.

    `out` may have any strides. Several threads call `decode` at once, with parts of at most `Workers.slab`
    bytes.
    """


Chunk = RawChunk | DecodedChunk


class Reader(ABC):
    """An open checkpoint. Opening one should not import torch."""

    catalog: Catalog

    @abstractmethod
    def locate(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Sequence[Chunk]]:
        """Return, for each requested box, disjoint chunks that together cover it. No entry is an alias.

        A format with headers should read the necessary ones here, through `Workers.run`.
        """

    def values(self, entries: Sequence[Entry]) -> list[RawChunk | bytes]:
        """Return, for each value entry, its encoded bytes or the chunk that holds them."""
        raise NotImplementedError

    def own(self, rank: int) -> Reader:
        """Return a reader for the per-rank state that `rank` saved under the catalog's `own` entries."""
        raise NotImplementedError

    def check(self) -> list[str]:
        """Look for damage that reading every entry would not reveal. Return a sentence per damaged object."""
        return []

    def tied(self, path: KeyPath) -> bool:
        """Return whether the tensor at `path`, which the catalog lacks, was omitted as a tied weight.

        A load then accepts its absence if the target shares its memory with a tensor that is loaded.
        """
        return False

    def confirm(self) -> None:  # noqa: B027
        """After the last read: raise if the objects were replaced and no checksum would show that."""

    def attachments(self) -> Mapping[str, Any]:
        """Return extra data, such as a model's configuration, for a conversion's `SaveJob.attachments`."""
        return {}

    def details(self) -> Mapping[str, Any]:
        """Return facts about the checkpoint as JSON values. `inspect` shows them.

        Core uses the keys "id", "created", "stored_bytes" and "notes", which docs/backend-api.md describes.
        """
        return {}

    def close(self) -> None:  # noqa: B027
        """Release memory maps and files."""


class WriteItem(Struct, gc=False):
    """A piece that this rank must write: a box of a tensor, or a whole value."""

    entry: Entry
    box: Box
    """For a value, its bytes as a box of one dimension."""
    nbytes: int
    data: Any
    """The engine's handle on the bytes. Formats pass the item to `SaveJob.stream` or `SaveJob.tensor`."""
    index: int
    """The entry's position in the job's catalog. For per-rank state, that of the enclosing `own` entry."""


@dataclass(frozen=True)
class OwnState:
    """The per-rank state of one rank. Only formats with `Format.per_rank` receive it."""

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
    """The pieces that this rank writes, in the catalog's order. Each byte belongs to one item of one rank."""
    own: Sequence[OwnState]
    overwrite: bool
    attachments: Mapping[str, Any]
    """The result of `Format.describe`, or in a conversion of `Reader.attachments`.

    An adapter comes with its "adapter_config". A conversion adds "source", the store that it reads, and
    "subtree", and as "of_model" the attachments that a save of its `model` would have. If tensors were
    rearranged, "made_from" has the keys that each new key was made from.
    """
    notes: Mapping[str, Any]
    """JSON values to commit with the checkpoint. See `SupportsStoredObjects`."""
    base: Store | None
    """In an incremental save, the earlier checkpoint's store, for `Store.reuse_object`. It may be empty."""

    def stream(
        self, items: Sequence[WriteItem], checksums: list[int] | None = None, block: int = 0
    ) -> Iterator[Buffer]:
        """Yield the items' bytes one after the other, ready for `Store.put`, within the memory budget.

        If `checksums` is given, the XXH3-64 of each `block` bytes of each item is appended to that list.
        """

    def tensor(self, item: WriteItem, box: Box) -> Tensor:
        """Return a part of one of this rank's items as a contiguous CPU tensor. Do not modify it."""

    def fetch(self, wanted: Sequence[tuple[Entry, Box]]) -> list[Tensor]:
        """Return boxes of any tensors as contiguous CPU tensors, fetched from the ranks that hold them.

        Requires `Format.gathers`. Keep one call within `Workers.slab` bytes, and do not modify the results.
        """

    def fetch_value(self, entry: Entry) -> bytes:
        """Return the encoded bytes of a value from any rank. Requires `Format.gathers`."""


def _alias_methods(cls: type, base: type, names: tuple[str, str]) -> None:
    """Make both `names` of a method refer to the most derived definition under either name.

    The default methods of `base` are not aliased, so the protocols match only a real implementation.
    """
    for owner in cls.__mro__[: cls.__mro__.index(base)]:
        if defined := [name for name in names if name in vars(owner)]:
            for name in set(names).difference(defined):
                setattr(cls, name, vars(owner)[defined[0]])
            return


class Writer(ABC):
    """The format's part of one save: prepare, write and commit. Core runs the collectives between them."""

    might_be_committed: bool = True
    """Whether a `commit` that raised may still have taken effect. The ranks call `discard` only if not."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _alias_methods(cls, Writer, ("remove_replaced", "tidy"))

    def propose(self) -> bytes:
        """First, on every rank: return a small message for rank 0's `consider`. Do no I/O here."""
        return b""

    def consider(self, proposals: Sequence[bytes]) -> None:  # noqa: B027
        """On rank 0, before `prepare`: receive every rank's result of `propose`."""

    @abstractmethod
    def prepare(self) -> bytes:
        """On rank 0, before anything is written: return the ticket that every rank's `write` receives."""

    @abstractmethod
    def write(self, ticket: bytes) -> bytes:
        """On every rank: write this rank's objects, and return a small receipt for `commit`.

        The objects become durable in no particular order, but all before the receipt is sent.
        """

    @abstractmethod
    def commit(self, receipts: Sequence[bytes]) -> None:
        """On rank 0, once every rank has written: make the checkpoint visible."""

    def remove_replaced(self) -> None:  # noqa: B027
        """On rank 0 after the commit: delete the replaced checkpoint's objects. A failure only warns."""

    def tidy(self) -> None:  # noqa: B027
        """An alias of `remove_replaced`. A subclass may override or call either name."""

    def discard(self) -> None:  # noqa: B027
        """On every rank, once it is certain that nothing will commit: remove what `write` stored."""


@dataclass(frozen=True)
class StoredObjects:
    """The objects at a location that a format's saves wrote. Core never deletes any other object there."""

    markers: Sequence[str]
    """The keys whose presence commits the checkpoint. These are deleted first."""
    data: Sequence[str]
    """The committed checkpoint's other objects."""
    leftovers: Sequence[Sequence[ObjectInfo]]
    """The objects of each other save, which was abandoned or is still in progress."""


Holdings = StoredObjects
"""An alias of `StoredObjects`."""


@runtime_checkable
class SupportsStoredObjects(Protocol):
    """A format that can list its own objects. A `Checkpointer` needs this to prune.

    Such a format must also commit `SaveJob.notes`, and return them as "notes" in `Reader.details`.
    """

    def stored_objects(self) -> StoredObjects:
        """Return the objects that this format's saves wrote here, even with a missing or damaged index."""


@runtime_checkable
class SupportsSavePart(Protocol):
    """A format that can save with `collective=False`, where the ranks do not communicate."""

    def save_part(self, job: SaveJob, save_id: str, summary: bytes) -> bool:
        """Store this rank's part of the save `save_id`, and return whether the checkpoint is now committed.

        `job.catalog` describes this rank's state alone. The rank that finds all parts stored passes their
        summaries to `Format.join_parts` to get the whole catalog, and commits.
        """


class Format(ABC):
    """A way to lay out a state as objects in one store.

    A subclass may also implement `SupportsStoredObjects` and `SupportsSavePart`.
    """

    gathers: bool = False
    """Whether writers use `SaveJob.fetch`, to write tensors that other ranks hold."""
    per_rank: bool = False
    """Whether state that differs between ranks can be stored."""
    incremental: bool = False
    """Whether writers use `SaveJob.base`."""
    pretrained: bool = False
    """Whether a model is stored in the layout that its Hugging Face library publishes. Needs `gathers`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _alias_methods(cls, Format, ("stored_objects", "holdings"))
        _alias_methods(cls, Format, ("save_part", "write_part"))

    def __init__(self, context: FormatContext) -> None:
        self.context = context

    @abstractmethod
    def open(self) -> Reader:
        """Open the checkpoint. Raises `CheckpointNotFoundError` when none is committed."""

    @abstractmethod
    def writer(self, job: SaveJob) -> Writer:
        """Return the writer for a save. Do no I/O here."""

    def describe(self, state: object) -> Mapping[str, Any]:
        """Return plain data that the writer needs from the live state, such as a model's configuration."""
        return {}

    def holdings(self) -> StoredObjects:
        """An alias of `SupportsStoredObjects.stored_objects`. A subclass may define or call either name."""
        raise NotImplementedError

    def reaffirm(self, epoch: int) -> bool:
        """Protect the current commit against delayed puts and deletes from a writer with a lower epoch.

        A `Checkpointer` calls this when it takes over a root. Return False if the format cannot do that, or
        if the checkpoint is incomplete. The `Checkpointer` then keeps the unfinished saves at this location.
        """
        return False

    def drop(self, save_id: str, keys: Collection[str]) -> int:
        """Atomically remove top-level keys from the save whose "id" is `save_id`. Return the bytes freed.

        `Run.drop` calls this. A later save at this location must be unharmed, however late a request arrives.
        """
        raise CheckpointError("This format cannot drop a part of a checkpoint. Use convert with keys.")

    def write_part(self, job: SaveJob, save_id: str, summary: bytes) -> bool:
        """An alias of `SupportsSavePart.save_part`. A subclass may define or call either name."""
        raise NotImplementedError

    @staticmethod
    def join_parts(summaries: Sequence[bytes]) -> Catalog:
        """Merge the `summary` of every rank's `save_part`, in rank order, into the whole catalog.

        Raises `CheckpointError` if the ranks' parts do not form one consistent state.
        """
        return join_parts(summaries)
