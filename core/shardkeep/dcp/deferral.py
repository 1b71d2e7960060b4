"""A format whose commit waits until it is asked for: DCP shows a save's metadata only in `finish`."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from shardkeep.backend.format import Format, Reader, SaveJob, Writer
from shardkeep.backend.plugin import FormatBackend
from shardkeep.errors import CheckpointError
from shardkeep.operations.site import Site

logger = logging.getLogger("shardkeep")

_STOCK_MARKER = ".metadata"


class DeferredFormat(Format):
    def __init__(self, inner: Format) -> None:
        super().__init__(inner.context)
        self.inner = inner

    def open(self) -> Reader:
        return self.inner.open()

    def writer(self, job: SaveJob) -> Writer:
        self.job = job
        self._writer = _DeferredWriter(self.inner.writer(job))
        self.gathers = self.inner.gathers
        return self._writer

    def commit(self, site: Site, before: Callable[[], None]) -> None:
        """On rank 0, after the write. `before` may still change the job's notes."""
        writer = self._writer.inner
        started = False
        try:
            before()
            replaced = site.operation.watch(site.detect) if self.job.overwrite else None
            started = True
            site.operation.watch(lambda: writer.commit(self._writer.receipts))
        except Exception:
            if not (started and writer.might_be_committed):
                with suppress(CheckpointError):
                    site.workers.clean_up(writer.discard)
            raise
        try:
            site.workers.clean_up(writer.tidy)
            site.workers.clean_up(lambda: self._remove_other(site, replaced))
        except CheckpointError as error:
            logger.warning("%s is saved, but part of what it replaces remains: %s", site.store.uri, error)

    def _remove_other(self, site: Site, replaced: FormatBackend | None) -> None:
        """Remove a folder that DCP's own writer would have replaced, or stock code would go on loading it."""
        ours = site.target.format
        if replaced and ours and (replaced.family or replaced.name) != (ours.family or ours.name):
            with suppress(NotImplementedError):
                holdings = replaced.factory(self.context).holdings()
                if _STOCK_MARKER in holdings.markers:
                    site.store.delete(holdings.markers)
                    site.store.delete(holdings.data)


class _DeferredWriter(Writer):
    might_be_committed = False

    def __init__(self, inner: Writer) -> None:
        self.inner = inner
        self.receipts: Sequence[bytes] = ()

    def propose(self) -> bytes:
        return self.inner.propose()

    def consider(self, proposals: Sequence[bytes]) -> None:
        self.inner.consider(proposals)

    def prepare(self) -> bytes:
        return self.inner.prepare()

    def write(self, ticket: bytes) -> bytes:
        return self.inner.write(ticket)

    def commit(self, receipts: Sequence[bytes]) -> None:
        self.receipts = receipts

    def discard(self) -> None:
        self.inner.discard()
