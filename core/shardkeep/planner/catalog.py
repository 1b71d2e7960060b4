"""The catalog: what a state or a checkpoint holds, and which rank is in charge of each piece."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Literal

from msgspec import Struct, field

from shardkeep.planner import ranks
from shardkeep.planner.boxes import Box, Shape, even_part, whole
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.planner.flaws import flaw_of
from shardkeep.planner.keys import Path, unique_keys
from shardkeep.planner.layouts import Held, Layout, replicated
from shardkeep.planner.ranks import Runs

Kind = Literal["tensor", "value", "own"]
ContainerKind = Literal["list", "tuple", "deque", "ordered_dict", "optimizer"]


class Entry(Struct, frozen=True, gc=False, omit_defaults=True):
    """One leaf of the state.

    A `tensor` has a dtype and a global shape. A `value` is any Python object, as encoded bytes. An
    `own` entry stands for a subtree that each holder keeps for itself, in a catalog of its own.
    """

    path: Path
    dtype: str = ""
    shape: Shape = ()
    kind: Kind = "tensor"
    device: str = "cpu"
    """The type of device that the tensor was on."""
    alias: Path | None = None
    """The entry that this one is tied to, which holds the bytes for both."""
    buffer: bool = False
    """A module buffer: its copies are not compared, and the lowest rank's is taken."""
    layout: int = 0
    """An index into `Catalog.layouts`."""
    replica: int = 0
    """Which of a box's holders is in charge of its first part."""
    parts: int = 1
    """How many holders share each box."""
    holders: int | None = None
    """The ranks that had this entry, as an index into `Catalog.rank_sets`. None is all of them."""

    @property
    def nbytes(self) -> int:
        """The size of the whole tensor; 0 for other kinds."""
        return prod(self.shape) * ITEMSIZE[self.dtype] if self.dtype else 0


class Container(Struct, frozen=True, gc=False, array_like=True):
    """An inner node of the state that is not a plain dict."""

    path: Path
    kind: ContainerKind
    length: int = 0
    """The number of items of a list, tuple or deque."""
    limit: int | None = None
    """A deque's `maxlen`."""
    groups: tuple[int, ...] = ()
    """The number of parameters in each of an optimizer's groups. Empty when the ranks' groups differ."""


ALONE = replicated(((0, 1),))
"""Layout 0 of one rank's own catalog: it has the whole entry."""


class Catalog(Struct, frozen=True, omit_defaults=True):
    """The entries of a state, in its order."""

    entries: list[Entry]
    containers: list[Container] = field(default_factory=list)
    layouts: list[Layout] = field(default_factory=lambda: [ALONE])
    rank_sets: list[Runs] = field(default_factory=list)
    world_size: int = 1
    flattened: bool = False
    """Whether torch.distributed.checkpoint took the state apart, which loses key types and empty dicts."""

    def keys(self) -> list[str]:
        """The dotted key of each entry."""
        return unique_keys([entry.path for entry in self.entries])

    def flaw(self) -> str | None:
        """Why this catalog, read from storage, cannot be used. None when it is sound."""
        return flaw_of(self)

    def holders(self, entry: Entry) -> Runs:
        """The ranks that had this entry."""
        return ((0, self.world_size),) if entry.holders is None else self.rank_sets[entry.holders]

    def holds(self, entry: Entry, rank: int) -> bool:
        return ranks.position(self.holders(entry), rank) is not None

    def pieces(self, entry: Entry, box: Box) -> Iterator[tuple[Box, int]]:
        """The pieces that share an element with `box`, each with the one rank in charge of it."""
        for piece, rank, _ in _pieces(entry, self.layouts[entry.layout].touching(entry.shape, box)):
            if entry.parts == 1 or piece.intersect(box):
                yield piece, rank

    def pieces_held(self, entry: Entry, rank: int) -> Iterator[tuple[Box, int, Sequence[int]]]:
        """The pieces that `rank` has a copy of, each with the rank in charge and all of its holders."""
        return _pieces(entry, self.layouts[entry.layout].held_by(entry.shape, rank))

    def writer(self, entry: Entry) -> int:
        """The rank in charge of a value."""
        return next(self.pieces(entry, whole(())))[1]


def _pieces(entry: Entry, boxes: Iterable[Held]) -> Iterator[tuple[Box, int, Sequence[int]]]:
    for box, holders in boxes:
        if entry.parts == 1 or not box.sizes:
            yield box, holders[entry.replica % len(holders)], holders
            continue
        dim = next((d for d, size in enumerate(box.sizes) if size > 1), 0)
        for part in range(min(entry.parts, box.sizes[dim])):
            start, stop = even_part(box.sizes[dim], entry.parts, part)
            if start < stop:
                yield box.narrow(dim, start, stop), holders[(entry.replica + part) % len(holders)], holders
