"""Implements `shardkeep.verify`, which reads every byte of a checkpoint and reports all damage."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from shardkeep.engine.reading import Loader
from shardkeep.errors import CheckpointChangedError, CorruptCheckpointError, bullets
from shardkeep.interfaces.format import Chunk, RawChunk, Reader
from shardkeep.operations.inspect import opened
from shardkeep.operations.progress import Progress
from shardkeep.operations.session import Session
from shardkeep.planner.boxes import whole
from shardkeep.planner.catalog import own_holders
from shardkeep.planner.dtypes import ITEMSIZE
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path, dotted
from shardkeep.registry.uri import UriLike

T = TypeVar("T")

_MAX_UNREADABLE_RANKS = 1000


def verify(uri: UriLike, options: Mapping[str, Any] | None) -> None:
    with opened("verify", uri, options) as (session, reader):
        damage = session.operation.watch(Verifier(session, reader, Progress()).run)
        if damage:
            raise CorruptCheckpointError(
                f"The checkpoint at {session.store.uri} is damaged:{bullets(damage)}"
            )


class Verifier:
    """Reads a whole checkpoint with checksums on, and collects the damage without stopping at the first.

    `verified` lists the tensors whose data the caller has already checked, which are not read again.
    """

    def __init__(
        self, session: Session, reader: Reader, progress: Progress, verified: Collection[Path] = ()
    ) -> None:
        self._progress = progress
        self._verified = verified
        self._workers = session.workers
        self._loader = Loader(session.store, session.workers, verify=True)
        self._reader = reader
        self._damage: dict[str, str] = {}
        """The first error message for each damaged object or entry."""

    def run(self) -> list[str]:
        """Check the shared entries and each rank's per-rank state. Return one message for each finding."""
        catalog = self._reader.catalog
        self._damage = {finding: finding for finding in self._reader.check()}
        self._scan(self._reader, complete=True)
        unreadable = 0
        for rank in own_holders(catalog, catalog.entries):
            if own := self._try(f"rank {rank}", partial(self._reader.own, rank)):
                self._scan(own, complete=False)
            elif (unreadable := unreadable + 1) == _MAX_UNREADABLE_RANKS:
                # Give up, because a damaged catalog can claim a million ranks.
                self._damage["ranks"] = f"The per-rank state of the ranks after {rank} was not looked at."
                break
        return list(dict.fromkeys(self._damage.values()))

    def _try(self, subject: str, attempt: Callable[[], T]) -> T | None:
        """Return `attempt()`. If it finds corruption, record that under `subject` and return None."""
        try:
            return attempt()
        except CheckpointChangedError:
            raise
        except CorruptCheckpointError as error:
            self._damage.setdefault(subject, str(error))
            return None

    def _scan(self, reader: Reader, *, complete: bool) -> None:
        """Check all entries of one reader.

        With `complete`, each tensor's chunks must also cover its shape.
        """
        entries = [
            e
            for e in reader.catalog.entries
            if e.kind == "value" or (e.kind == "tensor" and e.nbytes and not e.alias)
        ]
        raw: list[tuple[Entry, RawChunk]] = []
        checks: list[tuple[str, Callable[[], object]]] = []
        for entry, chunks in self._locate(reader, entries):
            key = dotted(entry.path)
            if entry.kind == "value":
                entry = Entry(entry.path, "uint8")
            elif complete and sum(chunk.box.numel for chunk in chunks) != whole(entry.shape).numel:
                self._damage[key] = f"The stored pieces of {key} do not add up to its shape {entry.shape}."
            for chunk in () if complete and entry.path in self._verified else chunks:
                if isinstance(chunk, RawChunk):
                    raw.append((entry, chunk))
                else:
                    slabs = chunk.box.slabs(self._workers.slab // ITEMSIZE[entry.dtype])
                    read = partial(self._loader.read_box, reader, entry)
                    checks += [(key, partial(read, slab, entry.dtype)) for slab in slabs]
        checks += self._loader.checks(raw)
        self._progress.expect(len(checks))
        self._workers.run([partial(self._check, subject, check) for subject, check in checks])

    def _check(self, subject: str, check: Callable[[], object]) -> None:
        self._try(subject, check)
        self._progress.advance(1)

    def _locate(self, reader: Reader, entries: Sequence[Entry]) -> list[tuple[Entry, Sequence[Chunk]]]:
        """Return each entry with its stored chunks.

        A batch that fails is bisected to find the damaged entries.
        """
        tensors = [entry for entry in entries if entry.kind == "tensor"]
        values = [entry for entry in entries if entry.kind == "value"]
        try:
            found = list(zip(tensors, reader.locate([(e, whole(e.shape)) for e in tensors]), strict=True))
            stored = zip(values, reader.values(values) if values else (), strict=True)
            return found + [(entry, [chunk]) for entry, chunk in stored if isinstance(chunk, RawChunk)]
        except CheckpointChangedError:
            raise
        except CorruptCheckpointError as error:
            if len(entries) == 1:
                self._damage.setdefault(str(error), str(error))
                return []
        half = len(entries) // 2
        return self._locate(reader, entries[:half]) + self._locate(reader, entries[half:])
