"""A format whose commit waits until it is asked for: DCP shows a save's metadata only in `finish`."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from shardkeep.errors import CheckpointError
from shardkeep.interfaces.format import Format, Reader, SaveJob, Writer
from shardkeep.operations.session import Session

logger = logging.getLogger("shardkeep")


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

    def commit(self, session: Session, before: Callable[[], None]) -> None:
        """On rank 0, after the write. `before` may still change the job's notes."""
        writer = self._writer.inner
        started = False
        try:
            before()
            started = True
            session.operation.watch(lambda: writer.commit(self._writer.receipts))
        except Exception:
            if not (started and writer.might_be_committed):
                with suppress(CheckpointError):
                    session.workers.clean_up(writer.discard)
            raise
        try:
            session.workers.clean_up(session.remove_replaced)
            session.workers.clean_up(writer.tidy)
        except CheckpointError as error:
            logger.warning("%s is saved, but part of what it replaces remains: %s", session.store.uri, error)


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
