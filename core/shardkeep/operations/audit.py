"""A verification that returns its findings, and can also look for NaN and infinity."""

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
    key: str
    rank: int | None
    """For per-rank state, whose it is."""
    nan: int
    inf: int


@dataclass(frozen=True)
class Audit:
    uri: str
    format: str | None
    """None when the checkpoint could not be opened."""
    damage: Sequence[str]
    non_finite: Sequence[NonFinite] | None
    """None when they were not looked for, or when damage stopped the search."""


def audit(uri: UriLike, options: Mapping[str, Any] | None, *, finite: bool, progress: Progress) -> Audit:
    """Raises `CorruptCheckpointError` only when the checkpoint cannot be opened."""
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
    """The findings, and the tensors that were read whole with their checksums."""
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
