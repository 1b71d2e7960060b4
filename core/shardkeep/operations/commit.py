"""The commit protocol, which every save, conversion and DCP write goes through."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from shardkeep.engine.job import Job
from shardkeep.errors import BackendError, CheckpointError, CheckpointExistsError, RootTakenOverError
from shardkeep.interfaces.format import SupportsSavePart
from shardkeep.operations.fence import Fence
from shardkeep.operations.session import Session
from shardkeep.planner.catalog import require_loadable
from shardkeep.reports import Stopwatch
from shardkeep.system.interrupts import interrupts_deferred

T = TypeVar("T")

logger = logging.getLogger("shardkeep")

_IN_DOUBT = "The save may have been committed all the same, so what it wrote is kept."


class Commit:
    """One rank's side of a two-phase commit of `job`.

    1. Rank 0 checks the location, and the format gives it a ticket for all ranks.
    2. Every rank writes its objects, and sends rank 0 a receipt.
    3. Rank 0 publishes the checkpoint, and deletes the one that it replaces.

    A rank that fails after it has sent its receipt cannot tell whether step 3 will happen. So step 3 and the
    abort race on one compare-and-set key (`Operation.seal` and `Operation.abandon`), and a rank deletes what
    it wrote only if the abort wins. With a `fence`, step 3 is refused if another job has taken over.
    """

    def __init__(self, session: Session, job: Job, fence: Fence | None = None) -> None:
        for own in job.own:
            require_loadable(own.catalog)
        self.job = job
        self._session = session
        self._operation = session.operation
        self._fence = fence
        self._writer = session.format.writer(job)
        self.ticket: bytes | None = None
        """The result of step 1, if an earlier round has carried `propose` and `issue_ticket`."""
        self._receipts: list[bytes] = []
        self._may_have_written = False
        self._sent_receipt = False

    @interrupts_deferred()
    def run(self, clock: Stopwatch, *, publish: bool = True) -> None:
        """Collective: all three steps. Without `publish`, rank 0 must call `publish_later` for the third."""
        operation, layer = self._operation, self._session.layer

        def take_receipts(receipts: list[bytes]) -> bytes:
            self._receipts = receipts
            if self.job.confirm:
                operation.watch(self.job.confirm)
            operation.seal()
            if publish:
                self._publish()
            return b""

        if self._session.target.layers:
            operation.barrier()
        layer.before_write(self.job.overwrite)
        with self.aborting_on_error():
            ticket = (
                operation.agree(self.propose(), self.issue_ticket) if self.ticket is None else self.ticket
            )
            receipt = self._write(ticket)
            layer.before_commit()
            clock.lap("write")
            with self._session.fenced(self._fence):
                self._sent_receipt = True
                operation.agree(receipt, take_receipts)
                layer.after_commit()
            clock.lap("commit")

    def publish_later(self, amend: Callable[[Job], None]) -> None:
        """On rank 0: step 3, for DCP, which reveals a save's metadata only after the writes.

        `amend` may first change the job's notes and attachments.
        """
        with self.aborting_on_error():
            try:
                amend(self.job)
            except Exception:
                self._operation.unseal()
                raise
            self._publish()

    def propose(self) -> bytes:
        return self._writer.propose()

    def issue_ticket(self, proposals: list[bytes]) -> bytes:
        def issue() -> bytes:
            require_loadable(self.job.catalog)
            self._session.require_room(self.job.overwrite)
            self._writer.consider(proposals)
            self._may_have_written = True
            return self._writer.prepare()

        return self._operation.watch(issue)

    def _write(self, ticket: bytes) -> bytes:
        """Write this rank's objects. If the format gathers tensors, serve the other ranks meanwhile."""
        operation, handler = self._operation, self.job.source.handler
        self._may_have_written = True

        def write() -> bytes:
            with self._session.store.deferring_sync():
                return self._writer.write(ticket)

        with ExitStack() as stack:
            if self._session.format.gathers and handler and operation.size > 1:
                self.job.peers = stack.enter_context(operation.serve(range(operation.size), handler))
            return operation.watch(lambda: self._blaming_takeover(write))

    def _publish(self) -> None:
        def put() -> None:
            try:
                self._blaming_takeover(lambda: self._writer.commit(self._receipts))
            except Exception:
                if not self._writer.might_be_committed:
                    self._operation.unseal()
                raise
            # The fence is checked once more. A job that takes over after this check will find the commit,
            # but one that took over before it may ignore the commit, so success must not be reported.
            self._session.meter.guard()

        self._operation.watch(put)
        remove_replaced(self._session, self._writer.remove_replaced)

    def _blaming_takeover(self, work: Callable[[], T]) -> T:
        """Call `work`. If it fails and another job has taken over, raise the takeover as the cause."""
        try:
            return work()
        except (BackendError, CheckpointExistsError) as error:
            try:
                if self._fence:
                    with self._session.fenced(self._fence):
                        self._session.meter.guard()
            except RootTakenOverError as takeover:
                raise takeover from error
            except CheckpointError:
                pass
            raise

    @contextmanager
    def aborting_on_error(self) -> Iterator[None]:
        """Fail the operation on every rank, and delete this rank's objects if no commit can follow."""
        try:
            yield
        except BaseException as error:
            first = self._operation.fail(error)
            # Rank 0 cannot commit without this rank's receipt, so before that no agreement is needed.
            if self._sent_receipt and not self._operation.abandon():
                if isinstance(first, CheckpointError):
                    first.args = (f"{first}\n{_IN_DOUBT}",)
            elif self._may_have_written:
                self._discard()
            raise

    def _discard(self) -> None:
        try:
            self._session.workers.clean_up(self._writer.discard)
        except CheckpointError as error:
            uri = self._session.store.uri
            logger.warning("Objects of the failed save to %s could not be removed: %s", uri, error)


def commit_part(session: Session, job: Job, save_id: str, summary: bytes) -> bool:
    """Write this rank's part of a save with `collective=False`. Return whether this rank committed it."""
    format = session.format
    assert isinstance(format, SupportsSavePart)
    for catalog in (job.catalog, *(own.catalog for own in job.own)):
        require_loadable(catalog)
    session.operation.watch(lambda: session.require_room(job.overwrite))
    if committed := session.operation.watch(lambda: format.save_part(job, save_id, summary)):
        remove_replaced(session)
    return committed


def remove_replaced(session: Session, *tasks: Callable[[], None]) -> None:
    """After a commit: delete a checkpoint of another format there, and run `tasks`. A failure only warns."""
    try:
        for task in (session.remove_replaced, *tasks):
            session.workers.clean_up(task)
    except CheckpointError as error:
        uri = session.store.uri
        logger.warning("%s is saved, but what it replaces could not all be removed: %s", uri, error)
