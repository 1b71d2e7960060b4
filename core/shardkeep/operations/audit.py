"""The work of the `shardkeep verify` command: finds damage, and optionally NaN and infinite elements."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from shardkeep.engine.reading import Loader
from shardkeep.errors import CorruptCheckpointError
from shardkeep.interfaces.format import Reader
from shardkeep.operations import scan
from shardkeep.operations.inspect import is_implied, opened
from shardkeep.operations.progress import Progress
from shardkeep.operations.scan import StoredLeaf
from shardkeep.operations.session import Session
from shardkeep.operations.verify import Verifier
from shardkeep.planner.boxes import Box
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.planner.keys import Path
from shardkeep.registry.uri import UriLike


@dataclass(frozen=True)
class NonFinite:
    """The counts of NaN and infinite elements in one tensor."""

    key: str
    rank: int | None
    """The rank that saved the tensor if it is per-rank state, and otherwise None."""
    nan: int
    inf: int


@dataclass(frozen=True)
class Audit:
    uri: str
    format: str | None
    """None when the checkpoint could not be opened."""
    damage: Sequence[str]
    non_finite: Sequence[NonFinite] | None
    """The tensors with NaN or infinite elements. None if no search was asked for, or damage stopped it."""


def audit(uri: UriLike, options: Mapping[str, Any] | None, *, finite: bool, progress: Progress) -> Audit:
    """Verify a checkpoint and return the findings. With `finite`, also count NaN and infinite elements.

    Raises `CorruptCheckpointError` only if the checkpoint cannot be opened.
    """
    with opened("verify", uri, options) as (session, reader):

        def run() -> Audit:
            found, stopped = None, []
            verified: set[Path] = set()
            if finite:
                try:
                    found, verified = _scan(session, reader, progress)
                except CorruptCheckpointError as error:
                    stopped = [str(error)]
            damage = Verifier(session, reader, Progress() if verified else progress, verified).run()
            reader.confirm()
            return Audit(session.store.uri, session.format_name, damage or stopped, found)

        return session.operation.watch(run)


def _scan(session: Session, reader: Reader, progress: Progress) -> tuple[list[NonFinite], set[Path]]:
    """Return the tensors with non-finite elements, and the paths of those whose checksums this verified."""
    loader = Loader(session.store, session.workers, verify=True)
    entries = [entry for entry in reader.catalog.entries if not is_implied(reader, entry)]
    leaves = [leaf for leaf in scan.leaves_of(reader, entries) if scan.is_floating(leaf.entry.dtype)]
    stored = list({(leaf.rank, leaf.entry.path): leaf for leaf in leaves}.values())
    nans: Counter[tuple[int | None, Path]] = Counter()
    infinities = nans.copy()

    def count(reader: Reader, batch: list[tuple[StoredLeaf, Box]]) -> list[tuple[StoredLeaf, int, int]]:
        tensors = loader.read_boxes(reader, [(leaf.entry, box, leaf.entry.dtype) for leaf, box in batch])
        progress.advance(sum(box.numel for _, box in batch))
        return [(leaf, *_count(tensor)) for (leaf, _), tensor in zip(batch, tensors, strict=True)]

    pieces = [
        (leaf.reader, (leaf, box, ITEMSIZE[leaf.entry.dtype]))
        for leaf, boxes in zip(stored, scan.stored_boxes(stored), strict=True)
        for box in boxes
    ]
    progress.expect(sum(box.numel for _, (_, box, _) in pieces))
    tasks = [
        partial(count, its_reader, batch)
        for its_reader, some in scan.by_reader(pieces)
        for batch in scan.batches(some, session.workers.slab)
    ]
    for counts in session.workers.run(tasks):
        for leaf, nan, inf in counts:
            nans[leaf.rank, leaf.entry.path] += nan
            infinities[leaf.rank, leaf.entry.path] += inf
    found = [
        NonFinite(leaf.key, leaf.rank, nans[place], infinities[place])
        for leaf in leaves
        if nans[place := (leaf.rank, leaf.entry.path)] or infinities[place]
    ]
    return found, {leaf.entry.path for leaf in stored if leaf.rank is None}


def _count(tensor: Tensor) -> tuple[int, int]:
    # A finite sum proves that every element is finite, in one quick pass.
    if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.sum().isfinite():
        return 0, 0
    nan = inf = 0
    for tile in map(scan.widened, scan.tiles(tensor)):
        nan += int(tile.isnan().sum())
        inf += int(tile.isinf().sum())
    return nan, inf
