"""The catalog: the entries of a state or a checkpoint, and the rank that writes each piece of them."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from shardkeep.errors import CheckpointError
from shardkeep.planner.boxes import Box, even_part, whole
from shardkeep.planner.entries import Container, Entry
from shardkeep.planner.keys import unique_keys
from shardkeep.planner.layouts import Boxes, Held, Layout, replicated
from shardkeep.planner.ranks import Runs
from shardkeep.planner.validation import problem_of

ALONE = replicated(((0, 1),))
"""Layout 0 in a single rank's catalog, which means that the rank holds the whole entry."""


class Catalog(Struct, frozen=True, omit_defaults=True):
    """The index of a state or a checkpoint: its entries in order, and how they are laid out over ranks."""

    entries: list[Entry]
    containers: list[Container] = field(default_factory=list)
    layouts: list[Layout] = field(default_factory=lambda: [ALONE])
    rank_sets: list[Runs] = field(default_factory=list)
    world_size: int = 1
    flattened: bool = False
    """Whether torch.distributed.checkpoint flattened the state, which loses key types and empty dicts."""

    def keys(self) -> list[str]:
        """The dotted key of each entry."""
        return unique_keys([entry.path for entry in self.entries])

    def problem(self) -> str | None:
        """Return a phrase that says why this catalog is invalid, or None.

        Call it on one read from storage.
        """
        return problem_of(self)

    def flaw(self) -> str | None:
        """An alias of `problem`."""
        return self.problem()

    def holders(self, entry: Entry) -> Runs:
        """Return the ranks whose state had this entry."""
        return ((0, self.world_size),) if entry.holders is None else self.rank_sets[entry.holders]

    def sole_holder(self, entry: Entry) -> int | None:
        """Return the rank that had all of this entry if its layout has only that rank, and otherwise None."""
        return self.layouts[entry.layout].sole_holder

    def holds(self, entry: Entry, rank: int) -> bool:
        return any(start <= rank < stop for start, stop in self.holders(entry))

    def pieces(self, entry: Entry, box: Box) -> Iterator[tuple[Box, int]]:
        """Yield the pieces of `entry` that overlap `box`, each with the rank that writes it."""
        for piece, rank, _ in _pieces(entry, self.layouts[entry.layout].touching(entry.shape, box)):
            if entry.parts == 1 or piece.intersect(box):
                yield piece, rank

    def pieces_held(self, entry: Entry, rank: int) -> Iterator[tuple[Box, int, Sequence[int]]]:
        """Yield the pieces that `rank` has a copy of, each with its writer and all its holders."""
        return _pieces(entry, self.layouts[entry.layout].held_by(entry.shape, rank))

    def writer(self, entry: Entry) -> int:
        """Return the rank that writes a value entry."""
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


def own_holders(catalog: Catalog, entries: Iterable[Entry]) -> Iterator[int]:
    """Yield, in ascending order, each rank that saved per-rank state under an `own` entry in `entries`."""
    rank_sets = {catalog.holders(entry) for entry in entries if entry.kind == "own"}
    # The runs are merged and not expanded, because a damaged catalog can claim a million ranks.
    end = 0
    for start, stop in sorted({run for runs in rank_sets for run in runs}):
        yield from range(max(start, end), stop)
        end = max(end, stop)


def require_loadable(catalog: Catalog) -> None:
    """Raise `CheckpointError` if a load would reject this catalog. A save calls this before it commits."""
    # In a single rank's catalog, `Boxes` layouts list no holders yet. Fill in rank 0 for the check.
    layouts = [
        Boxes(tuple((box, held or ((0, 1),)) for box, held in layout.boxes))
        if isinstance(layout, Boxes)
        else layout
        for layout in catalog.layouts
    ]
    if problem := problem_of(replace(catalog, layouts=layouts)):
        raise CheckpointError(f"Cannot save this state, which would not load again: it has {problem}.")
